//! Built-in LSTM and GRU layers, and an LSTM written by hand.

use anyhow::Result;
use unspool::nn::{LstmCell, Recurrent, RecurrentState};
use unspool::{
    Batching, DType, Device, ExportOptions, Model, NamedTensors, Tensor, Weights, arrays, axes,
};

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
        let prefix = if stacked { "2 x bi" } else { "" };
        let cell = if gates == LSTM { "LSTM" } else { "GRU" };
        let suffix = if ragged { " ragged" } else { "" };
        format!("{prefix}{cell} {batch},{steps},{features},{hidden}{suffix}")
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
        let (model, inputs) = self.built_in(false)?;
        let folder = tempfile::tempdir()?;
        let pinned = ExportOptions::new()
            .dim("time", self.steps)
            .dim("batch", self.batch);
        model.export(folder.path().join("model.onnx"), &pinned)?;
        arrays::write_npz(folder.path().join("inputs.npz"), inputs.iter())?;
        arrays::write_npz(folder.path().join("weights.npz"), self.weights()?.iter())?;
        let mut contenders = Contender::on_each(&bench.devices(), &model, &inputs)?;
        let mut peers = vec![ORT_CPU, ORT_WEBGPU, TORCH_PACKED];
        // A reverse layer on padded input starts in the padding, and so computes something else.
        if !self.stacked {
            peers.push(TORCH_PADDED);
        }
        contenders.extend(bench.peers.contenders(&peers, folder.path()));
        race(bench.arguments.rounds, contenders)
    }
}

pub fn built_in(bench: &mut Bench) -> Result<()> {
    let on_hardware = bench
        .gpu
        .iter()
        .any(|gpu| !gpu.to_string().contains("software driver"));
    let raced = race_layers(bench, on_hardware)?;
    summarise(bench, &raced, on_hardware);
    Ok(())
}

/// Prints a row for each workload that the command line asks for.
fn race_layers(bench: &Bench, on_hardware: bool) -> Result<Vec<(Workload, Results)>> {
    let mut workloads = Vec::new();
    for gates in [LSTM, GRU] {
        workloads.extend(standard(gates));
        workloads.extend(further(gates, on_hardware));
    }
    workloads.retain(|workload| workload.name().contains(&bench.arguments.only));
    let headings = [
        "batch, steps, inputs, hidden",
        "GPU path",
        "ORT WebGPU",
        "ratio",
        "CPU path",
        "ORT CPU",
        "ratio",
        "CPU path, of peak",
        "PyTorch packed",
        "PyTorch padded",
        "dispatches",
        "peak MiB",
    ];
    table("Layers, in milliseconds", &headings);
    let mut raced = Vec::new();
    for workload in workloads {
        let results = workload.race(bench)?;
        let time = |name| number(results.time(name));
        let least_ms = 1e3 * workload.work() / bench.peak;
        let cells = [
            time(GPU),
            time(ORT_WEBGPU),
            times(results.ratio(GPU, ORT_WEBGPU)),
            time(CPU),
            time(ORT_CPU),
            times(results.ratio(CPU, ORT_CPU)),
            percent(results.time(CPU).map(|ms| least_ms / ms)),
            time(TORCH_PACKED),
            time(TORCH_PADDED),
            results.dispatches(GPU),
            mebibytes(results.counters(GPU).peak_bytes),
        ];
        row(&workload.name(), cells);
        raced.push((workload, results));
    }
    Ok(raced)
}

/// Prints the means over the standard workloads, and gives the chart every workload's ratios.
fn summarise(bench: &mut Bench, raced: &[(Workload, Results)], on_hardware: bool) {
    table(
        "Geometric means over the five standard workloads",
        &["how many times as fast", "LSTM", "GRU"],
    );
    let results_of = |workload: Workload| {
        let (_, results) = raced.iter().find(|(own, _)| *own == workload)?;
        Some(results)
    };
    let mut comparisons = vec![
        ("GPU path against ORT WebGPU", GPU, ORT_WEBGPU),
        ("CPU path against ORT CPU", CPU, ORT_CPU),
    ];
    if on_hardware {
        comparisons.push(("GPU path against PyTorch packed", GPU, TORCH_PACKED));
        comparisons.push(("GPU path against PyTorch padded", GPU, TORCH_PADDED));
    }
    for (title, own, peer) in comparisons {
        let mean = |gates, counts: fn(&Workload) -> bool| {
            let workloads = standard(gates).into_iter().filter(counts);
            let ratios = workloads.map(|workload| results_of(workload)?.ratio(own, peer));
            times(geometric_mean(ratios))
        };
        row(title, [LSTM, GRU].map(|gates| mean(gates, |_| true)));
        let on_ragged = [LSTM, GRU].map(|gates| mean(gates, |workload| workload.ragged));
        row("the same, on the two ragged ones", on_ragged);
        for (workload, results) in raced {
            if let Some(ratio) = results.ratio(own, peer) {
                bench.ratios.push((title.into(), workload.name(), ratio));
            }
        }
    }
    let ragged_over_full = |gates| {
        let [.., full, ragged] = standard(gates);
        Some(results_of(ragged)?.time(GPU)? / results_of(full)?.time(GPU)?)
    };
    row(
        "GPU path's time on the largest, ragged over full",
        [LSTM, GRU].map(|gates| number(ragged_over_full(gates))),
    );
}

/// Races the LSTM by hand against the layer. Also gives the dispatches that each further step takes it.
fn race_by_hand(bench: &Bench, gpu: &Device, workload: Workload) -> Result<(Results, f64)> {
    let (by_hand, hand_inputs) = workload.by_hand()?;
    let (layer, layer_inputs) = workload.built_in(true)?;
    let twice_as_long = Workload {
        steps: 2 * workload.steps,
        ..workload
    };
    let (_, longer_inputs) = twice_as_long.by_hand()?;
    let longer = Contender::unspool("longer", &by_hand, gpu, &longer_inputs)?
        .counters
        .dispatches;
    let contenders = vec![
        Contender::unspool("hand", &by_hand, gpu, &hand_inputs)?,
        Contender::unspool("layer", &layer, gpu, &layer_inputs)?,
    ];
    let results = race(bench.arguments.rounds, contenders)?;
    let further = longer - results.counters("hand").dispatches;
    Ok((results, further as f64 / workload.steps as f64))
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
    for workload in standard(LSTM) {
        if workload.batch == 1 || !workload.name().contains(&bench.arguments.only) {
            continue;
        }
        let (results, dispatches_per_step) = race_by_hand(bench, gpu, workload)?;
        let slowdown = results.ratio("layer", "hand");
        let cells = [
            number(results.time("hand")),
            number(results.time("layer")),
            times(slowdown),
            format!("{dispatches_per_step:.2}"),
        ];
        row(&workload.name(), cells);
        slowdowns.push(slowdown);
        if let Some(ratio) = results.ratio("hand", "layer") {
            let comparison = "An LSTM by hand against the built-in one".into();
            bench.ratios.push((comparison, workload.name(), ratio));
        }
    }
    let mean = times(geometric_mean(slowdowns.into_iter()));
    row("geometric mean", ["", "", &mean, ""].map(String::from));
    Ok(())
}
