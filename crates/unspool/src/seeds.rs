//! Where a model's random numbers come from.
//!
//! Each example that a session runs gets the next seed, whether it comes alone or in a batch, and
//! all its draws follow from that.

use unspool_ir::internal::VarInternals;
use unspool_ir::{
    Arithmetic, Binary, DType, Dim, Draft, Graph, Input, Node, Op, Pass, Result, Rewriter, Tensor,
    ValueId, Var,
};
use unspool_oracle::Number;

/// Puts the sessions' seeds far apart, since each is followed by those of its examples.
const SPACING: u64 = 0x9e37_79b9_7f4a_7c15;
/// More examples than a batch can have.
const ANY_BATCH: i64 = 1 << 31;

/// A copy of a graph in which a function gives each seed.
pub(crate) struct Reseeded<F>(pub F);

impl<F: for<'g> Fn(&'g Draft) -> Var<'g>> Pass for Reseeded<F> {
    fn node<'g>(
        &mut self,
        rewriter: &Rewriter<'g>,
        node: &'g Node,
        inputs: &[Var<'g>],
    ) -> Vec<Var<'g>> {
        if node.op == Op::Seed {
            return vec![self.0(rewriter.draft)];
        }
        rewriter.copy(self, node, inputs)
    }
}

/// For each place where a graph takes a seed, how many examples a call has.
pub(crate) fn example_counts(graph: &Graph) -> Vec<Dim> {
    let nodes = graph.body.all_nodes();
    let seeds = nodes.iter().filter(|node| node.op == Op::Seed);
    let count = |node: &&Node| graph.content(node.inputs[0]).clone();
    let mut counts: Vec<_> = seeds.map(count).collect();
    counts.dedup();
    counts
}

/// The same program with one more input, the last, for its seed.
pub(crate) fn with_seed_input(graph: &Graph) -> Result<Graph> {
    let draft = Draft::new(graph.labels);
    let inputs = draft.inputs_of(graph);
    let mut name = String::from("seed");
    while graph.inputs.iter().any(|input| input.name == name) {
        name.push('_');
    }
    let seed = draft.input(Input::new(name, DType::I64, [])).value_id();
    Rewriter::new(graph, &draft).finish(
        &mut Reseeded(for_any_draft(|draft| draft.var(seed))),
        &inputs,
    )
}

/// Tells the compiler that a closure's result borrows from its argument.
fn for_any_draft<F: for<'g> Fn(&'g Draft) -> Var<'g>>(function: F) -> F {
    function
}

/// The sizes of one call's inputs.
struct Sizes<'a> {
    graph: &'a Graph,
    size_of: &'a dyn Fn(usize, usize) -> Option<usize>,
}

impl Arithmetic for Sizes<'_> {
    type Number = i64;

    fn number(&mut self, number: i64) -> i64 {
        number
    }

    fn size(&mut self, value: ValueId, axis: usize) -> Option<i64> {
        let input = self.graph.body.params.iter().position(|&it| it == value)?;
        (self.size_of)(input, axis).map(|size| size as i64)
    }

    fn content(&mut self, _: ValueId) -> Option<i64> {
        None
    }

    fn binary(&mut self, function: Binary, a: i64, b: i64) -> i64 {
        i64::arithmetic(function, a, b)
    }
}

/// The seed of a session's next example.
#[derive(Clone, Copy)]
pub(crate) struct Seeds(i64);

impl Seeds {
    pub fn new(seed: u64) -> Self {
        Self(seed.wrapping_mul(SPACING) as i64)
    }

    /// The seed of a call's first example, unless `graph` draws nothing. `counts` are its own, and
    /// `size_of` gives the size of an input's axis.
    pub fn take(
        &mut self,
        graph: &Graph,
        counts: &[Dim],
        size_of: &dyn Fn(usize, usize) -> Option<usize>,
    ) -> Option<Tensor> {
        let examples = |count: &Dim| {
            count
                .evaluate(&mut Sizes { graph, size_of })
                .unwrap_or(ANY_BATCH)
        };
        let first = self.0;
        self.0 = first.wrapping_add(counts.iter().map(examples).max()?);
        Some(Tensor::scalar(first))
    }
}
