//! Functions of one axis, and the windows and products that are too thin for tiles and run as such functions.

use unspool_ir::{DType, Lanes, Layout, Pooling, Reduction, Result, Shape, Tensor, Window};
use unspool_shaders::{Kernel, LANES_THREADS, LaneFunction, LanesParams};

use super::elementwise::{MAX_THREADS, params_with_scalars};
use super::views::{View, grid, offsets, write_views};
use crate::cost::Cost;
use crate::memory::{class, element_bytes, words_of};
use crate::{DeviceTensor, Recorder};

/// Trips of all of one thread's loops, safely below one driver's cap.
const MAX_LOOP_TRIPS: usize = 50_000;

/// The WGSL name of the function that combines two elements.
pub(super) fn stem(reduction: Reduction) -> &'static str {
    match reduction {
        Reduction::Sum => "add",
        Reduction::Product => "mul",
        Reduction::Max => "max",
        Reduction::Min => "min",
    }
}

/// One use of the kernel, but for its views.
struct Job {
    dtype: DType,
    function: LaneFunction,
    reduction: Reduction,
    params: LanesParams,
    /// Whether a lane is a window with several axes.
    tabled: bool,
}

impl Job {
    fn new(dtype: DType, function: LaneFunction, reduction: Reduction) -> Self {
        let params = LanesParams {
            divisor: 1,
            end_turn: 1,
            ..LanesParams::default()
        };
        Self {
            dtype,
            function,
            reduction,
            params,
            tabled: false,
        }
        .starting_at(&reduction.identity(dtype))
    }

    fn starting_at(mut self, start: &Tensor) -> Self {
        let words = words_of(start);
        (self.params.start_low, self.params.start_high) =
            (words[0] as usize, words[words.len() - 1] as usize);
        self
    }
}

fn axis_last(rank: usize, axis: usize) -> Shape {
    (0..rank)
        .filter(|&other| other != axis)
        .chain([axis])
        .collect()
}

/// `view` with an axis split into `groups` and the members of each.
pub(super) fn by_group(view: &Layout, axis: usize, groups: usize) -> Layout {
    let members = view.shape[axis] / groups;
    view.narrowed(axis, 0, members)
        .with_axis(axis, groups, view.strides[axis] * members as isize)
}

impl Recorder {
    /// `lane` is the axes that each thread's team takes from the first view.
    fn run_lanes(&mut self, job: Job, lane: &Layout, views: Vec<View>) -> Result<()> {
        let Job {
            dtype,
            function,
            reduction,
            mut params,
            tabled,
        } = job;
        let pipeline = self.gpu.pipeline(&Kernel::Lanes {
            class: class(dtype),
            function,
            combine: stem(reduction),
            tabled,
        })?;
        (params.length, params.stride) = (lane.count(), lane.strides[0] as usize);
        params.team = params
            .length
            .div_ceil(self.tuning.lane_share)
            .next_power_of_two()
            .min(LANES_THREADS);
        let table = tabled.then(|| self.tables(&offsets(lane))).transpose()?;
        params.offsets = table.as_ref().map_or(0, |table| table.1);
        // A pick makes two comparisons of each element, and a product reads two factors.
        let sweeps = match function {
            LaneFunction::Reduce => 1,
            LaneFunction::Dot | LaneFunction::CumSum | LaneFunction::Pick => 2,
            LaneFunction::Softmax | LaneFunction::LogSoftmax | LaneFunction::Normalize => 3,
        };
        let budget = self.gpu.budget();
        let turn = Cost::lane(params.length, params.team, sweeps, element_bytes(dtype));
        let max_lanes =
            (MAX_THREADS / params.length.max(params.team)).min(budget.most_side_by_side(turn));
        let turns = params.end_turn;
        let turns_below_cap = (MAX_LOOP_TRIPS / (params.length / params.team / 8 + 16)).max(1);
        for mut views in self.pieces(views, max_lanes, false)? {
            let mut bindings = self.bind(&mut views);
            bindings.extend(table.iter().map(|table| table.0.clone()));
            params.count = views[0].layout.count();
            let turn = turn.side_by_side(params.count);
            let max_turns = turns_below_cap.min(budget.most_repeats(turn));
            for first_turn in (0..turns).step_by(max_turns) {
                let end_turn = turns.min(first_turn + max_turns);
                let mut words = params_with_scalars(
                    LanesParams {
                        first_turn,
                        end_turn,
                        ..params
                    },
                    &[],
                );
                write_views(&mut words, &views, None);
                self.dispatch(
                    &pipeline,
                    &words,
                    &bindings,
                    grid(params.count * params.team, LANES_THREADS),
                    turn.repeated(end_turn - first_turn),
                )?;
            }
        }
        Ok(())
    }

