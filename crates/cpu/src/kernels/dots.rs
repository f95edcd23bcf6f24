//! The innermost loop of the integer product: sums of 16-bit numbers times bytes.

#![expect(clippy::needless_range_loop, reason = "an index serves several arrays")]

use crate::codes::{QUAD, Quad, STRIP, place_in_quad};

/// The part of a row that meets one quad.
pub(super) type Steps = [i16; QUAD];
/// For each of `R` rows and `S` strips, the sum for each column.
pub(super) type Totals<const R: usize, const S: usize> = [[[i32; STRIP]; S]; R];

/// The rows and the strips are equally long.
#[inline(always)]
pub(super) fn dots<const R: usize, const S: usize>(
    rows: [&[Steps]; R],
    strips: [&[Quad]; S],
) -> Totals<R, S> {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[expect(
            unsafe_code,
            reason = "the compiler does not find the instruction that multiplies and adds pairs"
        )]
        // SAFETY: the function is safe apart from needing AVX2, which has just been found.
        return unsafe { with_avx2(rows, strips) };
    }
    portable(rows, strips)
}

#[inline(always)]
fn portable<const R: usize, const S: usize>(
    rows: [&[Steps]; R],
    strips: [&[Quad]; S],
) -> Totals<R, S> {
    let mut totals = [[[0_i32; STRIP]; S]; R];
    for s in 0..S {
        for (at, quad) in strips[s].iter().enumerate() {
            for r in 0..R {
                for (step, &x) in rows[r][at].iter().enumerate() {
                    for (column, total) in totals[r][s].iter_mut().enumerate() {
                        *total = total.wrapping_add(
                            i32::from(x) * i32::from(quad[place_in_quad(column, step)]),
                        );
                    }
                }
            }
        }
    }
    totals
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn with_avx2<const R: usize, const S: usize>(
    mut rows: [&[Steps]; R],
    mut strips: [&[Quad]; S],
) -> Totals<R, S> {
    use std::arch::x86_64::{
        __m256i, _mm256_add_epi32, _mm256_and_si256, _mm256_madd_epi16, _mm256_set1_epi16,
        _mm256_set1_epi32, _mm256_setzero_si256, _mm256_srli_epi16,
    };

    // Slices of one length let one bounds check serve them all.
    let count = strips[0].len();
    for r in 0..R {
        rows[r] = &rows[r][..count];
    }
    for s in 0..S {
        strips[s] = &strips[s][..count];
    }
    let low_bytes = _mm256_set1_epi16(0xff);
    let mut sums = [[_mm256_setzero_si256(); S]; R];
    for at in 0..count {
        for half in 0..2 {
            let mut weights = [_mm256_setzero_si256(); S];
            for s in 0..S {
                let both: __m256i = bytemuck::cast(strips[s][at]);
                weights[s] = if half == 0 {
                    _mm256_and_si256(both, low_bytes)
                } else {
                    _mm256_srli_epi16::<8>(both)
                };
            }
            for r in 0..R {
                let pair = _mm256_set1_epi32(bytemuck::cast(rows[r][at].as_chunks::<2>().0[half]));
                for s in 0..S {
                    sums[r][s] = _mm256_add_epi32(sums[r][s], _mm256_madd_epi16(pair, weights[s]));
                }
            }
        }
    }
    sums.map(|row| row.map(bytemuck::cast))
}

#[test]
fn every_form_gives_the_same_sums() {
    let mut rng = fastrand::Rng::with_seed(0);
    let rows = [(); 3].map(|()| Vec::from_iter((0..64).map(|_| [(); QUAD].map(|()| rng.i16(..)))));
    let strips =
        [(); 2].map(|()| Vec::from_iter((0..64).map(|_| [(); STRIP * QUAD].map(|()| rng.u8(..)))));
    let rows = rows.each_ref().map(Vec::as_slice);
    let strips = strips.each_ref().map(Vec::as_slice);
    assert_eq!(dots(rows, strips), portable(rows, strips));
}
