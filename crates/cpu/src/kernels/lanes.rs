//! Softmax, normalisation, reductions and the place of the best, on float32.
//!
//! Several lanes are read into the cache at a time. The result has their axis last in memory.

use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, Simd, SimdOp};
use unspool_ir::{Lanes, Reduction, Result, Storage, Stored};
use unspool_runtime::Launch;

use super::copy::{ELEMENT_WORK, PIECE, Reader};
use super::vector;
use crate::context::{Context, room};
use crate::memory::{elements, filled_mut};

/// The elements that are in the nearest cache together, if a lane is no longer.
const BLOCK: usize = 2048;
/// Partial results that are kept apart, so that a sum vectorises.
const WAYS: usize = 16;

pub(super) fn is_tuned(function: Lanes) -> bool {
    match function {
        Lanes::Softmax { .. } | Lanes::Normalize { .. } | Lanes::ArgBest { .. } => true,
        Lanes::Reduce(reduction) => reduction != Reduction::Product,
        Lanes::TopK { .. } | Lanes::CumSum => false,
    }
}

/// In float64, so that a long lane loses nothing.
#[inline(always)]
fn sum(lane: &[f32], term: impl Fn(f64) -> f64) -> f64 {
    let (whole, rest) = lane.as_chunks::<WAYS>();
    let mut totals = [0.0; WAYS];
    for chunk in whole {
        for (total, &x) in totals.iter_mut().zip(chunk) {
            *total += term(x.into());
        }
    }
    let rest = rest.iter().map(|&x| term(x.into()));
    totals.into_iter().chain(rest).fold(0.0, |sum, x| sum + x)
}

/// The largest or the smallest of a lane that is not empty, or NaN if it has one.
#[inline(always)]
fn extreme<I: Isa, const LARGEST: bool>(isa: I, lane: &[f32]) -> f32 {
    let ops = isa.f32();
    let beats = |new: f32, old: f32| new.is_nan() || if LARGEST { new > old } else { new < old };
    let vectors = lane.chunks_exact(ops.len());
    let mut best = lane[0];
    for &x in vectors.remainder() {
        best = if beats(x, best) { x } else { best };
    }
    if lane.len() < ops.len() {
        return best;
    }
    // A vector's maximum promises nothing about NaN, so the last one is kept apart.
    let mut bests = ops.splat(best);
    let mut nans = bests;
    for vector in vectors {
        let x = ops.load(vector);
        bests = if LARGEST {
            ops.max(bests, x)
        } else {
            ops.min(bests, x)
        };
        nans = ops.select(nans, x, ops.eq(x, x));
    }
    for &x in ops
        .select(bests, nans, ops.eq(nans, nans))
        .to_array()
        .as_ref()
    {
        best = if beats(x, best) { x } else { best };
    }
    best
}

/// Where the first or the last element of a lane is that equals `wanted`, which may be NaN.
#[inline(always)]
fn position_of(wanted: f32, lane: &[f32], last: bool) -> usize {
    const STRETCH: usize = 64;
    let is_wanted = |x: &f32| (*x == wanted) | x.is_nan();
    let count = lane.len().div_ceil(STRETCH);
    for number in 0..count {
        let first = STRETCH * if last { count - 1 - number } else { number };
        let stretch = &lane[first..lane.len().min(first + STRETCH)];
        // A search with no early exit is vectorised.
        if stretch.iter().fold(false, |found, x| found | is_wanted(x)) {
            let mut values = stretch.iter();
            let found = if last {
                values.rposition(is_wanted)
            } else {
                values.position(is_wanted)
            };
            return first + found.unwrap_or(0);
        }
    }
    0
}

/// Whole lanes, and the place of the best in each.
struct Places<'a> {
    largest: bool,
    last: bool,
    values: &'a [f32],
    results: &'a mut [i64],
}

impl SimdOp for Places<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        let lanes = self
            .values
            .chunks_exact(self.values.len() / self.results.len());
        for (result, lane) in self.results.iter_mut().zip(lanes) {
            let best = match self.largest {
                true => extreme::<I, true>(isa, lane),
                false => extreme::<I, false>(isa, lane),
            };
            *result = position_of(best, lane, self.last) as i64;
        }
    }
}

/// Whole lanes, and their results.
pub(super) struct Block<'a> {
    pub function: Lanes,
    pub size: usize,
    /// Softmax overwrites these.
    pub values: &'a mut [f32],
    pub results: &'a mut [f32],
}

