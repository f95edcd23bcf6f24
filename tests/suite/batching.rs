//! Batched equals one by one.

use std::sync::Arc;

use expect_test::{Expect, expect};
use fastrand::Rng;
use unspool::nn::Recurrent;
use unspool::{
    Batching, Builder, DType, Device, ExportOptions, Model, NamedTensors, Search, Session, Tensor,
    Var, axes, beam_search, greedy_search,
};
use unspool_ir::{Draft, Layout, Op, Window};
use unspool_passes::{self as passes, Thrift};

use crate::support::graphs::{evaluate, loop_count, ready_to_narrow, simplified};
use crate::support::{
    assert_close, assert_refused, check_everywhere, check_export, check_refused, devices, floats,
    graph, ints, named, programs, random, recurrent, run, scaled,
};

/// Stacks the examples of a random program, with NaN in the padding and two steps more of it than they need.
fn padded(examples: &[NamedTensors]) -> NamedTensors {
    let stack = |name: &str, size: usize, filler: f64| {
        let own = |example: &NamedTensors| {
            example[name]
                .to_vec::<f64>()
                .into_iter()
                .chain(std::iter::repeat(filler))
                .take(size)
        };
        Tensor::from(Vec::from_iter(examples.iter().flat_map(own))).cast(examples[0][name].dtype())
    };
    let mut all = vec![
        (
            "v",
            stack("v", 3, 0.0).reshape([examples.len(), 3]).unwrap(),
        ),
        ("n", stack("n", 1, 0.0)),
    ];
    for (name, label) in [("a", "time_lengths"), ("b", "other_lengths")] {
        let lengths: Vec<_> = examples
            .iter()
            .map(|example| example[name].shape()[0] as i64)
            .collect();
        let steps = *lengths.iter().max().unwrap() as usize + 2;
        all.extend([
            (
                name,
                stack(name, steps * 3, f64::NAN)
                    .reshape([examples.len(), steps, 3])
                    .unwrap(),
            ),
            (label, lengths.into()),
        ]);
    }
    all.into_iter().collect()
}

/// One example's outputs. All that lies beyond them must be zero.
fn part(batch: &NamedTensors, index: usize) -> NamedTensors {
    let row = |all: &Tensor| Layout::dense(all.shape()).at(0, index).read(all);
    let own = |(name, all): (&str, &Tensor)| {
        let (padded, shape) = (
            row(all),
            batch
                .get(&format!("{name}_shape"))
                .map(|shapes| row(shapes).to_vec::<i64>()),
        );
        let view = shape
            .iter()
            .flatten()
            .enumerate()
            .fold(Layout::dense(padded.shape()), |view, (axis, &size)| {
                view.narrowed(axis, 0, size as usize)
            });
        let nonzero = |tensor: &Tensor| {
            tensor
                .to_vec::<bool>()
                .into_iter()
                .filter(|&set| set)
                .count()
        };
        assert_eq!(
            nonzero(&view.read(&padded)),
            nonzero(&padded),
            "the padding of {name} is not zero"
        );
        (name.to_string(), view.read(&padded))
    };
    batch.iter().map(own).collect()
}

#[test]
fn random_programs_give_each_example_what_it_gets_alone() {
    for seed in 0..300 {
        let is_exported = seed % 4 == 0;
        let (one, mut rng) = (
            Model::build(|g| programs::build(g, seed, !is_exported)).unwrap(),
            Rng::with_seed(seed),
        );
        let batched = one
            .batch(Batching::new().ragged("time").ragged("other"))
            .unwrap_or_else(|error| panic!("seed {seed}: {error}"));
        let mut session = Session::new(&batched, &Device::cpu()).unwrap();
        for count in [1, 5] {
            let examples: Vec<_> = (0..count).map(|_| programs::inputs(&mut rng, 0)).collect();
            let outputs = session
                .run(padded(&examples))
                .unwrap_or_else(|error| panic!("seed {seed}: {error}"));
            // That call ran on the real rows. This one is the padded graph's.
            let kept = session.run_on_device(padded(&examples)).unwrap();
            let on_host = kept
                .iter()
                .map(|(name, all)| (name, all.to_host().unwrap()));
            assert_close(
                &outputs,
                &on_host.collect(),
                format_args!("seed {seed}, padded"),
            );
            for (index, example) in examples.iter().enumerate() {
                assert_close(
                    &part(&outputs, index),
                    &run(&one, &Device::reference(), example).unwrap(),
                    format_args!("seed {seed}, example {index}"),
                );
            }
            if is_exported {
                println!("seed {seed}");
                check_export(
                    &batched,
                    &ExportOptions::new(),
                    &padded(&examples),
                    &outputs,
                );
            }
        }
    }
}

