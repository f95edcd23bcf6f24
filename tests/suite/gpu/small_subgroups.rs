//! All the GPU tests again with subgroups of 4, since a missing barrier is invisible within one
//! subgroup.

use std::process::Command;

use unspool::wgpu;

/// The bits of one vector in Mesa's software driver, which reads this when it starts.
const VECTOR_WIDTH: &str = "LP_NATIVE_VECTOR_WIDTH";
const FOUR_LANES: &str = "128";

/// Starts this program again on the parent module, whose name the compiler supplies. That run
/// includes this test, which there checks that the driver obeyed.
#[test]
#[ignore = "takes minutes; run `cargo xtask long`"]
fn the_gpu_tests_pass_with_subgroups_of_4() {
    if std::env::var(VECTOR_WIDTH).as_deref() == Ok(FOUR_LANES) {
        let instance = wgpu::Instance::default();
        let adapters = pollster::block_on(instance.enumerate_adapters(wgpu::Backends::VULKAN));
        let software = adapters
            .iter()
            .map(wgpu::Adapter::get_info)
            .find(|info| info.name.contains("llvmpipe"))
            .expect("this test needs Mesa's software driver");
        return assert_eq!(software.subgroup_max_size, 4);
    }
    let (_, this_module) = module_path!().split_once("::").unwrap();
    let (parent, _) = this_module.rsplit_once("::").unwrap();
    let done = Command::new(std::env::current_exe().unwrap())
        .args([&format!("{parent}::"), "--include-ignored"])
        .env(VECTOR_WIDTH, FOUR_LANES)
        .env("WGPU_ADAPTER_NAME", "llvmpipe")
        .output()
        .unwrap();
    let report = String::from_utf8_lossy(&done.stdout);
    println!("{report}{}", String::from_utf8_lossy(&done.stderr));
    assert!(done.status.success() && report.contains(this_module));
}
