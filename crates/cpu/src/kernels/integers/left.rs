//! What the integer product asks of its left operand.

use rten_simd::Isa;

use crate::codes::Codes;

/// Adding this leaves a small float's nearest whole number in its low bits.
pub(super) const ROUNDER: f32 = 12_582_912.0;

/// Rows of whole numbers.
pub(in crate::kernels) trait IntegerLeft {
    /// For each row, what 1 stands for. NaN if the row is not finite.
    fn units(&self) -> &[f32];

    /// The products of `R` rows with `S` strips of `W` columns, whose zero points are taken off.
    fn sums<I: Isa, const R: usize, const S: usize, const W: usize>(
        &self,
        isa: I,
        codes: &Codes,
        row: usize,
        strip: usize,
    ) -> [[I::F32; S]; R];
}
