//! Tuples, branches and loops from the builder.

use unspool::{DType, Model, Session, SessionOptions, Signature, Tensor, Var, axes};

use crate::support::{
    assert_refused, check_everywhere, check_refused, devices, floats, ints, named,
};

#[test]
fn a_pair_is_carried_unchanged_through_a_loop_and_returned() {
    let model = Model::build(|g| {
        let [first, second] = [(DType::F32, axes!["n"]), (DType::I64, axes![1])]
            .map(|(dtype, axes)| Signature::Tensor(dtype, axes.into()));
        let pair = g.tuple_input(
            "in",
            &Signature::Tuple(vec![first, Signature::Tuple(vec![second])]),
        );
        g.output(
            "out",
            (
                g.constant(5_i64),
                g.for_loop(3, pair, |pair, _| (pair, ())).0,
            ),
        );
    });
    let outputs = check_everywhere(
        &model.unwrap(),
        &named([("in.0", floats(&[1.0, 2.0])), ("in.1.0", ints(&[7]))]),
    );
    assert_eq!(
        outputs,
        named([
            ("out.0", Tensor::scalar(5_i64)),
            ("out.1.0", floats(&[1.0, 2.0])),
            ("out.1.1.0", ints(&[7]))
        ])
    );
}

#[test]
fn three_pairs_are_swapped_indexed_and_sliced_in_nested_loops_under_a_branch() {
    let model = Model::build(|g| {
        let x = g.input("x", DType::F32, ["n"]);
        let pairs = g.tuple(&[0, 2, 4].map(|first| g.tuple(&[x + first, x + (first + 1)])));
        let rotate = |pairs, _| {
            g.for_loop(2, pairs, |pairs: Var, _| {
                let [a, b, c] = [0, 1, -1].map(|index| pairs.get(index));
                (
                    g.tuple(&[
                        b,
                        c,
                        g.tuple(&[a.get(1), a.get(0) + b.tuple_slice(1, 2).get(0)]),
                    ]),
                    (),
                )
            })
        };
        g.output(
            "y",
            g.if_else(x.size(0).gt(1), || g.for_loop(2, pairs, rotate).0, || pairs)
                .tuple_slice(0, -1),
        );
    });
    let model = model.unwrap();
    let firsts = |x: &[f32]| {
        Vec::from_iter(
            check_everywhere(&model, &named([("x", floats(x))]))
                .iter()
                .map(|(_, y)| y.to_vec::<f32>()[0]),
        )
    };
    let mut pairs = [[0.0, 1.0], [2.0, 3.0], [4.0, 5.0]];
    assert_eq!(firsts(&[0.0]), pairs[..2].concat());
    (0..4).for_each(|_| pairs = [pairs[1], pairs[2], [pairs[0][1], pairs[0][0] + pairs[1][1]]]);
    assert_eq!(firsts(&[0.0, 9.0]), pairs[..2].concat());
}

#[test]
fn a_run_time_index_needs_elements_of_one_type() {
    let build = |last: fn(Var) -> Var| {
        Model::build(|g| {
            let x = g.input("x", DType::F32, [2]);
            g.output(
                "y",
                g.tuple(&[x, -x, last(x)])
                    .get(g.scalar_input("at", DType::I64)),
            );
        })
    };
    let (model, inputs) = (build(|x| x.slice(0, 0, 1)).unwrap(), |at: i64| {
        named([("x", floats(&[1.0, 2.0])), ("at", Tensor::scalar(at))])
    });
    assert_eq!(
        [1, -1].map(|at| check_everywhere(&model, &inputs(at))["y"].clone()),
        [floats(&[-1.0, -2.0]), floats(&[1.0])]
    );
    check_refused(&model, &inputs(3), &["control_flow.rs", "out of range"]);
    assert_refused(build(|x| x.gt(0)), &["control_flow.rs", "one type"]);
}

#[test]
fn a_placeholder_stands_for_what_only_one_branch_sets() {
    let model = Model::build(|g| {
        let x = g.input("x", DType::F32, ["n"]);
        let (found, value) = g.if_else(
            x.size(0).gt(1),
            || (g.constant(true), x * 2),
            || (g.constant(false), g.uninitialized(DType::F32, 1)),
        );
        g.output("y", g.if_else(found, || value + x, || x));
    });
    let model = model.unwrap();
    assert_eq!(
        check_everywhere(&model, &named([("x", floats(&[1.0, 2.0]))]))["y"],
        floats(&[3.0, 6.0])
    );
    assert_eq!(
        check_everywhere(&model, &named([("x", floats(&[1.0]))]))["y"],
        floats(&[1.0])
    );
}

