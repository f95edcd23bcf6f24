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

/// At least one kernel of every kind.
pub fn samples() -> Vec<Kernel> {
    let mut all = vec![Kernel::Elementwise {
        expression: expression("x0"),
    }];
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
    all.extend([Float, Int].map(|class| Kernel::Merge { class }));
    let functions = [
        LaneFunction::Reduce,
        LaneFunction::Dot,
        LaneFunction::CumSum,
        LaneFunction::Pick,
    ];
    all.extend(functions.map(|function| Kernel::Lanes {
        class: Int,
        function,
        combine: "mul",
        tabled: false,
    }));
    for function in functions.into_iter().chain([
        LaneFunction::Softmax,
        LaneFunction::LogSoftmax,
        LaneFunction::Normalize,
    ]) {
        let windows = matches!(function, LaneFunction::Reduce | LaneFunction::Dot);
        all.extend([false, windows].map(|tabled| Kernel::Lanes {
            class: Float,
            function,
            combine: "add",
            tabled,
        }));
    }

    let mut products = Vec::from([false, true].map(|tabled| Product {
        components: "xyzw",
        format: if tabled {
            WeightFormat::Half
        } else {
            WeightFormat::Single
        },
        tabled,
        cell: None,
        scan: None,
        expression: expression("product"),
        stacked: false,
    }));
    products.extend(["x", "xyz"].map(|components| Product {
        components,
        ..Product::default()
    }));
    for stage in [
        Stage::Rnn,
        Stage::Gru,
        Stage::GruGates,
        Stage::GruCandidate,
        Stage::Lstm,
        Stage::LstmUnprojected,
        Stage::Projection,
    ] {
        let (activations, unusual) = (
            vec![vec!["tanh_float(x)".into(), "relu_float(x)".into()]; 3],
            stage != Stage::Lstm,
        );
        let cell = Some(Cell {
            stage,
            activations,
            clip: unusual.then(|| "2.0".into()),
            peepholes: unusual,
            input_forget: unusual,
        });
        let product = Product {
            components: stage.components(),
            format: match stage {
                Stage::Lstm => WeightFormat::Single,
                Stage::Gru => WeightFormat::Byte,
                _ => WeightFormat::Half,
            },
            cell,
            ..Product::default()
        };
        if matches!(stage, Stage::Rnn | Stage::Gru | Stage::Lstm) {
            all.extend(
                [(1, 1), (33, 1), (33, 4), (150, 1), (75, 2)]
                    .map(|(hidden, split)| persistent(&product, hidden, split)),
            );
            products.push(Product {
                components: if stage == Stage::Rnn { "x" } else { "xyzw" },
                stacked: true,
                ..product.clone()
            });
        }
        products.push(product);
    }
    let scan = Product {
        components: "xy",
        scan: Some(channel_step(33, "past.y")),
        ..Product::default()
    };
    all.extend([1, 4].map(|split| persistent(&scan, 33, split)));
    all.extend(scans());
    products.push(scan);
    let tiles = [
        (1, 1, Staging::Direct),
        (4, 16, Staging::Direct),
        (8, 1, Staging::Subgroup),
        (8, 16, Staging::Workgroup),
        (32, 1, Staging::Workgroup),
    ];
    for (product, (rows, split, staging)) in products
        .iter()
        .flat_map(|product| tiles.map(|tile| (product, tile)))
    {
        all.push(Kernel::Product {
            product: product.clone(),
            tile: Tile {
                rows,
                width: 16,
                split,
                staging,
            },
            subgroup: 4,
            wide_loads: rows == 1,
        });
    }
    all
}
