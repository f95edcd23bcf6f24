//! Comparing results relatively, so that small values cannot pass as zeros.

use std::fmt::Display;

use unspool::{NamedTensors, Tensor};

/// How far a float may be from the expected one: `absolute + relative * |expected|`.
#[derive(Clone, Copy, Debug)]
pub struct Tolerance {
    pub relative: f64,
    pub absolute: f64,
    /// Whether an element counts as no smaller than is typical of its tensor (up to 1). A sum that
    /// cancels to nearly zero is only as exact as its terms.
    pub allows_cancellation: bool,
}

impl Tolerance {
    /// For float32 arithmetic in general. The absolute part is one rounding of a value near 1.
    pub const DEFAULT: Self = Self {
        relative: 1e-4,
        absolute: 1e-7,
        allows_cancellation: true,
    };

    /// For results in which nothing cancels: each element is right to its own size, down to the
    /// subnormals, which a GPU may flush to zero.
    pub const EACH_ELEMENT: Self = Self {
        relative: 1e-4,
        absolute: f32::MIN_POSITIVE as f64,
        allows_cancellation: false,
    };

    /// That of ONNX's own operator tests.
    pub const ONNX: Self = Self {
        relative: 1e-3,
        absolute: 1e-7,
        allows_cancellation: false,
    };

    /// Describes the first of the `expected` tensors that `got` lacks or has wrong.
    pub fn mismatch(self, got: &NamedTensors, expected: &NamedTensors) -> Option<String> {
        if expected.is_empty() {
            return Some("nothing is expected, so nothing would be checked".into());
        }
        expected.iter().find_map(|(name, want)| {
            let Some(have) = got.get(name) else {
                return Some(format!("'{name}' is missing"));
            };
            let fault = self.fault(have, want)?;
            Some(format!("'{name}' {fault}\n got {have:?}\nwant {want:?}"))
        })
    }

    #[track_caller]
    pub fn assert(self, got: &NamedTensors, expected: &NamedTensors, what: impl Display) {
        if let Some(mismatch) = self.mismatch(got, expected) {
            panic!("{what}: {mismatch}");
        }
    }

    fn fault(self, got: &Tensor, want: &Tensor) -> Option<String> {
        if got.shape() != want.shape() {
            return Some("has another shape".into());
        }
        if got.dtype().is_float() != want.dtype().is_float() {
            return Some("has another type".into());
        }
        if !want.dtype().is_float() {
            return first_unlike(&got.to_vec::<i64>(), &want.to_vec(), |a, b| a == b);
        }
        let want = want.to_vec::<f64>();
        let least_size = if self.allows_cancellation {
            median_size(&want).min(1.0)
        } else {
            0.0
        };
        first_unlike(&got.to_vec(), &want, |got, want| {
            if !want.is_finite() {
                return got == want || got.is_nan() && want.is_nan();
            }
            (got - want).abs() <= self.absolute + self.relative * want.abs().max(least_size)
        })
    }
}

fn first_unlike<T: Copy + std::fmt::Debug>(
    got: &[T],
    want: &[T],
    is_like: impl Fn(T, T) -> bool,
) -> Option<String> {
    let at = (0..want.len()).find(|&at| !is_like(got[at], want[at]))?;
    Some(format!("has {:?} at {at}, not {:?}", got[at], want[at]))
}

/// Leaves out zeros, which are mostly padding.
fn median_size(values: &[f64]) -> f64 {
    let mut sizes: Vec<_> = values.iter().map(|value| value.abs()).collect();
    sizes.retain(|size| size.is_normal());
    if sizes.is_empty() {
        return 0.0;
    }
    let middle = sizes.len() / 2;
    *sizes.select_nth_unstable_by(middle, f64::total_cmp).1
}

#[test]
fn wrong_results_do_not_pass() {
    let y = |tensor: Tensor| NamedTensors::from_iter([("y", tensor)]);
    let passes = |tolerance: Tolerance, got: &[f64], want: &[f64]| {
        tolerance
            .mismatch(&y(got.into()), &y(want.into()))
            .is_none()
    };
    for tolerance in [Tolerance::DEFAULT, Tolerance::EACH_ELEMENT, Tolerance::ONNX] {
        assert!(passes(
            tolerance,
            &[0.010_000_1, f64::NAN],
            &[0.01, f64::NAN]
        ));
        assert!(!passes(tolerance, &[0.010_05], &[0.01]));
        assert!(!passes(tolerance, &[0.0; 3], &[2.5e-6; 3]));
        assert!(!passes(tolerance, &[1e6, 0.0, 0.0], &[1e6, 1e-5, 1e-5]));
        assert!(!passes(tolerance, &[f64::NAN], &[1.0]));
        assert!(!passes(tolerance, &[1.0], &[f64::INFINITY]));
    }
    assert!(passes(Tolerance::DEFAULT, &[1.0, 1e-6], &[1.0, 0.0]));
    assert!(!passes(Tolerance::EACH_ELEMENT, &[1.0, 0.0], &[1.0, 1e-30]));

    let differ = |got, want| Tolerance::DEFAULT.mismatch(&got, &want).is_some();
    let empty = |shape: [usize; 2]| y(Tensor::new(shape, Vec::<f32>::new()).unwrap());
    assert!(differ(empty([0, 2]), empty([0, 3])));
    assert!(differ(y([i64::MAX].into()), y([i64::MAX - 1].into())));
    assert!(differ(y([1.5_f32].into()), y([1_i64].into())));
    assert!(differ(NamedTensors::default(), empty([0, 2])));
    assert!(differ(empty([0, 2]), NamedTensors::default()));
}
