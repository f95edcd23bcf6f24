//! The GPU conformance suite: every kernel variant against the float64 reference.

mod arithmetic;
mod byte_weights;
mod counters;
mod faults;
mod layers;
mod operators;
pub mod scans;
mod shaders;
mod slices;
mod small_subgroups;
mod stacks;
mod tiles;

use std::sync::LazyLock;

use unspool::{Device, KernelTime, Model, NamedTensors, Session, wgpu};
use unspool_gpu_rnn::GpuOptions;
use unspool_ir::internal::DeviceInternals;

use crate::support::{assert_close, assert_refused, gpu, run};

/// Each way that the GPU path can run here: with each family of kernels, under WebGPU's default limits with no
/// optional feature, and with bindings so small that every operand is split.
fn variants() -> &'static [(String, Device)] {
    static VARIANTS: LazyLock<Vec<(String, Device)>> = LazyLock::new(|| {
        let mut all = gpu().under_each_tuning();
        let others = ["the threads", "stacks", "early submit"];
        all.retain(|(name, _)| !others.iter().any(|words| name.contains(words)));
        let baseline = Device::open_gpu(GpuOptions {
            baseline: true,
            ..GpuOptions::default()
        })
        .unwrap();
        all.extend(
            baseline
                .under_each_tuning()
                .into_iter()
                .take(2)
                .map(|(name, device)| (format!("baseline, {name}"), device)),
        );
        all.push(("small bindings".into(), small_bindings().clone()));
        // `cargo xtask drivers` is about the hardware kernels alone.
        if std::env::var_os("UNSPOOL_TUNING").is_some() {
            all.retain(|(name, _)| !name.contains("software"));
        }
        all
    });
    &VARIANTS
}

/// A device whose bindings are so small that every operand is split.
fn small_bindings() -> &'static Device {
    static DEVICE: LazyLock<Device> = LazyLock::new(|| {
        let options = GpuOptions {
            baseline: true,
            max_binding_bytes: Some(8192),
            ..GpuOptions::default()
        };
        Device::open_gpu(options).unwrap()
    });
    &DEVICE
}

/// The profile of a call. An adapter that has no timestamps, as some of Apple's, must refuse it instead.
fn profile(session: &mut Session, inputs: NamedTensors) -> Option<Vec<KernelTime>> {
    let features = unspool_gpu_rnn::adapters()[0].features();
    let profile = session.profile(inputs);
    if features.contains(wgpu::Features::TIMESTAMP_QUERY) {
        return Some(profile.unwrap());
    }
    assert_refused(profile, &["no timestamps"]);
    None
}

/// The device under the tuning whose name ends so.
pub fn tuned(device: &Device, name: &str) -> Device {
    let mut all = device.under_each_tuning().into_iter();
    all.find(|(own, _)| own.ends_with(name)).unwrap().1
}

#[track_caller]
fn check_variants(model: &Model, inputs: &NamedTensors, what: impl std::fmt::Display) {
    let expected = run(model, &Device::reference(), inputs).unwrap();
    assert_close(
        &run(model, &Device::cpu(), inputs).unwrap(),
        &expected,
        format_args!("{what}, CPU"),
    );
    for (name, device) in variants() {
        let got =
            run(model, device, inputs).unwrap_or_else(|error| panic!("{what}, {name}: {error}"));
        assert_close(&got, &expected, format_args!("{what}, {name}"));
    }
}
