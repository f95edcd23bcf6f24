//! Writes any step for a team of threads, as phases between barriers.
//!
//! A phase stores one value, or all results of one size, and computes on the way whatever is not
//! stored. Products that the tiled kernel makes cut the step into stages, each a dispatch.

use std::collections::{BTreeMap, BTreeSet};

use super::batch::Operands;
use super::step::{Id, Source, Step};
use super::writer::{Home, PANEL_COLUMNS, Work, Writer};
use crate::tuning::MIN_TEAM;

/// The workgroup memory that every adapter has.
const MAX_NEARBY_FLOATS: usize = 4096;
const MAX_STATEMENTS: usize = 4096;
const MAX_UNROLLED: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Job {
    Store(Id),
    /// The next states and the collected values that have this many elements.
    Finish(usize),
}

impl Job {
    /// The elements that the team shares.
    fn count(self, step: &Step) -> usize {
        match self {
            Self::Store(id) => step.count(id),
            Self::Finish(count) => count,
        }
    }
}

/// A stage, and a phase's job in it.
type Phase = (usize, Job);

/// A product that the tiled kernel makes.
pub(super) struct Outside {
    pub id: Id,
    /// The stage before which it runs.
    pub stage: usize,
    /// Where its left operand is in the working memory, unless that is a state.
    pub left: Option<usize>,
    /// The rows of a panel that the sums before it take for each sequence.
    pub first_sum: usize,
}

/// A step for a team.
pub(super) struct Written {
    /// The lines of each stage. The first has none if the first products need only states.
    pub stages: Vec<Vec<String>>,
    pub products: Vec<Outside>,
    pub operands: Operands,
    /// Of a thread in the smallest team.
    pub work: Work,
    pub phases: usize,
    /// The most elements of a phase.
    pub widest: usize,
    pub nearby_floats: usize,
    /// For each sequence.
    pub scratch_floats: usize,
    pub sum_floats: usize,
}

/// A value that a phase writes to an array.
struct Destination {
    id: Id,
    array: &'static str,
    /// As WGSL.
    start: String,
}

/// A value that one phase computes for others.
#[derive(Clone, Copy)]
struct Stored {
    stage: usize,
    /// Whether it is read after that stage's dispatch.
    outlasts: bool,
}

/// Where a stored value starts.
#[derive(Clone, Copy)]
enum Place {
    /// In the workgroup's memory.
    Nearby(usize),
    /// In its sequence's working memory.
    Scratch(usize),
}

/// Where all of them are, and the floats that they take.
#[derive(Default)]
struct Memory {
    places: BTreeMap<Id, Place>,
    nearby_floats: usize,
    scratch_floats: usize,
}

impl Memory {
    /// Also gives the barrier that makes it visible to the other threads.
    fn destination(&self, id: Id) -> (Destination, &'static str) {
        let (array, start, barrier) = match self.places[&id] {
            Place::Nearby(offset) => ("nearby", format!("{offset}u"), "workgroup"),
            Place::Scratch(offset) => {
                let start = format!("p.scratch + rank * {}u + {offset}u", self.scratch_floats);
                ("state", start, "storage")
            }
        };
        (Destination { id, array, start }, barrier)
    }
}

/// What reads a value.
#[derive(Clone, Default)]
struct Readers {
    phases: BTreeSet<Phase>,
    /// Whether an element is read many times.
    repeat: bool,
    /// The stage that must store it for a tiled product.
    product: Option<usize>,
}

struct Planner<'a> {
    step: &'a Step,
    is_tiled: bool,
    /// The next states, and what is collected.
    results: Vec<Destination>,
    stored: BTreeMap<Id, Stored>,
    /// The stage before which each tiled product runs.
    products: BTreeMap<Id, usize>,
    last_stage: usize,
}

