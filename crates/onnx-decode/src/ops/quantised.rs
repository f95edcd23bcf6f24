//! Quantised operators. A number is `(integer - zero point) * scale`, and products take the
//! differences as float32, in which they and their first sums are exact.

use unspool_ir::internal::{DTypeInternals, VarInternals};
use unspool_ir::{Cell, DType, Dim, Pooling, Result, Var, bail, ensure};

use super::{Outputs, convolution, math, one, only, recurrent, wide};
use crate::call::Call;

/// The most products of two differences of bytes whose sum float32 holds exactly.
const EXACT_TERMS: usize = (1 << 24) / (255 * 255);
/// The same for their hexadecimal digits.
const EXACT_DIGIT_TERMS: usize = (1 << 24) / (16 * 16);

impl<'g> Call<'_, 'g> {
    /// `x` less its zero point, in float32.
    fn centred(&self, x: Var<'g>, zero_point: Option<Var<'g>>) -> Var<'g> {
        let real = |x: Var<'g>| {
            let known = self
                .importer
                .whole_floats
                .borrow()
                .get(&x.value_id())
                .copied();
            known.unwrap_or(x).cast(DType::F32)
        };
        zero_point.map_or_else(|| real(x), |zero_point| real(x) - real(zero_point))
    }

    /// The integers nearest to numbers that are already divided by their scale.
    fn quantised(&self, x: Var<'g>, zero_point: Option<Var<'g>>, dtype: DType) -> Var<'g> {
        let (least, greatest) = dtype.value_range();
        let shifted = zero_point.map_or_else(|| x.round(), |it| x.round() + it.cast(x.dtype()));
        let whole = shifted.clip(least as f64, greatest as f64);
        let integers = whole.cast(dtype);
        self.importer
            .whole_floats
            .borrow_mut()
            .insert(integers.value_id(), whole);
        integers
    }

    /// A scale or a zero point. A vector of several is for an axis that has `inner` axes after it.
    fn parameter(&self, input: usize, inner: usize) -> Option<Var<'g>> {
        let parameter = self.optional(input)?;
        Some(match parameter.rank() {
            1 if self.has_elements(parameter, 1) => parameter.squeeze(0),
            1 => parameter.widen_to(inner + 1),
            _ => parameter,
        })
    }

    fn scale(&self, input: usize, inner: usize) -> Result<Var<'g>> {
        Ok(self
            .parameter(input, inner)
            .map_or_else(|| self.input(input), Ok)?
            .cast(DType::F32))
    }

    /// The numbers that an input stands for, whose scale and zero point follow it.
    fn dequantised(&self, input: usize) -> Result<Var<'g>> {
        Ok(
            self.centred(self.input(input)?, self.parameter(input + 2, 0))
                * self.scale(input + 1, 0)?,
        )
    }

    /// `y` as integers like the first input's, by the input `scale` and the zero point after it.
    fn requantised(&self, y: Var<'g>, scale: usize) -> Outputs<'g> {
        self.with_zero_point(y / self.scale(scale, 0)?, scale + 1, 0)
    }

    /// Without a zero point the result has the type of the input `like`.
    fn with_zero_point(&self, y: Var<'g>, zero_point: usize, like: usize) -> Outputs<'g> {
        let zero_point = self.parameter(zero_point, 0);
        one(self.quantised(
            y,
            zero_point,
            zero_point.unwrap_or(self.input(like)?).dtype(),
        ))
    }
}

/// The scale or zero point of `QuantizeLinear` or `DequantizeLinear`, shaped to meet the first input.
fn spread<'g>(call: &Call<'_, 'g>, input: usize) -> Result<Var<'g>> {
    let x = call.input(0)?;
    let parameter = call.input(input)?;
    if call.has_elements(parameter, 1) {
        return Ok(parameter.reshape([0; 0]));
    }
    let axis = call.axis("axis", 1, x.rank())?;
    if call.int("block_size", 0) == 0 {
        return Ok(call.of_rank(input, 1)?.widen_to(x.rank() - axis));
    }
    let blocks = call.g.range(x.size(axis)) / call.positive("block_size", None)?;
    Ok(call.of_rank(input, x.rank())?.gather(axis, blocks))
}

fn spread_zero_point<'g>(call: &Call<'_, 'g>) -> Result<Option<Var<'g>>> {
    call.optional(2).map(|_| spread(call, 2)).transpose()
}

pub(super) fn quantize<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let scale = spread(call, 1)?;
    let zero_point = spread_zero_point(call)?;
    let dtype = call.dtype("output_dtype", zero_point.map_or(DType::U8, Var::dtype))?;
    ensure!(
        dtype.is_integer(),
        Invalid,
        "expected to quantise to integers, found {dtype}"
    );
    let precision = Some(call.dtype("precision", scale.dtype())?).filter(|it| it.is_float());
    let precision = precision.unwrap_or(DType::F32);
    let ratio = wide(call.input(0)?.cast(precision)) / wide(scale.cast(precision));
    one(call.quantised(wide(ratio.cast(precision)), zero_point, dtype))
}