/// Sessions narrow only where it pays, which it never does for programs this small.
#[test]
fn random_programs_give_the_same_when_finished_examples_leave_at_once() {
    let mut narrowed_count = 0;
    for seed in 0..120 {
        let one = simplified(&graph(|g| programs::build(g, seed, true)));
        let ragged = ["time", "other"].map(String::from);
        let whole = ready_to_narrow(&passes::batch(&one, "batch", &ragged, &[]).unwrap());
        let narrowed = passes::narrow_loops(&whole, Thrift::EAGER)
            .unwrap_or_else(|error| panic!("seed {seed}: {error}"));
        if loop_count(&narrowed) == loop_count(&whole) {
            continue;
        }
        narrowed_count += 1;
        let mut rng = Rng::with_seed(seed);
        let examples = padded(&Vec::from_iter(
            (0..7).map(|_| programs::inputs(&mut rng, 0)),
        ));
        let inputs = Vec::from_iter(whole.inputs.iter().map(|it| examples[&it.name].clone()));
        let got = evaluate(&Arc::new(simplified(&narrowed)), &inputs);
        assert_close(
            &got,
            &evaluate(&whole, &inputs),
            format_args!("seed {seed}"),
        );
    }
    assert!(narrowed_count >= 100, "only {narrowed_count} were narrowed");
}

fn of_scalars(build: for<'g> fn(Builder<'g>, Var<'g>, Var<'g>) -> Var<'g>) -> Model {
    let one = Model::build(|g| {
        g.output(
            "y",
            build(
                g,
                g.scalar_input("x", DType::F32),
                g.scalar_input("n", DType::I64),
            ),
        )
    });
    one.unwrap().batch(Batching::new()).unwrap()
}

#[track_caller]
fn check_scalars(model: &Model, expected: [f32; 3], text: Option<Expect>) {
    text.inspect(|text| text.assert_eq(&model.to_string()));
    assert_eq!(
        check_everywhere(
            model,
            &named([("x", floats(&[1.0, -2.0, 3.0])), ("n", ints(&[2, 0, 3]))])
        )["y"],
        floats(&expected)
    );
}

