//! What ONNX Runtime's optimiser writes.

use fastrand::Rng;

use super::Case;
use crate::support::onnx::load;
use crate::support::{assert_refused, random};

pub fn every_kind() -> Case {
    let mut rng = Rng::with_seed(1);
    let shapes: [(&str, &[usize]); 4] =
        [("w", &[4, 4, 3]), ("m", &[4, 4]), ("b", &[4]), ("s", &[4])];
    let constants = shapes.map(|(name, shape)| (name, random(&mut rng, shape)));
    let nodes = "
        t = Transpose(x) perm=[0,2,1]
        y0 = com.microsoft.FusedConv(t,w,b,t) pads=[1,1] activation=Clip activation_params=[-0.5,0.7]
        y1 = com.microsoft.FusedConv(t,w) activation=HardSigmoid activation_params=[0.3,0.4]
        rows = Flatten(x) axis=2
        y2 = com.microsoft.FusedGemm(rows,m,b) transB=1 activation=LeakyRelu activation_alpha=0.2
        y3 = com.microsoft.FusedMatMul(x,x) transBatchA=1 transBatchB=1 transB=1 alpha=0.5
        y4 = com.microsoft.FusedMatMul(x,x) transA=1
        y5 = com.microsoft.QuickGelu(x) alpha=1.5
        y6 = com.microsoft.FastGelu(x,b)
        y7 = com.microsoft.BiasGelu(x,b)
        y8 = com.microsoft.Gelu(x)
        y9,,,y10 = com.microsoft.SkipLayerNormalization(x,y8,s,b,s) epsilon=0.01
        y11,,,y12 = com.microsoft.SkipSimplifiedLayerNormalization(x,y8,s) epsilon=0.01
        y13 = SimplifiedLayerNormalization(x,s)";
    Case::new(17, "x:float32[2,n,4]", nodes, &constants)
}

#[test]
fn fused_operators_match_onnx_runtime() {
    every_kind().check();
}

#[test]
fn a_file_for_one_processor_is_refused_with_the_level_to_save_at() {
    let nodes =
        "blocked = com.microsoft.nchwc.ReorderInput(x)\ny = com.microsoft.nchwc.Conv(blocked,x)";
    let case = Case::new(17, "x:float32[1,8,2,2]", nodes, &[]);
    assert_refused(
        load(&case.file),
        &[
            "com.microsoft.nchwc.Conv (first at node 'y')",
            "ORT_ENABLE_EXTENDED",
        ],
    );
}
