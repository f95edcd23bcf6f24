//! `MatMul` and convolution on the tiled kernel, each ending in an expression.
//!
//! Both are brought into one form here: rows, which may lie anywhere in the left operand, by a stack
//! of packed matrices. A convolution's rows are its windows, and it has a matrix for each group.
//! `rows` then dispatches that form.

mod rows;

use std::ops::Range;

use smallvec::SmallVec;
use unspool_ir::{Dim, Layout, Op, Result, Shape, Window};
use unspool_runtime::{Fused, Launch, Operator};

use self::rows::Multiplication;
use super::elementwise::{dense, suspect_in};
use super::operands::{Operand, by_group};
use super::tiled::Tiled;
use super::weights::{
    Arrangement, BIAS_ROW, MATRIX_ROW, Packer, Part, Role, UploadedWeights, are_constant, format_of,
};
use super::{wgsl, windows};
use crate::device::encoder::Encoder;
use crate::device::faults::Suspect;
use crate::device::pool::{Allocation, View};

/// The weights, the tables, the sums and the left operand. The expression has the other bindings.
pub const OWN_BINDINGS: usize = 4;
/// With fewer columns or rows than this, a tile would be mostly empty.
const MIN_TILED: i64 = 4;

/// Whether the tiled kernel computes a `MatMul` or a convolution. This depends on no size that can
/// change between calls.
pub fn uses_tiles(operator: &Operator) -> bool {
    let shape = &operator.result.shape;
    let is_thin = |dim: &Dim, groups: usize| {
        dim.fixed()
            .is_some_and(|size| size / (groups as i64) < MIN_TILED)
    };
    if let Op::Conv { groups, .. } = operator.op() {
        return !is_thin(&shape[1], *groups);
    }
    let has_thin_side = shape.iter().rev().take(2).any(|dim| is_thin(dim, 1));

    // Weights that are not constant are packed at each use, which only many rows repay.
    let repays_packing = operator.constants[1].is_some() || !has_thin_side;
    operator.result.dtype.is_float() && repays_packing
}

/// The operands that are packed: a matrix, or filters and their bias.
fn weight_operands(operator: &Operator) -> Range<usize> {
    let is_conv = matches!(operator.op(), Op::Conv { .. });
    if is_conv {
        1..operator.operands.len()
    } else {
        1..2
    }
}

/// Whether an operand is packed on the host.
pub fn packs(operator: &Operator, operand: usize) -> bool {
    weight_operands(operator).contains(&operand)
        && are_constant(operator, weight_operands(operator))
}

enum Form {
    MatMul {
        transposes_left: bool,
        transposes_right: bool,
    },
    Conv {
        window: Window,
        groups: usize,
    },
}

pub struct Product {
    form: Form,
    pub tiled: Tiled,
    packer: Packer,
    suspect: Option<Suspect>,
}

impl Product {
    pub fn new(operator: &Operator, fused: &Fused, half_weights: bool) -> Self {
        let form = if let Op::Conv { window, groups } = operator.op() {
            Form::Conv {
                window: Window::clone(window),
                groups: *groups,
            }
        } else if let &Op::MatMul {
            transpose_a,
            transpose_b,
        } = operator.op()
        {
            Form::MatMul {
                transposes_left: transpose_a,
                transposes_right: transpose_b,
            }
        } else {
            unreachable!("only these two end in an expression")
        };
        let tiled = Tiled::new(unspool_shaders::Product {
            components: "xyzw",
            format: format_of(operator, weight_operands(operator), half_weights),
            tabled: matches!(form, Form::Conv { .. }),
            expression: wgsl::expression(&fused.expression),
            ..Default::default()
        });
        Self {
            form,
            tiled,
            packer: Packer::new(operator),
            suspect: suspect_in(fused),
        }
    }

    pub fn run(
        &self,
        encoder: &mut Encoder,
        uploaded: &UploadedWeights,
        launch: &Launch<Allocation>,
    ) -> Result<()> {
        let multiplication = match self.form {
            Form::MatMul {
                transposes_left,
                transposes_right,
            } => self.matmul(encoder, uploaded, launch, transposes_left, transposes_right)?,
            Form::Conv { ref window, groups } => {
                self.conv(encoder, uploaded, launch, window, groups)?
            }
        };
        multiplication.run(encoder, &self.tiled, &launch.scalars, self.suspect.as_ref())
    }

