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
    /// Each result, with the WGSL of its array and its start.
    results: Vec<(Id, &'static str, String)>,
    /// The stage of each stored value, and whether it must outlast that stage's dispatch.
    stored: BTreeMap<Id, (usize, bool)>,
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
            .map(|it| earliest[it.0])
            .max()
            .unwrap_or(0);
        let mut readers = vec![Readers::default(); step.values.len()];
        for &(id, ..) in &self.results {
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
                self.stored.insert(id, (stage, outlasts));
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
        for (&id, &(stage, _)) in &self.stored {
            stages[stage]
                .entry(chains[id])
                .or_default()
                .insert(Job::Store(id));
        }
        let finishing = self
            .results
            .iter()
            .map(|it| Job::Finish(self.step.count(it.0)));
        stages[self.last_stage].insert(usize::MAX, finishing.collect());
        stages
    }
}

/// Has the team store some equally large values, each in an array from a start.
fn write_phase(writer: &mut Writer, count: usize, values: &[&(Id, &str, String)]) -> Option<()> {
    let trips = count.div_ceil(MIN_TEAM);
    writer.each(count, ["local", "THREADS"], trips, |writer, position| {
        for (id, array, start) in values {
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
        results.push((state.next, "state", format!("after + {}u", state.offset)));
    }
    for (at, &value) in step.collected.iter().enumerate() {
        results.push((value, "collected", Writer::row_start(step.rows.len() + at)));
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

    // The smallest values get the workgroup's memory first.
    let mut by_size = Vec::from_iter(&planner.stored);
    by_size.sort_by_key(|(id, _)| step.count(**id));
    let (mut nearby_floats, mut scratch_floats) = (0, 0);
    let mut places = BTreeMap::new();
    for (&id, &(_, outlasts)) in by_size {
        let is_nearby = !outlasts && nearby_floats + step.count(id) <= MAX_NEARBY_FLOATS;
        let used = if is_nearby {
            &mut nearby_floats
        } else {
            &mut scratch_floats
        };
        places.insert(id, (is_nearby, *used));
        *used += step.count(id);
    }

    let mut products = Vec::new();
    let mut first_sum = 0;
    for (&id, &stage) in &planner.products {
        let product = step.product(id)?;
        writer.homes.insert(id, Home::Sums(first_sum));
        products.push(Outside {
            id,
            stage,
            left: places.get(&product.left).map(|place| place.1),
            first_sum,
        });
        first_sum += product.matrices * product.columns.div_ceil(PANEL_COLUMNS) * product.rows;
    }

    let mut stages = Vec::new();
    let (mut phases, mut widest) = (0, 1);
    for rounds in planner.rounds() {
        let mut barriers = BTreeSet::new();
        for jobs in rounds.into_values() {
            for barrier in std::mem::take(&mut barriers) {
                writer.write(format!("{barrier}Barrier();"));
            }
            for job in jobs {
                let count = match job {
                    Job::Finish(count) => {
                        let results = planner.results.iter();
                        let own: Vec<_> = results.filter(|it| step.count(it.0) == count).collect();
                        write_phase(&mut writer, count, &own)?;
                        count
                    }
                    Job::Store(id) => {
                        let (array, start, barrier) = match places[&id] {
                            (true, offset) => ("nearby", format!("{offset}u"), "workgroup"),
                            (false, offset) => {
                                let start =
                                    format!("p.scratch + rank * {scratch_floats}u + {offset}u");
                                ("state", start, "storage")
                            }
                        };
                        write_phase(&mut writer, step.count(id), &[&(id, array, start.clone())])?;
                        writer.homes.insert(id, Home::Memory(array, start));
                        barriers.insert(barrier);
                        step.count(id)
                    }
                };
                phases += 1;
                widest = widest.max(count);
            }
        }
        stages.push(writer.take_lines());
    }
    Some(Written {
        stages,
        products,
        operands: writer.operands,
        work: writer.work,
        phases,
        widest,
        nearby_floats,
        scratch_floats,
        sum_floats: first_sum * PANEL_COLUMNS,
    })
}
