//! The innermost loop of the integer product: sums of 16-bit or 8-bit numbers times bytes.

use crate::codes::{QUAD, Quad, place_in_quad};

/// The part of a row that meets one quad.
pub(super) type Steps = [i16; QUAD];
/// The same in 8 bits, and in the order of a quad.
pub(super) type ByteSteps = [i8; QUAD];
/// For each of `R` rows and `S` strips, the sum for each of its `W` columns.
pub(super) type Totals<const R: usize, const S: usize, const W: usize> = [[[i32; W]; S]; R];

/// The rows and the strips are equally long.
#[inline(always)]
pub(super) fn dots<const R: usize, const S: usize, const W: usize>(
    rows: [&[Steps]; R],
    strips: [&[[Quad; W]]; S],
) -> Totals<R, S, W> {
    #[cfg(target_arch = "x86_64")]
    #[expect(
        unsafe_code,
        reason = "the compiler does not find the instructions that multiply and add pairs"
    )]
    // SAFETY: each function is safe apart from needing the instructions that have just been found.
    unsafe {
        if W == 16 && is_x86_feature_detected!("avx512bw") {
            return match is_x86_feature_detected!("avx512vnni") {
                true => x86::with_vnni(rows, strips),
                false => x86::with_avx512(rows, strips),
            };
        }
        if W == 8 && is_x86_feature_detected!("avx2") {
            return x86::with_avx2(rows, strips);
        }
    }
    portable(rows, strips, place_in_quad)
}

/// Whether [`byte_dots`] is faster than [`dots`] on this machine.
pub(super) fn has_byte_dots() -> bool {
    #[cfg(target_arch = "x86_64")]
    return crate::widths::strip_width() == 16 && is_x86_feature_detected!("avx512vnni");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// [`dots`] for rows of bytes.
#[inline(always)]
pub(super) fn byte_dots<const R: usize, const S: usize, const W: usize>(
    rows: [&[ByteSteps]; R],
    strips: [&[[Quad; W]]; S],
) -> Totals<R, S, W> {
    #[cfg(target_arch = "x86_64")]
    #[expect(
        unsafe_code,
        reason = "the compiler does not find the instruction that multiplies and adds four bytes"
    )]
    if W == 16 && is_x86_feature_detected!("avx512vnni") {
        // SAFETY: the function is safe apart from needing the instructions that have just been found.
        return unsafe { x86::bytes_with_vnni(rows, strips) };
    }
    portable(rows, strips, |place| place)
}

