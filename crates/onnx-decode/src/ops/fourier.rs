//! The discrete Fourier transform, in n log n steps. A signal is `[..., n, 2]`, or `[..., n, 1]` if
//! it is real.
//!
//! A known length with small factors is a product with a small matrix for each factor, after Cooley
//! and Tukey. Any other is a convolution, after Bluestein, whose length is a power of two.

use std::f64::consts::TAU;

use unspool_ir::{DType, Draft, Result, Tensor, Trip, Var};

/// The longest transform that is one product.
const MAX_DIRECT: usize = 128;
/// Longer ones are cut into factors up to this, where they have such.
const GOOD_FACTOR: usize = 32;
/// Each factor takes an axis.
const MAX_FACTORS: usize = 6;

/// Factors of `length`, each short enough to be one product.
fn factors(length: usize) -> Option<Vec<usize>> {
    let mut factors = Vec::new();
    let mut rest = length;
    while rest > MAX_DIRECT {
        let good = (2..=GOOD_FACTOR.min(rest.isqrt())).rev();
        let factor = good
            .chain(2..=MAX_DIRECT)
            .find(|&factor| rest.is_multiple_of(factor))?;
        factors.push(factor);
        rest /= factor;
    }
    factors.push(rest);
    (rest > 0 && factors.len() <= MAX_FACTORS).then_some(factors)
}

pub(super) fn conjugate(z: Var<'_>) -> Var<'_> {
    z * z
        .builder()
        .tensor(Tensor::from([1.0, -1.0]).cast(z.dtype()))
}

/// Gives a real signal its imaginary part.
pub(super) fn complex(z: Var<'_>) -> Var<'_> {
    z.pad(-1, 0, 2 - z.size(-1), 0)
}

fn times<'g>(a: Var<'g>, b: Var<'g>) -> Var<'g> {
    // Each part of `b` meets both parts of `a`.
    let turned = b.slice(-1, 1, 2)
        * a.builder()
            .tensor(Tensor::from([-1.0, 1.0]).cast(a.dtype()));
    a * b.slice(-1, 0, 1) + a.reverse(-1) * turned
}

/// `exp(-2 pi i * steps / whole)` for int64 steps, which are reduced to one turn while they are exact.
fn turns<'g>(steps: Var<'g>, whole: Var<'g>, dtype: DType) -> Var<'g> {
    let whole = whole.maximum(1);
    let half = whole / 2;
    let nearest = (steps + half) % whole - half;
    let angle = nearest.cast(dtype) / whole.cast(dtype) * -TAU;
    steps.builder().stack(-1, &[angle.cos(), angle.sin()])
}

/// The transform as one product. `parts` is 1 for a real signal, and else 2.
fn direct(z: Var<'_>, length: usize, parts: usize) -> Result<Var<'_>> {
    let mut table = Vec::new();
    for position in 0..length {
        for part in 0..parts {
            for frequency in 0..length {
                let steps = position * frequency % length;
                let (sin, cos) = (-TAU * steps as f64 / length as f64).sin_cos();
                // The zeros are exact, so that a real signal's first and middle bins are real.
                let [sin, cos] = [sin, cos].map(|it| if it.abs() < 1e-12 { 0.0 } else { it });
                table.extend([[cos, sin], [-sin, cos]][part]);
            }
        }
    }
    let table = Tensor::new([length * parts, length * 2], table)?.cast(z.dtype());
    let spectrum = z.flatten(-2, -1).matmul(z.builder().tensor(table));
    Ok(spectrum.unflatten(-1, [length, 2]))
}

fn by_factors<'g>(z: Var<'g>, factors: &[usize], parts: usize) -> Result<Var<'g>> {
    let g = z.builder();
    let first = factors[0];
    let rest: usize = factors[1..].iter().product();
    if factors.len() == 1 {
        return direct(z, first, parts);
    }
    let columns = direct(
        z.unflatten(-2, [first, rest]).transpose(-3, -2),
        first,
        parts,
    )?;
    let steps = g.range(rest).unsqueeze(1) * g.range(first);
    let turned = times(
        columns,
        turns(steps, g.constant((first * rest) as i64), z.dtype()),
    );
    let rows = by_factors(turned.transpose(-3, -2), &factors[1..], 2)?;
    Ok(rows.transpose(-3, -2).flatten(-3, -2))
}

/// Stockham's transform of a complex signal whose length is 2 to the power of `stages`.
fn by_halves<'g>(z: Var<'g>, stages: Var<'g>) -> Var<'g> {
    let draft = Draft::of(z);
    let yes = draft.flag(true);
    let length = z.size(-2);
    let positions = z.builder().range(length);
    let outputs = draft.repeat(stages, yes, &[z, draft.int(1)], |_, carried| {
        // Runs of `done` positions are transformed, and are merged in pairs.
        let (z, done) = (carried[0], carried[1]);
        let merged = done * 2;
        let source = positions / merged * done + positions % done;
        let odd = times(
            z.gather(-2, source + length / 2),
            turns(positions, merged, z.dtype()),
        );
        Trip {
            condition: yes,
            carried: vec![z.gather(-2, source) + odd, merged],
            collected: vec![],
        }
    });
    outputs.first().copied().unwrap_or(z)
}

fn by_convolution(z: Var<'_>) -> Var<'_> {
    let g = z.builder();
    let dtype = z.dtype();
    let length = z.size(-2);
    let powers = g.tensor(Tensor::from_iter((0..33).map(|power| 1_i64 << power)));
    let stages = powers.lt(length * 2 - 1).cast(DType::I64).sum(0);
    let padded = powers.gather(0, stages);
    let positions = g.range(padded);
    let distances = positions.minimum(padded - positions);
    let chirp = turns(distances * distances, length * 2, dtype);

    // The mean belongs to the first bin alone, and its rounding errors would reach all.
    let total = z.sum(-2).unsqueeze(-2);
    let centred = z - total / length.cast(dtype);
    let signal = times(centred.gather(-2, positions.minimum(length - 1)), chirp);
    let signal = positions.lt(length).unsqueeze(1).select(signal, 0);
    let product = times(
        by_halves(signal, stages),
        by_halves(conjugate(chirp), stages),
    );
    let convolved = conjugate(by_halves(conjugate(product), stages)) / padded.cast(dtype);
    let bins = g.range(length);
    let spectrum = times(convolved, chirp).gather(-2, bins);
    bins.equal(0).unsqueeze(1).select(total, spectrum)
}

/// The forward transform along the last axis but one.
pub(super) fn transform(z: Var<'_>) -> Result<Var<'_>> {
    let shape = Draft::of(z).shape(z);
    let [.., length, parts] = &shape[..] else {
        return Ok(z);
    };
    match (length.size().and_then(factors), parts.size()) {
        (Some(factors), Some(parts @ (1 | 2))) => by_factors(z, &factors, parts),
        (Some(factors), _) => by_factors(complex(z), &factors, 2),
        (None, _) => Ok(by_convolution(complex(z))),
    }
}