pub(super) fn dequantize<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let scale = spread(call, 1)?;
    let y = call.centred(call.input(0)?, spread_zero_point(call)?) * scale.cast(DType::F32);
    one(y.cast(call.dtype("output_dtype", scale.dtype())?))
}

/// The first input as uint8, with the scale and the zero point that cover its range and 0.
fn dynamic<'g>(call: &Call<'_, 'g>) -> Result<[Var<'g>; 3]> {
    let x = call.input(0)?;
    let greatest = (0..x.rank()).fold(x, |x, _| x.max(-1)).maximum(0);
    let least = (0..x.rank()).fold(x, |x, _| x.min(-1)).minimum(0);
    let scale = greatest.equal(least).select(1, (greatest - least) / 255);
    let zero_point = call.quantised(-least / scale, None, DType::U8);
    let integers = call.quantised(x / scale, Some(zero_point), DType::U8);
    Ok([integers, scale, zero_point])
}

pub(super) fn dynamic_quantize<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    Ok(dynamic(call)?.to_vec())
}

/// The int32 sums of `terms` products each, of whole numbers `a` and `b`.
fn integer_product<'g>(
    call: &Call<'_, 'g>,
    [a, b]: [Var<'g>; 2],
    terms: &[Dim],
    product: impl Fn(Var<'g>, Var<'g>) -> Result<Var<'g>>,
) -> Outputs<'g> {
    // Quantised models go straight back to float32, and so never see whether a large sum was exact.
    if call.importer.is_read_as_float(call.node) {
        return one(product(a, b)?);
    }
    let exact = |a, b| product(a, b).map(|sums| sums.cast(DType::I32));
    if Dim::product(terms)
        .size()
        .is_some_and(|terms| terms <= EXACT_TERMS)
    {
        return one(exact(a, b)?);
    }
    let digits = |x: Var<'g>| {
        let high = (x * (1.0 / 16.0)).floor();
        [high, x - high * 16]
    };
    let [a_high, a_low] = digits(a);
    let [b_high, b_low] = digits(b);
    let middle = exact(a_high, b_low)? + exact(a_low, b_high)?;
    one((exact(a_high, b_high)? * 16 + middle) * 16 + exact(a_low, b_low)?)
}

/// Gives `x`, or fails if sums over these sizes are too long to be exact.
fn within_terms<'g>(
    call: &Call<'_, 'g>,
    x: Var<'g>,
    sizes: impl IntoIterator<Item = Var<'g>>,
) -> Var<'g> {
    if call.importer.is_read_as_float(call.node) {
        return x;
    }
    let message = format!("an integer sum exceeds the limit of {EXACT_DIGIT_TERMS} terms");
    call.require(x, x.size_product(sizes).le(EXACT_DIGIT_TERMS), &message)
}

pub(super) fn matmul_integer<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let a = call.centred(call.ranked(0, 1)?, call.parameter(2, 1));
    let b = call.centred(call.ranked(1, 1)?, call.parameter(3, 0));
    let terms = [call.draft.dim(a, a.rank().saturating_sub(1))];
    integer_product(
        call,
        [within_terms(call, a, [a.size(-1)]), b],
        &terms,
        |a, b| Ok(a.matmul(b)),
    )
}

fn convolved<'g>(
    call: &Call<'_, 'g>,
    x: Var<'g>,
    weights: Var<'g>,
    bias: Option<Var<'g>>,
) -> Result<Var<'g>> {
    only(convolution::conv(&call.with_inputs([
        Some(x),
        Some(weights),
        bias,
    ])))
}

pub(super) fn conv_integer<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let filters = call.ranked(1, 3)?;
    let x = call.centred(call.input(0)?, call.parameter(2, 0));
    let x = within_terms(call, x, filters.sizes().split_off(1));
    let weights = call.centred(filters, call.parameter(3, filters.rank() - 1));
    integer_product(
        call,
        [x, weights],
        &call.draft.shape(filters)[1..],
        |x, weights| convolved(call, x, weights, None),
    )
}

pub(super) fn linear_matmul<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let a = call.centred(call.ranked(0, 1)?, call.parameter(2, 1));
    let b = call.centred(call.ranked(3, 1)?, call.parameter(5, 0));
    let scale = call.scale(1, 1)? * call.scale(4, 0)? / call.scale(6, 1)?;
    call.with_zero_point(a.matmul(b) * scale, 7, 0)
}

pub(super) fn linear_conv<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let filters = call.ranked(3, 3)?;
    let x = call.centred(call.input(0)?, call.parameter(2, 0));
    let weights = call.centred(filters, call.parameter(5, filters.rank() - 1));
    let sums = convolved(
        call,
        x,
        weights,
        call.optional(8).map(|bias| bias.cast(DType::F32)),
    )?;
    let scale = call.scale(1, 0)? * call.scale(4, filters.rank() - 2)? / call.scale(6, 0)?;
    call.with_zero_point(sums * scale, 7, 0)
}

