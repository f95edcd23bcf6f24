//! The table that chooses kernels for an adapter.
//!
//! A software driver runs a few SIMD lanes at a time and pays for every load, so it wants many rows for each thread.
//! A real GPU wants tens of thousands of threads, so at a small batch it splits the inner dimension instead.

use std::collections::HashSet;

use unspool_shaders::Staging::{Direct, Subgroup, Workgroup};
use unspool_shaders::{Staging, Tile};

/// What decides which tables can run on an adapter, and which suits it.
#[derive(Clone, Copy)]
pub(crate) struct AdapterKind {
    /// Or whether it is to be tuned as one.
    pub is_software: bool,
    pub has_subgroups: bool,
}

/// When a way to run something is taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum When {
    Never,
    /// Where it is expected to be fastest.
    ByCost,
    Always,
}

impl When {
    pub(super) fn holds(self, is_faster: impl FnOnce() -> bool) -> bool {
        match self {
            Self::Never => false,
            Self::ByCost => is_faster(),
            Self::Always => true,
        }
    }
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
    pub persistence: When,
    /// The most units of such a layer.
    pub persistent_units: usize,
    /// The groups of weights that one of its threads takes before more threads share its unit.
    pub persistent_share: usize,
    /// The weights that one of its threads keeps in registers.
    pub persistent_floats: usize,
    /// When the layers of a stack run on a diagonal.
    pub overlap: When,
    /// The commands after which a call first submits. Each further submit may have twice as many.
    pub first_submit: usize,
    /// The most elements of a lane that a thread takes before more threads join it.
    pub lane_share: usize,
    /// The most elements that a thread of an elementwise kernel takes.
    pub max_turns: usize,
}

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
    pub(super) fn software(staging: Staging) -> Self {
        Self {
            name: format!("software, {staging:?} rows"),
            tiles: tiles(
                &[1, 4, 8, 16, 32, 48, 64]
                    .map(|rows| (rows, 16, 1, if rows > 4 { staging } else { Direct })),
            ),
            parallelism: 32,
            // A browser's driver is SwiftShader, whose arithmetic is dearer beside its loads than Mesa's.
            load_cost: if cfg!(target_family = "wasm") { 6 } else { 20 },
            dispatch_cost: 1500,
            persistence: When::ByCost,
            persistent_units: 128,
            persistent_share: 128,
            // Its registers are memory in any case.
            persistent_floats: usize::MAX,
            overlap: When::ByCost,
            // It needs the host's cores, so an early start gains nothing.
            first_submit: usize::MAX,
            lane_share: 1024,
            max_turns: 16,
        }
    }

    /// The table for every GPU.
    pub fn hardware() -> Self {
        let shapes = [
            (1, 8, 32, Direct),
            (4, 8, 32, Direct),
            (8, 16, 16, Workgroup),
            (32, 16, 4, Workgroup),
            (128, 32, 1, Workgroup),
        ];
        Self {
            name: "hardware".into(),
            tiles: tiles(&shapes),
            parallelism: 32_768,
            load_cost: 8,
            dispatch_cost: 150,
            persistence: When::ByCost,
            persistent_units: 192,
            persistent_share: 16,
            // With the rest of the kernel this stays within 128 registers, the most that every vendor has.
            persistent_floats: 64,
            overlap: When::ByCost,
            first_submit: 16,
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
                persistence: When::Never,
                ..variant("never persistent")
            },
            Self {
                persistence: When::Always,
                ..variant("persistent at any batch")
            },
            Self {
                overlap: When::Never,
                ..variant("stacks layer by layer")
            },
            Self {
                overlap: When::Always,
                ..variant("stacks on a diagonal")
            },
            Self {
                parallelism: default.parallelism * 4,
                ..variant("four times the threads")
            },
            Self {
                parallelism: default.parallelism / 4,
                ..variant("a quarter of the threads")
            },
            Self {
                first_submit: usize::MAX,
                ..variant("no early submit")
            },
        ]);
        let unnamed = |tuning: &Self| Self {
            name: String::new(),
            ..tuning.clone()
        };
        let mut seen = HashSet::new();
        all.retain(|tuning| seen.insert(unnamed(tuning)));
        all
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
}
