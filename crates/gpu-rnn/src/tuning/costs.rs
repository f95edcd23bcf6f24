//! Chooses among kernels by their expected time. Its unit is one row multiplied by one group of weights.

use unspool_shaders::{Residence, Tile};

use super::table::{Tuning, When};

/// The fewest threads that share a step of a compiled recurrence.
pub(crate) const MIN_TEAM: usize = 32;
/// The most, which every adapter allows.
const MAX_TEAM: usize = 256;
/// Threads of the persistent kernel. With more, each would have fewer than 128 registers.
const MAX_PERSISTENT_THREADS: u32 = 512;
/// The most groups of weights that one of them multiplies in a step.
const MAX_PERSISTENT_SHARE: usize = 128;
/// What it pays for one that it keeps. This was fitted on Mesa 26's software driver.
const PERSISTENT_ROW_COST: f64 = 1.3;
/// The same, for the barriers of a step.
const BARRIER_COST: f64 = 8.0;
/// How many of its loads are under way at once.
const LOADS_AT_ONCE: f64 = 4.0;

/// What the time of a layer's steps depends on, beside the lengths.
#[derive(Clone, Copy)]
pub(crate) struct LayerSizes {
    /// Directions, or heads.
    pub matrices: usize,
    pub units: usize,
    /// If the persistent kernel can run it.
    pub residence: Option<Residence>,
}

/// One product of a step, for all its live sequences.
#[derive(Clone, Copy)]
pub(crate) struct ProductSizes {
    pub rows: usize,
    /// Of all its matrices.
    pub groups: usize,
    pub depth: usize,
}

/// A stretch of steps in which no sequence ends.
struct Plateau {
    first_step: usize,
    steps: usize,
    live: usize,
}

/// For lengths that fall.
fn plateaus(lengths: &[usize]) -> impl Iterator<Item = Plateau> {
    let from = |first_step: usize| {
        let live = lengths.partition_point(|&length| length > first_step);
        (live > 0).then(|| Plateau {
            first_step,
            steps: lengths[live - 1] - first_step,
            live,
        })
    };
    std::iter::successors(from(0), move |last| from(last.first_step + last.steps))
}

impl Tuning {
    /// The time of threads that each do this much.
    fn time(&self, threads: usize, each: f64) -> f64 {
        threads.max(self.parallelism) as f64 / self.parallelism as f64 * each
    }

    fn tile_time(&self, tile: Tile, rows: usize, groups: usize, depth: usize) -> f64 {
        let threads = rows.div_ceil(tile.rows) * groups.div_ceil(tile.width) * tile.threads();
        let loading = self.load_cost as f64 / tile.bands() as f64;
        let for_one = tile.own_groups() as f64 * (tile.own_rows() as f64 + loading);
        let joining = if tile.split > 1 {
            BARRIER_COST + (2 * tile.own_rows()) as f64
        } else {
            0.0
        };
        self.time(
            threads,
            depth.div_ceil(tile.split) as f64 * for_one + joining,
        )
    }

    /// The tile that is expected to be fastest. `groups` counts those of all matrices.
    pub(crate) fn choose_tile(&self, rows: usize, groups: usize, depth: usize) -> Tile {
        let time = |tile: &Tile| self.tile_time(*tile, rows, groups, depth);
        let best = self.tiles.iter().min_by(|a, b| time(a).total_cmp(&time(b)));
        *best.expect("every table has a tile")
    }

    /// Of a dispatch with that tile.
    fn product_time(&self, rows: usize, groups: usize, depth: usize) -> f64 {
        let tile = self.choose_tile(rows, groups, depth);
        self.dispatch_cost as f64 + self.tile_time(tile, rows, groups, depth)
    }

    /// The threads that share a step of a compiled recurrence, whose widest value has `elements`.
    pub(crate) fn team(&self, elements: usize) -> usize {
        let wanted = self.parallelism.min(elements.next_power_of_two());
        wanted.clamp(MIN_TEAM, MAX_TEAM)
    }

