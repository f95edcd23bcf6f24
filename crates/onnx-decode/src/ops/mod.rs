//! The table of ONNX operators. Short decompositions stand in it, and the rest in the modules beside it.

mod captured;
mod control;
mod einsum;
mod indexing;
mod math;
mod recurrent;
mod reshape;
mod shapes;
mod windows;

use unspool_ir::internal::VarInternals;
use unspool_ir::{Binary, Cell, ListOp, Op, Pooling, Reduction, Result, Unary, Var};

use crate::call::Call;
use crate::tensors::dtype;

type Outputs<'g> = Result<Vec<Var<'g>>>;

/// A name, the oldest opset whose form of the operator is read, and how to import it.
pub(crate) type Operator = (&'static str, i64, for<'g> fn(&Call<'_, 'g>) -> Outputs<'g>);

pub(crate) fn find(name: &str) -> Option<&'static Operator> {
    OPERATORS
        .binary_search_by_key(&name, |operator| operator.0)
        .ok()
        .map(|index| &OPERATORS[index])
        .or_else(|| {
            captured::OPERATORS
                .iter()
                .find(|operator| operator.0 == name)
        })
}

fn one(value: Var<'_>) -> Outputs<'_> {
    Ok(vec![value])
}

fn direct<'g>(call: &Call<'_, 'g>, op: Op) -> Outputs<'g> {
    one(call.draft.apply(op, &call.inputs_from(0)?))
}

fn unary<'g>(call: &Call<'_, 'g>, function: Unary) -> Outputs<'g> {
    direct(call, Op::Unary(function))
}

fn binary<'g>(call: &Call<'_, 'g>, function: Binary) -> Outputs<'g> {
    direct(call, Op::Binary(function))
}

fn variadic<'g>(call: &Call<'_, 'g>, function: Binary) -> Outputs<'g> {
    one(call
        .inputs_from(1)?
        .into_iter()
        .fold(call.input(0)?, |all, x| {
            call.draft.apply(Op::Binary(function), &[all, x])
        }))
}

/// Sorted by name.
pub(crate) const OPERATORS: &[Operator] = &[
    ("Abs", 1, |c| unary(c, Unary::Abs)),
    ("Add", 7, |c| binary(c, Binary::Add)),
    ("And", 7, |c| binary(c, Binary::And)),
    ("ArgMax", 1, |c| math::arg_best(c, true)),
    ("ArgMin", 1, |c| math::arg_best(c, false)),
    ("AveragePool", 1, |c| windows::pool(c, Pooling::Mean)),
    ("BatchNormalization", 7, math::batch_norm),
    ("Cast", 6, |c| {
        one(c.input(0)?.cast(dtype(c.required_int("to")?)?))
    }),
    ("CastLike", 1, |c| {
        one(c.input(0)?.cast(c.input(1)?.dtype()))
    }),
    ("Ceil", 1, |c| unary(c, Unary::Ceil)),
    ("Clip", 1, math::clip),
    ("Concat", 4, |c| {
        one(c.g.concat(c.required_int("axis")?, &c.inputs_from(0)?))
    }),
    ("ConcatFromSequence", 1, control::join),
    ("Constant", 1, shapes::constant),
    ("ConstantOfShape", 1, shapes::constant_of_shape),
    ("Conv", 1, windows::conv),
    ("ConvTranspose", 1, windows::conv_transpose),
    ("Cos", 1, |c| unary(c, Unary::Cos)),
    ("CumSum", 1, math::cumsum),
    ("Div", 7, |c| binary(c, Binary::Div)),
    ("Dropout", 7, math::dropout),
    ("Einsum", 1, einsum::einsum),
    ("Elu", 1, |c| one(c.input(0)?.elu(c.float("alpha", 1.0)))),
    ("Equal", 7, |c| binary(c, Binary::Equal)),
    ("Erf", 1, |c| unary(c, Unary::Erf)),
    ("Exp", 1, |c| unary(c, Unary::Exp)),
    ("Expand", 1, shapes::expand),
    ("Flatten", 1, |c| {
        one(shapes::as_matrix(c.input(0)?, c.int("axis", 1))?)
    }),
    ("Floor", 1, |c| unary(c, Unary::Floor)),
    ("GRU", 7, |c| {
        recurrent::layer(
            c,
            Cell::Gru {
                linear_before_reset: c.flag("linear_before_reset", false),
            },
        )
    }),
    ("Gather", 1, |c| {
        one(c.input(0)?.gather(c.int("axis", 0), c.input(1)?))
    }),
    ("GatherElements", 1, indexing::gather_elements),
    ("GatherND", 1, indexing::gather_nd),
    ("Gelu", 1, math::gelu),
    ("Gemm", 7, math::gemm),
    ("GlobalAveragePool", 1, |c| {
        windows::global(c, Pooling::Mean)
    }),
    ("GlobalMaxPool", 1, |c| windows::global(c, Pooling::Max)),
    ("Greater", 7, |c| one(c.input(0)?.gt(c.input(1)?))),
    ("GreaterOrEqual", 1, |c| one(c.input(0)?.ge(c.input(1)?))),
    ("HardSigmoid", 1, |c| {
        one((c.input(0)? * c.float("alpha", 0.2) + c.float("beta", 0.5)).clip(0, 1))
    }),
    ("HardSwish", 1, |c| {
        one(c.input(0)? * (c.input(0)? * (1.0 / 6.0) + 0.5).clip(0, 1))
    }),
    ("Identity", 1, |c| one(c.input(0)?)),
    ("If", 1, control::branch),
    ("InstanceNormalization", 1, math::instance_norm),
    ("IsNaN", 1, |c| unary(c, Unary::IsNan)),
    ("LSTM", 7, |c| {
        recurrent::layer(
            c,
            Cell::Lstm {
                input_forget: c.flag("input_forget", false),
            },
        )
    }),
    ("LayerNormalization", 1, math::layer_norm),
    ("LeakyRelu", 1, |c| {
        one(c.input(0)?.leaky_relu(c.float("alpha", 0.01)))
    }),
    ("Less", 7, |c| binary(c, Binary::Less)),
    ("LessOrEqual", 1, |c| binary(c, Binary::LessOrEqual)),
    ("Log", 1, |c| unary(c, Unary::Log)),
    ("LogSoftmax", 1, |c| math::softmax(c, true)),
    ("Loop", 1, control::repeat),
    ("MatMul", 1, |c| {
        one(c.ranked(0, 1)?.matmul(c.ranked(1, 1)?))
    }),
    ("Max", 1, |c| variadic(c, Binary::Max)),
    ("MaxPool", 1, |c| windows::pool(c, Pooling::Max)),
    ("Min", 1, |c| variadic(c, Binary::Min)),
    ("Mod", 1, |c| {
        binary(
            c,
            if c.flag("fmod", false) {
                Binary::Rem
            } else {
                Binary::Mod
            },
        )
    }),
    ("Mul", 7, |c| binary(c, Binary::Mul)),
    ("Neg", 1, |c| unary(c, Unary::Neg)),
    ("Not", 1, |c| unary(c, Unary::Not)),
    ("OneHot", 1, indexing::one_hot),
    ("Or", 7, |c| binary(c, Binary::Or)),
    ("PRelu", 7, |c| one(c.input(0)?.leaky_relu(c.input(1)?))),
    ("Pad", 2, shapes::pad),
    ("Pow", 7, math::pow),
    ("RNN", 7, |c| recurrent::layer(c, Cell::Rnn)),
    ("Range", 1, shapes::range),
    ("Reciprocal", 1, |c| one(1 / c.input(0)?)),
    ("ReduceL2", 1, math::reduce_l2),
    ("ReduceLogSumExp", 1, math::reduce_log_sum_exp),
    ("ReduceMax", 1, |c| math::reduce(c, Reduction::Max)),
    ("ReduceMean", 1, math::reduce_mean),
    ("ReduceMin", 1, |c| math::reduce(c, Reduction::Min)),
    ("ReduceProd", 1, |c| math::reduce(c, Reduction::Product)),
    ("ReduceSum", 1, |c| math::reduce(c, Reduction::Sum)),
    ("Relu", 1, |c| unary(c, Unary::Relu)),
    ("Reshape", 5, reshape::reshape),
    ("ReverseSequence", 1, indexing::reverse_sequence),
    ("Round", 1, |c| unary(c, Unary::Round)),
    ("Scan", 1, control::scan),
    ("ScatterElements", 1, indexing::scatter_elements),
    ("ScatterND", 1, indexing::scatter_nd),
    ("SequenceAt", 1, |c| control::positioned(c, ListOp::At, 1)),
    ("SequenceConstruct", 1, |c| {
        direct(c, Op::List(ListOp::Make(c.input(0)?.dtype())))
    }),
    ("SequenceEmpty", 1, |c| {
        direct(c, Op::List(ListOp::Make(dtype(c.int("dtype", 1))?)))
    }),
    ("SequenceInsert", 1, |c| {
        control::positioned(c, ListOp::Insert, 2)
    }),
    ("SequenceLength", 1, |c| direct(c, Op::List(ListOp::Length))),
    ("Shape", 1, shapes::shape),
    ("Sigmoid", 1, |c| unary(c, Unary::Sigmoid)),
    ("Sign", 1, |c| unary(c, Unary::Sign)),
    ("Sin", 1, |c| unary(c, Unary::Sin)),
    ("Size", 1, |c| {
        c.input(0).and_then(|x| one(x.size_product(x.sizes())))
    }),
    ("Slice", 1, shapes::slice),
    ("Softmax", 1, |c| math::softmax(c, false)),
    ("Softplus", 1, |c| unary(c, Unary::Softplus)),
    (
        "Softsign",
        1,
        |c| one(c.input(0)? / (c.input(0)?.abs() + 1)),
    ),
    ("Split", 2, shapes::split),
    ("Sqrt", 1, |c| unary(c, Unary::Sqrt)),
    ("Squeeze", 1, shapes::squeeze),
    ("Sub", 7, |c| binary(c, Binary::Sub)),
    ("Sum", 1, |c| variadic(c, Binary::Add)),
    ("Tanh", 1, |c| unary(c, Unary::Tanh)),
    ("Tile", 6, shapes::tile),
    ("TopK", 1, math::top_k),
    ("Transpose", 1, shapes::transpose),
    ("Unsqueeze", 1, shapes::unsqueeze),
    ("Where", 1, |c| direct(c, Op::Select)),
    ("Xor", 7, |c| binary(c, Binary::Xor)),
];

#[test]
fn the_table_is_sorted() {
    assert!(OPERATORS.is_sorted_by_key(|operator| operator.0));
}
