//! Which kernel runs each step of a schedule, and which operands it gets.

use smallvec::{SmallVec, smallvec};
use unspool_ir::{Lanes, Op, Result};
use unspool_runtime::{KernelSpec, Launch, Operator, Value};

use super::elementwise::{Iota, Map};
use super::indexing::Indexer;
use super::lanes::{LaneKernel, ThinProduct};
use super::product::{self, Product};
use super::recurrent::{self, Stack};
use super::scan::Scan;
use super::weights::UploadedWeights;
use super::windows::{DirectConv, Pool};
use crate::device::encoder::Encoder;
use crate::device::gpu::Gpu;
use crate::device::pool::{Allocation, View};
use crate::tuning::Tuning;

/// One step's kernel, with the pipelines and packed weights that it has needed so far.
pub enum Kernel {
    Map(Map),
    Product(Box<Product>),
    Recurrent(Box<Stack>),
    Scan(Box<Scan>),
    Lanes {
        kernel: Box<LaneKernel>,
        axis: usize,
        gives_only_indices: bool,
    },
    ThinProduct(Box<ThinProduct>),
    DirectConv(Box<DirectConv>),
    Pool(Box<Pool>),
    Gather(Indexer, usize),
    GatherAlong(Indexer, usize),
    Scatter(Indexer, usize),
    Iota(Iota),
    Check(Map),
}

/// Whether a kernel packs a constant operand on the host, and so needs no plain copy of it.
pub fn packs(spec: &KernelSpec, operand: usize) -> bool {
    match spec {
        KernelSpec::Map(_) => false,
        KernelSpec::Product(operator, _) => product::packs(operator, operand),
        KernelSpec::Operator(operator) => recurrent::packs(operator, operand),
    }
}

impl Kernel {
    /// With `half_weights`, constant matrices are held as float16.
    pub fn new(spec: &KernelSpec, half_weights: bool) -> Self {
        match spec {
            KernelSpec::Map(fused) => Self::Map(Map::fused(fused)),
            KernelSpec::Product(operator, fused) => {
                Self::Product(Box::new(Product::new(operator, fused, half_weights)))
            }
            KernelSpec::Operator(operator) => Self::of_operator(operator, half_weights),
        }
    }

    fn of_operator(operator: &Operator, half_weights: bool) -> Self {
        let dtype = operator.result.dtype;
        let node = || Some(operator.node.clone());
        match operator.op() {
            Op::Recurrent(layer) => {
                Self::Recurrent(Box::new(Stack::new(layer, operator, half_weights)))
            }
            Op::Scan(scan) => Self::Scan(Box::new(Scan::new(scan, half_weights))),
            &Op::Lanes(axis, function) => Self::Lanes {
                kernel: Box::new(LaneKernel::of(operator.operands[0].dtype, function)),
                axis,
                gives_only_indices: matches!(function, Lanes::ArgBest { .. }),
            },
            // A tiled product arrives as `KernelSpec::Product` instead.
            &Op::MatMul {
                transpose_a,
                transpose_b,
            } => Self::ThinProduct(Box::new(ThinProduct::new(
                dtype,
                [transpose_a, transpose_b],
            ))),
            Op::Conv { window, groups } => {
                Self::DirectConv(Box::new(DirectConv::new(dtype, window, *groups)))
            }
            Op::Pool {
                kind,
                kernel,
                window,
            } => Self::Pool(Box::new(Pool::new(dtype, *kind, kernel, window))),
            &Op::Gather(axis) => Self::Gather(Indexer::gathering(dtype, node()), axis),
            &Op::GatherAlong(axis) => Self::GatherAlong(Indexer::gathering(dtype, node()), axis),
            &Op::Scatter(axis, reduction) => {
                Self::Scatter(Indexer::scattering(dtype, reduction, node()), axis)
            }
            Op::Iota => Self::Iota(Iota::new()),
            Op::Check(_) => Self::Check(Map::check(&operator.node)),
            Op::Seed
            | Op::Pack
            | Op::Unpack
            | Op::Tuple(_)
            | Op::List(_)
            | Op::Undefined { .. }
            | Op::Constant(_)
            | Op::Size(_)
            | Op::Rank
            | Op::Unary(_)
            | Op::Binary(_)
            | Op::Select
            | Op::Cast(_)
            | Op::AssumeRank(_)
            | Op::Reshape
            | Op::Squeeze(_)
            | Op::Unsqueeze(_)
            | Op::Transpose(_)
            | Op::Expand
            | Op::Slice(_)
            | Op::Concat(_)
            | Op::If
            | Op::Loop => {
                unreachable!("a schedule has other steps for these")
            }
        }
    }

