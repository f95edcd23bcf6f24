//! What a device makes of a model, as text for `unspool inspect`. Optional inputs are left out.

use unspool_ir::{Labels, Op, Result, bail};
use unspool_passes::Verdict;

use crate::Port;
use crate::device::Device;
use crate::engine::Engine;
use crate::engine::runner::Attached;
use crate::model::Model;
use crate::model::prepared::Variant;
use crate::options::SessionOptions;
use crate::pipelines;
use crate::ragged::{Collation, Plan};

fn usual_variant(model: &Model) -> Result<Variant> {
    model.require_ranks()?;
    Ok(Variant {
        given: model.inputs().iter().map(|port| !port.optional).collect(),
        labels: Labels::Trusted,
    })
}

/// Whether [`loops`] has anything to say.
pub fn has_loops(model: &Model) -> bool {
    pipelines::has(&model.0.source, |op| *op == Op::Loop)
}

/// For a model that takes a ragged batch: how its examples run, and the model that they then go through.
pub fn examples(model: &Model, device: &Device) -> Result<Option<(String, Model)>> {
    let collation = match Collation::new(model) {
        Ok(collation) if !collation.lengths.is_empty() => collation,
        _ => return Ok(None),
    };
    let is_given = |port: &Port| !port.optional || port.lengths_of.is_some();
    let given: Vec<_> = model.inputs().iter().map(is_given).collect();
    let plan = Plan::of(&collation, &given, device.processor())?;
    let (how, running) = match &plan.joined {
        Ok(joined) if plan.pads() => (
            "joined, and padded for some operators".into(),
            &joined.model,
        ),
        Ok(joined) => ("joined".into(), &joined.model),
        Err(reason) => (format!("padded, because {reason}"), model),
    };
    Ok(Some((how, running.clone())))
}

/// A line for each loop, which says whether it is compiled, and if not, why.
pub fn loops(model: &Model, device: &Device) -> Result<Vec<String>> {
    let variant = usual_variant(model)?;
    let graph = model.with_inputs(&variant.given, variant.labels)?;
    let (_, verdicts) = pipelines::with_scans(graph, device.processor())?;
    let line = |Verdict { name, refusal }| match refusal {
        None => format!("{name}: compiled"),
        Some(reason) => format!("{name}: runs a trip at a time, because {reason}"),
    };
    Ok(verdicts.into_iter().map(line).collect())
}

/// The steps that a call takes.
pub fn schedule(model: &Model, device: &Device) -> Result<String> {
    Engine::new(model, device, &SessionOptions::new())?.schedule(model, &usual_variant(model)?)
}

/// The WGSL of every kernel that a call may dispatch, and then the functions that they all share.
pub fn kernels(model: &Model, device: &Device) -> Result<String> {
    let mut engine = Engine::new(model, device, &SessionOptions::new())?;
    let Some(gpu) = engine.gpu() else {
        bail!(
            Unsupported,
            "only the GPU path has WGSL kernels; choose it with --device gpu"
        )
    };
    let program = gpu.program_of(model, &usual_variant(model)?)?;
    let mut text = String::new();
    for kernel in gpu.variants(&program) {
        let (label, source) = (kernel.label(), kernel.rendered());
        text += &format!("// ==== {label} ====\n\n{source}\n\n");
    }
    Ok(text + "// ==== the end of every kernel ====\n\n" + unspool_gpu_rnn::LIBRARY)
}
