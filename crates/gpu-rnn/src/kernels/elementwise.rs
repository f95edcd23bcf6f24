//! The elementwise kernel: fused expressions, and the smallest ones, such as copy, iota and check.

use std::sync::Arc;

use unspool_ir::{DType, Node, Result};
use unspool_runtime::{Fused, Scalar};
use unspool_shaders::{Class, ElementwiseParams, Expression, Kernel, MAP_THREADS, Params};

use super::operands::{
    Cut, Operand, Operands, Pieces, ThreadAxis, bind, coalesced, grid, max_threads, write_layouts,
    write_scalars,
};
use super::pipelines::LazyPipeline;
use super::wgsl;
use crate::device::cost::Cost;
use crate::device::elements::{class, element_bytes};
use crate::device::encoder::{Dispatch, Encoder};
use crate::device::faults::Suspect;
use crate::device::pipeline::Pipeline;
use crate::device::pool::View;

/// One expression.
pub struct Map {
    pub pipeline: LazyPipeline,
    suspect: Option<Suspect>,
}

/// What a failure of an expression means, if it can fail.
pub fn suspect_in(fused: &Fused) -> Option<Suspect> {
    let can_fail = fused.expression.can_fail();
    can_fail.then(|| Suspect::Among(fused.origins.clone()))
}

impl Map {
    fn new(expression: Expression, suspect: Option<Suspect>) -> Self {
        Self {
            pipeline: LazyPipeline::new(Kernel::Elementwise { expression }),
            suspect,
        }
    }

    pub fn fused(fused: &Fused) -> Self {
        Self::new(wgsl::expression(&fused.expression), suspect_in(fused))
    }

    /// Fails unless all of its one operand is true.
    pub fn check(node: &Arc<Node>) -> Self {
        let expression = Expression {
            loads: vec![Class::Bool],
            lines: vec!["if x0 == 0u { fail(Int(0u)); }".into()],
            can_fail: true,
            ..Expression::default()
        };
        Self::new(expression, Some(Suspect::Among([node.clone()].into())))
    }

    /// Wraps integers that were computed in 64 bits into their type, if that is narrower.
    pub fn wrapping(dtype: DType) -> Option<Self> {
        let expression = || one_to_one(Class::Int, wgsl::wrapped("x0".into(), dtype));
        wgsl::is_narrow(dtype).then(|| Self::new(expression(), None))
    }

    /// `views` are the expression's loads and then its stores, all of one shape.
    pub fn run<'a>(
        &self,
        encoder: &mut Encoder,
        scalars: &[Scalar],
        views: impl IntoIterator<Item = &'a View>,
    ) -> Result<()> {
        let pipeline = self.pipeline.get(&encoder.gpu)?;
        let operands = views.into_iter().map(Operand::whole).collect();
        dispatch(encoder, pipeline, scalars, operands, self.suspect.as_ref())
    }
}

fn one_to_one(class: Class, value: String) -> Expression {
    Expression {
        loads: vec![class],
        stores: vec![(class, value)],
        ..Expression::default()
    }
}

/// Splits a factor of some axis off the operands, for each thread to loop over.
fn take_turns(operands: &mut [Operand], max_turns: usize) -> ThreadAxis {
    let layouts = coalesced(operands);
    let most = max_turns.min(layouts[0].count() / (2 * MAP_THREADS));
    let largest_factor = |size: usize| (2..=most).rfind(|&turns| size.is_multiple_of(turns));
    let sizes = layouts[0].shape.iter().enumerate();
    let factors = sizes.filter_map(|(axis, &size)| Some((largest_factor(size)?, axis)));
    let Some((turns, axis)) = factors.max() else {
        return ThreadAxis {
            size: 1,
            strides: operands.iter().map(|_| 0).collect(),
        };
    };
    let rest = layouts[0].shape[axis] / turns;
    for (operand, layout) in operands.iter_mut().zip(&layouts) {
        operand.layout = layout.narrowed(axis, 0, rest);
    }
    let strides = layouts
        .iter()
        .map(|layout| layout.strides[axis] * rest as isize);
    ThreadAxis {
        size: turns,
        strides: strides.collect(),
    }
}

