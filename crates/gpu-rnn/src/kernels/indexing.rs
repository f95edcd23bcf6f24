//! Gathers and scatters. A table that is larger than a binding is visited one window at a time.

use std::sync::Arc;

use unspool_ir::{Layout, Node, Reduction, Result};
use unspool_shaders::{IndexedParams, Kernel, MAP_THREADS};

use super::elementwise::{MAX_THREADS, params_with_scalars};
use super::lanes::stem;
use super::views::{View, grid, write_views};
use crate::cost::Cost;
use crate::memory::{class, element_bytes};
use crate::readback::Fault;
use crate::{DeviceTensor, Recorder};

/// Updates that one thread applies in one dispatch, well below one driver's cap on loops.
const MAX_TURNS: usize = 16_384;

/// One gather or scatter. Each layout has the threads' axes and then one more: the indexed axis of the table, or
/// the turns of the indices and of the other tensor.
struct Indexed<'a> {
    kernel: Kernel,
    /// `None` if the indices are known to be in range.
    node: Option<&'a Arc<Node>>,
    operands: [(&'a DeviceTensor, Layout); 3],
}

fn one_turn(layout: Layout) -> Layout {
    layout.with_axis(layout.shape.len(), 1, 0)
}

/// `x` at index 0 of `axis`, which is replaced by `count` axes, spread over `shape`; then that axis.
fn table_layout(x: &Layout, axis: usize, count: usize, shape: &[usize]) -> Layout {
    let starts = (0..count).fold(x.at(axis, 0), |view, _| view.with_axis(axis, 1, 0));
    starts
        .broadcast(shape)
        .with_axis(shape.len(), x.shape[axis], x.strides[axis])
}

impl Recorder {
    fn indexed(
        &mut self,
        Indexed {
            kernel,
            node,
            operands,
        }: Indexed,
    ) -> Result<()> {
        let pipeline = self.gpu.pipeline(&kernel)?;
        let last = operands[0].1.shape.len() - 1;
        let [size, turns, _] = operands.each_ref().map(|(_, layout)| layout.shape[last]);
        let [table_stride, index_stride, other_stride] = operands
            .each_ref()
            .map(|(_, layout)| layout.strides[last] as usize);
        let within_half = |(tensor, layout): &(&DeviceTensor, Layout)| {
            (self.gpu.max_span() / 2 / element_bytes(tensor.dtype)) as usize
                / layout.strides[last].unsigned_abs().max(1)
                + 1
        };
        let (max_window, max_turns) = (
            within_half(&operands[0]),
            MAX_TURNS
                .min(within_half(&operands[1]))
                .min(within_half(&operands[2])),
        );
        let budget = self.gpu.budget();
        let element = Cost::element(
            1,
            operands
                .iter()
                .map(|(tensor, _)| element_bytes(tensor.dtype))
                .sum(),
        );
        let most = MAX_THREADS.min(budget.most_side_by_side(element));
        let max_turns = max_turns.min(most);
        for first_turn in (0..turns).step_by(max_turns) {
            for window_start in (0..size.max(1)).step_by(max_window) {
                let (window_size, turns) = (
                    max_window.min(size - window_start),
                    max_turns.min(turns - first_turn),
                );
                let parts = [
                    (window_start, window_size),
                    (first_turn, turns),
                    (first_turn, turns),
                ];
                let views = operands
                    .iter()
                    .zip(parts)
                    .map(|((tensor, layout), (first, count))| {
                        View::new(tensor, layout.narrowed(last, first, count))
                            .with_inner(last)
                            .0
                    });
                for mut views in self.pieces(views.collect(), most / turns, false)? {
                    let (count, mut bindings) = (views[0].layout.count(), self.bind(&mut views));
                    let (fault, status) = match node {
                        Some(node) => self.may_fail(Fault::Index(node.clone(), size))?,
                        None => (0, self.window(&self.unused, 0, 0)),
                    };
                    bindings.push(status);
                    let params = IndexedParams {
                        count,
                        fault,
                        size,
                        window_start,
                        window_size,
                        table_stride,
                        turns,
                        index_stride,
                        other_stride,
                    };
                    let mut words = params_with_scalars(params, &[]);
                    write_views(&mut words, &views, None);
                    self.dispatch(
                        &pipeline,
                        &words,
                        &bindings,
                        grid(count, MAP_THREADS),
                        element.side_by_side(count * turns),
                    )?;
                }
            }
        }
        Ok(())
    }

    fn gathered(
        &mut self,
        node: Option<&Arc<Node>>,
        table: (&DeviceTensor, Layout),
        indices: (&DeviceTensor, Layout),
    ) -> Result<DeviceTensor> {
        let (dtype, shape) = (table.0.dtype, &table.1.shape[..table.1.shape.len() - 1]);
        let result = self.allocate(dtype, shape)?;
        let operands = [
            table.clone(),
            (indices.0, one_turn(indices.1.broadcast(shape))),
            (&result, one_turn(result.layout.clone())),
        ];
        self.indexed(Indexed {
            kernel: Kernel::Indexed {
                class: class(dtype),
                scatters: false,
                combine: None,
            },
            node,
            operands,
        })?;
        Ok(result)
    }

    /// Replaces an axis by the axes of the indices. Without a node to blame, they must be in range.
    pub fn gather(
        &mut self,
        node: Option<&Arc<Node>>,
        axis: usize,
        x: &DeviceTensor,
        indices: &DeviceTensor,
    ) -> Result<DeviceTensor> {
        let (before, after) = (&x.shape()[..axis], &x.shape()[axis + 1..]);
        let table = table_layout(
            &x.layout,
            axis,
            indices.shape().len(),
            &[before, indices.shape(), after].concat(),
        );
        self.gathered(
            node,
            (x, table),
            (
                indices,
                after
                    .iter()
                    .fold(indices.layout.clone(), |view, _| one_turn(view)),
            ),
        )
    }

    pub(super) fn gather_along(
        &mut self,
        node: Option<&Arc<Node>>,
        axis: usize,
        x: &DeviceTensor,
        indices: &DeviceTensor,
        shape: &[usize],
    ) -> Result<DeviceTensor> {
        self.gathered(
            node,
            (x, table_layout(&x.layout, axis, 1, shape)),
            (indices, indices.layout.clone()),
        )
    }

    pub(super) fn scatter(
        &mut self,
        node: &Arc<Node>,
        axis: usize,
        reduction: Option<Reduction>,
        [x, indices, updates]: [&DeviceTensor; 3],
    ) -> Result<DeviceTensor> {
        let result = self.duplicate(x)?;
        let others = (0..x.shape().len()).filter(|&other| other != axis);
        let table = others.clone().fold(result.layout.clone(), |view, other| {
            view.narrowed(other, 0, indices.shape()[other])
        });
        let axis_last = |layout: &Layout| layout.permuted(others.clone().chain([axis]));
        let operands = [
            (&result, axis_last(&table)),
            (indices, axis_last(&indices.layout)),
            (updates, axis_last(&updates.layout)),
        ];
        let kernel = Kernel::Indexed {
            class: class(x.dtype),
            scatters: true,
            combine: reduction.map(stem),
        };
        self.indexed(Indexed {
            kernel,
            node: Some(node),
            operands,
        })?;
        self.wrapped(result)
    }

    /// Writes `rows` in place into `table` along `axis`, at a vector of distinct indices that are in range.
    pub fn write_rows(
        &mut self,
        table: &DeviceTensor,
        axis: usize,
        indices: &DeviceTensor,
        rows: &DeviceTensor,
    ) -> Result<()> {
        let shape = rows.shape();
        let spread = (axis + 1..shape.len())
            .fold(indices.layout.clone(), |view, _| one_turn(view))
            .broadcast(shape);
        let operands = [
            (table, table_layout(&table.layout, axis, 1, shape)),
            (indices, one_turn(spread)),
            (rows, one_turn(rows.layout.clone())),
        ];
        self.indexed(Indexed {
            kernel: Kernel::Indexed {
                class: class(table.dtype),
                scatters: true,
                combine: None,
            },
            node: None,
            operands,
        })
    }
}
