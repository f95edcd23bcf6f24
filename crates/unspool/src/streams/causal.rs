//! Proves that a model gives the same results chunk by chunk as whole, once its recurrent layers keep their state.

use std::collections::HashMap;

use unspool_ir::{AxisUse, Dim, Direction, Graph, Node, Op, Result, ValueId, bail, ensure};

/// How a value depends on time. Any other is the same for every chunk.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    /// One element for each step, along this axis.
    Steps(usize),
    /// A function of all the steps so far.
    Summary,
    /// A function of the chunk's length, which may only be used as a size.
    Length,
}

/// The recurrent layers that run over time, or an error that names the first node to look across chunks otherwise.
pub(super) fn layers_over_time(graph: &Graph) -> Result<Vec<*const Node>> {
    let mut times = graph
        .body
        .params
        .iter()
        .flat_map(|&input| graph.shape(input))
        .filter(|dim| dim.fixed().is_none());
    let Some(time) = times.next() else {
        bail!(
            Invalid,
            "the model has no time axis: no input has a size that is not fixed"
        )
    };
    ensure!(
        times.all(|other| other == time),
        Unsupported,
        "several axes could be time; name the state with StreamOptions::state"
    );
    let axis_of = |value: ValueId| graph.shape(value).iter().position(|dim| dim == time);
    let mut roles: HashMap<_, _> = graph
        .body
        .params
        .iter()
        .filter_map(|&input| Some((input, Role::Steps(axis_of(input)?))))
        .collect();
    let mut layers = Vec::new();
    for node in &graph.body.nodes {
        let operands: Vec<_> = node
            .reads()
            .map(|value| roles.get(&value).copied())
            .collect();
        let Some(role) = role(graph, time, node, &operands).map_err(|reason| {
            unspool_ir::error!(
                Unsupported,
                "{node} cannot be streamed: {reason}. To carry what it needs, name it with StreamOptions::state"
            )
        })?
        else {
            continue;
        };
        roles.extend(node.outputs.iter().map(|&output| match role {
            // A layer's states have their axes in another order than its output.
            Role::Steps(axis) => (output, Role::Steps(axis_of(output).unwrap_or(axis))),
            Role::Summary | Role::Length => (output, role),
        }));
        if matches!(&node.op, Op::Recurrent(layer) if role == Role::Steps(layer.time_and_batch_axes().0))
        {
            roles.extend(
                node.outputs[1..]
                    .iter()
                    .map(|&state| (state, Role::Summary)),
            );
            layers.push(std::sync::Arc::as_ptr(node));
        }
    }
    Ok(layers)
}

fn role(
    graph: &Graph,
    time: &Dim,
    node: &Node,
    operands: &[Option<Role>],
) -> Result<Option<Role>, &'static str> {
    let takes_sizes = matches!(
        node.op,
        Op::Reshape | Op::Expand | Op::Check(_) | Op::Slice(_)
    );
    let is_full_lengths = |value: ValueId| {
        let mut node = graph.definition(value);
        while let Some(Node {
            op: Op::Cast(_),
            inputs,
            ..
        }) = node
        {
            node = graph.definition(inputs[0]);
        }
        node.is_some_and(|node| {
            node.op == Op::Expand
                && graph
                    .ty(node.inputs[0])
                    .tensor()
                    .is_some_and(|size| size.value == *time)
        })
    };
    let is_size = |at: usize| match &node.op {
        Op::Recurrent(layer) => layer
            .operands(&node.inputs)
            .lengths
            .is_some_and(|lengths| lengths == node.inputs[at] && is_full_lengths(lengths)),
        _ => takes_sizes && at > 0 && operands[at] == Some(Role::Length),
    };
    let data: Vec<_> = (0..operands.len())
        .filter(|&at| !is_size(at))
        .filter_map(|at| Some((at, operands[at]?)))
        .collect();
    let result = graph.shape(node.outputs[0]);
    let mut varying = (0..result.len()).filter(|&axis| result[axis].contains(time));
    let output_axis = varying.next();
    let all = |role: Role| data.iter().all(|operand| operand.1 == role);
    match node.op {
        Op::Size(_) => {
            return Ok(graph
                .ty(node.outputs[0])
                .tensor()
                .filter(|size| size.value.contains(time))
                .map(|_| Role::Length));
        }
        _ if data.is_empty() && output_axis.is_none() && !matches!(node.op, Op::Slice(_))
            || operands.iter().all(Option::is_none) =>
        {
            return Ok(None);
        }
        _ if !data.is_empty() && output_axis.is_none() && all(Role::Summary) => {
            return Ok(Some(Role::Summary));
        }
        _ if !data.is_empty()
            && output_axis.is_none()
            && all(Role::Length)
            && node.blocks.is_empty() =>
        {
            return Ok(Some(Role::Length));
        }
        _ if !node.blocks.is_empty() => {
            return Err("it is a loop or a branch that sees the whole chunk");
        }
        _ => {}
    }
    let Some(axis) = output_axis.filter(|&axis| result[axis] == *time && varying.next().is_none())
    else {
        return Err("it reduces or resizes the time axis");
    };
    for &(at, role) in &data {
        let Role::Steps(own) = role else {
            return Err("it gives every step something of the whole chunk");
        };
        match graph.axis_use(node, at, own) {
            AxisUse::Kept(to) if to == axis => {}
            AxisUse::Measured | AxisUse::Checked => {}
            AxisUse::Scanned(_) => {
                if !matches!(&node.op, Op::Recurrent(layer) if layer.direction == Direction::Forward)
                {
                    return Err("it reads its sequence in reverse");
                }
            }
            AxisUse::Kept(_) | AxisUse::Repeated(_) | AxisUse::Windowed(_) | AxisUse::Mixed => {
                return Err("it mixes the steps of the time axis");
            }
        }
    }
    if data.is_empty() && node.op != Op::Expand {
        Err("it depends on a step's position in the chunk")
    } else {
        Ok(Some(Role::Steps(axis)))
    }
}
