//! The table of ONNX operators. Short decompositions stand in it, and the rest in the modules beside it.

mod activations;
mod attention;
mod captured;
mod control;
mod convolution;
mod cumulative;
mod einsum;
mod elementary;
mod fourier;
mod fused;
mod grid;
mod indexing;
mod lists;
mod math;
mod normalisation;
mod pooling;
mod quantised;
mod random;
mod recurrent;
mod reductions;
mod reshape;
mod resize;
mod shapes;
mod signal;
mod slicing;
mod squeeze;
mod stateful;
mod windows;

use unspool_ir::internal::VarInternals;
use unspool_ir::{Binary, Cell, DType, ListOp, Op, Pooling, Reduction, Result, Unary, Var};

use crate::call::Call;
use crate::tensors::{dtype, is_bfloat};
use normalisation::EPSILON;

type Outputs<'g> = Result<Vec<Var<'g>>>;

/// A name, the oldest opset whose form of the operator is read, and how to import it.
pub(crate) type Operator = (&'static str, i64, for<'g> fn(&Call<'_, 'g>) -> Outputs<'g>);

pub(crate) fn find(name: &str) -> Option<&'static Operator> {
    OPERATORS
        .binary_search_by_key(&name, |&(own, ..)| own)
        .ok()
        .map(|index| &OPERATORS[index])
        .or_else(|| captured::OPERATORS.iter().find(|&&(own, ..)| own == name))
}

fn one(value: Var<'_>) -> Outputs<'_> {
    Ok(vec![value])
}

/// The result of an operator that has one.
fn only(outputs: Outputs<'_>) -> Result<Var<'_>> {
    outputs.map(|outputs| outputs[0])
}

/// Sums of float16 overflow easily, and an export would compute them in 16 bits.
fn wide(x: Var<'_>) -> Var<'_> {
    if x.dtype() == DType::F16 {
        x.cast(DType::F32)
    } else {
        x
    }
}

/// The type in which to compute positions and weights for a result of `dtype`.
fn working_float(dtype: DType) -> DType {
    if dtype == DType::F64 {
        DType::F64
    } else {
        DType::F32
    }
}

fn direct<'g>(call: &Call<'_, 'g>, op: Op) -> Outputs<'g> {
    one(call.draft.apply(op, &call.inputs_from(0)?))
}

fn unary<'g>(call: &Call<'_, 'g>, function: Unary) -> Outputs<'g> {
    direct(call, Op::Unary(function))
}

fn binary<'g>(call: &Call<'_, 'g>, function: Binary) -> Outputs<'g> {
    direct(call, Op::Binary(function))
}

fn variadic<'g>(call: &Call<'_, 'g>, function: Binary) -> Outputs<'g> {
    one(call
        .inputs_from(1)?
        .into_iter()
        .fold(call.input(0)?, |all, x| {
            call.draft.apply(Op::Binary(function), &[all, x])
        }))
}

/// A function of the first input that takes several steps.
fn function<'g>(call: &Call<'_, 'g>, steps: impl Fn(Var<'g>) -> Var<'g>) -> Outputs<'g> {
    let x = call.input(0)?;
    one(steps(wide(x)).cast(x.dtype()))
}

fn cast<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let code = call.required_int("to")?;
    let x = call.input(0)?.cast(dtype(code)?);
    one(if is_bfloat(code) {
        call.draft.apply(Op::Unary(Unary::RoundToBfloat), &[x])
    } else {
        x
    })
}

fn mean<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let first = call.input(0)?;
    let others = call.inputs_from(1)?;
    let sum = others.iter().fold(wide(first), |sum, &x| sum + wide(x));
    one((sum / (others.len() + 1)).cast(first.dtype()))
}

