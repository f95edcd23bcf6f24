//! Recurrent layers and scans, which take joined sequences with their lengths.

use unspool_ir::{Node, Op, Recurrent, RecurrentOperands, Scan};

use super::Joiner;
use super::layout::Rows;

impl Joiner<'_> {
    pub(super) fn recurrent(&mut self, node: &Node, layer: &Recurrent) -> Option<()> {
        let given = layer.operands(&node.inputs);
        let (axis, batch_axis) = layer.time_and_batch_axes();
        let is_one_sequence =
            given.lengths.is_none() && self.source.shape(given.x)[batch_axis].is(1);
        if !is_one_sequence || self.ragged_axis(given.x)? != axis {
            return None;
        }
        let mut operands = vec![self.compact_rows_of(given.x)?.data];
        for &input in &node.inputs[1..] {
            let value = self.even(input)?;
            if [given.h0, given.c0].contains(&Some(input)) {
                // The examples take the place of the one sequence.
                operands.push(self.batcher.lifted(value).data.squeeze(2).transpose(0, 1));
            } else if value.each {
                return None;
            } else {
                operands.push(value.data);
            }
        }
        let layout = self.layouts[&self.source.shape(given.x)[axis]].clone();
        let operands = RecurrentOperands {
            lengths: Some(layout.lengths),
            ..layer.operands(&operands)
        };
        let joined = Recurrent {
            joined: true,
            ..layer.clone()
        };
        let outputs = self.draft.recurrent(&joined, operands);
        for (&state, all) in node.outputs.iter().zip(&outputs).skip(1) {
            self.set_each(state, all.transpose(0, 1).unsqueeze(2));
        }
        let data = outputs[0];
        self.set_rows(node, Rows { data, axis, layout })
    }

    /// The lengths of an example's scan are those of its sequences.
    pub(super) fn scan(&mut self, node: &Node, scan: &Scan) -> Option<()> {
        let given = scan.operands(&node.inputs);
        let [time, batch, ..] = self.source.shape(given.sequences[0]) else {
            return None;
        };
        if !batch.is(1) {
            return None;
        }
        let mut operands = Vec::new();
        for &state in given.states {
            operands.push(self.batcher.lifted(self.even(state)?).data.squeeze(1));
        }
        for &sequence in given.sequences {
            if self.source.shape(sequence)[0] != *time || self.ragged_axis(sequence)? != 0 {
                return None;
            }
            operands.push(self.compact_rows_of(sequence)?.data);
        }
        let layout = self.layouts[time].clone();
        operands.insert(0, layout.lengths);
        let joined = Scan {
            joined: true,
            ..scan.clone()
        };
        let results = self.draft.apply_many(Op::Scan(joined), &operands);
        for (at, (&output, data)) in node.outputs.iter().zip(results).enumerate() {
            if at < scan.states {
                self.set_each(output, data.unsqueeze(1));
            } else {
                let rows = Rows {
                    data,
                    axis: 0,
                    layout: layout.clone(),
                };
                self.rows.insert(output, rows);
            }
        }
        Some(())
    }
}
