//! Gathers and scatters. A table that is larger than a binding is visited one window at a time.

use std::ops::Range;
use std::sync::Arc;

use unspool_ir::{DType, Layout, Node, Reduction, Result, Shape};
use unspool_shaders::{IndexedParams, Kernel, MAP_THREADS, Params};

use super::operands::{
    Cut, Operand, Operands, Pieces, axis_last, bind, grid, max_threads, some_stretches, stretches,
    write_layouts,
};
use super::pipelines::LazyPipeline;
use super::wgsl;
use crate::device::bindings::Binding;
use crate::device::cost::Cost;
use crate::device::elements::{class, element_bytes};
use crate::device::encoder::{Dispatch, Encoder};
use crate::device::faults::Suspect;
use crate::device::gpu::Gpu;
use crate::device::pool::View;

/// Updates that one thread applies in one dispatch, well below one driver's cap on loops.
const MAX_TURNS: usize = 16_384;

/// A view with the threads' axes, and then one that each thread moves along.
struct Lane(View);

impl Lane {
    /// Each thread has one element.
    fn single(view: &View, layout: Layout) -> Self {
        Self(view.viewed(with_unit_axes(layout, 1)))
    }

    /// A table's indexed `axis`, for threads of `shape`, in which `index_rank` axes take its place.
    fn table(table: &View, axis: usize, index_rank: usize, shape: &[usize]) -> Self {
        let layout = &table.layout;
        let starts =
            (0..index_rank).fold(layout.at(axis, 0), |starts, _| starts.with_axis(axis, 1, 0));
        let starts = starts.broadcast(shape);
        Self(table.viewed(starts.with_axis(shape.len(), layout.shape[axis], layout.strides[axis])))
    }

    fn axis(&self) -> usize {
        self.0.shape().len() - 1
    }

    fn len(&self) -> usize {
        self.0.shape()[self.axis()]
    }

    fn stride(&self) -> isize {
        self.0.layout.strides[self.axis()]
    }

    /// How much of it fills half a binding. The other half is left for the threads' axes.
    fn max_len(&self, gpu: &Gpu) -> usize {
        let elements = (gpu.max_span() / 2 / element_bytes(self.0.dtype)) as usize;
        elements / self.stride().unsigned_abs().max(1) + 1
    }

    fn operand(&self, part: &Range<usize>) -> Operand {
        let layout = self.0.layout.narrowed(self.axis(), part.start, part.len());
        Operand::new(&self.0, layout).with_inner(self.axis()).0
    }
}

/// With `count` more axes of size 1 at the end.
fn with_unit_axes(layout: Layout, count: usize) -> Layout {
    (0..count).fold(layout, |layout, _| {
        layout.with_axis(layout.shape.len(), 1, 0)
    })
}

/// One gather or scatter.
pub struct Indexer {
    pub pipeline: LazyPipeline,
    /// What an index out of range is blamed on. `None` if they are known to be in range.
    node: Option<Arc<Node>>,
}

impl Indexer {
    pub fn gathering(dtype: DType, node: Option<Arc<Node>>) -> Self {
        let variant = Kernel::Indexed {
            class: class(dtype),
            scatters: false,
            combine: None,
        };
        Self {
            pipeline: LazyPipeline::new(variant),
            node,
        }
    }

    pub fn scattering(dtype: DType, reduction: Option<Reduction>, node: Option<Arc<Node>>) -> Self {
        let variant = Kernel::Indexed {
            class: class(dtype),
            scatters: true,
            combine: reduction.map(|reduction| wgsl::combination(reduction, dtype)),
        };
        Self {
            pipeline: LazyPipeline::new(variant),
            node,
        }
    }

