//! Type rules of the recurrent layer and the scan.

use smallvec::smallvec;

use super::{Types, expect_float, expect_shape, unify};
use crate::{
    DType, Dim, Recurrent, RecurrentOperands, Result, Scan, TensorType, ValueId, bail, ensure,
};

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

/// What a layer's weights say of its sizes.
struct Sizes<'a> {
    features: &'a Dim,
    /// Of the cell state.
    hidden: Dim,
    /// Of the hidden state, which a projection makes another size.
    width: &'a Dim,
}

impl<'a> Sizes<'a> {
    fn of(given: &RecurrentOperands<&'a TensorType>) -> Result<Self> {
        let (from_x, from_h) = (given.input_weights, given.hidden_weights);
        let ([_, rows, features], [_, _, width]) = (&from_x.shape[..], &from_h.shape[..]) else {
            bail!(
                Invalid,
                "expected weights of rank 3, found {from_x} and {from_h}"
            )
        };
        let hidden = match given.projection {
            Some(_) => rows.floor_div(4),
            None => width.clone(),
        };
        Ok(Self {
            features,
            hidden,
            width,
        })
    }
}

fn check_options(layer: &Recurrent, given: &RecurrentOperands<&TensorType>) -> Result<()> {
    let functions = layer.cell.default_activations().len() * layer.direction.count();
    let found = layer.activations.len();
    ensure!(
        found == functions,
        Invalid,
        "expected {functions} activations, found {found}"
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
    Ok(())
}

fn one_layer(layer: &Recurrent, inputs: &[&TensorType]) -> Result<Types> {
    let given = layer.operands(inputs);
    check_options(layer, &given)?;
    let x = expect_float(given.x)?;
    ensure!(
        x.rank() == 3,
        Invalid,
        "expected an input with axes for time, batch and features, found {x}"
    );
    let Sizes {
        features,
        ref hidden,
        width,
    } = Sizes::of(&given)?;
    let found = &x.shape[2];
    ensure!(
        !found.differs(features),
        Invalid,
        "expected {features} features for each step, found {found} in {x}"
    );
    ensure!(
        !hidden.is(0) && !width.is(0),
        Invalid,
        "the hidden size cannot be 0"
    );
    let (_, batch_axis) = layer.time_and_batch_axes();
    let batch = sequence_count(layer.joined, &x.shape[batch_axis], given.lengths)?;

    let directions = &Dim::from(layer.direction.count());
    let rows = &(hidden * &layer.cell.gates().into());
    let expect = |operand: Option<&TensorType>, shape: &[&Dim], role| {
        operand.map_or(Ok(()), |it| expect_shape(it, x.dtype, shape, role))
    };
    expect(
        Some(given.input_weights),
        &[directions, rows, features],
        "input weights",
    )?;
    expect(
        Some(given.hidden_weights),
        &[directions, rows, width],
        "hidden weights",
    )?;
    expect(given.bias, &[directions, &(rows * &Dim::Fixed(2))], "bias")?;
    if let Some(lengths) = given.lengths {
        expect_shape(lengths, DType::I64, &[batch], "lengths")?;
    }
    expect(
        given.h0,
        &[directions, batch, width],
        "initial hidden state",
    )?;
    expect(given.c0, &[directions, batch, hidden], "initial cell state")?;
    let peeping = &(hidden * &Dim::Fixed(3));
    expect(given.peepholes, &[directions, peeping], "peepholes")?;
    expect(given.projection, &[directions, width, hidden], "projection")?;

    // The first state may know the number of sequences better than `x` does.
    let known = given.h0.and_then(|h0| unify(batch, &h0.shape[1]));
    let batch = known.as_ref().unwrap_or(batch);
    let tensor = |shape: &[&Dim]| TensorType::new(x.dtype, shape.iter().copied().cloned());
    let y = tensor(&[&x.shape[0], &x.shape[1], directions, width]);
    let mut types: Types = smallvec![y, tensor(&[directions, batch, width])];
    if layer.cell.is_lstm() {
        types.push(tensor(&[directions, batch, hidden]));
    }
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
    let operands = step.body.params.iter().enumerate().map(whole);
    for (operand, expected) in inputs[1..].iter().zip(operands) {
        let shape: Vec<_> = expected.shape.iter().collect();
        expect_shape(operand, expected.dtype, &shape, "operand")?;
    }
    Ok(step.body.results.iter().enumerate().map(whole).collect())
}
