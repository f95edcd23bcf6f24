//! A folder that runs the GPU tests and the benchmark on a host that has no Rust and no network.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::{EXAMPLE_MODELS, build, run, setup};

const FOLDER: &str = "target/bundle";
const MAX_BYTES: u64 = 40_000_000;

pub fn write() -> Result<()> {
    let folder = Path::new(FOLDER);
    setup::Python::install()?.fetch(&EXAMPLE_MODELS)?;
    let mut written = vec![folder.join("run")];
    for model in EXAMPLE_MODELS {
        fs::create_dir_all(folder.join("models").join(model))?;
        for file in fs::read_dir(Path::new("target/published").join(model))? {
            let (name, path) = file.map(|file| (file.file_name(), file.path()))?;
            written.push(folder.join("models").join(model).join(name));
            fs::copy(path, &written[written.len() - 1])?;
        }
    }
    fs::copy("xtask/bundle-run.sh", &written[0])?;
    // One command builds all three, so that they share their dependencies.
    let programs = tempfile::tempdir()?;
    for (target, name) in [
        ("unspool", "unspool"),
        ("unspool-benches", "bench"),
        ("suite", "tests"),
    ] {
        let executable = build(
            "build --profile small --workspace --bins --test suite",
            target,
        )?;
        run(Command::new("strip")
            .arg(executable)
            .arg("-o")
            .arg(programs.path().join(name)))?;
    }
    let archive = folder.join("programs.tar.gz");
    run(Command::new("tar")
        .arg("-czf")
        .arg(&archive)
        .arg("-C")
        .arg(programs.path())
        .args(["unspool", "bench", "tests"]))?;
    written.push(archive);
    let bytes = written
        .iter()
        .map(|path| Ok(path.metadata()?.len()))
        .sum::<Result<u64>>()?;
    ensure!(
        bytes < MAX_BYTES,
        "the bundle has {bytes} bytes, and must stay under {MAX_BYTES}"
    );
    println!(
        "{FOLDER} holds {:.1} MB. Copy it to the GPU host and start its `run`.",
        bytes as f64 / 1e6
    );
    Ok(())
}
