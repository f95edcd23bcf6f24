//! Searches for the tokens that a model writes one after another: greedy, and with a beam.

use unspool_ir::{Builder, DType, Draft, Operand, State, Var, error, sizes};

/// What a decoder looks for.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Search<'g> {
    start_token: i64,
    end_token: i64,
    max_steps: Operand<'g>,
    beam: usize,
    best: usize,
    length_penalty: f32,
}

impl<'g> Search<'g> {
    /// The first step is given `start_token`. A hypothesis ends with `end_token`, or after `max_steps` steps: a
    /// number, or an int64 scalar such as twice the length of the source.
    pub fn new(start_token: i64, end_token: i64, max_steps: impl Into<Operand<'g>>) -> Self {
        Self {
            start_token,
            end_token,
            max_steps: max_steps.into(),
            beam: 4,
            best: 1,
            length_penalty: 0.0,
        }
    }

    /// How many unfinished hypotheses a beam search keeps; 4 by default.
    #[must_use]
    pub fn beam(self, beam: usize) -> Self {
        Self { beam, ..self }
    }

    /// How many hypotheses a beam search gives; 1 by default.
    #[must_use]
    pub fn best(self, best: usize) -> Self {
        Self { best, ..self }
    }

    /// A hypothesis scores its summed log-probabilities divided by its steps to this power; 0 by default.
    #[must_use]
    pub fn length_penalty(self, length_penalty: f32) -> Self {
        Self {
            length_penalty,
            ..self
        }
    }
}

/// What a beam search gives, best first. If there are too few hypotheses, the rest score minus infinity.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Hypotheses<'g> {
    /// int64 `[best, longest]`: each one's tokens, followed by end tokens.
    pub tokens: Var<'g>,
    /// int64 `[best]`: how many tokens each has before its end.
    pub lengths: Var<'g>,
    /// float32 `[best]`.
    pub scores: Var<'g>,
}

/// Takes the likeliest token at each step. Gives the int64 tokens before the end token.
///
/// `step` takes the state and the last token, a scalar, and gives the next state and a score for each token.
///
/// ```
/// use unspool::{DType, Device, Model, Search, Session, Tensor, greedy_search};
///
/// // Counts down from the input, and ends at token 0.
/// let model = Model::build(|g| {
///     let start = g.scalar_input("from", DType::F32);
///     let tokens = greedy_search(g, start, Search::new(9, 0, 20), |wanted, _last| {
///         (wanted - 1, -(g.range(10).cast(DType::F32) - wanted).abs())
///     });
///     g.output("tokens", tokens);
/// })?;
/// let outputs = Session::new(&model, &Device::cpu())?.run([("from", Tensor::scalar(3.0))])?;
/// assert_eq!(outputs["tokens"].as_slice::<i64>()?, [3, 2, 1]);
/// # Ok::<(), unspool::Error>(())
/// ```
#[track_caller]
pub fn greedy_search<'g, S: State<'g>>(
    g: Builder<'g>,
    start: S,
    search: Search<'g>,
    step: impl FnOnce(S, Var<'g>) -> (S, Var<'g>),
) -> Var<'g> {
    let _here = Draft::of(g.constant(true)).here();
    let ((_, _, count), tokens) = g.repeat(
        search.max_steps,
        (start, g.constant(search.start_token), g.constant(0_i64)),
        |(state, last, count), _| {
            let (state, scores) = step(state, last);
            let token = scores.flatten(0, -1).argmax(0);
            let goes_on = !token.equal(search.end_token);
            (
                goes_on,
                (state, token, count + goes_on.cast(DType::I64)),
                token,
            )
        },
    );
    tokens.slice(0, 0, count)
}

