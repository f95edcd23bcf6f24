//! Removes lists of tensors.
//!
//! A list is kept as its separate elements for as long as their number is known. A loop that appends once a trip
//! collects them instead, in linear time. Any other list is one padded tensor, beside the shape of each element.

mod forms;

use std::collections::HashMap;

use unspool_ir::internal::{BuilderInternals, VarInternals};
use unspool_ir::{
    Builder, Dim, Graph, ListOp, LoopInputs, LoopParts, Node, Op, Pass, Result, Rewriter, Trip,
    Type, ValueId, Var, ensure, rewrite,
};

use crate::remove_dead;
use forms::{Form, Padded};

/// Removes every list. One that is an output is an error.
pub fn lower_lists(graph: &Graph) -> Result<Graph> {
    let is_list = |value: ValueId| matches!(graph.ty(value), Type::List(..));
    for (output, &value) in graph.outputs.iter().zip(&graph.body.results) {
        ensure!(
            !is_list(value),
            Unsupported,
            "output '{}' is a list of tensors; join it with ConcatFromSequence",
            output.name
        );
    }
    let mut readers = HashMap::<_, Vec<_>>::new();
    for node in graph.body.all_nodes() {
        for &list in node.inputs.iter().filter(|&&input| is_list(input)) {
            readers.entry(list).or_default().push(node.op.clone());
        }
    }
    let mut pass = Lists {
        forms: HashMap::new(),
        uses: graph.use_counts(),
        readers,
    };
    remove_dead(&rewrite(graph, &mut pass)?)
}

struct Lists {
    /// By the source's value.
    forms: HashMap<ValueId, Form<ValueId>>,
    uses: Vec<u32>,
    /// The operators that read each list.
    readers: HashMap<ValueId, Vec<Op>>,
}

impl Lists {
    fn get<'g>(&self, rewriter: &Rewriter<'g>, list: ValueId) -> Form<Var<'g>> {
        self.forms
            .get(&list)
            .map_or(Form::Separate(vec![]), |form| {
                form.map(|id| rewriter.draft.var(id))
            })
    }

    fn set(&mut self, list: ValueId, form: Form<Var>) {
        self.forms.insert(list, form.map(Var::value_id));
    }

    /// The tensors that stand for `values`, whose types are those of `like`, across the edge of a block.
    fn flatten<'g>(
        &self,
        rewriter: &Rewriter<'g>,
        values: &[ValueId],
        like: &[ValueId],
    ) -> Vec<Var<'g>> {
        let tensors = |(&value, &like): (&ValueId, &ValueId)| match rewriter.source.ty(like) {
            list @ Type::List(..) => {
                let g = Builder::for_draft(rewriter.draft);
                let Padded { rows, shapes } = self.get(rewriter, value).padded(g, list);
                vec![rows, shapes]
            }
            _ => vec![rewriter.get(value)],
        };
        values.iter().zip(like).flat_map(tensors).collect()
    }

    /// The inverse of [`flatten`](Self::flatten). Gives the tensors that are left.
    fn bind<'g, 't>(
        &mut self,
        rewriter: &Rewriter<'g>,
        values: &[ValueId],
        mut tensors: &'t [Var<'g>],
    ) -> &'t [Var<'g>] {
        for &value in values {
            tensors = match (rewriter.source.ty(value), tensors) {
                (Type::List(..), [rows, shapes, rest @ ..]) => {
                    self.set(value, Form::Ragged(*rows, *shapes));
                    rest
                }
                (_, [tensor, rest @ ..]) => {
                    rewriter.set(value, *tensor);
                    rest
                }
                (_, []) => &[],
            };
        }
        tensors
    }

    /// The element that a loop appends to its carried value `at` on each trip, if that is all it does with it, and
    /// the elements either cannot differ in shape or must not.
    fn appended(&self, graph: &Graph, parts: LoopParts, at: usize) -> Option<ValueId> {
        let param = parts.params[at];
        let result = parts.next[at];
        let output = parts.finals[at];
        let append = graph
            .definition(result)
            .filter(|append| append.op == Op::List(ListOp::Insert))?;
        let [list, element] = append.inputs[..] else {
            return None;
        };
        let steady = |dim: &Dim| parts.is_steady(dim);
        let shape = graph.shape(element);
        let readers = self.readers.get(&output).map_or(&[][..], Vec::as_slice);
        let needs_one_shape = |reader: &Op| match reader {
            Op::List(ListOp::Join { axis, new_axis }) => *new_axis || steady(&shape[*axis]),
            _ => false,
        };
        let only_joined = readers.len() == self.uses[output.index()] as usize
            && readers.iter().all(needs_one_shape);
        let private =
            list == param && self.uses[param.index()] == 1 && self.uses[result.index()] == 1;
        (private && (shape.iter().all(steady) || only_joined)).then_some(element)
    }

    fn repeat<'g>(
        &mut self,
        rewriter: &Rewriter<'g>,
        parts: LoopParts<'g>,
        given: LoopInputs<Var<'g>>,
    ) {
        let count = parts.params.len();
        let appended: Vec<_> = (0..count)
            .map(|at| self.appended(rewriter.source, parts, at))
            .collect();
        let kept = |all: &[ValueId]| {
            (0..count)
                .filter(|&at| appended[at].is_none())
                .map(|at| all[at])
                .collect::<Vec<_>>()
        };
        let params = kept(parts.params);
        let initial = self.flatten(rewriter, &kept(parts.initial), &params);
        let body = |trip, carried: &[Var<'g>]| {
            self.bind(rewriter, &params, carried);
            let condition = rewriter.inline_trip(self, parts, trip, &[]).condition;
            let rows = parts.rows.iter().chain(appended.iter().flatten());
            Trip {
                condition,
                carried: self.flatten(rewriter, &kept(parts.next), &params),
                collected: rows.map(|&row| rewriter.get(row)).collect(),
            }
        };
        let outputs = rewriter
            .draft
            .repeat(given.max_trips, given.condition, &initial, body);
        let unchanged = [&kept(parts.finals), parts.stacks].concat();
        let stacks = self.bind(rewriter, &unchanged, &outputs);
        for (at, &rows) in (0..count).filter(|&at| appended[at].is_some()).zip(stacks) {
            let form = match self.get(rewriter, parts.initial[at]) {
                Form::Separate(elements) if elements.is_empty() => Form::Uniform(rows),
                before => {
                    let before =
                        before.padded(rows.builder(), rewriter.source.ty(parts.finals[at]));
                    Padded::chain(&[before, Padded::uniform(rows)]).into_form()
                }
            };
            self.set(parts.finals[at], form);
        }
    }
}

