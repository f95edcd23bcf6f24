//! Fused groups, and the smallest elementwise kernels: copy, fill, iota and check.

use std::sync::Arc;

use unspool_ir::{DType, Node, Result, Shape, Tensor, broadcast_sizes, coalesce, error};
use unspool_shaders::{Class, ElementwiseParams, Expression, Kernel, MAP_THREADS, Params};

use super::views::{View, grid, write_views};
use crate::cost::Cost;
use crate::device::Pipeline;
use crate::functions::wrapped;
use crate::fusion::{Group, GroupKernel};
use crate::memory::{class, element_bytes, words_of};
use crate::readback::Fault;
use crate::run::Run;
use crate::{DeviceTensor, Recorder, Value};

/// Threads in one dispatch.
pub(super) const MAX_THREADS: usize = 1 << 26;

/// The parameters of a kernel, and then the scalar operands of its expression.
pub(super) fn params_with_scalars(params: impl Params, scalars: &[Tensor]) -> Vec<u32> {
    let mut words = Vec::with_capacity(64);
    params.write(&mut words);
    for scalar in scalars {
        words.resize(words.len().next_multiple_of(4), 0);
        words.extend_from_slice(&words_of(scalar));
    }
    words
}

/// Splits a factor of some axis off the views, for each thread to loop over. Gives it, and each view's stride on it.
fn take_turns(views: &mut [View], max_turns: usize) -> (usize, Vec<isize>) {
    let mut layouts: Vec<_> = views.iter().map(|view| view.layout.clone()).collect();
    coalesce(&mut layouts);
    let most = max_turns.min(layouts[0].count() / (2 * MAP_THREADS));
    let factors = layouts[0]
        .shape
        .iter()
        .enumerate()
        .filter_map(|(axis, size)| Some(((2..=most).rfind(|turns| size % turns == 0)?, axis)));
    let Some((turns, axis)) = factors.max() else {
        return (1, vec![0; views.len()]);
    };
    let rest = layouts[0].shape[axis] / turns;
    views
        .iter_mut()
        .zip(&layouts)
        .for_each(|(view, layout)| view.layout = layout.narrowed(axis, 0, rest));
    (
        turns,
        layouts
            .iter()
            .map(|layout| layout.strides[axis] * rest as isize)
            .collect(),
    )
}

fn copying(class: Class, value: &str) -> Expression {
    Expression {
        loads: vec![class],
        stores: vec![(class, value.into())],
        ..Expression::default()
    }
}

impl Recorder {
    fn map(
        &mut self,
        pipeline: &Arc<Pipeline>,
        scalars: &[Tensor],
        views: Vec<View>,
        fault: Option<Fault>,
    ) -> Result<()> {
        let element = Cost::element(
            pipeline.operators,
            views.iter().map(View::element_bytes).sum(),
        );
        let most = MAX_THREADS.min(self.gpu.budget().most_side_by_side(element));
        for mut views in self.pieces(views, most, false)? {
            let mut bindings = self.bind(&mut views);
            let (turns, strides) = take_turns(&mut views, self.tuning.max_turns);
            let (fault, status) = fault
                .clone()
                .map(|fault| self.may_fail(fault))
                .transpose()?
                .unzip();
            bindings.extend(status);
            let count = views[0].layout.count();
            let mut words = params_with_scalars(
                ElementwiseParams {
                    count,
                    turns,
                    fault: fault.unwrap_or(0),
                },
                scalars,
            );
            write_views(&mut words, &views, Some((turns, &strides)));
            self.dispatch(
                pipeline,
                &words,
                &bindings,
                grid(count, MAP_THREADS),
                element.side_by_side(count * turns),
            )?;
        }
        Ok(())
    }

    fn map_with(
        &mut self,
        expression: Expression,
        scalars: &[Tensor],
        views: Vec<View>,
        fault: Option<Fault>,
    ) -> Result<()> {
        self.map(
            &self.gpu.pipeline(&Kernel::Elementwise { expression })?,
            scalars,
            views,
            fault,
        )
    }

    /// Copies a tensor, broadcast if need be, into a view of another buffer.
    pub fn copy(&mut self, from: &DeviceTensor, to: &DeviceTensor) -> Result<()> {
        let views = vec![
            View::new(from, from.layout.broadcast(to.shape())),
            View::whole(to),
        ];
        self.map_with(copying(class(from.dtype), "x0"), &[], views, None)
    }

    /// A dense tensor whose axes lie in memory in this order, outermost first.
    pub(super) fn allocate_in_order(
        &mut self,
        dtype: DType,
        shape: &[usize],
        order: &[usize],
    ) -> Result<DeviceTensor> {
        let tensor = self.allocate(
            dtype,
            &order.iter().map(|&axis| shape[axis]).collect::<Shape>(),
        )?;
        let places = (0..shape.len()).filter_map(|axis| order.iter().position(|&own| own == axis));
        Ok(tensor.viewed(tensor.layout.permuted(places)))
    }

    /// A copy in a buffer of its own.
    pub(crate) fn duplicate(&mut self, x: &DeviceTensor) -> Result<DeviceTensor> {
        let copy = self.allocate(x.dtype, x.shape())?;
        self.copy(x, &copy).map(|()| copy)
    }

    pub(crate) fn dense(&mut self, x: &DeviceTensor) -> Result<DeviceTensor> {
        if x.layout.is_dense() {
            Ok(x.clone())
        } else {
            self.duplicate(x)
        }
    }

