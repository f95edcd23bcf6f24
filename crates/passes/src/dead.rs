//! Removes what no output depends on, down to single results of branches and loops.

use std::collections::HashMap;

use unspool_ir::{
    Graph, LoopInputs, LoopParts, Node, Op, Pass, Result, Rewriter, Trip, ValueId, Var, rewrite,
};

/// Removes the nodes, branch results and carried values that no output depends on.
pub fn remove_dead(graph: &Graph) -> Result<Graph> {
    rewrite(graph, &mut Live(live_values(graph, &graph.body.results)))
}

/// Whether `roots` depend on each value, by [`ValueId::index`].
pub(crate) fn live_values(graph: &Graph, roots: &[ValueId]) -> Vec<bool> {
    // What each carried value's parameter gets its content from.
    let mut sources = HashMap::new();
    for parts in graph.body.all_nodes().into_iter().filter_map(Node::as_loop) {
        for (at, &param) in parts.params.iter().enumerate() {
            sources.insert(param, [parts.initial[at], parts.next[at]]);
        }
    }
    let mut live = vec![false; graph.value_count()];
    let mut pending = roots.to_vec();
    while let Some(value) = pending.pop() {
        if std::mem::replace(&mut live[value.index()], true) {
            continue;
        }
        pending.extend(sources.get(&value).into_iter().flatten());
        let Some(node) = graph.definition(value) else {
            continue;
        };
        let at = value.index() - node.outputs[0].index();
        if let Some(parts) = node.as_loop() {
            let source = parts.params.iter().chain(parts.rows).nth(at);
            pending.extend([parts.max_trips, parts.condition, parts.go_on]);
            pending.extend(source);
        } else {
            pending.extend(&node.inputs);
            pending.extend(node.blocks.iter().map(|side| side.results[at]));
        }
    }
    live
}

/// See [`live_values`].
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
        parts: LoopParts<'g>,
        given: LoopInputs<Var<'g>>,
    ) {
        let LoopParts { params, stacks, .. } = parts;
        let initial = self.keep(given.initial, params);
        let body = |trip, carried: &[Var<'g>]| {
            rewriter.set_all(&self.keep(params, params), carried);
            let all = rewriter.inline_trip(self, parts, trip, &[]);
            Trip {
                condition: all.condition,
                carried: self.keep(&all.carried, params),
                collected: self.keep(&all.collected, stacks),
            }
        };
        let outputs = rewriter
            .draft
            .repeat(given.max_trips, given.condition, &initial, body);
        let kept = [self.keep(parts.finals, params), self.keep(stacks, stacks)].concat();
        rewriter.set_all(&kept, &outputs);
    }
}

impl Pass for Live {
    fn node<'g>(
        &mut self,
        rewriter: &Rewriter<'g>,
        node: &'g Node,
        inputs: &[Var<'g>],
    ) -> Vec<Var<'g>> {
        if !node.outputs.iter().any(|output| self.0[output.index()]) {
            return vec![];
        }
        if let Some(parts) = node.as_loop() {
            self.repeat(rewriter, parts, LoopInputs::new(inputs));
        } else if node.op == Op::If {
            let outputs = rewriter.draft.lenient_branch(inputs[0], |taken| {
                let results = rewriter.inline(self, node.side(taken), &[]);
                self.keep(&results, &node.outputs)
            });
            rewriter.set_all(&self.keep(&node.outputs, &node.outputs), &outputs);
        } else {
            return rewriter.copy(self, node, inputs);
        }
        vec![]
    }
}
