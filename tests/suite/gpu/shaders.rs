//! Every kind of kernel is valid WGSL, and translates for Vulkan, Metal and DX12. This needs no GPU.

use naga::back::{hlsl, msl, spv};
use naga::valid::{Capabilities, ValidationFlags, Validator};
use unspool_shaders::{Kernel, Staging, Tile, samples};

fn translate(kernel: &Kernel) -> anyhow::Result<()> {
    let source = kernel.source();
    let module = naga::front::wgsl::parse_str(&source)
        .map_err(|error| anyhow::anyhow!(error.emit_to_string(&source)))?;
    let uses_subgroups = matches!(
        kernel,
        Kernel::Product {
            tile: Tile {
                staging: Staging::Subgroup,
                ..
            },
            ..
        }
    );
    let capabilities = if uses_subgroups {
        Capabilities::SUBGROUP
    } else {
        Capabilities::empty()
    };
    let is_wide = matches!(
        kernel,
        Kernel::Product {
            wide_loads: true,
            ..
        }
    );
    let capabilities = capabilities
        | if is_wide {
            Capabilities::SHADER_INT64
        } else {
            Capabilities::empty()
        };
    let info = Validator::new(ValidationFlags::all(), capabilities).validate(&module)?;
    let writes = module
        .global_variables
        .iter()
        .filter_map(|(_, global)| match global.space {
            naga::AddressSpace::Storage { access } => Some((
                global.binding?.binding,
                access.contains(naga::StorageAccess::STORE),
            )),
            _ => None,
        });
    anyhow::ensure!(
        std::collections::BTreeMap::from_iter(writes) == (1..).zip(kernel.writes()).collect(),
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
