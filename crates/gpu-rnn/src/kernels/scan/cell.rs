//! A recurrence with the form of a built-in layer: a state times constant weights, of which each unit
//! needs at most four columns. It runs in that layer's two kernels, with the rest of its step in place
//! of their equations. A stack of matrices is one for each head.

use std::sync::{Arc, OnceLock};

use unspool_ir::{DType, Layout, Result, Scan, Stored, Tensor};
use unspool_shaders::{
    Kernel, LeftRows, Params, PersistentScanParams, Product, Residence, ScanStepParams, Sums,
};

use super::batch::{Batch, Left, Needs, Operands, Run};
use super::owners::Owners;
use super::step::{Id, Step};
use super::writer::{Home, Work, Writer};
use crate::device::bindings::{Binding, Bindings};
use crate::device::cost::Cost;
use crate::device::encoder::{Dispatch, Encoder};
use crate::device::gpu::Gpu;
use crate::device::pool::View;
use crate::kernels::operands::MAX_GROUPS;
use crate::kernels::persistent::Persistent;
use crate::kernels::tiled::{Pass, Tiled};
use crate::kernels::weights::{
    Arrangement, BIAS_ROW, MATRIX_ROW, Part, Role, UploadedWeights, Weights, float_format,
};
use crate::tuning::{LayerSizes, Tuning};

/// The weights and the sums.
const OWN_BINDINGS: usize = 2;
/// The product's sums leave a thread few registers.
const MAX_REGISTERS: usize = 8;
const MAX_STATEMENTS: usize = 256;
/// A thread of a tile runs the step for each of up to 64 rows, within a driver's cap on loops.
const MAX_TRIPS: usize = 256;
/// Each unit gets its own copy of the columns that it reads. Where many share a few, as they do a
/// scalar gate, those copies would grow with the square of the model.
const MAX_UNITS_PER_COLUMN: usize = 16;
/// Up to this many units they are small in any case.
const MAX_SPARSE_UNITS: usize = 512;

/// One component of each unit's group of weights.
struct Gate {
    product: Id,
    /// For each channel.
    columns: Vec<usize>,
}

pub(super) struct Cell {
    tiled: Tiled,
    operands: Operands,
    work: Work,
    gates: Vec<Gate>,
    heads: usize,
    /// Of each head.
    units: usize,
    /// Where the multiplied state is in a record.
    offset: usize,
    weights: OnceLock<Arc<Weights>>,
    persistent: Persistent,
}

impl Cell {
    /// `None` if the step has no such form.
    pub fn new(scan: &Scan, step: &Step, half_weights: bool) -> Option<Self> {
        let products = || (0..step.values.len()).filter_map(|id| Some((id, step.product(id)?)));
        let (_, first) = products().next()?;
        let multiplied = step.multiplied_state(first)?;
        let (heads, units) = (first.matrices, first.depth);
        let is_alike = products().all(|(_, product)| {
            step.multiplied_state(product) == Some(multiplied)
                && [product.matrices, product.rows, product.depth] == [heads, 1, units]
        });
        let owners = Owners::new(scan, step, Some(multiplied));
        let columns: usize = products().map(|(_, product)| product.columns).sum();
        let is_compact = units <= MAX_SPARSE_UNITS.max(MAX_UNITS_PER_COLUMN * columns);
        if !is_alike || !is_compact || owners.channels() != heads * units {
            return None;
        }
        let mut writer = Writer::new(step, Operands::new(step, OWN_BINDINGS), MAX_STATEMENTS);
        writer
            .homes
            .extend(products().map(|(id, _)| (id, Home::Gates)));
        let code = owners.write(step, &mut writer, Some(multiplied), MAX_REGISTERS)?;
        if writer.gates.is_empty() || writer.work.trips > MAX_TRIPS {
            return None;
        }

        let mut gates = Vec::from_iter(writer.gates.iter().map(|&(product, _)| Gate {
            product,
            columns: vec![],
        }));
        for channel in 0..heads * units {
            let variables = writer.variables_at(&owners.indices(channel));
            for (gate, (product, position)) in gates.iter_mut().zip(&writer.gates) {
                let columns = step.product(*product)?.columns;
                let element = position.at(&variables);
                // A unit can read only its own head's product.
                if element / columns != channel / units {
                    return None;
                }
                gate.columns.push(element % columns);
            }
        }
        let product = Product {
            components: &"xyzw"[..gates.len()],
            format: float_format(half_weights),
            scan: Some(code),
            ..Product::default()
        };
        Some(Self {
            persistent: Persistent::new(&product),
            tiled: Tiled::new(product),
            operands: writer.operands,
            work: writer.work,
            gates,
            heads,
            units,
            offset: step.states[multiplied].offset,
            weights: OnceLock::new(),
        })
    }

    pub fn operands(&self) -> &Operands {
        &self.operands
    }

    pub fn variants(&self, gpu: &Gpu, tuning: &Tuning) -> Vec<Kernel> {
        let mut all = self.tiled.variants(gpu, tuning);
        all.extend(self.persistent.variant(gpu, tuning, self.units));
        all
    }