impl Planner<'_> {
    fn is_outside(&self, id: Id) -> bool {
        self.is_tiled && self.step.product(id).is_some()
    }

    fn operands(&self, id: Id) -> Vec<Id> {
        match &self.step.values[id].source {
            Source::State(_) | Source::Row(_) | Source::Constant(_) => vec![],
            Source::View(x, _) | Source::Copy(x) | Source::Reduce(_, x, _) => vec![*x],
            Source::Map(_, operands) => operands.clone(),
            Source::Concat(parts) => parts.iter().map(|part| part.0).collect(),
            Source::Product(product) if self.is_tiled => vec![product.left],
            Source::Product(product) => vec![product.plain],
        }
    }

    /// For each value, the most values that pass a test on any way to it, itself included.
    fn longest_chains(&self, counts: impl Fn(Id) -> bool) -> Vec<usize> {
        let mut chains: Vec<usize> = Vec::new();
        for id in 0..self.step.values.len() {
            let before = self.operands(id).into_iter().map(|it| chains[it]).max();
            chains.push(before.unwrap_or(0) + usize::from(counts(id)));
        }
        chains
    }

    /// Stores what would else be computed more than once, each in the last stage that can.
    fn choose_stored(&mut self) {
        let step = self.step;
        let earliest = self.longest_chains(|id| self.is_outside(id));
        self.last_stage = self
            .results
            .iter()
            .map(|it| earliest[it.id])
            .max()
            .unwrap_or(0);
        let mut readers = vec![Readers::default(); step.values.len()];
        for &Destination { id, .. } in &self.results {
            readers[id]
                .phases
                .insert((self.last_stage, Job::Finish(step.count(id))));
        }
        for (id, value) in step.values.iter().enumerate().rev() {
            let mut own = std::mem::take(&mut readers[id]);
            let stages = || own.phases.iter().map(|phase| phase.0).chain(own.product);
            let Some(stage) = stages().min() else {
                continue;
            };
            if let Some(product) = step.product(id).filter(|_| self.is_tiled) {
                self.products.insert(id, earliest[id]);
                if step.multiplied_state(product).is_none() {
                    readers[product.left].product = Some(earliest[id] - 1);
                }
                continue;
            }
            // A single number is computed once by each thread, which takes no barrier.
            let is_reused = value.count > 1 && (own.phases.len() > 1 || own.repeat);
            let is_stored = match &value.source {
                Source::Reduce(..) => true,
                Source::Map(..) | Source::Concat(_) | Source::Copy(_) => is_reused,
                Source::View(_, layout) => {
                    own.repeat |= layout.repeats();
                    false
                }
                Source::State(_) | Source::Row(_) | Source::Constant(_) | Source::Product(_) => {
                    false
                }
            };
            if is_stored || own.product.is_some() {
                let outlasts = own.product.is_some() || stages().any(|other| other > stage);
                self.stored.insert(id, Stored { stage, outlasts });
                own.phases = [(stage, Job::Store(id))].into();
                own.repeat = false;
            }
            for operand in self.operands(id) {
                readers[operand].phases.extend(&own.phases);
                readers[operand].repeat |= own.repeat;
            }
        }
    }

    /// The jobs of each stage, in rounds whose jobs do not read each other's values.
    fn rounds(&self) -> Vec<BTreeMap<usize, BTreeSet<Job>>> {
        let chains = self.longest_chains(|id| self.stored.contains_key(&id));
        let mut stages = vec![BTreeMap::<_, BTreeSet<_>>::new(); self.last_stage + 1];
        for (&id, &Stored { stage, .. }) in &self.stored {
            stages[stage]
                .entry(chains[id])
                .or_default()
                .insert(Job::Store(id));
        }
        let finishing = self
            .results
            .iter()
            .map(|it| Job::Finish(self.step.count(it.id)));
        stages[self.last_stage].insert(usize::MAX, finishing.collect());
        stages
    }

    /// The smallest values get the workgroup's memory first.
    fn place_stored(&self) -> Memory {
        let mut by_size = Vec::from_iter(&self.stored);
        by_size.sort_by_key(|(id, _)| self.step.count(**id));
        let mut memory = Memory::default();
        for (&id, stored) in by_size {
            let count = self.step.count(id);
            if !stored.outlasts && memory.nearby_floats + count <= MAX_NEARBY_FLOATS {
                memory
                    .places
                    .insert(id, Place::Nearby(memory.nearby_floats));
                memory.nearby_floats += count;
            } else {
                memory
                    .places
                    .insert(id, Place::Scratch(memory.scratch_floats));
                memory.scratch_floats += count;
            }
        }
        memory
    }

    /// The tiled products, and the floats that their sums take for each sequence.
    fn place_products(&self, memory: &Memory) -> Option<(Vec<Outside>, usize)> {
        let mut products = Vec::new();
        let mut first_sum = 0;
        for (&id, &stage) in &self.products {
            let product = self.step.product(id)?;
            let left = match memory.places.get(&product.left) {
                Some(&Place::Scratch(offset)) => Some(offset),
                Some(Place::Nearby(_)) => unreachable!("a product's operand outlasts its stage"),
                None => None,
            };
            products.push(Outside {
                id,
                stage,
                left,
                first_sum,
            });
            first_sum += product.matrices * product.columns.div_ceil(PANEL_COLUMNS) * product.rows;
        }
        Some((products, first_sum * PANEL_COLUMNS))
    }

    /// Writes jobs that do not read each other's values. Gives the barriers that must follow them.
    fn write_round(
        &self,
        writer: &mut Writer,
        memory: &Memory,
        jobs: &BTreeSet<Job>,
    ) -> Option<BTreeSet<&'static str>> {
        let mut barriers = BTreeSet::new();
        for &job in jobs {
            let count = job.count(self.step);
            if let Job::Store(id) = job {
                let (own, barrier) = memory.destination(id);
                write_phase(writer, count, &[&own])?;
                writer.homes.insert(id, Home::Memory(own.array, own.start));
                barriers.insert(barrier);
            } else {
                let has_count = |it: &&Destination| self.step.count(it.id) == count;
                write_phase(
                    writer,
                    count,
                    &Vec::from_iter(self.results.iter().filter(has_count)),
                )?;
            }
        }
        Some(barriers)
    }
}

