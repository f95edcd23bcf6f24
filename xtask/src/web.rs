//! Builds the npm package and the page, and runs their tests and their benchmark in Chromium.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, absolute};
use std::process::Command;

use anyhow::{Context, Result};

use crate::cross::{self, WASM};
use crate::setup::{PYTHON, Python, apt_install, cached, npm_install};
use crate::{cargo, output, run};

const SOURCE: &str = "crates/web";
/// Where the TypeScript compiler writes. Node.js finds the tools from there.
const COMPILED: &str = "crates/web/build";
const GLUE: &str = "crates/web/library/wasm";
const PACKAGE: &str = "target/web";
const SITE: &str = "target/web-page";

const PEER: &str = "onnxruntime-web@1.31.1";

fn wasm_cargo(verb: &str) -> Result<Command> {
    let mut command = cross::cargo(verb, WASM)?;
    command.args(["--package", "unspool-web"]);
    Ok(command)
}

fn tool(name: &str) -> Result<Command> {
    let modules = absolute(SOURCE)?.join("node_modules");
    cached(
        &modules,
        &fs::read_to_string(format!("{SOURCE}/package-lock.json"))?,
        || {
            run(Command::new("npm")
                .args(["ci", "--silent", "--ignore-scripts"])
                .current_dir(SOURCE))
            .context("the npm package needs Node.js and npm")
        },
    )?;
    let mut command = Command::new(modules.join(".bin").join(name));
    command.current_dir(SOURCE);
    Ok(command)
}

fn remove_folder(folder: impl AsRef<Path>) -> Result<()> {
    if folder.as_ref().exists() {
        fs::remove_dir_all(folder)?;
    }
    Ok(())
}

/// Copies a file or a folder into a folder.
fn copy_into(source: impl AsRef<Path>, folder: impl AsRef<Path>) -> Result<()> {
    let source = source.as_ref();
    fs::create_dir_all(&folder)?;
    let target = folder
        .as_ref()
        .join(source.file_name().context("it has no name")?);
    if source.is_dir() {
        return source
            .read_dir()?
            .try_for_each(|entry| copy_into(entry?.path(), &target));
    }
    fs::copy(source, target).with_context(|| format!("cannot copy {}", source.display()))?;
    Ok(())
}

fn write_models(purpose: &str, folder: impl AsRef<Path>) -> Result<()> {
    let mut python = Command::new(PYTHON);
    python
        .args(["xtask/python/web_models.py", purpose])
        .arg(folder.as_ref());
    run(Python::install()?.for_command(&mut python))
}

fn write_manifest() -> Result<()> {
    let manifest = serde_json::json!({
        "name": "unspool",
        "version": env!("CARGO_PKG_VERSION"),
        "description": "Recurrent networks on WebGPU or wasm SIMD, batched automatically and exported to ONNX",
        "license": env!("CARGO_PKG_LICENSE"),
        "type": "module",
        "types": "./index.d.ts",
        "exports": { ".": "./index.js", "./unspool.wasm": "./wasm/portable.wasm" },
        "sideEffects": false,
    });
    fs::write(format!("{PACKAGE}/package.json"), format!("{manifest:#}\n"))?;
    Ok(())
}

/// Writes the package and the page.
pub fn build() -> Result<()> {
    run(wasm_cargo("build")?.args(["--profile", "web"]))?;
    let wasm = format!("target/cross/{WASM}/web/unspool_web.wasm");
    let bindgen = "run --quiet --locked --package xtask --bin bindgen --features bindgen";
    run(cargo(bindgen).args(["--", &wasm, GLUE]))?;

    [COMPILED, PACKAGE, SITE]
        .into_iter()
        .try_for_each(remove_folder)?;
    run(&mut tool("tsc")?)?;
    let library = format!("{COMPILED}/library");
    copy_into(GLUE, &library)?;
    for entry in Path::new(&library).read_dir()? {
        copy_into(entry?.path(), PACKAGE)?;
    }
    for file in ["LICENSE-APACHE", "LICENSE-MIT"] {
        copy_into(file, PACKAGE)?;
    }
    fs::copy("docs/browser.md", format!("{PACKAGE}/README.md"))?;
    write_manifest()?;

    for part in [library, format!("{COMPILED}/page")] {
        copy_into(part, SITE)?;
    }
    for file in ["index.html", "style.css"] {
        copy_into(format!("{SOURCE}/page/{file}"), SITE)?;
    }
    write_models("page", format!("{SITE}/samples"))?;
    eprintln!("The package is in {PACKAGE}, and the page in {SITE}.");
    Ok(())
}

fn node(script: &str) -> Command {
    let mut command = Command::new("node");
    command.arg(format!("{COMPILED}/{script}"));
    command
}

pub fn serve(port: u16) -> Result<()> {
    run(node("tools/serve.js").args([SITE, &port.to_string()]))
}

/// Installs Debian's, unless `CHROMIUM` names a browser or there is one on the path.
fn chromium() -> Result<OsString> {
    let find = || {
        let path = std::env::var_os("PATH")?;
        let mut candidates = std::env::split_paths(&path).map(|folder| folder.join("chromium"));
        candidates.find(|file| file.exists()).map(OsString::from)
    };
    if let Some(found) = std::env::var_os("CHROMIUM").or_else(find) {
        return Ok(found);
    }
    eprintln!("There is no Chromium, so Debian's is being installed.");
    apt_install("chromium fonts-dejavu-core")
        .context("install Chromium, or set CHROMIUM to a browser")?;
    find().context("there is still no chromium on the path")
}

/// A fresh project that has installed the packed package.
fn fresh_project() -> Result<tempfile::TempDir> {
    let project = tempfile::tempdir()?;
    let npm = |words: &[&str]| {
        output(
            Command::new("npm")
                .args(words)
                .arg("--silent")
                .current_dir(&project),
        )
    };
    fs::write(
        project.path().join("package.json"),
        r#"{ "type": "module" }"#,
    )?;
    let tarball = npm(&["pack", &absolute(PACKAGE)?.to_string_lossy()])?;
    npm(&[
        "install",
        "--offline",
        "--no-audit",
        &format!("./{}", tarball.trim()),
    ])?;
    Ok(project)
}

pub fn test(arguments: &[String]) -> Result<()> {
    build()?;
    run(tool("biome")?.args(["ci", "--error-on-warnings"]))?;
    run(wasm_cargo("clippy")?.args(["--no-deps", "--", "--deny", "warnings"]))?;
    let (project, python) = (fresh_project()?, Python::install()?);
    python.fetch(&["silero-vad"])?;
    python.operator_tests()?;
    write_models("tests", project.path())?;
    let mut tests = Command::new("node");
    tests
        .env("CHROMIUM", chromium()?)
        .env("UNSPOOL_PROJECT", project.path());
    tests
        .args(["--test", "--test-concurrency=1", "--test-reporter=spec"])
        .args(arguments);
    run(tests.args(["package", "page"].map(|name| format!("{COMPILED}/tests/{name}.test.js"))))
}

pub fn benchmark(arguments: &[String]) -> Result<()> {
    build()?;
    let (peer, models) = (Path::new("target/web-peer"), tempfile::tempdir()?);
    cached(peer, PEER, || run(&mut npm_install(PEER, peer)))?;
    write_models("benchmark", models.path())?;
    run(node("benchmark/main.js")
        .env("CHROMIUM", chromium()?)
        .arg(models.path())
        .args(arguments))
}
