//! The memory of a scan whose tensors each fit a binding, and what all its dispatches are told.

use std::cmp::Reverse;
use std::ops::Range;
use std::sync::OnceLock;

use unspool_ir::{DType, Layout, Result, Shape, Stored, Tensor, ensure};
use unspool_runtime::Packing;
use unspool_shaders::ScanParams;

use super::step::Step;
use crate::device::bindings::{Binding, Bindings};
use crate::device::cost::Cost;
use crate::device::encoder::Encoder;
use crate::device::pool::View;
use crate::device::progress::Portion;
use crate::kernels::elementwise::copy;
use crate::kernels::operands::{MAX_TRIPS, Operand, start_row};
use crate::kernels::weights::UploadedWeights;

/// The storage buffers that every adapter allows a kernel, less the tables, the state, the constants
/// and what is collected.
const SPARE_BINDINGS: usize = 8 - 4;

/// What `sequence_at` reads for each sequence.
pub(super) const SEQUENCE_WORDS: usize = 3;

/// Each sequence has two records that take turns, and its last.
pub(super) const RECORDS: usize = 3;

/// Where a kernel finds the sequences' rows and the step's constants.
pub(super) struct Operands {
    /// The buffer of each row. The smallest share the last, if there are too few.
    pub row_buffers: Vec<usize>,
    constants: Vec<Tensor>,
    pub constant_floats: usize,
    uploaded: OnceLock<View>,
}

impl Operands {
    /// For a kernel that has `own_bindings` more than every scan.
    pub fn new(step: &Step, own_bindings: usize) -> Self {
        let mut by_size = Vec::from_iter(0..step.rows.len());
        by_size.sort_by_key(|&row| Reverse(step.count(step.rows[row])));
        let mut row_buffers = vec![0; by_size.len()];
        for (place, row) in by_size.into_iter().enumerate() {
            row_buffers[row] = place.min(SPARE_BINDINGS - own_bindings - 1);
        }
        Self {
            row_buffers,
            constants: vec![],
            constant_floats: 0,
            uploaded: OnceLock::new(),
        }
    }

    pub fn row_buffer_count(&self) -> usize {
        self.row_buffers.iter().max().map_or(0, |last| last + 1)
    }

    /// Gives where it starts.
    pub fn add_constant(&mut self, tensor: &Tensor) -> usize {
        self.constants.push(tensor.clone());
        self.constant_floats += tensor.len();
        self.constant_floats - tensor.len()
    }

    /// Adds a binding for each buffer of rows, and gives where each of `rows` lies in its own.
    fn bind_rows(
        &self,
        encoder: &mut Encoder,
        rows: &[View],
        bindings: &mut Bindings,
    ) -> Result<Vec<Layout>> {
        let mut layouts = vec![Layout::default(); rows.len()];
        for buffer in 0..self.row_buffer_count() {
            let members = || (0..rows.len()).filter(|&row| self.row_buffers[row] == buffer);
            let views: Vec<_> = members().map(|row| &rows[row]).collect();
            let (binding, own) = in_one_binding(encoder, &views)?;
            bindings.push(binding);
            members().zip(own).for_each(|(row, it)| layouts[row] = it);
        }
        Ok(layouts)
    }

    fn bind_constants(&self, encoder: &mut Encoder, uploaded: &UploadedWeights) -> Result<Binding> {
        if self.constants.is_empty() {
            return Ok(Binding::whole(&encoder.gpu, &encoder.zeros));
        }
        ensure!(
            self.constant_floats <= encoder.gpu.floats_in_binding(),
            Limit,
            "the constants of one step exceed this GPU's limit for a binding"
        );
        let view = match self.uploaded.get() {
            Some(view) => view,
            None => {
                let mut all = Vec::with_capacity(self.constant_floats);
                for tensor in &self.constants {
                    all.extend_from_slice(f32::view(&tensor.cast(DType::F32)));
                }
                let view = uploaded.plain(encoder, &Tensor::from(all))?;
                self.uploaded.get_or_init(|| view)
            }
        };
        Ok(Binding::whole(&encoder.gpu, &view.memory))
    }
}

/// Some sequences over some steps.
pub(super) struct Batch<'a> {
    /// Each `[batch, ...]`.
    pub states: Vec<View>,
    /// Each `[time, batch, ...]`.
    pub rows: Vec<View>,
    pub lengths: Vec<i64>,
    /// Whether they follow each other along time, in a batch axis of size 1.
    pub joined: bool,
    /// The type of each collected value, and its shape in the whole scan.
    pub collected: &'a [(DType, Shape)],
}