/// ONNX Runtime's `QGemm`, whose result stays a float unless it has a scale.
pub(super) fn gemm<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let a = call.centred(call.of_rank(0, 2)?, call.parameter(2, 0));
    let b = call.centred(
        call.of_rank(3, 2)?,
        call.parameter(5, call.flag("transB", false).into()),
    );
    // The bias is in the units of the product, so `alpha` scales both.
    let product = only(math::gemm(&call.with_inputs([Some(a), Some(b)])))?;
    let bias = call
        .optional(6)
        .map(|bias| bias.cast(DType::F32) * call.float("alpha", 1.0));
    let sums = bias.map_or(product, |bias| product + bias);
    let scale = call.scale(1, 0)? * call.scale(4, 0)?;
    match call.optional(7) {
        Some(_) => call.with_zero_point(sums * (scale / call.scale(7, 0)?), 8, 0),
        None => one(sums * scale),
    }
}

/// ONNX Runtime's `MatMulIntegerToFloat`.
pub(super) fn matmul_to_float<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let a = call.centred(call.ranked(0, 1)?, call.parameter(4, 0));
    let b = call.centred(call.ranked(1, 1)?, call.parameter(5, 0));
    let y = (a.matmul(b) * (call.scale(2, 0)? * call.scale(3, 0)?)).cast(call.input(2)?.dtype());
    one(call.optional(6).map_or(y, |bias| y + bias))
}

/// ONNX Runtime's `DynamicQuantizeMatMul`.
pub(super) fn dynamic_matmul<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let [a, scale, zero_point] = dynamic(call)?.map(Some);
    let [b, b_scale, b_zero_point, bias] = [1, 2, 3, 4].map(|input| call.optional(input));
    matmul_to_float(&call.with_inputs([a, b, scale, b_scale, zero_point, b_zero_point, bias]))
}

/// ONNX Runtime's `DynamicQuantizeLSTM`. It leaves open how the input and the state are rounded.
/// Here a device rounds each row alone or not at all, so a sequence's result depends on no other's.
pub(super) fn dynamic_lstm<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let mut inputs = Vec::from_iter((0..8).map(|input| call.optional(input)));
    for (input, scale) in [(1, 8), (2, 10)] {
        // From `[directions, inputs, gates]`, with parameters for each direction or each gate.
        let weights = call.of_rank(input, 3)?.transpose(1, 2);
        let zero_point = call
            .optional(scale + 1)
            .map(|zero_point| zero_point.widen_to(3));
        inputs[input] = Some(call.centred(weights, zero_point) * call.input(scale)?.widen_to(3));
    }
    let input_forget = call.flag("input_forget", false);
    recurrent::layer(&call.with_inputs(inputs), Cell::Lstm { input_forget })
}

/// ONNX Runtime's `QLinear...` form of a function of one tensor.
pub(super) fn linear_unary<'g>(
    call: &Call<'_, 'g>,
    function: impl Fn(Var<'g>) -> Result<Var<'g>>,
) -> Outputs<'g> {
    call.requantised(function(call.dequantised(0)?)?, 3)
}

/// The same for two.
pub(super) fn linear_binary<'g>(
    call: &Call<'_, 'g>,
    function: fn(Var<'g>, Var<'g>) -> Var<'g>,
) -> Outputs<'g> {
    call.requantised(function(call.dequantised(0)?, call.dequantised(3)?), 6)
}

pub(super) fn linear_mean_pool<'g>(
    call: &Call<'_, 'g>,
    pool: fn(&Call<'_, 'g>, Pooling) -> Outputs<'g>,
) -> Outputs<'g> {
    let channels = if call.flag("channels_last", false) {
        -1
    } else {
        1
    };
    linear_unary(call, |x| {
        let means = only(pool(
            &call.with_inputs([Some(x.move_axis(channels, 1))]),
            Pooling::Mean,
        ))?;
        Ok(means.move_axis(1, channels))
    })
}

pub(super) fn linear_softmax<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    linear_unary(call, |x| {
        let mut standard = call.with_inputs([Some(x)]);
        standard.opset = call.required_int("opset")?;
        only(math::softmax(&standard, false))
    })
}

pub(super) fn linear_concat<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let count = call.node.input.len();
    if count < 5 || count % 3 != 2 {
        bail!(
            Damaged,
            "expected a scale and a zero point for the result and for each part, found {count} inputs"
        );
    }
    let parts = (2..count).step_by(3).map(|input| call.dequantised(input));
    let joined = call.g.concat(
        call.required_int("axis")?,
        &parts.collect::<Result<Vec<_>>>()?,
    );
    call.with_zero_point(joined / call.scale(0, 0)?, 1, 2)
}

pub(super) fn linear_where<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let chosen = call
        .input(0)?
        .select(call.dequantised(1)?, call.dequantised(4)?);
    call.with_zero_point(chosen / call.scale(7, 0)?, 8, 1)
}
