//! `MatMul` and convolution through the tiled product, and the dispatches of that kernel for any user.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use unspool_ir::{DType, Graph, Layout, Node, Op, Result, Shape, ValueId, Window, ensure};
use unspool_runtime::live_rows;
use unspool_shaders::{
    Kernel, LeftRows, PANEL, Panels, Product, ProductParams, Share, Staging, Sums, Tile,
};

use super::elementwise::{Operands, params_with_scalars};
use super::lanes::by_group;
use super::views::{MAX_GROUPS, View, offsets, write_views};
use super::weights::{Arrangement, BIAS_ROW, MATRIX_ROW, Part, Role, Weights};
use crate::cost::Cost;
use crate::device::{Pipeline, lock};
use crate::fusion::{Axes, Group};
use crate::recorder::Binding;
use crate::run::Run;
use crate::{DeviceTensor, Gpu, Recorder};

/// The inner dimension of one dispatch, well below one driver's cap on loops.
const MAX_DEPTH: usize = 32_768;
/// With fewer columns or rows than this, a tile would be mostly empty.
const MIN_TILED: i64 = 4;

/// Whether a node is a product that the tiled kernel computes. It depends on no size that can change between calls.
pub(crate) fn uses_tiles(graph: &Graph, node: &Node) -> bool {
    let is_thin = |size: Option<i64>| size.is_some_and(|size| size < MIN_TILED);
    match &node.op {
        Op::MatMul { .. } => {
            let has_thin_side = graph
                .shape(node.outputs[0])
                .iter()
                .rev()
                .take(2)
                .any(|dim| is_thin(dim.fixed()));
            let is_float = graph
                .ty(node.outputs[0])
                .dtype()
                .is_some_and(DType::is_float);
            // Weights that are not constant are packed at each use, which only many rows repay.
            is_float
                && (graph.constant(node.inputs[1]).is_some()
                    || graph.shape(node.inputs[1]).len() == 2 && node.inputs.len() == 3
                    || !has_thin_side)
        }
        Op::Conv { groups, .. } => !is_thin(
            graph.shape(node.outputs[0])[1]
                .fixed()
                .map(|filters| filters / *groups as i64),
        ),
        _ => false,
    }
}

/// One product, compiled for a tile when it first uses that tile.
pub(crate) struct Tiles {
    product: Product,
    pipelines: Mutex<HashMap<Tile, Arc<Pipeline>>>,
}

impl Tiles {
    pub fn new(product: Product) -> Self {
        Self {
            product,
            pipelines: Mutex::default(),
        }
    }

    fn pipeline(&self, gpu: &Gpu, tile: Tile) -> Result<Arc<Pipeline>> {
        let mut pipelines = lock(&self.pipelines);
        if let Some(pipeline) = pipelines.get(&tile) {
            return Ok(pipeline.clone());
        }
        let subgroup = if tile.staging == Staging::Subgroup {
            gpu.subgroup().unwrap_or(1).min(tile.width)
        } else {
            0
        };
        let pipeline = gpu.pipeline(&Kernel::Product {
            product: self.product.clone(),
            tile,
            subgroup,
            wide_loads: gpu.has_wide_loads(),
        })?;
        Ok(pipelines.entry(tile).or_insert(pipeline).clone())
    }
}

/// One product on some of the matrices and rows of packed weights.
pub(super) struct Launch<'a> {
    pub tiles: &'a Tiles,
    pub weights: &'a Weights,
    pub matrices: Range<usize>,
    pub depths: Range<usize>,
    pub rows: usize,
    /// Those that follow the weights'.
    pub bindings: &'a [Binding],
}

impl Recorder {
    /// The stretches of the inner dimension that each take a dispatch.
    pub(super) fn depth_passes(&self, weights: &Weights) -> Vec<Range<usize>> {
        let most = MAX_DEPTH.min((self.gpu.max_span() / 256) as usize);
        (0..weights.depth.max(1))
            .step_by(most)
            .map(|start| start..weights.depth.min(start + most))
            .collect()
    }

