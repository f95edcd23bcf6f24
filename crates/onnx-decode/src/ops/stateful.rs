//! `LinearAttention` and `CausalConvWithState`: operators that take their state and give the next.

use unspool_ir::limits::MAX_SIZE;
use unspool_ir::{DType, Op, Result, Trip, Var, Window, bail, ensure};

use super::activations::swish;
use super::attention::{repeat_heads, split_heads};
use super::{Outputs, wide};
use crate::call::Call;

struct Heads {
    query_heads: usize,
    key_heads: usize,
    /// There is a state for each head of the values.
    state_heads: usize,
}

impl Heads {
    fn new(call: &Call) -> Result<Self> {
        let query_heads = call.positive("q_num_heads", None)?;
        let key_heads = call.positive("kv_num_heads", None)?;
        let has_value_heads = call.int("v_num_heads", 0) != 0;
        let state_heads = if has_value_heads {
            call.positive("v_num_heads", None)?
        } else {
            key_heads
        };
        let fit = if has_value_heads {
            query_heads == key_heads && state_heads % key_heads == 0
        } else {
            query_heads % key_heads == 0
        };
        ensure!(
            fit,
            Invalid,
            "{query_heads} query heads, {key_heads} key heads and {state_heads} value heads do not fit"
        );
        Ok(Self {
            query_heads,
            key_heads,
            state_heads,
        })
    }
}

/// The inputs of `LinearAttention` in float32, each `[batch, time, state heads, ...]` and shaped to
/// meet a state of `[key, value]`.
struct Steps<'g> {
    /// `[queries of one state, key]`.
    query: Var<'g>,
    /// `[1, key]`.
    key: Var<'g>,
    /// `[1, value]`.
    value: Var<'g>,
    /// `[key or 1, 1]`: the factor, and not its logarithm.
    decay: Option<Var<'g>>,
    /// `[1, 1]`, for each head or for all.
    rate: Option<Var<'g>>,
}

impl<'g> Steps<'g> {
    fn new(call: &Call<'_, 'g>) -> Result<Self> {
        let rules = [
            ("gated_delta", [true, true]),
            ("linear", [false, false]),
            ("gated", [true, false]),
            ("delta", [false, true]),
        ];
        let [has_decay, has_rate] = call.choice("update_rule", &rules)?;
        for (name, input, is_needed) in [("decay", 4, has_decay), ("beta", 5, has_rate)] {
            let verb = if is_needed { "needs" } else { "takes no" };
            ensure!(
                call.optional(input).is_some() == is_needed,
                Invalid,
                "its update rule {verb} {name}"
            );
        }
        let Heads {
            query_heads,
            key_heads,
            state_heads,
        } = Heads::new(call)?;

        let first = call.of_rank(0, 3)?;
        let sequence = |input| -> Result<_> {
            let x = call.of_rank(input, 3)?;
            let fits = x.size(0).equal(first.size(0)) & x.size(1).equal(first.size(1));
            Ok(call.require(
                x.cast(DType::F32),
                fits,
                "the inputs differ in batch or length",
            ))
        };
        let for_each_state = |x: Var<'g>| match state_heads / key_heads {
            1 => x,
            times => repeat_heads(x, 2, call.draft.int(times as i64)),
        };
        let query = split_heads(
            split_heads(sequence(0)?, key_heads),
            query_heads / key_heads,
        );
        let query = match call.float("scale", 0.0) {
            0.0 => query / query.size(4).cast(DType::F32).sqrt(),
            scale => query * scale,
        };
        let decay = has_decay.then(|| sequence(4)).transpose()?;
        let rate = has_rate.then(|| sequence(5)).transpose()?;
        Ok(Self {
            query: for_each_state(query),
            key: for_each_state(split_heads(sequence(1)?, key_heads)).unsqueeze(3),
            value: split_heads(sequence(2)?, state_heads).unsqueeze(3),
            decay: decay.map(|decay| split_heads(decay.exp(), state_heads).unsqueeze(4)),
            rate: rate.map(|rate| rate.unsqueeze(3).unsqueeze(4)),
        })
    }

    /// The state after step `t`.
    fn advance(&self, state: Var<'g>, t: Var<'g>) -> Var<'g> {
        let key = self.key.gather(1, t);
        let value = self.value.gather(1, t);
        let decayed = self.decay.map_or(state, |decay| state * decay.gather(1, t));
        let update = self.rate.map_or(value, |rate| {
            rate.gather(1, t) * (value - key.matmul(decayed))
        });
        decayed + key.transpose(2, 3) * update
    }
}