#[test]
fn a_branch_runs_both_sides_and_selects() {
    let model = of_scalars(|g, x, n| g.if_else(n.gt(0), || (6 / n).cast(DType::F32), || x));
    check_scalars(
        &model,
        [3.0, -2.0, 2.0],
        Some(expect![[r#"
        graph(%x: float32[batch], %n: int64[batch])
          %0: bool[batch] = Less(0, %n)
          %1: int64[batch] = Select(%0, %n, 1)
          %2: int64[batch] = Div(6, %1)
          %3: float32[batch] = Cast(%2)
          %4: float32[batch] = Select(%0, %3, %x)
          output y = %4
    "#]]),
    );
}

#[test]
fn a_counted_loop_runs_to_the_largest_count() {
    check_scalars(
        &of_scalars(|g, x, n| g.for_loop(n, x, |x, _| (x * 2, ())).0),
        [4.0, -2.0, 24.0],
        Some(expect![[r#"
            graph(%x: float32[batch], %n: int64[batch])
              %0: int64[1] = ReduceMax<0>(%n)
              %1: int64[] = Squeeze<0>(%0)
              %2: float32[batch] = Loop(%1, true, %x)
                body(%3: int64[], %4: float32[batch])
                  %5: bool[batch] = Less(%3, %n)
                  %6: float32[batch] = Mul(%4, 2.0)
                  %7: float32[batch] = Select(%5, %6, %4)
                  yield true, %7
              output y = %2
        "#]]),
    );
}

#[test]
fn a_while_loop_runs_until_no_example_is_active() {
    check_scalars(
        &of_scalars(|g, x, _| g.while_loop(x, |x| x.lt(2), |x| (x + 3, ())).0),
        [4.0, 4.0, 3.0],
        Some(expect![[r#"
            graph(%x: float32[batch], %n: int64[batch])
              %0: bool[batch] = Less(%x, 2.0)
              %1: int64[batch] = Cast(%0)
              %2: int64[1] = ReduceSum<0>(%1)
              %3: int64[] = Squeeze<0>(%2)
              %4: bool[] = Less(0, %3)
              %5: float32[batch], %6: bool[batch] = Loop(9223372036854775807, %4, %x, %0)
                body(%7: int64[], %8: float32[batch], %9: bool[batch])
                  %10: float32[batch] = Add(%8, 3.0)
                  %11: bool[batch] = Less(%10, 2.0)
                  %12: float32[batch] = Select(%9, %10, %8)
                  %13: bool[batch] = And(%9, %11)
                  %14: int64[batch] = Cast(%13)
                  %15: int64[1] = ReduceSum<0>(%14)
                  %16: int64[] = Squeeze<0>(%15)
                  %17: bool[] = Less(0, %16)
                  yield %17, %12, %13
              output y = %5
        "#]]),
    );
}

#[test]
fn a_finished_example_never_starts_again() {
    // The condition is false at one trip only.
    let model = of_scalars(|g, x, n| g.repeat(6, x, |x, trip| (!trip.equal(n), x + 10, ())).0);
    check_scalars(&model, [31.0, 8.0, 43.0], None);
}

#[test]
fn a_side_that_no_example_takes_cannot_fault_or_hang() {
    let model = of_scalars(|g, x, n| {
        let faults = || {
            g.tensor(floats(&[1.0])).gather(0, 5)
                + g.while_loop(x, |_| g.constant(true), |x| (x + 1, ())).0
        };
        g.if_else(n.gt(5), faults, || {
            g.if_else(
                x.gt(0),
                || x.log() * 0.0,
                || g.while_loop(x, |x| !x.equal(0), |x| (x + 1, ())).0 - 1,
            )
        })
    });
    check_scalars(&model, [0.0, -1.0, 0.0], None);
}

fn ragged(build: for<'g> fn(Var<'g>, Var<'g>) -> Var<'g>) -> unspool::Result<Model> {
    let one = Model::build(|g| {
        g.output(
            "y",
            build(
                g.input("a", DType::F32, ["time"]),
                g.input("b", DType::F32, ["other"]),
            ),
        )
    });
    one?.batch(Batching::new().ragged("time").ragged("other"))
}

#[test]
fn what_fails_alone_fails_in_the_batch_though_the_padding_would_hide_it() {
    let x = Tensor::new([2, 4], vec![1.0_f32; 8]).unwrap();
    let inputs = |time: &[i64]| {
        named([
            ("a", x.clone()),
            ("b", x.clone()),
            ("time_lengths", ints(time)),
            ("other_lengths", ints(&[4, 3])),
        ])
    };
    check_refused(
        &ragged(|a, _| a.gather(0, 2)).unwrap(),
        &inputs(&[4, 2]),
        &["Gather at", "out of range"],
    );
    check_refused(
        &ragged(|a, b| a + b).unwrap(),
        &inputs(&[4, 2]),
        &["Add at", "broadcast"],
    );
    check_refused(
        &ragged(|a, b| a.matmul(b)).unwrap(),
        &inputs(&[4, 2]),
        &["MatMul at", "differ"],
    );
    check_refused(
        &ragged(|a, _| a.top_k(0, 3).0).unwrap(),
        &inputs(&[4, 2]),
        &["TopK at", "too few"],
    );
    check_refused(
        &ragged(|a, _| a.reshape([2, 2])).unwrap(),
        &inputs(&[4, 2]),
        &["Reshape at"],
    );
    check_refused(
        &ragged(|a, _| a.sum(0)).unwrap(),
        &inputs(&[4, 5]),
        &["time_lengths"],
    );
    assert_eq!(
        check_everywhere(&ragged(|a, b| a + b).unwrap(), &inputs(&[4, 1]))["y_shape"]
            .to_vec::<i64>(),
        [4, 3]
    );
}

#[test]
fn what_cannot_be_batched_names_its_node_and_the_reason() {
    let own_filters = ragged(|a, b| {
        Draft::of(a).apply(
            Op::Conv {
                window: Window::dense(1).into(),
                groups: 1,
            },
            &[a, b].map(|x| x.unsqueeze(0).unsqueeze(0)),
        )
    });
    assert_refused(own_filters, &["Conv at", "batching.rs", "filters"]);
    assert_refused(
        ragged(|a, b| a.builder().if_else(b.sum(0).gt(0), || a, || a.sum(0))),
        &["If at", "rank"],
    );
    let one = Model::build(|g| {
        g.output(
            "y",
            g.input("x", DType::F32, ["time"]) + g.input("w", DType::F32, ["time"]),
        )
    })
    .unwrap();
    assert_refused(one.batch(Batching::new().ragged("tiem")), &["'tiem'"]);
    assert_refused(one.batch(Batching::new().shared("v")), &["'v'"]);
    assert_refused(
        one.batch(Batching::new().shared("w").ragged("time")),
        &["'time'", "shared"],
    );
}

#[test]
fn a_layer_becomes_one_layer_with_lengths_and_shared_inputs_stay_shared() {
    let lstm = Recurrent::load(&recurrent::weights(4, 2, 3, &["_l0", "_l0_reverse"])).unwrap();
    let one = Model::build(|g| {
        let y = lstm
            .forward(g.input("x", DType::F32, axes!["time", 2]))
            .output;
        g.output("y", y.matmul(g.input("w", DType::F32, axes![6, "batch"])));
    });
    let (one, mut rng) = (one.unwrap(), Rng::with_seed(0));
    let batched = one
        .batch(Batching::new().ragged("time").shared("w"))
        .unwrap();
    let ports: Vec<_> = batched
        .inputs()
        .iter()
        .chain(batched.outputs())
        .map(ToString::to_string)
        .collect();
    expect![[r#"
        x: float32[batch_1, time, 2]
        w: float32[6, batch]
        time_lengths: int64[batch_1]
        y: float32[batch_1, ?, batch]
        y_shape: int64[batch_1, 2]"#]]
    .assert_eq(&ports.join("\n"));
    assert_eq!(
        (
            batched.operators()["LSTM"],
            batched.operators()["MatMul"],
            batched.operators().get("Loop")
        ),
        (1, 1, None)
    );
    let (w, sequences) = (
        random(&mut rng, &[6, 2]),
        [3, 0, 5].map(|time| random(&mut rng, &[time, 2])),
    );
    for device in devices() {
        let results = Session::new(&batched, &device)
            .unwrap()
            .run_examples(sequences.clone().map(|x| [("x", x)]), &[("w", w.clone())])
            .unwrap();
        for (x, got) in sequences.iter().zip(results) {
            assert_close(
                &got,
                &run(
                    &one,
                    &Device::reference(),
                    &named([("x", x.clone()), ("w", w.clone())]),
                )
                .unwrap(),
                &device,
            );
        }
    }
}

/// Every hypothesis and its score, best first, for logits that depend on the step and the last token.
fn exhaustive(logits: &Tensor, penalty: f64) -> Vec<(f64, Vec<i64>)> {
    let (steps, tokens, logits) = (logits.shape()[0], logits.shape()[1], logits.to_vec::<f64>());
    let (mut open, mut finished) = (vec![(0.0, vec![])], Vec::new());
    for step in 0..steps {
        for (sum, before) in std::mem::take(&mut open) {
            let row = &logits
                [(step * tokens + before.last().map_or(1, |&last| last as usize)) * tokens..]
                [..tokens];
            let total = row.iter().map(|logit| logit.exp()).sum::<f64>().ln();
            finished.push((
                (sum + row[0] - total) / (step as f64 + 1.0).powf(penalty),
                before.clone(),
            ));
            open.extend((1..tokens).map(|token| {
                (
                    sum + row[token] - total,
                    [&before[..], &[token as i64]].concat(),
                )
            }));
        }
    }
    finished.extend(
        open.into_iter()
            .map(|(sum, tokens)| (sum / (steps as f64).powf(penalty), tokens)),
    );
    finished.sort_by(|a, b| b.0.total_cmp(&a.0));
    finished
}

#[test]
fn a_beam_as_wide_as_the_search_finds_the_best_hypotheses() {
    for penalty in [0.0, 1.5] {
        let one = Model::build(|g| {
            let (logits, search) = (
                g.input("logits", DType::F32, [4, 3, 3]),
                Search::new(1, 0, 4)
                    .beam(16)
                    .best(3)
                    .length_penalty(penalty),
            );
            let found = beam_search(g, (g.constant(0_i64), ()), search, |(at, ()), last| {
                ((at + 1, ()), logits.flatten(0, 1).gather(0, at * 3 + last))
            });
            g.output("beam", (found.tokens, found.lengths, found.scores));
            g.output(
                "greedy",
                greedy_search(g, g.constant(0_i64), search, |at, last| {
                    (at + 1, logits.gather(0, at).gather(0, last))
                }),
            );
        });
        let (batched, all) = (
            one.unwrap().batch(Batching::new()).unwrap(),
            scaled(&mut Rng::with_seed(3), &[12, 4, 3, 3], 3.0),
        );
        let outputs = check_everywhere(&batched, &named([("logits", all.clone())]));
        for index in 0..12 {
            let (got, logits) = (
                part(&outputs, index),
                Layout::dense(all.shape()).at(0, index).read(&all),
            );
            let (tokens, width) = (got["beam.0"].to_vec::<i64>(), got["beam.0"].shape()[1]);
            for (rank, (score, expected)) in exhaustive(&logits, penalty.into())
                .into_iter()
                .take(3)
                .enumerate()
            {
                assert_eq!(
                    tokens[rank * width..][..got["beam.1"].to_vec::<i64>()[rank] as usize],
                    expected
                );
                assert!((got["beam.2"].to_vec::<f64>()[rank] - score).abs() < 1e-4);
            }
            let likeliest = |last: &mut usize, step: usize| {
                let row = &logits.to_vec::<f64>()[(step * 3 + *last) * 3..][..3];
                *last = (0..3).max_by(|&a, &b| row[a].total_cmp(&row[b]))?;
                Some(*last as i64).filter(|&token| token != 0)
            };
            assert_eq!(
                got["greedy"].to_vec::<i64>(),
                Vec::from_iter((0..4).scan(1, likeliest))
            );
        }
    }
}

#[test]
fn each_example_may_have_its_own_limit_of_steps() {
    let one = Model::build(|g| {
        let search = Search::new(0, 0, g.input("x", DType::F32, ["time"]).size(0) * 2).beam(2);
        let logits = g.tensor(vec![-90.0_f32, 5.0, 0.0]);
        g.output("greedy", greedy_search(g, (), search, |(), _| ((), logits)));
        g.output(
            "beam",
            beam_search(g, (), search, |(), _| ((), logits.expand([2, 3]))).tokens,
        );
    });
    let batched = one.unwrap().batch(Batching::new().ragged("time")).unwrap();
    for device in devices() {
        let sources = [1, 3, 0].map(|steps| floats(&vec![0.0; steps]));
        let results = Session::new(&batched, &device)
            .unwrap()
            .run_sequences(&sources)
            .unwrap();
        for (result, steps) in results.iter().zip([2, 6, 0]) {
            assert_eq!(
                [result["greedy"].to_vec::<i64>(), result["beam"].to_vec()],
                [vec![1; steps], vec![1; steps]]
            );
        }
    }
}

#[test]
fn an_output_of_the_users_is_not_taken_for_the_shapes_of_another() {
    let one = Model::build(|g| {
        let x = g.input("x", DType::F32, [2]);
        g.output("y", x + 1);
        g.output("y_shape", x.cast(DType::I64).slice(0, 0, 1));
    });
    let mut session = Session::new(
        &one.unwrap().batch(Batching::new()).unwrap(),
        &Device::cpu(),
    )
    .unwrap();
    let results = session.run_sequences(&[floats(&[1.0, 5.0])]).unwrap();
    assert_eq!(
        results,
        [named([("y", floats(&[2.0, 6.0])), ("y_shape", ints(&[1]))])]
    );
}
