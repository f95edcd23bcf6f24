//! Products, windows and recurrent layers. A shared weight stays one matrix, so the batch makes one product.

use unspool_ir::{Op, Recurrent, RecurrentOperands, Result, Scan, Var, Window, ensure};

use super::Batcher;
use super::value::{Value, column};

fn transposed<'g>(matrices: &Value<'g>) -> Value<'g> {
    let rank = matrices.rank();
    matrices.permuted(&Vec::from_iter((0..rank - 2).chain([rank - 1, rank - 2])))
}

impl<'g> Batcher<'g> {
    pub(super) fn matmul(&self, flags: [bool; 2], inputs: Vec<Value<'g>>) -> Value<'g> {
        let [mut a, mut b] = [0, 1].map(|at| {
            if flags[at] {
                transposed(&inputs[at])
            } else {
                inputs[at].clone()
            }
        });
        // With the shared matrix on the right, the rows of all examples make one product.
        if !a.each && a.rank() == 2 {
            return transposed(&self.matmul([true; 2], vec![b, a]));
        }
        let rank = a.rank().max(b.rank());
        let (a_depth, b_depth) = (a.rank() - 1, b.rank() - 2);
        self.unify(&mut [(&mut a, a_depth), (&mut b, b_depth)]);
        // Both are filled, since 0 times what padding may hold can be NaN.
        let a = a.filled_on([a_depth], 0);
        let b = b.filled_on([b_depth], 0);
        let mut operands = [a.clone().with_rank(rank), b.clone().with_rank(rank)];
        let mut lengths: Vec<_> = (0..rank - 2)
            .map(|axis| self.broadcast(&mut operands, axis))
            .collect();
        lengths.extend([operands[0].lengths[rank - 2], operands[1].lengths[rank - 1]]);
        // A shared operand broadcasts as it is.
        let [a, b] = [(&operands[0], a), (&operands[1], b)].map(|(aligned, given)| {
            if aligned.each {
                aligned.data
            } else {
                given.data
            }
        });
        Value::each(a.matmul(b), lengths)
    }

    /// `x`, with an axis that must have this size in every example.
    fn exactly(&self, x: Value<'g>, axis: usize, size: Var<'g>) -> Value<'g> {
        let Some(lengths) = x.lengths[axis] else {
            return x;
        };
        let message = "an example's size does not fit the weights";
        let x = self.require(x.resized(axis, size), lengths.equal(size), message);
        x.with_lengths(axis, None)
    }

