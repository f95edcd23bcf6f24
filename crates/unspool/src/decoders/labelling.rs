//! Decoders that step through the frames of an encoder: CTC, a linear-chain CRF, and a transducer.

use unspool_ir::{DType, Draft, State, Var, error, sizes};

/// Tokens, and where in the input each was found.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Transcript<'g> {
    /// int64 `[count]`.
    pub tokens: Var<'g>,
    /// int64 `[count]`: the frame at which each token starts.
    pub frames: Var<'g>,
}

impl<'g> Transcript<'g> {
    /// Keeps the tokens at which a boolean vector is true.
    fn of(tokens: Var<'g>, frames: Var<'g>, is_kept: Var<'g>) -> Self {
        let counted = is_kept.cast(DType::I64);
        let count = counted.sum(0);
        let so_far = counted.cumsum(0);
        let positions = tokens.builder().range(tokens.size(0));
        // A permutation that moves the kept ones to the front, so that no size depends on the data until the slice.
        let places = is_kept.select(so_far - 1, count + positions - so_far);
        let [tokens, frames] =
            [tokens, frames].map(|all| all.scatter(0, places, all).slice(0, 0, count));
        Self { tokens, frames }
    }
}

#[track_caller]
fn expect_rank(value: Var<'_>, name: &str, axes: &[&str]) {
    let draft = Draft::of(value);
    if value.rank() != axes.len() {
        draft.fail(error!(
            Invalid,
            "expected the {name} to be [{}], found {}",
            axes.join(", "),
            draft.ty(value)
        ));
    }
}

/// Takes the likeliest token of each frame of `scores: [time, tokens]`, merges the repeats, and drops
/// the `blank`s. A negative `blank` counts from the last token.
///
/// ```
/// use unspool::{DType, Device, Model, Session, Tensor, axes, greedy_ctc};
///
/// let model = Model::build(|g| {
///     let scores = g.input("scores", DType::F32, axes!["time", 2]);
///     g.output("tokens", greedy_ctc(scores, 0).tokens);
/// })?;
/// let scores = Tensor::new([4, 2], vec![0.1_f32, 0.9, 0.2, 0.8, 0.7, 0.3, 0.4, 0.6])?;
/// let outputs = Session::new(&model, &Device::cpu())?.run([("scores", scores)])?;
/// assert_eq!(outputs["tokens"].as_slice::<i64>()?, [1, 1]);
/// # Ok::<(), unspool::Error>(())
/// ```
#[track_caller]
pub fn greedy_ctc(scores: Var<'_>, blank: i64) -> Transcript<'_> {
    let _here = Draft::of(scores).here();
    expect_rank(scores, "scores", &["time", "tokens"]);
    let g = scores.builder();
    // This resolves a negative blank, and refuses one that is no token.
    let blank = g.range(scores.size(1)).gather(0, blank);
    let time = scores.size(0);
    let best = scores.argmax(1);
    let before = best.pad(0, 1, 0, -1).slice(0, 0, time);
    Transcript::of(
        best,
        g.range(time),
        !best.equal(blank) & !best.equal(before),
    )
}

/// The scores of a linear-chain conditional random field, as `torchcrf` and AllenNLP hold them.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Crf<'g> {
    transitions: Var<'g>,
    start: Option<Var<'g>>,
    end: Option<Var<'g>>,
}

impl<'g> Crf<'g> {
    /// `transitions` is `[from, to]`. Minus infinity forbids a step.
    pub fn new(transitions: Var<'g>) -> Self {
        Self {
            transitions,
            start: None,
            end: None,
        }
    }

    /// The score `[tags]` of starting with each tag; 0 by default.
    #[must_use]
    pub fn start(self, scores: Var<'g>) -> Self {
        Self {
            start: Some(scores),
            ..self
        }
    }

    /// The score `[tags]` of ending with each tag; 0 by default.
    #[must_use]
    pub fn end(self, scores: Var<'g>) -> Self {
        Self {
            end: Some(scores),
            ..self
        }
    }
}

/// The best path through a [`Crf`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Tagging<'g> {
    /// int64 `[time]`.
    pub tags: Var<'g>,
    /// The sum of the path's scores, which is 0 for no steps.
    pub score: Var<'g>,
}

