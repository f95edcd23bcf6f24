//! The innermost loops of a scan's copies, elementwise operators and reductions.

use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, SimdOp};
use unspool_ir::{Binary, Reduction, Unary};
use unspool_oracle::Number;
use unspool_runtime::Function;

use super::instruction::{Kind, Walk};
use crate::kernels::functions::unary_floats;

/// An operand's memory.
#[derive(Clone, Copy, Default)]
pub(super) struct Source<'a> {
    pub values: &'a [f32],
    /// From one sequence to the next; 0 for a constant.
    pub len: usize,
    pub stride: isize,
}

impl Source<'_> {
    #[inline(always)]
    fn at(&self, start: usize, index: usize) -> f32 {
        self.values[start.wrapping_add_signed(index as isize * self.stride)]
    }
}

/// One instruction on the live sequences of a block.
pub(super) struct Runs<'a> {
    pub kind: &'a Kind,
    pub walk: &'a Walk,
    pub sources: [Source<'a>; 3],
    /// Of the live sequences.
    pub results: &'a mut [f32],
    pub live: usize,
}

/// Runs `$body` for each run, with its results and where it starts in each operand. A closure would
/// not be sure to inherit the instruction set.
macro_rules! for_each_run {
    ($runs:ident, |$results:ident, $starts:pat_param| $body:expr) => {{
        let len = $runs.results.len() / $runs.live;
        let (sequences, run) = $runs.merged(len);
        let span = (run - 1) * $runs.walk.result_stride + 1;
        let [a, b, c] = &$runs.sources;
        for sequence in 0..sequences {
            for own in &$runs.walk.starts {
                let $results = &mut $runs.results[sequence * len + own[0]..][..span];
                let $starts = [
                    sequence * a.len + own[1],
                    sequence * b.len + own[2],
                    sequence * c.len + own[3],
                ];
                $body;
            }
        }
    }};
}

#[inline(always)]
fn flag(holds: bool) -> f32 {
    f32::from(u8::from(holds))
}