/// Has the team store some equally large values.
fn write_phase(writer: &mut Writer, count: usize, values: &[&Destination]) -> Option<()> {
    let trips = count.div_ceil(MIN_TEAM);
    writer.each(count, ["local", "THREADS"], trips, |writer, position| {
        for Destination { id, array, start } in values {
            let number = writer.element(*id, &position)?;
            writer.write(format!("{array}[{start} + {position}] = {number};"));
        }
        Some(())
    })
}

/// With `is_tiled`, the tiled kernel makes the products with constants. `None` if the kernel would be
/// too long.
pub(super) fn write(step: &Step, is_tiled: bool) -> Option<Written> {
    let mut writer = Writer::new(step, Operands::new(step, 1), MAX_STATEMENTS);
    writer.max_unrolled = MAX_UNROLLED;
    let mut results = Vec::new();
    for state in step.states.iter().filter(|state| state.changes()) {
        let before = Home::Memory("state", format!("before + {}u", state.offset));
        writer.homes.insert(state.value, before);
        results.push(Destination {
            id: state.next,
            array: "state",
            start: format!("after + {}u", state.offset),
        });
    }
    for (at, &value) in step.collected.iter().enumerate() {
        results.push(Destination {
            id: value,
            array: "collected",
            start: Writer::row_start(step.rows.len() + at),
        });
    }
    let mut planner = Planner {
        step,
        is_tiled,
        results,
        stored: BTreeMap::new(),
        products: BTreeMap::new(),
        last_stage: 0,
    };
    planner.choose_stored();

    let memory = planner.place_stored();
    let (products, sum_floats) = planner.place_products(&memory)?;
    for product in &products {
        writer
            .homes
            .insert(product.id, Home::Sums(product.first_sum));
    }

    let mut stages = Vec::new();
    let mut counts = Vec::new();
    for rounds in planner.rounds() {
        // A stage needs no barrier after its last round.
        let mut barriers = BTreeSet::new();
        for jobs in rounds.values() {
            for barrier in barriers {
                writer.write(format!("{barrier}Barrier();"));
            }
            barriers = planner.write_round(&mut writer, &memory, jobs)?;
            counts.extend(jobs.iter().map(|job| job.count(step)));
        }
        stages.push(writer.take_lines());
    }
    Some(Written {
        stages,
        products,
        operands: writer.operands,
        work: writer.work,
        phases: counts.len(),
        widest: counts.into_iter().fold(1, usize::max),
        nearby_floats: memory.nearby_floats,
        scratch_floats: memory.scratch_floats,
        sum_floats,
    })
}
