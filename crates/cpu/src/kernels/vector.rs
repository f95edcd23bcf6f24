//! The functions of a gate on one SIMD vector, and applying a function to a slice.
//!
//! Sigmoid and tanh are most of a recurrent step after its product, and these take half the
//! instructions of a general exponential. Their error is a few units in the last place.

use rten_simd::ops::{BitOps, FloatOps, IntOps, NumOps};
use rten_simd::{Isa, Simd, SimdUnaryOp};

/// `x` within bounds. NaN stays NaN, which a SIMD minimum does not promise.
#[inline(always)]
pub(super) fn bounded<I: Isa>(isa: I, x: I::F32, low: f32, high: f32) -> I::F32 {
    let ops = isa.f32();
    let (low, high) = (ops.splat(low), ops.splat(high));
    let x = ops.select(low, x, ops.gt(low, x));
    ops.select(high, x, ops.gt(x, high))
}

/// `(scale, rest)` such that `exp(x) = scale * (1 + rest)`, for `x` from -87 to 89. The scale is a
/// power of two, and infinite at the top of that range.
#[inline(always)]
fn split_exp<I: Isa>(isa: I, x: I::F32) -> (I::F32, I::F32) {
    // Adding 1.5 * 2^23 rounds to an integer, which is then the low bits. 127 is the exponent's bias.
    const SHIFTER: f32 = 12_582_912.0 + 127.0;
    // ln 2 in two parts, the first of which any exponent multiplies exactly.
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - 355.0 / 512.0) as f32;
    let ops = isa.f32();
    let shifted = ops.mul_add(x, ops.splat(std::f32::consts::LOG2_E), ops.splat(SHIFTER));
    let exponent = ops.sub(shifted, ops.splat(SHIFTER));
    let reduced = ops.mul_add(exponent, ops.splat(-LN_2_HIGH), x);
    let reduced = ops.mul_add(exponent, ops.splat(-LN_2_LOW), reduced);
    let scale = isa
        .i32()
        .shift_left::<23>(shifted.reinterpret_cast())
        .reinterpret_cast();

    // Taylor's series of (exp(r) - 1 - r) / r^2, whose next term is below 2e-8 of the result.
    let mut series = ops.splat(1.0 / 5040.0);
    for factorial in [720.0, 120.0, 24.0, 6.0, 2.0] {
        series = ops.mul_add(series, reduced, ops.splat(1.0 / factorial));
    }
    (
        scale,
        ops.mul_add(series, ops.mul(reduced, reduced), reduced),
    )
}

pub(super) struct Sigmoid;

impl SimdUnaryOp<f32> for Sigmoid {
    #[inline(always)]
    fn eval<I: Isa>(&self, isa: I, x: I::F32) -> I::F32 {
        let ops = isa.f32();
        let (scale, rest) = split_exp(isa, bounded(isa, ops.neg(x), -87.0, 89.0));
        ops.div(
            ops.one(),
            ops.mul_add(scale, ops.add(ops.one(), rest), ops.one()),
        )
    }
}

pub(super) struct Tanh;

impl SimdUnaryOp<f32> for Tanh {
    #[inline(always)]
    fn eval<I: Isa>(&self, isa: I, x: I::F32) -> I::F32 {
        let ops = isa.f32();
        let (scale, rest) = split_exp(isa, bounded(isa, ops.add(x, x), -20.0, 20.0));
        // exp(2x) - 1, with no cancellation near 0.
        let above_one = ops.mul_add(scale, rest, ops.sub(scale, ops.one()));
        ops.div(above_one, ops.add(above_one, ops.splat(2.0)))
    }
}

pub(super) struct Erf;

impl SimdUnaryOp<f32> for Erf {
    /// Takes Taylor's series near 0, where the library's error of 1e-7 is most of the value.
    #[inline(always)]
    fn eval<I: Isa>(&self, isa: I, x: I::F32) -> I::F32 {
        let ops = isa.f32();
        let square = ops.mul(x, x);
        let mut series = ops.splat(-1.0 / 42.0);
        for coefficient in [0.1, -1.0 / 3.0, 1.0] {
            series = ops.mul_add(series, square, ops.splat(coefficient));
        }
        let near_zero = ops.mul(
            ops.mul(x, ops.splat(std::f32::consts::FRAC_2_SQRT_PI)),
            series,
        );
        let elsewhere = rten_vecmath::Erf {}.eval(isa, x);
        ops.select(near_zero, elsewhere, ops.lt(ops.abs(x), ops.splat(0.25)))
    }
}

