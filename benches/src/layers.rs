//! Built-in LSTM and GRU layers, and an LSTM written by hand.

use anyhow::Result;
use unspool::nn::{LstmCell, Recurrent, RecurrentState};
use unspool::{Batching, DType, ExportOptions, Model, NamedTensors, Tensor, Weights, arrays, axes};

use crate::Bench;
use crate::peers::{ORT_CPU, ORT_WEBGPU, TORCH_PACKED, TORCH_PADDED};
use crate::race::{CPU, Contender, GPU, Results, race};
use crate::random::Random;
use crate::report::{geometric_mean, mebibytes, number, percent, row, table, times};

#[derive(Clone, Copy, PartialEq)]
struct Workload {
    gates: usize,
    batch: usize,
    steps: usize,
    features: usize,
    hidden: usize,
    /// Lengths spread evenly from 1 to `steps`.
    ragged: bool,
    /// Two bidirectional layers.
    stacked: bool,
}

const LSTM: usize = 4;
const GRU: usize = 3;

fn workload(gates: usize, [batch, steps, features, hidden]: [usize; 4], ragged: bool) -> Workload {
    Workload {
        gates,
        batch,
        steps,
        features,
        hidden,
        ragged,
        stacked: false,
    }
}

/// The five that the headline figures are means over.
fn standard(gates: usize) -> [Workload; 5] {
    let (one, small, large) = ([1, 100, 64, 128], [32, 64, 128, 128], [64, 100, 256, 256]);
    [
        (one, false),
        (small, false),
        (small, true),
        (large, false),
        (large, true),
    ]
    .map(|(sizes, ragged)| workload(gates, sizes, ragged))
}

fn further(gates: usize, on_hardware: bool) -> Vec<Workload> {
    let stacked = |sizes| Workload {
        stacked: true,
        ..workload(gates, sizes, true)
    };
    let mut all = vec![
        workload(gates, [256, 32, 64, 64], true),
        workload(gates, [1, 32, 512, 512], false),
        stacked([16, 64, 128, 128]),
    ];
    if on_hardware {
        all.extend(
            [[1, 100, 1024, 1024], [64, 100, 1024, 1024]]
                .map(|sizes| workload(gates, sizes, false)),
        );
        all.extend([
            workload(gates, [256, 100, 1024, 1024], true),
            stacked([64, 200, 512, 512]),
        ]);
    }
    all
}

impl Workload {
    fn name(self) -> String {
        let Self {
            gates,
            batch,
            steps,
            features,
            hidden,
            ragged,
            stacked,
        } = self;
        let (cell, prefix) = (
            if gates == LSTM { "LSTM" } else { "GRU" },
            if stacked { "2 x bi" } else { "" },
        );
        format!(
            "{prefix}{cell} {batch},{steps},{features},{hidden}{}",
            if ragged { " ragged" } else { "" }
        )
    }

    fn weights(self) -> Result<NamedTensors> {
        // As many directions as layers.
        let layers = 1 + usize::from(self.stacked);
        Random::new(0).recurrent(self.gates, self.features, self.hidden, layers, layers)
    }

    /// The multiply-adds of the products, on the real steps.
    fn work(self) -> f64 {
        let steps: f64 = self.lengths().to_vec::<f64>().iter().sum();
        let first = self.features + self.hidden;
        let columns = if self.stacked {
            2 * (first + 3 * self.hidden)
        } else {
            first
        };
        steps * (self.gates * self.hidden * columns) as f64
    }

    fn lengths(self) -> Tensor {
        // Unsorted, as users have them: 7 shares no factor with these batch sizes.
        let length = |index: usize| {
            if self.ragged {
                1 + index * 7 % self.batch * (self.steps - 1) / (self.batch - 1)
            } else {
                self.steps
            }
        };
        (0..self.batch).map(|index| length(index) as i32).collect()
    }

