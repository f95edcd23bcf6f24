//! The lanes kernel, in which a team of threads walks one axis: reductions, scans, softmax and
//! picks, and the products that are too thin for tiles.

use smallvec::SmallVec;
use unspool_ir::{DType, Lanes, Layout, Reduction, Result, Tensor};
use unspool_shaders::{Kernel, LANES_THREADS, LaneFunction, LanesParams, Params, Ranking};

use super::elementwise::{Map, duplicate};
use super::operands::{
    Cut, MAX_THREADS, Operand, Operands, Pieces, axis_last, bind, grid, offsets, stretches,
    write_layouts,
};
use super::pipelines::LazyPipeline;
use super::sort::{self, Sorter};
use super::wgsl;
use crate::device::cost::Cost;
use crate::device::elements::{class, element_bytes, words_of};
use crate::device::encoder::{Dispatch, Encoder};
use crate::device::pool::View;

/// Trips of all of one thread's loops, safely below one driver's cap.
const MAX_LOOP_TRIPS: usize = 50_000;

/// How a team finds the elements of its lane.
#[derive(Clone, Copy, PartialEq)]
pub enum Walk {
    /// One axis.
    Strided,
    /// A window with several axes, through a table of offsets.
    Tabled,
}

/// One variant of the kernel.
pub struct LaneKernel {
    pipeline: LazyPipeline,
    dtype: DType,
    function: LaneFunction,
    walk: Walk,
    /// Those that no size decides.
    pub params: LanesParams,
    /// For results that may leave the range of their type.
    wrapping: Option<Map>,
    /// For a pick of more elements than are worth a sweep each.
    sorter: Option<Sorter>,
}

impl LaneKernel {
    pub fn new(dtype: DType, function: LaneFunction, reduction: Reduction, walk: Walk) -> Self {
        let variant = Kernel::Lanes {
            class: class(dtype),
            function,
            combine: wgsl::reduction_stem(reduction),
            tabled: walk == Walk::Tabled,
        };
        let grows = function != LaneFunction::Pick
            && matches!(reduction, Reduction::Sum | Reduction::Product);
        let kernel = Self {
            pipeline: LazyPipeline::new(variant),
            dtype,
            function,
            walk,
            params: LanesParams {
                divisor: 1,
                end_turn: 1,
                ..LanesParams::default()
            },
            wrapping: Map::wrapping(dtype).filter(|_| grows),
            sorter: None,
        };
        kernel.starting_at(&reduction.identity(dtype))
    }

    fn starting_at(mut self, start: &Tensor) -> Self {
        let words = words_of(start);
        self.params.start_low = words[0] as usize;
        self.params.start_high = words[words.len() - 1] as usize;
        self
    }

    /// The kernel for a function of one axis.
    pub fn of(dtype: DType, function: Lanes) -> Self {
        let summing = |function| Self::new(dtype, function, Reduction::Sum, Walk::Strided);
        let picking = |largest: bool, last: bool, nan_first: bool| {
            let mut kernel = summing(LaneFunction::Pick);
            kernel.params.ranking = Ranking {
                largest: largest.into(),
                last: last.into(),
                nan_first: nan_first.into(),
            };
            kernel
        };
        match function {
            Lanes::Reduce(reduction) => {
                Self::new(dtype, LaneFunction::Reduce, reduction, Walk::Strided)
            }
            Lanes::ArgBest { largest, last } => picking(largest, last, true),
            Lanes::TopK { largest } => {
                let kernel = picking(largest, false, largest);
                Self {
                    sorter: Some(Sorter::new(dtype, kernel.params.ranking)),
                    ..kernel
                }
            }
            Lanes::CumSum => summing(LaneFunction::CumSum),
            Lanes::Softmax { log: true } => summing(LaneFunction::LogSoftmax),
            Lanes::Softmax { log: false } => summing(LaneFunction::Softmax),
            Lanes::Normalize { epsilon } => {
                summing(LaneFunction::Normalize).starting_at(&Tensor::scalar(epsilon.0))
            }
        }
    }

    pub fn variants(&self) -> Vec<Kernel> {
        let wrapping = self.wrapping.iter().map(|map| &map.pipeline);
        let sorting = self.sorter.iter().map(|sorter| &sorter.pipeline);
        wrapping
            .chain(sorting)
            .chain([&self.pipeline])
            .map(|pipeline| pipeline.variant.clone())
            .collect()
    }

