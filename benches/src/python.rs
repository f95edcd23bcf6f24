//! What the Python package adds to a call, and how it scales over Dask's workers.

use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use unspool::{Device, ExportOptions, Model, NamedTensors, StateDictOptions, Weights, arrays};

use crate::peers::{ORT_CPU, PACKAGE, Peers};
use crate::race::{CPU, race};
use crate::random::Random;
use crate::report::{number, row, table, times};
use crate::{Bench, networks, ragged};

fn save(
    folder: &Path,
    model: &Model,
    options: &ExportOptions,
    inputs: &NamedTensors,
) -> Result<()> {
    model.export(folder.join("model.onnx"), options)?;
    Ok(arrays::write_npz(folder.join("inputs.npz"), inputs.iter())?)
}

/// Times the package against `other`, and prints how many times as long it takes.
fn compare(
    bench: &Bench,
    name: &str,
    contenders: Vec<crate::race::Contender>,
    other: &str,
) -> Result<()> {
    ensure!(
        contenders.len() == 2,
        "the Python package or its peer did not start"
    );
    let results = race(bench.arguments.rounds, contenders)?;
    let [own, others] = [PACKAGE, other].map(|name| number(results.time(name).map(|ms| 1e3 * ms)));
    row(name, [own, others, times(results.ratio(other, PACKAGE))]);
    Ok(())
}

fn one_step(bench: &Bench, peers: &Peers, hidden: usize) -> Result<()> {
    let (folder, mut random) = (tempfile::tempdir()?, Random::new(0));
    let weights = Weights::from_iter(random.recurrent(4, hidden, hidden, 1, 1)?);
    let model = Model::from_state_dict(&weights, &StateDictOptions::new())?;
    let input = |name| Ok((name, random.tensor(&[1, 1, hidden], 1.0)?));
    let inputs = ["input", "h0", "c0"]
        .map(input)
        .into_iter()
        .collect::<Result<_>>()?;
    let options = ExportOptions::new().lengths(false).initial_state(true);
    save(folder.path(), &model, &options, &inputs)?;
    let name = format!("`run`: one step of an LSTM of {hidden}, against ORT's Python API");
    compare(
        bench,
        &name,
        peers.contenders(&[PACKAGE, ORT_CPU], folder.path()),
        ORT_CPU,
    )
}

pub fn run(bench: &Bench) -> Result<()> {
    let peers = Peers::start(&[PACKAGE, ORT_CPU]);
    table(
        "Python, in microseconds",
        &["call", "the package", "the other", "times as long"],
    );
    [16, 128]
        .into_iter()
        .try_for_each(|hidden| one_step(bench, &peers, hidden))?;

    let (folder, tagger) = (tempfile::tempdir()?, networks::tagger()?);
    let examples = tagger.examples_of(&ragged::lengths(bench, &tagger, tagger.examples))?;
    let inputs = ragged::numbered(examples.iter().cloned());
    save(folder.path(), &tagger.one, &ExportOptions::new(), &inputs)?;
    let mut contenders = vec![ragged::contender(
        CPU,
        &tagger.batched()?,
        &Device::cpu(),
        examples,
    )?];
    contenders.extend(peers.contenders(&[PACKAGE], folder.path()));
    compare(bench, "`map`: the tagger, against Rust", contenders, CPU)?;

    table(
        "The tagger on Dask",
        &["workers of one thread", "rows", "seconds", "times as fast"],
    );
    let mut cluster = Command::new("python3");
    cluster
        .args(["-c", include_str!("../python/cluster.py")])
        .arg(folder.path());
    let status = cluster.arg(bench.arguments.shrink.to_string()).status()?;
    ensure!(status.success(), "the Dask job ended with {status}");
    Ok(())
}
