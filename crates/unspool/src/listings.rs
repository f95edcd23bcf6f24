//! What a device makes of a model, as text for `unspool inspect`. Optional inputs are left out.

use unspool_ir::{Labels, Result, bail};

use crate::device::Device;
use crate::engine::Engine;
use crate::model::Model;
use crate::options::SessionOptions;
use crate::prepared::Variant;
use crate::runner::Attached;

fn usual_variant(model: &Model) -> Result<Variant> {
    model.require_ranks()?;
    Ok(Variant {
        given: model.inputs().iter().map(|port| !port.optional).collect(),
        labels: Labels::Trusted,
    })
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
        text += &format!(
            "// ==== {} ====\n\n{}\n\n",
            kernel.label(),
            kernel.rendered()
        );
    }
    Ok(text + "// ==== the end of every kernel ====\n\n" + unspool_gpu_rnn::LIBRARY)
}
