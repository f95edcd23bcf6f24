//! A chunk of no steps gives no steps, also where ONNX's `Reshape` would read its length of 0 as
//! "copy the operand's size". The importer's test for that would hide the time axis from the pass.

use unspool_ir::{Binary, Draft, Graph, Node, Op, Pass, Result, Rewriter, Var, rewrite};

/// Replaces each `if time == 0 { x.size(axis) } else { time }` by `time`.
pub fn keep_empty_chunks(graph: &Graph) -> Result<Graph> {
    rewrite(graph, &mut KeepEmpty)
}

struct KeepEmpty;

impl Pass for KeepEmpty {
    fn node<'g>(
        &mut self,
        rewriter: &Rewriter<'g>,
        node: &'g Node,
        inputs: &[Var<'g>],
    ) -> Vec<Var<'g>> {
        match (&node.op, inputs) {
            (Op::Select, &[condition, copy, size]) if copies_for_zero(condition, copy, size) => {
                vec![size]
            }
            _ => rewriter.copy(self, node, inputs),
        }
    }
}

fn copies_for_zero<'g>(condition: Var<'g>, copy: Var<'g>, size: Var<'g>) -> bool {
    let draft = Draft::of(size);
    let Some((Op::Binary(Binary::Equal), compared)) = draft.definition(condition) else {
        return false;
    };
    let time = draft.content(size);
    time.fixed().is_none()
        && !time.reads_data()
        && draft.content(compared[0]) == time
        && draft.content(compared[1]).is(0)
        && matches!(draft.definition(copy), Some((Op::Size(_), _)))
}
