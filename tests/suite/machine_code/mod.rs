//! What AMD's compiler makes of the hardware kernels: `cargo xtask kernels`.

mod radv;

use std::collections::{BTreeMap, HashMap};
use std::process::Command;

use anyhow::Result;
use fastrand::Rng;
use naga::back::spv;
use naga::proc::{BoundsCheckPolicies, BoundsCheckPolicy};
use naga::valid::{Capabilities, ValidationFlags, Validator};
use unspool::nn::{Conv1d, Linear};
use unspool::{
    DType, Device, Model, NamedTensors, Session, SessionOptions, StateDictOptions, Weights, axes,
};
use unspool_ir::internal::DeviceInternals;
use unspool_shaders::{Kernel, Residence, Staging};

use crate::gpu::{scans, tuned};
use crate::support::recurrent::weights;
use crate::support::{named, random};

/// RADV reads this when it starts, so each generation needs a process of its own.
const FAMILY: &str = "RADV_FORCE_FAMILY";
const FAMILIES: [&str; 3] = ["polaris10", "navi21", "gfx1100"];
/// Holds the folder of modules, which the first process writes for the others.
const MODULES: &str = "UNSPOOL_MODULES";
/// The most registers that a thread has with every vendor.
const MAX_PERSISTENT_REGISTERS: u64 = 128;

fn head() -> (Model, NamedTensors) {
    let rng = &mut Rng::with_seed(0);
    let mut module = |shape: &[usize]| Weights::from_iter([("weight", random(rng, shape))]);
    let conv = Conv1d::load(&module(&[8, 3, 3])).unwrap();
    let linear = Linear::load(&module(&[5, 8])).unwrap();
    let model = Model::build(|g| {
        let frames = conv.forward(g.input("x", DType::F32, axes!["batch", 3, "time"]));
        let scores = linear.forward(frames.relu().transpose(1, 2));
        g.output("y", scores.log_softmax(2).top_k(2, 2));
    });
    (model.unwrap(), named([("x", random(rng, &[1, 3, 4]))]))
}

/// Each model with its name, some inputs, and whether its weights are float16.
fn models() -> Vec<(String, Model, NamedTensors, bool)> {
    let inputs = named([("input", random(&mut Rng::with_seed(0), &[1, 1, 3]))]);
    let layers = |gates, units, suffixes: &[&str]| {
        Model::from_state_dict(
            &weights(gates, 3, units, suffixes),
            &StateDictOptions::new(),
        )
        .unwrap()
    };
    let mut all = Vec::new();
    for (cell, gates) in [("LSTM", 4), ("GRU", 3), ("RNN", 1)] {
        for units in [64, 100, 128, 192] {
            let suffixes = if units == 64 {
                &["_l0", "_l1"][..]
            } else {
                &["_l0"]
            };
            all.push((
                cell.into(),
                layers(gates, units, suffixes),
                inputs.clone(),
                false,
            ));
        }
    }
    all.push((
        "LSTM in float16".into(),
        layers(4, 128, &["_l0"]),
        inputs,
        true,
    ));
    for (name, cell, _) in scans::CELLS {
        let units = if name == "mixing" { 9 } else { 128 };
        all.push((
            format!("{name} by hand"),
            scans::model(cell, units),
            scans::sequence(1),
            false,
        ));
    }
    let (model, inputs) = head();
    all.push(("a convolution and a head".into(), model, inputs, false));
    all
}

/// A persistent kernel as adapters with other workgroup memory would get it: NVIDIA's and AMD's.
fn with_more_memory(kernel: &Kernel) -> Vec<Kernel> {
    let Kernel::Persistent {
        product,
        hidden,
        residence,
    } = kernel
    else {
        return vec![];
    };
    let variant = |bytes| Kernel::Persistent {
        product: product.clone(),
        hidden: *hidden,
        residence: Residence::new(*hidden, residence.split, residence.in_registers, bytes),
    };
    if residence.reloaded == 0 {
        vec![]
    } else {
        [48 << 10, 64 << 10].map(variant).into()
    }
}

