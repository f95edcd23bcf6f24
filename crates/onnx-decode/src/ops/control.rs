//! `If`, `Loop` and `Scan`.

use unspool_ir::internal::VarInternals;
use unspool_ir::{Result, Trip, Var, ensure, error};
use unspool_onnx_proto::GraphProto;

use super::Outputs;
use crate::call::{Call, resolve_axis};
use crate::tensors::declared_axes;

pub(super) fn branch<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let condition = call.scalar(call.input(0)?)?;
    let sides = [call.graph("else_branch")?, call.graph("then_branch")?];
    let side = |taken: bool| call.importer.block(sides[usize::from(taken)], vec![]);
    Ok(match call.number(condition) {
        Some(taken) => side(taken != 0),
        None => call.draft.lenient_branch(condition, side),
    })
}

fn body<'g>(call: &Call<'_, 'g>, inputs: usize, least_outputs: usize) -> Result<&'g GraphProto> {
    let body = call.graph("body")?;
    let found = (body.input.len(), body.output.len());
    let fits = found.0 == inputs && found.1 >= least_outputs;
    ensure!(
        fits,
        Damaged,
        "expected a body with {inputs} inputs and {least_outputs} outputs or more, found {found:?}"
    );
    Ok(body)
}

/// Imports `body` on these arguments, and gives its results.
fn enter<'g>(call: &Call<'_, 'g>, body: &'g GraphProto, arguments: Vec<Var<'g>>) -> Vec<Var<'g>> {
    let names = body.input.iter().map(|info| info.name.as_str());
    call.importer.block(body, names.zip(arguments).collect())
}

/// Splits a body's results, which are fewer than `carried` only after a mistake.
fn trip<'g>(condition: Var<'g>, results: &[Var<'g>], carried: usize) -> Trip<'g> {
    let (carried, collected) = results.split_at(carried.min(results.len()));
    Trip {
        condition,
        carried: carried.to_vec(),
        collected: collected.to_vec(),
    }
}

pub(super) fn repeat<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let initial = call.inputs_from(2)?;
    let yes = call.draft.flag(true);
    let body = body(call, 2 + initial.len(), 1 + initial.len())?;
    let endless = call.draft.int(i64::MAX);
    let max_trips = call.optional_scalar(0)?.unwrap_or(endless);
    let condition = call.optional_scalar(1)?;
    // A body may declare its counter and its condition as vectors of one element.
    let as_declared = |scalar: Var<'g>, input: usize| {
        let rank = declared_axes(&body.input[input]).map_or(0, |axes| axes.len());
        scalar.widen_to(rank.min(1))
    };
    let step = |counter: Var<'g>, carried: &[Var<'g>]| {
        let mut arguments = vec![as_declared(counter, 0), as_declared(yes, 1)];
        arguments.extend(carried);
        let results = enter(call, body, arguments);
        // A loop that is given no condition ignores its body's.
        let go_on = match results.first() {
            Some(&go_on) if condition.is_some() => call
                .scalar(go_on)
                .unwrap_or_else(|error| call.draft.fail(error)),
            _ => yes,
        };
        trip(go_on, results.get(1..).unwrap_or_default(), initial.len())
    };
    Ok(call
        .draft
        .repeat(max_trips, condition.unwrap_or(yes), &initial, step))
}

pub(super) fn scan<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let is_batched = call.opset < 9;
    let inputs = call.inputs_from(usize::from(is_batched))?;
    let scanned = usize::try_from(call.required_int("num_scan_inputs")?)
        .ok()
        .filter(|count| (1..=inputs.len()).contains(count))
        .ok_or_else(|| error!(Damaged, "num_scan_inputs does not fit its inputs"))?;
    let states = inputs.len() - scanned;
    if is_batched {
        Ok(scan_batch(call, &inputs, states))
    } else {
        scan_one(call, &inputs, states)
    }
}

/// In opset 8 everything has a batch axis first, and each sequence may have a length of its own.
fn scan_batch<'g>(call: &Call<'_, 'g>, inputs: &[Var<'g>], states: usize) -> Vec<Var<'g>> {
    let yes = call.draft.flag(true);
    let time = inputs[states].size(1);
    let scan_example = |example: Var<'g>, _: &[Var<'g>]| {
        let mut own = Vec::from_iter(inputs.iter().map(|input| input.gather(0, example)));
        if let Some(lengths) = call.optional(0) {
            for x in &mut own[states..] {
                *x = x.slice(0, 0, lengths.gather(0, example));
            }
        }
        let mut outputs =
            scan_one(call, &own, states).unwrap_or_else(|error| vec![call.draft.fail(error)]);
        for y in outputs.iter_mut().skip(states) {
            *y = y.pad(0, 0, time - y.size(0), 0);
        }
        trip(yes, &outputs, 0)
    };
    call.draft
        .repeat(inputs[states].size(0), yes, &[], scan_example)
}

fn scan_one<'g>(call: &Call<'_, 'g>, inputs: &[Var<'g>], states: usize) -> Outputs<'g> {
    let body = body(call, inputs.len(), states)?;
    let setting = |name: &str, index: usize| {
        call.ints(name)
            .and_then(|all| all.get(index))
            .copied()
            .unwrap_or(0)
    };
    let directions = if call.opset < 9 {
        "directions"
    } else {
        "scan_input_directions"
    };
    let count = inputs[states].size(setting("scan_input_axes", 0));
    let mut sequences = Vec::new();
    for (index, &x) in inputs[states..].iter().enumerate() {
        let axis = resolve_axis(setting("scan_input_axes", index), x.rank())?;
        let fits = x.size(axis).equal(count);
        let mut x = call
            .draft
            .check(x, fits, "the scanned inputs differ in length");
        if setting(directions, index) != 0 {
            x = x.reverse(axis);
        }
        sequences.push((x, axis));
    }
    let yes = call.draft.flag(true);
    let step = |counter: Var<'g>, carried: &[Var<'g>]| {
        let mut arguments = carried.to_vec();
        arguments.extend(sequences.iter().map(|&(x, axis)| x.gather(axis, counter)));
        trip(yes, &enter(call, body, arguments), states)
    };
    let mut outputs = call.draft.repeat(count, yes, &inputs[..states], step);
    for (index, y) in outputs.iter_mut().skip(states).enumerate() {
        if setting("scan_output_directions", index) != 0 {
            *y = y.reverse(0);
        }
        *y = y.move_axis(0, setting("scan_output_axes", index));
    }
    Ok(outputs)
}
