//! Whole models and custom cells on lists of uneven examples, through `Session::run_sequences`.

use anyhow::Result;
use unspool::{Device, ExportOptions, Model, NamedTensors, Session, Tensor, arrays};

use crate::Bench;
use crate::networks::{self, Network};
use crate::peers::ORT_CPU;
use crate::race::{CPU, Contender, GPU, Results, race, timer};
use crate::random::Random;
use crate::report::{geometric_mean, mebibytes, number, percent, row, table, times};

pub fn numbered(tensors: impl Iterator<Item = Tensor>) -> NamedTensors {
    let named = |(index, tensor): (usize, Tensor)| (index.to_string(), tensor);
    tensors.enumerate().map(named).collect()
}

pub fn contender(
    name: &'static str,
    model: &Model,
    device: &Device,
    examples: Vec<Tensor>,
) -> Result<Contender<'static>> {
    let mut session = Session::new(model, device)?;
    let results = session.run_sequences(&examples)?;
    Ok(Contender {
        name,
        outputs: numbered(results.iter().map(|result| result["output"].clone())),
        counters: session.counters(),
        note: String::new(),
        timer: timer(move || session.run_sequences(&examples)),
    })
}

/// Those of the networks that the command line asks for.
fn chosen(bench: &Bench, all: &[fn() -> Result<Network>]) -> Result<Vec<Network>> {
    let mut networks = all.iter().map(|make| make()).collect::<Result<Vec<_>>>()?;
    networks.retain(|network| network.name.contains(&bench.arguments.only));
    Ok(networks)
}

/// A count or a length, as `--shrink` leaves it.
fn shrunk(bench: &Bench, size: usize) -> usize {
    size.div_ceil(bench.arguments.shrink.get())
}

pub fn lengths(bench: &Bench, network: &Network, count: usize) -> Vec<usize> {
    /// The CRNN's pooling needs a few columns.
    const SHORTEST: usize = 4;
    let (median, deviation) = network.lengths;
    let mut random = Random::new(2);
    let length = |_| shrunk(bench, random.log_normal(median, deviation)).max(SHORTEST);
    (0..shrunk(bench, count)).map(length).collect()
}