    /// Whether a team should make a step's products itself, and so need no dispatch for each step.
    pub(crate) fn multiplies_in_team(
        &self,
        live: usize,
        team: usize,
        products: &[ProductSizes],
    ) -> bool {
        let (mut in_team, mut tiled) = (0.0, 0.0);
        for &ProductSizes {
            rows,
            groups,
            depth,
        } in products
        {
            let turns = (4 * groups * rows / live).div_ceil(team);
            // It loads each weight by itself, and for only one row.
            in_team += self.time(live * team, (turns * depth * self.load_cost) as f64 / 2.0);
            tiled += self.dispatch_cost as f64 + self.product_time(rows, groups, depth);
        }
        self.persistence.holds(|| in_team < tiled)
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

    /// How the persistent kernel holds a layer, if the adapter has the room. `other_floats` is what
    /// each thread keeps for a compiled recurrence.
    pub(crate) fn residence(
        &self,
        limits: &wgpu::Limits,
        units: usize,
        gates: usize,
        other_floats: usize,
    ) -> Option<Residence> {
        let threads = limits
            .max_compute_invocations_per_workgroup
            .min(limits.max_compute_workgroup_size_x)
            .min(MAX_PERSISTENT_THREADS);
        let split = units
            .div_ceil(self.persistent_share)
            .min(threads as usize / units);
        let fits = units <= self.persistent_units && units <= split * MAX_PERSISTENT_SHARE;
        let floats = self.persistent_floats.saturating_sub(other_floats);
        let in_registers = (floats / gates).max(Residence::MIN_IN_REGISTERS);
        let nearby_bytes = limits.max_compute_workgroup_storage_size as usize;
        (fits && self.persistence != When::Never)
            .then(|| Residence::new(units, split, in_registers, nearby_bytes))
    }

    /// Of the persistent kernel, for the last `steps` of `live` sequences, which have `rows` in all.
    fn persistent_time(&self, sizes: LayerSizes, live: usize, rows: usize, steps: usize) -> f64 {
        let Some(residence) = sizes.residence else {
            return f64::INFINITY;
        };
        let load_cost = self.load_cost as f64;
        let kept = (residence.in_registers + residence.nearby) as f64;
        let reloading = residence.reloaded as f64 * load_cost / LOADS_AT_ONCE;
        let step = kept * PERSISTENT_ROW_COST + reloading + BARRIER_COST;
        let own_time = |steps: f64| kept * load_cost + steps * step;
        let threads = live * sizes.matrices * sizes.units * residence.split;
        let of_all = threads as f64 / self.parallelism as f64 * own_time(rows as f64 / live as f64);
        self.dispatch_cost as f64 + of_all.max(own_time(steps as f64))
    }

    /// The least time of all steps, and the step from which the persistent kernel then runs.
    ///
    /// A dispatch for each step shares each load of a weight among many sequences. The persistent
    /// kernel loads all weights for each sequence, but most only once, and needs no more dispatches.
    /// So it suits the steps that few sequences reach, and the best moment to change is when one ends.
    fn fastest_steps(&self, lengths: &[usize], sizes: LayerSizes) -> (f64, usize) {
        let longest = lengths.first().copied().unwrap_or(0);
        let mut time_so_far = 0.0;
        let mut rows_left: usize = lengths.iter().sum();
        let mut best = (f64::INFINITY, 0);
        for Plateau {
            first_step,
            steps,
            live,
        } in plateaus(lengths)
        {
            let total =
                time_so_far + self.persistent_time(sizes, live, rows_left, longest - first_step);
            if total < best.0 {
                best = (total, first_step);
            }
            let groups = sizes.matrices * sizes.units;
            time_so_far += steps as f64 * self.product_time(live, groups, sizes.units);
            rows_left -= steps * live;
        }
        if best.0 < time_so_far {
            best
        } else {
            (time_so_far, longest)
        }
    }

    /// The step from which the persistent kernel should run a layer. `lengths` fall.
    pub(crate) fn first_persistent_step(&self, lengths: &[usize], sizes: LayerSizes) -> usize {
        match (sizes.residence, self.persistence) {
            (None, _) | (_, When::Never) => usize::MAX,
            (Some(_), When::Always) => 0,
            (Some(_), When::ByCost) => self.fastest_steps(lengths, sizes).1,
        }
    }

    /// Whether a stack should run on a diagonal. That saves dispatches, but the inputs of the upper
    /// layers are then multiplied a step at a time. `lengths` fall.
    pub(crate) fn overlaps_layers(
        &self,
        lengths: &[usize],
        layers: usize,
        sizes: LayerSizes,
    ) -> bool {
        self.overlap.holds(|| {
            let units = sizes.units;
            let upper = (layers - 1) as f64;
            let inputs = self.product_time(lengths.iter().sum(), units, units);
            let in_turn = layers as f64 * self.fastest_steps(lengths, sizes).0 + upper * inputs;

            let mean_depth = 2 * units - units / layers;
            let wave = |live| self.product_time(live, layers * units, mean_depth);
            let waves = plateaus(lengths).map(|it| it.steps as f64 * wave(it.live));
            waves.sum::<f64>() + upper * wave(lengths.len()) < in_turn
        })
    }
}

#[cfg(test)]
mod tests {
    use unspool_shaders::Staging::{Direct, Subgroup};