/// `place` says which byte of a quad meets each step.
#[inline(always)]
fn portable<T: Copy + Into<i32>, const R: usize, const S: usize, const W: usize>(
    rows: [&[[T; QUAD]]; R],
    strips: [&[[Quad; W]]; S],
    place: impl Fn(usize) -> usize,
) -> Totals<R, S, W> {
    let mut totals = [[[0_i32; W]; S]; R];
    for s in 0..S {
        for (at, quads) in strips[s].iter().enumerate() {
            for r in 0..R {
                for (step, &x) in rows[r][at].iter().enumerate() {
                    for (total, quad) in totals[r][s].iter_mut().zip(quads) {
                        let product = x.into() * i32::from(quad[place(step)]);
                        *total = total.wrapping_add(product);
                    }
                }
            }
        }
    }
    totals
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use crate::codes::Quad;
    use crate::kernels::dots::{ByteSteps, Steps, Totals};

    #[inline]
    #[target_feature(enable = "avx512f")]
    fn load_512<const W: usize>(quads: [Quad; W]) -> __m512i {
        let [low, high] = bytemuck::cast::<_, [__m256i; 2]>(quads);
        _mm512_inserti64x4::<1>(_mm512_castsi256_si512(low), high)
    }

    #[inline]
    #[target_feature(enable = "avx512f")]
    fn store_512<const W: usize>(sums: __m512i) -> [i32; W] {
        bytemuck::cast([
            _mm512_castsi512_si256(sums),
            _mm512_extracti64x4_epi64::<1>(sums),
        ])
    }

    #[target_feature(enable = "avx512vnni")]
    pub fn bytes_with_vnni<const R: usize, const S: usize, const W: usize>(
        mut rows: [&[ByteSteps]; R],
        mut strips: [&[[Quad; W]]; S],
    ) -> Totals<R, S, W> {
        let count = equalise(&mut rows, &mut strips);
        let mut sums = [[_mm512_setzero_si512(); S]; R];
        for at in 0..count {
            let mut weights = [_mm512_setzero_si512(); S];
            for s in 0..S {
                weights[s] = load_512(strips[s][at]);
            }
            for r in 0..R {
                let steps = _mm512_set1_epi32(bytemuck::cast(rows[r][at]));
                for s in 0..S {
                    sums[r][s] = _mm512_dpbusd_epi32(sums[r][s], weights[s], steps);
                }
            }
        }
        let mut totals = [[[0; W]; S]; R];
        for r in 0..R {
            for s in 0..S {
                totals[r][s] = store_512(sums[r][s]);
            }
        }
        totals
    }

    /// Cuts all to one length, which it gives, so that one bounds check serves them all.
    #[inline(always)]
    fn equalise<A, B>(rows: &mut [&[A]], strips: &mut [&[B]]) -> usize {
        let count = strips[0].len();
        for row in rows {
            *row = &row[..count];
        }
        for strip in strips {
            *strip = &strip[..count];
        }
        count
    }

    /// Defines [`dots`](super::dots) for strips that are one vector wide.
    macro_rules! dots_with {
        (
            $name:ident, $features:literal, splat: $splat:ident, and: $and:ident, shift: $shift:ident,
            load: $load:path, store: $store:path, add_pairs: $add_pairs:expr
        ) => {
            #[target_feature(enable = $features)]
            pub fn $name<const R: usize, const S: usize, const W: usize>(
                mut rows: [&[Steps]; R],
                mut strips: [&[[Quad; W]]; S],
            ) -> Totals<R, S, W> {
                let count = equalise(&mut rows, &mut strips);
                let low_bytes = $splat(0x00ff_00ff);
                let mut sums = [[$splat(0); S]; R];
                for at in 0..count {
                    for half in 0..2 {
                        let mut weights = [low_bytes; S];
                        for s in 0..S {
                            let both = $load(strips[s][at]);
                            weights[s] = match half {
                                0 => $and(both, low_bytes),
                                _ => $shift::<8>(both),
                            };
                        }
                        for r in 0..R {
                            let pair = $splat(bytemuck::cast(rows[r][at].as_chunks::<2>().0[half]));
                            for s in 0..S {
                                sums[r][s] = $add_pairs(sums[r][s], pair, weights[s]);
                            }
                        }
                    }
                }
                let mut totals = [[[0; W]; S]; R];
                for r in 0..R {
                    for s in 0..S {
                        totals[r][s] = $store(sums[r][s]);
                    }
                }
                totals
            }
        };
    }

    dots_with!(
        with_avx2, "avx2", splat: _mm256_set1_epi32, and: _mm256_and_si256, shift: _mm256_srli_epi16,
        load: bytemuck::cast, store: bytemuck::cast,
        add_pairs: |sum, a, b| _mm256_add_epi32(sum, _mm256_madd_epi16(a, b))
    );
    dots_with!(
        with_avx512, "avx512bw", splat: _mm512_set1_epi32, and: _mm512_and_si512, shift: _mm512_srli_epi16,
        load: load_512, store: store_512,
        add_pairs: |sum, a, b| _mm512_add_epi32(sum, _mm512_madd_epi16(a, b))
    );
    dots_with!(
        with_vnni, "avx512bw,avx512vnni", splat: _mm512_set1_epi32, and: _mm512_and_si512, shift: _mm512_srli_epi16,
        load: load_512, store: store_512,
        add_pairs: _mm512_dpwssd_epi32
    );
}

#[test]
fn every_form_gives_the_same_sums() {
    fn check<const W: usize>() {
        let mut rng = fastrand::Rng::with_seed(0);
        let mut row = |_| [(); QUAD].map(|()| rng.i16(..));
        let rows = [(); 3].map(|()| Vec::from_iter((0..64).map(&mut row)));
        let mut quads = |_| [(); W].map(|()| rng.u32(..).to_le_bytes());
        let strips = [(); 2].map(|()| Vec::from_iter((0..64).map(&mut quads)));
        let rows = rows.each_ref().map(Vec::as_slice);
        let strips = strips.each_ref().map(Vec::as_slice);
        assert_eq!(dots(rows, strips), portable(rows, strips, place_in_quad));

        let bytes = rows.map(|row| Vec::from_iter(row.iter().map(|it| it.map(|x| x as i8))));
        let bytes = bytes.each_ref().map(Vec::as_slice);
        assert_eq!(byte_dots(bytes, strips), portable(bytes, strips, |at| at));
    }
    check::<8>();
    check::<16>();
}
