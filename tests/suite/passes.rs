//! Each pass before and after, and random programs through all of them.

use std::sync::Arc;

use expect_test::{Expect, expect};
use fastrand::Rng;
use unspool::nn::Recurrent;
use unspool::{Builder, DType, Device, ExportOptions, Model, Tensor, Var, axes};
use unspool_cpu::{Bounds, Kernels, Program, Value};
use unspool_ir::{Graph, Op, Result, verify};
use unspool_passes::{self as passes, Rule};

use crate::support::{assert_close, check_export, graph, programs, random, recurrent, run};

fn evaluate(graph: &Arc<Graph>, inputs: &[Tensor]) -> unspool::Outputs {
    let (values, _) = Program::new(graph.clone(), Kernels::Plain).run(inputs.to_vec(), Bounds::default()).unwrap();
    values.iter().flat_map(Value::tensors).enumerate().map(|(index, tensor)| (index.to_string(), tensor)).collect()
}

/// Checks a pass's text, and that it keeps the results. The program is a function of `x: [n, 3]`.
#[track_caller]
fn check(pass: impl Fn(&Graph) -> Result<Graph>, build: for<'g> fn(Builder<'g>, Var<'g>) -> Var<'g>, text: Expect) {
    let before = graph(|g| g.output("y", build(g, g.input("x", DType::F32, axes!["n", 3]))));
    // Without the tuples that the builder wraps a block's values in.
    let has_blocks = before.body.nodes.iter().any(|node| !node.blocks.is_empty());
    let before = Arc::new(if has_blocks { passes::lower_tuples(&before).unwrap() } else { before });
    let (after, inputs) = (Arc::new(pass(&before).unwrap()), [random(&mut Rng::with_seed(0), &[2, 3])]);
    text.assert_eq(&format!("{before}becomes\n{after}"));
    assert_close(&evaluate(&after, &inputs), &evaluate(&before, &inputs), "after the pass");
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
        |g, x| g.for_loop(2, x, |_, x| (x * g.constant(2.0_f32).sqrt() + x.size(1).cast(DType::F32), ())).0,
        expect![[""]],
    );
}

#[test]
fn dead_nodes_are_removed() {
    check(passes::remove_dead, |_, x| [x.exp().sum(0), x.tanh()][1], expect![[""]]);
}

#[test]
fn repeated_nodes_are_merged_into_blocks_but_not_across_them() {
    check(
        rule(Rule::Repeats),
        |g, x| x.exp() + g.if_else(x.size(0).gt(1), || x.exp() + x.sin(), || x.sin()),
        expect![[""]],
    );
}

#[test]
fn consecutive_transposes_are_merged() {
    check(rule(Rule::Transposes), |_, x| x.unsqueeze(0).permute([1, 0, 2]).permute([0, 2, 1]), expect![[""]]);
}

#[test]
fn transposes_that_do_nothing_are_dropped() {
    check(rule(Rule::Transposes), |_, x| x.permute([0, 1]).exp().transpose(0, 1).transpose(0, 1), expect![[""]]);
}

#[test]
fn transposes_are_folded_into_products() {
    check(rule(Rule::Products), |g, x| x.transpose(0, 1).matmul(x).matmul(matrix(g).transpose(0, 1)), expect![[""]]);
}

#[test]
fn an_expand_is_dropped_only_if_broadcasting_covers_it() {
    check(rule(Rule::Expands), |_, x| (x.sum(0).expand(x.sizes()) * x).sum(0) + x.max(0).expand([4, 3]), expect![[""]]);
}

#[test]
fn local_tuples_are_removed() {
    check(passes::lower_local_tuples, |g, x| g.tuple(&[g.tuple(&[x, x.exp()]).get(-1), x]), expect![[""]]);
}

#[test]
fn invariant_work_and_input_products_are_hoisted() {
    check(passes::hoist, |g, x| g.scan(x, x.sum(0), |h, step| (step.matmul(matrix(g).exp()) + h, ())).0, expect![[""]]);
}

#[test]
fn packs_sink_below_their_consumers_and_cancel() {
    let before = graph(|g| {
        let (x, lengths) =
            (g.input("x", DType::F32, axes!["time", "batch", 2]), g.input("lengths", DType::I64, ["batch"]));
        let packed = x.pack_padded(lengths);
        let y = Recurrent::load(&recurrent::weights(1, 2, 2, &["_l0"])).unwrap().forward(packed.tanh()).output;
        g.output("y", (y + packed).pad_packed(0, None).0);
    });
    let before = passes::simplify(&before, &[Rule::Fold]).unwrap();
    let sunk = passes::sink_packs(&before).unwrap();
    expect![[""]].assert_eq(&format!("{before}becomes\n{sunk}and then\n{}", passes::cancel_packs(&sunk).unwrap()));
}

#[test]
fn every_pass_keeps_the_results_of_random_programs() {
    let rules = [Rule::Fold, Rule::FoldKeepingNames].into_iter().chain(Rule::STRUCTURAL);
    let mut steps: Vec<Box<dyn Fn(&Graph) -> Result<Graph>>> =
        vec![Box::new(passes::lower_local_tuples), Box::new(passes::lower_tuples)];
    steps.extend(rules.map(|one| Box::new(rule(one)) as _));
    steps.extend([passes::remove_dead, passes::mark_live_rows, passes::hoist].map(|pass| Box::new(pass) as _));
    for seed in 0..150 {
        let (mut program, mut rng) = (Arc::new(graph(|g| programs::build(g, seed, true))), Rng::with_seed(seed));
        let inputs =
            [0; 2].map(|least| Vec::from_iter(programs::inputs(&mut rng, least).into_iter().map(|(_, tensor)| tensor)));
        let expected = inputs.each_ref().map(|inputs| evaluate(&program, inputs));
        for (index, step) in steps.iter().enumerate() {
            program = Arc::new(step(&program).unwrap_or_else(|error| panic!("seed {seed}, step {index}: {error}")));
            verify(&program).unwrap();
            inputs.iter().zip(&expected).for_each(|(inputs, want)| {
                assert_close(&evaluate(&program, inputs), want, format_args!("seed {seed}, step {index}"))
            });
        }
        assert!(program.body.all_nodes().iter().all(|node| !matches!(node.op, Op::Tuple(_))));
    }
}

#[test]
fn random_programs_survive_the_export_onnx_runtime_and_the_import() {
    for seed in 0..120 {
        let (model, mut rng) = (Model::build(|g| programs::build(g, seed, false)).unwrap(), Rng::with_seed(seed));
        let options = ExportOptions::new().opset([17, 14, 18, 28][seed as usize % 4]).fold_constants(seed % 5 > 0);
        for inputs in [1; 2].map(|least| programs::inputs(&mut rng, least)) {
            println!("seed {seed}");
            check_export(&model, &options, &inputs, &run(&model, &Device::reference(), &inputs).unwrap());
        }
    }
}
