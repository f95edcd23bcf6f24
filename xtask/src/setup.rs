//! What the tests and the benchmark need besides Rust: a Vulkan driver, pinned Python wheels, and test data.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::{output, run};

/// On Windows, `python3` is usually a stub that opens a shop.
pub const PYTHON: &str = if cfg!(windows) { "python" } else { "python3" };
const REQUIREMENTS: &str = "xtask/python/requirements.txt";

/// Installs Mesa's software driver if the `unspool` command finds no adapter of any kind.
pub fn gpu_adapter(unspool: &str) -> Result<()> {
    // The CPU path is listed after the adapters.
    let has_adapter =
        || anyhow::Ok(!output(Command::new(unspool).arg("devices"))?.starts_with("CPU\n"));
    if has_adapter()? {
        return Ok(());
    }
    ensure!(
        Path::new("/etc/debian_version").exists(),
        "there is no GPU adapter; install a driver (Mesa's lavapipe is a software one), and check WGPU_BACKEND"
    );
    eprintln!(
        "There is no GPU adapter, so a software Vulkan driver is being installed: Debian's mesa-vulkan-drivers."
    );
    install_mesa()?;
    ensure!(
        has_adapter()?,
        "there is still no adapter; check VK_DRIVER_FILES and WGPU_BACKEND"
    );
    Ok(())
}

/// Runs `apt-get` as root.
pub fn apt_get(words: &str) -> Result<()> {
    let is_root = output(Command::new("id").arg("-u"))?.trim() == "0";
    run(Command::new(if is_root { "env" } else { "sudo" })
        .args(["DEBIAN_FRONTEND=noninteractive", "apt-get"])
        .args(words.split(' ')))
}

pub fn apt_install(packages: &str) -> Result<()> {
    apt_get("update -qq")?;
    apt_get(&format!(
        "install -qq --yes --no-install-recommends {packages}"
    ))
}

pub fn install_mesa() -> Result<()> {
    apt_install("libvulkan1 mesa-vulkan-drivers").context("install Mesa's Vulkan drivers yourself")
}

/// A command that installs into `folder` the conda-forge packages that are added to it.
pub fn conda_create(folder: &Path) -> Command {
    let mut command = Command::new("micromamba");
    let options = "create --yes --quiet --channel conda-forge --prefix";
    command.args(options.split(' ')).arg(folder);
    command
}

/// A command that installs an npm package into `folder`, without running its scripts.
pub fn npm_install(package: &str, folder: &Path) -> Command {
    let mut command = Command::new("npm");
    let options = [
        "install",
        "--silent",
        "--ignore-scripts",
        package,
        "--prefix",
    ];
    command.args(options).arg(folder);
    command
}

/// Makes a folder with `fill`, unless it was made before from the same `recipe`.
pub fn cached(folder: &Path, recipe: &str, fill: impl FnOnce() -> Result<()>) -> Result<()> {
    let stamp = folder.join("made-from.txt");
    if std::fs::read_to_string(&stamp).is_ok_and(|earlier| earlier == recipe) {
        return Ok(());
    } else if folder.exists() {
        std::fs::remove_dir_all(folder)?;
    }
    fill()?;
    Ok(std::fs::write(stamp, recipe)?)
}

/// A command that installs into `folder` the wheels that are added to it.
pub fn pip_install(python: &Path, folder: &Path) -> Command {
    let mut command = Command::new(python);
    command.args([
        "-m",
        "pip",
        "install",
        "--quiet",
        "--disable-pip-version-check",
        "--no-warn-conflicts",
        "--target",
    ]);
    command.arg(folder);
    command
}

/// The folder of the pinned wheels.
pub struct Python(PathBuf);

impl Python {
    pub fn install() -> Result<Self> {
        let folder = std::path::absolute("target/python")?;
        cached(&folder, &std::fs::read_to_string(REQUIREMENTS)?, || {
            eprintln!("Installing the wheels of {REQUIREMENTS} under target/python.");
            run(pip_install(Path::new(PYTHON), &folder).args(["--requirement", REQUIREMENTS]))
        })?;
        Ok(Self(folder))
    }

    pub fn folder(&self) -> PathBuf {
        self.0.clone()
    }

    /// Makes the wheels the active Python's, which is also where the tests find ONNX Runtime.
    pub fn for_command<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command
            .env("PYTHONPATH", &self.0)
            .env("ORT_DISABLE_TELEMETRY", "1")
            .env("PYTHONDONTWRITEBYTECODE", "1")
            // A tuning that the developer has saved would change what the tests count.
            .env("UNSPOOL_CACHE", self.0.with_file_name("cache"))
    }

    /// All the models if no name is given.
    pub fn fetch(&self, names: &[&str]) -> Result<()> {
        run(self
            .for_command(&mut Command::new(PYTHON))
            .args(["xtask/python/published.py", "target/published"])
            .args(names))
    }

    /// ONNX's tests of the operators in the docs' table, which a test checks against the importer.
    pub fn operator_tests(&self) -> Result<()> {
        let (script, folder) = ("xtask/python/operator_tests.py", "target/operator-tests");
        let docs = std::fs::read_to_string("docs/operators.md")?;
        let table = docs
            .split("\n## ")
            .find(|section| section.starts_with("Operators"))
            .context("the docs have no table")?;
        let operators: Vec<_> = table
            .lines()
            .filter(|line| line.starts_with('|'))
            .flat_map(|line| line.split('`').skip(1).step_by(2))
            .collect();
        let recipe = [
            operators.join(" "),
            std::fs::read_to_string(REQUIREMENTS)?,
            std::fs::read_to_string(script)?,
        ]
        .concat();
        cached(Path::new(folder), &recipe, || {
            run(self
                .for_command(&mut Command::new(PYTHON))
                .args([script, folder])
                .args(&operators))
        })
    }
}
