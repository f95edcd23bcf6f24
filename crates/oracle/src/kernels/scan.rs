//! The compiled recurrence, one step of one sequence at a time.

use unspool_ir::{Graph, Layout, Result, Scan, Shape, Stored, Tensor, ValueId, with_stored};

use super::sequences::Sequences;
use super::{Outputs, Poll, evaluate};

fn step(graph: &Graph, arguments: Vec<Tensor>) -> Result<Vec<Tensor>> {
    let mut values = vec![None; graph.value_count()];
    for (param, argument) in graph.body.params.iter().zip(arguments) {
        values[param.index()] = Some(argument);
    }
    let all = |values: &[Option<Tensor>], ids: &[ValueId]| -> Vec<Tensor> {
        let constant = |id| Some(graph.constant(id)?.tensor.clone());
        ids.iter()
            .filter_map(|&id| values[id.index()].clone().or_else(|| constant(id)))
            .collect()
    };
    for node in &graph.body.nodes {
        let operands = all(&values, &node.inputs);
        let results = evaluate(&node.op, &Vec::from_iter(&operands))?;
        for (output, result) in node.outputs.iter().zip(results) {
            values[output.index()] = Some(result);
        }
    }
    Ok(all(&values, &graph.body.results))
}

/// Where the part of a tensor lies that has these first indices.
fn part(whole: &Tensor, indices: &[usize]) -> Layout {
    let layout = Layout::dense(whole.shape());
    indices
        .iter()
        .fold(layout, |layout, &index| layout.at(0, index))
}

fn write(whole: &mut Tensor, indices: &[usize], value: &Tensor) {
    let start = part(whole, indices).offset;
    with_stored!(whole.dtype(), T => {
        T::view_mut(whole)[start..][..value.len()].copy_from_slice(T::view(value));
    });
}

pub(super) fn run(scan: &Scan, inputs: &[&Tensor], poll: Poll) -> Result<Outputs> {
    let given = scan.operands(inputs);
    let axes = [0, 1].map(|axis| given.sequences[0].shape()[axis]);
    let sequences = Sequences::new(Some(given.lengths), axes, scan.joined)?;
    let batch = [sequences.lengths.len()];
    let zeros = |(position, &value): (usize, &ValueId)| {
        let ty = scan.step.ty(value).tensor().expect("a step gives tensors");
        let outer = if position < scan.states {
            &batch[..]
        } else {
            &axes
        };
        let own = ty.sizes().expect("a step's sizes are fixed");
        Tensor::zeros(
            ty.dtype,
            outer.iter().copied().chain(own).collect::<Shape>(),
        )
    };
    let results = scan.step.body.results.iter().enumerate();
    let mut outputs = results.map(zeros).collect::<Result<Outputs>>()?;
    let (finals, stacks) = outputs.split_at_mut(scan.states);

    for (sequence, &length) in sequences.lengths.iter().enumerate() {
        let initial = given
            .states
            .iter()
            .map(|all| part(all, &[sequence]).read(all));
        let mut states: Vec<_> = initial.collect();
        for time in 0..length {
            poll()?;
            let place = sequences.place(sequence, time);
            states.extend(
                given
                    .sequences
                    .iter()
                    .map(|all| part(all, &place).read(all)),
            );
            states = step(&scan.step, states)?;
            for (stack, row) in stacks.iter_mut().zip(states.drain(scan.states..)) {
                write(stack, &place, &row);
            }
        }
        for (all, state) in finals.iter_mut().zip(&states) {
            write(all, &[sequence], state);
        }
    }
    Ok(outputs)
}