    /// All that it may dispatch at any sizes, apart from copies.
    pub fn variants(&self, gpu: &Gpu, tuning: &Tuning) -> Vec<unspool_shaders::Kernel> {
        match self {
            Self::Map(map) | Self::Check(map) | Self::Iota(Iota(map)) => {
                vec![map.pipeline.variant.clone()]
            }
            Self::Product(product) => product.tiled.variants(gpu, tuning),
            Self::Recurrent(layer) => layer.variants(gpu, tuning),
            Self::Scan(scan) => scan.variants(gpu, tuning),
            Self::Lanes { kernel, .. } => kernel.variants(),
            Self::ThinProduct(product) => product.kernel.variants(),
            Self::DirectConv(conv) => conv.kernel.variants(),
            Self::Pool(pool) => pool.kernel.variants(),
            Self::Gather(indexer, _)
            | Self::GatherAlong(indexer, _)
            | Self::Scatter(indexer, _) => {
                vec![indexer.pipeline.variant.clone()]
            }
        }
    }

    /// Records the dispatches of one launch, and adds the results that it was not given.
    pub fn issue(
        &self,
        encoder: &mut Encoder,
        weights: &UploadedWeights,
        launch: &mut Launch<Allocation>,
    ) -> Result<()> {
        if matches!(self, Self::Map(_) | Self::Product(_)) && launch.results.is_empty() {
            return Ok(());
        }
        let results = self.run(encoder, weights, launch)?;
        launch.results.extend(results);
        Ok(())
    }

    fn run(
        &self,
        encoder: &mut Encoder,
        weights: &UploadedWeights,
        launch: &Launch<Allocation>,
    ) -> Result<SmallVec<[View; 2]>> {
        let view = |operand| launch.view(operand);
        let none = |()| SmallVec::new();
        let one = |result| smallvec![result];
        match self {
            Self::Map(map) => {
                let views = launch.loads.iter().chain(&launch.results);
                map.run(encoder, &launch.scalars, views).map(none)
            }
            Self::Product(product) => product.run(encoder, weights, launch).map(none),
            Self::Check(map) => map.run(encoder, &[], [view(0)]).map(none),
            Self::Scatter(indexer, axis) => {
                let target = &launch.results[0];
                indexer
                    .scatter(encoder, *axis, target, view(0), view(1))
                    .map(none)
            }
            Self::Recurrent(stack) => stack.run(encoder, weights, launch).map(SmallVec::from_vec),
            Self::Scan(scan) => scan.run(encoder, weights, launch).map(SmallVec::from_vec),
            Self::Lanes {
                kernel,
                axis,
                gives_only_indices,
            } => {
                let mut results = kernel.along(encoder, *axis, view(0), launch.shape())?;
                if *gives_only_indices {
                    results.remove(0);
                }
                Ok(results)
            }
            Self::ThinProduct(product) => product
                .run(encoder, view(0), view(1), launch.shape())
                .map(one),
            Self::DirectConv(conv) => {
                let bias = launch.operands.get(2).and_then(Value::as_device);
                conv.run(encoder, view(0), view(1), bias, launch.shape())
                    .map(one)
            }
            Self::Pool(pool) => pool.run(encoder, view(0), launch.shape()).map(one),
            Self::Gather(indexer, axis) => {
                indexer.gather(encoder, *axis, view(0), view(1)).map(one)
            }
            Self::GatherAlong(indexer, axis) => indexer
                .gather_along(encoder, *axis, view(0), view(1), launch.shape())
                .map(one),
            Self::Iota(iota) => iota.run(encoder, launch.shape()[0]).map(one),
        }
    }
}