impl Pass for Lists {
    fn node<'g>(
        &mut self,
        rewriter: &Rewriter<'g>,
        node: &'g Node,
        inputs: &[Var<'g>],
    ) -> Vec<Var<'g>> {
        let g = Builder::for_draft(rewriter.draft);
        let list = || self.get(rewriter, node.inputs[0]);
        match node.op {
            Op::List(ListOp::Make(_)) => self.set(node.outputs[0], Form::Separate(inputs.to_vec())),
            Op::List(ListOp::Insert) => {
                let longer = list().insert(
                    inputs[1],
                    inputs.get(2).copied(),
                    rewriter.source.ty(node.outputs[0]),
                );
                self.set(node.outputs[0], longer);
            }
            Op::List(ListOp::Erase) => {
                let shorter = list().erase(inputs[1], rewriter.source.ty(node.outputs[0]));
                self.set(node.outputs[0], shorter);
            }
            Op::List(ListOp::Unstack) => self.set(node.outputs[0], Form::Uniform(inputs[0])),
            Op::List(ListOp::At) => return list().at(inputs[1]),
            Op::List(ListOp::Length) => {
                return vec![match list() {
                    Form::Separate(elements) => g.constant(elements.len() as i64),
                    Form::Uniform(rows) | Form::Ragged(rows, _) => rows.size(0),
                }];
            }
            Op::List(ListOp::Join { axis, new_axis }) => {
                return vec![list().join(g, axis, new_axis)];
            }
            Op::If => {
                let outputs = rewriter.draft.lenient_branch(inputs[0], |taken| {
                    rewriter.inline(self, node.side(taken), &[]);
                    self.flatten(rewriter, &node.side(taken).results, &node.outputs)
                });
                self.bind(rewriter, &node.outputs, &outputs);
            }
            Op::Loop => self.repeat(rewriter, node.loop_parts(), LoopInputs::new(inputs)),
            _ => return rewriter.copy(self, node, inputs),
        }
        vec![]
    }
}
