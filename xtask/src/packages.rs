//! Builds and runs Unspool outside the checkout, in each of the ways that users get it.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::{cargo, output, run};

const UNPUBLISHED: &str = "--exclude unspool-python --exclude unspool-web --exclude unspool-tests --exclude unspool-benches --exclude xtask";

const PROGRAM: &str = r#"
use unspool::{DType, Device, Model, Session, Tensor};

fn main() -> unspool::Result<()> {
    let model = Model::build(|g| g.output("y", g.input("x", DType::F32, ["n"]).sum(0)))?;
    let outputs = Session::new(&model, &Device::auto()?)?.run([("x", Tensor::from([1.0_f32, 2.0]))])?;
    assert_eq!(outputs["y"].as_slice::<f32>()?, [3.0]);
    Ok(())
}
"#;

/// Builds into the checkout's folder and as the tests do, so that most dependencies are not compiled again.
fn cargo_in(folder: &Path, words: &str) -> Result<Command> {
    let mut command = cargo(words);
    command
        .env("CARGO_TARGET_DIR", std::path::absolute("target")?)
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

pub fn check_installs() -> Result<()> {
    let (checkout, outside) = (std::env::current_dir()?, tempfile::tempdir()?);

    eprintln!("Checking `cargo install --git`, on the latest commit.");
    let (url, installed) = (
        format!("file://{}", checkout.display()),
        outside.path().join("installed"),
    );
    let mut install = cargo_in(
        outside.path(),
        "install --quiet --locked --debug unspool --git",
    )?;
    run(install.arg(&url).arg("--root").arg(&installed))?;
    run(Command::new(installed.join("bin/unspool"))
        .arg("demo")
        .current_dir(outside.path()))?;

    for (kind, source) in [
        (
            "path",
            checkout.join("crates/unspool").display().to_string(),
        ),
        ("git", url),
    ] {
        eprintln!("Checking a {kind} dependency without the default features.");
        let user = outside.path().join(kind);
        fs::create_dir_all(user.join("src"))?;
        let dependency = format!("unspool = {{ {kind} = {source:?}, default-features = false }}");
        fs::write(
            user.join("Cargo.toml"),
            format!(
                "[package]\nname = \"user\"\nedition = \"2024\"\n[dependencies]\n{dependency}\n"
            ),
        )?;
        fs::write(user.join("src/main.rs"), PROGRAM)?;
        fs::copy("Cargo.lock", user.join("Cargo.lock"))?;
        run(&mut cargo_in(&user, "run --quiet")?)?;
        let tree = output(&mut cargo_in(&user, "tree --prefix none --edges normal")?)?;
        let unwanted = tree.lines().find(|line| {
            ["clap ", "indicatif ", "ort "]
                .iter()
                .any(|name| line.starts_with(name))
        });
        ensure!(
            unwanted.is_none(),
            "the library alone should not depend on {}",
            unwanted.unwrap_or_default()
        );
    }
    Ok(())
}