#[test]
fn trips_after_the_end_raise_nothing_change_nothing_and_leave_no_trace() {
    let model = Model::build(|g| {
        let table = g.input("table", DType::F32, ["n"]);
        // Softmax makes the condition the device's. One more trip would be out of range on both sides, and divide by 0.
        let ((_, grown, _), rows) = g.repeat(
            100,
            (g.constant(0_i64), g.zeros(DType::F32, [0]), table),
            |(at, grown, state), trip| {
                let value = state.gather(0, at)
                    + table.gather(0, trip)
                    + (g.constant(0_i64) / (table.size(0) - at)).cast(DType::F32);
                let at = at + state.softmax(0).sum(0).round().cast(DType::I64);
                (
                    at.lt(table.size(0)),
                    (at, g.concat(0, &[grown, value.unsqueeze(0)]), state),
                    (value, trip),
                )
            },
        );
        g.output("y", (grown, rows));
    });
    let model = model.unwrap();
    for count in [1, 5, 6, 7, 40] {
        let outputs = check_everywhere(&model, &named([("table", floats(&vec![1.0; count]))]));
        assert_eq!(
            [&outputs["y.0"], &outputs["y.1.0"]],
            [&floats(&vec![2.0; count]); 2]
        );
        assert_eq!(outputs["y.1.1"], ints(&Vec::from_iter(0..count as i64)));
    }
}

#[test]
fn a_fault_before_the_end_is_reported() {
    let model = Model::build(|g| {
        let x = g.input("x", DType::F32, [3]);
        g.output(
            "y",
            g.while_loop(
                x,
                |x| x.sum(0).lt(100),
                |x| (x + x.gather(0, x.max(0).cast(DType::I64)), ()),
            )
            .0,
        );
    });
    check_refused(
        &model.unwrap(),
        &named([("x", floats(&[1.0; 3]))]),
        &["Gather at", "index 4"],
    );
}

#[test]
fn a_loop_of_no_trips_keeps_its_rows_shape_and_runs_none_of_its_invariants() {
    let model = Model::build(|g| {
        let (x, count) = (
            g.input("x", DType::F32, axes!["batch", 2]),
            g.scalar_input("count", DType::I64),
        );
        let rows = g
            .for_loop(count, x, |state, _| (state + x.gather(0, 5), state))
            .1;
        g.output("y", (rows, rows.sum(0)));
    });
    let outputs = check_everywhere(
        &model.unwrap(),
        &named([
            ("x", Tensor::zeros(DType::F32, [3, 2]).unwrap()),
            ("count", Tensor::scalar(0)),
        ]),
    );
    assert_eq!(
        (outputs["y.0"].shape(), outputs["y.1"].shape()),
        (&[0, 3, 2][..], &[3, 2][..])
    );
}

#[test]
fn a_loop_that_does_not_end_is_named() {
    let model = Model::build(|g| {
        g.output(
            "y",
            g.while_loop(
                g.input("x", DType::F32, [2]),
                |x| x.sum(0).gt(0),
                |x| (x + 1, ()),
            )
            .0,
        )
    })
    .unwrap();
    for device in devices() {
        let mut session =
            Session::with_options(&model, &device, &SessionOptions::new().max_trips(50)).unwrap();
        assert_refused(
            session.run([("x", floats(&[1.0, 1.0]))]),
            &["Loop at", "control_flow.rs", "50 trips"],
        );
    }
}

#[test]
fn the_first_mistake_in_building_names_its_line() {
    let line = line!() + 3;
    let built = Model::build(|g| {
        let x = g.input("x", DType::F32, [2, 3]);
        let (y, ()) = g.for_loop(2, x, |state, _| (state + x.matmul(x), ()));
        g.output("y", y.sum(7));
    });
    assert_refused(
        built,
        &[&format!("control_flow.rs:{line}:"), "float32[2, 3]"],
    );
    let escaped = Model::build(|g| {
        let (x, mut inner) = (g.input("x", DType::F32, [2]), None);
        g.for_loop(2, x, |x, _| (*inner.insert(x + 1), ()));
        g.output("y", inner.unwrap());
    });
    assert_refused(escaped, &["outside the branch, loop or model"]);
}