/// Sorted by name. An operator of another domain than the standard one has that before its name.
pub(crate) const OPERATORS: &[Operator] = &[
    ("Abs", 1, |c| unary(c, Unary::Abs)),
    ("Acos", 1, |c| function(c, elementary::acos)),
    ("Acosh", 1, |c| function(c, elementary::acosh)),
    ("Add", 7, |c| binary(c, Binary::Add)),
    ("AffineGrid", 1, grid::affine_grid),
    ("And", 7, |c| binary(c, Binary::And)),
    ("ArgMax", 1, |c| math::arg_best(c, true)),
    ("ArgMin", 1, |c| math::arg_best(c, false)),
    ("Asin", 1, |c| function(c, elementary::asin)),
    ("Asinh", 1, |c| function(c, elementary::asinh)),
    ("Atan", 1, |c| unary(c, Unary::Atan)),
    ("Atanh", 1, |c| function(c, elementary::atanh)),
    ("Attention", 1, attention::attention),
    ("AveragePool", 1, |c| pooling::pool(c, Pooling::Mean)),
    ("BatchNormalization", 7, normalisation::batch_norm),
    ("Bernoulli", 1, random::bernoulli),
    ("BlackmanWindow", 1, |c| {
        signal::window(c, |hann| hann * (hann * 0.64 + 0.36))
    }),
    ("Cast", 6, cast),
    ("CastLike", 1, |c| {
        one(c.input(0)?.cast(c.input(1)?.dtype()))
    }),
    ("CausalConvWithState", 1, stateful::causal_conv),
    ("Ceil", 1, |c| unary(c, Unary::Ceil)),
    ("Celu", 1, |c| {
        function(c, |x| activations::celu(x, c.float("alpha", 1.0)))
    }),
    ("Clip", 1, activations::clip),
    ("Compress", 1, indexing::compress),
    ("Concat", 4, |c| {
        one(c.g.concat(c.required_int("axis")?, &c.inputs_from(0)?))
    }),
    ("ConcatFromSequence", 1, lists::join),
    ("Constant", 1, shapes::constant),
    ("ConstantOfShape", 1, shapes::constant_of_shape),
    ("Conv", 1, convolution::conv),
    ("ConvInteger", 1, quantised::conv_integer),
    ("ConvTranspose", 1, convolution::conv_transpose),
    ("Cos", 1, |c| unary(c, Unary::Cos)),
    ("Cosh", 1, |c| function(c, elementary::cosh)),
    ("CumProd", 1, |c| {
        cumulative::cumulative(c, 1, cumulative::products)
    }),
    ("CumSum", 1, |c| {
        cumulative::cumulative(c, 0, |_, x, axis| x.cumsum(axis))
    }),
    ("DFT", 1, signal::dft),
    ("DepthToSpace", 1, shapes::depth_to_space),
    ("DequantizeLinear", 1, quantised::dequantize),
    ("Div", 7, |c| binary(c, Binary::Div)),
    ("Dropout", 7, random::dropout),
    ("DynamicQuantizeLinear", 1, quantised::dynamic_quantize),
    ("Einsum", 1, einsum::einsum),
    ("Elu", 1, |c| one(c.input(0)?.elu(c.float("alpha", 1.0)))),
    ("Equal", 7, |c| binary(c, Binary::Equal)),
    ("Erf", 1, |c| unary(c, Unary::Erf)),
    ("Exp", 1, |c| unary(c, Unary::Exp)),
    ("Expand", 1, shapes::expand),
    ("Expm1", 1, |c| function(c, elementary::expm1)),
    ("EyeLike", 1, indexing::eye_like),
    ("Flatten", 1, |c| {
        one(shapes::as_matrix(c.input(0)?, c.int("axis", 1))?)
    }),
    ("Floor", 1, |c| unary(c, Unary::Floor)),
    ("GRU", 7, |c| {
        recurrent::layer(
            c,
            Cell::Gru {
                linear_before_reset: c.flag("linear_before_reset", false),
            },
        )
    }),
    ("Gather", 1, |c| {
        one(c.input(0)?.gather(c.int("axis", 0), c.input(1)?))
    }),
    ("GatherElements", 1, indexing::gather_elements),
    ("GatherND", 1, indexing::gather_nd),
    ("GeGLU", 1, |c| {
        activations::gated(c, |x| activations::gelu(c, x))
    }),
    ("Gelu", 1, |c| one(activations::gelu(c, c.input(0)?)?)),
    ("Gemm", 7, math::gemm),
    ("GlobalAveragePool", 1, |c| {
        pooling::global(c, Pooling::Mean)
    }),
    ("GlobalMaxPool", 1, |c| pooling::global(c, Pooling::Max)),
    ("Greater", 7, |c| one(c.input(0)?.gt(c.input(1)?))),
    ("GreaterOrEqual", 1, |c| one(c.input(0)?.ge(c.input(1)?))),
    ("GridSample", 1, grid::grid_sample),
    ("GroupNormalization", 1, normalisation::group_norm),
    ("HammingWindow", 1, signal::hamming),
    ("HannWindow", 1, |c| signal::window(c, |hann| hann)),
    ("HardSigmoid", 1, |c| {
        one(activations::hard_sigmoid(
            c.input(0)?,
            c.float("alpha", 0.2),
            c.float("beta", 0.5),
        ))
    }),
    ("HardSwish", 1, |c| {
        one(activations::hard_swish(c.input(0)?))
    }),
    ("Hardmax", 1, math::hardmax),
    ("Identity", 1, |c| one(c.input(0)?)),
    ("If", 1, control::branch),
    ("InstanceNormalization", 1, normalisation::instance_norm),
    ("IsInf", 1, elementary::is_inf),
    ("IsNaN", 1, |c| unary(c, Unary::IsNan)),
    ("LSTM", 7, |c| {
        recurrent::layer(
            c,
            Cell::Lstm {
                input_forget: c.flag("input_forget", false),
            },
        )
    }),
    ("LayerNormalization", 1, |c| {
        normalisation::layer_norm(c, EPSILON)
    }),
    ("LeakyRelu", 1, |c| {
        one(c.input(0)?.leaky_relu(c.float("alpha", 0.01)))
    }),
    ("Less", 7, |c| binary(c, Binary::Less)),
    ("LessOrEqual", 1, |c| binary(c, Binary::LessOrEqual)),
    ("LinearAttention", 1, stateful::linear_attention),
    ("Log", 1, |c| unary(c, Unary::Log)),
    ("Log1p", 1, |c| function(c, elementary::log1p)),
    ("LogCumSumExp", 1, cumulative::log_sum_exp),
    ("LogSoftmax", 1, |c| math::softmax(c, true)),
    ("Loop", 1, control::repeat),
    ("LpNormalization", 1, normalisation::lp_norm),
    ("MatMul", 1, |c| {
        one(c.ranked(0, 1)?.matmul(c.ranked(1, 1)?))
    }),
    ("MatMulInteger", 1, quantised::matmul_integer),
    ("Max", 1, |c| variadic(c, Binary::Max)),
    ("MaxPool", 1, |c| pooling::pool(c, Pooling::Max)),
    ("Mean", 1, mean),
    (
        "MeanVarianceNormalization",
        1,
        normalisation::mean_variance_norm,
    ),
    ("MelWeightMatrix", 1, signal::mel_weights),
    ("Min", 1, |c| variadic(c, Binary::Min)),
    ("Mish", 1, |c| function(c, activations::mish)),
    ("Mod", 1, |c| {
        binary(
            c,
            if c.flag("fmod", false) {
                Binary::Rem
            } else {
                Binary::Mod
            },
        )
    }),
    ("Mul", 7, |c| binary(c, Binary::Mul)),
    ("Multinomial", 1, random::multinomial),
    ("Neg", 1, |c| unary(c, Unary::Neg)),
    ("NonZero", 1, indexing::non_zero),
    ("Not", 1, |c| unary(c, Unary::Not)),
    ("OneHot", 1, indexing::one_hot),
    ("Optional", 1, lists::optional),
    ("OptionalGetElement", 1, lists::get_element),
    ("OptionalHasElement", 1, lists::has_element),
    ("Or", 7, |c| binary(c, Binary::Or)),
    ("PRelu", 7, |c| one(c.input(0)?.leaky_relu(c.input(1)?))),
    ("Pad", 2, slicing::pad),
    ("Pow", 7, math::pow),
    ("QLinearConv", 1, quantised::linear_conv),
    ("QLinearMatMul", 1, quantised::linear_matmul),
    ("QuantizeLinear", 1, quantised::quantize),
    ("RMSNormalization", 1, |c| {
        normalisation::rms_norm(c, EPSILON)
    }),
    ("RNN", 7, |c| recurrent::layer(c, Cell::Rnn)),
    ("RandomNormal", 1, random::random_normal),
    ("RandomNormalLike", 1, random::random_normal),
    ("RandomUniform", 1, random::random_uniform),
    ("RandomUniformLike", 1, random::random_uniform),
    ("Range", 1, shapes::range),
    ("Reciprocal", 1, |c| one(1 / c.input(0)?)),
    ("ReduceL1", 1, |c| reductions::sum_of(c, Var::abs)),
    ("ReduceL2", 1, reductions::reduce_l2),
    ("ReduceLogSum", 1, reductions::reduce_log_sum),
    ("ReduceLogSumExp", 1, reductions::reduce_log_sum_exp),
    ("ReduceMax", 1, |c| reductions::reduce(c, Reduction::Max)),
    ("ReduceMean", 1, reductions::reduce_mean),
    ("ReduceMin", 1, |c| reductions::reduce(c, Reduction::Min)),
    ("ReduceProd", 1, |c| {
        reductions::reduce(c, Reduction::Product)
    }),
    ("ReduceSum", 1, |c| reductions::reduce(c, Reduction::Sum)),
    ("ReduceSumSquare", 1, |c| reductions::sum_of(c, |x| x * x)),
    ("Relu", 1, |c| unary(c, Unary::Relu)),
    ("Reshape", 5, reshape::reshape),
    ("Resize", 1, resize::resize),
    ("ReverseSequence", 1, indexing::reverse_sequence),
    ("RotaryEmbedding", 1, attention::rotary_embedding),
    ("Round", 1, |c| unary(c, Unary::Round)),
    ("STFT", 1, signal::stft),
    ("Scan", 1, control::scan),
    ("ScatterElements", 1, indexing::scatter_elements),
    ("ScatterND", 1, indexing::scatter_nd),
    ("Selu", 1, |c| {
        function(c, |x| {
            activations::selu(x, c.optional_float("alpha"), c.optional_float("gamma"))
        })
    }),
    ("SequenceAt", 1, |c| lists::positioned(c, ListOp::At, 1)),
    ("SequenceConstruct", 1, |c| {
        direct(c, Op::List(ListOp::Make(c.input(0)?.dtype())))
    }),
    ("SequenceEmpty", 1, |c| {
        direct(c, Op::List(ListOp::Make(dtype(c.int("dtype", 1))?)))
    }),
    ("SequenceErase", 1, lists::erase),
    ("SequenceInsert", 1, |c| {
        lists::positioned(c, ListOp::Insert, 2)
    }),
    ("SequenceLength", 1, |c| direct(c, Op::List(ListOp::Length))),
    ("Shape", 1, shapes::shape),
    ("Shrink", 1, activations::shrink),
    ("Sigmoid", 1, |c| unary(c, Unary::Sigmoid)),
    ("Sign", 1, |c| unary(c, Unary::Sign)),
    ("SimplifiedLayerNormalization", 1, |c| {
        normalisation::rms_norm(c, EPSILON)
    }),
    ("Sin", 1, |c| unary(c, Unary::Sin)),
    ("Sinh", 1, |c| function(c, elementary::sinh)),
    ("Size", 1, |c| {
        c.input(0).and_then(|x| one(x.size_product(x.sizes())))
    }),
    ("Slice", 1, slicing::slice),
    ("Softmax", 1, |c| math::softmax(c, false)),
    ("Softplus", 1, |c| unary(c, Unary::Softplus)),
    ("Softsign", 1, |c| one(activations::softsign(c.input(0)?))),
    ("SpaceToDepth", 1, shapes::space_to_depth),
    ("Split", 2, slicing::split),
    ("SplitToSequence", 1, lists::split),
    ("Sqrt", 1, |c| unary(c, Unary::Sqrt)),
    ("Squeeze", 1, squeeze::squeeze),
    ("Sub", 7, |c| binary(c, Binary::Sub)),
    ("Sum", 1, |c| variadic(c, Binary::Add)),
    ("SwiGLU", 1, |c| {
        activations::gated(c, |x| Ok(activations::swish(x, c.float("alpha", 1.0))))
    }),
    ("Swish", 1, |c| {
        function(c, |x| activations::swish(x, c.float("alpha", 1.0)))
    }),
    ("Tan", 1, |c| function(c, elementary::tan)),
    ("Tanh", 1, |c| unary(c, Unary::Tanh)),
    ("TensorScatter", 1, indexing::tensor_scatter),
    ("ThresholdedRelu", 1, |c| {
        one(activations::thresholded_relu(
            c.input(0)?,
            c.float("alpha", 1.0),
        ))
    }),
    ("Tile", 6, shapes::tile),
    ("TopK", 1, math::top_k),
    ("Transpose", 1, shapes::transpose),
    ("Trilu", 1, indexing::trilu),
    ("Unsqueeze", 1, squeeze::unsqueeze),
    ("Upsample", 7, resize::resize),
    ("Where", 1, |c| direct(c, Op::Select)),
    ("Xor", 7, |c| binary(c, Binary::Xor)),
    ("com.microsoft.BiasGelu", 1, |c| {
        one(fused::biased(c, 1)?.gelu())
    }),
    ("com.microsoft.DequantizeLinear", 1, quantised::dequantize),
    (
        "com.microsoft.DynamicQuantizeLSTM",
        1,
        quantised::dynamic_lstm,
    ),
    (
        "com.microsoft.DynamicQuantizeMatMul",
        1,
        quantised::dynamic_matmul,
    ),
    ("com.microsoft.FastGelu", 1, |c| {
        one(activations::tanh_gelu(fused::biased(c, 1)?))
    }),
    ("com.microsoft.FusedConv", 1, fused::conv),
    ("com.microsoft.FusedGemm", 1, fused::gemm),
    ("com.microsoft.FusedMatMul", 1, fused::matmul),
    ("com.microsoft.Gelu", 1, |c| one(c.input(0)?.gelu())),
    (
        "com.microsoft.MatMulIntegerToFloat",
        1,
        quantised::matmul_to_float,
    ),
    ("com.microsoft.QGemm", 1, quantised::gemm),
    ("com.microsoft.QLinearAdd", 1, |c| {
        quantised::linear_binary(c, |a, b| a + b)
    }),
    ("com.microsoft.QLinearAveragePool", 1, |c| {
        quantised::linear_mean_pool(c, pooling::pool)
    }),
    ("com.microsoft.QLinearConcat", 1, quantised::linear_concat),
    ("com.microsoft.QLinearGlobalAveragePool", 1, |c| {
        quantised::linear_mean_pool(c, pooling::global)
    }),
    ("com.microsoft.QLinearLeakyRelu", 1, |c| {
        quantised::linear_unary(c, |x| Ok(x.leaky_relu(c.float("alpha", 0.01))))
    }),
    ("com.microsoft.QLinearMul", 1, |c| {
        quantised::linear_binary(c, |a, b| a * b)
    }),
    ("com.microsoft.QLinearSigmoid", 1, |c| {
        quantised::linear_unary(c, |x| Ok(x.sigmoid()))
    }),
    ("com.microsoft.QLinearSoftmax", 1, quantised::linear_softmax),
    ("com.microsoft.QLinearWhere", 1, quantised::linear_where),
    ("com.microsoft.QuantizeLinear", 1, quantised::quantize),
    ("com.microsoft.QuickGelu", 1, |c| {
        one(activations::swish(c.input(0)?, c.float("alpha", 1.702)))
    }),
    (
        "com.microsoft.SkipLayerNormalization",
        1,
        fused::skip_layer_norm,
    ),
    (
        "com.microsoft.SkipSimplifiedLayerNormalization",
        1,
        fused::skip_rms_norm,
    ),
];

#[test]
fn the_table_is_sorted() {
    assert!(OPERATORS.is_sorted_by_key(|&(name, ..)| name));
}