impl Batch<'_> {
    /// The sizes of the time and batch axes.
    pub fn axes(&self) -> [usize; 2] {
        [0, 1].map(|axis| self.rows[0].shape()[axis])
    }

    pub fn packing(&self) -> Result<Packing> {
        let lengths = Tensor::from(self.lengths.clone());
        Packing::new(Some(&lengths), self.axes(), self.joined)
    }

    /// Whether some rows belong to no sequence.
    pub fn has_padding(&self) -> bool {
        let time = self.axes()[0] as i64;
        !self.joined && self.lengths.iter().any(|&length| length < time)
    }
}

/// One buffer, and dense tensors that fill it.
fn allocate_together(
    encoder: &mut Encoder,
    shapes: &[(DType, Shape)],
) -> Result<(View, Vec<View>)> {
    let count = |(_, shape): &(DType, Shape)| shape.iter().product::<usize>();
    let all = encoder.allocate(DType::F32, &[shapes.iter().map(count).sum()])?;
    let mut offset = 0;
    let mut views = Vec::new();
    for own @ (dtype, shape) in shapes {
        views.push(View {
            dtype: *dtype,
            ..all.viewed(Layout {
                offset,
                ..Layout::dense(shape)
            })
        });
        offset += count(own);
    }
    Ok((all, views))
}

/// Views of one buffer that fit a binding, and whose rows are dense. They are copies if need be.
fn in_one_binding(encoder: &mut Encoder, rows: &[&View]) -> Result<(Binding, Vec<Layout>)> {
    if let [view] = rows {
        let mut operand = Operand::whole(view);
        let is_dense = view.layout.permuted(2..view.shape().len()).is_dense();
        if is_dense && operand.fits(&encoder.gpu) {
            let binding = operand.bind(&encoder.gpu).expect("a view has memory");
            return Ok((binding, vec![operand.layout]));
        }
    }
    let shapes: Vec<_> = rows
        .iter()
        .map(|it| (it.dtype, it.shape().into()))
        .collect();
    let (all, copies) = allocate_together(encoder, &shapes)?;
    for (from, to) in rows.iter().zip(&copies) {
        copy(encoder, from, to)?;
    }
    let layouts = copies.into_iter().map(|view| view.layout).collect();
    Ok((Binding::whole(&encoder.gpu, &all.memory), layouts))
}

/// The left operand of a tiled product.
#[derive(Clone, Copy)]
pub(super) struct Left {
    /// `None` if it is in the record. Else it is in the working memory, of which each rank has this much.
    pub scratch: Option<usize>,
    /// For each sequence and matrix.
    pub rows: usize,
    pub depth: usize,
}

/// What a kind of kernel needs beside the operands.
pub(super) struct Needs<'a> {
    pub operands: &'a Operands,
    /// Floats of working memory.
    pub scratch: usize,
    pub lefts: &'a [Left],
    /// The binding that follows the tables, if the kernel has one.
    pub sums: Option<Binding>,
}

/// A batch on its way.
pub(super) struct Run {
    pub packing: Packing,
    pub params: ScanParams,
    /// The tables, any sums, the state, the constants, what is collected, and the rows.
    pub bindings: Bindings,
    /// Where the table of each [`Left`] starts.
    pub row_tables: Vec<usize>,
    /// The last states, and what is collected.
    pub results: Vec<View>,
    /// What `row_of` reads.
    views: Vec<u32>,
    whole: Portion,
}

impl Run {
    pub fn new(
        encoder: &mut Encoder,
        uploaded: &UploadedWeights,
        step: &Step,
        batch: &Batch,
        packing: Packing,
        needs: Needs,
    ) -> Result<Self> {
        let gpu = encoder.gpu.clone();
        let records = batch.lengths.len() * step.record;
        let state = encoder.allocate(DType::F32, &[RECORDS * records + needs.scratch])?;
        let mut results = first_states(encoder, step, batch, &state)?;

        let own_shape = |(dtype, whole): &(DType, Shape)| {
            let shape = batch.axes().into_iter().chain(whole[2..].iter().copied());
            (*dtype, shape.collect())
        };
        let shapes: Vec<_> = batch.collected.iter().map(own_shape).collect();
        let (collected, stacks) = allocate_together(encoder, &shapes)?;
        if batch.has_padding() {
            encoder.clear(&collected)?;
        }

        let mut words = Vec::new();
        let row_tables = write_tables(&mut words, &packing, step.record, batch.joined, needs.lefts);
        let tables = encoder.table(|table| table.extend(&words))?;
        let mut bindings: Bindings = [tables.binding].into_iter().chain(needs.sums).collect();
        bindings.push(Binding::whole(&gpu, &state.memory));
        bindings.push(needs.operands.bind_constants(encoder, uploaded)?);
        bindings.push(Binding::whole(&gpu, &collected.memory));

        let layouts = needs
            .operands
            .bind_rows(encoder, &batch.rows, &mut bindings)?;
        let layouts = layouts.iter().chain(stacks.iter().map(|it| &it.layout));
        let views = layouts
            .flat_map(|it| view_words(it, batch.joined))
            .collect();
        results.extend(stacks);
        Ok(Self {
            params: ScanParams {
                next: records,
                last: 2 * records,
                scratch: RECORDS * records,
                ranks: tables.start,
                sequences: packing.live(0),
                ..ScanParams::default()
            },
            packing,
            bindings,
            row_tables: row_tables.iter().map(|it| tables.start + it).collect(),
            results,
            views,
            whole: encoder.portion,
        })
    }