    /// Each thread takes its indices in turn, and moves an element between `table` and `other`.
    fn run(&self, encoder: &mut Encoder, table: Lane, indices: Lane, other: Lane) -> Result<()> {
        let gpu = encoder.gpu.clone();
        let bytes = [&table, &indices, &other].map(|lane| element_bytes(lane.0.dtype));
        let element = Cost::element(1, bytes.iter().sum());
        let max_elements = max_threads(&gpu, element);
        let max_turns = MAX_TURNS
            .min(max_elements)
            .min(indices.max_len(&gpu))
            .min(other.max_len(&gpu));
        // Even an empty table is visited once, to report the indices into it.
        let windows = some_stretches(table.len(), table.max_len(&gpu));

        let whole = encoder.portion;
        let total = indices.0.layout.count() * windows.len();
        let mut done = 0;
        for turns in stretches(0..indices.len(), max_turns) {
            for window in windows.clone() {
                let params = IndexedParams {
                    size: table.len(),
                    window_start: window.start,
                    window_size: window.len(),
                    table_stride: table.stride() as usize,
                    turns: turns.len(),
                    index_stride: indices.stride() as usize,
                    other_stride: other.stride() as usize,
                    ..IndexedParams::default()
                };
                let operands = Operands::from_iter([
                    table.operand(&window),
                    indices.operand(&turns),
                    other.operand(&turns),
                ]);
                let most = max_elements / turns.len();
                for piece in Pieces::new(&gpu, operands, most, Cut::Anywhere) {
                    let piece = piece?;
                    let elements = piece[0].layout.count() * turns.len();
                    encoder.portion = whole.part(done, elements, total);
                    done += elements;
                    self.run_piece(encoder, params, piece, element.side_by_side(elements))?;
                }
            }
        }
        Ok(())
    }

    fn run_piece(
        &self,
        encoder: &mut Encoder,
        mut params: IndexedParams,
        mut piece: Operands,
        cost: Cost,
    ) -> Result<()> {
        let pipeline = self.pipeline.get(&encoder.gpu)?;
        params.count = piece[0].layout.count();
        let mut bindings = bind(&encoder.gpu, &mut piece);
        let (fault, status) = match &self.node {
            Some(node) => encoder.may_fail(Suspect::Index(node.clone(), params.size))?,
            None => (0, Binding::whole(&encoder.gpu, &encoder.unused)),
        };
        params.fault = fault;
        bindings.push(status);
        let dispatch = Dispatch {
            pipeline,
            bindings: &bindings,
            workgroups: grid(params.count, MAP_THREADS),
            cost,
        };
        encoder.dispatch(dispatch, |words| {
            params.write(words);
            write_layouts(words, &piece, None);
        })
    }

    /// A thread for each element of the result, to whose shape `indices` broadcast.
    fn gather_into_new(&self, encoder: &mut Encoder, table: Lane, indices: &View) -> Result<View> {
        let shape = &table.0.shape()[..table.axis()];
        let result = encoder.allocate(table.0.dtype, shape)?;
        let indices = Lane::single(indices, indices.layout.broadcast(shape));
        self.run(
            encoder,
            table,
            indices,
            Lane::single(&result, result.layout.clone()),
        )?;
        Ok(result)
    }

    /// Replaces an axis by the axes of the indices.
    pub fn gather(
        &self,
        encoder: &mut Encoder,
        axis: usize,
        table: &View,
        indices: &View,
    ) -> Result<View> {
        let before = &table.shape()[..axis];
        let after = &table.shape()[axis + 1..];
        let shape: Shape = before
            .iter()
            .chain(indices.shape())
            .chain(after)
            .copied()
            .collect();
        let table = Lane::table(table, axis, indices.shape().len(), &shape);
        let indices = indices.viewed(with_unit_axes(indices.layout.clone(), after.len()));
        self.gather_into_new(encoder, table, &indices)
    }

    /// Takes one element of an axis for each index.
    pub fn gather_along(
        &self,
        encoder: &mut Encoder,
        axis: usize,
        table: &View,
        indices: &View,
        shape: &[usize],
    ) -> Result<View> {
        self.gather_into_new(encoder, Lane::table(table, axis, 1, shape), indices)
    }

    /// Updates `target` in place, and touches no other element. One thread applies all the updates
    /// of a lane, in order.
    pub fn scatter(
        &self,
        encoder: &mut Encoder,
        axis: usize,
        target: &View,
        indices: &View,
        updates: &View,
    ) -> Result<()> {
        let rank = target.shape().len();
        let mut reached = target.clone();
        for other in (0..rank).filter(|&other| other != axis) {
            reached = reached.narrowed(other, 0, indices.shape()[other]);
        }
        let lane = |view: &View| Lane(view.viewed(view.layout.permuted(axis_last(rank, axis))));
        self.run(encoder, lane(&reached), lane(indices), lane(updates))
    }

    /// Overwrites the rows of `table` at a vector of distinct indices.
    pub fn write_rows(
        &self,
        encoder: &mut Encoder,
        table: &View,
        indices: &View,
        rows: &View,
    ) -> Result<()> {
        let shape = rows.shape();
        let spread = with_unit_axes(indices.layout.clone(), shape.len() - 1).broadcast(shape);
        let table = Lane::table(table, 0, 1, shape);
        self.run(
            encoder,
            table,
            Lane::single(indices, spread),
            Lane::single(rows, rows.layout.clone()),
        )
    }
}
