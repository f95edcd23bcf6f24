//! Builds the Python package's wheel, installs it outside the checkout, and runs its tests.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::run;
use crate::setup::{PYTHON, cached, conda_create, pip_install};

const PYTORCH: &str = "pytorch-cpu=2.13";
const MATURIN: &str = "maturin==1.17.1";
const TESTS: &str = "crates/python/tests";

/// `TORCH_PYTHON`, or else conda-forge's build for the CPU, since PyPI's brings gigabytes of CUDA.
fn python_with_pytorch() -> Result<PathBuf> {
    if let Some(own) = std::env::var_os("TORCH_PYTHON") {
        return Ok(own.into());
    }
    let folder = std::path::absolute("target/pytorch")?;
    cached(&folder, PYTORCH, || {
        eprintln!("Installing {PYTORCH} under target/pytorch.");
        run(conda_create(&folder).args(["python=3.11", "pip", PYTORCH]))
            .context("install micromamba, or set TORCH_PYTHON to a Python that has PyTorch")
    })?;
    Ok(folder.join("bin/python"))
}

/// The folder under `target/` that has the wheels of a file of requirements.
fn wheels(python: &Path, requirements: &str, options: &[&str]) -> Result<PathBuf> {
    let file = format!("{TESTS}/{requirements}.txt");
    let folder = std::path::absolute(format!("target/python-test-{requirements}"))?;
    cached(&folder, &std::fs::read_to_string(&file)?, || {
        run(pip_install(python, &folder)
            .args(options)
            .args(["--requirement", &file]))
    })?;
    Ok(folder)
}

/// Builds the wheel, and installs it in `folder`.
fn install(python: &Path, folder: &Path, build_options: &[&str]) -> Result<()> {
    let maturin = std::path::absolute("target/maturin-tool")?;
    cached(&maturin, MATURIN, || {
        run(pip_install(python, &maturin).arg(MATURIN))
    })?;
    let built = tempfile::tempdir()?;
    let mut build = Command::new(maturin.join("bin/maturin"));
    run(build
        .args(["build", "--locked", "--out"])
        .arg(built.path())
        .args(build_options))?;
    let wheel = built
        .path()
        .read_dir()?
        .next()
        .context("maturin built no wheel")??;
    run(pip_install(python, folder)
        .args(["--no-deps", "--upgrade"])
        .arg(wheel.path()))
}

/// The tests need a GPU adapter, which `cargo xtask test` installs.
pub fn test(arguments: &[String]) -> Result<()> {
    let (python, installed) = (python_with_pytorch()?, tempfile::tempdir()?);
    let features = ["--features", "bindings,like-the-tests"];
    install(&python, installed.path(), &features)?;
    let folders = [
        installed.path().into(),
        wheels(&python, "requirements", &[])?,
        wheels(
            &python,
            "clients",
            &["--no-deps", "--ignore-requires-python"],
        )?,
    ];
    let mut pytest = Command::new(python);
    pytest
        .env("PYTHONPATH", std::env::join_paths(folders)?)
        .env("OMP_NUM_THREADS", "1");
    run(pytest.args(["-m", "pytest"]).args(arguments))
}

/// The folders that give the system's Python an optimised build of the package, and Dask.
pub fn for_benchmark() -> Result<[PathBuf; 2]> {
    let (python, folder) = (
        Path::new(PYTHON),
        std::path::absolute("target/python-package")?,
    );
    install(python, &folder, &["--release"])?;
    Ok([folder, wheels(python, "requirements", &[])?])
}
