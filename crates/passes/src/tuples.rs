//! Removes tuples. While the pass runs, every tuple is the direct result of a `Make`, so taking one apart needs no
//! node, and the `Make`s are dead at the end.

use unspool_ir::internal::BuilderInternals;
use unspool_ir::{
    Builder, Draft, Graph, LoopInputs, Node, Op, Output, Pass, Result, Rewriter, Trip, TupleOp,
    Type, ValueId, Var, rewrite,
};

use crate::remove_dead;

/// Removes every tuple. An output that is one becomes the outputs `name.0`, `name.1.0` and so on.
pub fn lower_tuples(graph: &Graph) -> Result<Graph> {
    let draft = Draft::new(graph.labels);
    let inputs = draft.inputs_of(graph);
    let results = Rewriter::new(graph, &draft).inline(&mut Everywhere, &graph.body, &inputs);
    for (output, value) in graph.outputs.iter().zip(results) {
        add_outputs(&draft, output.clone(), value);
    }
    remove_dead(&draft.finish()?)
}

/// Removes only the tuples that are built and taken apart in place.
pub fn lower_local_tuples(graph: &Graph) -> Result<Graph> {
    remove_dead(&rewrite(graph, &mut InPlace)?)
}

fn elements(value: Var<'_>) -> Option<Vec<Var<'_>>> {
    Draft::of(value)
        .definition(value)
        .filter(|(op, _)| *op == Op::Tuple(TupleOp::Make))
        .map(|(_, elements)| elements)
}

fn leaves<'g>(values: &[Var<'g>]) -> Vec<Var<'g>> {
    values
        .iter()
        .flat_map(|&value| elements(value).map_or_else(|| vec![value], |inner| leaves(&inner)))
        .collect()
}

/// Nests `leaves` as the source's values `like` are nested.
fn nest<'g>(rewriter: &Rewriter<'g>, like: &[ValueId], leaves: &[Var<'g>]) -> Vec<Var<'g>> {
    let (g, mut leaves) = (Builder::for_draft(rewriter.draft), leaves.iter().copied());
    like.iter()
        .map(|&value| g.nest_like(rewriter.source.ty(value), &mut leaves))
        .collect()
}

fn add_outputs<'g>(draft: &'g Draft, output: Output, value: Var<'g>) {
    let Some(elements) = elements(value) else {
        return draft.output(output, value);
    };
    for (index, element) in elements.into_iter().enumerate() {
        add_outputs(
            draft,
            Output::new(format!("{}.{index}", output.name)),
            element,
        );
    }
}

/// The option at a run-time `index`. Each option is a list of values, whose sizes may differ between options.
pub(crate) fn choose<'g>(index: Var<'g>, options: &[Vec<Var<'g>>]) -> Vec<Var<'g>> {
    let (draft, count) = (Draft::of(index), options.len() as i64);
    let message = format!("the index is out of range for {count} elements");
    let index = draft
        .check(index, index.ge(-count) & index.lt(count), &message)
        .modulo(count);
    let pick = |chosen: Vec<_>, (at, option): (usize, &Vec<_>)| {
        draft.branch(index.equal(at), |taken| {
            if taken { option } else { &chosen }.clone()
        })
    };
    options.iter().enumerate().fold(options[0].clone(), pick)
}

struct InPlace;

impl Pass for InPlace {
    fn node<'g>(
        &mut self,
        rewriter: &Rewriter<'g>,
        node: &'g Node,
        inputs: &[Var<'g>],
    ) -> Vec<Var<'g>> {
        if let Op::Tuple(TupleOp::Get(index)) = node.op
            && let Some(elements) = elements(inputs[0])
        {
            return vec![elements[index]];
        }
        rewriter.copy(self, node, inputs)
    }
}

struct Everywhere;

impl Pass for Everywhere {
    fn node<'g>(
        &mut self,
        rewriter: &Rewriter<'g>,
        node: &'g Node,
        inputs: &[Var<'g>],
    ) -> Vec<Var<'g>> {
        let draft = rewriter.draft;
        let flat = match &node.op {
            Op::Tuple(TupleOp::Choose) => {
                let options = elements(inputs[0]).unwrap_or_default();
                let options: Vec<_> = options.iter().map(|&it| leaves(&[it])).collect();
                choose(inputs[1], &options)
            }
            Op::If => draft.lenient_branch(inputs[0], |taken| {
                leaves(&rewriter.inline(self, node.side(taken), &[]))
            }),
            Op::Loop => {
                let parts = node.loop_parts();
                let given = LoopInputs::new(inputs);
                let body = |trip, carried: &[Var<'g>]| {
                    let params = nest(rewriter, parts.params, carried);
                    let trip = rewriter.inline_trip(self, parts, trip, &params);
                    Trip {
                        carried: leaves(&trip.carried),
                        ..trip
                    }
                };
                draft.repeat(
                    given.max_trips,
                    given.condition,
                    &leaves(given.initial),
                    body,
                )
            }
            _ => return InPlace.node(rewriter, node, inputs),
        };
        let has_tuple = node
            .outputs
            .iter()
            .any(|&output| matches!(rewriter.source.ty(output), Type::Tuple(_)));
        if has_tuple {
            nest(rewriter, &node.outputs, &flat)
        } else {
            flat
        }
    }
}