    /// The built-in layer, and its inputs. The lengths are int32, so that the export is the layers alone.
    fn built_in(self, batch_first: bool) -> Result<(Model, NamedTensors)> {
        let layer =
            Recurrent::load(&self.weights()?.into_iter().collect())?.batch_first(batch_first);
        let mut leading = [("time", self.steps), ("batch", self.batch)];
        leading.rotate_left(batch_first.into());
        let model = Model::build(|g| {
            let x = g.input(
                "input",
                DType::F32,
                axes![leading[0].0, leading[1].0, self.features],
            );
            let lengths = self
                .ragged
                .then(|| g.input("lengths", DType::I32, ["batch"]));
            g.output(
                "output",
                layer
                    .forward_with(x, lengths, RecurrentState::default())
                    .output,
            );
        })?;
        let x = Random::new(1).tensor(&[leading[0].1, leading[1].1, self.features], 1.0)?;
        Ok((
            model,
            [("input", x)]
                .into_iter()
                .chain(self.ragged.then(|| ("lengths", self.lengths())))
                .collect(),
        ))
    }

    /// The same LSTM as a loop over one sequence, batched.
    fn by_hand(self) -> Result<(Model, NamedTensors)> {
        let cell = LstmCell::load(&Weights::from_iter(
            self.weights()?
                .into_iter()
                .map(|(name, x)| (name.replace("_l0", ""), x)),
        ))?;
        let one = Model::build(|g| {
            let (x, zeros) = (
                g.input("input", DType::F32, axes!["time", self.features]),
                g.zeros(DType::F32, [self.hidden]),
            );
            let step = |state, x| {
                let (h, c) = cell.step(state, x);
                ((h, c), h)
            };
            g.output("output", g.scan(x, (zeros, zeros), step).1);
        })?;
        let inputs = [
            ("input", self.built_in(true)?.1["input"].clone()),
            ("time_lengths", self.lengths()),
        ];
        Ok((
            one.batch(Batching::new().ragged("time"))?,
            inputs.into_iter().collect(),
        ))
    }

    fn race(self, bench: &Bench) -> Result<Results> {
        let ((model, inputs), folder) = (self.built_in(false)?, tempfile::tempdir()?);
        let pinned = ExportOptions::new()
            .dim("time", self.steps)
            .dim("batch", self.batch);
        model.export(folder.path().join("model.onnx"), &pinned)?;
        arrays::write_npz(folder.path().join("inputs.npz"), inputs.iter())?;
        arrays::write_npz(folder.path().join("weights.npz"), self.weights()?.iter())?;
        let mut contenders = Contender::on_each(&bench.devices(), &model, &inputs)?;
        // A reverse layer on padded input starts in the padding, and so computes something else.
        let peers = [ORT_CPU, ORT_WEBGPU, TORCH_PACKED, TORCH_PADDED];
        contenders.extend(
            bench
                .peers
                .contenders(&peers[..4 - usize::from(self.stacked)], folder.path()),
        );
        race(bench.arguments.rounds, contenders)
    }
}