    /// How often a team goes over its lane. A pick compares each element twice, and a product reads
    /// two factors.
    fn sweeps(&self) -> usize {
        match self.function {
            LaneFunction::Reduce => 1,
            LaneFunction::Dot | LaneFunction::CumSum | LaneFunction::Pick => 2,
            LaneFunction::Softmax | LaneFunction::LogSoftmax | LaneFunction::Normalize => 3,
        }
    }

    /// The threads that share a lane of this length, and the cost of their work on it.
    fn team(&self, encoder: &Encoder, length: usize) -> (usize, Cost) {
        let shares = length.div_ceil(encoder.tuning.lane_share);
        let team = shares.next_power_of_two().min(LANES_THREADS);
        (
            team,
            Cost::lane(length, team, self.sweeps(), element_bytes(self.dtype)),
        )
    }

    /// The sorter, if that is expected to be faster than picking the best one by one.
    fn faster_sorter(
        &self,
        encoder: &Encoder,
        lanes: usize,
        length: usize,
        wanted: usize,
    ) -> Option<&Sorter> {
        self.sorter.as_ref().filter(|_| {
            let budget = encoder.gpu.budget();
            let (_, one_turn) = self.team(encoder, length);
            let picking =
                budget.per_dispatch + budget.time(one_turn.side_by_side(lanes).repeated(wanted));
            sort::time(budget, lanes, length, wanted) < picking
        })
    }

    /// Gives each element of the operands a team, which walks `lane` from there in the first.
    pub fn run(
        &self,
        encoder: &mut Encoder,
        mut params: LanesParams,
        lane: &Layout,
        operands: Operands,
    ) -> Result<()> {
        let pipeline = self.pipeline.get(&encoder.gpu)?;
        params.length = lane.count();
        params.stride = lane.strides[0] as usize;
        let (team, one_turn) = self.team(encoder, params.length);
        params.team = team;
        let table = match self.walk {
            Walk::Strided => None,
            Walk::Tabled => Some(encoder.table(|words| words.extend(offsets(lane)))?),
        };
        params.offsets = table.as_ref().map_or(0, |table| table.start);

        // Only a pick takes several turns: one for each element that it picks.
        let turns = params.end_turn;
        let budget = encoder.gpu.budget();

        let max_lanes =
            (MAX_THREADS / params.length.max(params.team)).min(budget.most_side_by_side(one_turn));
        // A thread takes eight elements to a trip, and then the team joins its results in a few more.
        let trips_per_turn = params.length / params.team / 8 + 16;
        let turns_below_cap = (MAX_LOOP_TRIPS / trips_per_turn).max(1);

        let whole = encoder.portion;
        let all_lanes = operands[0].layout.count();
        let mut lanes_done = 0;
        for piece in Pieces::new(&encoder.gpu, operands, max_lanes, Cut::Anywhere) {
            let mut operands = piece?;
            params.count = operands[0].layout.count();
            let portion = whole.part(lanes_done, params.count, all_lanes);
            lanes_done += params.count;

            let mut bindings = bind(&encoder.gpu, &mut operands);
            bindings.extend(table.iter().map(|table| table.binding.clone()));
            let turn = one_turn.side_by_side(params.count);
            let max_turns = turns_below_cap.min(budget.most_repeats(turn));
            for own in stretches(0..turns, max_turns) {
                params.first_turn = own.start;
                params.end_turn = own.end;
                encoder.portion = portion.part(own.start, own.len(), turns);
                let dispatch = Dispatch {
                    pipeline,
                    bindings: &bindings,
                    workgroups: grid(params.count * params.team, LANES_THREADS),
                    cost: turn.repeated(own.len()),
                };
                encoder.dispatch(dispatch, |words| {
                    params.write(words);
                    write_layouts(words, &operands, None);
                })?;
            }
        }
        Ok(())
    }

    fn wrapped(&self, encoder: &mut Encoder, wide: View) -> Result<View> {
        let Some(wrapping) = &self.wrapping else {
            return Ok(wide);
        };
        let result = encoder.allocate(wide.dtype, wide.shape())?;
        wrapping.run(encoder, &[], [&wide, &result])?;
        Ok(result)
    }

