//! Chooses the kernel for each step of a schedule.

mod conv;
mod copy;
mod dots;
mod functions;
mod indexing;
mod integers;
mod lanes;
mod map;
mod matmul;
mod plain;
mod product;
mod recurrent;
mod rounding;
mod scan;
mod shares;
mod slices;
mod tiles;
mod vector;
mod weights;
mod windows;

use std::sync::OnceLock;

use unspool_ir::internal::DTypeInternals;
use unspool_ir::{Class, Op, Result, Storage};
use unspool_runtime::{KernelSpec, Launch, Operator};

pub(crate) use copy::{ELEMENT_WORK, copy, tensor_of};
pub(crate) use map::MAX_TENSORS;
pub use scan::check_scan;

use crate::context::Context;
use weights::Packed;

/// What a program keeps for one of its kernels.
pub struct Kernel {
    packed: Packed,
    /// A scan's.
    plan: OnceLock<Result<scan::Plan>>,
}

/// Whether it computes on float32, as the tuned kernels do.
pub(crate) fn is_single(operator: &Operator) -> bool {
    operator
        .operands
        .first()
        .is_some_and(|x| x.dtype.storage_class() == Class::Single)
}

impl Kernel {
    pub(crate) fn new(spec: &KernelSpec) -> Self {
        Self {
            packed: Packed::new(spec.operator()),
            plan: OnceLock::new(),
        }
    }

    pub(crate) fn run(
        &self,
        context: &mut Context,
        spec: &KernelSpec,
        launch: &mut Launch<Storage>,
    ) -> Result<()> {
        match spec {
            KernelSpec::Map(fused) => map::run(context, fused, launch),
            KernelSpec::Product(operator, fused) => match operator.op() {
                Op::Conv { window, groups } => {
                    conv::run(context, window, *groups, &self.packed, fused, launch)
                }
                Op::MatMul {
                    transpose_a,
                    transpose_b,
                } => matmul::run(
                    context,
                    [*transpose_a, *transpose_b],
                    &self.packed,
                    fused,
                    launch,
                ),
                _ => unreachable!("only products take an epilogue"),
            },
            KernelSpec::Operator(operator) => self.operator(context, operator, launch),
        }
    }

    /// The tuned kernel of an operator, or else the oracle's.
    fn operator(
        &self,
        context: &mut Context,
        operator: &Operator,
        launch: &mut Launch<Storage>,
    ) -> Result<()> {
        let has_elements = launch
            .operands
            .iter()
            .all(|operand| !operand.shape().contains(&0));
        let is_tuned = has_elements && is_single(operator);
        match operator.op() {
            Op::Check(message) => indexing::check(launch.view(0), message),
            Op::Scatter(axis, reduction) => indexing::scatter(context, *axis, *reduction, launch),
            Op::Gather(axis) if has_elements => indexing::gather(context, *axis, launch),
            Op::Lanes(axis, function) if is_tuned && lanes::is_tuned(*function) => {
                lanes::run(context, *axis, *function, launch)
            }
            Op::Pool {
                kind,
                kernel,
                window,
            } if is_tuned => windows::pool(context, *kind, kernel, window, launch),
            Op::Recurrent(layer) if is_tuned => {
                recurrent::run(context, layer, &self.packed, launch)
            }
            Op::Scan(scan) if has_elements => {
                let plan = self.plan.get_or_init(|| scan::plan(scan, &context.weights));
                scan::run(context, scan, plan.as_ref().map_err(Clone::clone)?, launch)
            }
            op => plain::run(context, op, launch),
        }
    }
}
