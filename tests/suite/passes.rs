//! Each pass before and after, and random programs through all of them.

use std::sync::Arc;

use expect_test::{Expect, expect};
use fastrand::Rng;
use unspool::nn::Recurrent;
use unspool::{Builder, DType, Device, ExportOptions, Model, Var, axes};
use unspool_ir::{Graph, Op, Result, verify};
use unspool_passes::{self as passes, Rule};

use crate::support::graphs::evaluate;
use crate::support::{assert_close, check_export, graph, programs, random, recurrent, run};

/// Checks a pass's text, and that it keeps the results. The program is a function of `x: [n, 3]`.
#[track_caller]
fn check(
    pass: impl Fn(&Graph) -> Result<Graph>,
    build: for<'g> fn(Builder<'g>, Var<'g>) -> Var<'g>,
    text: Expect,
) {
    let before = graph(|g| g.output("y", build(g, g.input("x", DType::F32, axes!["n", 3]))));
    // Without the tuples that the builder wraps a block's values in.
    let has_blocks = before.body.nodes.iter().any(|node| !node.blocks.is_empty());
    let before = Arc::new(if has_blocks {
        passes::lower_tuples(&before).unwrap()
    } else {
        before
    });
    let (after, inputs) = (
        Arc::new(pass(&before).unwrap()),
        [random(&mut Rng::with_seed(0), &[2, 3])],
    );
    text.assert_eq(&format!("{before}becomes\n{after}"));
    assert_close(
        &evaluate(&after, &inputs),
        &evaluate(&before, &inputs),
        "after the pass",
    );
}

fn rule(rule: Rule) -> impl Fn(&Graph) -> Result<Graph> {
    move |graph| passes::simplify(graph, &[rule])
}

