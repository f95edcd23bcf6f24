//! Softmax, normalisation and reductions on float32.
//!
//! Several lanes are read into the cache at a time. The result has their axis last in memory.

use rten_simd::{Isa, SimdOp};
use unspool_ir::{Binary, Lanes, Reduction, Result, Shape, Storage};
use unspool_oracle::Number;
use unspool_runtime::Launch;

use super::copy::{ELEMENT_WORK, PIECE, Reader};
use super::vector;
use crate::context::{Context, room};
use crate::memory::{elements, filled_mut};

/// The elements that are in the nearest cache together, if a lane is no longer.
const BLOCK: usize = 2048;
/// Partial results that are kept apart, so that a fold vectorises.
const WAYS: usize = 8;

pub(super) fn is_tuned(function: Lanes) -> bool {
    match function {
        Lanes::Softmax { .. } | Lanes::Normalize { .. } => true,
        Lanes::Reduce(reduction) => reduction != Reduction::Product,
        Lanes::ArgBest { .. } | Lanes::TopK { .. } | Lanes::CumSum => false,
    }
}

#[inline(always)]
fn fold<T: Copy>(
    lane: &[f32],
    identity: T,
    term: impl Fn(f32) -> T,
    join: impl Fn(T, T) -> T,
) -> T {
    let (whole, rest) = lane.as_chunks::<WAYS>();
    let mut totals = [identity; WAYS];
    for chunk in whole {
        for (total, &x) in totals.iter_mut().zip(chunk) {
            *total = join(*total, term(x));
        }
    }
    totals
        .into_iter()
        .chain(rest.iter().map(|&x| term(x)))
        .fold(identity, join)
}

/// In float64, so that a long lane loses nothing.
#[inline(always)]
fn sum(lane: &[f32], term: impl Fn(f64) -> f64) -> f64 {
    fold(lane, 0.0, |x| term(x.into()), |a, b| a + b)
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
            // A NaN is passed over here, and reaches all of its lane through the sum.
            let largest = fold(
                lane,
                f32::NEG_INFINITY,
                |x| x,
                |a, b| if b > a { b } else { a },
            );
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
    fn reduce(self, reduction: Reduction) {
        let largest = |a, b| f32::arithmetic(Binary::Max, a, b);
        let smallest = |a, b| f32::arithmetic(Binary::Min, a, b);
        for (result, lane) in self
            .results
            .iter_mut()
            .zip(self.values.chunks_exact(self.size))
        {
            *result = match reduction {
                Reduction::Sum => sum(lane, |x| x) as f32,
                Reduction::Max => fold(lane, f32::NEG_INFINITY, |x| x, largest),
                Reduction::Min => fold(lane, f32::INFINITY, |x| x, smallest),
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
            Lanes::Reduce(reduction) => self.reduce(reduction),
            Lanes::ArgBest { .. } | Lanes::TopK { .. } | Lanes::CumSum => {
                unreachable!("they are not tuned")
            }
        }
    }
}

pub(super) fn run(
    context: &mut Context,
    axis: usize,
    function: Lanes,
    launch: &mut Launch<Storage>,
) -> Result<()> {
    let (x, shape) = (launch.view(0), launch.shape());
    let mut order = x.layout.memory_order();
    order.retain(|other| *other != axis);
    order.push(axis);
    let stored: Shape = order.iter().map(|&axis| shape[axis]).collect();
    let mut result = context.pool.allocate(x.dtype, &stored)?;
    let reader = Reader::new(x.layout.permuted(order.iter().copied()));

    let (size, kept) = (x.shape()[axis], shape[axis]);
    let count = x.layout.count() / size;
    let block = (BLOCK / size).max(1);
    let share = (PIECE / size).max(1);
    let threads = context.threads.worth(count * size * 2 * ELEMENT_WORK);
    let pieces = filled_mut::<f32>(&mut result)
        .chunks_mut(share * kept)
        .zip((0..).step_by(share));
    context.share(
        threads,
        count.div_ceil(share),
        pieces,
        |(results, first), scratch| {
            for (results, lane) in results
                .chunks_mut(block * kept)
                .zip((first..).step_by(block))
            {
                let values = room(&mut scratch.floats, results.len() / kept * size);
                reader.read(elements(x), lane * size, values);
                Block {
                    function,
                    size,
                    values,
                    results,
                }
                .dispatch();
            }
            Ok(())
        },
    )?;
    let layout = result.layout.unpermuted(&order);
    launch.results.push(result.with_layout(layout));
    Ok(())
}
