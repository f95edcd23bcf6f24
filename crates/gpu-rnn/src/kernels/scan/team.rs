//! Any recurrence, with a workgroup for each sequence. It takes many steps in a dispatch, unless the
//! tiled kernel makes its products: then each step is those, and the team's work between them.

use std::sync::{Arc, OnceLock};

use unspool_ir::{DType, Layout, Result};
use unspool_shaders::{Kernel, LeftRows, Params, Product, ProductParams, Sums, TeamStep};

use super::batch::{Batch, Left, Needs, Operands, Run};
use super::phases::{self, Outside, Written};
use super::step::{self, Step};
use crate::device::bindings::Binding;
use crate::device::cost::Cost;
use crate::device::encoder::{Dispatch, Encoder};
use crate::device::gpu::Gpu;
use crate::device::pool::View;
use crate::kernels::operands::MAX_TRIPS;
use crate::kernels::pipelines::LazyPipelines;
use crate::kernels::tiled::{Pass, Tiled, depth_passes};
use crate::kernels::weights::{
    Arrangement, BIAS_ROW, MATRIX_ROW, Part, Role, UploadedWeights, Weights, float_format,
};
use crate::tuning::{MIN_TEAM, ProductSizes, Tuning};

/// The statements of one step in all threads of a team. A larger step needs the whole GPU.
const MAX_STATEMENTS: usize = 1 << 20;

pub(super) struct Team {
    written: Written,
    tiled: Tiled,
    /// For each of the tiled products.
    weights: Vec<OnceLock<Arc<Weights>>>,
    /// By the stage and the threads.
    pipelines: LazyPipelines<[usize; 2]>,
}

fn product_of<'a>(step: &'a Step, outside: &Outside) -> &'a step::Product {
    step.product(outside.id).expect("only products are tiled")
}

impl Team {
    /// With `is_tiled`, the tiled kernel makes the products with constants. `None` if the step is too
    /// much for a workgroup.
    pub fn new(step: &Step, is_tiled: bool, half_weights: bool) -> Option<Self> {
        let written = phases::write(step, is_tiled)?;
        let work = written.work;
        (work.trips < MAX_TRIPS && work.statements <= MAX_STATEMENTS / MIN_TEAM).then(|| Self {
            weights: written.products.iter().map(|_| OnceLock::new()).collect(),
            written,
            tiled: Tiled::new(Product {
                components: "xyzw",
                format: float_format(half_weights),
                ..Product::default()
            }),
            pipelines: LazyPipelines::new(),
        })
    }

    pub fn operands(&self) -> &Operands {
        &self.written.operands
    }

    pub fn has_tiled_products(&self) -> bool {
        !self.written.products.is_empty()
    }

    pub fn threads(&self, tuning: &Tuning) -> usize {
        tuning.team(self.written.widest)
    }

    /// The floats that a sequence needs beside its records.
    pub fn scratch_floats(&self) -> usize {
        self.written.scratch_floats
    }

    /// The floats of a sequence in the sums.
    pub fn sum_floats(&self) -> usize {
        self.written.sum_floats
    }

    /// The rows that a sequence gives the tiled products.
    pub fn left_rows(&self, step: &Step) -> usize {
        let products = self.written.products.iter();
        products.map(|it| product_of(step, it).rows).sum()
    }

    /// Of each tiled product, when `live` sequences take a step.
    pub fn product_sizes(&self, step: &Step, live: usize) -> Vec<ProductSizes> {
        let sizes = |outside| {
            let product = product_of(step, outside);
            ProductSizes {
                rows: live * product.rows,
                groups: product.matrices * product.columns.div_ceil(4),
                depth: product.depth,
            }
        };
        self.written.products.iter().map(sizes).collect()
    }

    /// Of one step of one sequence, without the tiled products.
    pub fn cost(&self, tuning: &Tuning) -> Cost {
        let threads = self.threads(tuning);
        let statements = (self.written.work.statements * MIN_TEAM).div_ceil(threads);
        Cost::scan_step(threads, statements, self.written.phases)
    }

    fn variant(&self, stage: usize, team: usize) -> Kernel {
        let stages = &self.written.stages;
        let looks_ahead = stage > 0 && stage + 1 == stages.len();
        let scan = TeamStep {
            row_buffers: self.operands().row_buffer_count(),
            nearby_floats: self.written.nearby_floats,
            lines: stages[stage].clone(),
            ahead: if looks_ahead {
                stages[0].clone()
            } else {
                vec![]
            },
        };
        Kernel::Team { scan, team }
    }

    pub fn variants(&self, gpu: &Gpu, tuning: &Tuning) -> Vec<Kernel> {
        let stages = self.written.stages.iter().enumerate();
        let used = stages.filter(|(_, lines)| !lines.is_empty());
        let mut all = Vec::from_iter(used.map(|it| self.variant(it.0, self.threads(tuning))));
        if self.has_tiled_products() {
            all.extend(self.tiled.variants(gpu, tuning));
        }
        all
    }