/// Up to this angle, [`sines`] loses nothing in taking whole half turns away.
pub(super) const MAX_ANGLE: f32 = 1e5;

/// Writes the sine of each angle plus `QUARTERS` quarter turns, which are 0 or 1. It is plain
/// arithmetic in float64, which the compiler vectorises.
#[inline(always)]
pub(super) fn sines<const QUARTERS: u8>(angles: &[f32], target: &mut [f32]) {
    // Adding 1.5 * 2^52 rounds to an integer, which is then the low bits.
    const SHIFTER: f64 = 6_755_399_441_055_744.0;
    // Pi in two parts, the first of which any count of half turns multiplies exactly.
    const PI_HIGH: f64 = 3_373_259_426.0 / 1_073_741_824.0;
    const PI_LOW: f64 = 1.215_420_101_301_238_4e-10;
    let shift = f64::from(QUARTERS) / 2.0;
    for (result, &angle) in target.iter_mut().zip(angles) {
        let angle = f64::from(angle);
        let shifted = angle * std::f64::consts::FRAC_1_PI + shift + SHIFTER;
        let half_turns = shifted - SHIFTER - shift;
        let reduced = angle - half_turns * PI_HIGH - half_turns * PI_LOW;
        // Taylor's series of sin(r) / r, whose next term is below 1e-9.
        let square = reduced * reduced;
        let mut series = 1.0;
        for divisor in [156.0, 110.0, 72.0, 42.0, 20.0, 6.0] {
            series = 1.0 - series * square * (1.0 / divisor);
        }
        let sign = shifted.to_bits() << 63;
        *result = f64::from_bits((reduced * series).to_bits() ^ sign) as f32;
    }
}

/// Writes `function` of each element of `source` to `target`, which is as long.
#[inline(always)]
pub(super) fn apply<I: Isa>(
    isa: I,
    function: impl SimdUnaryOp<f32>,
    source: &[f32],
    target: &mut [f32],
) {
    let ops = isa.f32();
    let lanes = ops.len();
    let whole = source.len() / lanes * lanes;
    for (from, to) in source
        .chunks_exact(lanes)
        .zip(target.chunks_exact_mut(lanes))
    {
        ops.store(function.eval(isa, ops.load(from)), to);
    }
    if whole < source.len() {
        let last = function
            .eval(isa, ops.load_pad(&source[whole..]).0)
            .to_array();
        target[whole..].copy_from_slice(&last.as_ref()[..source.len() - whole]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(function: impl SimdUnaryOp<f32>, exact: fn(f64) -> f64) {
        let small = (0..300).map(|step| 0.8_f32.powi(step));
        let ramp = (0..9000)
            .map(|step| step as f32 * 0.01)
            .chain([1e30, f32::INFINITY]);
        for x in small.chain(ramp).flat_map(|x| [x, -x]) {
            let (got, wanted) = (f64::from(function.scalar_eval(x)), exact(x.into()));
            assert!(
                (got - wanted).abs() <= 4e-7 * wanted.abs() + 1e-38,
                "{x}: {got}, not {wanted}"
            );
        }
        assert!(function.scalar_eval(f32::NAN).is_nan());
    }

    #[test]
    fn sines_and_cosines_are_accurate_next_to_their_zeros() {
        let zeros =
            (-60_000..60_000).map(|quarters| f64::from(quarters) * std::f64::consts::FRAC_PI_2);
        let ramp = (-700..700).map(|step| f64::from(step) * 0.01);
        let angles: Vec<_> = zeros.chain(ramp).map(|angle| angle as f32).collect();
        let [mut sin, mut cos] = [angles.clone(), angles.clone()];
        sines::<0>(&angles, &mut sin);
        sines::<1>(&angles, &mut cos);
        for (at, &angle) in angles.iter().enumerate() {
            let wanted = f64::from(angle).sin_cos();
            for (got, wanted) in [(sin[at], wanted.0), (cos[at], wanted.1)] {
                assert!(
                    (f64::from(got) - wanted).abs() <= 1e-7 * wanted.abs(),
                    "{angle}: {got}, not {wanted}"
                );
            }
        }
    }

    #[test]
    fn sigmoid_and_tanh_are_accurate_relative_to_their_values() {
        check(Sigmoid, |x| 1.0 / (1.0 + (-x).exp()));
        check(Tanh, f64::tanh);
        assert_eq!([-1e30, 1e30].map(|x| Sigmoid.scalar_eval(x)), [0.0, 1.0]);
        assert_eq!([-1e30, 1e30].map(|x| Tanh.scalar_eval(x)), [-1.0, 1.0]);
    }
}