    /// Dispatches a product, in parts if its weights exceed a binding or its work the budget.
    /// `words` gives the parameters of each share.
    pub(super) fn launch(
        &mut self,
        launch: Launch,
        words: impl Fn(Share) -> Vec<u32>,
    ) -> Result<()> {
        let Launch {
            tiles,
            weights,
            matrices,
            depths,
            rows,
            bindings,
        } = launch;
        let tile = self.tuning.tiles[self.tuning.choose_tile(
            rows,
            weights.groups * matrices.len(),
            depths.len(),
        )];
        let pipeline = tiles.pipeline(&self.gpu, tile)?;
        let panels = weights.panels();
        let room = (self.gpu.max_span() / weights.group_bytes) as usize;
        let one_panel = (MATRIX_ROW + depths.len()) * PANEL.0;
        ensure!(
            one_panel <= room && depths.len() <= MAX_DEPTH,
            Limit,
            "a layer {} wide exceeds this GPU's limits",
            depths.len()
        );
        let epilogue = Cost::element(pipeline.operators, 4 * bindings.len() as u64);
        let workgroup = Cost::tile(tile, depths.len(), weights.group_bytes, epilogue);
        // The budget goes to whole rows first, then to whole matrices.
        let max_workgroups = self.gpu.budget().most_side_by_side(workgroup);
        let max_groups = (((room - one_panel) / panels.panel_stride + 1) * PANEL.0)
            .min(MAX_GROUPS * PANEL.0)
            .min(max_workgroups.saturating_mul(tile.width));
        let across = weights.groups.min(max_groups).div_ceil(tile.width);
        let max_row_tiles = max_workgroups / across;
        let row_tiles = rows.div_ceil(tile.rows);
        let max_matrices = if max_groups < weights.groups {
            1
        } else {
            (room / panels.matrix_stride)
                .min(max_row_tiles / row_tiles)
                .max(1)
        };
        for first in matrices.clone().step_by(max_matrices) {
            for first_group in (0..weights.groups).step_by(max_groups) {
                let (count, groups) = (
                    max_matrices.min(matrices.end - first),
                    max_groups.min(weights.groups - first_group),
                );
                let start = first * panels.matrix_stride
                    + first_group / PANEL.0 * panels.panel_stride
                    + depths.start * PANEL.0;
                let span = (count - 1) * panels.matrix_stride
                    + (groups - 1) / PANEL.0 * panels.panel_stride
                    + one_panel;
                let window = self.window(
                    &weights.memory,
                    start as u64 * weights.group_bytes,
                    span as u64 * weights.group_bytes,
                );
                let start = start - (window.offset / weights.group_bytes) as usize;
                let bindings = [&[window], bindings].concat();
                for first_tile in (0..row_tiles).step_by(max_row_tiles) {
                    let share = Share {
                        first_row: first_tile * tile.rows,
                        first_matrix: first - matrices.start,
                        first_group,
                        groups,
                        depth: depths.len(),
                        panels: Panels {
                            weights: start,
                            ..panels
                        },
                    };
                    let grid = [
                        groups.div_ceil(tile.width),
                        max_row_tiles.min(row_tiles - first_tile),
                        count,
                    ];
                    let cost = workgroup.side_by_side(grid.iter().product());
                    self.dispatch(&pipeline, &words(share), &bindings, grid, cost)?;
                }
            }
        }
        Ok(())
    }
}

/// The operands of a product, all with the axes `[matrices..., rows...]` before any others.
struct Factors {
    left: DeviceTensor,
    /// How many axes of `left` number its matrices, and how many its matrices and rows.
    stack_axes: usize,
    leading_axes: usize,
    weights: Arc<Weights>,
    /// The numbers of the rows to compute, if not all.
    live: Option<Vec<usize>>,
}

/// Puts the axes of a view of the result in the order `[matrices..., rows..., columns]`.
type Arrange = Box<dyn Fn(&Layout) -> Layout>;

