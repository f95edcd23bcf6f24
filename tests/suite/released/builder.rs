//! The builder, its values, the layers and the decoders.
//!
//! `A` is any axis, and `O` any operand.

use std::fmt::Debug;
use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Neg, Not, Rem, Sub};
use std::panic::{RefUnwindSafe, UnwindSafe};

use unspool::nn::{
    BatchNorm, Conv, Conv1d, Conv2d, Embedding, GruCell, LayerNorm, Linear, LstmCell, Nonlinearity,
    Pool, Recurrent, RecurrentOutput, RecurrentState, RnnCell,
};
use unspool::{
    Axis, Builder, DType, Element, Hypotheses, Operand, PadMode, Result, Search, Signature, State,
    Tensor, Var, Weights, beam_search, greedy_search, sizes,
};

/// A user's own state, which a new required method would break.
struct Own<'g>(Var<'g>);

impl<'g> State<'g> for Own<'g> {
    fn to_var(&self, _: Builder<'g>) -> Var<'g> {
        self.0
    }

    fn from_var(value: Var<'g>) -> Self {
        Self(value)
    }
}

fn traits<'g, S: State<'g>, const N: usize>(x: Var<'g>) {
    implement!(Builder: Copy + Unpin);
    implement!(Var, Operand, Search, Hypotheses, RecurrentOutput, RecurrentState: Copy + Debug + Unpin);
    implement!(RecurrentState: Default);
    implement!(BatchNorm, Conv<N>, Embedding, GruCell, LayerNorm, Linear, LstmCell, Pool<N>, Recurrent, RnnCell:
        Clone + Debug + Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + 'static);
    signatures! {
        sizes![x, 1.0_f64, 1.0_f32, 1_i64, 1_i32, 1_usize, true] => [Operand<'g>; 7];
        <(Var, Vec<S>, [S; N], ())>::from_var => fn(Var<'g>) -> (Var<'g>, Vec<S>, [S; N], ());
        <((S,), (S, S), (S, S, S))>::from_var(x) => (_, _, _);
        <(S, S, S, S, S)>::from_var(x) => (_, _, _, _, _);
        <(S, S, S, S, S, S)>::from_var(x).0 => S;
        <(S, S, S, S, S, S, S)>::from_var(x).0 => S;
        <(S, S, S, S, S, S, S, S)>::from_var(x).0 => S;
    }
}

fn builder<'g, A, O, Sizes, L, Axes, E, T, S>()
where
    A: TryInto<i64> + Copy,
    O: Into<Operand<'g>>,
    Sizes: IntoIterator<Item = O>,
    L: Into<Axis>,
    Axes: IntoIterator<Item = L>,
    E: Element,
    T: Into<Tensor>,
    S: State<'g>,
{
    signatures! {
        Builder::input => fn(Builder<'g>, &str, DType, Axes) -> Var<'g>;
        Builder::scalar_input => fn(Builder<'g>, &str, DType) -> Var<'g>;
        Builder::tuple_input => fn(Builder<'g>, &str, &Signature) -> Var<'g>;
        Builder::output => fn(Builder<'g>, &str, S);
        Builder::constant => fn(Builder<'g>, E) -> Var<'g>;
        Builder::tensor => fn(Builder<'g>, T) -> Var<'g>;
        Builder::parameter => fn(Builder<'g>, &str, Tensor) -> Var<'g>;
        Builder::zeros => fn(Builder<'g>, DType, Sizes) -> Var<'g>;
        Builder::range => fn(Builder<'g>, O) -> Var<'g>;
        Builder::tuple => fn(Builder<'g>, &[Var<'g>]) -> Var<'g>;
        Builder::uninitialized => fn(Builder<'g>, DType, usize) -> Var<'g>;
        [Builder::concat, Builder::stack] => [fn(Builder<'g>, A, &[Var<'g>]) -> Var<'g>; 2];
    }
}

fn control_flow<'g, O, X, S, C, Branch, Trip, Condition, WhileTrip, RepeatTrip, Step, Decode>()
where
    O: Into<Operand<'g>>,
    X: State<'g>,
    S: State<'g>,
    C: State<'g>,
    Branch: FnOnce() -> S,
    Trip: FnOnce(S, Var<'g>) -> (S, C),
    Condition: Fn(&S) -> Var<'g>,
    WhileTrip: FnOnce(S) -> (S, C),
    RepeatTrip: FnOnce(S, Var<'g>) -> (Var<'g>, S, C),
    Step: FnOnce(S, X) -> (S, C),
    Decode: FnOnce(S, Var<'g>) -> (S, Var<'g>),
{
    signatures! {
        Builder::if_else::<S> => fn(Builder<'g>, Var<'g>, Branch, Branch) -> S;
        Builder::for_loop::<S, C> => fn(Builder<'g>, O, S, Trip) -> (S, C);
        Builder::while_loop::<S, C> => fn(Builder<'g>, S, Condition, WhileTrip) -> (S, C);
        Builder::repeat::<S, C> => fn(Builder<'g>, O, S, RepeatTrip) -> (S, C);
        Builder::scan::<X, S, C> => fn(Builder<'g>, X, S, Step) -> (S, C);
        greedy_search::<S> => fn(Builder<'g>, S, Search<'g>, Decode) -> Var<'g>;
        beam_search::<S> => fn(Builder<'g>, S, Search<'g>, Decode) -> Hypotheses<'g>;
        Search::new => fn(i64, i64, O) -> Search<'g>;
        [Search::beam, Search::best] => [fn(Search<'g>, usize) -> Search<'g>; 2];
        Search::length_penalty => fn(Search<'g>, f32) -> Search<'g>;
        |found| [found.tokens, found.lengths, found.scores] => fn(Hypotheses<'g>) -> [Var<'g>; 3];
    }
}

fn arithmetic<'g, A: TryInto<i64>, O: Into<Operand<'g>>>() {
    let _: &[fn(Var<'g>) -> Var<'g>] = &[
        Var::abs,
        Var::sign,
        Var::relu,
        Var::sqrt,
        Var::exp,
        Var::log,
        Var::erf,
        Var::sin,
        Var::cos,
        Var::floor,
        Var::ceil,
        Var::round,
        Var::sigmoid,
        Var::tanh,
        Var::softplus,
        Var::is_nan,
        Var::gelu,
        Neg::neg,
        Not::not,
    ];
    let _: &[fn(Var<'g>, O) -> Var<'g>] = &[
        Var::pow,
        Var::modulo,
        Var::minimum,
        Var::maximum,
        Var::equal,
        Var::lt,
        Var::le,
        Var::gt,
        Var::ge,
        Var::leaky_relu,
        Var::scalar_like,
        Add::add,
        Sub::sub,
        Mul::mul,
        Div::div,
        Rem::rem,
        BitAnd::bitand,
        BitOr::bitor,
        BitXor::bitxor,
    ];
    let _: &[fn(Var<'g>, A) -> Var<'g>] = &[
        Var::sum,
        Var::product,
        Var::max,
        Var::min,
        Var::argmax,
        Var::argmin,
        Var::cumsum,
        Var::softmax,
        Var::log_softmax,
        Var::mean,
    ];
    signatures! {
        [Add::add, Sub::sub, Mul::mul, Div::div] => [fn(f64, Var<'g>) -> Var<'g>; 4];
        [Add::add, Sub::sub, Mul::mul, Div::div] => [fn(i64, Var<'g>) -> Var<'g>; 4];
        [Var::select, Var::clip] => [fn(Var<'g>, O, O) -> Var<'g>; 2];
        [Var::elu, Var::normalize] => [fn(Var<'g>, f32) -> Var<'g>; 2];
        Var::cast => fn(Var<'g>, DType) -> Var<'g>;
        Var::top_k => fn(Var<'g>, A, O) -> (Var<'g>, Var<'g>);
        Var::matmul => fn(Var<'g>, Var<'g>) -> Var<'g>;
    }
}

fn layout<'g, A, O, Sizes, Order, F, const N: usize>()
where
    A: TryInto<i64>,
    O: Into<Operand<'g>>,
    Sizes: IntoIterator<Item = O>,
    Order: IntoIterator<Item = A>,
    F: FnMut(Var<'g>) -> Var<'g>,
{
    signatures! {
        Var::builder => fn(Var<'g>) -> Builder<'g>;
        Var::dtype => fn(Var<'g>) -> DType;
        Var::rank => fn(Var<'g>) -> usize;
        [Var::size, Var::squeeze, Var::unsqueeze, Var::reverse] => [fn(Var<'g>, A) -> Var<'g>; 4];
        [Var::sizes, Var::unpack] => [fn(Var<'g>) -> Vec<Var<'g>>; 2];
        [Var::reshape, Var::expand] => [fn(Var<'g>, Sizes) -> Var<'g>; 2];
        [Var::flatten, Var::transpose, Var::move_axis] => [fn(Var<'g>, A, A) -> Var<'g>; 3];
        Var::unflatten => fn(Var<'g>, A, Sizes) -> Var<'g>;
        Var::widen => fn(Var<'g>, usize) -> Var<'g>;
        Var::permute => fn(Var<'g>, Order) -> Var<'g>;
        Var::slice => fn(Var<'g>, A, O, O) -> Var<'g>;
        [Var::slice_by, Var::pad] => [fn(Var<'g>, A, O, O, O) -> Var<'g>; 2];
        Var::pad_with => fn(Var<'g>, A, O, O, PadMode) -> Var<'g>;
        Var::chunks::<N> => fn(Var<'g>, A) -> [Var<'g>; N];
        Var::gather => fn(Var<'g>, A, O) -> Var<'g>;
        Var::gather_along => fn(Var<'g>, A, Var<'g>) -> Var<'g>;
        Var::scatter => fn(Var<'g>, A, Var<'g>, Var<'g>) -> Var<'g>;
        Var::pack_padded => fn(Var<'g>, Var<'g>) -> Var<'g>;
        Var::pad_packed => fn(Var<'g>, O) -> (Var<'g>, Var<'g>);
        Var::pad_packed_to => fn(Var<'g>, O, O) -> (Var<'g>, Var<'g>);
        Var::tuple_len => fn(Var<'g>) -> Option<usize>;
        Var::get => fn(Var<'g>, O) -> Var<'g>;
        Var::tuple_slice => fn(Var<'g>, i64, i64) -> Var<'g>;
        Var::map_tensors => fn(Var<'g>, &mut F) -> Var<'g>;
    }
}

fn layers<'g, const N: usize>(_: Var<'g>) {
    signatures! {
        Embedding::load => fn(&Weights) -> Result<Embedding>;
        Embedding::forward => fn(&Embedding, Var<'g>) -> Var<'g>;
        Linear::load => fn(&Weights) -> Result<Linear>;
        Linear::forward => fn(&Linear, Var<'g>) -> Var<'g>;
        LayerNorm::load => fn(&Weights) -> Result<LayerNorm>;
        LayerNorm::epsilon => fn(LayerNorm, f32) -> LayerNorm;
        LayerNorm::forward => fn(&LayerNorm, Var<'g>) -> Var<'g>;
        BatchNorm::load => fn(&Weights) -> Result<BatchNorm>;
        BatchNorm::epsilon => fn(BatchNorm, f32) -> BatchNorm;
        BatchNorm::channel_axis => fn(BatchNorm, i64) -> BatchNorm;
        BatchNorm::forward => fn(&BatchNorm, Var<'g>) -> Var<'g>;
        Conv::load => fn(&Weights) -> Result<Conv<N>>;
        Conv1d::load => fn(&Weights) -> Result<Conv<1>>;
        Conv2d::load => fn(&Weights) -> Result<Conv<2>>;
        [Conv::stride, Conv::padding, Conv::dilation] => [fn(Conv<N>, [usize; N]) -> Conv<N>; 3];
        Conv::groups => fn(Conv<N>, usize) -> Conv<N>;
        Conv::forward => fn(&Conv<N>, Var<'g>) -> Var<'g>;
        [Pool::max, Pool::average] => [fn([usize; N]) -> Pool<N>; 2];
        [Pool::stride, Pool::padding, Pool::dilation] => [fn(Pool<N>, [usize; N]) -> Pool<N>; 3];
        Pool::forward => fn(&Pool<N>, Var<'g>) -> Var<'g>;
    }
}

fn recurrent_layers<'g>(result: RecurrentOutput<'g>) {
    signatures! {
        Recurrent::load => fn(&Weights) -> Result<Recurrent>;
        Recurrent::batch_first => fn(Recurrent, bool) -> Recurrent;
        Recurrent::nonlinearity => fn(Recurrent, Nonlinearity) -> Recurrent;
        Recurrent::input_size => fn(&Recurrent) -> usize;
        Recurrent::forward => fn(&Recurrent, Var<'g>) -> RecurrentOutput<'g>;
        Recurrent::forward_with => fn(&Recurrent, Var<'g>, Option<Var<'g>>, RecurrentState<'g>) -> RecurrentOutput<'g>;
        RecurrentState::new => fn(Var<'g>, Option<Var<'g>>) -> RecurrentState<'g>;
        RecurrentOutput::state => fn(&RecurrentOutput<'g>) -> RecurrentState<'g>;
        RecurrentOutput::last_state => fn(&RecurrentOutput<'g>) -> Var<'g>;
        (result.output, result.h_n, result.c_n) => (Var<'g>, Var<'g>, Option<Var<'g>>);
        RnnCell::load => fn(&Weights) -> Result<RnnCell>;
        RnnCell::nonlinearity => fn(RnnCell, Nonlinearity) -> RnnCell;
        RnnCell::step => fn(&RnnCell, Var<'g>, Var<'g>) -> Var<'g>;
        GruCell::load => fn(&Weights) -> Result<GruCell>;
        GruCell::step => fn(&GruCell, Var<'g>, Var<'g>) -> Var<'g>;
        LstmCell::load => fn(&Weights) -> Result<LstmCell>;
        LstmCell::step => fn(&LstmCell, (Var<'g>, Var<'g>), Var<'g>) -> (Var<'g>, Var<'g>);
    }
}

/// Those that the docs hide. `_` is a type that `unspool` gave no name.
fn hidden_methods<
    'g,
    A: TryInto<i64>,
    Sizes: IntoIterator<Item = Var<'g>>,
    Leaves: Iterator<Item = Var<'g>>,
>() {
    signatures! {
        Builder::new => fn(&'g _) -> Builder<'g>;
        Builder::assemble => fn(Builder<'g>, &_, &mut Leaves) -> Var<'g>;
        Var::id => fn(Var<'g>) -> _;
        Var::axis => fn(Var<'g>, A) -> usize;
        Var::product_of => fn(Var<'g>, Sizes) -> Var<'g>;
    }
}