/// Finds the tags with the highest total score for `emissions: [time, tags]`. Ties go to the lower tag.
#[track_caller]
pub fn viterbi<'g>(emissions: Var<'g>, crf: Crf<'g>) -> Tagging<'g> {
    let _here = Draft::of(emissions).here();
    expect_rank(emissions, "emissions", &["time", "tags"]);
    expect_rank(crf.transitions, "transitions", &["from", "to"]);
    let g = emissions.builder();
    let zeros = g.zeros(emissions.dtype(), [emissions.size(1)]);
    let [start, end] = [crf.start, crf.end].map(|scores| {
        scores.inspect(|&scores| expect_rank(scores, "scores of the start and the end", &["tags"]));
        scores.map_or(zeros, |scores| scores + zeros)
    });
    // The state is the best score of arriving at each tag, and of leaving it.
    let ((_, leaving), sources) = g.scan(emissions, (start, zeros), |(arriving, _), emission| {
        let leaving = arriving + emission;
        let steps = leaving.unsqueeze(1) + crf.transitions;
        ((steps.max(0), leaving), steps.argmax(0))
    });
    let totals = leaving + end;
    let time = emissions.size(0);
    // Row `t` of the sources leads back from step `t + 1`, so the last row is never read.
    let (_, backwards) = g.for_loop(time, totals.argmax(0), |tag, trip| {
        let row = sources.gather(0, (time - 2 - trip).maximum(0));
        (row.gather(0, tag), tag)
    });
    Tagging {
        tags: backwards.reverse(0),
        score: time.gt(0).select(totals.max(0), 0),
    }
}

/// How a transducer is searched.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Transducer {
    blank: i64,
    start_token: i64,
    max_symbols: usize,
}

impl Transducer {
    /// `blank` is the token that moves on to the next frame.
    pub fn new(blank: i64) -> Self {
        Self {
            blank,
            start_token: blank,
            max_symbols: 10,
        }
    }

    /// What the predictor is given first; the blank by default.
    #[must_use]
    pub fn start_token(self, start_token: i64) -> Self {
        Self {
            start_token,
            ..self
        }
    }

    /// After this many tokens of one frame the search moves on; 10 by default.
    #[must_use]
    pub fn max_symbols(self, max_symbols: usize) -> Self {
        Self {
            max_symbols,
            ..self
        }
    }
}

/// Takes a transducer's likeliest token until that is the blank, for each of the `frames` on the first axis.
///
/// `predict` takes its state and the last token, a scalar, and gives the next state and a prediction.
/// `join` takes a frame and the latest prediction, and gives a score for each token.
#[track_caller]
pub fn greedy_transducer<'g, S: State<'g>>(
    frames: Var<'g>,
    start: S,
    transducer: Transducer,
    predict: impl Fn(S, Var<'g>) -> (S, Var<'g>),
    join: impl FnOnce(Var<'g>, Var<'g>) -> Var<'g>,
) -> Transcript<'g> {
    let draft = Draft::of(frames);
    let _here = draft.here();
    let Transducer {
        blank,
        start_token,
        max_symbols,
    } = transducer;
    if max_symbols == 0 || blank < 0 {
        draft.fail(error!(
            Invalid,
            "expected a blank of 0 or more, and 1 or more symbols for a frame, \
             found {blank} and {max_symbols}"
        ));
    }
    let g = frames.builder();
    let time = frames.size(0);
    let zero = g.constant(0_i64);
    let predictor = predict(start, g.constant(start_token)).to_var(g);
    let (_, (tokens, places)) = g.while_loop(
        (predictor, zero, zero),
        |(_, frame, _)| frame.lt(time),
        |(predictor, frame, symbols)| {
            let scores = join(frames.gather(0, frame), predictor.get(1));
            let token = scores.reshape(sizes![-1]).argmax(0);
            let is_blank = token.equal(blank);
            let advanced = || predict(S::from_var(predictor.get(0)), token).to_var(g);
            let next = g.if_else(is_blank, || predictor, advanced);
            let moves_on = is_blank | (symbols + 1).ge(max_symbols);
            let next_frame = frame + moves_on.cast(DType::I64);
            let symbols = moves_on.select(0, symbols + 1);
            ((next, next_frame, symbols), (token, frame))
        },
    );
    Transcript::of(tokens, places, !tokens.equal(blank))
}
