//! What a quantised model keeps on the heap. It is alone in its process, so that nothing else is counted.

#[path = "suite/support/onnx.rs"]
#[expect(dead_code, reason = "only a part of it is used here")]
mod onnx;

use std::alloc::System;

use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};
use unspool::{DType, Device, Session, Tensor};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

#[test]
fn no_copy_of_a_quantised_weight_takes_more_than_a_byte() {
    let bytes = |dtype, shape: &[usize]| Tensor::zeros(dtype, shape).unwrap();
    let weights = [
        ("table", bytes(DType::U8, &[4096, 256])),
        ("w", bytes(DType::I8, &[1, 256, 2048])),
        ("r", bytes(DType::I8, &[1, 512, 2048])),
        ("head", bytes(DType::I8, &[512, 2048])),
    ];
    let count: usize = weights.iter().map(|(_, tensor)| tensor.len()).sum();
    let settings = [
        ("scale", Tensor::from([0.5_f32])),
        ("zero", Tensor::from([1_i8])),
    ];
    let nodes = "
        rows = Gather(table,tokens)
        x = DequantizeLinear(rows,scale)
        h = com.microsoft.DynamicQuantizeLSTM(x,w,r,,,,,,scale,zero,scale,zero)
        y = com.microsoft.DynamicQuantizeMatMul(h,head,scale,zero)";
    let graph = onnx::block("tokens:int64[time,1]", nodes, "y", &[]);
    let file = onnx::file(17, graph, &[&weights[..], &settings].concat());

    let region = Region::new(ALLOCATOR);
    let mut session = Session::new(&onnx::load(&file).unwrap(), &Device::cpu()).unwrap();
    session
        .run([("tokens", bytes(DType::I64, &[2, 1]))])
        .unwrap();
    let change = region.change();
    let bytes_each = (change.bytes_allocated - change.bytes_deallocated) as f64 / count as f64;
    // The model's own copy and the packed one, and for the layer a transposed one between them.
    assert!((2.0..2.6).contains(&bytes_each), "{bytes_each}");
}