pub fn built_in(bench: &mut Bench) -> Result<()> {
    let on_hardware = bench
        .gpu
        .iter()
        .any(|gpu| !gpu.to_string().contains("software driver"));
    let all = [LSTM, GRU].into_iter().flat_map(|gates| {
        standard(gates)
            .into_iter()
            .chain(further(gates, on_hardware))
    });
    let headings = [
        "batch, steps, inputs, hidden",
        "GPU path",
        "ORT WebGPU",
        "ratio",
        "CPU path",
        "ORT CPU",
        "ratio",
    ];
    table(
        "Layers, in milliseconds",
        &[
            &headings[..],
            &[
                "CPU path, of peak",
                "PyTorch packed",
                "PyTorch padded",
                "dispatches",
                "peak MiB",
            ],
        ]
        .concat(),
    );
    let mut done = Vec::new();
    for workload in all.filter(|workload| workload.name().contains(&bench.arguments.only)) {
        let results = workload.race(bench)?;
        let (time, counters) = (|name| number(results.time(name)), results.counters(GPU));
        let pair = |own, peer| [time(own), time(peer), times(results.ratio(own, peer))];
        let rest = [
            percent(
                results
                    .time(CPU)
                    .map(|ms| 1e3 * workload.work() / bench.peak / ms),
            ),
            time(TORCH_PACKED),
            time(TORCH_PADDED),
            results.dispatches(GPU),
            mebibytes(counters.peak_bytes),
        ];
        row(
            &workload.name(),
            pair(GPU, ORT_WEBGPU)
                .into_iter()
                .chain(pair(CPU, ORT_CPU))
                .chain(rest),
        );
        done.push((workload, results));
    }

    table(
        "Geometric means over the five standard workloads",
        &["how many times as fast", "LSTM", "GRU"],
    );
    let of = |workload: &Workload| {
        done.iter()
            .find(|(own, _)| own == workload)
            .map(|(_, results)| results)
    };
    let mean = |gates, own, peer, only_ragged: bool| {
        geometric_mean(
            standard(gates)
                .iter()
                .filter(|w| w.ragged || !only_ragged)
                .map(|w| of(w)?.ratio(own, peer)),
        )
    };
    let mut comparisons = vec![
        ("GPU path against ORT WebGPU", GPU, ORT_WEBGPU),
        ("CPU path against ORT CPU", CPU, ORT_CPU),
    ];
    comparisons.extend(
        on_hardware
            .then_some([
                ("GPU path against PyTorch packed", GPU, TORCH_PACKED),
                ("GPU path against PyTorch padded", GPU, TORCH_PADDED),
            ])
            .into_iter()
            .flatten(),
    );
    for (title, own, peer) in comparisons {
        row(
            title,
            [LSTM, GRU].map(|gates| times(mean(gates, own, peer, false))),
        );
        row(
            "the same, on the two ragged ones",
            [LSTM, GRU].map(|gates| times(mean(gates, own, peer, true))),
        );
        bench
            .ratios
            .extend(done.iter().filter_map(|(workload, results)| {
                Some((title.into(), workload.name(), results.ratio(own, peer)?))
            }));
    }
    let share =
        |gates| Some(of(&standard(gates)[4])?.time(GPU)? / of(&standard(gates)[3])?.time(GPU)?);
    row(
        "GPU path's time on the largest, ragged over full",
        [LSTM, GRU].map(|gates| number(share(gates))),
    );
    Ok(())
}

pub fn custom(bench: &mut Bench) -> Result<()> {
    let Some(gpu) = &bench.gpu else { return Ok(()) };
    table(
        "An LSTM written as a loop and batched, GPU path, in milliseconds",
        &[
            "workload",
            "by hand",
            "built in",
            "times the cost",
            "dispatches per step",
        ],
    );
    let mut slowdowns = Vec::new();
    for workload in standard(LSTM)
        .into_iter()
        .filter(|workload| workload.batch > 1 && workload.name().contains(&bench.arguments.only))
    {
        let ((own, own_inputs), (layer, inputs)) = (workload.by_hand()?, workload.built_in(true)?);
        let longer = Workload {
            steps: 2 * workload.steps,
            ..workload
        }
        .by_hand()?
        .1;
        let more = Contender::unspool("longer", &own, gpu, &longer)?
            .counters
            .dispatches;
        let contenders = vec![
            Contender::unspool("hand", &own, gpu, &own_inputs)?,
            Contender::unspool("layer", &layer, gpu, &inputs)?,
        ];
        let results = race(bench.arguments.rounds, contenders)?;
        let per_step = (more - results.counters("hand").dispatches) as f64 / workload.steps as f64;
        slowdowns.push(results.ratio("layer", "hand"));
        row(
            &workload.name(),
            [
                number(results.time("hand")),
                number(results.time("layer")),
                times(results.ratio("layer", "hand")),
                format!("{per_step:.2}"),
            ],
        );
        bench
            .ratios
            .extend(results.ratio("hand", "layer").map(|ratio| {
                (
                    "An LSTM by hand against the built-in one".into(),
                    workload.name(),
                    ratio,
                )
            }));
    }
    row(
        "geometric mean",
        [
            String::new(),
            String::new(),
            times(geometric_mean(slowdowns.into_iter())),
            String::new(),
        ],
    );
    Ok(())
}