/// Keeps the likeliest unfinished hypotheses at each step, and apart from them the best finished ones. It stops as
/// soon as no unfinished one can still be among those.
///
/// `step` advances all the hypotheses at once: each tensor of its state has a new first axis for them, it takes their
/// last tokens `[beam]`, and it gives logits `[beam, tokens]`. A step that works on last axes, as the cells and layers
/// of [`nn`](crate::nn) do, serves this and [`greedy_search`] alike.
#[track_caller]
pub fn beam_search<'g, S: State<'g>>(
    g: Builder<'g>,
    start: S,
    search: Search<'g>,
    step: impl FnOnce(S, Var<'g>) -> (S, Var<'g>),
) -> Hypotheses<'g> {
    let Search {
        start_token,
        end_token,
        max_steps,
        beam,
        best,
        length_penalty,
    } = search;
    let (draft, never) = (Draft::of(g.constant(true)), f32::NEG_INFINITY);
    let _here = draft.here();
    let max_steps = g.constant(0_i64).maximum(max_steps);
    if beam == 0 || best == 0 {
        draft.fail(error!(
            Invalid,
            "expected a beam and a number of best hypotheses of 1 or more, found {beam} and {best}"
        ));
    }
    let each_tensor = |state: S, mut change: &mut dyn FnMut(Var<'g>) -> Var<'g>| {
        S::from_var(state.to_var(g).map_tensors(&mut change))
    };
    let penalty = |steps: Var<'g>| steps.maximum(1).cast(DType::F32).pow(length_penalty);
    // A set of hypotheses is their tokens, lengths and scores.
    let blank = |count: usize| {
        [
            g.constant(end_token).expand(sizes![count, max_steps]),
            g.zeros(DType::I64, [count]),
            g.constant(never).expand([count]),
        ]
    };
    let best_of = |a: [Var<'g>; 3], b: [Var<'g>; 3]| {
        let [tokens, lengths, scores] = [0, 1, 2].map(|part| g.concat(0, &[a[part], b[part]]));
        let (scores, chosen) = scores.top_k(0, best);
        [tokens.gather(0, chosen), lengths.gather(0, chosen), scores]
    };

    // The search starts with one hypothesis, not with copies of it.
    let state = each_tensor(start, &mut |tensor| {
        tensor.expand([vec![g.constant(beam as i64)], tensor.sizes()].concat())
    });
    let [tokens, lengths, _] = blank(beam);
    let initial = (
        state,
        g.constant(start_token).expand([beam]),
        [tokens, lengths, g.range(beam).equal(0).select(0.0, never)],
        blank(best),
    );
    let ((.., [tokens, lengths, sums], finished), ()) = g.repeat(
        max_steps,
        initial,
        |(state, last, [tokens, lengths, sums], finished), trip| {
            let (state, logits) = step(state, last);
            let totals = logits.cast(DType::F32).log_softmax(1) + sums.unsqueeze(1);
            let finished = best_of(
                finished,
                [
                    tokens,
                    lengths,
                    totals.gather(1, end_token) / penalty(trip + 1),
                ],
            );

            let vocabulary = totals.size(1);
            let (sums, chosen) = g
                .range(vocabulary)
                .equal(end_token)
                .select(never, totals)
                .flatten(0, 1)
                .top_k(0, beam);
            let (parents, last) = (chosen / vocabulary, chosen % vocabulary);
            let tokens = g
                .range(max_steps)
                .equal(trip)
                .select(last.unsqueeze(1), tokens.gather(0, parents));
            let state = each_tensor(state, &mut |tensor| tensor.gather(0, parents));

            // Sums only fall, so the most that a hypothesis can still score is its sum over the largest penalty.
            let largest_penalty = penalty(max_steps).maximum(penalty(trip + 1));
            let can_improve = (sums.gather(0, 0) / largest_penalty).gt(finished[2].gather(0, -1));
            (
                can_improve,
                (state, last, [tokens, lengths + 1, sums], finished),
                (),
            )
        },
    );
    let [tokens, lengths, scores] = best_of(finished, [tokens, lengths, sums / penalty(lengths)]);
    Hypotheses {
        tokens: tokens.slice(1, 0, lengths.max(0)),
        lengths,
        scores,
    }
}
