//! Lays weights out as `weights.wgsl` describes: constants once, on the host, and others on the device at each use.

use std::sync::Arc;

use half::f16;
use unspool_ir::{DType, Layout, Result, Shape, Stored, Tensor, ValueId, ensure};
use unspool_shaders::{PANEL, Panels};

use crate::device::lock;
use crate::memory::Allocation;
use crate::run::Run;

const GROUPS_PER_PANEL: usize = PANEL.0;
pub(super) const BIAS_ROW: usize = 0;
pub(super) const PEEPHOLE_ROW: usize = 1;
pub(super) const MATRIX_ROW: usize = PANEL.1;

/// A stack of packed matrices.
pub(crate) struct Weights {
    pub(super) memory: Arc<Allocation>,
    pub(super) matrices: usize,
    pub(super) depth: usize,
    pub(super) groups: usize,
    /// Bytes of one group in one row.
    pub(super) group_bytes: u64,
}

impl Weights {
    /// The groups, with those that fill the last panel.
    pub(super) fn padded_groups(&self) -> usize {
        self.groups.next_multiple_of(GROUPS_PER_PANEL)
    }

    /// Their layout, in a binding that starts with them.
    pub(super) fn panels(&self) -> Panels {
        let panel_stride = (MATRIX_ROW + self.depth) * GROUPS_PER_PANEL;
        Panels {
            weights: 0,
            matrix_stride: self.groups.div_ceil(GROUPS_PER_PANEL) * panel_stride,
            panel_stride,
        }
    }
}

/// What weights are packed for. One constant may be packed in several ways.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Role {
    MatMul { transposed: bool },
    Conv { groups: usize },
    RecurrentInput,
    RecurrentHidden,
    Projection,
}

impl Role {
    /// Whether a group is the gates of one column, or else four columns.
    fn is_gated(self) -> bool {
        match self {
            Self::MatMul { .. } | Self::Conv { .. } => false,
            Self::RecurrentInput | Self::RecurrentHidden | Self::Projection => true,
        }
    }
}

/// Names packed constants in a program's cache.
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct WeightsKey {
    sources: Vec<ValueId>,
    role: Role,
    half: bool,
}

/// Some rows of the packed matrices, and where they come from.
pub(super) struct Part<'a> {
    pub value: ValueId,
    pub first_row: usize,
    /// Views the value as `[matrices..., rows..., columns, gates]`. A plain matrix has one gate.
    pub view: &'a dyn Fn(&Layout) -> Layout,
}

/// The shape of packed weights.
pub(super) struct Arrangement {
    /// The leading axes of each part's view.
    pub stack: Shape,
    pub depth: usize,
    pub columns: usize,
    pub role: Role,
    pub half: bool,
}

impl Arrangement {
    fn columns_per_panel(&self) -> usize {
        if self.role.is_gated() {
            GROUPS_PER_PANEL
        } else {
            4 * GROUPS_PER_PANEL
        }
    }

    fn panels(&self) -> usize {
        self.columns.div_ceil(self.columns_per_panel())
    }

    /// The copies that put a part in its place: the full panels, and the last one.
    fn copies(&self, part: &Part, source: &Layout) -> [(Layout, Layout); 2] {
        let (from, per_panel, row) = (
            (part.view)(source),
            self.columns_per_panel(),
            4 * GROUPS_PER_PANEL,
        );
        let (column, panel) = (from.shape.len() - 2, (MATRIX_ROW + self.depth) * row);
        let scaled = |shape, scale: usize| {
            Layout::dense(shape)
                .strides
                .into_iter()
                .map(move |stride| stride * scale as isize)
        };
        let outer = scaled(&self.stack, self.panels() * panel)
            .chain(scaled(&from.shape[self.stack.len()..column], row));
        let strides = outer.chain([(row / per_panel) as isize, 1]).collect();
        let to = Layout {
            shape: from.shape.clone(),
            strides,
            offset: part.first_row * row,
        };
        let full = self.columns / per_panel;
        [(0, full, per_panel), (full, 1, self.columns % per_panel)].map(|(first, panels, width)| {
            let from = from.narrowed(column, first * per_panel, width).with_axis(
                column,
                panels,
                from.strides[column] * per_panel as isize,
            );
            let to = to
                .narrowed(column, 0, width)
                .with_axis(column, panels, panel as isize);
            (
                from,
                Layout {
                    offset: to.offset + first * panel,
                    ..to
                },
            )
        })
    }
}

impl Run<'_> {
    pub(super) fn are_constants(&self, mut values: impl Iterator<Item = ValueId>) -> bool {
        values.all(|value| self.program.graph.constant(value).is_some())
    }

    pub(super) fn weights(
        &mut self,
        arrangement: &Arrangement,
        parts: &[Part],
    ) -> Result<Arc<Weights>> {
        let (matrices, depth) = (arrangement.stack.iter().product(), arrangement.depth);
        let shape = [
            matrices,
            arrangement.panels(),
            MATRIX_ROW + depth,
            4 * GROUPS_PER_PANEL,
        ];
        let groups = if arrangement.role.is_gated() {
            arrangement.columns
        } else {
            arrangement.columns.div_ceil(4)
        };
        let weights = |memory| {
            Arc::new(Weights {
                memory,
                matrices,
                depth,
                groups,
                group_bytes: if arrangement.half { 8 } else { 16 },
            })
        };
        if !self.are_constants(parts.iter().map(|part| part.value)) {
            let packed = self.recorder.allocate(DType::F32, &shape)?;
            self.recorder.clear(&packed)?;
            for part in parts {
                let source = self.device(part.value)?;
                for (from, to) in arrangement.copies(part, &source.layout) {
                    self.recorder
                        .copy(&source.viewed(from), &packed.viewed(to))?;
                }
            }
            return Ok(weights(packed.memory));
        }

        let key = WeightsKey {
            sources: parts.iter().map(|part| part.value).collect(),
            role: arrangement.role,
            half: arrangement.half,
        };
        let mut cache = lock(&self.program.weights);
        if let Some(packed) = cache.get(&key) {
            return Ok(packed.clone());
        }
        let mut packed = Tensor::zeros(DType::F32, shape)?;
        for part in parts {
            let source = self.host(part.value)?.cast(DType::F32);
            for (from, to) in arrangement.copies(part, &Layout::dense(source.shape())) {
                from.copy(f32::view(&source), &to, f32::view_mut(&mut packed));
            }
        }
        let (values, gpu) = (f32::view(&packed), &self.recorder.gpu);
        let memory = if arrangement.half {
            let overflow = values
                .iter()
                .find(|value| value.is_finite() && f16::from_f32(**value).is_infinite());
            ensure!(
                overflow.is_none(),
                Invalid,
                "the weight {} does not fit in float16",
                overflow.unwrap_or(&0.0)
            );
            let pair = |pair: &[f32]| {
                u32::from(f16::from_f32(pair[0]).to_bits())
                    | u32::from(f16::from_f32(pair[1]).to_bits()) << 16
            };
            Allocation::with_words(gpu, &values.chunks(2).map(pair).collect::<Vec<_>>())?
        } else {
            Allocation::with_words(gpu, bytemuck::cast_slice(values))?
        };
        self.recorder.counts.uploaded_bytes += memory.buffer.size();
        Ok(cache.entry(key).or_insert(weights(memory)).clone())
    }
}
