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
    /// The most sequences, counted in each direction, that the persistent kernel takes: short ones, and long ones.
    pub persistent_sequences: [usize; 2],
    /// The most groups of weights that one of its threads holds.
    pub persistent_share: usize,
    /// The most elements of a lane that a thread takes before more threads join it.
    pub lane_share: usize,
    /// The most elements that a thread of an elementwise kernel takes.
    pub max_turns: usize,
}

/// The largest hidden size whose weights fit the registers of one workgroup.
const MAX_PERSISTENT_HIDDEN: usize = 128;
/// The mean length from which a sequence repays the loading of all the weights by its own workgroup.
const LONG_SEQUENCE: usize = 24;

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
            persistent_sequences: [8, 64],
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
            persistent_sequences: [1024; 2],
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
                persistent_sequences: [0; 2],
                ..variant("never persistent")
            },
            Self {
                persistent_sequences: [65_535; 2],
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

    /// The tile that is expected to be fastest. `groups` counts those of all matrices.
    pub(crate) fn choose_tile(&self, rows: usize, groups: usize, depth: usize) -> Tile {
        let cost = |tile: &Tile| {
            let threads =
                rows.div_ceil(tile.rows) * groups.next_multiple_of(tile.width) * tile.split;
            let joining = if tile.split > 1 { tile.rows * 8 } else { 0 };
            threads.max(self.parallelism) as f64
                * (depth.div_ceil(tile.split) * (tile.rows + self.load_cost) + joining) as f64
        };
        let best = self.tiles.iter().min_by(|a, b| cost(a).total_cmp(&cost(b)));
        *best.expect("every table has a tile")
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
        (fits && self.persistent_sequences[1] > 0).then_some(split)
    }

    /// Whether the persistent kernel should run sequences of these lengths, if it can.
    pub(crate) fn prefers_persistent(&self, lengths: &[usize], directions: usize) -> bool {
        let are_long = lengths.iter().sum::<usize>() >= LONG_SEQUENCE * lengths.len();
        directions * lengths.len() <= self.persistent_sequences[usize::from(are_long)]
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
    fn a_persistent_layer_fits_one_workgroup() {
        let limits = wgpu::Limits::default();
        let split = |hidden| Tuning::hardware().persistent_split(&limits, hidden);
        assert_eq!(
            [16, 64, 128, 129].map(split),
            [Some(1), Some(4), None, None]
        );
    }
}