    fn pack(
        &self,
        encoder: &mut Encoder,
        uploaded: &UploadedWeights,
        product: &step::Product,
        index: usize,
    ) -> Result<&Weights> {
        if let Some(weights) = self.weights[index].get() {
            return Ok(weights);
        }
        let arrangement = Arrangement {
            stack: [product.matrices][..].into(),
            depth: product.depth,
            columns: product.columns,
            role: Role::MatMul {
                transposed: product.transposed,
            },
            format: self.tiled.product.format,
        };
        let matrix = |_: &Layout| product.layout().with_axis(3, 1, 0);
        let bias =
            |_: &Layout| Layout::dense(&[product.columns, 1]).with_axis(0, product.matrices, 0);
        let parts = [
            Part::of(Some(0), MATRIX_ROW, &matrix),
            Part::of(product.bias.as_ref().map(|_| 1), BIAS_ROW, &bias),
        ];
        let parts: Vec<_> = parts.into_iter().flatten().collect();
        let sources: Vec<_> = [&product.weights]
            .into_iter()
            .chain(&product.bias)
            .collect();
        let weights = uploaded.packed(encoder, &arrangement, &sources, &parts)?;
        Ok(self.weights[index].get_or_init(|| weights))
    }

    pub fn run(
        &self,
        encoder: &mut Encoder,
        uploaded: &UploadedWeights,
        step: &Step,
        batch: &Batch,
    ) -> Result<Vec<View>> {
        let written = &self.written;
        let packing = batch.packing()?;
        let left = |outside: &Outside| Left {
            scratch: outside.left.map(|_| written.scratch_floats),
            rows: product_of(step, outside).rows,
            depth: product_of(step, outside).depth,
        };
        let sums = encoder.allocate(DType::F32, &[packing.live(0), written.sum_floats])?;
        let needs = Needs {
            operands: &written.operands,
            scratch: packing.live(0) * written.scratch_floats,
            lefts: &Vec::from_iter(written.products.iter().map(left)),
            sums: Some(Binding::whole(&encoder.gpu, &sums.memory)),
        };
        let mut run = Run::new(encoder, uploaded, step, batch, packing, needs)?;

        let cost = self.cost(&encoder.tuning);
        let most_steps = |encoder: &Encoder, run: &Run| match self.has_tiled_products() {
            true => 1,
            false => run.most_steps(encoder, cost, written.work.trips + 1),
        };
        while let Some(steps) = run.advance(encoder, most_steps(encoder, &run)) {
            let portion = encoder.portion;
            for (stage, lines) in written.stages.iter().enumerate() {
                let products = written.products.iter().enumerate();
                for (index, outside) in products.filter(|(_, it)| it.stage == stage) {
                    encoder.portion = portion.part(index, 0, written.products.len());
                    let weights = self.pack(encoder, uploaded, product_of(step, outside), index)?;
                    self.multiply(encoder, step, &run, index, weights)?;
                }
                // The last stage of a step also does the first of the next.
                let is_done = stage == 0 && self.has_tiled_products() && steps.start > 0;
                if !is_done && !lines.is_empty() {
                    self.run_stage(encoder, &run, stage, cost.repeated(steps.len()))?;
                }
            }
            // The kernel turns the records after each step.
            if steps.len() % 2 == 1 {
                run.turn();
            }
        }
        Ok(run.results)
    }

    fn run_stage(&self, encoder: &mut Encoder, run: &Run, stage: usize, cost: Cost) -> Result<()> {
        let threads = self.threads(&encoder.tuning);
        let variant = || self.variant(stage, threads);
        let live = run.packing.live(run.params.first_step);
        let dispatch = Dispatch {
            pipeline: &self
                .pipelines
                .get(&encoder.gpu, [stage, threads], variant)?,
            bindings: &run.bindings,
            workgroups: [live, 1, 1],
            cost: cost.side_by_side(live),
        };
        encoder.dispatch(dispatch, |words| {
            run.params.write(words);
            run.write_views(words);
        })
    }

    /// Multiplies the live sequences' rows by one product's weights, into the sums.
    fn multiply(
        &self,
        encoder: &mut Encoder,
        step: &Step,
        run: &Run,
        index: usize,
        weights: &Weights,
    ) -> Result<()> {
        let outside = &self.written.products[index];
        let product = product_of(step, outside);
        let start = match (outside.left, step.multiplied_state(product)) {
            (None, Some(state)) => run.params.previous + step.states[state].offset,
            (offset, _) => run.params.scratch + offset.unwrap_or(0),
        };
        let rows = run.packing.live(run.params.first_step) * product.rows;
        for depths in depth_passes(&encoder.gpu, product.depth) {
            let params = ProductParams {
                left: LeftRows {
                    rows,
                    left: start + depths.start,
                    left_stride: product.rows * product.depth,
                    depth_stride: 1,
                    row_table: run.row_tables[index],
                    row_table_stride: 0,
                },
                sums: Sums {
                    sums_first: outside.first_sum * run.params.sequences,
                    sums_rows: product.rows * run.params.sequences,
                    sums_groups: weights.groups,
                },
                continues: usize::from(depths.start > 0),
                ..ProductParams::default()
            };
            let pass = Pass {
                weights,
                matrices: 0..product.matrices,
                depths,
                rows,
                bindings: &run.bindings[..3],
            };
            self.tiled.run(encoder, pass, |share, words| {
                ProductParams { share, ..params }.write(words)
            })?;
        }
        Ok(())
    }
}
