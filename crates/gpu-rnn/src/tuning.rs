//! The table that chooses kernels for an adapter.
//!
//! A software driver runs a few SIMD lanes at a time and pays for every load, so it wants many rows for each thread.
//! A real GPU wants tens of thousands of threads, so at a small batch it splits the inner dimension instead.

use unspool_shaders::Staging::{Direct, Subgroup, Workgroup};
use unspool_shaders::{Staging, Tile};

/// What decides which tables can run on an adapter, and which suits it.
#[derive(Clone, Copy)]
pub(crate) struct AdapterKind {
    pub is_software: bool,
    pub has_subgroups: bool,
}

/// When the persistent kernel is used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Persistence {
    Never,
    /// From the step at which that is expected to be fastest.
    ByCost,
    Always,
}

/// What kernels to use, and how much to give each.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Tuning {
    /// What `unspool bench --tune` calls it.
    pub name: String,
    /// The tiles that each product chooses among.
    pub tiles: Vec<Tile>,
    /// The threads that fill the adapter.
    pub parallelism: usize,
    /// What loading a group of weights costs, in rows multiplied by it.
    pub load_cost: usize,
    /// What a dispatch that waits for the one before it costs, in the same unit.
    pub dispatch_cost: usize,
    /// When the persistent kernel runs a layer that it can hold.
    pub persistence: Persistence,
    /// The most groups of weights that one of its threads holds.
    pub persistent_share: usize,
    /// The most elements of a lane that a thread takes before more threads join it.
    pub lane_share: usize,
    /// The most elements that a thread of an elementwise kernel takes.
    pub max_turns: usize,
}

/// The fewest threads that share a step of a compiled recurrence.
pub(crate) const MIN_TEAM: usize = 32;
/// The most, which every adapter allows.
const MAX_TEAM: usize = 256;
/// The largest hidden size whose weights fit the registers of one workgroup.
const MAX_PERSISTENT_HIDDEN: usize = 128;
/// What the persistent kernel pays for a group of weights in a step, in rows of a tile. It was fitted
/// on Mesa 26's software driver.
const PERSISTENT_ROW_COST: f64 = 1.3;
/// The same, for the barriers of a step.
const BARRIER_COST: f64 = 8.0;

fn tiles(shapes: &[(usize, usize, usize, Staging)]) -> Vec<Tile> {
    shapes
        .iter()
        .map(|&(rows, width, split, staging)| Tile {
            rows,
            width,
            split,
            staging,
        })
        .collect()
}

impl Tuning {
    fn software(staging: Staging) -> Self {
        Self {
            name: format!("software, {staging:?} rows"),
            tiles: tiles(
                &[1, 4, 8, 16, 32, 48, 64]
                    .map(|rows| (rows, 16, 1, if rows > 4 { staging } else { Direct })),
            ),
            parallelism: 32,
            load_cost: 20,
            dispatch_cost: 1500,
            persistence: Persistence::ByCost,
            persistent_share: 128,
            lane_share: 1024,
            max_turns: 16,
        }
    }

    fn hardware() -> Self {
        let shapes = [
            (1, 8, 32, Direct),
            (4, 8, 32, Direct),
            (8, 16, 16, Workgroup),
            (8, 32, 4, Workgroup),
            (16, 64, 1, Workgroup),
        ];
        Self {
            name: "hardware".into(),
            tiles: tiles(&shapes),
            parallelism: 65_536,
            load_cost: 8,
            dispatch_cost: 150,
            persistence: Persistence::ByCost,
            persistent_share: 16,
            lane_share: 8,
            max_turns: 1,
        }
    }

    /// The default for an adapter.
    pub(crate) fn default_for(adapter: AdapterKind) -> Self {
        match (adapter.is_software, adapter.has_subgroups) {
            (true, true) => Self::software(Subgroup),
            (true, false) => Self::software(Direct),
            (false, _) => Self::hardware(),
        }
    }