    pub(super) fn windowed(
        &self,
        op: &Op,
        window: &Window,
        inputs: Vec<Value<'g>>,
    ) -> Result<Value<'g>> {
        ensure!(
            inputs[1..].iter().all(|weights| !weights.each),
            Unsupported,
            "its filters differ between examples; they must be shared"
        );
        let mut x = inputs[0].clone();
        let kernel = match op {
            Op::Pool { kernel, .. } => kernel
                .iter()
                .map(|&size| self.draft.int(size as i64))
                .collect(),
            _ => inputs[1].data.sizes().split_off(2),
        };
        if let Op::Conv { groups, .. } = op {
            x = self.exactly(x, 1, inputs[1].padded(1) * *groups);
        }
        let mut lengths = x.lengths.clone();
        for (index, taps) in kernel.into_iter().enumerate() {
            let axis = index + 2;
            let (before, after) = window.pads[index];
            let stride = window.strides[index];
            let Some(own) = x.lengths[axis] else { continue };
            let least = (taps - 1) * window.dilations[index] + 1 - (before + after);
            x = self.require(
                self.roomy(x, axis, least),
                own.ge(least),
                "an example is shorter than the window",
            );
            // Only a window that reaches past an example's end sees the padding.
            if after > 0 {
                x = x.filled_on([axis], op.window_padding());
            }
            lengths[axis] = Some((own - least + stride).maximum(0) / stride);
        }
        let mut operands = vec![x.data.flatten(0, 1)];
        operands.extend(inputs[1..].iter().map(|weights| weights.data));
        let all = self.draft.apply(op.clone(), &operands);
        let data = all.unflatten(0, [self.count, x.padded(0)]);
        Ok(Value::each(data, lengths))
    }

    /// Like a recurrent layer. The step cannot fail, so sequences of padding do no harm.
    pub(super) fn scan(&self, scan: &Scan, inputs: &[Value<'g>]) -> Vec<Value<'g>> {
        let mut operands: Vec<_> = inputs
            .iter()
            .map(|input| self.lifted(input.clone()))
            .collect();
        let first_sequence = 1 + scan.states;
        let by_time = operands[first_sequence..].iter_mut().map(|x| (x, 0));
        let time = self.unify(&mut Vec::from_iter(by_time));
        let by_sequence = operands
            .iter_mut()
            .enumerate()
            .map(|(at, x)| (x, usize::from(at >= first_sequence)));
        let sequences = self.unify(&mut Vec::from_iter(by_sequence));
        operands[0].data = self.filled(&operands[0], 0).data.minimum(time.padded);
        let merged = |(at, x): (usize, &Value<'g>)| match at < first_sequence {
            true => x.data.flatten(0, 1),
            false => x.data.transpose(0, 1).flatten(1, 2),
        };
        let operands: Vec<_> = operands.iter().enumerate().map(merged).collect();
        let split = [self.count, sequences.padded];
        let result = |(at, all): (usize, Var<'g>)| {
            let (data, outer) = match at < scan.states {
                true => (all.unflatten(0, split), vec![sequences.lengths]),
                false => (
                    all.unflatten(1, split).transpose(0, 1),
                    vec![time.lengths, sequences.lengths],
                ),
            };
            let lengths = outer.into_iter().chain(std::iter::repeat(None));
            Value::each(data, lengths.take(data.rank().saturating_sub(1)))
        };
        let results = self.draft.apply_many(Op::Scan(scan.clone()), &operands);
        results.into_iter().enumerate().map(result).collect()
    }

    /// All the sequences of all the examples become one batch with lengths.
    pub(super) fn recurrent(
        &self,
        layer: &Recurrent,
        inputs: &[Value<'g>],
    ) -> Result<Vec<Value<'g>>> {
        let given = layer.operands(&inputs.iter().collect::<Vec<_>>());
        ensure!(
            given.weights().all(|weights| !weights.each),
            Unsupported,
            "its weights differ between examples; they must be shared"
        );
        let (time_axis, batch_axis) = layer.time_and_batch_axes();
        let x = self
            .lifted(given.x.clone())
            .permuted(&[batch_axis, time_axis, 2]);
        let mut x = self.exactly(x, 2, given.input_weights.padded(2));
        let mut lengths = given.lengths.map(|lengths| self.lifted(lengths.clone()));
        let [h0, c0] = [given.h0, given.c0].map(|state| Some(self.lifted(state?.clone())));
        let cell_weights = given.projection.unwrap_or(given.hidden_weights);
        let mut h0 = h0.map(|state| self.fitted_state(state, given.hidden_weights));
        let mut c0 = c0.map(|state| self.fitted_state(state, cell_weights));

        // An example may have several sequences, on which all these must agree.
        let mut counted = vec![(&mut x, 0)];
        counted.extend(lengths.iter_mut().map(|lengths| (lengths, 0)));
        counted.extend(h0.iter_mut().chain(&mut c0).map(|state| (state, 1)));
        let sequences = self.unify(&mut counted);

        let lengths = self.sequence_lengths(&x, lengths, sequences.padded);
        let [h0, c0] = [h0, c0].map(|state| Some(state?.data.transpose(0, 1).flatten(1, 2)));
        let shared = layer.operands(&Vec::from_iter(inputs.iter().map(|input| input.data)));
        let operands = RecurrentOperands {
            x: x.data.flatten(0, 1),
            lengths: lengths.map(|all| all.flatten(0, 1)),
            h0,
            c0,
            ..shared
        };
        let layer = Recurrent {
            batch_first: true,
            ..layer.clone()
        };
        let outputs = self.draft.recurrent(&layer, operands);

        let split = [self.count, sequences.padded];
        let y_lengths = [sequences.lengths, x.lengths[1], None, None];
        let y = Value::each(outputs[0].unflatten(0, split), y_lengths);
        let mut results = vec![y.permuted(&[batch_axis, time_axis, 2, 3])];
        for last in &outputs[1..] {
            let data = last.unflatten(1, split).transpose(0, 1);
            results.push(Value::each(data, [None, sequences.lengths, None]));
        }
        Ok(results)
    }

    /// A first state, with as many directions and units as the weights that read it.
    fn fitted_state(&self, state: Value<'g>, weights: &Value<'g>) -> Value<'g> {
        let state = self.exactly(state, 0, weights.padded(0));
        self.exactly(state, 2, weights.padded(2))
    }

    /// `[batch, sequences]`: the steps of each sequence of an example's `x: [sequences, time, features]`,
    /// whose `own` lengths may say so. `None` if all have every step.
    fn sequence_lengths(
        &self,
        x: &Value<'g>,
        own: Option<Value<'g>>,
        sequences: Var<'g>,
    ) -> Option<Var<'g>> {
        let time = column(x.size(1), 1);
        let Some(own) = own else {
            return x.lengths[1].map(|_| time.expand([self.count, sequences]));
        };
        let own = self.filled(&own, 0).data;
        let message = "a length is past the end of its example's time axis";
        Some(self.draft.check(own, own.le(time), message))
    }
}
