//! Type rules of products, convolution, pooling and the recurrent layer.

use smallvec::smallvec;

use super::elementwise::broadcast;
use super::{Types, expect_dtype, expect_float, unify};
use crate::limits::MAX_SIZE;
use crate::{DType, Dim, Recurrent, Result, Scan, TensorType, ValueId, Window, bail, ensure};

pub(super) fn matmul(
    transpose_a: bool,
    transpose_b: bool,
    [a, b]: [&TensorType; 2],
) -> Result<TensorType> {
    let ([a_outer @ .., m, k], [b_outer @ .., k2, n]) = (&a.shape[..], &b.shape[..]) else {
        bail!(Invalid, "expected matrices, found {a} and {b}")
    };
    let (m, k) = if transpose_a { (k, m) } else { (m, k) };
    let (k2, n) = if transpose_b { (n, k2) } else { (k2, n) };
    ensure!(
        !k.differs(k2),
        Invalid,
        "cannot multiply {a} by {b}: expected {k2} features, found {k}"
    );
    let Some(mut shape) =
        broadcast(a_outer, b_outer).filter(|_| a.dtype == b.dtype && a.dtype != DType::Bool)
    else {
        bail!(Invalid, "cannot multiply {a} by {b}")
    };
    shape.push(m.clone());
    shape.push(n.clone());
    Ok(TensorType::new(a.dtype, shape))
}

/// The result's shape when a window of `kernel` moves over `x` and gives `channels`.
fn windowed(x: &TensorType, channels: &Dim, kernel: &[Dim], window: &Window) -> Result<TensorType> {
    let axes = kernel.len();
    expect_float(x)?;
    ensure!(
        axes > 0 && x.rank() == axes + 2,
        Invalid,
        "expected [batch, channels] and {axes} more axes, found {x}"
    );
    ensure!(
        axes <= 3,
        Unsupported,
        "windows over {axes} axes are not supported; 1, 2 and 3 are"
    );
    let complete = [
        window.strides.len(),
        window.dilations.len(),
        window.pads.len(),
    ] == [axes; 3];
    let positive = window
        .strides
        .iter()
        .chain(&window.dilations)
        .all(|step| (1..=MAX_SIZE).contains(step));
    let bounded = window
        .pads
        .iter()
        .all(|&(before, after)| before.max(after) <= MAX_SIZE);
    ensure!(
        complete && positive && bounded,
        Invalid,
        "{window:?} does not describe a window over {axes} axes"
    );
    let mut result = TensorType::new(x.dtype, [x.shape[0].clone(), channels.clone()]);
    for (axis, taps) in kernel.iter().enumerate() {
        ensure!(
            !taps.is(0),
            Invalid,
            "the window is empty on axis {}",
            axis + 2
        );
        let one = Dim::Fixed(1);
        let span = &(&(taps - &one) * &window.dilations[axis].into()) + &one;
        let padded = &x.shape[axis + 2] + &(window.pads[axis].0 + window.pads[axis].1).into();
        let room = &padded - &span;
        let fits = room.fixed().is_none_or(|room| room >= 0);
        ensure!(
            fits,
            Invalid,
            "axis {} of {x} is too short for a window of {span}",
            axis + 2
        );
        result
            .shape
            .push(&room.floor_div(window.strides[axis] as i64) + &one);
    }
    Ok(result)
}

pub(super) fn conv(window: &Window, groups: usize, inputs: &[&TensorType]) -> Result<TensorType> {
    let ([x, w] | [x, w, _]) = inputs else {
        bail!(Invalid, "expected 2 or 3 operands, found {}", inputs.len())
    };
    let [filters, channels, kernel @ ..] = &w.shape[..] else {
        bail!(Invalid, "expected filters, found {w}")
    };
    expect_dtype(w, x.dtype, "weights")?;
    let result = windowed(x, filters, kernel, window)?;
    let divisible = (1..=MAX_SIZE).contains(&groups)
        && filters.size().is_none_or(|filters| filters % groups == 0);
    ensure!(
        divisible,
        Invalid,
        "cannot split {filters} filters into {groups} groups"
    );
    let expected = channels * &groups.into();
    ensure!(
        !x.shape[1].differs(&expected),
        Invalid,
        "expected {expected} channels, found {} in {x}",
        x.shape[1]
    );
    if let Some(bias) = inputs.get(2) {
        expect_shape(bias, x.dtype, &[filters], "bias")?;
    }
    Ok(result)
}

