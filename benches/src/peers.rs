//! The other runtimes, each in a Python process of its own.

use std::cell::RefCell;
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};
use unspool::{Counters, arrays};

use crate::race::Contender;

pub const ORT_CPU: &str = "ort-cpu";
pub const ORT_WEBGPU: &str = "ort-webgpu";
pub const TORCH_PACKED: &str = "torch-packed";
pub const TORCH_PADDED: &str = "torch-padded";
/// Unspool's own Python package.
pub const PACKAGE: &str = "package";
pub const ALL: [&str; 4] = [ORT_CPU, ORT_WEBGPU, TORCH_PACKED, TORCH_PADDED];

struct Peer {
    process: Child,
    answers: BufReader<ChildStdout>,
}

impl Peer {
    /// The peer and its version.
    fn start(name: &str) -> Result<(Self, String)> {
        // PyTorch is too large to install for a benchmark, so it comes from a Python that has it.
        let own_python = std::env::var_os("TORCH_PYTHON").filter(|_| name.starts_with("torch"));
        let has_own_python = own_python.is_some();
        let mut command = Command::new(own_python.as_deref().unwrap_or("python3".as_ref()));
        if has_own_python {
            command.env_remove("PYTHONPATH");
        }
        command
            .args(["-c", include_str!("../python/peer.py"), name])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut process = command
            .envs([
                ("ORT_DISABLE_TELEMETRY", "1"),
                ("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1"),
            ])
            .spawn()?;
        let mut peer = Self {
            answers: BufReader::new(process.stdout.take().context("no pipe")?),
            process,
        };
        let version = peer.answer()?["version"]
            .as_str()
            .unwrap_or_default()
            .into();
        Ok((peer, version))
    }

    fn answer(&mut self) -> Result<Value> {
        let mut line = String::new();
        self.answers.read_line(&mut line)?;
        let answer: Value = serde_json::from_str(&line).context("it stopped")?;
        if let Some(error) = answer["error"].as_str() {
            bail!("{}", error.lines().next().unwrap_or_default());
        }
        Ok(answer)
    }

    fn ask(&mut self, request: &Value) -> Result<Value> {
        writeln!(self.process.stdin.as_mut().context("no pipe")?, "{request}")?;
        self.answer()
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        // Waiting closes its input, which ends it.
        _ = self.process.wait();
    }
}

pub struct Peers(Vec<(&'static str, RefCell<Peer>)>);

impl Peers {
    pub fn start(names: &[&'static str]) -> Self {
        let start = |name| {
            let (peer, version) = Peer::start(name)
                .inspect_err(|error| println!("{name}: not here ({error})"))
                .ok()?;
            println!("{name}: {version}");
            Some((name, RefCell::new(peer)))
        };
        Self(names.iter().copied().filter_map(start).collect())
    }

    /// Those of `names` that can run the workload in `folder`: its `inputs.npz`, and `model.onnx` or `weights.npz`.
    /// With a `padded.onnx` too, the inputs are a list of examples for `model.onnx`.
    pub fn contenders<'a>(&'a self, names: &[&str], folder: &Path) -> Vec<Contender<'a>> {
        let load = |(name, peer): &'a (&'static str, RefCell<Peer>)| -> Result<Contender<'a>> {
            let loaded = peer
                .borrow_mut()
                .ask(&json!({"folder": folder, "threads": rayon::current_num_threads()}))?;
            let timer = Box::new(|calls| {
                Ok(serde_json::from_value(
                    peer.borrow_mut().ask(&json!({"calls": calls}))?["times"].take(),
                )?)
            });
            Ok(Contender {
                name,
                outputs: arrays::read_npz(folder.join(format!("{name}.npz")))?,
                counters: Counters::default(),
                note: loaded["note"].as_str().unwrap_or_default().into(),
                timer,
            })
        };
        let wanted = self.0.iter().filter(|(name, _)| names.contains(name));
        wanted
            .filter_map(|peer| {
                load(peer)
                    .inspect_err(|error| eprintln!("{} is left out: {error}", peer.0))
                    .ok()
            })
            .collect()
    }
}
