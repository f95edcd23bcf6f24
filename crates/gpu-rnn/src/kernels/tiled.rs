//! Dispatches the tiled kernel (`product/product.wgsl`), which multiplies rows by packed weights,
//! for products and recurrent layers alike.
//!
//! A workgroup computes one tile: some rows, by some groups of four columns, of one matrix. The
//! three axes of a dispatch are the groups, the rows and the matrices.

use std::ops::Range;

use unspool_ir::{Result, ensure};
use unspool_shaders::{Kernel, Panels, Product, Share, Staging, Tile};

use super::operands::{MAX_GROUPS, some_stretches, stretches};
use super::pipelines::LazyPipelines;
use super::weights::{GROUPS_PER_PANEL, Weights};
use crate::device::bindings::{Binding, Bindings};
use crate::device::cost::Cost;
use crate::device::encoder::{Dispatch, Encoder};
use crate::device::gpu::Gpu;
use crate::tuning::Tuning;

/// The inner dimension of one dispatch, well below one driver's cap on loops.
const MAX_DEPTH: usize = 32_768;
/// A row's words in the kernel's table: its position in the left operand, and its number.
pub const ROW_WORDS: usize = 2;

/// The stretches of the inner dimension that each take a pass. There is one even if it is empty.
pub fn depth_passes(
    gpu: &Gpu,
    depth: usize,
) -> impl ExactSizeIterator<Item = Range<usize>> + use<> {
    let most = MAX_DEPTH.min((gpu.max_span() / 256) as usize);
    some_stretches(depth, most)
}

/// One pass of a product: some rows, by some of the matrices and depths of packed weights.
pub struct Pass<'a> {
    pub weights: &'a Weights,
    pub matrices: Range<usize>,
    pub depths: Range<usize>,
    /// For each matrix.
    pub rows: usize,
    /// Those that follow the weights'.
    pub bindings: &'a [Binding],
}

/// The most that one dispatch may take on each of its axes.
struct Limits {
    groups: usize,
    row_tiles: usize,
    matrices: usize,
}

impl Pass<'_> {
    /// The groups of weights that it reads in one panel, counted from the panel's start.
    fn panel_span(&self) -> usize {
        self.weights.rows_for(&self.depths).len() * GROUPS_PER_PANEL
    }

    /// The weights of a dispatch must fit a binding, and its workgroups the budget. That goes to
    /// whole rows first, and then to whole matrices.
    fn limits(&self, gpu: &Gpu, tile: Tile, workgroup: Cost) -> Result<Limits> {
        let weights = self.weights;
        let panels = weights.panels();
        let groups_in_binding = (gpu.max_span() / weights.group_bytes) as usize;
        let depth = self.depths.len();
        ensure!(
            self.panel_span() <= groups_in_binding && depth <= MAX_DEPTH,
            Limit,
            "a layer {depth} wide exceeds this GPU's limits"
        );
        let panels_in_binding = (groups_in_binding - self.panel_span()) / panels.panel_stride + 1;
        let max_workgroups = gpu.budget().most_side_by_side(workgroup);

        let groups = (panels_in_binding.min(MAX_GROUPS) * GROUPS_PER_PANEL)
            .min(max_workgroups.saturating_mul(tile.width));
        let row_tiles = max_workgroups / weights.groups.min(groups).div_ceil(tile.width);
        let matrices = if groups < weights.groups {
            1
        } else {
            let within_budget = row_tiles / self.rows.div_ceil(tile.rows);
            within_budget
                .min(groups_in_binding / panels.matrix_stride)
                .max(1)
        };
        Ok(Limits {
            groups,
            row_tiles,
            matrices,
        })
    }

    /// Binds some groups of some matrices, and says where they are in the binding.
    fn bind_weights(
        &self,
        gpu: &Gpu,
        matrices: &Range<usize>,
        groups: &Range<usize>,
    ) -> (Binding, Panels) {
        let Weights {
            memory,
            group_bytes,
            ..
        } = self.weights;
        let mut panels = self.weights.panels();
        let first_row = self.weights.rows_for(&self.depths).start;
        panels.skipped_rows = self.depths.start - first_row;
        let start = matrices.start * panels.matrix_stride
            + groups.start / GROUPS_PER_PANEL * panels.panel_stride
            + first_row * GROUPS_PER_PANEL;
        let span = (matrices.len() - 1) * panels.matrix_stride
            + (groups.len() - 1) / GROUPS_PER_PANEL * panels.panel_stride
            + self.panel_span();
        let binding = Binding::window(
            gpu,
            memory,
            start as u64 * group_bytes,
            span as u64 * group_bytes,
        );
        panels.weights = start - (binding.offset / group_bytes) as usize;
        (binding, panels)
    }
}