impl Block<'_> {
    #[inline(always)]
    fn softmax<I: Isa>(self, isa: I, log: bool) {
        for lane in self.values.chunks_exact_mut(self.size) {
            let largest = extreme::<I, true>(isa, lane);
            lane.iter_mut().for_each(|x| *x -= largest);
        }
        vector::apply(isa, rten_vecmath::Exp::default(), self.values, self.results);
        for (powers, shifted) in self
            .results
            .chunks_exact_mut(self.size)
            .zip(self.values.chunks_exact(self.size))
        {
            let total = sum(powers, |x| x) as f32;
            if log {
                let log_total = total.ln();
                powers
                    .iter_mut()
                    .zip(shifted)
                    .for_each(|(result, x)| *result = x - log_total);
            } else {
                powers.iter_mut().for_each(|power| *power /= total);
            }
        }
    }

    #[inline(always)]
    fn normalize(self, epsilon: f64) {
        let count = self.size as f64;
        for (results, lane) in self
            .results
            .chunks_exact_mut(self.size)
            .zip(self.values.chunks_exact(self.size))
        {
            let mean = sum(lane, |x| x) / count;
            let variance = sum(lane, |x| (x - mean) * (x - mean)) / count;
            let scale = 1.0 / (variance + epsilon).sqrt();
            for (result, &x) in results.iter_mut().zip(lane) {
                *result = ((f64::from(x) - mean) * scale) as f32;
            }
        }
    }

    #[inline(always)]
    fn reduce<I: Isa>(self, isa: I, reduction: Reduction) {
        for (result, lane) in self
            .results
            .iter_mut()
            .zip(self.values.chunks_exact(self.size))
        {
            *result = match reduction {
                Reduction::Sum => sum(lane, |x| x) as f32,
                Reduction::Max => extreme::<I, true>(isa, lane),
                Reduction::Min => extreme::<I, false>(isa, lane),
                Reduction::Product => unreachable!("it is not tuned"),
            };
        }
    }
}

impl SimdOp for Block<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        match self.function {
            Lanes::Softmax { log } => self.softmax(isa, log),
            Lanes::Normalize { epsilon } => self.normalize(epsilon.0.into()),
            Lanes::Reduce(reduction) => self.reduce(isa, reduction),
            Lanes::ArgBest { .. } | Lanes::TopK { .. } | Lanes::CumSum => {
                unreachable!("they have other kernels, or none")
            }
        }
    }
}

/// Gives `work` blocks of whole lanes, each with its results.
fn in_blocks<T: Stored>(
    context: &mut Context,
    axis: usize,
    launch: &mut Launch<Storage>,
    work: impl Fn(&mut [f32], &mut [T]) + Sync,
) -> Result<()> {
    let (x, shape) = (launch.view(0), launch.shape());
    let mut order = x.layout.memory_order();
    order.retain(|other| *other != axis);
    order.push(axis);
    let (dtype, _) = launch.shapes[0];
    let mut result = context.pool.allocate_in_order(dtype, shape, &order)?;
    let reader = Reader::new(x.layout.permuted(order.iter().copied()));

    let (size, kept) = (x.shape()[axis], shape[axis]);
    let count = x.layout.count() / size;
    let block = (BLOCK / size).max(1);
    let share = (PIECE / size).max(1);
    let threads = context.threads.worth(count * size * 2 * ELEMENT_WORK);
    let pieces = filled_mut(&mut result)
        .chunks_mut(share * kept)
        .zip((0..).step_by(share));
    context.share(
        threads,
        count.div_ceil(share),
        pieces,
        |(results, first), scratch| {
            let blocks = results.chunks_mut(block * kept);
            for (results, lane) in blocks.zip((first..).step_by(block)) {
                let values = room(&mut scratch.floats, results.len() / kept * size);
                reader.read(elements(x), lane * size, values);
                work(values, results);
            }
            Ok(())
        },
    )?;
    launch.results.push(result);
    Ok(())
}

pub(super) fn run(
    context: &mut Context,
    axis: usize,
    function: Lanes,
    launch: &mut Launch<Storage>,
) -> Result<()> {
    if let Lanes::ArgBest { largest, last } = function {
        return in_blocks(context, axis, launch, |values, results| {
            Places {
                largest,
                last,
                values,
                results,
            }
            .dispatch();
        });
    }
    let size = launch.view(0).shape()[axis];
    in_blocks(context, axis, launch, |values, results| {
        Block {
            function,
            size,
            values,
            results,
        }
        .dispatch();
    })
}
