//! Kernels that between them take every branch of the templates, for compilers to check.

use crate::Class::{Bool, Float, Int};
use crate::{
    Cell, ChannelStep, Expression, Kernel, LaneFunction, Product, Register, Residence, Stage,
    Staging, Sweep, TeamStep, Tile, WeightFormat,
};

fn expression(first: &str) -> Expression {
    let lines = vec![format!(
        "let v0 = pow_float({first}, s0); if x1 == 0u {{ fail(div_int(s1, s1)); }}"
    )];
    Expression {
        loads: vec![Float, Bool],
        scalars: vec![Float, Int],
        lines,
        stores: vec![(Float, "v0".into())],
        can_fail: true,
    }
}

fn channel_step(channels: usize, factor: &str) -> ChannelStep {
    ChannelStep {
        row_buffers: 2,
        channels,
        setup: vec!["let v1 = constants[channel] + held(sequence, 0u);".into()],
        lines: vec![format!(
            "let v2 = {factor} * v0 + rows1[row_of(0u, sequence, step) + channel];"
        )],
        stores: vec!["collected[row_of(1u, sequence, step) + channel] = v2;".into()],
        registers: vec![Register {
            position: "channel".into(),
            is_owner: "true".into(),
            name: "v0".into(),
            next: "v2".into(),
            slope: Some("v1".into()),
        }],
        multiplied: Some(0),
    }
}

/// The kernels of compiled recurrences that have no product in them.
fn scans() -> impl Iterator<Item = Kernel> {
    let sweeps = [
        (3, Sweep::Whole),
        (64, Sweep::Summaries),
        (64, Sweep::Chunks),
    ];
    let channels = sweeps.map(|(channels, sweep)| Kernel::Channels {
        scan: channel_step(channels, "v1"),
        sweep,
    });
    let first = "nearby[local] = state[before + local] + sums[rank]; workgroupBarrier();";
    let teams = [vec![], vec![first.into()]].map(|ahead| Kernel::Team {
        scan: TeamStep {
            row_buffers: 1,
            nearby_floats: 32,
            lines: vec![first.into(), "state[after + local] = nearby[0];".into()],
            ahead,
        },
        team: 32,
    });
    channels.into_iter().chain(teams)
}

fn persistent(product: &Product, hidden: usize, split: usize) -> Kernel {
    Kernel::Persistent {
        product: product.clone(),
        hidden,
        residence: Residence::new(hidden, split, 16, 16_384),
    }
}

fn indexed() -> Vec<Kernel> {
    let mut all = Vec::new();
    for (class, suffix) in [(Float, "float"), (Int, "int"), (Bool, "bool")] {
        let uses = [
            (false, None),
            (true, None),
            (true, Some(format!("add_{suffix}(held, update)"))),
            (true, Some(format!("min_{suffix}(held, update)"))),
        ];
        all.extend(uses.map(|(scatters, combine)| Kernel::Indexed {
            class,
            scatters,
            combine,
        }));
    }
    all
}

fn lanes() -> Vec<Kernel> {
    use LaneFunction::{CumSum, Dot, LogSoftmax, Normalize, Pick, Reduce, Softmax};
    let kernel = |class, function, combine, tabled| Kernel::Lanes {
        class,
        function,
        combine,
        tabled,
    };
    let of_integers = [Reduce, Dot, CumSum, Pick].map(|it| kernel(Int, it, "mul", false));
    let all = [Reduce, Dot, CumSum, Pick, Softmax, LogSoftmax, Normalize];
    let of_floats = all.map(|it| kernel(Float, it, "add", false));
    let of_windows = [Reduce, Dot].map(|it| kernel(Float, it, "add", true));
    [&of_integers[..], &of_floats, &of_windows].concat()
}

/// A matrix product and a convolution with their expressions, and the inputs of two layers.
fn plain_products() -> Vec<Product> {
    let ending = |(tabled, format)| Product {
        components: "xyzw",
        format,
        tabled,
        expression: expression("product"),
        ..Product::default()
    };
    let input = |components| Product {
        components,
        ..Product::default()
    };
    let forms = [(false, WeightFormat::Single), (true, WeightFormat::Half)];
    [forms.map(ending), ["x", "xyz"].map(input)].concat()
}

/// All but the LSTM's have every option.
fn step(stage: Stage) -> Product {
    let unusual = stage != Stage::Lstm;
    let cell = Cell {
        stage,
        activations: vec![vec!["tanh_float(x)".into(), "relu_float(x)".into()]; 3],
        clip: unusual.then(|| "2.0".into()),
        peepholes: unusual,
        input_forget: unusual,
    };
    Product {
        components: stage.components(),
        format: match stage {
            Stage::Lstm => WeightFormat::Single,
            Stage::Gru => WeightFormat::Byte,
            _ => WeightFormat::Half,
        },
        cell: Some(cell),
        ..Product::default()
    }
}

fn wave(stage: Stage) -> Product {
    Product {
        components: if stage == Stage::Rnn { "x" } else { "xyzw" },
        stacked: true,
        ..step(stage)
    }
}

fn with_each_tile(product: &Product) -> [Kernel; 5] {
    let tiles = [
        (1, 1, Staging::Direct),
        (4, 16, Staging::Direct),
        (8, 1, Staging::Subgroup),
        (8, 16, Staging::Workgroup),
        (32, 1, Staging::Workgroup),
    ];
    tiles.map(|(rows, split, staging)| Kernel::Product {
        product: product.clone(),
        tile: Tile {
            rows,
            width: 16,
            split,
            staging,
        },
        subgroup: 4,
        wide_loads: rows == 1,
    })
}

/// At least one kernel of every kind.
pub fn samples() -> Vec<Kernel> {
    let mut all = vec![Kernel::Elementwise {
        expression: expression("x0"),
    }];
    all.extend(indexed());
    all.extend([Float, Int].map(|class| Kernel::Merge { class }));
    all.extend(lanes());
    all.extend(scans());

    let whole_steps = [Stage::Rnn, Stage::Gru, Stage::Lstm];
    let half_steps = [
        Stage::GruGates,
        Stage::GruCandidate,
        Stage::LstmUnprojected,
        Stage::Projection,
    ];
    let scan = Product {
        components: "xy",
        scan: Some(channel_step(33, "past.y")),
        ..Product::default()
    };
    for product in whole_steps.map(step) {
        let sizes = [(1, 1), (33, 1), (33, 4), (150, 1), (75, 2)];
        all.extend(sizes.map(|(hidden, split)| persistent(&product, hidden, split)));
    }
    all.extend([1, 4].map(|split| persistent(&scan, 33, split)));

    let mut products = plain_products();
    products.extend(whole_steps.into_iter().chain(half_steps).map(step));
    products.extend(whole_steps.map(wave));
    products.push(scan);
    all.extend(products.iter().flat_map(with_each_tile));
    all
}
