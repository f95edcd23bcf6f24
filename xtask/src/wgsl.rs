//! Compiles every kind of kernel with Tint, because naga accepts WGSL that the standard does not.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use unspool_shaders::{Kernel, Staging, TALLY, samples};

use crate::run;
use crate::setup::{cached, npm_install};

/// Dawn, Chrome's WebGPU, for Node.js.
const DAWN: &str = "webgpu@0.6.2";

/// A kernel as a browser would be given it.
fn standard_source(mut kernel: Kernel) -> String {
    let mut directives = "";
    if let Kernel::Product {
        tile, wide_loads, ..
    } = &mut kernel
    {
        // 64-bit integers are wgpu's own extension, which only software drivers are given.
        *wide_loads = false;
        // The standard requires this directive, and naga refuses it.
        if tile.staging == Staging::Subgroup {
            directives = "enable subgroups;\n";
        }
    }
    format!("{directives}{}", kernel.source())
}

pub fn check() -> Result<()> {
    let folder = Path::new("target/tint");
    cached(folder, DAWN, || {
        eprintln!("Installing {DAWN} under target/tint.");
        run(&mut npm_install(DAWN, folder)).context("Tint needs Node.js and npm")
    })?;
    let modules = samples().into_iter().map(
        |kernel| serde_json::json!({ "label": kernel.label(), "code": standard_source(kernel) }),
    );
    let tally = serde_json::json!({ "label": "tally", "code": TALLY });
    let modules = serde_json::Value::from_iter(modules.chain([tally]));
    std::fs::write(folder.join("kernels.json"), modules.to_string())?;
    // Node.js looks for packages beside the script.
    std::fs::copy("xtask/tint.mjs", folder.join("tint.mjs"))?;
    run(Command::new("node")
        .args(["tint.mjs", "kernels.json"])
        .current_dir(folder))
}
