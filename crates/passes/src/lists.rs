//! Removes lists of tensors.
//!
//! A list is kept as its separate elements for as long as their number is known. A loop that appends once a trip
//! collects them instead, in linear time. Any other list is one padded tensor, beside the shape of each element.

use std::collections::HashMap;

use unspool_ir::internal::{BuilderInternals, VarInternals};
use unspool_ir::{
    Builder, DType, Dim, Draft, Graph, ListOp, LoopInputs, LoopParts, Node, Op, Pass, Result,
    Rewriter, Trip, Type, ValueId, Var, bail, error, resolve_index, rewrite,
};

use crate::lengths::from_start;
use crate::remove_dead;
use crate::tuples::choose;

/// Removes every list. One that is an output is an error.
pub fn lower_lists(graph: &Graph) -> Result<Graph> {
    let is_list = |value: ValueId| matches!(graph.ty(value), Type::List(..));
    if let Some((output, _)) = graph
        .outputs
        .iter()
        .zip(&graph.body.results)
        .find(|(_, value)| is_list(**value))
    {
        bail!(
            Unsupported,
            "output '{}' is a list of tensors; join it with ConcatFromSequence",
            output.name
        );
    }
    let mut readers = HashMap::<_, Vec<_>>::new();
    for node in graph.body.all_nodes() {
        node.inputs
            .iter()
            .filter(|&&input| is_list(input))
            .for_each(|&list| readers.entry(list).or_default().push(node.op.clone()));
    }
    remove_dead(&rewrite(
        graph,
        &mut Lists {
            forms: HashMap::new(),
            uses: graph.use_counts(),
            readers,
        },
    )?)
}

/// A list, as values of the new graph.
#[derive(Clone)]
enum Form<T> {
    Separate(Vec<T>),
    /// Elements of one shape, stacked.
    Uniform(T),
    /// Elements padded to one shape and stacked, and their own shapes as int64 `[count, rank]`.
    Ragged(T, T),
}

impl<T: Copy> Form<T> {
    fn map<U>(&self, convert: impl Fn(T) -> U) -> Form<U> {
        match self {
            Self::Separate(elements) => {
                Form::Separate(elements.iter().copied().map(convert).collect())
            }
            Self::Uniform(rows) => Form::Uniform(convert(*rows)),
            Self::Ragged(rows, shapes) => Form::Ragged(convert(*rows), convert(*shapes)),
        }
    }
}

/// The rows and shapes of a list in its most general form.
type Padded<'g> = [Var<'g>; 2];

fn uniform(rows: Var<'_>) -> Padded<'_> {
    let (g, sizes) = (rows.builder(), rows.sizes());
    let shape = if sizes.len() > 1 {
        g.stack(0, &sizes[1..])
    } else {
        g.zeros(DType::I64, [0])
    };
    [rows, shape.expand([sizes[0], shape.size(0)])]
}

fn chain<'g>(parts: &[Padded<'g>]) -> Padded<'g> {
    let (g, mut rows) = (
        parts[0][0].builder(),
        parts.iter().map(|part| part[0]).collect::<Vec<_>>(),
    );
    for axis in 1..rows[0].rank() {
        let largest = rows.iter().fold(g.constant(0_i64), |largest, part| {
            largest.maximum(part.size(axis))
        });
        rows.iter_mut()
            .for_each(|part| *part = part.pad(axis, 0, largest - part.size(axis), 0));
    }
    [
        g.concat(0, &rows),
        g.concat(0, &parts.iter().map(|part| part[1]).collect::<Vec<_>>()),
    ]
}

impl<'g> Form<Var<'g>> {
    /// `like` is the type of the list, which says what an empty one holds.
    fn padded(&self, g: Builder<'g>, like: &Type) -> Padded<'g> {
        match (self, like) {
            (Self::Separate(elements), Type::List(dtype, shape)) if elements.is_empty() => {
                uniform(g.zeros(
                    *dtype,
                    vec![0; 1 + shape.as_ref().map_or(0, |shape| shape.len())],
                ))
            }
            (Self::Separate(elements), _) => chain(
                &elements
                    .iter()
                    .map(|x| uniform(x.unsqueeze(0)))
                    .collect::<Vec<_>>(),
            ),
            (Self::Uniform(rows), _) => uniform(*rows),
            (Self::Ragged(rows, shapes), _) => [*rows, *shapes],
        }
    }

    fn insert(self, element: Var<'g>, position: Option<Var<'g>>, like: &Type) -> Self {
        let (g, draft) = (element.builder(), Draft::of(element));
        if let Self::Separate(elements) = &self {
            let count = elements.len() as i64;
            if let Some(at) = position
                .map_or(Some(count), |at| draft.content(at).fixed())
                .filter(|at| (-count..=count).contains(at))
            {
                let (before, after) =
                    elements.split_at(if at < 0 { at + count } else { at } as usize);
                return Self::Separate([before, &[element], after].concat());
            }
        }
        let (old, new) = (self.padded(g, like), uniform(element.unsqueeze(0)));
        let [rows, shapes] = match position {
            None => chain(&[old, new]),
            Some(at) => {
                let count = old[0].size(0);
                let at = draft.check(
                    at,
                    at.ge(-count) & at.le(count),
                    "the position is out of range for the list",
                );
                chain(&[
                    old.map(|x| x.slice(0, 0, at)),
                    new,
                    old.map(|x| x.slice(0, at, i64::MAX)),
                ])
            }
        };
        Self::Ragged(rows, shapes)
    }

    fn erase(self, position: Var<'g>, like: &Type) -> Self {
        let g = position.builder();
        let draft = Draft::of(position);
        let known = draft.content(position).fixed();
        if let Self::Separate(elements) = &self
            && let Some(at) = known.and_then(|at| resolve_index(at, elements.len()).ok())
        {
            return Self::Separate([&elements[..at], &elements[at + 1..]].concat());
        }
        let without = |all: Var<'g>| {
            let count = all.size(0);
            let is_inside = position.ge(-count) & position.lt(count);
            let all = draft.check(all, is_inside, "the position is out of range for the list");
            // Taking from either end copies nothing.
            match known {
                Some(-1) => all.slice(0, 0, -1),
                Some(0) => all.slice(0, 1, i64::MAX),
                _ => {
                    let at = from_start(position, count);
                    g.concat(0, &[all.slice(0, 0, at), all.slice(0, at + 1, i64::MAX)])
                }
            }
        };
        if let Self::Uniform(rows) = self {
            return Self::Uniform(without(rows));
        }
        let [rows, shapes] = self.padded(g, like).map(without);
        Self::Ragged(rows, shapes)
    }

