//! Random programs for one example, with nested control flow, tuples, and two axes of any size.
//!
//! A program is valid for every input. Its values are *sequences* `[n, 3]`, *vectors* `[3]`, integers and flags, and
//! what could fault is only done on the side of a branch where it does not.
//!
//! Some shapes of program are there for batching: sides that no example takes and that would fault,
//! loops that some or all examples leave without a trip, and numbers that padding could disturb.

use std::cell::RefCell;

use fastrand::Rng;
use unspool::nn::{Conv1d, Pool, Recurrent};
use unspool::{Builder, DType, NamedTensors, PadMode, Tensor, Var, Weights, axes, sizes};
use unspool_ir::{Draft, Lanes, Op};

use super::{named, random, recurrent};

const DEPTH: usize = 3;

/// Inputs for any program. Neither sequence is empty if `least` is 1.
pub fn inputs(rng: &mut Rng, least: usize) -> NamedTensors {
    let (time, other, count) = (rng.usize(least..7), rng.usize(least..4), rng.i64(-1..5));
    named([
        ("a", random(rng, &[time, 3])),
        ("b", random(rng, &[other, 3])),
        ("v", random(rng, &[3])),
        ("n", Tensor::scalar(count)),
    ])
}

/// Builds the program of a seed. ONNX Runtime can run it unless it is `unrestricted`: that cannot
/// run an empty recurrent layer, gives NaN no order, and checks indices and divisors that an empty
/// result never uses.
pub fn build(g: Builder, seed: u64, unrestricted: bool) {
    let sequences = vec![
        g.input("a", DType::F32, axes!["time", 3]),
        g.input("b", DType::F32, axes!["other", 3]),
    ];
    let visible = [
        sequences,
        vec![g.input("v", DType::F32, [3])],
        vec![g.scalar_input("n", DType::I64)],
    ];
    let writer = Writer {
        g,
        rng: RefCell::new(Rng::with_seed(seed)),
        visible: RefCell::new(visible),
        unrestricted,
    };
    g.output("sequence", writer.sequence(DEPTH));
    g.output("pair", (writer.vector(DEPTH), writer.integer(DEPTH)));
}

struct Writer<'g> {
    g: Builder<'g>,
    rng: RefCell<Rng>,
    /// Sequences, vectors and integers.
    visible: RefCell<[Vec<Var<'g>>; 3]>,
    unrestricted: bool,
}

impl<'g> Writer<'g> {
    fn below(&self, count: usize) -> usize {
        self.rng.borrow_mut().usize(..count)
    }

    fn constant(&self, shape: &[usize]) -> Tensor {
        random(&mut self.rng.borrow_mut(), shape)
    }

