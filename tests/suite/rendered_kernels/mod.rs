//! Three kernels as their templates render them: to read, and to show what a change does to them.

use expect_test::expect_file;
use unspool_shaders::{Cell, Class, Expression, Kernel, Product, Residence, Stage, Staging, Tile};

fn lstm() -> Product {
    let functions = ["sigmoid_float(x)", "tanh_float(x)", "tanh_float(x)"];
    let cell = Cell {
        stage: Stage::Lstm,
        activations: functions.map(|function| vec![function.into()]).into(),
        clip: None,
        peepholes: false,
        input_forget: false,
    };
    Product {
        components: "xyzw",
        cell: Some(cell),
        ..Product::default()
    }
}

/// Git may have given the templates Windows's line endings.
fn rendered(kernel: &Kernel) -> String {
    kernel.rendered().replace("\r\n", "\n")
}

/// With tiles of few rows, which keeps what is unrolled short.
fn tiled(product: Product, rows: usize, split: usize, staging: Staging) -> String {
    let tile = Tile {
        rows,
        width: 16,
        split,
        staging,
    };
    rendered(&Kernel::Product {
        product,
        tile,
        subgroup: 0,
        wide_loads: false,
    })
}

#[test]
fn a_product_with_a_relu() {
    let expression = Expression {
        lines: vec!["let v1 = relu_float(product);".into()],
        stores: vec![(Class::Float, "v1".into())],
        ..Expression::default()
    };
    let product = Product {
        components: "xyzw",
        expression,
        ..Product::default()
    };
    expect_file!["product_with_relu.wgsl"].assert_eq(&tiled(product, 2, 1, Staging::Direct));
}

#[test]
fn a_step_of_an_lstm() {
    expect_file!["lstm_step.wgsl"].assert_eq(&tiled(lstm(), 32, 4, Staging::Workgroup));
}

#[test]
fn a_persistent_lstm() {
    let kernel = Kernel::Persistent {
        product: lstm(),
        hidden: 24,
        residence: Residence::new(24, 2, 5, 2048),
    };
    expect_file!["persistent_lstm.wgsl"].assert_eq(&rendered(&kernel));
}
