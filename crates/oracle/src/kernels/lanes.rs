//! Reductions, softmax, sorting and the other functions of one axis.

use std::cmp::Ordering;

use smallvec::smallvec;
use unspool_ir::{DType, Lanes, Reduction, Result, Stored, Tensor};

use super::elementwise::Number;
use super::{Outputs, Poll, split_at_axis};

const LANES_PER_POLL: usize = 64;

pub(super) fn apply<T: Number>(
    axis: usize,
    function: Lanes,
    x: &Tensor,
    shape: &[usize],
    poll: Poll,
) -> Result<Outputs> {
    let dtype = x.dtype();
    let (outer, size, inner) = split_at_axis(x.shape(), axis);
    let (count, kept) = (shape.iter().product(), shape[axis]);
    let sorts = matches!(function, Lanes::ArgBest { .. } | Lanes::TopK { .. });
    let mut values = vec![T::default(); count];
    let mut indices = vec![0_i64; if sorts { count } else { 0 }];
    let mut lane = Vec::new();
    let mut order = Vec::new();
    let identity = match function {
        Lanes::Reduce(reduction) => T::view(&reduction.identity(dtype))[0],
        _ => T::default(),
    };
    for number in (0..outer * inner).take_while(|_| kept > 0) {
        let (block, within) = (number / inner, number % inner);
        if number % LANES_PER_POLL == 0 {
            poll()?;
        }
        lane.clear();
        lane.extend((0..size).map(|index| T::view(x)[(block * size + index) * inner + within]));
        match function {
            Lanes::Reduce(reduction) => {
                let total = reduce(reduction, identity, &lane);
                lane.splice(.., [total]);
            }
            Lanes::ArgBest { largest, last } => order = vec![best(&lane, largest, last)],
            Lanes::TopK { largest } => {
                order = top(&lane, kept, largest);
                lane = order.iter().map(|&index| lane[index]).collect();
            }
            Lanes::CumSum => running_sums(&mut lane, dtype),
            Lanes::Softmax { log } => softmax(&mut lane, log),
            Lanes::Normalize { epsilon } => normalize(&mut lane, epsilon.0.into()),
        }
        let positions = (0..kept).map(|index| (block * kept + index) * inner + within);
        for (position, value) in positions.clone().zip(&lane) {
            values[position] = value.wrapped(dtype);
        }
        for (position, &index) in positions.zip(&order) {
            indices[position] = index as i64;
        }
    }
    Ok(match function {
        Lanes::ArgBest { .. } => smallvec![i64::tensor(DType::I64, shape, indices)],
        Lanes::TopK { .. } => smallvec![
            T::tensor(dtype, shape, values),
            i64::tensor(DType::I64, shape, indices)
        ],
        _ => smallvec![T::tensor(dtype, shape, values)],
    })
}

/// In halves, which keeps the rounding error of a long float32 sum small.
fn reduce<T: Number>(reduction: Reduction, identity: T, lane: &[T]) -> T {
    if lane.len() <= 64 {
        return lane.iter().fold(identity, |total, &value| {
            T::combine(reduction, total, value)
        });
    }
    let (left, right) = lane.split_at(lane.len() / 2);
    T::combine(
        reduction,
        reduce(reduction, identity, left),
        reduce(reduction, identity, right),
    )
}

fn is_nan<T: Stored>(value: T) -> bool {
    value.partial_cmp(&value).is_none()
}

fn best<T: Stored>(lane: &[T], largest: bool, last: bool) -> usize {
    let beats = |a: T, b: T| if largest { a > b } else { a < b } || (is_nan(a) && !is_nan(b));
    let replaces = |new: T, old: T| {
        if last {
            !beats(old, new)
        } else {
            beats(new, old)
        }
    };
    (1..lane.len()).fold(0, |best, index| {
        if replaces(lane[index], lane[best]) {
            index
        } else {
            best
        }
    })
}

fn top<T: Stored>(lane: &[T], k: usize, largest: bool) -> Vec<usize> {
    let ascending = |a: T, b: T| {
        a.partial_cmp(&b)
            .unwrap_or_else(|| is_nan(a).cmp(&is_nan(b)))
    };
    let before = |&a: &usize, &b: &usize| -> Ordering {
        if largest {
            ascending(lane[b], lane[a])
        } else {
            ascending(lane[a], lane[b])
        }
        .then(a.cmp(&b))
    };
    let mut order: Vec<_> = (0..lane.len()).collect();
    order.select_nth_unstable_by(k - 1, before);
    order.truncate(k);
    order.sort_unstable_by(before);
    order
}

fn running_sums<T: Number>(lane: &mut [T], dtype: DType) {
    let (mut exact, mut wide) = (T::default(), 0.0);
    for value in lane {
        (exact, wide) = (
            T::combine(Reduction::Sum, exact, *value),
            wide + value.convert::<f64>(),
        );
        *value = if dtype.is_float() {
            T::from_f64(wide)
        } else {
            exact
        };
    }
}

fn softmax<T: Stored>(lane: &mut [T], log: bool) {
    let largest = lane
        .iter()
        .map(|value| value.convert())
        .fold(f64::NEG_INFINITY, f64::max);
    let total: f64 = lane
        .iter()
        .map(|value| (value.convert::<f64>() - largest).exp())
        .sum();
    for value in lane {
        let shifted = value.convert::<f64>() - largest;
        *value = T::from_f64(if log {
            shifted - total.ln()
        } else {
            shifted.exp() / total
        });
    }
}

fn normalize<T: Stored>(lane: &mut [T], epsilon: f64) {
    let count = lane.len() as f64;
    let mean = lane.iter().map(|value| value.convert::<f64>()).sum::<f64>() / count;
    let variance = lane
        .iter()
        .map(|value| (value.convert::<f64>() - mean).powi(2))
        .sum::<f64>()
        / count;
    let scale = 1.0 / (variance + epsilon).sqrt();
    lane.iter_mut()
        .for_each(|value| *value = T::from_f64((value.convert::<f64>() - mean) * scale));
}