    fn at(self, position: Var<'g>) -> Vec<Var<'g>> {
        let draft = Draft::of(position);
        vec![match self {
            Self::Separate(elements) if elements.is_empty() => {
                draft.fail(error!(Invalid, "the list is empty"))
            }
            Self::Separate(elements) => {
                return choose(
                    position,
                    &elements.into_iter().map(|x| vec![x]).collect::<Vec<_>>(),
                );
            }
            Self::Uniform(rows) => rows.gather(0, position),
            Self::Ragged(rows, shapes) => {
                let (element, shape) = (rows.gather(0, position), shapes.gather(0, position));
                (0..element.rank()).fold(element, |x, axis| x.slice(axis, 0, shape.gather(0, axis)))
            }
        }]
    }

    fn join(self, g: Builder<'g>, axis: usize, new_axis: bool) -> Var<'g> {
        let (rows, shapes) = match self {
            Self::Separate(elements) => {
                return if new_axis {
                    g.stack(axis, &elements)
                } else {
                    g.concat(axis, &elements)
                };
            }
            Self::Uniform(rows) => (rows, None),
            Self::Ragged(rows, shapes) => (rows, Some(shapes)),
        };
        let draft = Draft::of(rows);
        let mut rows = draft.check(rows, rows.size(0).gt(0), "an empty list cannot be joined");
        if let Some(shapes) = shapes {
            let may_differ =
                g.range(rows.rank() - 1)
                    .equal(if new_axis { -1 } else { axis as i64 });
            let fit = shapes.equal(uniform(rows)[1]) | may_differ;
            rows = draft.check(rows, fit, "the elements of the list differ in shape");
        }
        if new_axis {
            return rows.move_axis(0, axis);
        }
        let joined = rows.move_axis(0, axis).flatten(axis, axis + 1);
        let Some(shapes) = shapes else { return joined };
        // Each padded position tells its place in the result where it is. Padding tells a spare one.
        let sizes = shapes.gather(1, axis);
        let total = sizes.sum(0);
        let offsets = g.range(rows.size(axis + 1));
        let starts = (sizes.cumsum(0) - sizes).unsqueeze(1);
        let places = offsets
            .lt(sizes.unsqueeze(1))
            .select(starts + offsets, total);
        let positions = g.range(joined.size(axis));
        let sources = g
            .zeros(DType::I64, [total + 1])
            .scatter(0, places.flatten(0, 1), positions);
        joined.gather(axis, sources.slice(0, 0, total))
    }
}

struct Lists {
    /// By the source's value.
    forms: HashMap<ValueId, Form<ValueId>>,
    uses: Vec<u32>,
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
            list @ Type::List(..) => self
                .get(rewriter, value)
                .padded(Builder::for_draft(rewriter.draft), list)
                .to_vec(),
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
        let needs_one_shape = |reader: &Op| matches!(reader, Op::List(ListOp::Join { axis, new_axis }) if *new_axis || steady(&shape[*axis]));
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
        let outputs = rewriter.draft.repeat(
            given.max_trips,
            given.condition,
            &initial,
            |trip, carried| {
                self.bind(rewriter, &params, carried);
                let condition = rewriter.inline_trip(self, parts, trip, &[]).condition;
                let rows = parts.rows.iter().chain(appended.iter().flatten());
                let carried = self.flatten(rewriter, &kept(parts.next), &params);
                Trip {
                    condition,
                    carried,
                    collected: rows.map(|&row| rewriter.get(row)).collect(),
                }
            },
        );
        let stacks = self.bind(
            rewriter,
            &[&kept(parts.finals), parts.stacks].concat(),
            &outputs,
        );
        for (at, &rows) in (0..count).filter(|&at| appended[at].is_some()).zip(stacks) {
            let form = match self.get(rewriter, parts.initial[at]) {
                Form::Separate(elements) if elements.is_empty() => Form::Uniform(rows),
                before => {
                    let [rows, shapes] = chain(&[
                        before.padded(rows.builder(), rewriter.source.ty(parts.finals[at])),
                        uniform(rows),
                    ]);
                    Form::Ragged(rows, shapes)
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