    /// The default, and then the others that can run on an adapter. Between them they use every kind of kernel.
    pub(crate) fn candidates(adapter: AdapterKind) -> Vec<Self> {
        let default = Self::default_for(adapter);
        let variant = |name: &str| Self {
            name: format!("{}, {name}", default.name),
            ..default.clone()
        };
        let mut all = vec![default.clone(), Self::hardware(), Self::software(Direct)];
        all.extend(adapter.has_subgroups.then(|| Self::software(Subgroup)));
        all.extend([
            Self {
                persistence: Persistence::Never,
                ..variant("never persistent")
            },
            Self {
                persistence: Persistence::Always,
                ..variant("persistent at any batch")
            },
            Self {
                parallelism: default.parallelism * 4,
                ..variant("four times the threads")
            },
            Self {
                parallelism: default.parallelism / 4,
                ..variant("a quarter of the threads")
            },
        ]);
        all.iter()
            .enumerate()
            .filter(|(index, tuning)| !all[..*index].contains(tuning))
            .map(|(_, tuning)| tuning.clone())
            .collect()
    }

    /// The time of threads that each do this much, in rows multiplied by a group of weights.
    fn time(&self, threads: usize, each: f64) -> f64 {
        threads.max(self.parallelism) as f64 / self.parallelism as f64 * each
    }

    fn tile_time(&self, tile: Tile, rows: usize, groups: usize, depth: usize) -> f64 {
        let threads = rows.div_ceil(tile.rows) * groups.next_multiple_of(tile.width) * tile.split;
        let joining = if tile.split > 1 { tile.rows * 8 } else { 0 };
        let each = depth.div_ceil(tile.split) * (tile.rows + self.load_cost) + joining;
        self.time(threads, each as f64)
    }

    /// The tile that is expected to be fastest. `groups` counts those of all matrices.
    pub(crate) fn choose_tile(&self, rows: usize, groups: usize, depth: usize) -> Tile {
        let time = |tile: &Tile| self.tile_time(*tile, rows, groups, depth);
        let best = self.tiles.iter().min_by(|a, b| time(a).total_cmp(&time(b)));
        *best.expect("every table has a tile")
    }

    /// The threads that share a step of a compiled recurrence, whose widest value has `elements`.
    pub(crate) fn team(&self, elements: usize) -> usize {
        let wanted = self.parallelism.min(elements.next_power_of_two());
        wanted.clamp(MIN_TEAM, MAX_TEAM)
    }

    /// Whether a team should make a step's products itself, and so need no dispatch for each step.
    /// Each product is its `[rows, groups, depth]` for all of `live` sequences.
    pub(crate) fn multiplies_in_team(
        &self,
        live: usize,
        team: usize,
        products: &[[usize; 3]],
    ) -> bool {
        let (mut in_team, mut tiled) = (0.0, 0.0);
        for &[rows, groups, depth] in products {
            let turns = (4 * groups * rows / live).div_ceil(team);
            // It loads each weight by itself, and for only one row.
            in_team += self.time(live * team, (turns * depth * self.load_cost) as f64 / 2.0);
            let tile = self.choose_tile(rows, groups, depth);
            tiled += 2.0 * self.dispatch_cost as f64 + self.tile_time(tile, rows, groups, depth);
        }
        match self.persistence {
            Persistence::Never => false,
            Persistence::ByCost => in_team < tiled,
            Persistence::Always => true,
        }
    }

    /// Into how many chunks to cut the steps of an affine recurrence, to have more threads. Chunks
    /// do all the work twice, and each reads the `registers` of those before it.
    pub(crate) fn chunks(
        &self,
        threads: usize,
        steps: usize,
        statements: usize,
        registers: usize,
    ) -> usize {
        let chunks = (self.parallelism / threads).min(steps.isqrt()).max(1);
        let step = statements + self.load_cost;
        let each = 2 * steps.div_ceil(chunks) * step + chunks * registers * self.load_cost;
        let chunked = self.dispatch_cost as f64 + self.time(threads * chunks, each as f64);
        if chunked < self.time(threads, (steps * step) as f64) {
            chunks
        } else {
            1
        }
    }

    /// The threads for each unit in the persistent kernel, if it can hold a layer of this size.
    pub(crate) fn persistent_split(&self, limits: &wgpu::Limits, hidden: usize) -> Option<usize> {
        let threads = limits
            .max_compute_invocations_per_workgroup
            .min(limits.max_compute_workgroup_size_x)
            .min(512);
        let split = hidden
            .div_ceil(self.persistent_share)
            .min(threads as usize / hidden);
        let fits = hidden <= MAX_PERSISTENT_HIDDEN && hidden <= split * 2 * self.persistent_share;
        (fits && self.persistence != Persistence::Never).then_some(split)
    }

