//! What one machine can check for the other systems: their workflow, and that their code compiles.

use std::path::absolute;
use std::process::Command;

use anyhow::{Context, Result};

use crate::setup::{cached, conda_create};
use crate::{cross, run};

const ACTIONLINT: &str = "actionlint=1.7.12";

pub fn check() -> Result<()> {
    let folder = absolute("target/actionlint")?;
    cached(&folder, ACTIONLINT, || {
        run(conda_create(&folder).arg(ACTIONLINT)).context("actionlint needs micromamba")
    })?;
    run(Command::new(folder.join("bin/actionlint")).arg(".github/workflows/tests.yml"))?;

    for target in [cross::MACOS, cross::WINDOWS] {
        let options = "--workspace --all-targets -- --deny warnings";
        let mut clippy = cross::cargo("clippy", target)?;
        // A dependency assembles one file, which only linking would need.
        clippy
            .env(format!("CC_{target}"), "true")
            .env(format!("AR_{target}"), absolute("xtask/empty-archive.sh")?);
        run(clippy.args(options.split(' ')))?;
    }
    Ok(())
}