    fn matmul(
        &self,
        encoder: &mut Encoder,
        uploaded: &UploadedWeights,
        launch: &Launch<Allocation>,
        transposes_left: bool,
        transposes_right: bool,
    ) -> Result<Multiplication> {
        let (&columns, row_shape) = launch.shape().split_last().expect("a product has matrices");
        let mut left = launch.view(0).clone();
        left.layout = left.layout.matrices(transposes_left);
        if !Operand::whole(&left).fits(&encoder.gpu) {
            left = dense(encoder, &left)?;
        }
        let depth = left.shape()[left.shape().len() - 1];

        // Only the axes on which the right operand differs number its matrices. On its other leading
        // axes, the left operand simply has more rows.
        let right_shape = launch.operands[1].shape();
        let depth_axis = right_shape.len() - 2;
        let stack_axes: Shape = (0..depth_axis)
            .filter(|&axis| right_shape[axis] != 1)
            .collect();
        let as_part = |right: &Layout| {
            let order = stack_axes
                .iter()
                .copied()
                .chain([depth_axis, depth_axis + 1]);
            let matrices = right.matrices(transposes_right).permuted(order);
            matrices.with_axis(stack_axes.len() + 2, 1, 0)
        };
        let arrangement = Arrangement {
            stack: stack_axes.iter().map(|&axis| right_shape[axis]).collect(),
            depth,
            columns,
            role: Role::MatMul {
                transposed: transposes_right,
            },
            format: self.tiled.product.format,
        };
        let part = Part {
            operand: 1,
            first_row: MATRIX_ROW,
            view: &as_part,
        };
        let weights = self
            .packer
            .get(encoder, uploaded, launch, arrangement, &[part])?;

        let arrange = |layout: &Layout| layout.permuted(launch.order.iter().copied());
        let left_shape: Shape = row_shape.iter().copied().chain([depth]).collect();
        Ok(Multiplication {
            left: left.viewed(arrange(&left.layout.broadcast(&left_shape))),
            epilogue: epilogue(launch, arrange),
            stack_axes: stack_axes.len(),
            leading_axes: row_shape.len(),
            weights,
        })
    }

    fn conv(
        &self,
        encoder: &mut Encoder,
        uploaded: &UploadedWeights,
        launch: &Launch<Allocation>,
        window: &Window,
        groups: usize,
    ) -> Result<Multiplication> {
        let shape = launch.shape();
        let rank = shape.len();
        let filter_shape = launch.operands[1].shape();

        // From [filter, channel, taps...] or [filter] to [group, channel, taps..., filter, 1].
        let as_part = |all: &Layout| {
            let rank = all.shape.len();
            let order = [0].into_iter().chain(2..=rank).chain([1]);
            by_group(all, 0, groups)
                .permuted(order)
                .with_axis(rank + 1, 1, 0)
        };
        let filters = Part {
            operand: 1,
            first_row: MATRIX_ROW,
            view: &as_part,
        };
        let bias = Part {
            operand: 2,
            first_row: BIAS_ROW,
            view: &as_part,
        };
        let parts = &[filters, bias][..launch.operands.len() - 1];
        let arrangement = Arrangement {
            stack: [groups][..].into(),
            depth: filter_shape[1..].iter().product(),
            columns: shape[1] / groups,
            role: Role::Conv { groups },
            format: self.tiled.product.format,
        };
        let weights = self
            .packer
            .get(encoder, uploaded, launch, arrangement, parts)?;

        // From [batch, channel, positions..., taps...] to
        // [group, batch, positions..., channel, taps...]. Results have no taps.
        let arrange = |layout: &Layout| {
            let taps = rank + 1..=layout.shape.len();
            let order = [1, 0].into_iter().chain(3..=rank).chain([2]).chain(taps);
            by_group(layout, 1, groups).permuted(order)
        };
        let x = windows::padded(encoder, launch.view(0), window, 0.0)?;
        let windows = x.layout.windows(window, &shape[2..], &filter_shape[2..]);
        Ok(Multiplication {
            left: x.viewed(arrange(&windows)),
            epilogue: epilogue(launch, arrange),
            stack_axes: 1,
            leading_axes: rank,
            weights,
        })
    }
}

/// The expression's loads and then its stores, with their axes arranged.
fn epilogue(
    launch: &Launch<Allocation>,
    arrange: impl Fn(&Layout) -> Layout,
) -> SmallVec<[View; 8]> {
    let views = launch.loads.iter().chain(&launch.results);
    views
        .map(|view| view.viewed(arrange(&view.layout)))
        .collect()
}