    /// The weights as `[heads, depth, units, gates]`, and the bias as `[heads, units, gates]`.
    fn gathered(&self, step: &Step) -> Result<[Tensor; 2]> {
        let (heads, units, gates) = (self.heads, self.units, self.gates.len());
        let mut matrix = Tensor::zeros(DType::F32, [heads, units, units, gates])?;
        let mut bias = Tensor::zeros(DType::F32, [heads, units, gates])?;
        let places = Layout::dense(matrix.shape());
        for (index, gate) in self.gates.iter().enumerate() {
            let product = step.product(gate.product).expect("a gate is of a product");
            let own_weights = product.weights.cast(DType::F32);
            let own_bias = product.bias.as_ref().map(|it| it.cast(DType::F32));
            for (channel, &column) in gate.columns.iter().enumerate() {
                let (head, unit) = (channel / units, channel % units);
                let from = product.layout().at(2, column).at(0, head);
                let to = places.at(3, index).at(2, unit).at(0, head);
                from.copy(f32::view(&own_weights), &to, f32::view_mut(&mut matrix));
                if let Some(own) = &own_bias {
                    f32::view_mut(&mut bias)[channel * gates + index] = f32::view(own)[column];
                }
            }
        }
        Ok([matrix, bias])
    }

    fn pack(
        &self,
        encoder: &mut Encoder,
        uploaded: &UploadedWeights,
        step: &Step,
    ) -> Result<&Weights> {
        if let Some(weights) = self.weights.get() {
            return Ok(weights);
        }
        let arrangement = Arrangement {
            stack: [self.heads][..].into(),
            depth: self.units,
            columns: self.units,
            role: Role::ScanGates,
            format: self.tiled.product.format,
        };
        let parts = [Part::whole(0, MATRIX_ROW), Part::whole(1, BIAS_ROW)];
        let sources = self.gathered(step)?;
        let weights = uploaded.packed(encoder, &arrangement, &sources.each_ref(), &parts)?;
        Ok(self.weights.get_or_init(|| weights))
    }

    pub fn run(
        &self,
        encoder: &mut Encoder,
        uploaded: &UploadedWeights,
        step: &Step,
        batch: &Batch,
    ) -> Result<Vec<View>> {
        let weights = self.pack(encoder, uploaded, step)?;
        let needs = Needs {
            operands: &self.operands,
            scratch: 0,
            lefts: &[Left {
                scratch: None,
                rows: 1,
                depth: self.units,
            }],
            sums: Some(Binding::whole(&encoder.gpu, &encoder.unused)),
        };
        let mut run = Run::new(encoder, uploaded, step, batch, batch.packing()?, needs)?;

        let tuning = &encoder.tuning;
        let residence = self.persistent.residence_of(&encoder.gpu, tuning, weights);
        let sizes = LayerSizes {
            matrices: self.heads,
            units: self.units,
            residence: residence.filter(|_| self.heads <= MAX_GROUPS),
        };
        let change = tuning.first_persistent_step(&run.packing.lengths, sizes);
        while run.params.end_step < change && run.advance(encoder, 1).is_some() {
            self.run_step(encoder, weights, &run)?;
            run.turn();
        }
        if let Some(residence) = sizes.residence.filter(|_| run.unfinished() > 0) {
            self.run_persistent(encoder, weights, &mut run, residence)?;
        }
        Ok(run.results)
    }

    fn run_step(&self, encoder: &mut Encoder, weights: &Weights, run: &Run) -> Result<()> {
        let rows = run.packing.live(run.params.first_step);
        let params = ScanStepParams {
            left: LeftRows {
                rows,
                left: run.params.previous + self.offset,
                left_stride: self.units,
                depth_stride: 1,
                row_table: run.row_tables[0],
                row_table_stride: 0,
            },
            scan: run.params,
            ..ScanStepParams::default()
        };
        let pass = Pass {
            weights,
            matrices: 0..self.heads,
            depths: 0..self.units,
            rows,
            bindings: &run.bindings,
        };
        self.tiled.run(encoder, pass, |share, words| {
            ScanStepParams { share, ..params }.write(words);
            run.write_views(words);
        })
    }

    fn run_persistent(
        &self,
        encoder: &mut Encoder,
        weights: &Weights,
        run: &mut Run,
        residence: Residence,
    ) -> Result<()> {
        let pipeline = self
            .persistent
            .pipeline(&encoder.gpu, self.units, residence)?;
        let mut bindings = Bindings::new();
        bindings.push(Binding::whole(&encoder.gpu, &weights.memory));
        bindings.extend(run.bindings.iter().cloned());
        let cost = Cost::persistent_step(self.units, residence).side_by_side(self.heads);
        let trips = self.work.trips + residence.trips();
        while let Some(steps) = run.advance(encoder, run.most_steps(encoder, cost, trips)) {
            let live = run.packing.live(steps.start);
            let params = PersistentScanParams {
                panels: weights.panels(),
                sums: Sums::default(),
                scan: run.params,
                reloaded: residence.reloaded,
            };
            let dispatch = Dispatch {
                pipeline: &pipeline,
                bindings: &bindings,
                workgroups: [live, 1, self.heads],
                cost: cost.side_by_side(live).repeated(steps.len()),
            };
            encoder.dispatch(dispatch, |words| {
                params.write(words);
                run.write_views(words);
            })?;
            run.turn();
        }
        Ok(())
    }
}