    use super::*;

    /// Those of an NVIDIA card under Vulkan.
    fn roomy() -> wgpu::Limits {
        wgpu::Limits {
            max_compute_invocations_per_workgroup: 1024,
            max_compute_workgroup_size_x: 1024,
            max_compute_workgroup_storage_size: 48 << 10,
            ..wgpu::Limits::default()
        }
    }

    fn lstm(tuning: &Tuning, matrices: usize, units: usize) -> LayerSizes {
        LayerSizes {
            matrices,
            units,
            residence: tuning.residence(&roomy(), units, 4, 0),
        }
    }

    #[test]
    fn hardware_splits_the_depth_of_one_row_and_not_of_many() {
        let tuning = Tuning::hardware();
        let for_one = tuning.choose_tile(1, 256, 1024);
        assert_eq!((for_one.rows, for_one.split), (1, 32));
        let for_many = tuning.choose_tile(8192, 256, 1024);
        assert_eq!((for_many.own_groups(), for_many.split), (2, 1));
    }

    #[test]
    fn a_step_of_64_sequences_loads_the_weights_of_1024_units_twice() {
        assert_eq!(Tuning::hardware().choose_tile(64, 1024, 1024).rows, 32);
    }

    #[test]
    fn the_persistent_kernel_takes_over_once_few_sequences_are_left() {
        let software = Tuning::software(Subgroup);
        let sizes = lstm(&software, 2, 128);
        let first_step = |lengths: &[usize]| software.first_persistent_step(lengths, sizes);
        assert_eq!(first_step(&[]), 0);
        assert_eq!(first_step(&[200; 4]), 0);
        assert_eq!(first_step(&[200; 256]), 200);
        assert_eq!(first_step(&[1; 4]), 1);
        assert_eq!(first_step(&[&[200][..], &[5; 31], &[0]].concat()), 5);
        // Hardware has threads to spare for all of them.
        let hardware = Tuning::hardware();
        for (batch, units) in [(64, 64), (32, 128), (1, 192), (32, 192)] {
            let sizes = lstm(&hardware, 2, units);
            assert_eq!(hardware.first_persistent_step(&vec![200; batch], sizes), 0);
        }
    }

    #[test]
    fn a_persistent_layer_fits_one_workgroup() {
        let split = |limits, units| Some(Tuning::hardware().residence(limits, units, 4, 0)?.split);
        let (least, roomy) = (wgpu::Limits::default(), roomy());
        assert_eq!(
            [16, 64, 128, 129].map(|units| split(&least, units)),
            [Some(1), Some(4), Some(2), None]
        );
        assert_eq!(
            [128, 192, 193].map(|units| split(&roomy, units)),
            [Some(4), Some(2), None]
        );
    }

    #[test]
    fn layers_overlap_where_their_steps_leave_the_adapter_idle() {
        let overlaps = |tuning: &Tuning, batch, units| {
            tuning.overlaps_layers(&vec![100; batch], 3, lstm(tuning, 1, units))
        };
        let hardware = Tuning::hardware();
        assert!(overlaps(&hardware, 1, 512) && overlaps(&hardware, 16, 256));
        // The persistent kernel needs no dispatches, and a large batch is better served by large tiles.
        assert!(!overlaps(&hardware, 1, 64) && !overlaps(&hardware, 512, 1024));
        assert!(!overlaps(&Tuning::software(Subgroup), 1, 512));
    }

    #[test]
    fn only_long_sequences_of_few_channels_are_cut_into_chunks() {
        let chunks = |threads, steps| Tuning::hardware().chunks(threads, steps, 10, 1);
        assert_eq!(chunks(16, 10_000), 100);
        assert_eq!(chunks(2048, 10_000), 16);
        assert_eq!([chunks(16, 8), chunks(32_768, 10_000)], [1, 1]);
    }

    #[test]
    fn a_team_multiplies_only_by_small_weights() {
        for tuning in [Tuning::hardware(), Tuning::software(Direct)] {
            let in_team = |units| {
                let product = ProductSizes {
                    rows: 2,
                    groups: units,
                    depth: units,
                };
                tuning.multiplies_in_team(2, tuning.team(4 * units), &[product])
            };
            assert_eq!([8, 256].map(in_team), [true, false]);
        }
    }
}
