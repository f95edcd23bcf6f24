//! What a trip of a loop allocates on the heap. On the GPU that includes wgpu's share.

use std::alloc::System;

use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};
use unspool::{Batching, DType, Device, Model, Session, Tensor, axes};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const FEATURES: usize = 24;
const UNITS: usize = 32;
const BATCH: usize = 8;

fn filled(shape: &[usize]) -> Tensor {
    let mut rng = fastrand::Rng::with_seed(0);
    let values = (0..shape.iter().product()).map(|_| rng.f32() - 0.5);
    Tensor::new(shape, values.collect()).unwrap()
}

fn lstm_by_hand() -> unspool::Result<Model> {
    let one = Model::build(|g| {
        let input_weights = g.tensor(filled(&[FEATURES, 4 * UNITS]));
        let hidden_weights = g.tensor(filled(&[UNITS, 4 * UNITS]));
        let bias = g.tensor(filled(&[4 * UNITS]));
        let zeros = g.zeros(DType::F32, [UNITS]);
        let x = g.input("x", DType::F32, axes!["time", FEATURES]);
        let (_, y) = g.scan(x, (zeros, zeros), |(h, c), x| {
            let sums = x.matmul(input_weights) + h.matmul(hidden_weights) + bias;
            let gate = |index: usize| sums.slice(0, index * UNITS, (index + 1) * UNITS);
            let c = gate(1).sigmoid() * c + gate(0).sigmoid() * gate(2).tanh();
            let h = gate(3).sigmoid() * c.tanh();
            ((h, c), h)
        });
        g.output("y", y);
    })?;
    one.batch(Batching::new().ragged("time"))
}

/// Of a warm call, in which the sequences end one after another.
fn allocations(session: &mut Session, trips: usize) -> usize {
    let lengths = Vec::from_iter((0..BATCH).map(|index| (trips - index * trips / BATCH) as i64));
    let inputs = [
        ("x", filled(&[BATCH, trips, FEATURES])),
        ("time_lengths", lengths.into()),
    ];
    for _ in 0..2 {
        session.run(inputs.clone()).unwrap();
    }
    let region = Region::new(ALLOCATOR);
    session.run(inputs).unwrap();
    let change = region.change();
    change.allocations + change.reallocations
}

#[test]
fn a_trip_of_a_batched_cell_allocates_little() {
    let model = lstm_by_hand().unwrap();
    for (device, most) in [(Device::cpu(), 5.0), (Device::gpu().unwrap(), 35.0)] {
        let mut session = Session::new(&model, &device).unwrap();
        let [short, long] = [100, 500].map(|trips| allocations(&mut session, trips));
        let each = (long as f64 - short as f64) / 400.0;
        println!("{device}: {each} allocations for each trip");
        assert!(each <= most, "{device}: {each}");
    }
}
