//! A Rust for other targets than this machine's.

use std::ffi::OsString;
use std::path::{Path, absolute};
use std::process::Command;

use anyhow::{Context, Result};

use crate::setup::{cached, conda_create};
use crate::{output, run};

pub const WASM: &str = "wasm32-unknown-unknown";
pub const MACOS: &str = "aarch64-apple-darwin";
pub const WINDOWS: &str = "x86_64-pc-windows-msvc";

/// The oldest that the workspace supports, so that is checked too.
const CONDA_RUST: &str = "1.94.0";

fn ask_rustc(words: &[&str]) -> Result<String> {
    let answer = output(Command::new("rustc").arg("--print").args(words))?;
    Ok(answer.trim().into())
}

/// Where to look for a Rust that has `target`: the system's, or else conda-forge's.
fn path_with_rust_for(target: &str) -> Result<OsString> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    if Path::new(&ask_rustc(&["target-libdir", "--target", target])?).exists() {
        return Ok(path);
    }
    let host = ask_rustc(&["host-tuple"])?;
    let mut packages = vec![format!("rust={CONDA_RUST}")];
    for target in [&host, WASM, MACOS, WINDOWS] {
        packages.push(format!("rust-std-{target}={CONDA_RUST}"));
    }
    let folder = absolute("target/cross-rust")?;
    cached(&folder, &packages.join(" "), || {
        eprintln!("Installing Rust {CONDA_RUST} for other targets under target/cross-rust.");
        run(conda_create(&folder).arg("--no-deps").args(&packages))
            .with_context(|| format!("run `rustup target add {target}`, or install micromamba"))
    })?;
    let folders = [folder.join("bin")]
        .into_iter()
        .chain(std::env::split_paths(&path));
    Ok(std::env::join_paths(folders)?)
}

/// It builds in a folder of its own, since it may be another compiler's.
pub fn cargo(verb: &str, target: &str) -> Result<Command> {
    let mut command = Command::new("cargo");
    command
        .env("PATH", path_with_rust_for(target)?)
        .env("CARGO_TARGET_DIR", "target/cross")
        .args([verb, "--locked", "--target", target]);
    Ok(command)
}