fn initial_state<'g>(call: &Call<'_, 'g>, steps: &Steps<'g>) -> Result<Var<'g>> {
    let sizes = [
        steps.key.size(0),
        steps.value.size(2),
        steps.key.size(4),
        steps.value.size(4),
    ];
    let Some(past) = call.optional_of_rank(3, 4)? else {
        return Ok(call.g.zeros(DType::F32, sizes));
    };
    let fits = (0..4).fold(call.draft.flag(true), |all, axis| {
        all & past.size(axis).equal(sizes[axis])
    });
    let message = "expected past_state to be [batch, heads, key, value]";
    Ok(call.require(past.cast(DType::F32), fits, message))
}

/// A counted loop over time, whose state is `[batch, heads, key, value]`.
pub(super) fn linear_attention<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let steps = Steps::new(call)?;
    let initial = initial_state(call, &steps)?;
    let yes = call.draft.flag(true);
    let step = |t: Var<'g>, carried: &[Var<'g>]| {
        let state = steps.advance(carried[0], t);
        let row = steps.query.gather(1, t).matmul(state).flatten(1, 3);
        let mut collected = vec![row];
        collected.extend(call.wants(2).then_some(state));
        Trip {
            condition: yes,
            carried: vec![state],
            collected,
        }
    };
    let results = call.draft.repeat(steps.key.size(1), yes, &[initial], step);
    let [last, rows, states @ ..] = &results[..] else {
        return Ok(vec![]);
    };
    let dtype = call.input(0)?.dtype();
    let state_dtype = call.optional(3).map_or(dtype, Var::dtype);
    let mut outputs = vec![rows.transpose(0, 1).cast(dtype), last.cast(state_dtype)];
    outputs.extend(
        states
            .iter()
            .map(|states| states.transpose(0, 1).cast(state_dtype)),
    );
    Ok(outputs)
}

pub(super) fn causal_conv<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let x = call.of_rank(0, 3)?;
    let weights = call.of_rank(1, 3)?;
    let dilation = call.positive("dilation", Some(1))?;
    let is_gated = call.choice(
        "activation",
        &[("none", false), ("silu", true), ("swish", true)],
    )?;
    let [Some(groups @ 1..), _, Some(taps @ 1..)] =
        [0, 1, 2].map(|axis| call.draft.dim(weights, axis).size())
    else {
        bail!(
            Unsupported,
            "expected weights of a known shape that is not empty, found {}",
            call.draft.ty(weights)
        )
    };
    let history = (taps - 1).saturating_mul(dilation);
    ensure!(
        history < MAX_SIZE,
        Limit,
        "a history of {history} steps exceeds the limit of {MAX_SIZE}"
    );
    // The padding at the end lets a window fit an input of no steps.
    let (operand, pads) = match call.optional(3) {
        Some(past) => {
            let message = "expected past_state to hold (kernel - 1) * dilation steps";
            let past = call.require(past, past.size(2).equal(history), message);
            (call.g.concat(2, &[past, x]), (0, 1))
        }
        None => (x, (history, history.max(1))),
    };
    let time = x.size(2);
    let window = Box::new(Window {
        dilations: vec![dilation],
        pads: vec![pads],
        ..Window::dense(1)
    });
    let operands: Vec<_> = [operand, weights]
        .into_iter()
        .chain(call.optional(2))
        .collect();
    let y = call
        .draft
        .apply(Op::Conv { window, groups }, &operands)
        .slice(2, 0, time);
    let y = if is_gated {
        swish(wide(y), 1.0).cast(x.dtype())
    } else {
        y
    };
    Ok(vec![
        y,
        operand.pad(2, pads.0, 0, 0).slice(2, time, time + history),
    ])
}