pub(super) fn pool(kernel: &[usize], window: &Window, [x]: [&TensorType; 1]) -> Result<TensorType> {
    let kernel: Vec<Dim> = kernel.iter().map(|&size| size.into()).collect();
    windowed(x, x.shape.get(1).unwrap_or(&Dim::Unknown), &kernel, window)
}

fn expect_shape(x: &TensorType, dtype: DType, shape: &[&Dim], role: &str) -> Result<()> {
    let fits = x.dtype == dtype
        && x.rank() == shape.len()
        && x.shape.iter().zip(shape).all(|(a, b)| !a.differs(b));
    ensure!(fits, Invalid, "expected the {role} to be {}, found {x}", {
        TensorType::new(dtype, shape.iter().copied().cloned())
    });
    Ok(())
}

pub(super) fn recurrent(layer: &Recurrent, inputs: &[&TensorType]) -> Result<Types> {
    let count = layer.operand_count();
    ensure!(
        inputs.len() == count,
        Invalid,
        "expected {count} operands, found {}",
        inputs.len()
    );
    let mut types = one_layer(layer, inputs)?;
    if layer.layers == 1 {
        return Ok(types);
    }
    ensure!(
        layer.layers > 1 && layer.direction.count() == 1,
        Invalid,
        "expected a stack of one-way layers"
    );
    for mut operands in layer.operands_by_layer(inputs).into_iter().skip(1) {
        let below = &types[0];
        let x = TensorType::new(below.dtype, [0, 1, 3].map(|axis| below.shape[axis].clone()));
        operands[0] = &x;
        let own = one_layer(layer, &operands)?;
        ensure!(
            !own[0].shape[3].differs(&x.shape[2]),
            Invalid,
            "expected layers of one size, found {x} and {}",
            own[0]
        );
        types.extend(own.into_iter().skip(1));
    }
    Ok(types)
}

