//! Packs weights, on the host or on the device.

use std::sync::Arc;

use half::f16;
use unspool_ir::{DType, Layout, Narrow, Result, Shape, Stored, Tensor, allocate, bail};
use unspool_runtime::Launch;
use unspool_shaders::WeightFormat;

use super::packed::{
    GROUPS_PER_PANEL, MATRIX_ROW, ROW, SCALE_ROW, Weights, ZERO_POINT_WORD, header_rows,
};
use crate::device::encoder::Encoder;
use crate::device::pool::Allocation;
use crate::kernels::elementwise::copy;

/// What weights are packed for. One constant may be packed in several ways.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Role {
    MatMul {
        transposed: bool,
    },
    Conv {
        groups: usize,
    },
    RecurrentInput,
    RecurrentHidden,
    Projection,
    /// The waves of a stack of layers.
    RecurrentStack,
    /// The gates of a compiled recurrence.
    ScanGates,
}

impl Role {
    /// Whether a group is the gates of one column, or else four columns.
    fn is_gated(self) -> bool {
        match self {
            Self::MatMul { .. } | Self::Conv { .. } => false,
            Self::RecurrentInput
            | Self::RecurrentHidden
            | Self::Projection
            | Self::RecurrentStack
            | Self::ScanGates => true,
        }
    }
}

/// Some rows of the packed matrices, and where they come from.
#[derive(Clone, Copy)]
pub struct Part<'a> {
    /// A position among the kernel's operands.
    pub operand: usize,
    pub first_row: usize,
    /// Views the operand as `[matrices..., rows..., columns, gates]`. A plain matrix has one gate.
    pub view: &'a dyn Fn(&Layout) -> Layout,
}

impl<'a> Part<'a> {
    /// An operand that has those axes already.
    pub fn whole(operand: usize, first_row: usize) -> Self {
        Self {
            operand,
            first_row,
            view: &Layout::clone,
        }
    }

    /// The part that an optional operand gives.
    pub fn of(
        operand: Option<usize>,
        first_row: usize,
        view: &'a dyn Fn(&Layout) -> Layout,
    ) -> Option<Self> {
        Some(Self {
            operand: operand?,
            first_row,
            view,
        })
    }
}

/// The shape of packed weights.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Arrangement {
    /// The leading axes of each part's view.
    pub stack: Shape,
    pub depth: usize,
    pub columns: usize,
    pub role: Role,
    pub format: WeightFormat,
}

impl Arrangement {
    fn columns_per_group(&self) -> usize {
        if self.role.is_gated() { 1 } else { 4 }
    }

    fn groups(&self) -> usize {
        self.columns.div_ceil(self.columns_per_group())
    }

    fn panels(&self) -> usize {
        self.groups().div_ceil(GROUPS_PER_PANEL)
    }

    fn packed_shape(&self) -> [usize; 4] {
        [
            self.stack.iter().product(),
            self.panels(),
            MATRIX_ROW + self.depth,
            ROW,
        ]
    }

    fn weights_in(&self, memory: Arc<Allocation>) -> Arc<Weights> {
        Arc::new(Weights {
            memory,
            matrices: self.stack.iter().product(),
            depth: self.depth,
            groups: self.groups(),
            group_bytes: match self.format {
                WeightFormat::Single => 16,
                WeightFormat::Half => 8,
                WeightFormat::Byte => 4,
            },
            format: self.format,
        })
    }

    /// The copies that put a part in its place, each from a layout of the operand to one of the
    /// packed weights: the full panels, and the last one.
    fn copies(&self, part: &Part, source: &Layout) -> [(Layout, Layout); 2] {
        let from = (part.view)(source);
        let column_axis = from.shape.len() - 2;
        let columns_per_panel = GROUPS_PER_PANEL * self.columns_per_group();
        let panel_size = (MATRIX_ROW + self.depth) * ROW;

        // Where the part would lie if all its columns were in the first panel.
        let dense_strides = |shape, scale: usize| {
            let strides = Layout::dense(shape).strides;
            strides
                .into_iter()
                .map(move |stride| stride * scale as isize)
        };
        let matrix_strides = dense_strides(&self.stack, self.panels() * panel_size);
        let row_strides = dense_strides(&from.shape[self.stack.len()..column_axis], ROW);
        let column_and_gate_strides = [(ROW / columns_per_panel) as isize, 1];
        let to = Layout {
            shape: from.shape.clone(),
            strides: matrix_strides
                .chain(row_strides)
                .chain(column_and_gate_strides)
                .collect(),
            offset: part.first_row * ROW,
        };

        let copy_panels = |first: usize, count: usize, columns: usize| {
            let source_stride = from.strides[column_axis] * columns_per_panel as isize;
            let from = from.narrowed(column_axis, first * columns_per_panel, columns);
            let mut to = to.narrowed(column_axis, 0, columns);
            to.offset += first * panel_size;
            (
                from.with_axis(column_axis, count, source_stride),
                to.with_axis(column_axis, count, panel_size as isize),
            )
        };
        let full_panels = self.columns / columns_per_panel;
        [
            copy_panels(0, full_panels, columns_per_panel),
            copy_panels(full_panels, 1, self.columns % columns_per_panel),
        ]
    }