    /// Kernels compute every integer in 64 bits.
    pub(super) fn wrapped(&mut self, x: DeviceTensor) -> Result<DeviceTensor> {
        if !x.dtype.is_integer() || x.dtype == DType::I64 {
            return Ok(x);
        }
        let result = self.allocate(x.dtype, x.shape())?;
        let expression = copying(Class::Int, &wrapped("x0".into(), x.dtype));
        self.map_with(
            expression,
            &[],
            vec![View::whole(&x), View::whole(&result)],
            None,
        )
        .map(|()| result)
    }

    pub(super) fn iota(&mut self, count: usize) -> Result<DeviceTensor> {
        let result = self.allocate(DType::I64, &[count])?;
        let expression = Expression {
            scalars: vec![Class::Int],
            stores: vec![(Class::Int, "s0 + Int(index + turn * p.count, 0u)".into())],
            ..Expression::default()
        };
        // Each dispatch needs its own first number, so `map` must find nothing left to cut.
        let element = Cost::element(0, element_bytes(DType::I64));
        let most = MAX_THREADS.min(self.gpu.budget().most_side_by_side(element));
        for views in self.pieces(vec![View::whole(&result)], most, true)? {
            self.map_with(
                expression.clone(),
                &[Tensor::scalar(views[0].layout.offset as i64)],
                views,
                None,
            )?;
        }
        Ok(result)
    }

    /// Sets the error word unless all of `condition` is true.
    pub(super) fn require(&mut self, node: &Arc<Node>, condition: &DeviceTensor) -> Result<()> {
        let lines = vec!["if x0 == 0u { fail(Int(0u)); }".into()];
        let expression = Expression {
            loads: vec![Class::Bool],
            lines,
            can_fail: true,
            ..Expression::default()
        };
        self.map_with(
            expression,
            &[],
            vec![View::whole(condition)],
            Some(Fault::Among([node.clone()].into())),
        )
    }
}

/// A group's operands, with the group's axes.
pub(super) struct Operands {
    pub shape: Shape,
    pub loads: Vec<View>,
    pub scalars: Vec<Tensor>,
    pub fault: Option<Fault>,
}

impl Run<'_> {
    /// Fetches a group's operands, and broadcasts them with each other and with `shape`.
    pub(super) fn operands(
        &mut self,
        group: &Group,
        mut shape: Shape,
        can_fail: bool,
    ) -> Result<Operands> {
        let mut loads = Vec::with_capacity(group.loads.len() + group.stores.len());
        for &(value, axes, reader) in &group.loads {
            let tensor = self.device(value)?;
            let layout = axes
                .to_group(&tensor.layout)
                .ok_or_else(|| error!(Invalid, "cannot broadcast {:?}", tensor.shape()));
            let joined = layout.and_then(|layout| {
                if layout.shape != shape {
                    shape = broadcast_sizes(&shape, &layout.shape)?;
                }
                Ok(layout)
            });
            loads.push(View::new(
                &tensor,
                joined.map_err(|error| error.within(&group.nodes[reader]))?,
            ));
        }
        loads
            .iter_mut()
            .for_each(|view| view.layout = view.layout.broadcast(&shape));
        let scalars = group
            .scalars
            .iter()
            .map(|&value| self.host(value))
            .collect::<Result<_>>()?;
        Ok(Operands {
            shape,
            loads,
            scalars,
            fault: can_fail.then(|| Fault::Among(group.nodes.clone())),
        })
    }

    /// Gives a group's results their buffers, whose axes lie in memory in `order`.
    pub(super) fn results(
        &mut self,
        group: &Group,
        shape: &[usize],
        order: &[usize],
    ) -> Result<Vec<View>> {
        let result = |&(value, axes, dtype): &(_, crate::fusion::Axes, _)| {
            let wanted = self
                .destinations
                .remove(&value)
                .and_then(|place| Some(place.viewed(axes.to_group(&place.layout)?)));
            let tensor = match wanted.filter(|place| place.shape() == shape) {
                Some(place) => place,
                None => self
                    .recorder
                    .allocate_in_order(dtype, shape, order)
                    .map_err(|error| error.within(&group.nodes[0]))?,
            };
            self.set(
                value,
                Value::Device(tensor.viewed(axes.to_node(&tensor.layout))),
            );
            Ok(View::whole(&tensor))
        };
        group.stores.iter().map(result).collect()
    }

    pub fn fused(&mut self, group: &Group) -> Result<()> {
        let (expression, compiled) = match &group.kernel {
            _ if group.stores.is_empty() => return Ok(()),
            GroupKernel::Product(tiles) => return self.product(group, tiles),
            GroupKernel::Elementwise(expression, compiled) => (expression, compiled),
        };
        let pipeline = match compiled.get() {
            Some(pipeline) => pipeline,
            None => {
                let pipeline = self.recorder.gpu.pipeline(&Kernel::Elementwise {
                    expression: expression.clone(),
                })?;
                compiled.get_or_init(|| pipeline)
            }
        };
        let Operands {
            shape,
            mut loads,
            scalars,
            fault,
        } = self.operands(group, Shape::new(), expression.can_fail)?;
        loads.extend(self.results(group, &shape, &(0..shape.len()).collect::<Shape>())?);
        self.recorder.map(pipeline, &scalars, loads, fault)
    }
}
