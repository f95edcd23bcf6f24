//! A scan's step in the few terms from which its kernels are written. A value here has no shape: its
//! elements are numbered in row-major order, and its booleans are 0 and 1.

use unspool_ir::{Binary, Layout, Reduction, Shape, Tensor, Unary};
use unspool_runtime::Function;

/// A reduction to no more results than this is made in parts, so that more threads share it.
const FEW_RESULTS: usize = 32;
/// Weights up to this size are laid out again for the kernels that read them one by one.
const SMALL_WEIGHTS: usize = 1 << 18;

/// A value's place in [`Step::values`], which is after those of its operands.
pub(super) type Id = usize;

/// A value with the shape that some node sees.
pub(super) struct Viewed {
    pub id: Id,
    pub layout: Layout,
}

impl Viewed {
    /// As [`Layout::matrices`].
    pub fn matrices(&self, transposed: bool) -> Self {
        Self {
            id: self.id,
            layout: self.layout.matrices(transposed),
        }
    }
}

/// Dense `[matrices, rows, depth]` times constant weights.
#[derive(Clone)]
pub(super) struct Product {
    /// A [`Source::Copy`].
    pub left: Id,
    pub weights: Tensor,
    pub transposed: bool,
    /// One for each column.
    pub bias: Option<Tensor>,
    pub matrices: usize,
    pub rows: usize,
    pub depth: usize,
    pub columns: usize,
    /// The same elements, as a plain reduction.
    pub plain: Id,
}

impl Product {
    /// The weights as `[matrices, depth, columns]`.
    pub fn layout(&self) -> Layout {
        let shape = Layout::dense(&[self.matrices, self.depth, self.columns]);
        Layout::dense(&shape.matrices(self.transposed).shape).matrices(self.transposed)
    }
}

pub(super) enum Source {
    /// One of [`Step::states`].
    State(usize),
    /// The step's row of one of the sequences.
    Row(usize),
    Constant(Tensor),
    /// Some elements of another value.
    View(Id, Layout),
    /// All of them, in a value that may be stored apart.
    Copy(Id),
    /// A function of equally large values.
    Map(Function, Vec<Id>),
    /// Combines each run of this many elements.
    Reduce(Reduction, Id, usize),
    /// A run of each value in turn, again and again. Each has the length of its runs.
    Concat(Vec<(Id, usize)>),
    Product(Box<Product>),
}

pub(super) struct Value {
    pub source: Source,
    pub count: usize,
}

pub(super) struct State {
    pub value: Id,
    pub next: Id,
    /// Where it is in a sequence's record.
    pub offset: usize,
}

impl State {
    pub fn changes(&self) -> bool {
        self.next != self.value
    }
}

#[derive(Default)]
pub(super) struct Step {
    pub values: Vec<Value>,
    pub states: Vec<State>,
    pub rows: Vec<Id>,
    pub collected: Vec<Id>,
    /// The floats of all the states of one sequence.
    pub record: usize,
}

impl Step {
    pub fn count(&self, id: Id) -> usize {
        self.values[id].count
    }

    pub fn product(&self, id: Id) -> Option<&Product> {
        let Source::Product(product) = &self.values[id].source else {
            return None;
        };
        Some(product)
    }

    /// The state that is all of a product's left operand, if one that changes is.
    pub fn multiplied_state(&self, product: &Product) -> Option<usize> {
        let Source::Copy(left) = self.values[product.left].source else {
            return None;
        };
        let mut states = self.states.iter();
        states.position(|state| state.value == left && state.changes())
    }

    pub fn add(&mut self, source: Source, count: usize) -> Id {
        self.values.push(Value { source, count });
        self.values.len() - 1
    }

    pub fn add_input(&mut self, is_state: bool, count: usize) -> Id {
        if !is_state {
            let row = self.add(Source::Row(self.rows.len()), count);
            self.rows.push(row);
            return row;
        }
        let value = self.add(Source::State(self.states.len()), count);
        self.states.push(State {
            value,
            next: value,
            offset: self.record,
        });
        self.record += count;
        value
    }

    pub fn constant(&mut self, tensor: Tensor) -> Id {
        let count = tensor.len();
        self.add(Source::Constant(tensor), count)
    }

    pub fn view(&mut self, x: Id, layout: Layout) -> Id {
        let count = layout.count();
        if layout.is_dense() && count == self.count(x) {
            return x;
        }
        self.add(Source::View(x, layout), count)
    }

    /// Each element `times` in a row.
    fn repeated(&mut self, x: Id, times: usize) -> Id {
        self.view(x, Layout::dense(&[self.count(x)]).with_axis(1, times, 0))
    }

    fn unary(&mut self, function: Unary, x: Id) -> Id {
        self.add(
            Source::Map(Function::Unary(function), vec![x]),
            self.count(x),
        )
    }

    pub fn binary(&mut self, function: Binary, a: Id, b: Id) -> Id {
        self.add(
            Source::Map(Function::Binary(function), vec![a, b]),
            self.count(a),
        )
    }

    /// A number, as often as `like` has elements.
    fn filled(&mut self, number: f32, like: Id) -> Id {
        let single = self.constant(Tensor::from(vec![number]));
        self.repeated(single, self.count(like))
    }

