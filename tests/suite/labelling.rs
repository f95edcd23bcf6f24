//! Greedy CTC, Viterbi and greedy transducer search, each against a plain reference.

use fastrand::Rng;
use unspool::{
    Builder, Crf, DType, Model, NamedTensors, Tensor, Transcript, Transducer, Var, axes,
    greedy_ctc, greedy_transducer, viterbi,
};

use crate::operators::check_alone_and_batched;
use crate::support::{assert_refused, ints, named, random};

const TOKENS: usize = 3;

/// Checks a model of `x: [n, TOKENS]` against a function of its rows.
fn check(
    lengths: &[usize],
    build: impl for<'g> FnOnce(Builder<'g>, Var<'g>),
    reference: impl Fn(Vec<&[f64]>) -> NamedTensors,
) -> Vec<NamedTensors> {
    let model = Model::build(|g| build(g, g.input("x", DType::F32, axes!["n", TOKENS]))).unwrap();
    let mut rng = Rng::with_seed(0);
    let examples = Vec::from_iter(
        lengths
            .iter()
            .map(|&length| named([("x", random(&mut rng, &[length, TOKENS]))])),
    );
    let expected = examples
        .iter()
        .map(|inputs| reference(inputs["x"].to_vec().chunks(TOKENS).collect()));
    let expected: Vec<_> = expected.collect();
    check_alone_and_batched(&model, &examples, &expected, "decoder");
    expected
}

fn output<'g>(g: Builder<'g>, transcript: Transcript<'g>) {
    g.output("tokens", transcript.tokens);
    g.output("frames", transcript.frames);
}

fn transcript(found: &[(usize, usize)]) -> NamedTensors {
    let (tokens, frames): (Vec<_>, Vec<_>) = found
        .iter()
        .map(|&(token, frame)| (token as i64, frame as i64))
        .unzip();
    named([("tokens", ints(&tokens)), ("frames", ints(&frames))])
}

fn best(scores: &[f64]) -> usize {
    (0..scores.len())
        .max_by(|&a, &b| scores[a].total_cmp(&scores[b]))
        .unwrap()
}

#[test]
fn greedy_ctc_merges_repeats_and_drops_blanks() {
    for (given, blank) in [(0, 0), (-1, TOKENS - 1)] {
        check(
            &[20, 0, 1, 33],
            |g, x| output(g, greedy_ctc(x, given)),
            |rows| {
                let tokens: Vec<_> = rows.into_iter().map(best).collect();
                let starts = (0..tokens.len())
                    .filter(|&at| tokens[at] != blank && (at == 0 || tokens[at - 1] != tokens[at]));
                transcript(&Vec::from_iter(starts.map(|at| (tokens[at], at))))
            },
        );
    }
    let flat = Model::build(|g| output(g, greedy_ctc(g.input("x", DType::F32, ["n"]), 0)));
    assert_refused(flat, &["labelling.rs", "[time, tokens]"]);
}

#[test]
fn viterbi_finds_the_best_of_all_paths() {
    let mut rng = Rng::with_seed(1);
    let mut steps = random(&mut rng, &[TOKENS, TOKENS]).to_vec::<f64>();
    steps[1] = f64::NEG_INFINITY;
    let [start, end] = [(); 2].map(|()| random(&mut rng, &[TOKENS]).to_vec::<f64>());
    check(
        &[6, 1, 0, 2, 7],
        |g, x| {
            let [steps, start, end] =
                [&steps, &start, &end].map(|it| g.tensor(&it[..]).cast(DType::F32));
            let found = viterbi(
                x,
                Crf::new(steps.reshape([TOKENS, TOKENS]))
                    .start(start)
                    .end(end),
            );
            g.output("tags", found.tags);
            g.output("score", found.score);
        },
        |rows| {
            let time = rows.len() as u32;
            let path = |number: usize| {
                Vec::from_iter((0..time).map(|at| number / TOKENS.pow(at) % TOKENS))
            };
            let score = |tags: &[usize]| {
                let emitted: f64 = tags.iter().zip(&rows).map(|(&tag, row)| row[tag]).sum();
                let stepped: f64 = tags
                    .windows(2)
                    .map(|pair| steps[pair[0] * TOKENS + pair[1]])
                    .sum();
                let edges = tags
                    .first()
                    .zip(tags.last())
                    .map_or(0.0, |(&first, &last)| start[first] + end[last]);
                emitted + stepped + edges
            };
            let scores = Vec::from_iter((0..TOKENS.pow(time)).map(|number| score(&path(number))));
            let tags = path(best(&scores));
            named([
                ("score", Tensor::scalar(score(&tags))),
                ("tags", tags.iter().map(|&tag| tag as i64).collect()),
            ])
        },
    );
}

#[test]
fn a_transducer_emits_until_the_blank_or_its_limit() {
    let table = random(&mut Rng::with_seed(5), &[TOKENS, TOKENS]);
    let (blank, limit) = (1, 2);
    let expected = check(
        &[9, 0, 1, 14],
        |g, x| {
            let options = Transducer::new(blank as i64)
                .start_token(0)
                .max_symbols(limit);
            let found = greedy_transducer(
                x,
                g.zeros(DType::F32, [TOKENS]),
                options,
                |state, token| {
                    let state = state * 0.5 + g.tensor(table.clone()).gather(0, token);
                    (state, state.tanh())
                },
                |frame, prediction| frame + prediction,
            );
            output(g, found);
        },
        |rows| {
            let table = table.to_vec::<f64>();
            let mut state = table[..TOKENS].to_vec();
            let mut found = Vec::new();
            for (frame, row) in rows.iter().enumerate() {
                for _ in 0..limit {
                    let token = best(&Vec::from_iter(
                        (0..TOKENS).map(|at| row[at] + state[at].tanh()),
                    ));
                    if token == blank {
                        break;
                    }
                    found.push((token, frame));
                    (0..TOKENS)
                        .for_each(|at| state[at] = state[at] * 0.5 + table[token * TOKENS + at]);
                }
            }
            transcript(&found)
        },
    );
    let frames = expected[3]["frames"].to_vec::<i64>();
    let counts =
        Vec::from_iter((0..14).map(|frame| frames.iter().filter(|&&it| it == frame).count()));
    assert!(
        counts.contains(&0) && counts.contains(&limit),
        "the test should see both ends: {counts:?}"
    );
}