/// One product, compiled for each tile that it has used.
pub struct Tiled {
    pub product: Product,
    pipelines: LazyPipelines<Tile>,
}

impl Tiled {
    pub fn new(product: Product) -> Self {
        Self {
            product,
            pipelines: LazyPipelines::new(),
        }
    }

    fn variant(&self, gpu: &Gpu, tile: Tile) -> Kernel {
        let subgroup = match tile.staging {
            Staging::Subgroup => gpu.subgroup().unwrap_or(1).min(tile.width),
            Staging::Direct | Staging::Workgroup => 0,
        };
        Kernel::Product {
            product: self.product.clone(),
            tile,
            subgroup,
            wide_loads: gpu.has_wide_loads(),
        }
    }

    pub fn variants(&self, gpu: &Gpu, tuning: &Tuning) -> Vec<Kernel> {
        tuning
            .tiles
            .iter()
            .map(|&tile| self.variant(gpu, tile))
            .collect()
    }

    /// Dispatches a pass, in as many shares as its limits need. `write` gives each one's parameters.
    pub fn run(
        &self,
        encoder: &mut Encoder,
        pass: Pass,
        write: impl Fn(Share, &mut Vec<u32>),
    ) -> Result<()> {
        let weights = pass.weights;
        let depth = pass.depths.len();
        let all_groups = weights.groups * pass.matrices.len();
        let tile = encoder.tuning.choose_tile(pass.rows, all_groups, depth);
        let pipeline = self
            .pipelines
            .get(&encoder.gpu, tile, || self.variant(&encoder.gpu, tile))?;
        let epilogue = Cost::element(pipeline.operators, 4 * pass.bindings.len() as u64);
        let workgroup = Cost::tile(tile, depth, weights.group_bytes, epilogue);
        let limits = pass.limits(&encoder.gpu, tile, workgroup)?;

        let all_row_tiles = pass.rows.div_ceil(tile.rows);
        let whole = encoder.portion;
        let mut done = 0;
        for matrices in stretches(pass.matrices.clone(), limits.matrices) {
            for groups in stretches(0..weights.groups, limits.groups) {
                let (window, panels) = pass.bind_weights(&encoder.gpu, &matrices, &groups);
                let bindings: Bindings = [window]
                    .into_iter()
                    .chain(pass.bindings.iter().cloned())
                    .collect();
                for row_tiles in stretches(0..all_row_tiles, limits.row_tiles) {
                    let work = matrices.len() * groups.len() * row_tiles.len();
                    encoder.portion = whole.part(done, work, all_groups * all_row_tiles);
                    done += work;

                    let share = Share {
                        first_row: row_tiles.start * tile.rows,
                        first_matrix: matrices.start - pass.matrices.start,
                        first_group: groups.start,
                        groups: groups.len(),
                        depth,
                        panels,
                    };
                    let workgroups = [
                        groups.len().div_ceil(tile.width),
                        row_tiles.len(),
                        matrices.len(),
                    ];
                    let dispatch = Dispatch {
                        pipeline: &pipeline,
                        bindings: &bindings,
                        workgroups,
                        cost: workgroup.side_by_side(workgroups.iter().product()),
                    };
                    encoder.dispatch(dispatch, |words| write(share, words))?;
                }
            }
        }
        Ok(())
    }
}