/// Every kernel that the models may need under the hardware tuning, by its name.
fn kernels() -> BTreeMap<String, Kernel> {
    let device = tuned(&Device::gpu().unwrap(), "hardware");
    let mut all = BTreeMap::new();
    for (name, model, inputs, is_half) in models() {
        let options = SessionOptions::new().half_weights(is_half);
        let mut session = Session::with_options(&model, &device, &options).unwrap();
        session.warm_up(inputs).unwrap();
        for kernel in device.compiled_kernels() {
            for kernel in with_more_memory(&kernel).into_iter().chain([kernel]) {
                if all.values().all(|known| *known != kernel) {
                    let mut label = format!("{name}: {}", kernel.label());
                    while all.contains_key(&label) {
                        label.push('\'');
                    }
                    all.insert(label, kernel);
                }
            }
        }
    }
    all
}

/// As wgpu translates it for a driver whose buffers are robust.
fn spirv(mut kernel: Kernel) -> Result<Vec<u32>> {
    if let Kernel::Product { wide_loads, .. } = &mut kernel {
        *wide_loads = false;
    }
    let module = naga::front::wgsl::parse_str(&kernel.source())?;
    let info = Validator::new(ValidationFlags::all(), Capabilities::default()).validate(&module)?;
    let options = spv::Options {
        lang_version: (1, 5),
        flags: spv::WriterFlags::empty(),
        bounds_check_policies: BoundsCheckPolicies {
            index: BoundsCheckPolicy::Restrict,
            ..BoundsCheckPolicies::default()
        },
        zero_initialize_workgroup_memory: spv::ZeroInitializeWorkgroupMemoryMode::None,
        force_loop_bounding: true,
        ..spv::Options::default()
    };
    Ok(spv::write_vec(&module, &info, &options, None)?)
}

/// The multiply-adds and all instructions of the loop that starts first, which is a product's main one.
fn main_loop(assembly: &str) -> Option<[u64; 2]> {
    let mut labels = HashMap::new();
    let mut instructions = Vec::new();
    let mut loops = Vec::new();
    for line in assembly.lines() {
        let mut words = line.split_whitespace();
        let Some(first) = words.next() else { continue };
        if let Some(label) = first.strip_suffix(':') {
            labels.insert(label, instructions.len());
            continue;
        }
        instructions.push(first);
        if let Some(&start) = words.next().and_then(|target| labels.get(target)) {
            loops.push(start..instructions.len());
        }
    }
    let first = loops
        .into_iter()
        .min_by_key(|it| (it.start, usize::MAX - it.end))?;
    let stems = [
        "v_fma_f32",
        "v_fmac_f32",
        "v_mad_f32",
        "v_mac_f32",
        "v_fma_mix_f32",
    ];
    let is_multiply_add = |name: &&&str| stems.iter().any(|stem| name.starts_with(stem));
    let multiply_adds = instructions[first.clone()]
        .iter()
        .filter(is_multiply_add)
        .count();
    Some([multiply_adds as u64, first.len() as u64])
}

#[test]
fn the_main_loop_is_the_first_with_all_that_it_holds() {
    let lines = "BB0:\n v_fma_f32 v0\nBB1:\n s_cbranch_scc1 BB3\nBB2:\n v_fmac_f32_e32 v1, v2\n s_cbranch_scc0 BB2\n \
                 v_mad_u32_u24 v1\n s_branch BB1\nBB3:\n v_mac_f32 v0\n s_branch BB3";
    assert_eq!(main_loop(lines), Some([1, 5]));
    assert_eq!(main_loop("BB0:\n s_branch BB1\nBB1:\n s_endpgm"), None);
}

/// What a child process does: it leaves the figures and the assembly of each module beside that.
fn compile_modules(folder: &std::path::Path, family: &str) -> Result<()> {
    let compiler = radv::Compiler::open()?;
    let modules = (0..).map(|index| folder.join(format!("{index}.spv")));
    for module in modules.take_while(|path| path.exists()) {
        let code = ash::util::read_spv(&mut std::fs::File::open(&module)?)?;
        let radv::Compiled {
            statistics,
            assembly,
        } = compiler.compile(&code)?;
        let figures = FIGURES.map(|name| statistics[name].to_string()).join(" ");
        std::fs::write(
            module.with_extension(family),
            format!("{figures}\n{assembly}"),
        )?;
    }
    Ok(())
}

/// RADV's names.
const FIGURES: [&str; 4] = ["VGPRs", "Spilled VGPRs", "LDS size", "Subgroups per SIMD"];