impl Runs<'_> {
    /// The sequences to visit and the length of a run. Whole registers are one run for all sequences.
    #[inline(always)]
    fn merged(&self, len: usize) -> (usize, usize) {
        let is_whole = |x: &Source| x.stride == 1 && x.len == len || x.stride == 0 && x.len == 0;
        let is_reduction = matches!(self.kind, Kind::Reduce { .. });
        if self.walk.run == len && !is_reduction && self.sources.iter().all(is_whole) {
            (1, self.live * len)
        } else {
            (self.live, self.walk.run)
        }
    }

    #[inline(always)]
    fn copy(self) {
        let (x, stride) = (self.sources[0], self.walk.result_stride);
        for_each_run!(self, |results, [start, ..]| {
            if (stride, x.stride) == (1, 1) {
                results.copy_from_slice(&x.values[start..][..results.len()]);
            } else {
                for (index, result) in results.iter_mut().step_by(stride).enumerate() {
                    *result = x.at(start, index);
                }
            }
        });
    }

    #[inline(always)]
    fn unary<I: Isa>(self, isa: I, function: Unary) {
        let x = self.sources[0];
        for_each_run!(self, |results, [start, ..]| {
            let distinct = if x.stride == 0 { 1 } else { results.len() };
            let (computed, repeated) = results.split_at_mut(distinct);
            unary_floats(isa, function, &x.values[start..][..distinct], computed);
            repeated.fill(computed[0]);
        });
    }

    /// The second operand may be missing, and is then the first again.
    #[inline(always)]
    fn zip(self, function: impl Fn(f32, f32) -> f32) {
        let is_unary = self.walk.operands.len() == 1;
        let (a, b) = (self.sources[0], self.sources[usize::from(!is_unary)]);
        for_each_run!(self, |results, starts| {
            let count = results.len();
            let left = &a.values[starts[0]..];
            let right = &b.values[starts[usize::from(!is_unary)]..];
            match (a.stride, b.stride) {
                (0, 0) => results.fill(function(left[0], right[0])),
                (0, _) => {
                    let x = left[0];
                    for (result, &y) in results.iter_mut().zip(&right[..count]) {
                        *result = function(x, y);
                    }
                }
                (_, 0) => {
                    let y = right[0];
                    for (result, &x) in results.iter_mut().zip(&left[..count]) {
                        *result = function(x, y);
                    }
                }
                _ => {
                    let pairs = left[..count].iter().zip(&right[..count]);
                    for (result, (&x, &y)) in results.iter_mut().zip(pairs) {
                        *result = function(x, y);
                    }
                }
            }
        });
    }

    #[inline(always)]
    fn binary(self, function: Binary) {
        // A loop for each common function, so that the compiler can vectorise it.
        match function {
            Binary::Add => self.zip(|a, b| a + b),
            Binary::Sub => self.zip(|a, b| a - b),
            Binary::Mul => self.zip(|a, b| a * b),
            Binary::Div => self.zip(|a, b| a / b),
            Binary::Min => self.zip(|a, b| f32::arithmetic(Binary::Min, a, b)),
            Binary::Max => self.zip(|a, b| f32::arithmetic(Binary::Max, a, b)),
            Binary::Equal => self.zip(|a, b| flag(a == b)),
            Binary::Xor => self.zip(|a, b| flag(a != b)),
            Binary::Less => self.zip(|a, b| flag(a < b)),
            Binary::LessOrEqual => self.zip(|a, b| flag(a <= b)),
            _ => self.zip(|a, b| f32::arithmetic(function, a, b)),
        }
    }

    #[inline(always)]
    fn select(self) {
        let [flags, yes, no] = self.sources;
        for_each_run!(self, |results, [flag, if_yes, if_no]| {
            let (chosen, start) = if flags.at(flag, 0) == 0.0 {
                (no, if_no)
            } else {
                (yes, if_yes)
            };
            if (flags.stride, chosen.stride) == (0, 1) {
                results.copy_from_slice(&chosen.values[start..][..results.len()]);
            } else {
                for (index, result) in results.iter_mut().enumerate() {
                    let holds = flags.at(flag, index) != 0.0;
                    *result = if holds {
                        yes.at(if_yes, index)
                    } else {
                        no.at(if_no, index)
                    };
                }
            }
        });
    }

    #[inline(always)]
    fn reduce<I: Isa>(self, isa: I, reduction: Reduction, count: usize, steps: &[isize]) {
        let ones = Source {
            values: &[1.0],
            len: 0,
            stride: 0,
        };
        let second = if steps.len() == 2 {
            self.sources[1]
        } else {
            ones
        };
        let first = self.sources[0];
        for_each_run!(self, |results, starts| {
            let terms = Terms {
                factors: [first, second],
                starts: [starts[0], starts[1]],
                steps: [steps[0], steps.get(1).copied().unwrap_or(0)],
                count,
            };
            let done = if reduction == Reduction::Sum {
                terms.sum_vectors(isa, results)
            } else {
                0
            };
            for (index, result) in results.iter_mut().enumerate().skip(done) {
                *result = terms.combine(isa, reduction, index);
            }
        });
    }
}

/// The terms of each element of one run of a reduction.
struct Terms<'a> {
    factors: [Source<'a>; 2],
    starts: [usize; 2],
    steps: [isize; 2],
    count: usize,
}

