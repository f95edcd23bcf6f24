//! Removes what no output depends on, down to single results of branches and loops.

use std::collections::HashMap;

use unspool_ir::{Block, Graph, Node, Op, Pass, Result, Rewriter, Trip, ValueId, Var, rewrite};

/// Removes the nodes, branch results and carried values that no output depends on.
pub fn remove_dead(graph: &Graph) -> Result<Graph> {
    rewrite(graph, &mut Live(live_values(graph, &graph.body.results)))
}

/// Whether `roots` depend on each value, by [`ValueId::index`].
pub(crate) fn live_values(graph: &Graph, roots: &[ValueId]) -> Vec<bool> {
    let loops = graph
        .body
        .all_nodes()
        .into_iter()
        .filter(|node| node.op == Op::Loop);
    let carried: HashMap<_, _> = loops
        .flat_map(|node| {
            node.blocks[0]
                .params
                .iter()
                .enumerate()
                .skip(1)
                .map(move |(at, &param)| (param, (node, at)))
        })
        .collect();
    let (mut live, mut pending) = (vec![false; graph.value_count()], roots.to_vec());
    while let Some(value) = pending.pop() {
        if std::mem::replace(&mut live[value.index()], true) {
            continue;
        }
        if let Some(&(node, at)) = carried.get(&value) {
            pending.extend([node.inputs[1 + at], node.blocks[0].results[at]]);
        }
        let Some(node) = graph.definition(value) else {
            continue;
        };
        let at = value.index() - node.outputs[0].index();
        match &node.blocks[..] {
            [yes, no] => pending.extend([node.inputs[0], yes.results[at], no.results[at]]),
            [body] => {
                let source = body.params.get(1 + at).unwrap_or(&body.results[1 + at]);
                pending.extend([node.inputs[0], node.inputs[1], body.results[0], *source]);
            }
            _ => pending.extend(&node.inputs),
        }
    }
    live
}

struct Live(Vec<bool>);

impl Live {
    /// The members of `items` whose counterpart in `keys` is live.
    fn keep<T: Copy>(&self, items: &[T], keys: &[ValueId]) -> Vec<T> {
        items
            .iter()
            .zip(keys)
            .filter(|(_, key)| self.0[key.index()])
            .map(|(&item, _)| item)
            .collect()
    }

    fn repeat<'g>(
        &mut self,
        rewriter: &Rewriter<'g>,
        node: &'g Node,
        body: &'g Block,
        inputs: &[Var<'g>],
    ) {
        let params = &body.params[1..];
        let (finals, stacked) = node.outputs.split_at(params.len());
        let outputs = rewriter.draft.repeat(
            inputs[0],
            inputs[1],
            &self.keep(&inputs[2..], params),
            |trip, carried| {
                rewriter.set_all(&self.keep(params, params), carried);
                let results = rewriter.inline(self, body, &[trip]);
                let (next, rows) = results[1..].split_at(params.len());
                Trip {
                    condition: results[0],
                    carried: self.keep(next, params),
                    collected: self.keep(rows, stacked),
                }
            },
        );
        rewriter.set_all(
            &[self.keep(finals, params), self.keep(stacked, stacked)].concat(),
            &outputs,
        );
    }
}

impl Pass for Live {
    fn node<'g>(
        &mut self,
        rewriter: &Rewriter<'g>,
        node: &'g Node,
        inputs: &[Var<'g>],
    ) -> Vec<Var<'g>> {
        match &node.blocks[..] {
            _ if !node.outputs.iter().any(|output| self.0[output.index()]) => {}
            [] => return rewriter.copy(self, node, inputs),
            [body] => self.repeat(rewriter, node, body, inputs),
            _ => {
                let outputs = rewriter.draft.lenient_branch(inputs[0], |taken| {
                    let results = rewriter.inline(self, node.side(taken), &[]);
                    self.keep(&results, &node.outputs)
                });
                rewriter.set_all(&self.keep(&node.outputs, &node.outputs), &outputs);
            }
        }
        vec![]
    }
}
