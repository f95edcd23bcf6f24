//! `MatMul` through the product. The rows that meet one matrix of weights follow each other.

use unspool_ir::{Layout, Result, Storage};
use unspool_runtime::{Fused, Launch};

use super::copy::with_dense_rows;
use super::product::{Product, Rows};
use super::tiles::{BLOCK_ROWS, Left};
use super::weights::Packed;
use crate::context::Context;
use crate::memory::{View, elements};
use crate::panels::{Panels, Recipe, Source};

/// A stack of matrices `[depth, columns]`.
pub(super) struct Matrices<'a> {
    values: Source<'a>,
    /// Where each starts.
    starts: Layout,
    matrix: Layout,
}

impl<'a> Matrices<'a> {
    pub fn new(view: &'a View, transposed: bool, as_bytes: bool) -> Self {
        let all = view.layout.matrices(transposed);
        let rank = all.shape.len();
        Self {
            values: Source::new(&view.memory, as_bytes),
            starts: all.permuted(0..rank - 2),
            matrix: all.permuted(rank - 2..rank),
        }
    }

    fn pack(&self, number: usize, panels: &mut Panels) -> Result<()> {
        let offset = self.starts.positions_from(number).next().unwrap_or(0);
        panels.reset(self.values, self.matrix.shape[0], self.matrix.shape[1])?;
        panels.set_weights(
            self.values,
            &Layout {
                offset,
                ..self.matrix.clone()
            },
            0,
            1,
        );
        Ok(())
    }

    pub fn pack_all(&self) -> Result<Vec<Panels>> {
        let packed = |number| {
            let mut panels = Panels::default();
            self.pack(number, &mut panels).map(|()| panels)
        };
        (0..self.starts.count()).map(packed).collect()
    }

    /// Multiplies each of `rows` by its own matrix, which is packed here unless `all` have been.
    fn multiply(
        &self,
        all: Option<&[Panels]>,
        rows_per_matrix: usize,
        left: Left,
        rows: Rows,
    ) -> Result<()> {
        let Rows {
            first,
            starts,
            sums,
            panels,
        } = rows;
        let columns = self.matrix.shape[1];
        let mut done = 0;
        while done < starts.len() {
            let number = (first + done) / rows_per_matrix;
            let end = starts.len().min((number + 1) * rows_per_matrix - first);
            let weights = match all {
                Some(all) => &all[number],
                None => self.pack(number, panels).map(|()| &*panels)?,
            };
            let own = Left {
                rows: &starts[done..end],
                ..left
            };
            own.multiply(weights, &mut sums[done * columns..], columns);
            done = end;
        }
        Ok(())
    }
}

pub(super) fn run(
    context: &mut Context,
    [transpose_a, transpose_b]: [bool; 2],
    packed: &Packed,
    fused: &Fused,
    launch: &mut Launch<Storage>,
) -> Result<()> {
    let a = launch.view(0);
    let a = with_dense_rows(context, a.viewed(a.layout.matrices(transpose_a)))?;
    let b = launch.view(1).clone();
    let rank = launch.shape().len();
    let row_shape = &launch.shape()[..rank - 1];
    let depth_axis = a.shape().len() - 1;
    let depth = a.shape()[depth_axis];
    let starts = a.layout.permuted(0..depth_axis).broadcast(row_shape);
    let starts = starts.permuted(launch.order[..rank - 1].iter().copied());

    let matrices = Matrices::new(&b, transpose_b, packed.as_bytes);
    let count = matrices.starts.count();
    let rows_per_matrix = starts.count() / count;
    // Each thread packs a small matrix as it comes to it, unless blocks would share it.
    let packs_all = packed.is_constant() || rows_per_matrix > BLOCK_ROWS;
    let recipe = Recipe::Matrices {
        transposed: transpose_b,
        as_bytes: packed.as_bytes,
    };
    let all = packs_all
        .then(|| packed.get(context, recipe, || matrices.pack_all()))
        .transpose()?;

    let left = Left::dense(elements(&a), &[], depth);

    let product = Product::new(fused, launch, starts, depth);
    match all.as_deref() {
        Some([weights]) => product.with_matrix(context, left, weights)?,
        all => product.by_rows(context, |rows| {
            matrices.multiply(all, rows_per_matrix, left, rows)
        })?,
    }
    context.pool.release(a);
    Ok(())
}