fn one_layer(layer: &Recurrent, inputs: &[&TensorType]) -> Result<Types> {
    let functions = layer.cell.default_activations().len() * layer.direction.count();
    let found = layer.activations.len();
    ensure!(
        found == functions,
        Invalid,
        "expected {functions} activations, found {found}"
    );
    let given = layer.operands(inputs);
    let (x, dtype) = (expect_float(given.x)?, given.x.dtype);
    ensure!(
        x.rank() == 3,
        Invalid,
        "expected an input with axes for time, batch and features, found {x}"
    );
    let ([_, rows, features], [_, _, width]) = (
        &given.input_weights.shape[..],
        &given.hidden_weights.shape[..],
    ) else {
        bail!(
            Invalid,
            "expected weights of rank 3, found {} and {}",
            given.input_weights,
            given.hidden_weights
        )
    };
    let found = &x.shape[2];
    ensure!(
        !found.differs(features),
        Invalid,
        "expected {features} features for each step, found {found} in {x}"
    );
    ensure!(
        layer.clip.is_none_or(|clip| clip.0 > 0.0),
        Invalid,
        "expected a positive clip, found {:?}",
        layer.clip
    );
    let lstm_only = given.c0.is_some() || given.peepholes.is_some() || given.projection.is_some();
    ensure!(
        layer.cell.is_lstm() || !lstm_only,
        Invalid,
        "only an LSTM has a cell state, peepholes or a projection"
    );

    let hidden = if given.projection.is_some() {
        rows.floor_div(4)
    } else {
        width.clone()
    };
    ensure!(
        !hidden.is(0) && !width.is(0),
        Invalid,
        "the hidden size cannot be 0"
    );
    let (directions, rows) = (
        &layer.direction.count().into(),
        &(&hidden * &layer.cell.gates().into()),
    );
    let batch = sequence_count(
        layer.joined,
        &x.shape[layer.time_and_batch_axes().1],
        given.lengths,
    )?;
    let expected: [(_, _, &[&Dim], _); 8] = [
        (
            Some(given.input_weights),
            dtype,
            &[directions, rows, features],
            "input weights",
        ),
        (
            Some(given.hidden_weights),
            dtype,
            &[directions, rows, width],
            "hidden weights",
        ),
        (
            given.bias,
            dtype,
            &[directions, &(rows * &Dim::Fixed(2))],
            "bias",
        ),
        (given.lengths, DType::I64, &[batch], "lengths"),
        (
            given.h0,
            dtype,
            &[directions, batch, width],
            "initial hidden state",
        ),
        (
            given.c0,
            dtype,
            &[directions, batch, &hidden],
            "initial cell state",
        ),
        (
            given.peepholes,
            dtype,
            &[directions, &(&hidden * &Dim::Fixed(3))],
            "peepholes",
        ),
        (
            given.projection,
            dtype,
            &[directions, width, &hidden],
            "projection",
        ),
    ];
    for (operand, dtype, shape, role) in expected {
        operand.map_or(Ok(()), |operand| expect_shape(operand, dtype, shape, role))?;
    }
    let batch = &given
        .h0
        .and_then(|h0| unify(batch, &h0.shape[1]))
        .unwrap_or_else(|| batch.clone());
    let tensor = |shape: &[&Dim]| TensorType::new(dtype, shape.iter().copied().cloned());
    let mut types: Types = smallvec![
        tensor(&[&x.shape[0], &x.shape[1], directions, width]),
        tensor(&[directions, batch, width])
    ];
    types.extend(
        layer
            .cell
            .is_lstm()
            .then(|| tensor(&[directions, batch, &hidden])),
    );
    Ok(types)
}

/// The number of sequences, given the size of their batch axis.
fn sequence_count<'a>(
    joined: bool,
    batch: &'a Dim,
    lengths: Option<&'a TensorType>,
) -> Result<&'a Dim> {
    if !joined {
        return Ok(batch);
    }
    match lengths.map(|lengths| &lengths.shape[..]) {
        Some([count]) if batch.is(1) => Ok(count),
        _ => bail!(
            Invalid,
            "expected joined sequences to have lengths, and a batch axis of size 1"
        ),
    }
}

pub(super) fn scan(scan: &Scan, inputs: &[&TensorType]) -> Result<Types> {
    let step = &*scan.step;
    let count = 1 + step.inputs.len();
    ensure!(
        inputs.len() == count,
        Invalid,
        "expected {count} operands, found {}",
        inputs.len()
    );
    let given = scan.operands(inputs);
    let Some(steps @ [_, own_batch]) = given.sequences.first().and_then(|x| x.shape.first_chunk())
    else {
        bail!(
            Invalid,
            "expected a sequence with axes for time and the batch"
        )
    };
    let batch = sequence_count(scan.joined, own_batch, Some(given.lengths))?;
    expect_shape(given.lengths, DType::I64, &[batch], "lengths")?;
    let whole = |(position, &value): (usize, &ValueId)| {
        let outer = if position < scan.states {
            std::slice::from_ref(batch)
        } else {
            steps
        };
        let dtype = step.ty(value).dtype().unwrap_or(DType::F32);
        TensorType::new(dtype, outer.iter().chain(step.shape(value)).cloned())
    };
    for (operand, expected) in inputs[1..]
        .iter()
        .zip(step.body.params.iter().enumerate().map(whole))
    {
        let shape: Vec<_> = expected.shape.iter().collect();
        expect_shape(operand, expected.dtype, &shape, "operand")?;
    }
    Ok(step.body.results.iter().enumerate().map(whole).collect())
}