    /// The step from which the persistent kernel should run a layer that it can hold. `lengths` fall.
    ///
    /// A dispatch for each step shares each load of a weight among many sequences. The persistent
    /// kernel loads all weights for each sequence, but only once, and needs no more dispatches. So it
    /// suits the steps that few sequences reach, and the best moment to change is when one ends.
    pub(crate) fn first_persistent_step(
        &self,
        lengths: &[usize],
        directions: usize,
        units: usize,
        split: usize,
    ) -> usize {
        if self.persistence == Persistence::Always {
            return 0;
        }
        let longest = lengths.first().copied().unwrap_or(0);
        let groups = directions * units;
        let dispatch = self.dispatch_cost as f64;
        let step_time = |live| {
            dispatch + self.tile_time(self.choose_tile(live, groups, units), live, groups, units)
        };
        let share = units.div_ceil(split) as f64;
        let own_time = |steps: f64| {
            share * self.load_cost as f64 + steps * (share * PERSISTENT_ROW_COST + BARRIER_COST)
        };
        let persistent_time = |live: usize, rows: usize, steps: usize| {
            let of_all = (live * groups * split) as f64 / self.parallelism as f64
                * own_time(rows as f64 / live as f64);
            dispatch + of_all.max(own_time(steps as f64))
        };

        let mut step = 0;
        let mut time_so_far = 0.0;
        let mut rows_left: usize = lengths.iter().sum();
        let mut best = (f64::INFINITY, 0);
        while step < longest {
            let live = lengths.partition_point(|&length| length > step);
            let total = time_so_far + persistent_time(live, rows_left, longest - step);
            if total < best.0 {
                best = (total, step);
            }
            let steps = lengths[live - 1] - step;
            time_so_far += steps as f64 * step_time(live);
            rows_left -= steps * live;
            step += steps;
        }
        if best.0 < time_so_far {
            best.1
        } else {
            longest
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hardware_splits_the_depth_of_one_row_and_not_of_many() {
        let tuning = Tuning::hardware();
        let for_one = tuning.choose_tile(1, 256, 1024);
        assert_eq!((for_one.rows, for_one.split), (1, 32));
        let for_many = tuning.choose_tile(8192, 256, 1024);
        assert_eq!((for_many.rows, for_many.split), (16, 1));
    }

    #[test]
    fn no_candidate_needs_subgroups_where_there_are_none() {
        for is_software in [false, true] {
            let adapter = AdapterKind {
                is_software,
                has_subgroups: false,
            };
            let candidates = Tuning::candidates(adapter);
            assert_eq!(candidates[0], Tuning::default_for(adapter));
            let mut tiles = candidates.iter().flat_map(|tuning| &tuning.tiles);
            assert!(tiles.all(|tile| tile.staging != Subgroup));
        }
    }

    #[test]
    fn the_persistent_kernel_takes_over_once_few_sequences_are_left() {
        let software = Tuning::software(Subgroup);
        let first_step = |lengths: &[usize]| software.first_persistent_step(lengths, 2, 128, 1);
        assert_eq!(first_step(&[]), 0);
        assert_eq!(first_step(&[200; 4]), 0);
        assert_eq!(first_step(&[200; 256]), 200);
        assert_eq!(first_step(&[1; 4]), 1);
        assert_eq!(first_step(&[&[200][..], &[5; 31], &[0]].concat()), 5);
        // Hardware has threads to spare for all of them.
        assert_eq!(
            Tuning::hardware().first_persistent_step(&[200; 64], 2, 64, 4),
            0
        );
    }

    #[test]
    fn only_long_sequences_of_few_channels_are_cut_into_chunks() {
        let chunks = |threads, steps| Tuning::hardware().chunks(threads, steps, 10, 1);
        assert_eq!(chunks(16, 10_000), 100);
        assert_eq!(chunks(4096, 10_000), 16);
        assert_eq!([chunks(16, 8), chunks(65_536, 10_000)], [1, 1]);
    }

    #[test]
    fn a_team_multiplies_only_by_small_weights() {
        for tuning in [Tuning::hardware(), Tuning::software(Direct)] {
            let in_team =
                |units| tuning.multiplies_in_team(2, tuning.team(4 * units), &[[2, units, units]]);
            assert_eq!([8, 256].map(in_team), [true, false]);
        }
    }

    #[test]
    fn a_persistent_layer_fits_one_workgroup() {
        let limits = wgpu::Limits::default();
        let split = |hidden| Tuning::hardware().persistent_split(&limits, hidden);
        assert_eq!(
            [16, 64, 128, 129].map(split),
            [Some(1), Some(4), None, None]
        );
    }
}