    fn any(&self, kind: usize) -> Var<'g> {
        let visible = &self.visible.borrow()[kind];
        // The newest are a block's own parameters.
        visible[self.below(visible.len()).max(self.below(visible.len()))]
    }

    fn seeing<T>(&self, values: &[Var<'g>], write: impl FnOnce() -> T) -> T {
        let before = self.visible.borrow().clone();
        values
            .iter()
            .for_each(|&value| self.visible.borrow_mut()[2 - value.rank()].push(value));
        let result = write();
        self.visible.replace(before);
        result
    }

    fn flag(&self, depth: usize) -> Var<'g> {
        match self.below(3) {
            0 => self.integer(depth).lt(self.below(4)),
            1 => self.vector(depth).gather(0, 1).gt(0.0123),
            _ => self.any(0).size(0).modulo(2).equal(0) ^ self.any(2).gt(1),
        }
    }

    /// A flag that differs between examples for all that the types know, but is true for none.
    fn never(&self) -> Var<'g> {
        self.any(1).gather(0, 0).tanh().gt(2)
    }

    /// A vector whose computation faults or never ends, for reasons that all examples share.
    fn faulty(&self, depth: usize) -> Var<'g> {
        let g = self.g;
        let v = self.vector(depth);
        // The types cannot tell that this is 0.
        let zero = g
            .while_loop(g.constant(2_i64), |n| n.gt(0), |n| (n - 1, ()))
            .0;
        match self.below(7) {
            0 => v.slice(0, 0, zero).gather(0, -1) + v,
            1 => v.reshape([zero + 2]).sum(0) + v,
            2 => g.range(zero - 1).sum(0).cast(DType::F32) + v,
            3 => v.slice(0, 0, zero + 2).matmul(v) + v,
            4 => v.top_k(0, zero + 4).0.sum(0) + v,
            5 => v.slice(0, 0, zero).argmax(0).cast(DType::F32) + v,
            _ => g.while_loop(v, |_| zero.equal(0), |v| (v.sin(), ())).0,
        }
    }

    /// `[trips, n, 3]`, from a loop that may make no trip. No value outside has the size `n`.
    fn rows(&self, depth: usize) -> Var<'g> {
        let g = self.g;
        let x = self.sequence(depth);
        let count = match self.below(3) {
            0 => self.never().cast(DType::I64),
            _ => self.any(2).minimum(3),
        };
        match self.below(4) {
            0 => {
                g.for_loop(count, (), |(), _| ((), x.slice(0, 1, i64::MAX)))
                    .1
            }
            1 => {
                let start = self.any(2).clip(-2, 2);
                g.for_loop(count, (), |(), _| ((), x.slice(0, start, 5))).1
            }
            2 => {
                let step = |x: Var<'g>, _| {
                    let longer = g.concat(0, &[x, x.slice(0, 0, 1)]);
                    (self.flag(0), x.sin(), longer)
                };
                g.repeat(count, x, step).1
            }
            _ => {
                // The state grows, and the one trip that there may be collects it as it was.
                let grow = |x: Var<'g>, _| (x.pad(0, 0, 1, 0.5), x);
                g.for_loop(count.minimum(1), x, grow).1
            }
        }
    }

    fn integer(&self, depth: usize) -> Var<'g> {
        let Some(inner) = depth.checked_sub(1) else {
            return self.any(2);
        };
        match self.below(9) {
            6 if self.unrestricted => {
                // Alone, an empty sequence divides nothing by its length.
                let x = self.sequence(inner);
                ((x.gt(0.0123).cast(DType::I64) * 9) / x.size(0))
                    .sum(0)
                    .sum(0)
            }
            7 => {
                let narrow = [DType::U8, DType::I8, DType::I16][self.below(3)];
                let x = self.sequence(inner).gt(0.0123).cast(narrow);
                let x = self
                    .g
                    .if_else(self.flag(0), || x.reverse(0), || x.slice(0, 1, 4));
                x.slice(0, 0, 2).cast(DType::I64).sum(0).max(0)
            }
            8 => self.rows(inner).size(1),
            0 => self.sequence(inner).size(0),
            1 => self.integer(inner) + self.integer(inner) - 2,
            2 => {
                let divisor = self.integer(inner);
                self.g
                    .if_else(divisor.equal(0), || self.integer(inner), || 7 / divisor)
            }
            3 => self.any(0).gt(0.0123).cast(DType::I64).sum(0).max(0),
            4 => {
                self.g
                    .while_loop(self.integer(inner), |n| n.gt(1), |n| (n / 2, ()))
                    .0
            }
            _ => self.g.constant(self.below(4) as i64),
        }
    }

    fn vector(&self, depth: usize) -> Var<'g> {
        let (g, Some(inner)) = (self.g, depth.checked_sub(1)) else {
            return self.any(1);
        };
        let unless_empty = |pick: &dyn Fn(Var<'g>) -> Var<'g>| {
            let x = self.sequence(inner);
            g.if_else(x.size(0).gt(0), || pick(x), || self.any(1))
        };
        match self.below(17) {
            14 => g.if_else(self.never(), || self.faulty(inner), || self.vector(inner)),
            15 => {
                // A loop of a fixed number of trips, on a side that few examples take or none.
                let steps = g.stack(0, &vec![self.vector(inner); 1 + self.below(2)]);
                let taken = [self.never(), self.flag(0)][self.below(2)];
                let sums = || g.scan(steps, self.any(1), |sum, v| (sum + v, sum + v)).1;
                g.if_else(taken, sums, || -steps).sum(0)
            }
            16 if self.unrestricted => {
                // Only an example with elements can look at an index, and for it this one fits.
                let x = self.sequence(inner);
                x.gather(1, x.size(0).gt(0).select(1, 7)).sum(0) + self.any(1)
            }
            0 => (self.vector(inner) * self.vector(inner)
                + self.integer(inner).cast(DType::F32) * 0.1)
                .tanh(),
            1 => self
                .vector(inner)
                .matmul(g.tensor(self.constant(&[3, 3])).transpose(0, 1)),
            2 => self.sequence(inner).sum(0).sin(),
            3 => unless_empty(&|x| x.gather(0, -1) + x.max(0) - x.mean(0)),
            4 => unless_empty(&|x| x.gather(0, self.any(2).modulo(x.size(0)))),
            5 => unless_empty(&|x| x.gather_along(0, x.argmin(0).unsqueeze(0)).squeeze(0)),
            6 => unless_empty(&|x| x.matmul(self.any(1)).softmax(0).matmul(x)),
            7 => {
                g.if_else(
                    self.flag(inner),
                    || (self.vector(inner), self.any(2)),
                    || (self.vector(inner), self.any(2)),
                )
                .0
            }
            8 => {
                let step = |(a, (b, c)), trip| {
                    (
                        (self.seeing(&[trip, a, b], || self.vector(inner)), (c, a)),
                        (),
                    )
                };
                let (a, (b, _)) = g
                    .for_loop(
                        self.integer(inner).minimum(3),
                        (self.any(1), (self.any(1), self.any(1))),
                        step,
                    )
                    .0;
                a - b
            }
            9 => {
                let step =
                    |v, trip| self.seeing(&[trip, v], || (self.flag(0), self.vector(inner), ()));
                g.repeat(4, self.any(1), step).0
            }
            10 => g
                .tuple(&[self.vector(inner), self.any(1), self.any(1)])
                .tuple_slice(-3, 9)
                .get(self.any(2).modulo(6) - 3),
            11 => {
                g.tensor(self.constant(&[3]))
                    .expand([2, 3])
                    .permute([1, 0])
                    .permute([1, 0])
                    .gather(0, 1)
                    * self.vector(inner)
            }
            12 if self.unrestricted => self
                .layer()
                .forward(self.sequence(inner))
                .last_state()
                .slice(0, 2, 5),
            _ => {
                g.scan(self.sequence(inner), self.any(1), |v, step| {
                    (self.seeing(&[v, step], || self.vector(inner)), ())
                })
                .0
            }
        }
    }

    fn layer(&self) -> Recurrent {
        Recurrent::load(&recurrent::weights(
            3 + self.below(2),
            3,
            3,
            &["_l0", "_l0_reverse"],
        ))
        .unwrap()
    }

    fn sequence(&self, depth: usize) -> Var<'g> {
        let (g, Some(inner)) = (self.g, depth.checked_sub(1)) else {
            return self.any(0);
        };
        let x = self.sequence(inner);
        let at_least = |steps: usize, change: &dyn Fn() -> Var<'g>| {
            g.if_else(x.size(0).ge(steps), change, || x)
        };
        match self.below(24) {
            20 => self.rows(inner).sum(0),
            21 => self.rows(inner).flatten(0, 1),
            22 => {
                let scanned = || g.scan(x, self.any(1), |sum, v| (sum + v, sum.sin())).1;
                g.if_else([self.never(), self.flag(0)][self.below(2)], scanned, || x)
            }
            23 => {
                // The smallest, among infinities and, unless it is for ONNX Runtime, NaN.
                let odd = x.gt(0.6).select(f32::INFINITY, x);
                let odd = if self.unrestricted {
                    x.lt(-0.4).select(f32::NAN, odd)
                } else {
                    odd
                };
                let k = x.size(0).minimum(2 + self.below(4));
                let smallest = Op::Lanes(0, Lanes::TopK { largest: false });
                x.gather_along(0, Draft::of(x).apply_many(smallest, &[odd, k])[1])
            }
            0 => (x * self.vector(inner).expand(x.sizes()) + x.reverse(0)).tanh(),
            1 => g.concat(0, &[x, self.vector(inner).unsqueeze(0), self.any(0)]),
            2 => x.slice_by(0, self.integer(inner), self.any(2) + 3, 1 + self.below(2)),
            3 => x.slice_by(0, -2, i64::MIN, -1 - self.below(2) as i64),
            4 => x.slice(0, 1, i64::MAX) - x.slice(0, 0, -1),
            5 => x.transpose(0, 1).reshape(sizes![x.size(0), 3]),
            6 => g.stack(1, &[x, x.cumsum(0)]).flatten(0, 1),
            7 => x.matmul(x.transpose(0, 1)).log_softmax(1).matmul(x).sin(),
            8 => x.top_k(0, x.size(0).minimum(self.any(2).maximum(0))).0,
            9 => (x.transpose(0, 1).normalize(0.1) + g.range(x.size(0)).cast(DType::F32))
                .transpose(0, 1),
            10 => at_least(1, &|| {
                let conv =
                    Conv1d::load(&Weights::from_iter([("weight", self.constant(&[3, 3, 3]))]))
                        .unwrap();
                conv.padding([1])
                    .stride([1 + self.below(2)])
                    .forward(x.transpose(0, 1))
                    .transpose(0, 1)
            }),
            11 => at_least(3, &|| {
                [Pool::max([3]), Pool::average([3])][self.below(2)]
                    .clone()
                    .padding([self.below(2)])
                    .forward(x.transpose(0, 1))
                    .transpose(0, 1)
            }),
            12 => at_least(2, &|| {
                x.pad_with(0, 1, 1, PadMode::Reflect)
                    .pad(0, 0, self.any(2).clip(0, 2), 0.5)
            }),
            13 => at_least(1, &|| {
                x.scatter(
                    0,
                    g.range(3).modulo(x.size(0)).unsqueeze(0),
                    self.any(1).unsqueeze(0),
                )
            }),
            14 => g.if_else(self.flag(inner), || x, || self.sequence(inner)),
            15 => {
                let step =
                    |v, step| self.seeing(&[v, step], || (self.vector(inner), self.vector(inner)));
                g.scan(x, self.any(1), step).1.reshape(sizes![x.size(0), 3])
            }
            16 => {
                let grow = |all: Var<'g>| {
                    (
                        g.concat(
                            0,
                            &[all, self.seeing(&[all], || self.vector(inner)).unsqueeze(0)],
                        ),
                        (),
                    )
                };
                let wanted = self.integer(inner).minimum(6);
                g.while_loop(x, |all| all.size(0).lt(wanted), grow).0
            }
            17 => g
                .for_loop(self.any(2).clip(1, 3), (), |(), trip| {
                    ((), x.slice(0, 1, 4) * (trip + 1).cast(DType::F32))
                })
                .1
                .flatten(0, 1),
            18 if self.unrestricted => self.layer().forward(x).output.slice(1, 1, 4),
            _ => x.gather(0, g.range(x.size(0) / 2) * 2 - x.size(0)),
        }
    }
}