/// The percentage of multiply-adds that a kernel's main loop must have.
fn least_share(kernel: &Kernel) -> u64 {
    let Kernel::Product { product, tile, .. } = kernel else {
        return 0;
    };
    // With fewer gates or rows, or with a table to read, there is less to do for each load.
    let is_full =
        product.components.len() == 4 && !product.tabled && product.format == Default::default();
    match tile.staging {
        Staging::Workgroup if is_full && tile.own_groups() > 1 => 75,
        Staging::Workgroup if is_full => 60,
        Staging::Workgroup | Staging::Direct | Staging::Subgroup => 0,
    }
}

/// Prints a kernel's row for one generation, and gives what is wrong with it.
fn judge(name: &str, kernel: &Kernel, report: &str) -> Vec<String> {
    let (figures, assembly) = report.split_once('\n').unwrap();
    let figures = Vec::from_iter(figures.split(' ').map(|word| word.parse::<u64>().unwrap()));
    let [registers, spills, nearby_bytes, subgroups] = figures[..].try_into().unwrap();
    let [multiply_adds, instructions] = main_loop(assembly).unwrap_or_default();
    let share = 100 * multiply_adds / instructions.max(1);
    println!(
        "| {name} | {registers} | {spills} | {nearby_bytes} | {subgroups} | {instructions} | {share}% |"
    );

    let is_persistent = matches!(kernel, Kernel::Persistent { .. });
    let faults = [
        (spills > 0, format!("spills {spills} registers")),
        (
            is_persistent && registers > MAX_PERSISTENT_REGISTERS,
            format!("takes {registers} registers"),
        ),
        (
            share < least_share(kernel),
            format!("has {share}% multiply-adds"),
        ),
    ];
    let found = faults.into_iter().filter(|(is_so, _)| *is_so);
    found.map(|(_, fault)| format!("{name} {fault}")).collect()
}

/// Starts this program again for each generation. The modules and their assembly stay in `target/kernels`.
#[test]
#[ignore = "needs Mesa's driver for AMD; run `cargo xtask kernels`"]
fn no_kernel_spills_and_the_products_mostly_multiply() -> Result<()> {
    if let (Ok(folder), Ok(family)) = (std::env::var(MODULES), std::env::var(FAMILY)) {
        return compile_modules(folder.as_ref(), &family);
    }
    let folder = crate::support::path("target/kernels");
    if folder.exists() {
        std::fs::remove_dir_all(&folder)?;
    }
    std::fs::create_dir_all(&folder)?;
    let kernels = kernels();
    for (index, kernel) in kernels.values().enumerate() {
        let words = spirv(kernel.clone())?
            .into_iter()
            .flat_map(u32::to_le_bytes);
        std::fs::write(folder.join(format!("{index}.spv")), Vec::from_iter(words))?;
    }

    let children = FAMILIES.map(|family| {
        Command::new(std::env::current_exe()?)
            .args(["machine_code::no_kernel_spills", "--ignored", "--quiet"])
            .env(MODULES, &folder)
            .env(FAMILY, family)
            .env(
                "VK_DRIVER_FILES",
                format!(
                    "/usr/share/vulkan/icd.d/radeon_icd.{}.json",
                    std::env::consts::ARCH
                ),
            )
            .stdout(std::process::Stdio::piped())
            .spawn()
    });
    let mut faults = Vec::new();
    for (family, child) in FAMILIES.into_iter().zip(children) {
        let done = child?.wait_with_output()?;
        assert!(
            done.status.success(),
            "{}",
            String::from_utf8_lossy(&done.stdout)
        );
        println!(
            "\n### {family}\n\n| kernel | registers | spills | workgroup bytes | subgroups for each SIMD | main loop | multiply-adds |\n|---|--:|--:|--:|--:|--:|--:|"
        );
        for (index, (name, kernel)) in kernels.iter().enumerate() {
            let report = std::fs::read_to_string(folder.join(format!("{index}.{family}")))?;
            let own = judge(&format!("{index}. {name}"), kernel, &report);
            faults.extend(own.into_iter().map(|fault| format!("{family}: {fault}")));
        }
    }
    println!(
        "\n{} faults in {} kernels on {} generations",
        faults.len(),
        kernels.len(),
        FAMILIES.len()
    );
    assert!(faults.is_empty(), "{faults:#?}");
    Ok(())
}
