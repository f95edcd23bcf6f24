//! Evidence about the hardware kernels on a machine with no GPU, from other compilers and drivers.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::json;

use crate::setup::{apt_get, cached};
use crate::{build, run};

/// Debian's package that holds SwiftShader and a recent validation layer.
const PACKAGE: &str = "chromium-common";
/// The GPU tests that take long and show a driver nothing new: they repeat one dispatch many times,
/// or only translate kernels.
const LEFT_OUT: [&str; 3] = ["cap_on_loops", "gpu::shaders", "random_programs"];
/// The tests of what the host does, whose thousands of dispatches are slow on SwiftShader.
const OF_THE_HOST: [&str; 3] = ["gpu::counters", "gpu::faults", "gpu::slices"];

fn suite() -> Result<Command> {
    let mut command = Command::new(build("test --workspace --test suite --no-run", "suite")?);
    command.current_dir("tests");
    Ok(command)
}

/// Reports what AMD's compiler makes of each kernel, and fails if one spills.
pub fn report_machine_code() -> Result<()> {
    let manifest = format!(
        "/usr/share/vulkan/icd.d/radeon_icd.{}.json",
        std::env::consts::ARCH
    );
    if !Path::new(&manifest).exists() {
        crate::setup::install_mesa()?;
    }
    run(suite()?.args(["machine_code::", "--ignored", "--nocapture"]))
}

/// Unpacks the package without installing it, and describes its driver and its layer to Vulkan's loader.
fn unpack() -> Result<PathBuf> {
    let folder = std::path::absolute("target/drivers")?;
    cached(&folder, PACKAGE, || {
        eprintln!("Unpacking Debian's {PACKAGE} under target/drivers.");
        apt_get("update -qq")?;
        let download = tempfile::tempdir()?;
        run(Command::new("apt-get")
            .args(["download", "-qq", PACKAGE])
            .current_dir(&download))?;
        let archive = fs::read_dir(&download)?
            .next()
            .context("apt-get downloaded nothing")??;
        run(Command::new("dpkg-deb")
            .arg("-x")
            .arg(archive.path())
            .arg(&folder))?;

        let library = |name| folder.join("usr/lib/chromium").join(name);
        let driver =
            json!({ "library_path": library("libvk_swiftshader.so"), "api_version": "1.3.0" });
        let manifest = json!({ "file_format_version": "1.0.0", "ICD": driver });
        fs::write(folder.join("swiftshader.json"), manifest.to_string())?;
        let layer = json!({
            "name": "VK_LAYER_KHRONOS_validation",
            "type": "GLOBAL",
            "library_path": library("libVkLayer_khronos_validation.so"),
            "api_version": "1.4.0",
            "implementation_version": "1",
            "description": "Vulkan's validation",
        });
        let manifest = json!({ "file_format_version": "1.2.0", "layer": layer });
        fs::create_dir(folder.join("layers"))?;
        Ok(fs::write(
            folder.join("layers/validation.json"),
            manifest.to_string(),
        )?)
    })?;
    Ok(folder)
}

fn hardware_tests(filter: &str, skipped: &[&str]) -> Result<Command> {
    let mut command = suite()?;
    command.arg(filter).env("UNSPOOL_TUNING", "hardware");
    command.args(
        LEFT_OUT
            .iter()
            .chain(skipped)
            .flat_map(|name| ["--skip", name]),
    );
    Ok(command)
}

/// Runs the GPU tests under the hardware tuning: with synchronisation validation, and on SwiftShader.
pub fn test(filter: &str) -> Result<()> {
    let folder = unpack()?;
    let validated = hardware_tests(filter, &[])?
        .env("VK_LAYER_PATH", folder.join("layers"))
        .env("VK_INSTANCE_LAYERS", "VK_LAYER_KHRONOS_validation")
        .env("VK_LAYER_VALIDATE_SYNC", "1")
        .env("VK_LAYER_SYNCVAL_SHADER_ACCESSES_HEURISTIC", "1")
        // naga gives types in workgroup memory a layout, which drivers ignore.
        .env(
            "VK_LAYER_MESSAGE_ID_FILTER",
            "VUID-StandaloneSpirv-None-10684",
        )
        .env("VK_LAYER_REPORT_FLAGS", "error,info")
        .output()?;
    // The layer's messages leave the exit code alone.
    let report = String::from_utf8_lossy(&validated.stdout);
    let is_clean = validated.status.success() && !report.contains("Validation Error");
    ensure!(is_clean, "{report}\nthe tests failed under validation");
    ensure!(
        report.contains("Synchronization"),
        "{report}\nthe layer did not validate synchronisation"
    );
    println!(
        "With validation: {}",
        report.trim().lines().last().unwrap_or_default()
    );

    run(hardware_tests(filter, &OF_THE_HOST)?
        .env("VK_DRIVER_FILES", folder.join("swiftshader.json")))
}
