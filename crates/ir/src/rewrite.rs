//! Translating one graph into another. The rewriter owns the value map and the descent into blocks.

use std::cell::RefCell;

use crate::{
    Block, Draft, Graph, LoopInputs, LoopParts, Node, Op, Origin, Result, Trip, ValueId, Var,
};

/// A translation, node by node.
pub trait Pass {
    /// The new values of `node`'s outputs, given those of its operands. [`Rewriter::copy`] keeps the node.
    fn node<'g>(
        &mut self,
        rewriter: &Rewriter<'g>,
        node: &'g Node,
        inputs: &[Var<'g>],
    ) -> Vec<Var<'g>>;
}

/// Changes no node. Types are inferred afresh, as in every pass.
pub struct Unchanged;

impl Pass for Unchanged {
    fn node<'g>(
        &mut self,
        rewriter: &Rewriter<'g>,
        node: &'g Node,
        inputs: &[Var<'g>],
    ) -> Vec<Var<'g>> {
        rewriter.copy(self, node, inputs)
    }
}

/// Translates a whole graph, keeping its inputs and outputs.
pub fn rewrite(graph: &Graph, pass: &mut impl Pass) -> Result<Graph> {
    let draft = Draft::new(graph.labels);

    Rewriter::new(graph, &draft).finish(pass, &draft.inputs_of(graph))
}

/// A translation in progress.
pub struct Rewriter<'g> {
    /// The graph being read.
    pub source: &'g Graph,
    /// The graph being written.
    pub draft: &'g Draft,
    map: RefCell<Vec<Option<Var<'g>>>>,
}

impl<'g> Rewriter<'g> {
    /// Starts with no value translated.
    pub fn new(source: &'g Graph, draft: &'g Draft) -> Self {
        Self {
            source,
            draft,
            map: RefCell::new(vec![None; source.value_count()]),
        }
    }

    /// The translation of a value. Constants are copied on first use. Reading one that was dropped fails the draft.
    pub fn get(&self, value: ValueId) -> Var<'g> {
        let mapped = self.map.borrow()[value.index()];
        mapped.unwrap_or_else(|| match self.source.constant(value) {
            Some(constant) if constant.name.is_some() => {
                self.set(value, self.draft.parameter(constant.clone()))
            }
            Some(constant) => self.set(value, self.draft.constant(constant.tensor.clone())),
            None => self.draft.poison(),
        })
    }

    /// The translations of several values.
    pub fn get_all(&self, values: &[ValueId]) -> Vec<Var<'g>> {
        values.iter().map(|&value| self.get(value)).collect()
    }

    /// Says what a value translates to.
    pub fn set(&self, value: ValueId, translation: Var<'g>) -> Var<'g> {
        self.map.borrow_mut()[value.index()] = Some(translation);
        translation
    }

    /// Says what several values translate to.
    pub fn set_all(&self, values: &[ValueId], translations: &[Var<'g>]) {
        values
            .iter()
            .zip(translations)
            .for_each(|(&value, &translation)| _ = self.set(value, translation));
    }

    /// Translates one node into the draft's open block.
    pub fn translate(&self, pass: &mut impl Pass, node: &'g Node) {
        if !self.draft.has_failed() {
            let _origin = self.draft.at(Some(node.origin.clone()));
            self.set_all(
                &node.outputs,
                &pass.node(self, node, &self.get_all(&node.inputs)),
            );
        }
    }

    /// Translates a block's nodes into the draft's open block, and gives its results.
    pub fn inline(
        &self,
        pass: &mut impl Pass,
        block: &'g Block,
        arguments: &[Var<'g>],
    ) -> Vec<Var<'g>> {
        self.set_all(&block.params, arguments);
        block
            .nodes
            .iter()
            .for_each(|node| self.translate(pass, node));
        self.get_all(&block.results)
    }

    /// Translates one trip of a loop's body.
    pub fn inline_trip(
        &self,
        pass: &mut impl Pass,
        parts: LoopParts<'g>,
        trip: Var<'g>,
        carried: &[Var<'g>],
    ) -> Trip<'g> {
        self.inline(pass, parts.body, &[&[trip], carried].concat());
        self.trip_results(parts)
    }

    /// What a loop's body hands on, once its nodes are translated.
    pub fn trip_results(&self, parts: LoopParts) -> Trip<'g> {
        Trip {
            condition: self.get(parts.go_on),
            carried: self.get_all(parts.next),
            collected: self.get_all(parts.rows),
        }
    }

    /// Adds the same node on new operands. `pass` translates its blocks.
    pub fn copy(&self, pass: &mut impl Pass, node: &'g Node, inputs: &[Var<'g>]) -> Vec<Var<'g>> {
        match &node.op {
            Op::If => self
                .draft
                .lenient_branch(inputs[0], |yes| self.inline(pass, node.side(yes), &[])),
            Op::Loop => {
                let given = LoopInputs::new(inputs);
                let body = |trip, carried: &[Var<'g>]| {
                    self.inline_trip(pass, node.loop_parts(), trip, carried)
                };
                self.draft
                    .repeat(given.max_trips, given.condition, given.initial, body)
            }
            op => self.draft.apply_many(op.clone(), inputs),
        }
    }

    /// Translates the source's body on these inputs, keeps its outputs, and finishes the draft.
    pub fn finish(&self, pass: &mut impl Pass, inputs: &[Var<'g>]) -> Result<Graph> {
        let results = self.inline(pass, &self.source.body, inputs);
        let _origin = self.draft.at(Some(Origin::Internal));
        for (output, result) in self.source.outputs.iter().zip(results) {
            self.draft.output(output.clone(), result);
        }
        self.draft.finish()
    }
}
