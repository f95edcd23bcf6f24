//! Random recurrent cells, written in each of the ways that a recurrence can be.

use std::cell::RefCell;

use fastrand::Rng;
use unspool::{Builder, DType, Model, Var, axes};

use super::scaled;

pub const FEATURES: usize = 5;

/// Writes a step whose values are `[heads, units]`, and whose matrix is `[heads, keys, units]`.
struct Writer<'g> {
    g: Builder<'g>,
    rng: RefCell<Rng>,
    heads: usize,
    keys: usize,
    units: usize,
    /// Whether the state may meet weights, and be mixed across its units.
    mixes: bool,
}

type State<'g> = (Var<'g>, Var<'g>, Var<'g>);

impl<'g> Writer<'g> {
    fn below(&self, count: usize) -> usize {
        self.rng.borrow_mut().usize(..count)
    }

    fn weights(&self, shape: &[usize]) -> Var<'g> {
        let scale = 1.0 / (shape[shape.len().saturating_sub(2)] as f32).sqrt();
        self.g
            .tensor(scaled(&mut self.rng.borrow_mut(), shape, scale))
    }

    fn projected(&self, x: Var<'g>, size: usize) -> Var<'g> {
        x.matmul(self.weights(&[FEATURES, self.heads * size]))
            .reshape([self.heads, size])
    }

    /// A bounded and continuous function of some values, so that rounding does not grow over time.
    fn value(&self, known: &[Var<'g>], depth: usize) -> Var<'g> {
        if depth == 0 {
            return known[self.below(known.len())];
        }
        let (heads, units) = (self.heads, self.units);
        let next = || self.value(known, depth - 1);
        match self.below(if self.mixes { 14 } else { 7 }) {
            0 => (next() + next()) * 0.5,
            1 => next().sigmoid() * next(),
            2 => (next() * self.weights(&[units]) - next()).tanh(),
            3 => next().maximum(next() * 0.5),
            4 => {
                let x = next();
                (x.gt(0.0) & !x.is_nan()).select(x, x * 0.1)
            }
            5 => (-next().softplus()).exp(),
            6 => next() / (next().abs() + 1.0),
            7 => {
                let sums = next()
                    .flatten(0, 1)
                    .matmul(self.weights(&[heads * units, 2 * heads * units]));
                let [gate, candidate] = sums.chunks(0);
                (gate.sigmoid() * candidate.tanh()).reshape([heads, units])
            }
            8 => next()
                .unsqueeze(1)
                .matmul(self.weights(&[heads, units, units]))
                .squeeze(1),
            9 => self.weights(&[heads, heads]).matmul(next()) * 0.5,
            10 => next().normalize(1.0),
            11 => next() * 0.5 - next().mean(self.below(2)).reshape([-1]).max(0) * 0.5,
            12 => next().softmax(self.below(2)),
            _ => self.g.concat(
                1,
                &[next().slice(1, 1, units), next().reverse(0).slice(1, 0, 1)],
            ),
        }
    }

    fn step(&self, (h, c, matrix): State<'g>, x: Var<'g>, held: Var<'g>) -> (State<'g>, Var<'g>) {
        let mut known = vec![
            h,
            c,
            self.projected(x, self.units),
            self.projected(x, self.units),
            held,
        ];
        let key = self.projected(x, self.keys).tanh().unsqueeze(2) / self.keys as f32;
        let read = |matrix: Var<'g>| key.transpose(1, 2).matmul(matrix).squeeze(1);
        let matrix = match self.below(3) {
            0 => matrix,
            1 => matrix * key.sigmoid() + key * known[2].unsqueeze(1),
            _ => matrix * 0.9 + key * (known[3] - read(matrix)).unsqueeze(1),
        };
        known.push(if self.below(2) == 0 {
            read(matrix)
        } else {
            (matrix * key).sum(1)
        });
        let gate = known[2].sigmoid();
        let next = gate * h * 0.5 + (-gate + 1.0) * self.value(&known, 2) * 0.5;
        let c = [h, known[3], self.value(&known, 2) * 0.5][self.below(3)];
        ((next, c, matrix), next + known[5])
    }
}

/// A model from `x: [time, FEATURES]` to `y` and the last states. Its loop reads forwards unless
/// `may_reverse`.
pub fn model(seed: u64, may_reverse: bool) -> Model {
    let built = Model::build(|g| {
        let mut rng = Rng::with_seed(seed);
        let (heads, keys, units) = (
            rng.usize(1..4),
            [1, 3, 16][rng.usize(..3)],
            [2, 9, 70][rng.usize(..3)],
        );
        let writer = Writer {
            g,
            rng: RefCell::new(rng),
            heads,
            keys,
            units,
            mixes: seed.is_multiple_of(2),
        };
        let x = g.input("x", DType::F32, axes!["time", FEATURES]);
        let start = (
            writer.weights(&[heads, units]),
            g.zeros(DType::F32, [heads, units]),
            writer.weights(&[heads, keys, units]),
        );
        let time = x.size(0);
        let is_reversed = may_reverse && writer.below(3) == 0;
        let held = match may_reverse {
            true => writer.projected(x.sum(0).tanh(), units),
            false => writer.weights(&[heads, units]),
        };
        let place = |trip| if is_reversed { time - 1 - trip } else { trip };
        let (last, y) = match writer.below(3) {
            0 if !is_reversed => g.scan(x, start, |state, x| writer.step(state, x, held)),
            0 | 1 => g.for_loop(time, start, |state, trip| {
                let row = x.slice(0, place(trip), place(trip) + 1).squeeze(0);
                writer.step(state, row, held)
            }),
            _ => {
                let buffer = g.zeros(DType::F32, unspool::sizes![time, heads, units]);
                let (carried, ()) = g.for_loop(time, (start, buffer), |(state, buffer), trip| {
                    let (state, y) = writer.step(state, x.gather(0, place(trip)), held);
                    (
                        (
                            state,
                            buffer.scatter(
                                0,
                                place(trip).expand([1, heads, units]),
                                y.unsqueeze(0),
                            ),
                        ),
                        (),
                    )
                });
                carried
            }
        };
        g.output("y", y);
        g.output("last", last);
    });
    built.unwrap_or_else(|error| panic!("seed {seed}: {error}"))
}
