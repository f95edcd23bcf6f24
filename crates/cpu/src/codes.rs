//! The right operand of a product as one byte for each weight, laid out for integer dot products.

use unspool_ir::{Layout, Narrow, Result, allocate};

use crate::widths::{LINE, strip_width};

/// The steps of the depth that are read at once.
pub(crate) const QUAD: usize = 4;

/// Four steps of one column. Read as 16-bit numbers, the low bytes are its first two steps, and the
/// high bytes its last two.
pub(crate) type Quad = [u8; QUAD];

/// Where a step is in its quad.
pub(crate) const fn place_in_quad(step: usize) -> usize {
    step % 2 * 2 + step / 2
}

/// A weight is `(code - zero point) * scale`, and each column has a zero point and a scale.
pub(crate) struct Codes {
    /// Strip after strip, from `start`. In a strip, the quads of its columns take turns.
    quads: Vec<Quad>,
    /// On a cache line.
    start: usize,
    /// Of one column.
    pub quad_count: usize,
    pub zero_points: Vec<i32>,
    pub scales: Vec<f32>,
    /// For each column, the sum of `code - zero point`.
    pub totals: Vec<i32>,
}

impl Codes {
    /// All zeros. The columns are a whole number of strips.
    pub fn new(depth: usize, columns: usize) -> Result<Self> {
        let quad_count = depth.div_ceil(QUAD);
        let quads: Vec<Quad> = allocate::zeroed(columns * quad_count + LINE)?;
        Ok(Self {
            start: quads.as_ptr().align_offset(LINE * QUAD) % LINE,
            quads,
            quad_count,
            zero_points: vec![0; columns],
            scales: vec![0.0; columns],
            totals: vec![0; columns],
        })
    }

    /// `W` is the width of a strip.
    #[inline(always)]
    pub fn strip<const W: usize>(&self, number: usize) -> &[[Quad; W]] {
        &self.quads[self.start..].as_chunks().0[number * self.quad_count..][..self.quad_count]
    }

    /// Copies a view `[depth..., columns]` of `source`. `place` says where each of its columns goes.
    pub fn fill(&mut self, source: &Narrow, view: &Layout, place: impl Fn(usize) -> usize) {
        let width = strip_width();
        let last = view.shape.len() - 1;
        let first_column = view.at(last, 0).positions();
        for column in 0..view.shape[last] {
            let position =
                |first: usize| first.wrapping_add_signed(column as isize * view.strides[last]);
            let place = place(column);
            self.zero_points[place] = source.zero_points().at(position(view.offset)) as i32;
            self.scales[place] = source.scales().at(position(view.offset));
            let strip = place / width * width * self.quad_count;
            let quads = &mut self.quads[self.start + strip + place % width..];
            let mut total = 0_i32;
            for (step, &first) in first_column.iter().enumerate() {
                let code = source.codes()[position(first)];
                quads[step / QUAD * width][place_in_quad(step % QUAD)] = code;
                total = total.wrapping_add(i32::from(code) - self.zero_points[place]);
            }
            self.totals[place] = total;
        }
    }
}
