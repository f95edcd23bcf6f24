//! Multiplies the rows of a strided operand by packed weights, and ends each sum in an expression.
//!
//! The rows are cut into pieces that fit the bindings. Each piece gets a table of where its
//! rows start, and takes one pass for each stretch of the inner dimension.

use std::sync::Arc;

use smallvec::SmallVec;
use unspool_ir::{DType, Layout, Result};
use unspool_runtime::Scalar;
use unspool_shaders::{LeftRows, Params, ProductParams, Sums};

use crate::device::bindings::{Binding, Bindings};
use crate::device::encoder::Encoder;
use crate::device::faults::Suspect;
use crate::device::pool::View;
use crate::kernels::operands::{
    Cut, MAX_GROUPS, Operand, OperandStrides, Operands, Pieces, ThreadAxis, bind, offsets,
    write_layouts, write_scalars,
};
use crate::kernels::tiled::{Pass, ROW_WORDS, Tiled, depth_passes};
use crate::kernels::weights::Weights;

/// The positions among a piece's operands.
const NUMBERS: usize = 0;
const LEFT: usize = 1;
const EPILOGUE: usize = 2;

/// A product in the form that the kernel takes.
pub struct Multiplication {
    /// `[matrices..., rows..., depth...]`.
    pub left: View,
    /// The expression's loads and stores, each `[matrices..., rows..., columns]`.
    pub epilogue: SmallVec<[View; 8]>,
    /// How many axes number the matrices.
    pub stack_axes: usize,
    /// How many number the matrices and the rows.
    pub leading_axes: usize,
    pub weights: Arc<Weights>,
}

/// What the pieces of one multiplication share.
struct Common<'a> {
    tiled: &'a Tiled,
    scalars: &'a [Scalar],
    suspect: Option<&'a Suspect>,
    /// The elements of one row of the left operand.
    row: Layout,
    columns: ThreadAxis,
}

impl Multiplication {
    pub fn run(
        &self,
        encoder: &mut Encoder,
        tiled: &Tiled,
        scalars: &[Scalar],
        suspect: Option<&Suspect>,
    ) -> Result<()> {
        let (row_starts, row) = Operand::whole(&self.left).with_inner(self.leading_axes);
        let all_rows = row_starts.layout.count();
        let mut operands = Operands::new();
        operands.push(Operand::numbering(&row_starts.layout.shape));
        operands.push(row_starts);
        let mut columns = ThreadAxis {
            size: self.epilogue[0].shape()[self.leading_axes],
            strides: OperandStrides::new(),
        };
        for view in &self.epilogue {
            let (starts, own_columns) = Operand::whole(view).with_inner(self.leading_axes);
            operands.push(starts);
            columns.strides.push(own_columns.strides[0]);
        }
        let common = Common {
            tiled,
            scalars,
            suspect,
            row,
            columns,
        };

        // A piece's unfinished sums, of 16 bytes for each group, take at most half a binding.
        let max_rows = (encoder.gpu.max_span() / 32) as usize / self.weights.padded_groups();
        let whole = encoder.portion;
        for piece in Pieces::new(
            &encoder.gpu,
            operands,
            MAX_GROUPS.min(max_rows),
            Cut::InOrder,
        ) {
            let piece = piece?;
            let numbers = &piece[NUMBERS].layout;
            encoder.portion = whole.part(numbers.offset, numbers.count(), all_rows);
            self.run_piece(encoder, &common, piece)?;
        }
        Ok(())
    }

    fn run_piece(&self, encoder: &mut Encoder, common: &Common, mut piece: Operands) -> Result<()> {
        let weights = &*self.weights;
        let first = piece[NUMBERS].layout.offset;
        let count = piece[NUMBERS].layout.count();
        // A piece is some rows of one matrix, or all the rows of several.
        let rows_per_matrix: usize = self.left.shape()[self.stack_axes..self.leading_axes]
            .iter()
            .product();
        let matrices = first / rows_per_matrix..(first + count).div_ceil(rows_per_matrix);
        let operand_bindings = bind(&encoder.gpu, &mut piece);

        // A convolution's rows are not strided, so the offsets along one follow in the table.
        let has_offsets = common.tiled.product.tabled;
        let mut row_words = 0;
        let table = encoder.table(|words| {
            let starts = piece[LEFT].layout.positions_from(0).zip(0..);
            words.extend(starts.flat_map(|(start, number)| [start as u32, number]));
            row_words = words.len();
            if has_offsets {
                words.extend(offsets(&common.row));
            }
        })?;
        let rows = row_words / ROW_WORDS / matrices.len();
        if rows == 0 {
            return Ok(());
        }

        let passes = depth_passes(&encoder.gpu, weights.depth);
        let sums = match passes.len() {
            1 => encoder.unused.clone(),
            _ => {
                encoder
                    .allocate(DType::F32, &[count, weights.padded_groups(), 4])?
                    .memory
            }
        };
        let mut bindings = Bindings::new();
        bindings.extend([table.binding, Binding::whole(&encoder.gpu, &sums)]);
        bindings.extend(operand_bindings);
        let mut fault = 0;
        if let Some(suspect) = common.suspect {
            let status;
            (fault, status) = encoder.may_fail(suspect.clone())?;
            bindings.push(status);
        }

        let depth_stride = common.row.strides[0] as usize;
        let portion = encoder.portion;
        for depths in passes {
            encoder.portion = portion.part(depths.start, depths.len(), weights.depth);
            let params = ProductParams {
                left: LeftRows {
                    rows,
                    left: if has_offsets {
                        0
                    } else {
                        depths.start.wrapping_mul(depth_stride)
                    },
                    left_stride: 0,
                    depth_stride,
                    row_table: table.start,
                    row_table_stride: ROW_WORDS * rows,
                },
                sums: Sums {
                    sums_first: 0,
                    sums_rows: rows,
                    sums_groups: weights.groups,
                },
                fault,
                columns: common.columns.size,
                offsets: table.start + row_words + depths.start,
                continues: usize::from(depths.start > 0),
                finishes: usize::from(depths.end == weights.depth),
                ..ProductParams::default()
            };
            let pass = Pass {
                weights,
                matrices: matrices.clone(),
                depths,
                rows,
                bindings: &bindings,
            };
            common.tiled.run(encoder, pass, |share, words| {
                ProductParams { share, ..params }.write(words);
                write_scalars(words, common.scalars);
                write_layouts(words, &piece[EPILOGUE..], Some(&common.columns));
            })?;
        }
        Ok(())
    }
}