impl Terms<'_> {
    /// Where a factor's part of a term is, for an element of the run.
    #[inline(always)]
    fn position(&self, factor: usize, index: usize, term: usize) -> usize {
        let shift =
            index as isize * self.factors[factor].stride + term as isize * self.steps[factor];
        self.starts[factor].wrapping_add_signed(shift)
    }

    /// Sums `V` vectors of neighbouring elements at once.
    #[inline(always)]
    fn sum_block<I: Isa, const V: usize>(&self, isa: I, first: usize, results: &mut [f32]) {
        let ops = isa.f32();
        let lanes = ops.len();
        // The first of these runs along the elements.
        let [along, other] = if self.factors[0].stride == 1 {
            [0, 1]
        } else {
            [1, 0]
        };
        let mut sums = [ops.zero(); V];
        for term in 0..self.count {
            let x = &self.factors[along].values[self.position(along, first, term)..][..V * lanes];
            let y = &self.factors[other].values[self.position(other, first, term)..];
            if self.factors[other].stride == 0 {
                let y = ops.splat(y[0]);
                for v in 0..V {
                    sums[v] = ops.mul_add(ops.load(&x[v * lanes..]), y, sums[v]);
                }
            } else {
                for v in 0..V {
                    let (x, y) = (ops.load(&x[v * lanes..]), ops.load(&y[v * lanes..]));
                    sums[v] = ops.mul_add(x, y, sums[v]);
                }
            }
        }
        for v in 0..V {
            ops.store(sums[v], &mut results[first + v * lanes..]);
        }
    }

    /// Sums as many of the first elements as whole vectors can, and gives their number.
    #[inline(always)]
    fn sum_vectors<I: Isa>(&self, isa: I, results: &mut [f32]) -> usize {
        if !matches!(self.factors.map(|x| x.stride), [1, 0 | 1] | [0, 1]) {
            return 0;
        }
        let lanes = isa.f32().len();
        let mut done = 0;
        while done + 8 * lanes <= results.len() {
            self.sum_block::<I, 8>(isa, done, results);
            done += 8 * lanes;
        }
        while done + 2 * lanes <= results.len() {
            self.sum_block::<I, 2>(isa, done, results);
            done += 2 * lanes;
        }
        done
    }

    /// One element of the result.
    #[inline(always)]
    fn combine<I: Isa>(&self, isa: I, reduction: Reduction, index: usize) -> f32 {
        let ops = isa.f32();
        let lanes = ops.len();
        let [a, b] = self.factors;
        let mut total = a.values[self.position(0, index, 0)] * b.values[self.position(1, index, 0)];
        let mut done = 1;
        if reduction == Reduction::Sum && matches!(self.steps, [1, 0 | 1]) && self.count >= lanes {
            let x = &a.values[self.position(0, index, 0)..];
            let y = &b.values[self.position(1, index, 0)..];
            let mut sums = ops.zero();
            done = self.count / lanes * lanes;
            for term in (0..done).step_by(lanes) {
                let y = if self.steps[1] == 0 {
                    ops.splat(y[0])
                } else {
                    ops.load(&y[term..])
                };
                sums = ops.mul_add(ops.load(&x[term..]), y, sums);
            }
            total = ops.sum(sums);
        }
        for term in done..self.count {
            let x = a.values[self.position(0, index, term)];
            let y = b.values[self.position(1, index, term)];
            total = f32::arithmetic(reduction.binary(), total, x * y);
        }
        total
    }
}

impl SimdOp for Runs<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        match self.kind {
            Kind::Copy => self.copy(),
            Kind::Map(Function::Cast) => self.zip(|x, _| flag(x != 0.0)),
            Kind::Map(Function::Unary(Unary::Not)) => self.zip(|x, _| 1.0 - x),
            Kind::Map(Function::Unary(Unary::IsNan)) => self.zip(|x, _| flag(x.is_nan())),
            Kind::Map(Function::Unary(function)) => self.unary(isa, *function),
            Kind::Map(Function::Binary(function)) => self.binary(*function),
            Kind::Map(Function::Select) => self.select(),
            Kind::Reduce {
                reduction,
                count,
                steps,
            } => self.reduce(isa, *reduction, *count, steps),
            Kind::Lanes { .. } | Kind::Product { .. } => {
                unreachable!("they have their own kernels")
            }
        }
    }
}