fn dispatch(
    encoder: &mut Encoder,
    pipeline: &Arc<Pipeline>,
    scalars: &[Scalar],
    operands: Operands,
    suspect: Option<&Suspect>,
) -> Result<()> {
    let bytes = operands.iter().map(|operand| operand.element_bytes).sum();
    let element = Cost::element(pipeline.operators, bytes);
    let whole = encoder.portion;
    let total = operands[0].layout.count();
    let mut done = 0;
    for piece in Pieces::new(
        &encoder.gpu,
        operands,
        max_threads(&encoder.gpu, element),
        Cut::Anywhere,
    ) {
        let mut operands = piece?;
        let elements = operands[0].layout.count();
        encoder.portion = whole.part(done, elements, total);
        done += elements;

        let mut bindings = bind(&encoder.gpu, &mut operands);
        let turns = take_turns(&mut operands, encoder.tuning.max_turns);
        let mut params = ElementwiseParams {
            count: elements / turns.size,
            turns: turns.size,
            fault: 0,
        };
        if let Some(suspect) = suspect {
            let (fault, status) = encoder.may_fail(suspect.clone())?;
            params.fault = fault;
            bindings.push(status);
        }
        let dispatch = Dispatch {
            pipeline,
            bindings: &bindings,
            workgroups: grid(params.count, MAP_THREADS),
            cost: element.side_by_side(elements),
        };
        encoder.dispatch(dispatch, |words| {
            params.write(words);
            write_scalars(words, scalars);
            write_layouts(words, &operands, Some(&turns));
        })?;
    }
    Ok(())
}

fn copy_variant(class: Class) -> Kernel {
    Kernel::Elementwise {
        expression: one_to_one(class, "x0".into()),
    }
}

/// Any program may need these, since sizes decide whether a view must be copied.
pub fn copy_variants() -> [Kernel; 3] {
    [Class::Float, Class::Int, Class::Bool].map(copy_variant)
}

/// Copies a tensor, broadcast if need be, into a view of another buffer.
pub fn copy(encoder: &mut Encoder, from: &View, to: &View) -> Result<()> {
    let class = class(from.dtype);
    let pipeline = match &mut encoder.copy_pipelines[class as usize] {
        Some(pipeline) => pipeline.clone(),
        missing => missing
            .insert(encoder.gpu.pipeline(&copy_variant(class))?)
            .clone(),
    };
    let operands = [
        Operand::new(from, from.layout.broadcast(to.shape())),
        Operand::whole(to),
    ];
    // A copy only serves some other kernel, whose progress it must not use up.
    let portion = encoder.portion;
    encoder.portion = portion.beginning();
    dispatch(
        encoder,
        &pipeline,
        &[],
        operands.into_iter().collect(),
        None,
    )?;
    encoder.portion = portion;
    Ok(())
}

/// A dense copy in a buffer of its own.
pub fn duplicate(encoder: &mut Encoder, view: &View) -> Result<View> {
    let result = encoder.allocate(view.dtype, view.shape())?;
    copy(encoder, view, &result)?;
    Ok(result)
}

/// The view if it is dense, or else a copy.
pub fn dense(encoder: &mut Encoder, view: &View) -> Result<View> {
    if view.layout.is_dense() {
        Ok(view.clone())
    } else {
        duplicate(encoder, view)
    }
}

/// The numbers from 0 on.
pub struct Iota(pub Map);

impl Iota {
    pub fn new() -> Self {
        let expression = Expression {
            scalars: vec![Class::Int],
            stores: vec![(Class::Int, "s0 + Int(index + turn * p.count, 0u)".into())],
            ..Expression::default()
        };
        Self(Map::new(expression, None))
    }

    pub fn run(&self, encoder: &mut Encoder, count: usize) -> Result<View> {
        let result = encoder.allocate(DType::I64, &[count])?;
        // Each dispatch needs its own first number, so the map must find nothing left to cut.
        let most = max_threads(&encoder.gpu, Cost::element(0, element_bytes(DType::I64)));
        let operands = [Operand::whole(&result)].into_iter().collect();
        let whole = encoder.portion;
        for piece in Pieces::new(&encoder.gpu, operands, most, Cut::InOrder) {
            let part = result.viewed(piece?.remove(0).layout);
            let first = part.layout.offset;
            encoder.portion = whole.part(first, part.layout.count(), count);
            self.0
                .run(encoder, &[Scalar::Integer(first as i64)], [&part])?;
        }
        Ok(result)
    }
}
