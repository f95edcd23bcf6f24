//! Operators that work across the positions of the ragged axis, and must keep the examples apart.

use unspool_ir::internal::VarInternals;
use unspool_ir::{
    Dim, Lanes, Node, Op, Recurrent, RecurrentOperands, Reduction, Scan, ValueId, Var,
};

use super::Joiner;
use super::layout::{Layout, Rows, Spacing};
use crate::batch::layout::Span;
use crate::batch::value::{column, same};
use crate::lengths::from_start;

/// A reduction combines blocks of this many rows, twice, before it pads what is left.
const REDUCED_BLOCK: usize = 16;

impl<'g> Joiner<'g> {
    pub(super) fn across(&mut self, node: &'g Node) -> Option<()> {
        match &node.op {
            Op::Size(axis) => self.size(node, *axis),
            Op::Reshape => self.reshape(node),
            Op::Slice(axis) => self.slice(node, *axis),
            Op::Concat(axis) => self.concat(node, *axis),
            Op::Gather(axis) => self.pick(node, *axis),
            Op::Lanes(axis, function) => self.lanes(node, *axis, *function),
            Op::MatMul {
                transpose_a,
                transpose_b,
            } => self.weighted_sum(node, [*transpose_a, *transpose_b]),
            Op::Conv { .. } | Op::Pool { .. } => self.window(node),
            Op::Recurrent(layer) => self.recurrent(node, layer),
            Op::Scan(scan) => self.scan(node, scan),
            _ => None,
        }
    }