    pub(super) fn pack_on_device(
        &self,
        encoder: &mut Encoder,
        launch: &Launch<Allocation>,
        parts: &[Part],
    ) -> Result<Arc<Weights>> {
        let packed = encoder.allocate(DType::F32, &self.packed_shape())?;
        encoder.clear(&packed)?;
        for part in parts {
            let source = launch.view(part.operand);
            for (from, to) in self.copies(part, &source.layout) {
                copy(encoder, &source.viewed(from), &packed.viewed(to))?;
            }
        }
        Ok(self.weights_in(packed.memory))
    }

    /// Panels of bytes. Each number is moved there from the place that it would have among floats.
    fn words_of_bytes(&self, sources: &[&Tensor], parts: &[Part]) -> Result<Vec<u32>> {
        let [matrices, panels, float_rows, _] = self.packed_shape();
        let header = header_rows(WeightFormat::Byte);
        let mut words: Vec<u32> =
            allocate::zeroed(matrices * panels * (header + self.depth) * GROUPS_PER_PANEL)?;
        for (part, source) in parts.iter().zip(sources) {
            let narrow = Narrow::of(source).filter(|_| part.first_row == MATRIX_ROW);
            let copies = self.copies(part, &Layout::dense(source.shape()));
            let pairs = copies
                .iter()
                .flat_map(|(from, to)| from.positions_from(0).zip(to.positions_from(0)));
            for (from, to) in pairs {
                let row = to / ROW % float_rows;
                let panel = to / ROW / float_rows;
                let component = to % 4;
                let word = |row: usize| {
                    (panel * (header + self.depth) + row) * GROUPS_PER_PANEL + to % ROW / 4
                };
                let Some(narrow) = narrow else {
                    words[word(4 * row + component)] = f32::view(source)[from].to_bits();
                    continue;
                };
                words[word(header + row - MATRIX_ROW)] |=
                    u32::from(narrow.codes()[from]) << (8 * component);
                if row == MATRIX_ROW {
                    words[word(4 * SCALE_ROW + component)] = narrow.scales().at(from).to_bits();
                    words[word(ZERO_POINT_WORD)] |=
                        (narrow.zero_points().at(from) as u32) << (8 * component);
                }
            }
        }
        Ok(words)
    }

    pub(super) fn pack_on_host(
        &self,
        encoder: &mut Encoder,
        sources: &[&Tensor],
        parts: &[Part],
    ) -> Result<Arc<Weights>> {
        if self.format == WeightFormat::Byte {
            let words = self.words_of_bytes(sources, parts)?;
            return Ok(self.weights_in(encoder.upload_for_good(&words)?));
        }
        let mut packed = Tensor::zeros(DType::F32, self.packed_shape())?;
        for (part, source) in parts.iter().zip(sources) {
            let source = source.cast(DType::F32);
            for (from, to) in self.copies(part, &Layout::dense(source.shape())) {
                from.copy(f32::view(&source), &to, f32::view_mut(&mut packed));
            }
        }
        let values = f32::view(&packed);
        let memory = if self.format == WeightFormat::Half {
            encoder.upload_for_good(&pairs_of_halves(values)?)?
        } else {
            encoder.upload_for_good(bytemuck::cast_slice(values))?
        };
        Ok(self.weights_in(memory))
    }
}

fn pairs_of_halves(values: &[f32]) -> Result<Vec<u32>> {
    let overflows = |&&value: &&f32| value.is_finite() && f16::from_f32(value).is_infinite();
    if let Some(weight) = values.iter().find(overflows) {
        bail!(Invalid, "the weight {weight} does not fit in float16");
    }
    let bits = |value| u32::from(f16::from_f32(value).to_bits());
    Ok(values
        .chunks(2)
        .map(|pair| bits(pair[0]) | bits(pair[1]) << 16)
        .collect())
}
