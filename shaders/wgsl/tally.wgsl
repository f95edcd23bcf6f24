// Ends each compute pass, so that the host can tell whether all of them ran to their end.

@group(0) @binding(0) var<storage, read_write> finished_passes: u32;

@compute @workgroup_size(1)
fn main() {
    finished_passes += 1u;
}