    /// A value's rows, if `axis` is its ragged one.
    fn rows_along(&mut self, value: ValueId, axis: usize) -> Option<Rows<'g>> {
        (self.ragged_axis(value)? == axis).then(|| self.rows_of(value))?
    }

    /// The compact layout of a node's result, unless its size there is fixed.
    fn result_layout(
        &mut self,
        node: &Node,
        axis: usize,
        lengths: Var<'g>,
    ) -> Option<std::rc::Rc<Layout<'g>>> {
        let dim = &self.source.shape(node.outputs[0])[axis];
        dim.fixed()
            .is_none()
            .then(|| self.layout(dim, lengths.expand([self.batcher.count])))
    }

    fn size(&mut self, node: &Node, axis: usize) -> Option<()> {
        let rows = self.rows_of(node.inputs[0])?;
        if axis == rows.axis {
            self.set_each(node.outputs[0], rows.layout.lengths);
        } else {
            let size = crate::batch::value::Value::shared(rows.data.size(axis));
            self.batcher.set(node.outputs[0], size);
        }
        Some(())
    }

    /// A reshape that merges the ragged axis with those after it, or splits them off.
    fn reshape(&mut self, node: &Node) -> Option<()> {
        let from = self.ragged_axis(node.inputs[0])?;
        let sizes: Vec<_> = node.inputs[1..]
            .iter()
            .map(|&size| self.even(size))
            .collect::<Option<_>>()?;
        let mut ragged = (0..sizes.len()).filter(|&at| sizes[at].each);
        let axis = ragged.next().filter(|_| ragged.next().is_none())?;
        let [before, dims] =
            [node.inputs[0], node.outputs[0]].map(|value| self.source.shape(value));
        if !same(&Dim::product(&before[..from]), &Dim::product(&dims[..axis])) {
            return None;
        }
        let rows = self.compact_rows_of(node.inputs[0])?;
        let lengths = self.batcher.extent(&dims[axis], &sizes[axis]).lengths?;
        let layout = self.result_layout(node, axis, lengths)?;
        let mut sizes: Vec<_> = sizes.iter().map(|size| size.data).collect();
        let given = rows.layout.lengths
            * rows
                .data
                .size_product(rows.data.sizes().split_off(from + 1));
        let wanted = layout.lengths * rows.data.size_product(sizes[axis + 1..].to_vec());
        let message = "the sizes do not have as many elements as the tensor";
        let data = self.draft.check(rows.data, given.equal(wanted), message);
        sizes[axis] = layout.total;
        self.set_rows(
            node,
            Rows {
                data: self
                    .draft
                    .apply(Op::Reshape, &[&[data], &sizes[..]].concat()),
                axis,
                layout,
            },
        )
    }

    fn slice(&mut self, node: &Node, axis: usize) -> Option<()> {
        let bound = |at: usize| Some(self.even(node.inputs[at])?.data);
        let (start, end, step) = (bound(1)?, bound(2)?, bound(3)?);
        let rows = self.rows_along(node.inputs[0], axis)?;
        let span = Span::new(rows.layout.lengths, start, end, step);
        let layout = self.result_layout(node, axis, span.length)?;
        let first = layout.by_row(rows.layout.starts + span.first);
        let places = first + layout.tables().positions * layout.by_row(span.step);
        let data = self
            .draft
            .check(rows.data, !step.equal(0), "a slice's step cannot be 0");
        self.set_rows(
            node,
            Rows {
                data: data.gather(axis, places),
                axis,
                layout,
            },
        )
    }

    /// A part of a `Concat` as rows, where each example's start, and how many it has.
    fn part(&mut self, value: ValueId, axis: usize) -> Option<[Var<'g>; 3]> {
        let Some(even) = self.even(value) else {
            let rows = self.rows_along(value, axis)?;
            return Some([rows.data, rows.layout.starts, rows.layout.lengths]);
        };
        let size = even.padded(axis);
        if !even.each {
            return Some([even.data, self.draft.int(0), size]);
        }
        let data = even.data.move_axis(0, axis).flatten(axis, axis + 1);
        Some([data, self.batcher.g.range(self.batcher.count) * size, size])
    }

    fn concat(&mut self, node: &Node, axis: usize) -> Option<()> {
        let parts: Vec<_> = node
            .inputs
            .iter()
            .map(|&part| self.part(part, axis))
            .collect::<Option<_>>()?;
        let lengths = parts
            .iter()
            .map(|[.., lengths]| *lengths)
            .reduce(|a, b| a + b)?;
        let layout = self.result_layout(node, axis, lengths)?;
        let positions = layout.tables().positions;
        // Where a part starts among all the rows, and where within its example.
        let (mut offset, mut first) = (self.draft.int(0), self.draft.int(0));
        let mut shift = None::<Var<'g>>;
        for &[data, starts, lengths] in &parts {
            let own = layout.by_row(starts + offset - first);
            shift = Some(shift.map_or(own, |earlier| {
                positions.lt(layout.by_row(first)).select(earlier, own)
            }));
            offset = offset + data.size(axis);
            first = first + lengths;
        }
        let all = self
            .batcher
            .g
            .concat(axis, &Vec::from_iter(parts.iter().map(|[data, ..]| *data)));
        self.set_rows(
            node,
            Rows {
                data: all.gather(axis, positions + shift?),
                axis,
                layout,
            },
        )
    }

    /// A gather along the ragged axis, in which each example has only its own rows to pick from.
    fn pick(&mut self, node: &Node, axis: usize) -> Option<()> {
        // An index is checked only if it moves something.
        let mut others = self
            .source
            .shape(node.inputs[0])
            .iter()
            .enumerate()
            .filter(|(at, _)| *at != axis);
        if !others.all(|(_, dim)| dim.size() > Some(0)) {
            return None;
        }
        let rows = self.rows_along(node.inputs[0], axis)?;
        let draft = self.draft;
        let picked = |indices: Var<'g>, own: &dyn Fn(Var<'g>) -> Var<'g>| {
            let size = own(rows.layout.lengths);
            let resolved = from_start(indices, size);
            let fit = resolved.ge(0) & resolved.lt(size);
            let resolved = draft.check(resolved, fit, "an index is out of range for its example");
            rows.data.gather(axis, resolved + own(rows.layout.starts))
        };
        if let Some(indices) = self.even(node.inputs[1]) {
            let rank = indices.rank();
            let all = picked(self.batcher.lifted(indices).data, &|numbers| {
                column(numbers, rank)
            });
            self.set_each(node.outputs[0], all.move_axis(axis, 0));
            return Some(());
        }
        let indices = self.compact_rows_of(node.inputs[1])?;
        let rank = indices.data.rank() - indices.axis;
        let data = picked(indices.data, &|numbers| {
            indices.layout.by_row(numbers).widen_to(rank)
        });
        self.set_rows(
            node,
            Rows {
                data,
                axis: axis + indices.axis,
                layout: indices.layout,
            },
        )
    }

    /// `[batch, ...]`, with size 1 on the ragged axis.
    fn reduce(&self, mut rows: Rows<'g>, reduction: Reduction) -> Var<'g> {
        let axis = rows.axis;
        let identity = self.draft.constant(reduction.identity(rows.data.dtype()));
        let reduced = |data| {
            self.draft
                .apply(Op::Lanes(axis + 1, Lanes::Reduce(reduction)), &[data])
        };
        for _ in 0..2 {
            let (spaced, blocks) = Layout::spaced(
                rows.layout.lengths,
                Spacing {
                    align: REDUCED_BLOCK,
                    gap: 0,
                },
            );
            let layout = Layout::compact(blocks, blocks.sum(0));
            let sizes = [layout.total, self.draft.int(REDUCED_BLOCK as i64)];
            let in_blocks = rows
                .moved_to(&spaced)
                .filled(identity)
                .data
                .unflatten(axis, sizes);
            rows = Rows {
                data: reduced(in_blocks).squeeze(axis + 1),
                axis,
                layout,
            };
        }
        reduced(rows.to_value().filled(identity).data)
    }

    fn lanes(&mut self, node: &Node, axis: usize, function: Lanes) -> Option<()> {
        let rows = self.rows_along(node.inputs[0], axis)?;
        let x = rows.data;
        let by_row = |each| Self::spread(each, axis, &rows.layout);
        let reduce = |data, reduction| self.reduce(rows.with(data), reduction);
        let data = match function {
            Lanes::Reduce(reduction) => {
                let each = reduce(x, reduction);
                self.set_each(node.outputs[0], each);
                return Some(());
            }
            Lanes::Softmax { log } => {
                let shifted = x - by_row(reduce(x, Reduction::Max));
                let total = reduce(shifted.exp(), Reduction::Sum);
                if log {
                    shifted - by_row(total.log())
                } else {
                    shifted.exp() / by_row(total)
                }
            }
            Lanes::Normalize { epsilon } => {
                let count = column(rows.layout.lengths, x.rank()).cast(x.dtype());
                let centred = x - by_row(reduce(x, Reduction::Sum) / count);
                let variance = reduce(centred * centred, Reduction::Sum) / count;
                centred / by_row((variance + epsilon.0).sqrt())
            }
            Lanes::ArgBest { .. } | Lanes::TopK { .. } | Lanes::CumSum => return None,
        };
        self.set_rows(node, rows.with(data))
    }

    /// A product that sums over the ragged axis, of a matrix and one row or column of weights.
    fn weighted_sum(&mut self, node: &Node, transposed: [bool; 2]) -> Option<()> {
        let [a, b] = [node.inputs[0], node.inputs[1]];
        let rank = self.source.shape(a).len();
        let [.., height, width] = self.source.shape(node.outputs[0]) else {
            return None;
        };
        let depths = [
            rank - 1 - usize::from(transposed[0]),
            rank - 2 + usize::from(transposed[1]),
        ];
        let agree = self.source.shape(b).len() == rank
            && self.source.shape(a)[depths[0]] == self.source.shape(b)[depths[1]];
        if !agree || !height.is(1) && !width.is(1) {
            return None;
        }
        let left = self.rows_along(a, depths[0])?;
        let right = self.rows_along(b, depths[1])?.moved_to(&left.layout);
        let axis = if height.is(1) { rank - 2 } else { rank - 1 };
        let data = left.data.move_axis(depths[0], axis) * right.data.move_axis(depths[1], axis);
        let sums = self.reduce(
            Rows {
                data,
                axis,
                layout: left.layout,
            },
            Reduction::Sum,
        );
        self.set_each(node.outputs[0], sums);
        Some(())
    }

    fn recurrent(&mut self, node: &Node, layer: &Recurrent) -> Option<()> {
        let given = layer.operands(&node.inputs);
        let (time_axis, batch_axis) = layer.time_and_batch_axes();
        if given.lengths.is_some()
            || !self.source.shape(given.x)[batch_axis].is(1)
            || self.ragged_axis(given.x)? != time_axis
        {
            return None;
        }
        let mut operands = vec![self.compact_rows_of(given.x)?.data];
        for &input in &node.inputs[1..] {
            let value = self.even(input)?;
            operands.push(match [given.h0, given.c0].contains(&Some(input)) {
                true => self.batcher.lifted(value).data.squeeze(2).transpose(0, 1),
                false => Some(value.data).filter(|_| !value.each)?,
            });
        }
        let layout = self.layouts[&self.source.shape(given.x)[time_axis]].clone();
        let operands = RecurrentOperands {
            lengths: Some(layout.lengths),
            ..layer.operands(&operands)
        };
        let outputs = self.draft.recurrent(
            &Recurrent {
                joined: true,
                ..layer.clone()
            },
            operands,
        );
        for (&state, all) in node.outputs.iter().zip(&outputs).skip(1) {
            self.set_each(state, all.transpose(0, 1).unsqueeze(2));
        }
        self.set_rows(
            node,
            Rows {
                data: outputs[0],
                axis: time_axis,
                layout,
            },
        )
    }

    /// The lengths of an example's scan are those of its sequences.
    fn scan(&mut self, node: &Node, scan: &Scan) -> Option<()> {
        let given = scan.operands(&node.inputs);
        let [time, batch, ..] = self.source.shape(given.sequences[0]) else {
            return None;
        };
        let mut operands = Vec::new();
        for &state in given.states {
            operands.push(
                self.batcher
                    .lifted(self.even(state).filter(|_| batch.is(1))?)
                    .data
                    .squeeze(1),
            );
        }
        for &sequence in given.sequences {
            let fits = self.source.shape(sequence)[0] == *time
                && batch.is(1)
                && self.ragged_axis(sequence)? == 0;
            operands.push(self.compact_rows_of(sequence).filter(|_| fits)?.data);
        }
        let layout = self.layouts[time].clone();
        operands.insert(0, layout.lengths);
        let results = self.draft.apply_many(
            Op::Scan(Scan {
                joined: true,
                ..scan.clone()
            }),
            &operands,
        );
        for (at, (&output, data)) in node.outputs.iter().zip(results).enumerate() {
            if at < scan.states {
                self.set_each(output, data.unsqueeze(1));
            } else {
                self.rows.insert(
                    output,
                    Rows {
                        data,
                        axis: 0,
                        layout: layout.clone(),
                    },
                );
            }
        }
        Some(())
    }
}
