//! The most float32 arithmetic that the cores can do, which bounds every runtime.

use std::hint::black_box;
use std::time::{Duration, Instant};

use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, SimdOp};

/// Independent sums: enough to hide the latency of two multiply-add units, and few enough to stay
/// in registers.
const SUMS: usize = 12;
const ROUNDS: usize = 10_000;
const TRIAL: Duration = Duration::from_millis(50);
const TRIALS: usize = 8;

/// Multiply-adds on registers alone. Gives how many it did.
struct Burst;

impl SimdOp for Burst {
    type Output = usize;

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) -> usize {
        let ops = isa.f32();
        let half = ops.splat(black_box(0.5));
        let mut sums = [half; SUMS];
        for sum in &mut sums {
            *sum = ops.splat(black_box(1.0));
        }
        for _ in 0..ROUNDS {
            for sum in &mut sums {
                *sum = ops.mul_add(*sum, half, half);
            }
        }
        black_box(sums);
        ROUNDS * SUMS * ops.len()
    }
}

/// Multiply-adds in a second, on all threads at once: the best of a few trials.
pub fn measure() -> f64 {
    let trial = |_| {
        let start = Instant::now();
        let counts = rayon::broadcast(|_| {
            let mut count = 0;
            while start.elapsed() < TRIAL {
                count += Burst.dispatch();
            }
            count
        });
        counts.iter().sum::<usize>() as f64 / start.elapsed().as_secs_f64()
    };
    (0..TRIALS).map(trial).fold(0.0, f64::max)
}