    /// Applies the function along an axis. Gives the values, and for a pick also their indices.
    pub fn along(
        &self,
        encoder: &mut Encoder,
        axis: usize,
        x: &View,
        shape: &[usize],
    ) -> Result<SmallVec<[View; 2]>> {
        let rank = shape.len();
        let order = axis_last(rank, axis);
        let (starts, lane) = last_axis(encoder, &x.viewed(x.layout.permuted(order.clone())))?;
        // A large result has its lanes contiguous, so that each fits a binding.
        let is_small = 8 * shape.iter().product::<usize>() as u64 <= encoder.gpu.max_span();
        let memory_order = if is_small {
            (0..rank).collect()
        } else {
            order.clone()
        };

        let mut params = self.params;
        let mut results = SmallVec::<[View; 2]>::new();
        results.push(encoder.allocate_in_order(x.dtype, shape, &memory_order)?);
        if self.function == LaneFunction::Pick {
            results.push(encoder.allocate_in_order(DType::I64, shape, &memory_order)?);
            params.end_turn = shape[axis];
        }
        params.result_stride = results[0].layout.strides[axis] as usize;
        if !shape.contains(&0) {
            let result_starts = results.iter().map(|result| {
                Operand::new(result, result.layout.permuted(order.clone()))
                    .with_inner(rank - 1)
                    .0
            });
            let lanes = starts.layout.count();
            let operands = [starts].into_iter().chain(result_starts).collect();
            match self.faster_sorter(encoder, lanes, lane.count(), shape[axis]) {
                Some(sorter) => sorter.run(
                    encoder,
                    &lane,
                    &results[0].layout.permuted([axis]),
                    operands,
                )?,
                None => self.run(encoder, params, &lane, operands)?,
            }
        }
        results[0] = self.wrapped(encoder, results[0].clone())?;
        Ok(results)
    }
}

/// A matrix product, with a lane for each element of the result.
pub struct ThinProduct {
    pub kernel: LaneKernel,
    /// Whether each operand is.
    transposed: [bool; 2],
}

impl ThinProduct {
    pub fn new(dtype: DType, transposed: [bool; 2]) -> Self {
        Self {
            kernel: LaneKernel::new(dtype, LaneFunction::Dot, Reduction::Sum, Walk::Strided),
            transposed,
        }
    }

    pub fn run(
        &self,
        encoder: &mut Encoder,
        left: &View,
        right: &View,
        shape: &[usize],
    ) -> Result<View> {
        // Both get the inner dimension last.
        let left = left.viewed(left.layout.matrices(self.transposed[0]));
        let right = right.viewed(right.layout.matrices(!self.transposed[1]));
        let result = encoder.allocate(left.dtype, shape)?;
        let (mut rows, row) = last_axis(encoder, &left)?;
        let (mut columns, column) = last_axis(encoder, &right)?;
        let repeated = |starts: &Layout, axis| starts.with_axis(axis, 1, 0).broadcast(shape);
        rows.layout = repeated(&rows.layout, rows.layout.shape.len());
        columns.layout = repeated(&columns.layout, columns.layout.shape.len() - 1);
        let params = LanesParams {
            factor_stride: column.strides[0] as usize,
            ..self.kernel.params
        };
        let bias = no_bias(encoder, left.dtype, shape);
        let operands = Operands::from_iter([rows, Operand::whole(&result), columns, bias]);
        self.kernel.run(encoder, params, &row, operands)?;
        self.kernel.wrapped(encoder, result)
    }
}

/// The starts of the lanes along the last axis, and one lane. They are in a copy if a lane spans
/// more than a binding.
fn last_axis(encoder: &mut Encoder, x: &View) -> Result<(Operand, Layout)> {
    let last = x.shape().len() - 1;
    let is_compact = Operand::new(x, x.layout.permuted([last])).fits(&encoder.gpu);
    let compact = if is_compact {
        x.clone()
    } else {
        duplicate(encoder, x)?
    };
    Ok(Operand::whole(&compact).with_inner(last))
}

/// Zeros for the bias of a [`LaneFunction::Dot`].
pub fn no_bias(encoder: &Encoder, dtype: DType, shape: &[usize]) -> Operand {
    Operand::whole(&View {
        memory: encoder.zeros.clone(),
        layout: Layout::dense(&[]).broadcast(shape),
        dtype,
    })
}