    pub fn reduce(&mut self, reduction: Reduction, x: Id, length: usize) -> Id {
        let results = self.count(x) / length;
        let parts = if length < 256 { 8 } else { 32 };
        if results > FEW_RESULTS || length < 8 * parts {
            return self.add(Source::Reduce(reduction, x, length), results);
        }
        // The parts take the elements in turn, and what is left over joins their results.
        let (each, rest) = (length / parts, length % parts);
        let lanes = Layout::dense(&[results, length]);
        let interleaved = lanes
            .narrowed(1, 0, parts)
            .with_axis(2, each, parts as isize);
        let shares = self.view(x, interleaved);
        let mut partial = self.add(Source::Reduce(reduction, shares, each), results * parts);
        if rest > 0 {
            let tail = self.view(x, lanes.narrowed(1, length - rest, rest));
            let both = Source::Concat(vec![(partial, parts), (tail, rest)]);
            partial = self.add(both, results * (parts + rest));
        }
        self.add(Source::Reduce(reduction, partial, parts + rest), results)
    }

    fn mean(&mut self, x: Id, length: usize) -> Id {
        let sum = self.reduce(Reduction::Sum, x, length);
        let divisor = self.filled(length as f32, sum);
        self.binary(Binary::Div, sum, divisor)
    }

    /// Combines each element with the one number that its lane has in `of_lanes`.
    fn with_lanes(&mut self, function: Binary, x: Id, of_lanes: Id) -> Id {
        let repeated = self.repeated(of_lanes, self.count(x) / self.count(of_lanes));
        self.binary(function, x, repeated)
    }

    // Here and in `softmax` a difference is made twice, which costs less than storing it.
    pub fn normalize(&mut self, x: Id, length: usize, epsilon: f32) -> Id {
        let mean = self.mean(x, length);
        let centred = self.with_lanes(Binary::Sub, x, mean);
        let squares = self.binary(Binary::Mul, centred, centred);
        let variance = self.mean(squares, length);
        let [epsilon, one] = [epsilon, 1.0].map(|number| self.filled(number, mean));
        let widened = self.binary(Binary::Add, variance, epsilon);
        let deviation = self.unary(Unary::Sqrt, widened);
        let scale = self.binary(Binary::Div, one, deviation);
        let centred = self.with_lanes(Binary::Sub, x, mean);
        self.with_lanes(Binary::Mul, centred, scale)
    }

    pub fn softmax(&mut self, x: Id, length: usize, log: bool) -> Id {
        let largest = self.reduce(Reduction::Max, x, length);
        let shifted = self.with_lanes(Binary::Sub, x, largest);
        let powers = self.unary(Unary::Exp, shifted);
        let sum = self.reduce(Reduction::Sum, powers, length);
        if !log {
            return self.with_lanes(Binary::Div, powers, sum);
        }
        let log_sum = self.unary(Unary::Log, sum);
        let shifted = self.with_lanes(Binary::Sub, x, largest);
        self.with_lanes(Binary::Sub, shifted, log_sum)
    }

    /// The matrix product of two views, whose result has this shape.
    pub fn dot(&mut self, a: &Viewed, b: &Viewed, shape: &[usize]) -> Id {
        let [a_rank, b_rank] = [a, b].map(|x| x.layout.shape.len());
        let depth = a.layout.shape[a_rank - 1];
        let all: Shape = shape.iter().copied().chain([depth]).collect();
        let columns = b.layout.matrices(true).with_axis(b_rank - 2, 1, 0);
        let a = self.view(a.id, a.layout.with_axis(a_rank - 1, 1, 0).broadcast(&all));
        let b = self.view(b.id, columns.broadcast(&all));
        let products = self.binary(Binary::Mul, a, b);
        self.reduce(Reduction::Sum, products, depth)
    }

    /// The same with constant weights, unless they are repeated over only some of the result's stack.
    pub fn weighted(
        &mut self,
        a: &Viewed,
        weights: &Tensor,
        transposed: bool,
        shape: &[usize],
    ) -> Option<Id> {
        let (&columns, row_shape) = shape.split_last()?;
        let depth = *a.layout.shape.last()?;
        let matrices = weights.len() / (depth * columns);
        if matrices > 1 && matrices != shape[..shape.len() - 2].iter().product() {
            return None;
        }
        let rows = row_shape.iter().product::<usize>() / matrices;
        let left_shape: Shape = row_shape.iter().copied().chain([depth]).collect();
        let left = self.view(a.id, a.layout.broadcast(&left_shape));
        let mut product = Product {
            left: self.add(Source::Copy(left), self.count(left)),
            weights: weights.clone(),
            transposed,
            bias: None,
            matrices,
            rows,
            depth,
            columns,
            plain: 0,
        };
        let mut layout = product.layout();
        let mut weights = weights.clone();
        if weights.len() <= SMALL_WEIGHTS {
            // Neighbouring threads take neighbouring columns.
            weights = layout.read(&weights);
            layout = Layout::dense(&layout.shape);
        }
        let right = self.constant(weights);
        product.plain = self.dot(
            &Viewed {
                id: product.left,
                layout: Layout::dense(&[matrices, rows, depth]),
            },
            &Viewed { id: right, layout },
            &[matrices, rows, columns],
        );
        Some(self.add(
            Source::Product(Box::new(product)),
            matrices * rows * columns,
        ))
    }
}