impl Run<'_> {
    pub(super) fn product(&mut self, group: &Group, tiles: &Tiles) -> Result<()> {
        let (node, graph) = (&group.nodes[0], &self.program.graph);
        let (shape, axes) = (
            self.output_shapes(node)?.remove(0).1,
            Axes::of(graph.shape(node.outputs[0])),
        );
        let mask = node
            .inputs
            .get(2)
            .filter(|_| !tiles.product.tabled)
            .map(|&mask| self.host(mask))
            .transpose()?;
        // A convolution's results have their channels last in memory, where the kernel's threads are neighbours.
        let columns = if tiles.product.tabled {
            1
        } else {
            shape.len() - 1
        };
        let mut numbered = Layout::dense(&shape);
        numbered
            .strides
            .iter_mut()
            .enumerate()
            .for_each(|(axis, stride)| *stride = isize::from(axis == columns));
        let numbered = axes
            .to_group(&numbered)
            .expect("the product has its own shape");
        let mut order: Shape = (0..numbered.shape.len()).collect();
        order.sort_by_key(|&axis| numbered.strides[axis]);
        let mut operands = self.operands(
            group,
            numbered.shape.clone(),
            tiles.product.expression.can_fail,
        )?;
        ensure!(
            operands.shape == numbered.shape,
            Invalid,
            "{node}: cannot broadcast {shape:?} with {:?}",
            operands.shape
        );
        operands
            .loads
            .extend(self.results(group, &numbered.shape, &order)?);
        if shape.contains(&0) {
            return Ok(());
        }
        let half = tiles.product.half_weights;
        let record = || {
            let (mut factors, arrange) = match &node.op {
                Op::Conv { window, groups } => {
                    self.conv_factors(&node.inputs, window, *groups, &shape, half)?
                }
                Op::MatMul {
                    transpose_a,
                    transpose_b,
                } => {
                    self.matmul_factors(&node.inputs, [*transpose_a, *transpose_b], &shape, half)?
                }
                _ => unreachable!("only these start a group with tiles"),
            };
            factors.live = mask
                .filter(|_| factors.weights.matrices == 1)
                .map(|mask| live_rows(&mask, &shape[..columns]));
            operands
                .loads
                .iter_mut()
                .for_each(|view| view.layout = arrange(&axes.to_node(&view.layout)));
            self.recorder.multiply(tiles, &factors, &operands)
        };
        record().map_err(|error| error.within(node))
    }

    fn matmul_factors(
        &mut self,
        inputs: &[ValueId],
        transposed: [bool; 2],
        shape: &[usize],
        half: bool,
    ) -> Result<(Factors, Arrange)> {
        let (mut a, b, rank) = (self.device(inputs[0])?, self.value(inputs[1]), shape.len());
        a.layout = a.layout.matrices(transposed[0]);
        if !self.recorder.fits(&View::whole(&a)) {
            a = self.recorder.dense(&a)?;
        }
        let (depth, own_rank) = (a.shape()[a.shape().len() - 1], b.shape().len());
        let stacked: Shape = (0..own_rank - 2)
            .filter(|&axis| b.shape()[axis] != 1)
            .collect();
        let view = |b: &Layout| {
            b.matrices(transposed[1])
                .permuted(stacked.iter().copied().chain(own_rank - 2..own_rank))
                .with_axis(stacked.len() + 2, 1, 0)
        };
        let stack = stacked.iter().map(|&axis| b.shape()[axis]).collect();
        let arrangement = Arrangement {
            stack,
            depth,
            columns: shape[rank - 1],
            role: Role::MatMul {
                transposed: transposed[1],
            },
            half,
        };
        let weights = self.weights(
            &arrangement,
            &[Part {
                value: inputs[1],
                first_row: MATRIX_ROW,
                view: &view,
            }],
        )?;
        let mut order: Shape = (0..rank).collect();
        order.sort_by_key(|axis| !stacked.iter().any(|own| own + rank - own_rank == *axis));
        let left = a.viewed(
            a.layout
                .broadcast(&[&shape[..rank - 1], &[depth]].concat())
                .permuted(order.clone()),
        );
        let factors = Factors {
            left,
            stack_axes: stacked.len(),
            leading_axes: rank - 1,
            weights,
            live: None,
        };
        Ok((factors, Box::new(move |view| view.permuted(order.clone()))))
    }

    fn conv_factors(
        &mut self,
        inputs: &[ValueId],
        window: &Window,
        groups: usize,
        shape: &[usize],
        half: bool,
    ) -> Result<(Factors, Arrange)> {
        let (x, filters, rank) = (self.device(inputs[0])?, self.value(inputs[1]), shape.len());
        let x = self.recorder.padded(&x, window, 0.0)?;
        // From [filter, channel, taps...] or [filter] to [group, channel, taps..., filter, 1].
        let view = |all: &Layout| {
            let rank = all.shape.len();
            by_group(all, 0, groups)
                .permuted([0].into_iter().chain(2..=rank).chain([1]))
                .with_axis(rank + 1, 1, 0)
        };
        let parts = inputs[1..]
            .iter()
            .zip([MATRIX_ROW, BIAS_ROW])
            .map(|(&value, first_row)| Part {
                value,
                first_row,
                view: &view,
            });
        let (depth, columns) = (filters.shape()[1..].iter().product(), shape[1] / groups);
        let arrangement = Arrangement {
            stack: [groups][..].into(),
            depth,
            columns,
            role: Role::Conv { groups },
            half,
        };
        let weights = self.weights(&arrangement, &parts.collect::<Vec<_>>())?;
        // From [batch, channel, positions..., taps...] to [group, batch, positions..., channel, taps...].
        let arrange = move |view: &Layout| {
            let order = [1, 0]
                .into_iter()
                .chain(3..=rank)
                .chain([2])
                .chain(rank + 1..=view.shape.len());
            by_group(view, 1, groups).permuted(order)
        };
        let left = x.viewed(arrange(&x.layout.windows(
            window,
            &shape[2..],
            &filters.shape()[2..],
        )));
        Ok((
            Factors {
                left,
                stack_axes: 1,
                leading_axes: rank,
                weights,
                live: None,
            },
            Box::new(arrange),
        ))
    }
}