/// Races Unspool on `devices` and ONNX Runtime, which gets the fastest of its ways to run a list.
fn race_the_peer(
    bench: &Bench,
    network: &Network,
    lengths: &[usize],
    devices: &[(&'static str, Device)],
) -> Result<Results> {
    let examples = network.examples_of(lengths)?;
    let folder = tempfile::tempdir()?;
    let path = |name| folder.path().join(name);
    let options = ExportOptions::new();
    network.one.export(path("model.onnx"), &options)?;
    network.padded.export(path("padded.onnx"), &options)?;
    let inputs = numbered(examples.iter().cloned());
    arrays::write_npz(path("inputs.npz"), inputs.iter())?;

    let model = network.batched()?;
    let own =
        |(name, device): &(&'static str, Device)| contender(name, &model, device, examples.clone());
    let mut contenders: Vec<Contender> = devices.iter().map(own).collect::<Result<_>>()?;
    contenders.extend(bench.peers.contenders(&[ORT_CPU], folder.path()));
    race(bench.arguments.rounds, contenders)
}

/// Prints a table of the CPU path against ONNX Runtime. `measure` races one network on some lengths,
/// and gives the cells under `gpu_headings` too.
fn compare(
    bench: &mut Bench,
    title: &str,
    networks: &[Network],
    gpu_headings: [&str; 2],
    measure: impl Fn(&Bench, &Network, &[usize]) -> Result<(Results, [String; 2])>,
) -> Result<()> {
    let headings = [
        "model",
        "examples",
        "steps",
        "longest",
        "CPU path",
        "of peak",
        "ORT CPU",
        "of peak",
        "ORT's best way",
        "ratio",
    ];
    let headings = [&headings[..], &gpu_headings].concat();
    table(&format!("{title}, in milliseconds"), &headings);
    let mut ratios = Vec::new();
    for network in networks {
        let lengths = lengths(bench, network, network.examples);
        let (results, gpu_cells) = measure(bench, network, &lengths)?;
        let steps: usize = lengths.iter().sum();
        let longest = lengths.iter().copied().max().unwrap_or(0);
        let least_ms = 1e3 * (steps * network.work_per_step) as f64 / bench.peak;
        let timing = |name| {
            let time = results.time(name);
            [number(time), percent(time.map(|ms| least_ms / ms))]
        };
        let ratio = results.ratio(CPU, ORT_CPU);
        let sizes = [lengths.len(), steps, longest].map(|size| size.to_string());
        let verdict = [results.note(ORT_CPU).into(), times(ratio)];
        let cells = [timing(CPU), timing(ORT_CPU), verdict, gpu_cells];
        row(network.name, sizes.into_iter().chain(cells.concat()));
        let comparison = format!("{title}: CPU path against ORT CPU");
        let bar = ratio.map(|ratio| (comparison, network.name.into(), ratio));
        bench.ratios.extend(bar);
        ratios.push(ratio);
    }
    let mean = times(geometric_mean(ratios.into_iter()));
    println!("\nThe geometric mean of the ratios is {mean}.");
    Ok(())
}

/// The headings of what [`on_all_devices`] gives.
const ON_GPU: [&str; 2] = ["GPU path", "dispatches"];

fn on_all_devices(
    bench: &Bench,
    network: &Network,
    lengths: &[usize],
) -> Result<(Results, [String; 2])> {
    let results = race_the_peer(bench, network, lengths, &bench.devices())?;
    let gpu_cells = [number(results.time(GPU)), results.dispatches(GPU)];
    Ok((results, gpu_cells))
}

pub fn whole_models(bench: &mut Bench) -> Result<()> {
    let networks = chosen(bench, &[networks::tagger, networks::speech, networks::crnn])?;
    compare(bench, "Whole models", &networks, ON_GPU, on_all_devices)
}

/// How many more dispatches each further step of the longest example takes.
fn dispatches_per_step(network: &Network, gpu: &Device, lengths: &[usize]) -> Result<String> {
    let mut session = Session::new(&network.batched()?, gpu)?;
    let mut count = |factor: usize| -> Result<u64> {
        let lengths: Vec<_> = lengths.iter().map(|length| factor * length).collect();
        session.run_sequences(&network.examples_of(&lengths)?)?;
        Ok(session.counters().dispatches)
    };
    // The first call also prepares the weights.
    count(1)?;
    let once = count(1)?;
    let further = count(2)? as f64 - once as f64;
    let per_step = further / lengths.iter().copied().max().unwrap_or(1) as f64;
    Ok(format!("{per_step:.2}"))
}

pub fn cells(bench: &mut Bench) -> Result<()> {
    let all = [
        networks::normalised_lstm,
        networks::min_gru,
        networks::selective_scan,
    ];
    let networks = chosen(bench, &all)?;
    let measure = |bench: &Bench, network: &Network, lengths: &[usize]| {
        let results = race_the_peer(bench, network, lengths, &bench.devices())?;
        let per_step = match &bench.gpu {
            Some(gpu) => dispatches_per_step(network, gpu, lengths)?,
            None => "-".into(),
        };
        let gpu_cells = [number(results.time(GPU)), per_step];
        Ok((results, gpu_cells))
    };
    let headings = ["GPU path", "dispatches for each step"];
    compare(
        bench,
        "Cells written as scans",
        &networks,
        headings,
        measure,
    )
}

pub fn more_cells(bench: &mut Bench) -> Result<()> {
    let networks = chosen(
        bench,
        &[networks::sru, networks::delta_net, networks::conv_lstm],
    )?;
    compare(
        bench,
        "More cells, on a few long examples",
        &networks,
        ON_GPU,
        on_all_devices,
    )
}

/// Prints how many times the time and the memory of the first of `jobs` each other one takes, for a
/// built-in layer and for a scan, on each device.
fn relative_costs(
    bench: &Bench,
    jobs: impl Fn(&Network) -> Vec<(&'static str, Vec<usize>)>,
) -> Result<()> {
    for network in chosen(bench, &[networks::tagger, networks::normalised_lstm])? {
        let model = network.batched()?;
        let jobs = jobs(&network);
        for (path, device) in bench.devices() {
            let job = |(name, lengths): &(&'static str, Vec<usize>)| {
                Ok(Contender {
                    // The jobs differ, so there are no results to compare.
                    outputs: NamedTensors::default(),
                    ..contender(name, &model, &device, network.examples_of(lengths)?)?
                })
            };
            let contenders = jobs.iter().map(job).collect::<Result<_>>()?;
            let results = race(bench.arguments.rounds, contenders)?;
            let base = jobs[0].0;
            let bytes = |name| results.counters(name).peak_bytes;
            let mut cells = vec![number(results.time(base)), mebibytes(bytes(base))];
            for (name, _) in &jobs[1..] {
                cells.push(times(results.ratio(base, name)));
                cells.push(times(Some(bytes(name) as f64 / bytes(base) as f64)));
            }
            row(&format!("{}, {path} path", network.name), cells);
        }
    }
    Ok(())
}

pub fn skew(bench: &Bench) -> Result<()> {
    const SHORT: usize = 8;
    const EVEN: usize = 13;
    let count = shrunk(bench, 200);
    let long = SHORT + count * (EVEN - SHORT);
    let mut skewed = vec![SHORT; count];
    skewed[count / 2] = long;
    table(
        &format!(
            "One sequence of {long} steps among {} of {SHORT}: times the cost of {count} of {EVEN}",
            count - 1
        ),
        &["model", "even: ms", "even: MiB", "time", "memory"],
    );
    relative_costs(bench, |_| {
        vec![("even", vec![EVEN; count]), ("skewed", skewed.clone())]
    })
}

pub fn scaling(bench: &Bench) -> Result<()> {
    const EXAMPLES: usize = 32;
    table(
        "Ten times the examples, or their lengths: times the cost",
        &[
            "model",
            "base: ms",
            "base: MiB",
            "examples: time",
            "examples: memory",
            "lengths: time",
            "lengths: memory",
        ],
    );
    relative_costs(bench, |network| {
        let base = lengths(bench, network, EXAMPLES);
        let more = base.repeat(10);
        let longer = base.iter().map(|length| 10 * length).collect();
        vec![("base", base), ("examples", more), ("lengths", longer)]
    })
}