    /// Each lane of `x` along its last axis, from a copy if one of them spans more than a binding.
    fn lanes_of(&mut self, x: &DeviceTensor) -> Result<(View, Layout)> {
        let last = x.shape().len() - 1;
        let is_compact = self.fits(&View::new(x, x.layout.permuted([last])));
        Ok(View::whole(&if is_compact {
            x.clone()
        } else {
            self.duplicate(x)?
        })
        .with_inner(last))
    }

    pub(super) fn lanes(
        &mut self,
        axis: usize,
        function: Lanes,
        x: &DeviceTensor,
        shape: &[usize],
    ) -> Result<Vec<DeviceTensor>> {
        let (rank, order) = (shape.len(), axis_last(shape.len(), axis));
        let summing = |function| Job::new(x.dtype, function, Reduction::Sum);
        let picking = |largest: bool, last: bool, nan_first: bool| {
            let (job, [largest, last, nan_first]) = (
                summing(LaneFunction::Pick),
                [largest, last, nan_first].map(usize::from),
            );
            Job {
                params: LanesParams {
                    largest,
                    last,
                    nan_first,
                    end_turn: shape[axis],
                    ..job.params
                },
                ..job
            }
        };
        let mut job = match function {
            Lanes::Reduce(reduction) => Job::new(x.dtype, LaneFunction::Reduce, reduction),
            Lanes::ArgBest { largest, last } => picking(largest, last, true),
            Lanes::TopK { largest } => picking(largest, false, largest),
            Lanes::CumSum => summing(LaneFunction::CumSum),
            Lanes::Softmax { log } => summing(if log {
                LaneFunction::LogSoftmax
            } else {
                LaneFunction::Softmax
            }),
            Lanes::Normalize { epsilon } => {
                summing(LaneFunction::Normalize).starting_at(&Tensor::scalar(epsilon.0))
            }
        };
        let (view, lane) = self.lanes_of(&x.viewed(x.layout.permuted(order.clone())))?;
        let (mut views, mut results) = (vec![view], Vec::new());
        let is_small = 8 * shape.iter().product::<usize>() as u64 <= self.gpu.max_span();
        let memory_order = if is_small {
            (0..rank).collect()
        } else {
            order.clone()
        };
        for dtype in [x.dtype]
            .into_iter()
            .chain((job.function == LaneFunction::Pick).then_some(DType::I64))
        {
            let result = self.allocate_in_order(dtype, shape, &memory_order)?;
            job.params.result_stride = result.layout.strides[axis] as usize;
            views.push(
                View::new(&result, result.layout.permuted(order.clone()))
                    .with_inner(rank - 1)
                    .0,
            );
            results.push(result);
        }
        if !shape.contains(&0) {
            self.run_lanes(job, &lane, views)?;
        }
        match function {
            Lanes::ArgBest { .. } => Ok(results.split_off(1)),
            Lanes::Reduce(Reduction::Sum | Reduction::Product) | Lanes::CumSum => {
                Ok(vec![self.wrapped(results.remove(0))?])
            }
            _ => Ok(results),
        }
    }

    fn zero_view(&self, dtype: DType, shape: &[usize]) -> View {
        View::whole(&DeviceTensor {
            memory: self.zeros.clone(),
            layout: Layout::dense(&[]).broadcast(shape),
            dtype,
        })
    }

    /// A matrix product, one lane for each element of the result.
    pub(super) fn dot_products(
        &mut self,
        a: &DeviceTensor,
        b: &DeviceTensor,
        shape: &[usize],
    ) -> Result<DeviceTensor> {
        let result = self.allocate(a.dtype, shape)?;
        let (mut rows, lane) = self.lanes_of(a)?;
        let (mut columns, factors) = self.lanes_of(&b.viewed(b.layout.matrices(true)))?;
        rows.layout = rows
            .layout
            .with_axis(rows.layout.shape.len(), 1, 0)
            .broadcast(shape);
        columns.layout = columns
            .layout
            .with_axis(columns.layout.shape.len() - 1, 1, 0)
            .broadcast(shape);
        let mut job = Job::new(a.dtype, LaneFunction::Dot, Reduction::Sum);
        job.params.factor_stride = factors.strides[0] as usize;
        self.run_lanes(
            job,
            &lane,
            vec![
                rows,
                View::whole(&result),
                columns,
                self.zero_view(a.dtype, shape),
            ],
        )?;
        self.wrapped(result)
    }