fn matrix(g: Builder<'_>) -> Var<'_> {
    g.parameter("w", random(&mut Rng::with_seed(1), &[3, 3]))
}

#[test]
fn constants_are_folded_inside_blocks_too() {
    check(
        rule(Rule::Fold),
        |g, x| {
            g.for_loop(2, x, |x, _| {
                (
                    x * g.constant(2.0_f32).sqrt() + x.size(1).cast(DType::F32),
                    (),
                )
            })
            .0
        },
        expect![[r#"
            graph(%x: float32[n, 3])
              %0: float32[n, 3] = Loop(2, true, %x)
                body(%1: int64[], %2: float32[n, 3])
                  %3: float32[] = Sqrt(2.0)
                  %4: float32[n, 3] = Mul(%2, %3)
                  %5: int64[] = Size<1>(%2)
                  %6: float32[] = Cast(%5)
                  %7: float32[n, 3] = Add(%4, %6)
                  yield true, %7
              output y = %0
            becomes
            graph(%x: float32[n, 3])
              %0: float32[n, 3] = Loop(2, true, %x)
                body(%1: int64[], %2: float32[n, 3])
                  %3: float32[n, 3] = Mul(%2, 1.4142135)
                  %4: float32[n, 3] = Add(%3, 3.0)
                  yield true, %4
              output y = %0
        "#]],
    );
}

#[test]
fn dead_nodes_are_removed() {
    check(
        passes::remove_dead,
        |_, x| [x.exp().sum(0), x.tanh()][1],
        expect![[r#"
        graph(%x: float32[n, 3])
          %0: float32[n, 3] = Exp(%x)
          %1: float32[1, 3] = ReduceSum<0>(%0)
          %2: float32[3] = Squeeze<0>(%1)
          %3: float32[n, 3] = Tanh(%x)
          output y = %3
        becomes
        graph(%x: float32[n, 3])
          %0: float32[n, 3] = Tanh(%x)
          output y = %0
    "#]],
    );
}

#[test]
fn repeated_nodes_are_merged_into_blocks_but_not_across_them() {
    check(
        rule(Rule::Repeats),
        |g, x| x.exp() + g.if_else(x.size(0).gt(1), || x.exp() + x.sin(), || x.sin()),
        expect![[r#"
            graph(%x: float32[n, 3])
              %0: float32[n, 3] = Exp(%x)
              %1: int64[] = Size<0>(%x)
              %2: bool[] = Less(1, %1)
              %3: float32[n, 3] = If(%2)
                then()
                  %4: float32[n, 3] = Exp(%x)
                  %5: float32[n, 3] = Sin(%x)
                  %6: float32[n, 3] = Add(%4, %5)
                  yield %6
                else()
                  %7: float32[n, 3] = Sin(%x)
                  yield %7
              %8: float32[n, 3] = Add(%0, %3)
              output y = %8
            becomes
            graph(%x: float32[n, 3])
              %0: float32[n, 3] = Exp(%x)
              %1: int64[] = Size<0>(%x)
              %2: bool[] = Less(1, %1)
              %3: float32[n, 3] = If(%2)
                then()
                  %4: float32[n, 3] = Sin(%x)
                  %5: float32[n, 3] = Add(%0, %4)
                  yield %5
                else()
                  %6: float32[n, 3] = Sin(%x)
                  yield %6
              %7: float32[n, 3] = Add(%0, %3)
              output y = %7
        "#]],
    );
}

#[test]
fn consecutive_transposes_are_merged() {
    check(
        rule(Rule::Transposes),
        |_, x| x.unsqueeze(0).permute([1, 0, 2]).permute([0, 2, 1]),
        expect![[r#"
        graph(%x: float32[n, 3])
          %0: float32[1, n, 3] = Unsqueeze<0>(%x)
          %1: float32[n, 1, 3] = Transpose<1, 0, 2>(%0)
          %2: float32[n, 3, 1] = Transpose<0, 2, 1>(%1)
          output y = %2
        becomes
        graph(%x: float32[n, 3])
          %0: float32[1, n, 3] = Unsqueeze<0>(%x)
          %1: float32[n, 3, 1] = Transpose<1, 2, 0>(%0)
          output y = %1
    "#]],
    );
}

#[test]
fn transposes_that_do_nothing_are_dropped() {
    check(
        rule(Rule::Transposes),
        |_, x| x.permute([0, 1]).exp().transpose(0, 1).transpose(0, 1),
        expect![[r#"
        graph(%x: float32[n, 3])
          %0: float32[n, 3] = Transpose<0, 1>(%x)
          %1: float32[n, 3] = Exp(%0)
          %2: float32[3, n] = Transpose<1, 0>(%1)
          %3: float32[n, 3] = Transpose<1, 0>(%2)
          output y = %3
        becomes
        graph(%x: float32[n, 3])
          %0: float32[n, 3] = Exp(%x)
          output y = %0
    "#]],
    );
}

#[test]
fn transposes_are_folded_into_products() {
    check(
        rule(Rule::Products),
        |g, x| {
            x.transpose(0, 1)
                .matmul(x)
                .matmul(matrix(g).transpose(0, 1))
        },
        expect![[r#"
        graph(%x: float32[n, 3])
          %0: float32[3, n] = Transpose<1, 0>(%x)
          %1: float32[3, 3] = MatMul(%0, %x)
          %2: float32[3, 3] = Transpose<1, 0>(@w)
          %3: float32[3, 3] = MatMul(%1, %2)
          output y = %3
        becomes
        graph(%x: float32[n, 3])
          %0: float32[3, 3] = MatMul<a', b>(%x, %x)
          %1: float32[3, 3] = MatMul<a, b'>(%0, @w)
          output y = %1
    "#]],
    );
}

#[test]
fn an_expand_is_dropped_only_if_broadcasting_covers_it() {
    check(
        rule(Rule::Expands),
        |_, x| (x.sum(0).expand(x.sizes()) * x).sum(0) + x.max(0).expand([4, 3]),
        expect![[r#"
        graph(%x: float32[n, 3])
          %0: float32[1, 3] = ReduceSum<0>(%x)
          %1: float32[3] = Squeeze<0>(%0)
          %2: int64[] = Size<0>(%x)
          %3: int64[] = Size<1>(%x)
          %4: float32[n, 3] = Expand(%1, %2, %3)
          %5: float32[n, 3] = Mul(%4, %x)
          %6: float32[1, 3] = ReduceSum<0>(%5)
          %7: float32[3] = Squeeze<0>(%6)
          %8: float32[1, 3] = ReduceMax<0>(%x)
          %9: float32[3] = Squeeze<0>(%8)
          %10: float32[4, 3] = Expand(%9, 4, 3)
          %11: float32[4, 3] = Add(%7, %10)
          output y = %11
        becomes
        graph(%x: float32[n, 3])
          %0: float32[1, 3] = ReduceSum<0>(%x)
          %1: float32[3] = Squeeze<0>(%0)
          %2: float32[n, 3] = Mul(%1, %x)
          %3: float32[1, 3] = ReduceSum<0>(%2)
          %4: float32[3] = Squeeze<0>(%3)
          %5: float32[1, 3] = ReduceMax<0>(%x)
          %6: float32[3] = Squeeze<0>(%5)
          %7: float32[4, 3] = Expand(%6, 4, 3)
          %8: float32[4, 3] = Add(%4, %7)
          output y = %8
    "#]],
    );
}

#[test]
fn local_tuples_are_removed() {
    check(
        passes::lower_local_tuples,
        |g, x| g.tuple(&[g.tuple(&[x, x.exp()]).get(-1), x]),
        expect![[r#"
        graph(%x: float32[n, 3])
          %0: float32[n, 3] = Exp(%x)
          %1: (float32[n, 3], float32[n, 3]) = TupleMake(%x, %0)
          %2: float32[n, 3] = TupleGet<1>(%1)
          %3: (float32[n, 3], float32[n, 3]) = TupleMake(%2, %x)
          output y = %3
        becomes
        graph(%x: float32[n, 3])
          %0: float32[n, 3] = Exp(%x)
          %1: (float32[n, 3], float32[n, 3]) = TupleMake(%0, %x)
          output y = %1
    "#]],
    );
}

#[test]
fn invariant_work_is_hoisted() {
    check(
        passes::hoist,
        |g, x| {
            g.scan(x, x.sum(0), |h, step| {
                (step.matmul(matrix(g).exp()) + h, ())
            })
            .0
        },
        expect![[r#"
        graph(%x: float32[n, 3])
          %0: float32[1, 3] = ReduceSum<0>(%x)
          %1: float32[3] = Squeeze<0>(%0)
          %2: int64[] = Size<0>(%x)
          %3: float32[3] = Loop(%2, true, %1)
            body(%4: int64[], %5: float32[3])
              %6: float32[3] = Gather<0>(%x, %4)
              %7: float32[3, 3] = Exp(@w)
              %8: float32[1, 3] = Unsqueeze<0>(%6)
              %9: float32[1, 3] = MatMul(%8, %7)
              %10: float32[3] = Squeeze<0>(%9)
              %11: float32[3] = Add(%10, %5)
              yield true, %11
          output y = %3
        becomes
        graph(%x: float32[n, 3])
          %0: float32[1, 3] = ReduceSum<0>(%x)
          %1: float32[3] = Squeeze<0>(%0)
          %2: int64[] = Size<0>(%x)
          %3: bool[] = Less(0, %2)
          %4: bool[] = And(true, %3)
          %5: float32[3] = If(%4)
            then()
              %6: float32[3, 3] = Exp(@w)
              %7: float32[3] = Loop(%2, true, %1)
                body(%8: int64[], %9: float32[3])
                  %10: float32[3] = Gather<0>(%x, %8)
                  %11: float32[1, 3] = Unsqueeze<0>(%10)
                  %12: float32[1, 3] = MatMul(%11, %6)
                  %13: float32[3] = Squeeze<0>(%12)
                  %14: float32[3] = Add(%13, %9)
                  yield true, %14
              yield %7
            else()
              %15: float32[3] = Loop(0, true, %1)
                body(%16: int64[], %17: float32[3])
                  %18: float32[3] = Gather<0>(%x, %16)
                  %19: float32[3, 3] = Exp(@w)
                  %20: float32[1, 3] = Unsqueeze<0>(%18)
                  %21: float32[1, 3] = MatMul(%20, %19)
                  %22: float32[3] = Squeeze<0>(%21)
                  %23: float32[3] = Add(%22, %17)
                  yield true, %23
              yield %15
          output y = %5
    "#]],
    );
}

#[test]
fn packs_sink_below_their_consumers_and_cancel() {
    let before = graph(|g| {
        let (x, lengths) = (
            g.input("x", DType::F32, axes!["time", "batch", 2]),
            g.input("lengths", DType::I64, ["batch"]),
        );
        let packed = x.pack_padded(lengths);
        let y = Recurrent::load(&recurrent::weights(1, 2, 2, &["_l0"]))
            .unwrap()
            .forward(packed.tanh())
            .output;
        g.output("y", (y + packed).pad_packed(0).0);
    });
    let before = passes::simplify(&before, &[Rule::Fold]).unwrap();
    let sunk = passes::sink_packs(&before).unwrap();
    expect![[r#"
        graph(%x: float32[time, batch, 2], %lengths: int64[batch])
          %0: packed float32[time, batch, 2] = Pack(%x, %lengths)
          %1: packed float32[time, batch, 2] = Tanh(%0)
          %2: packed float32[time, batch, 1, 2], %3: float32[1, batch, 2] = RNN<Forward>(%1, @weight_ih_l0_folded, @weight_hh_l0_folded, @bias_ih_l0_folded)
          %4: packed float32[time, batch, 2] = Squeeze<2>(%2)
          %5: packed float32[time, batch, 2] = Add(%4, %0)
          %6: float32[?, batch, 2], %7: int64[batch] = Unpack(%5, 0.0)
          output y = %6
        becomes
        graph(%x: float32[time, batch, 2], %lengths: int64[batch])
          %0: float32[time, batch, 2] = Tanh(%x)
          %1: float32[time, batch, 1, 2], %2: float32[1, batch, 2] = RNN<Forward>(%0, @weight_ih_l0_folded, @weight_hh_l0_folded, @bias_ih_l0_folded, %lengths)
          %3: float32[time, batch, 2] = Squeeze<2>(%1)
          %4: float32[time, batch, 2] = Add(%3, %x)
          %5: packed float32[time, batch, 2] = Pack(%4, %lengths)
          %6: float32[?, batch, 2], %7: int64[batch] = Unpack(%5, 0.0)
          output y = %6
        and then
        graph(%x: float32[time, batch, 2], %lengths: int64[batch])
          %0: float32[time, batch, 2] = Tanh(%x)
          %1: float32[time, batch, 1, 2], %2: float32[1, batch, 2] = RNN<Forward>(%0, @weight_ih_l0_folded, @weight_hh_l0_folded, @bias_ih_l0_folded, %lengths)
          %3: float32[time, batch, 2] = Squeeze<2>(%1)
          %4: float32[time, batch, 2] = Add(%3, %x)
          %5: int64[] = Size<0>(%4)
          %6: bool[batch] = LessOrEqual(0, %lengths)
          %7: bool[batch] = LessOrEqual(%lengths, %5)
          %8: bool[batch] = And(%6, %7)
          %9: int64[batch] = Check<"expected lengths from 0 to the size of the time axis">(%lengths, %8)
          %10: int64[] = Size<0>(%4)
          %11: int64[time] = Iota(%10)
          %12: int64[time, 1] = Unsqueeze<1>(%11)
          %13: bool[time, batch] = Less(%12, %9)
          %14: bool[time, batch, 1] = Unsqueeze<2>(%13)
          %15: float32[time, batch, 2] = Select(%14, %4, 0.0)
          %16: int64[1] = ReduceMax<0>(%9)
          %17: int64[] = Squeeze<0>(%16)
          %18: int64[] = Max(%17, 0)
          %19: float32[min(time, max(0, %17)), batch, 2] = Slice<0>(%15, 0, %18, 1)
          output y = %19
    "#]].assert_eq(&format!("{before}becomes\n{sunk}and then\n{}", passes::cancel_packs(&sunk).unwrap()));
}

#[test]
fn every_pass_keeps_the_results_of_random_programs() {
    let rules = [Rule::Fold, Rule::FoldKeepingNames]
        .into_iter()
        .chain(Rule::STRUCTURAL);
    type Step = Box<dyn Fn(&Graph) -> Result<Graph>>;
    let mut steps: Vec<Step> = vec![
        Box::new(passes::lower_local_tuples),
        Box::new(passes::lower_tuples),
    ];
    steps.extend(rules.map(|one| Box::new(rule(one)) as _));
    steps.extend([passes::remove_dead, passes::hoist].map(|pass| Box::new(pass) as _));
    steps.push(Box::new(|graph| passes::multiply_steps_in_blocks(graph, 7)));
    for seed in 0..150 {
        let (mut program, mut rng) = (
            Arc::new(graph(|g| programs::build(g, seed, true))),
            Rng::with_seed(seed),
        );
        let inputs = [0; 2].map(|least| {
            Vec::from_iter(
                programs::inputs(&mut rng, least)
                    .into_iter()
                    .map(|(_, tensor)| tensor),
            )
        });
        let expected = inputs.each_ref().map(|inputs| evaluate(&program, inputs));
        for (index, step) in steps.iter().enumerate() {
            program = Arc::new(
                step(&program).unwrap_or_else(|error| panic!("seed {seed}, step {index}: {error}")),
            );
            verify(&program).unwrap();
            inputs.iter().zip(&expected).for_each(|(inputs, want)| {
                assert_close(
                    &evaluate(&program, inputs),
                    want,
                    format_args!("seed {seed}, step {index}"),
                )
            });
        }
        assert!(
            program
                .body
                .all_nodes()
                .iter()
                .all(|node| !matches!(node.op, Op::Tuple(_)))
        );
    }
}

#[test]
fn random_programs_survive_the_export_onnx_runtime_and_the_import() {
    for seed in 0..120 {
        let (model, mut rng) = (
            Model::build(|g| programs::build(g, seed, false)).unwrap(),
            Rng::with_seed(seed),
        );
        let options = ExportOptions::new()
            .opset([17, 14, 18, 28][seed as usize % 4])
            .fold_constants(seed % 5 > 0);
        for inputs in [1; 2].map(|least| programs::inputs(&mut rng, least)) {
            println!("seed {seed}");
            check_export(
                &model,
                &options,
                &inputs,
                &run(&model, &Device::reference(), &inputs).unwrap(),
            );
        }
    }
}
