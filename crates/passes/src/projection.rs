//! Writes an LSTM with a projection as a loop, because ONNX's LSTM has none.

use unspool_ir::{
    Cell, Draft, Graph, Node, Op, Pass, Recurrent, RecurrentOperands, Result, Rewriter, Trip, Var,
    error, rewrite,
};

use crate::lengths::checked_lengths;

/// Replaces each LSTM that has a projection by one loop for each direction.
pub fn projections_to_loops(graph: &Graph) -> Result<Graph> {
    rewrite(graph, &mut Projections)
}

struct Projections;

impl Pass for Projections {
    fn node<'g>(
        &mut self,
        rewriter: &Rewriter<'g>,
        node: &'g Node,
        inputs: &[Var<'g>],
    ) -> Vec<Var<'g>> {
        let Op::Recurrent(layer) = &node.op else {
            return rewriter.copy(self, node, inputs);
        };
        let mut given = layer.operands(inputs);
        let Some(projection) = given.projection else {
            return rewriter.copy(self, node, inputs);
        };
        if !is_usual_lstm(layer) || given.peepholes.is_some() {
            return vec![rewriter.draft.fail(error!(
                Unsupported,
                "only the usual LSTM exports with a projection"
            ))];
        }
        let time_first = |x: Var<'g>| {
            if layer.batch_first {
                x.transpose(0, 1)
            } else {
                x
            }
        };
        given.x = time_first(given.x);
        given.lengths = given
            .lengths
            .map(|lengths| checked_lengths(lengths, given.x.size(0)));
        let direction =
            |index| one_direction(given, projection, index, layer.direction.is_reversed(index));
        let directions: Vec<_> = (0..layer.direction.count()).map(direction).collect();
        let join = |axis, output: usize| {
            let parts = directions
                .iter()
                .filter_map(|outputs| outputs.get(output).copied());
            projection.builder().stack(axis, &parts.collect::<Vec<_>>())
        };
        vec![time_first(join(2, 0)), join(0, 1), join(0, 2)]
    }
}

fn is_usual_lstm(layer: &Recurrent) -> bool {
    let cell = Cell::Lstm {
        input_forget: false,
    };
    let usual = Recurrent::new(cell, layer.direction);
    layer.cell == cell && layer.activations == usual.activations && layer.clip.is_none()
}

/// One direction's `y`, `h` and `c`. Read backwards, a sequence waits until the loop reaches its last step.
fn one_direction<'g>(
    given: RecurrentOperands<Var<'g>>,
    projection: Var<'g>,
    index: usize,
    reversed: bool,
) -> Vec<Var<'g>> {
    let g = projection.builder();
    let dtype = projection.dtype();
    let draft = Draft::of(projection);
    let matrix = |weights: Var<'g>| weights.gather(0, index).transpose(0, 1);
    let (time, batch, width) = (given.x.size(0), given.x.size(1), projection.size(1));
    let mut sums = given.x.matmul(matrix(given.input_weights));
    if let Some(bias) = given.bias {
        let [input_bias, hidden_bias] = bias.gather(0, index).chunks(0);
        sums = sums + (input_bias + hidden_bias);
    }
    let start = |state: Option<Var<'g>>, size| {
        state.map_or_else(|| g.zeros(dtype, [batch, size]), |all| all.gather(0, index))
    };
    let initial = [start(given.h0, width), start(given.c0, projection.size(2))];
    let (hidden_weights, projection) = (matrix(given.hidden_weights), matrix(projection));
    let outputs = draft.repeat(time, draft.flag(true), &initial, |trip, state| {
        let at = if reversed { time - 1 - trip } else { trip };
        let [input, output, forget, candidate] =
            (sums.gather(0, at) + state[0].matmul(hidden_weights)).chunks(1);
        let c = forget.sigmoid() * state[1] + input.sigmoid() * candidate.tanh();
        let h = (output.sigmoid() * c.tanh()).matmul(projection);
        let live = given
            .lengths
            .map_or(draft.flag(true), |lengths| at.lt(lengths).unsqueeze(1));
        let carried = vec![live.select(h, state[0]), live.select(c, state[1])];
        Trip {
            condition: draft.flag(true),
            carried,
            collected: vec![live.select(h, 0)],
        }
    });
    let [h, c, y] = outputs[..] else {
        return vec![];
    };
    let y = y.reshape([time, batch, width]);
    vec![if reversed { y.reverse(0) } else { y }, h, c]
}
