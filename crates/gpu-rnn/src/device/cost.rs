//! How long work takes on the device: the one estimate by which dispatches and submits are cut.
//!
//! No dispatch and no submit should take longer than a [`Budget`]. That keeps them far below any
//! watchdog, and gives the host a chance to act that often. Only what a single workgroup does is
//! never cut: one lane of a reduction, one tile of a product, or one step of one sequence.

use std::time::Duration;

use unspool_shaders::{Residence, Tile};

/// What one dispatch, or one submit, may take.
pub(crate) const SLICE: Duration = Duration::from_millis(100);
/// What an elementwise operator, with its share of the indexing, costs in multiplications.
const OPERATOR_PRODUCTS: usize = 32;
/// The same for a statement of a compiled recurrence, whose indexing is statements of its own.
const STATEMENT_PRODUCTS: usize = 8;
/// How many of those one thread runs in the time of a load.
const STATEMENTS_PER_WAIT: usize = 8;

/// The demands of some work. Whichever of them takes longest decides its time.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cost {
    products: f64,
    /// Read or written. What is read again counts again.
    bytes: f64,
    /// Loads that one thread makes one after another, which more threads do not speed up.
    serial_loads: f64,
}

impl Cost {
    /// A copy or a fill.
    pub fn transfer(bytes: u64) -> Self {
        Self {
            bytes: 2.0 * bytes as f64,
            ..Self::default()
        }
    }

    /// One element of an elementwise or indexed kernel, whose operands and results have `bytes`.
    pub fn element(operators: usize, bytes: u64) -> Self {
        Self {
            products: (operators.max(1) * OPERATOR_PRODUCTS) as f64,
            bytes: bytes as f64,
            serial_loads: 0.0,
        }
    }

    /// A team's `sweeps` over one lane. `bytes` are those of each element in one sweep.
    pub fn lane(length: usize, team: usize, sweeps: usize, bytes: u64) -> Self {
        // After each sweep, the team joins its results in a tree.
        let trips = sweeps * (length.div_ceil(team) + team.ilog2() as usize + 1);
        Self {
            serial_loads: trips as f64,
            ..Self::element(1, bytes).side_by_side(trips * team)
        }
    }

    /// One thread that places an element among this many sorted ones, by their indices.
    pub fn bisection(length: usize) -> Self {
        let probes = length.ilog2() as usize + 2;
        Self {
            serial_loads: 2.0,
            ..Self::element(2, 8)
        }
        .repeated(probes)
    }

    /// One workgroup of a product, with an epilogue for each of its results.
    pub fn tile(tile: Tile, depth: usize, group_bytes: u64, epilogue: Self) -> Self {
        let results = 4 * tile.width * tile.rows;
        let epilogues = epilogue.side_by_side(results);
        let bytes_per_depth = tile.width * group_bytes as usize + 4 * tile.rows;
        Self {
            products: (results * depth) as f64 + epilogues.products,
            bytes: (bytes_per_depth * depth) as f64 + epilogues.bytes,
            serial_loads: depth.div_ceil(tile.split) as f64,
        }
    }

    /// One step of one sequence in the persistent kernel.
    pub fn persistent_step(units: usize, residence: Residence) -> Self {
        let reloaded_bytes = 16 * residence.split * residence.reloaded;
        Self {
            products: (4 * units * (units + OPERATOR_PRODUCTS)) as f64,
            bytes: ((20 + reloaded_bytes) * units) as f64,
            serial_loads: (16 + residence.reloaded / 4) as f64,
        }
    }

    /// One step of a compiled recurrence in `threads`, which each run this many statements and wait
    /// for memory this often.
    pub fn scan_step(threads: usize, statements: usize, waits: usize) -> Self {
        Self {
            products: (threads * statements * STATEMENT_PRODUCTS) as f64,
            bytes: (threads * statements) as f64,
            serial_loads: (waits + statements / STATEMENTS_PER_WAIT) as f64,
        }
    }

    /// This work `count` times, by different threads.
    pub fn side_by_side(self, count: usize) -> Self {
        Self {
            products: self.products * count as f64,
            bytes: self.bytes * count as f64,
            ..self
        }
    }

    /// This work `count` times, by the same threads.
    pub fn repeated(self, count: usize) -> Self {
        Self {
            serial_loads: self.serial_loads * count as f64,
            ..self.side_by_side(count)
        }
    }
}

/// An adapter's speed, and the time that it is given at once. Times are in nanoseconds.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Budget {
    pub slice: f64,
    /// What even an empty dispatch takes.
    pub per_dispatch: f64,
    per_product: f64,
    per_byte: f64,
    per_serial_load: f64,
}

impl Budget {
    /// Mesa's driver on two cores, as measured.
    pub fn software(slice: Duration) -> Self {
        Self {
            slice: slice.as_nanos() as f64,
            per_dispatch: 20_000.0,
            per_product: 0.2,
            per_byte: 0.5,
            per_serial_load: 10.0,
        }
    }

    /// An estimate for a slow integrated GPU: 400 GFLOP/s and 25 GB/s. On a card a hundred times
    /// as fast, a slice is still long beside the cost of a submit.
    pub fn hardware(slice: Duration) -> Self {
        Self {
            slice: slice.as_nanos() as f64,
            per_dispatch: 5_000.0,
            per_product: 0.005,
            per_byte: 0.04,
            per_serial_load: 100.0,
        }
    }

    pub fn time(&self, cost: Cost) -> f64 {
        let computing = cost.products * self.per_product;
        let moving = cost.bytes * self.per_byte;
        computing
            .max(moving)
            .max(cost.serial_loads * self.per_serial_load)
    }

    /// How many times one dispatch may do this work [side by side](Cost::side_by_side); at least 1.
    pub fn most_side_by_side(&self, cost: Cost) -> usize {
        self.most_repeats(Cost {
            serial_loads: 0.0,
            ..cost
        })
    }

    /// How many times one dispatch may [repeat](Cost::repeated) this work; at least 1.
    pub fn most_repeats(&self, cost: Cost) -> usize {
        ((self.slice / self.time(cost)) as u32).max(1) as usize
    }
}
