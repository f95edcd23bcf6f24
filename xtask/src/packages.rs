//! Builds and runs Unspool outside the checkout, in each of the ways that users get it.

use std::fs;
use std::path::{Path, absolute};
use std::process::Command;

use anyhow::{Result, ensure};

use crate::setup::{PYTHON, pip_install};
use crate::{cargo, output, run};

const UNPUBLISHED: &str = "--exclude unspool-python --exclude unspool-web --exclude unspool-tests --exclude unspool-benches --exclude xtask";

/// The main job: a PyTorch LSTM, whose file is the argument, on sequences of different lengths.
const PROGRAM: &str = r#"
use unspool::{DType, Device, ExportOptions, Model, Session, Tensor};

fn main() -> unspool::Result<()> {
    let model = Model::load(std::env::args().nth(1).unwrap())?;
    let sequences = [Tensor::zeros(DType::F32, [30, 4])?, Tensor::zeros(DType::F32, [7, 4])?];
    let results = Session::new(&model, &Device::gpu()?)?.run_sequences(&sequences)?;
    let [long, short] = [0, 1].map(|index| results[index]["output"].to_vec::<f32>());
    assert_eq!(short.len(), 7 * 8);
    assert!(long.iter().all(|value| value.is_finite()) && short.iter().any(|&value| value != 0.0));
    model.export("lstm.onnx", &ExportOptions::new())
}
"#;

/// The same in Python, with the export as the check.
const SCRIPT: &str = r#"
import sys, numpy as np, unspool

model = unspool.load(sys.argv[1])
results = list(unspool.Session(model, device="gpu").map([np.ones((30, 4)), np.ones((7, 4))]))
model.export("lstm.onnx")
alone = unspool.Session(unspool.load("lstm.onnx"), device="cpu").run(input=np.ones((7, 1, 4)), lengths=[7])
np.testing.assert_allclose(results[1]["output"], alone["output"][:, 0], atol=1e-5)
"#;

const MODEL: &str = "tests/data/lstm.safetensors";

/// Builds into the checkout's folder and as the tests do, so that most dependencies are not compiled again.
fn cargo_in(folder: &Path, words: &str) -> Result<Command> {
    let mut command = cargo(words);
    command
        .env("CARGO_TARGET_DIR", absolute("target")?)
        .env("CARGO_PROFILE_DEV_DEBUG", "false");
    command.current_dir(folder);
    Ok(command)
}

pub fn check_packaged_crates() -> Result<()> {
    let (checkout, outside) = (std::env::current_dir()?, tempfile::tempdir()?);
    run(&mut cargo_in(
        &checkout,
        &format!("package --quiet --workspace --allow-dirty --no-verify {UNPUBLISHED}"),
    )?)?;
    let (unpacked, mut patches) = (outside.path(), String::new());
    let suffix = format!("-{}.crate", env!("CARGO_PKG_VERSION"));
    for entry in fs::read_dir(checkout.join("target/package"))? {
        let (file, path) = entry.map(|entry| {
            (
                entry.file_name().to_string_lossy().into_owned(),
                entry.path(),
            )
        })?;
        let Some(name) = file.strip_suffix(&suffix) else {
            continue;
        };
        run(Command::new("tar")
            .arg("-xzf")
            .arg(path)
            .arg("--touch")
            .current_dir(unpacked))?;
        patches += &format!(
            "{name} = {{ path = \"{}\" }}\n",
            file.trim_end_matches(".crate")
        );
    }
    fs::write(
        unpacked.join("Cargo.toml"),
        format!(
            "[workspace]\nresolver = \"3\"\nmembers = [\"unspool*\"]\n[patch.crates-io]\n{patches}"
        ),
    )?;
    fs::copy("Cargo.lock", unpacked.join("Cargo.lock"))?;
    run(&mut cargo_in(
        unpacked,
        "run --quiet --bin unspool -- demo",
    )?)
}

/// All but the path dependency use the latest commit.
pub fn check_installs() -> Result<()> {
    let outside = tempfile::tempdir()?;
    let url = format!("file://{}", std::env::current_dir()?.display());
    let path = absolute("crates/unspool")?.display().to_string();
    check_command(outside.path(), &url)?;
    check_dependency(outside.path(), "path", &path)?;
    check_dependency(outside.path(), "git", &url)?;
    check_wheel(outside.path(), &url)
}

fn check_command(outside: &Path, url: &str) -> Result<()> {
    eprintln!("Checking `cargo install --git`.");
    let installed = outside.join("installed");
    let mut install = cargo_in(outside, "install --quiet --locked --debug unspool --git")?;
    run(install.arg(url).arg("--root").arg(&installed))?;
    run(Command::new(installed.join("bin/unspool"))
        .arg("demo")
        .current_dir(outside))
}

fn check_dependency(outside: &Path, kind: &str, source: &str) -> Result<()> {
    eprintln!("Checking a {kind} dependency without the default features.");
    let user = outside.join(kind);
    fs::create_dir_all(user.join("src"))?;
    let dependency = format!("unspool = {{ {kind} = {source:?}, default-features = false }}");
    fs::write(
        user.join("Cargo.toml"),
        format!("[package]\nname = \"user\"\nedition = \"2024\"\n[dependencies]\n{dependency}\n"),
    )?;
    fs::write(user.join("src/main.rs"), PROGRAM)?;
    fs::copy("Cargo.lock", user.join("Cargo.lock"))?;
    run(cargo_in(&user, "run --quiet")?.arg(absolute(MODEL)?))?;

    let tree = output(&mut cargo_in(&user, "tree --prefix none --edges normal")?)?;
    for unwanted in ["clap ", "indicatif ", "ort "] {
        ensure!(
            !tree.lines().any(|line| line.starts_with(unwanted)),
            "the library alone should not depend on {unwanted}"
        );
    }
    Ok(())
}

fn check_wheel(outside: &Path, url: &str) -> Result<()> {
    eprintln!("Checking `pip install git+URL`.");
    let installed = outside.join("site");
    run(pip_install(Path::new(PYTHON), &installed)
        .arg(format!("git+{url}"))
        .env("CARGO_TARGET_DIR", absolute("target")?))?;
    run(Command::new(PYTHON)
        .args(["-c", SCRIPT])
        .arg(absolute(MODEL)?)
        .env("PYTHONPATH", &installed)
        .current_dir(outside))
}