impl Recorder {
    fn multiply(&mut self, tiles: &Tiles, factors: &Factors, operands: &Operands) -> Result<()> {
        let Factors {
            left,
            stack_axes,
            leading_axes,
            weights,
            live,
        } = factors;
        let (left, inner) = View::whole(left).with_inner(*leading_axes);
        let (epilogue, columns): (Vec<_>, Vec<_>) = operands
            .loads
            .iter()
            .map(|view| view.clone().with_inner(*leading_axes))
            .unzip();
        let (column_count, column_strides) = (
            columns[0].shape[0],
            columns
                .iter()
                .map(|axis| axis.strides[0])
                .collect::<Vec<_>>(),
        );
        let rows_per_matrix: usize = left.layout.shape[*stack_axes..].iter().product();
        let passes = self.depth_passes(weights);
        let by_memory = (self.gpu.max_span() / 32) as usize / weights.padded_groups();
        let views = [vec![View::numbering(&left.layout.shape), left], epilogue].concat();
        for mut views in self.pieces(views, MAX_GROUPS.min(by_memory), true)? {
            let (first, count, mut bindings) = (
                views[0].layout.offset,
                views[0].layout.count(),
                self.bind(&mut views),
            );
            let starts = views[1].layout.positions();
            let entry = |row: usize| [starts[row] as u32, row as u32];
            let mut table: Vec<_> = match live {
                Some(live) => live
                    .iter()
                    .filter(|row| (first..first + count).contains(row))
                    .flat_map(|row| entry(row - first))
                    .collect(),
                None => (0..count).flat_map(entry).collect(),
            };
            let matrices = first / rows_per_matrix..(first + count).div_ceil(rows_per_matrix);
            let (rows, table_len) = (table.len() / 2 / matrices.len(), table.len());
            if rows == 0 {
                continue;
            }
            if tiles.product.tabled {
                table.extend(offsets(&inner));
            }
            let (tables, row_table) = self.tables(&table)?;
            let sums = (passes.len() > 1)
                .then(|| self.allocate(DType::F32, &[count, weights.padded_groups(), 4]))
                .transpose()?;
            bindings.splice(
                0..0,
                [
                    tables,
                    self.window(
                        sums.as_ref().map_or(&self.unused, |sums| &sums.memory),
                        0,
                        0,
                    ),
                ],
            );
            let (fault, status) = operands
                .fault
                .clone()
                .map(|fault| self.may_fail(fault))
                .transpose()?
                .unzip();
            bindings.extend(status);
            let depth_stride = inner.strides[0] as usize;
            for depths in &passes {
                let start = depths.start;
                let left = LeftRows {
                    rows,
                    left: if tiles.product.tabled {
                        0
                    } else {
                        start.wrapping_mul(depth_stride)
                    },
                    left_stride: 0,
                    depth_stride,
                    row_table,
                    row_table_stride: 2 * rows,
                };
                let words = |share| {
                    let params = ProductParams {
                        share,
                        left,
                        sums: Sums {
                            sums_first: 0,
                            sums_rows: rows,
                            sums_groups: weights.groups,
                        },
                        fault: fault.unwrap_or(0),
                        columns: column_count,
                        offsets: row_table + table_len + start,
                        continues: usize::from(start > 0),
                        finishes: usize::from(depths.end == weights.depth),
                    };
                    let mut words = params_with_scalars(params, &operands.scalars);
                    write_views(
                        &mut words,
                        &views[2..],
                        Some((column_count, &column_strides)),
                    );
                    words
                };
                let launch = Launch {
                    tiles,
                    weights,
                    matrices: matrices.clone(),
                    depths: depths.clone(),
                    rows,
                    bindings: &bindings,
                };
                self.launch(launch, words)?;
            }
        }
        Ok(())
    }
}
