//! The widths by which weights are laid out, which follow from this machine's vectors.

use std::sync::LazyLock;

use rten_simd::ops::BitOps;
use rten_simd::{Isa, SimdOp};

/// Floats in a cache line, and in the widest vector.
pub(crate) const LINE: usize = 16;

/// The columns of one panel on this machine.
pub(crate) fn panel_width() -> usize {
    struct Lanes;
    impl SimdOp for Lanes {
        type Output = usize;

        fn eval<I: Isa>(self, isa: I) -> usize {
            isa.f32().len()
        }
    }
    static WIDTH: LazyLock<usize> = LazyLock::new(|| 2 * Lanes.dispatch());
    *WIDTH
}

/// The columns of a strip, which are a vector's lanes. A panel is two strips.
pub(crate) fn strip_width() -> usize {
    panel_width() / 2
}
