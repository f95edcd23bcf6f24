//! Chores, which `cargo xtask --help` lists. What they fetch goes under `target/`.

mod bundle;
mod cross;
mod drivers;
mod packages;
mod setup;
mod systems;
mod web;
mod wgsl;
mod wheel;

use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use clap::Parser;

#[derive(Parser)]
#[command(name = "cargo xtask")]
enum Task {
    /// Set up what is missing, and run the tests
    Test {
        /// Only the tests whose names hold this
        filter: Option<String>,
    },
    /// Run the tests that `test` leaves out: the published models, and the GPU with subgroups of 4
    Long,
    /// Run ONNX's operator tests and the published models on both devices, and print the counts
    Conformance,
    /// Build the Python package's wheel, install it, and run its tests; `--` passes arguments to pytest
    Python {
        #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
        arguments: Vec<String>,
    },
    /// Write the npm package to target/web, and the page to target/web-page
    Web {
        /// Then serve the page on the loopback address
        #[arg(long)]
        serve: bool,
        /// The port to serve it on
        #[arg(long, default_value_t = 8000, requires = "serve")]
        port: u16,
    },
    /// Test the npm package and the page in Chromium; `--` passes arguments to Node.js's test runner
    TestWeb {
        #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
        arguments: Vec<String>,
    },
    /// Time Unspool beside its peers; `-- --help` lists the options, and `web [FILTER]` times the npm package
    Bench {
        #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
        arguments: Vec<String>,
    },
    /// Fetch published models into target/published; all of them by default
    Fetch { names: Vec<String> },
    /// Write target/bundle, which runs the GPU tests and the benchmark on a host without Rust or a network
    Bundle,
    /// Check that the packaged crates build and run outside this checkout
    Packages,
    /// Check the command, the crate and the wheel by git URL, and the crate by path, outside this checkout
    Installs,
    /// Lint the GitHub workflow, and the code as macOS and Windows compile it
    Systems,
    /// Compile every kind of kernel with Tint, Chrome's WGSL compiler
    Wgsl,
    /// Report each hardware kernel's registers, spills, occupancy and multiply-adds, from AMD's compiler
    Kernels,
    /// Run the GPU tests under the hardware tuning, with Vulkan's synchronisation validation and on SwiftShader
    Drivers {
        /// Only the tests whose names hold this
        #[arg(default_value = "gpu::")]
        filter: String,
    },
}

/// The models that the examples and their tests use.
const EXAMPLE_MODELS: [&str; 2] = ["g2p", "silero-vad"];

fn cargo(words: &str) -> Command {
    let mut command = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
    command.args(words.split(' '));
    command
}

fn describe(command: &Command) -> String {
    let words = [command.get_program()]
        .into_iter()
        .chain(command.get_args())
        .take(6);
    Vec::from_iter(words.map(|word| word.to_string_lossy())).join(" ")
}

fn run(command: &mut Command) -> Result<()> {
    let status = command
        .status()
        .with_context(|| format!("cannot start `{}`", describe(command)))?;
    ensure!(
        status.success(),
        "`{}` ended with {status}",
        describe(command)
    );
    Ok(())
}

fn output(command: &mut Command) -> Result<String> {
    let output = command
        .stderr(Stdio::inherit())
        .output()
        .with_context(|| format!("cannot start `{}`", describe(command)))?;
    ensure!(
        output.status.success(),
        "`{}` ended with {}",
        describe(command),
        output.status
    );
    Ok(String::from_utf8(output.stdout)?)
}

/// Runs a cargo command that builds, and gives the executable that it built for a target.
fn build(words: &str, target: &str) -> Result<String> {
    let messages = output(cargo(words).arg("--message-format=json-render-diagnostics"))?;
    let artifacts = messages
        .lines()
        .filter_map(|line| serde_json::from_str::<serde_json::Value>(line).ok());
    // The unit tests of a library or a command are executables too, of the same name.
    let is_wanted = |artifact: &serde_json::Value| {
        let is_unit_tests =
            artifact["profile"]["test"] == true && artifact["target"]["kind"][0] != "test";
        artifact["target"]["name"] == target && !is_unit_tests
    };
    let executable = artifacts
        .filter(is_wanted)
        .find_map(|artifact| Some(artifact["executable"].as_str()?.into()));
    executable.with_context(|| format!("cargo built no executable for {target}"))
}

/// Builds the tests and sets up all that they need. Gives the environment to run them in.
fn prepare_tests(models: &[&str]) -> Result<setup::Python> {
    setup::gpu_adapter(&build("test --workspace --no-run", "unspool")?)?;
    let python = setup::Python::install()?;
    python.operator_tests()?;
    python.fetch(models).map(|()| python)
}

fn main() -> Result<()> {
    std::env::set_current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(".."))?;
    match Task::parse() {
        Task::Test { filter } => {
            let python = prepare_tests(&EXAMPLE_MODELS)?;
            run(python
                .for_command(&mut cargo("test --workspace --no-fail-fast"))
                .args(&filter))
        }
        Task::Long => {
            let mut tests = cargo(
                "test --workspace --test suite -- --ignored --nocapture --skip machine_code::",
            );
            run(prepare_tests(&[])?.for_command(&mut tests))
        }
        Task::Conformance => {
            let mut tests = cargo(
                "test --workspace --test suite conformance:: -- --include-ignored --nocapture",
            );
            run(prepare_tests(&[])?.for_command(&mut tests))
        }
        Task::Web { serve, port } => {
            web::build()?;
            if serve { web::serve(port) } else { Ok(()) }
        }
        Task::TestWeb { arguments } => web::test(&arguments),
        Task::Bench { arguments } if arguments.first().is_some_and(|part| part == "web") => {
            web::benchmark(&arguments[1..])
        }
        Task::Bench { arguments } => {
            let both = "build --release --package unspool --package unspool-benches";
            setup::gpu_adapter(&build(both, "unspool")?)?;
            let python = setup::Python::install()?;
            python.fetch(&[])?;
            let mut benchmark = Command::new(build(both, "unspool-benches")?);
            python.for_command(&mut benchmark);
            if arguments.iter().any(|word| word == "python") {
                let folders = wheel::for_benchmark()?.into_iter().chain([python.folder()]);
                benchmark.env("PYTHONPATH", std::env::join_paths(folders)?);
            }
            run(benchmark.args(arguments))
        }
        Task::Fetch { names } => {
            setup::Python::install()?.fetch(&Vec::from_iter(names.iter().map(String::as_str)))
        }
        Task::Python { arguments } => wheel::test(&arguments),
        Task::Bundle => bundle::write(),
        Task::Packages => packages::check_packaged_crates(),
        Task::Installs => packages::check_installs(),
        Task::Systems => systems::check(),
        Task::Wgsl => wgsl::check(),
        Task::Kernels => drivers::report_machine_code(),
        Task::Drivers { filter } => drivers::test(&filter),
    }
}