    /// Moves on to the next steps, at most `most` of them, and gives them unless all are done.
    pub fn advance(&mut self, encoder: &mut Encoder, most: usize) -> Option<Range<usize>> {
        let all = self.packing.steps();
        let first = self.params.end_step;
        self.params.first_step = first;
        self.params.end_step = all.min(first + most);
        encoder.portion = self.whole.part(first, self.params.end_step - first, all);
        (first < all).then_some(first..self.params.end_step)
    }

    /// The sequences that have more steps.
    pub fn unfinished(&self) -> usize {
        self.packing.live(self.params.end_step)
    }

    /// How many steps the next dispatch may take, if each costs a sequence this much.
    pub fn most_steps(&self, encoder: &Encoder, cost: Cost, trips: usize) -> usize {
        let cost = cost.side_by_side(self.unfinished());
        let within_budget = encoder.gpu.budget().most_repeats(cost);
        within_budget.min(MAX_TRIPS / trips.max(1)).max(1)
    }

    /// Makes the records that have been written the ones to read.
    pub fn turn(&mut self) {
        std::mem::swap(&mut self.params.previous, &mut self.params.next);
    }

    /// Appends what follows the parameters of each dispatch.
    pub fn write_views(&self, words: &mut Vec<u32>) {
        start_row(words);
        words.extend(&self.views);
    }
}

/// Copies the first states into the records of `state`, and gives where the last ones will be.
fn first_states(
    encoder: &mut Encoder,
    step: &Step,
    batch: &Batch,
    state: &View,
) -> Result<Vec<View>> {
    let records = batch.lengths.len() * step.record;
    let mut results = Vec::new();
    for (given, own) in batch.states.iter().zip(&step.states) {
        let mut last = Layout::dense(given.shape());
        last.strides[0] = step.record as isize;
        last.offset = 2 * records + own.offset;
        // A sequence of no steps ends with its first state. One that never changes is only read there.
        let copies = 1 + usize::from(own.changes());
        let last_and_first = last.with_axis(0, copies, -2 * records as isize);
        copy(encoder, given, &state.viewed(last_and_first))?;
        results.push(View {
            dtype: given.dtype,
            ..state.viewed(last)
        });
    }
    Ok(results)
}

/// What `row_of` reads for one operand.
fn view_words(layout: &Layout, joined: bool) -> [u32; 4] {
    let between_steps = layout.strides[0];
    let between_sequences = layout.strides[usize::from(!joined)];
    [layout.offset as isize, between_sequences, between_steps, 0].map(|word| word as u32)
}

/// Writes what `sequence_at` reads, and then the rows of each product. Gives where those start.
fn write_tables(
    words: &mut Vec<u32>,
    packing: &Packing,
    record: usize,
    joined: bool,
    lefts: &[Left],
) -> Vec<usize> {
    let order = &packing.order[..packing.live(0)];
    for (&sequence, &length) in order.iter().zip(&packing.lengths) {
        let first = packing.place(sequence, 0)[usize::from(!joined)];
        let entry: [usize; SEQUENCE_WORDS] = [sequence * record, length, first];
        words.extend(entry.map(|word| word as u32));
    }
    let table = |left: &Left| {
        let start = words.len();
        for (rank, &sequence) in order.iter().enumerate() {
            let first = left.scratch.map_or(sequence * record, |each| rank * each);
            words.extend((0..left.rows).flat_map(|row| [(first + row * left.depth) as u32, 0]));
        }
        start
    };
    lefts.iter().map(table).collect()
}
