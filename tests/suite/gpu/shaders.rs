//! Every kind of kernel is valid WGSL, and translates for Vulkan, Metal and DX12. This needs no GPU.

use std::collections::BTreeMap;

use naga::back::{hlsl, msl, spv};
use naga::valid::{Capabilities, ValidationFlags, Validator};
use unspool_shaders::{Kernel, Staging, samples};

/// Only what the kernel is meant to need.
fn capabilities(kernel: &Kernel) -> Capabilities {
    let mut needed = Capabilities::empty();
    if let Kernel::Product {
        tile, wide_loads, ..
    } = kernel
    {
        needed.set(Capabilities::SUBGROUP, tile.staging == Staging::Subgroup);
        needed.set(Capabilities::SHADER_INT64, *wide_loads);
    }
    needed
}

/// Whether a module writes each of its storage buffers, by their bindings.
fn writes(module: &naga::Module) -> BTreeMap<u32, bool> {
    let of_buffer = |(_, global): (_, &naga::GlobalVariable)| {
        let naga::AddressSpace::Storage { access } = global.space else {
            return None;
        };
        Some((
            global.binding?.binding,
            access.contains(naga::StorageAccess::STORE),
        ))
    };
    module
        .global_variables
        .iter()
        .filter_map(of_buffer)
        .collect()
}

fn translate(kernel: &Kernel) -> anyhow::Result<()> {
    let source = kernel.source();
    let module = naga::front::wgsl::parse_str(&source)
        .map_err(|error| anyhow::anyhow!(error.emit_to_string(&source)))?;
    let info = Validator::new(ValidationFlags::all(), capabilities(kernel)).validate(&module)?;
    anyhow::ensure!(
        writes(&module) == (1..).zip(kernel.writes()).collect(),
        "its bindings are not as declared"
    );
    spv::write_vec(
        &module,
        &info,
        &spv::Options {
            lang_version: (1, 3),
            ..Default::default()
        },
        None,
    )?;
    msl::write_string(
        &module,
        &info,
        &msl::Options {
            lang_version: (2, 3),
            ..Default::default()
        },
        &Default::default(),
    )?;
    let options = hlsl::Options {
        shader_model: hlsl::ShaderModel::V6_0,
        ..Default::default()
    };
    hlsl::Writer::new(&mut String::new(), &options, &Default::default())
        .write(&module, &info, None)?;
    Ok(())
}

#[test]
fn every_kernel_validates_and_translates() {
    for kernel in samples() {
        translate(&kernel).unwrap_or_else(|error| panic!("{kernel:?}: {error:?}"));
    }
}
