//! `Attention` and `RotaryEmbedding`.

use unspool_ir::internal::VarInternals;
use unspool_ir::{DType, Result, Var, bail, ensure};

use super::{Outputs, one, wide};
use crate::call::Call;

/// Cuts the last axis into `[heads, size]`.
pub(super) fn split_heads(x: Var<'_>, heads: usize) -> Var<'_> {
    x.unflatten(-1, [x.builder().constant(heads as i64), x.size(-1) / heads])
}

/// Gives each head on `axis` to this many neighbours.
pub(super) fn repeat_heads<'g>(x: Var<'g>, axis: usize, times: Var<'g>) -> Var<'g> {
    let mut sizes = x.sizes();
    sizes.insert(sizes.len().min(axis + 1), times);
    x.unsqueeze(axis + 1).expand(sizes).flatten(axis, axis + 1)
}

/// An input as `[batch, heads, time, size]`. One of rank 3 has as many heads as the attribute says.
fn by_head<'g>(call: &Call<'_, 'g>, input: usize, attribute: &str) -> Result<Var<'g>> {
    let x = call.input(input)?;
    match x.rank() {
        3 => Ok(split_heads(x, call.positive(attribute, None)?).transpose(1, 2)),
        _ => call.of_rank(input, 4),
    }
}

/// The inverse of [`by_head`] for the first input.
fn as_given<'g>(call: &Call<'_, 'g>, x: Var<'g>) -> Result<Var<'g>> {
    let given = call.input(0)?;
    let x = x.cast(given.dtype());
    Ok(if given.rank() == 3 {
        x.transpose(1, 2).flatten(2, 3)
    } else {
        x
    })
}

/// Which keys each query may see for their positions alone, if there is any limit.
fn visible<'g>(call: &Call<'_, 'g>, queries: Var<'g>, keys: Var<'g>) -> Result<Option<Var<'g>>> {
    let lengths = call
        .optional(6)
        .map(|lengths| lengths.cast(DType::I64).widen_to(4));
    let first_query = match (call.optional(4), lengths) {
        (Some(_), Some(_)) => bail!(Invalid, "nonpad_kv_seqlen cannot go with past_key"),
        (Some(past), None) => past.size(2),
        (None, Some(lengths)) => lengths - queries,
        (None, None) => call.draft.int(0),
    };
    let key = call.g.range(keys);
    let ahead = key - (call.g.range(queries).unsqueeze(1) + first_query);
    let window = |name| Some(call.int(name, -1)).filter(|&size| size >= 0);
    let limits = [
        call.flag("is_causal", false).then(|| ahead.le(0)),
        window("left_window_size").map(|size| ahead.ge(-size)),
        window("right_window_size").map(|size| ahead.le(size)),
        lengths.map(|lengths| key.lt(lengths)),
    ];
    Ok(limits.into_iter().flatten().reduce(|all, one| all & one))
}

/// What is added to the scores, which is minus infinity for a key that a query may not see.
fn bias<'g>(call: &Call<'_, 'g>, scores: Var<'g>) -> Result<Option<Var<'g>>> {
    let keys = scores.size(3);
    let never = scores.scalar_like(f64::NEG_INFINITY);
    let given = call.optional(3).map(|mask| {
        let bias = match mask.dtype() {
            DType::Bool => mask.select(0, never),
            _ => mask.cast(scores.dtype()),
        };
        bias.pad(-1, 0, keys - bias.size(-1), never)
    });
    let visible = visible(call, scores.size(2), keys)?;
    Ok(visible
        .map(|visible| visible.select(given.unwrap_or(scores.scalar_like(0)), never))
        .or(given))
}

pub(super) fn attention<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let query = by_head(call, 0, "q_num_heads")?;
    ensure!(
        call.optional(4).is_some() == call.optional(5).is_some(),
        Invalid,
        "expected both past_key and past_value, or neither"
    );
    let present = |input, past| -> Result<_> {
        let new = by_head(call, input, "kv_num_heads")?;
        Ok(call
            .optional(past)
            .map_or(new, |past| call.g.concat(2, &[past, new])))
    };
    let key = present(1, 4)?;
    let value = present(2, 5)?;
    let for_each_query_head = |x: Var<'g>| {
        let times = query.size(1) / x.size(1);
        if call.draft.content(times).is(1) {
            wide(x)
        } else {
            repeat_heads(wide(x), 1, times)
        }
    };

    let scaled = match call.optional_float("scale") {
        Some(scale) => wide(query) * scale,
        None => wide(query) / query.size(3).cast(wide(query).dtype()).sqrt(),
    };
    let scores = scaled.matmul(for_each_query_head(key).transpose(2, 3));
    let cap = call.float("softcap", 0.0);
    let capped = if cap > 0.0 {
        (scores / cap).tanh() * cap
    } else {
        scores
    };
    let bias = bias(call, scores)?;
    let biased = bias.map_or(capped, |bias| capped + bias);
    // A query that may see no key attends to nothing.
    let weights = bias.map_or(biased.softmax(3), |bias| {
        let is_blind = bias.max(-1).unsqueeze(-1).equal(f64::NEG_INFINITY);
        is_blind.select(0, biased.softmax(3))
    });
    let y = weights.matmul(for_each_query_head(value).cast(weights.dtype()));

    let mode = call.int("qk_matmul_output_mode", 0);
    let stages = [scores, capped, biased, weights];
    let Some(stage) = usize::try_from(mode).ok().and_then(|mode| stages.get(mode)) else {
        bail!(
            Invalid,
            "expected qk_matmul_output_mode to be from 0 to 3, found {mode}"
        )
    };
    Ok(vec![
        as_given(call, y)?,
        key,
        value,
        stage.cast(query.dtype()),
    ])
}

pub(super) fn rotary_embedding<'g>(call: &Call<'_, 'g>) -> Outputs<'g> {
    let x = by_head(call, 0, "num_heads")?;
    let width = match call.int("rotary_embedding_dim", 0) {
        0 => x.size(3),
        width => call.draft.int(width),
    };
    let half = width / 2;
    let table = |input| -> Result<_> {
        let table = match call.optional(3) {
            Some(positions) => call.of_rank(input, 2)?.gather(0, positions),
            None => call.of_rank(input, 3)?,
        };
        let fits = (table.size(-1) * 2).equal(width);
        Ok(call
            .require(
                table,
                fits,
                "expected a cosine and a sine for each pair that is rotated",
            )
            .unsqueeze(1))
    };
    let cos = table(1)?;
    let sin = table(2)?;
    let is_interleaved = call.flag("interleaved", false);
    let [real, imaginary] = if is_interleaved {
        [0, 1].map(|first| x.slice_by(3, first, width, 2))
    } else {
        [x.slice(3, 0, half), x.slice(3, half, width)]
    };
    let parts = [real * cos - imaginary * sin, real * sin + imaginary * cos];
    let rotated = if is_interleaved {
        call.g.stack(4, &parts).flatten(3, 4)
    } else {
        call.g.concat(3, &parts)
    };
    let is_whole = call.draft.content(width) == call.draft.dim(x, 3);
    let y = if is_whole {
        rotated
    } else {
        call.g.concat(3, &[rotated, x.slice(3, width, i64::MAX)])
    };
    one(as_given(call, y)?)
}
