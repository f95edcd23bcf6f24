//! `If`, `Loop` and `Scan`.

use unspool_ir::internal::VarInternals;
use unspool_ir::{Result, Trip, Var, ensure, error};
use unspool_onnx_proto::GraphProto;

use super::Outputs;
use crate::call::{Call, resolve_axis};
use crate::tensors::declared_axes;

pub(super) fn branch<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let (condition, sides) = (
        call.scalar(call.input(0)?)?,
        [call.graph("else_branch")?, call.graph("then_branch")?],
    );
    let side = |taken: bool| call.importer.block(sides[usize::from(taken)], vec![]);
    Ok(call.number(condition).map_or_else(
        || call.draft.lenient_branch(condition, side),
        |taken| side(taken != 0),
    ))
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

fn enter<'g>(call: &Call<'_, 'g>, body: &'g GraphProto, arguments: Vec<Var<'g>>) -> Vec<Var<'g>> {
    call.importer.block(
        body,
        body.input
            .iter()
            .map(|info| info.name.as_str())
            .zip(arguments)
            .collect(),
    )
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
    let (initial, yes) = (call.inputs_from(2)?, call.draft.flag(true));
    let body = body(call, 2 + initial.len(), 1 + initial.len())?;
    let max_trips = call
        .optional(0)
        .map_or(Ok(call.draft.int(i64::MAX)), |count| call.scalar(count))?;
    let condition = call
        .optional(1)
        .map(|condition| call.scalar(condition))
        .transpose()?;
    let as_declared = |scalar: Var<'g>, index| {
        scalar.widen_to(declared_axes(&body.input[index]).map_or(0, |axes| axes.len().min(1)))
    };
    Ok(call.draft.repeat(
        max_trips,
        condition.unwrap_or(yes),
        &initial,
        |counter, carried| {
            let results = enter(
                call,
                body,
                [&[as_declared(counter, 0), as_declared(yes, 1)], carried].concat(),
            );
            let go_on = results
                .first()
                .filter(|_| condition.is_some())
                .map_or(Ok(yes), |&go_on| call.scalar(go_on));
            trip(
                go_on.unwrap_or_else(|error| call.draft.fail(error)),
                results.get(1..).unwrap_or_default(),
                initial.len(),
            )
        },
    ))
}

pub(super) fn scan<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let inputs = call.inputs_from(usize::from(call.opset < 9))?;
    let scanned = usize::try_from(call.required_int("num_scan_inputs")?)
        .ok()
        .filter(|count| (1..=inputs.len()).contains(count));
    let states = inputs.len()
        - scanned.ok_or_else(|| error!(Damaged, "num_scan_inputs does not fit its inputs"))?;
    if call.opset >= 9 {
        return scan_one(call, &inputs, states);
    }
    // In opset 8 everything has a batch axis first, and each sequence may have a length of its own.
    let (yes, time) = (call.draft.flag(true), inputs[states].size(1));
    Ok(call
        .draft
        .repeat(inputs[states].size(0), yes, &[], |example, _| {
            let mut own: Vec<_> = inputs
                .iter()
                .map(|input| input.gather(0, example))
                .collect();
            if let Some(lengths) = call.optional(0) {
                own[states..]
                    .iter_mut()
                    .for_each(|x| *x = x.slice(0, 0, lengths.gather(0, example)));
            }
            let mut outputs =
                scan_one(call, &own, states).unwrap_or_else(|error| vec![call.draft.fail(error)]);
            outputs
                .iter_mut()
                .skip(states)
                .for_each(|y| *y = y.pad(0, 0, time - y.size(0), 0));
            trip(yes, &outputs, 0)
        }))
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
    let sequence = |(index, &x): (usize, &Var<'g>)| {
        let axis = resolve_axis(setting("scan_input_axes", index), x.rank())?;
        let x = call.draft.check(
            x,
            x.size(axis).equal(count),
            "the scanned inputs differ in length",
        );
        Ok((
            if setting(directions, index) != 0 {
                x.reverse(axis)
            } else {
                x
            },
            axis,
        ))
    };
    let sequences = inputs[states..]
        .iter()
        .enumerate()
        .map(sequence)
        .collect::<Result<Vec<_>>>()?;
    let yes = call.draft.flag(true);
    let mut outputs = call
        .draft
        .repeat(count, yes, &inputs[..states], |counter, carried| {
            let steps = sequences.iter().map(|(x, axis)| x.gather(*axis, counter));
            trip(
                yes,
                &enter(call, body, carried.iter().copied().chain(steps).collect()),
                states,
            )
        });
    for (index, y) in outputs.iter_mut().skip(states).enumerate() {
        *y = if setting("scan_output_directions", index) != 0 {
            y.reverse(0)
        } else {
            *y
        };
        *y = y.move_axis(0, setting("scan_output_axes", index));
    }
    Ok(outputs)
}
