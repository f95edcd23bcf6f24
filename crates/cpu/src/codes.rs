//! The right operand of a product as one byte for each weight, laid out for integer dot products.

use unspool_ir::{Layout, Narrow, Result, allocate};

/// The columns of a strip. A panel is a whole number of them.
pub(crate) const STRIP: usize = 8;
/// The steps of the depth that are read at once.
pub(crate) const QUAD: usize = 4;

/// Four steps of a strip. Read as 16-bit numbers, the low bytes are each column's first two steps,
/// and the high bytes its last two.
pub(crate) type Quad = [u8; STRIP * QUAD];

/// Where a step of a column is in its quad.
pub(crate) const fn place_in_quad(column: usize, step: usize) -> usize {
    column * QUAD + step % 2 * 2 + step / 2
}

/// A weight is `(code - zero point) * scale`, and each column has a zero point and a scale.
pub(crate) struct Codes {
    /// Strip after strip.
    quads: Vec<Quad>,
    /// Of one strip.
    pub quad_count: usize,
    pub zero_points: Vec<[i32; STRIP]>,
    pub scales: Vec<[f32; STRIP]>,
}

impl Codes {
    /// All zeros. The columns are a whole number of strips.
    pub fn new(depth: usize, columns: usize) -> Result<Self> {
        let strips = columns / STRIP;
        let quad_count = depth.div_ceil(QUAD);
        Ok(Self {
            quads: allocate::zeroed(strips * quad_count)?,
            quad_count,
            zero_points: vec![[0; STRIP]; strips],
            scales: vec![[0.0; STRIP]; strips],
        })
    }

    #[inline(always)]
    pub fn strip(&self, number: usize) -> &[Quad] {
        &self.quads[number * self.quad_count..][..self.quad_count]
    }

    /// Copies a view `[depth..., columns]` of `source`. `place` says where each of its columns goes.
    pub fn fill(&mut self, source: &Narrow, view: &Layout, place: impl Fn(usize) -> usize) {
        let last = view.shape.len() - 1;
        let first_column = view.at(last, 0).positions();
        for column in 0..view.shape[last] {
            let position =
                |first: usize| first.wrapping_add_signed(column as isize * view.strides[last]);
            let strip = place(column) / STRIP;
            let lane = place(column) % STRIP;
            self.zero_points[strip][lane] = source.zero_points().at(position(view.offset)) as i32;
            self.scales[strip][lane] = source.scales().at(position(view.offset));
            let quads = &mut self.quads[strip * self.quad_count..];
            for (step, &first) in first_column.iter().enumerate() {
                quads[step / QUAD][place_in_quad(lane, step % QUAD)] =
                    source.codes()[position(first)];
            }
        }
    }
}
