//! The widths by which weights are laid out, which follow from this machine's vectors.

use std::sync::LazyLock;

use rten_simd::ops::BitOps;
use rten_simd::{Isa, SimdOp};

/// Floats in a cache line, and in the widest vector.
pub(crate) const LINE: usize = 16;

/// The floats in one of this machine's vectors.
fn lanes() -> usize {
    struct Count;
    impl SimdOp for Count {
        type Output = usize;

        fn eval<I: Isa>(self, isa: I) -> usize {
            isa.f32().len()
        }
    }
    static LANES: LazyLock<usize> = LazyLock::new(|| Count.dispatch());
    *LANES
}

/// The columns of a panel of floats, which is two vectors wide.
pub(crate) fn panel_width() -> usize {
    2 * lanes()
}

/// The columns of a strip of codes, which is one.
pub(crate) fn strip_width() -> usize {
    lanes()
}