    /// `x` with a window's padding around it. A copy has its channels last, so that a window spans little memory.
    pub(super) fn padded(
        &mut self,
        x: &DeviceTensor,
        window: &Window,
        padding: f32,
    ) -> Result<DeviceTensor> {
        if window.pads.iter().all(|&pads| pads == (0, 0)) && self.fits(&View::whole(x)) {
            return Ok(x.clone());
        }
        let mut shape = Shape::from_slice(x.shape());
        shape[2..]
            .iter_mut()
            .zip(&window.pads)
            .for_each(|(size, (before, after))| *size += before + after);
        let result = self.allocate_in_order(x.dtype, &shape, &axis_last(shape.len(), 1))?;
        match padding {
            0.0 => self.clear(&result)?,
            _ => self
                .upload(&Tensor::scalar(padding))
                .and_then(|padding| self.copy(&padding, &result))?,
        }
        let inside = window
            .pads
            .iter()
            .zip(2..)
            .fold(result.clone(), |view, (pads, axis)| {
                view.narrowed(axis, pads.0, x.shape()[axis])
            });
        self.copy(x, &inside).map(|()| result)
    }

    /// A convolution with few filters in each group.
    pub(super) fn direct_conv(
        &mut self,
        window: &Window,
        groups: usize,
        operands: &[DeviceTensor],
        shape: &[usize],
    ) -> Result<DeviceTensor> {
        let (x, weights, rank) = (
            self.padded(&operands[0], window, 0.0)?,
            self.dense(&operands[1])?,
            shape.len(),
        );
        let result = self.allocate(x.dtype, shape)?;
        // The threads' axes are [batch, group, filter, positions...].
        let threads = by_group(&result.layout, 1, groups);
        let windows = by_group(
            &x.layout.windows(window, &shape[2..], &weights.shape()[2..]),
            1,
            groups,
        );
        let windows = windows.permuted(
            [0, 1]
                .into_iter()
                .chain(3..=rank)
                .chain([2])
                .chain(rank + 1..2 * rank - 1),
        );
        let (windows, lane) =
            View::new(&x, windows.with_axis(2, shape[1] / groups, 0)).with_inner(rank + 1);
        let per_filter = |tensor: &DeviceTensor| {
            let (mut view, _) = View::whole(tensor).with_inner(1);
            view.layout = (2..rank)
                .fold(by_group(&view.layout, 0, groups), |view, _| {
                    view.with_axis(2, 1, 0)
                })
                .broadcast(&threads.shape);
            view
        };
        let bias = operands
            .get(2)
            .map_or_else(|| self.zero_view(x.dtype, &threads.shape), per_filter);
        let mut job = Job {
            tabled: true,
            ..Job::new(x.dtype, LaneFunction::Dot, Reduction::Sum)
        };
        job.params.factor_stride = 1;
        self.run_lanes(
            job,
            &lane,
            vec![
                windows,
                View::new(&result, threads.clone()),
                per_filter(&weights),
                bias,
            ],
        )
        .map(|()| result)
    }

    pub(super) fn pool(
        &mut self,
        kind: Pooling,
        kernel: &[usize],
        window: &Window,
        x: &DeviceTensor,
        shape: &[usize],
    ) -> Result<DeviceTensor> {
        let (reduction, padding) = if kind == Pooling::Max {
            (Reduction::Max, f32::NEG_INFINITY)
        } else {
            (Reduction::Sum, 0.0)
        };
        let (x, result) = (
            self.padded(x, window, padding)?,
            self.allocate(x.dtype, shape)?,
        );
        let (windows, lane) =
            View::new(&x, x.layout.windows(window, &shape[2..], kernel)).with_inner(shape.len());
        let mut job = Job {
            tabled: true,
            ..Job::new(x.dtype, LaneFunction::Reduce, reduction)
        };
        job.params.divisor = lane.count();
        self.run_lanes(job, &lane, vec![windows, View::whole(&result)])
            .map(|()| result)
    }
}
