//! Reductions, softmax, sorting and the other functions of one axis, none of which may see padding.

use unspool_ir::{Dim, Lanes, Op, Reduction, Var};

use super::Batcher;
use super::value::{Extent, Value, column};

const TOO_FEW: &str = "an example has too few elements";

impl<'g> Batcher<'g> {
    pub(super) fn lanes(
        &self,
        axis: usize,
        function: Lanes,
        inputs: &[Value<'g>],
        dims: &[Dim],
    ) -> Vec<Value<'g>> {
        let x = self.lifted(inputs[0].clone());
        let own = x.lengths[axis];
        let apply = |x: &Value<'g>| self.draft.apply(Op::Lanes(axis + 1, function), &[x.data]);
        let (data, lengths) = match function {
            Lanes::Reduce(reduction) => (self.reduced(&x, axis, reduction), None),
            Lanes::ArgBest { largest, last } => {
                let one = Extent::even(self.draft.int(1));
                let mut best = apply(&self.with_losing_padding(x.clone(), axis, largest, one));
                // The padding wins a tie to the last index, which the last element then shares.
                if last && let Some(own) = own {
                    best = best.minimum(column(own - 1, x.rank()));
                }
                (best, None)
            }
            Lanes::TopK { largest } => {
                let k = self.extent(&dims[axis], &inputs[1]);
                return self.top_k(x, axis, largest, k);
            }
            Lanes::CumSum => (apply(&x), own),
            Lanes::Softmax { .. } => (apply(&self.neutral(&x, axis, Reduction::Max)), own),
            Lanes::Normalize { .. } if own.is_none() => (apply(&x), own),
            Lanes::Normalize { epsilon } => (self.normalized(&x, axis, epsilon.0), own),
        };
        vec![x.with(data).with_lengths(axis, lengths)]
    }

    /// With padding on an axis that does not change a reduction.
    fn neutral(&self, x: &Value<'g>, axis: usize, reduction: Reduction) -> Value<'g> {
        let identity = self.draft.constant(reduction.identity(x.data.dtype()));
        x.filled_on([axis], identity)
    }

    fn reduced(&self, x: &Value<'g>, axis: usize, reduction: Reduction) -> Var<'g> {
        let op = Op::Lanes(axis + 1, Lanes::Reduce(reduction));
        self.draft
            .apply(op, &[self.neutral(x, axis, reduction).data])
    }

    fn normalized(&self, x: &Value<'g>, axis: usize, epsilon: f32) -> Var<'g> {
        let count = column(x.size(axis), x.rank()).cast(x.data.dtype());
        let mean = |data| self.reduced(&x.with(data), axis, Reduction::Sum) / count;
        let centred = x.data - mean(x.data);
        centred / (mean(centred * centred) + epsilon).sqrt()
    }

    /// Ready for picking its best `count` elements. The padding is at the end, so it loses every
    /// tie to the first index.
    fn with_losing_padding(
        &self,
        mut x: Value<'g>,
        axis: usize,
        largest: bool,
        count: Extent<'g>,
    ) -> Value<'g> {
        if let Some(own) = x.lengths[axis] {
            x = self.roomy(x, axis, count.padded);
            x = self.require(x, own.ge(count.size()), TOO_FEW);
        }
        let best = if largest {
            Reduction::Max
        } else {
            Reduction::Min
        };
        self.neutral(&x, axis, best)
    }

    fn top_k(&self, x: Value<'g>, axis: usize, largest: bool, mut k: Extent<'g>) -> Vec<Value<'g>> {
        if k.lengths.is_some() {
            // Only an example that is inactive or refused asks for more.
            k.padded = k.padded.minimum(x.padded(axis));
        }
        let x = self.require(x.clone(), k.size().le(x.size(axis)), TOO_FEW);
        let x = self.with_losing_padding(x, axis, largest, k);
        let results = if x.lengths[axis].is_some() && !largest && x.data.dtype().is_float() {
            self.smallest(x.data, axis + 1, k.padded, x.within([axis]))
        } else {
            let op = Op::Lanes(axis + 1, Lanes::TopK { largest });
            self.draft.apply_many(op, &[x.data, k.padded])
        };
        let lengths = k.lengths.map(|lengths| lengths.minimum(k.padded));
        let result = |data| x.with(data).with_lengths(axis, lengths);
        results.into_iter().map(result).collect()
    }

    /// The `k` smallest floats and their indices, where all but those `inside` is infinite padding.
    ///
    /// NaN comes after infinity, but must come before the padding. Padding with NaN would say so,
    /// but ONNX gives NaN no order. So the numbers are ranked first, and what is left by its class.
    fn smallest(
        &self,
        x: Var<'g>,
        axis: usize,
        k: Var<'g>,
        inside: Option<Var<'g>>,
    ) -> Vec<Var<'g>> {
        let ranked = |keys: Var<'g>| {
            let op = Op::Lanes(axis, Lanes::TopK { largest: false });
            self.draft.apply_many(op, &[keys, k])
        };
        let is_nan = x.is_nan();
        let by_number = ranked(is_nan.select(f64::INFINITY, x));
        let is_last = inside.map_or(is_nan, |inside| is_nan | !inside);
        let classes = is_last.select(2.0, x.lt(f64::INFINITY).select(0.0, 1.0));
        let is_number = by_number[0].lt(f64::INFINITY);
        let indices = is_number.select(by_number[1], ranked(classes)[1]);
        vec![x.gather_along(axis, indices), indices]
    }
}
