//! The functions that GPUs only approximate, against the host's.

use fastrand::Rng;
use unspool::wgpu::util::DeviceExt;
use unspool::{DType, Device, Model, Tensor, Var, wgpu};
use unspool_shaders::{Expression, Kernel};

use crate::support::{assert_close, assert_refused, floats, gpu, named, run};

fn any_normal(rng: &mut Rng) -> f32 {
    let mut all = std::iter::repeat_with(|| f32::from_bits(rng.u32(..)));
    all.find(|x| x.is_normal()).unwrap()
}

/// Dividends and divisors: whole quotients, the extremes, and any. No quotient is subnormal.
fn divisions() -> Vec<[f32; 2]> {
    let mut rng = Rng::with_seed(0);
    let mut pairs = Vec::new();
    for divisor in 1..200 {
        pairs.extend((0..20).map(|whole| [(whole * divisor) as f32, divisor as f32]));
    }
    let extremes = [
        0.0,
        1.0,
        -3.0,
        f32::MIN_POSITIVE,
        f32::MAX,
        f32::INFINITY,
        f32::NAN,
    ];
    pairs.extend(extremes.iter().flat_map(|&a| extremes.map(|b| [a, b])));
    pairs.extend((0..20_000).map(|_| [any_normal(&mut rng), any_normal(&mut rng)]));
    pairs.retain(|[a, b]| !(a / b).is_subnormal());
    pairs
}

#[track_caller]
fn assert_exact(pairs: &[[f32; 2]], got: &[f32], expected: impl Fn(f32, f32) -> f32) {
    assert_eq!(pairs.len(), got.len());
    for (&[a, b], &got) in pairs.iter().zip(got) {
        let expected = expected(a, b);
        let agrees = got == expected || got.is_nan() && expected.is_nan();
        assert!(
            agrees || expected.is_subnormal(),
            "{a:e} and {b:e} give {got:e}, not {expected:e}"
        );
    }
}

#[test]
fn division_and_remainders_are_exact() {
    let model = Model::build(|g| {
        let [a, b] = ["a", "b"].map(|name| g.input(name, DType::F32, ["n"]));
        g.output("quotient", a / b);
        g.output("floor", (a / b).floor());
        g.output("remainder", a % b);
    });
    let pairs = divisions();
    let [a, b] = [0, 1].map(|side| floats(&Vec::from_iter(pairs.iter().map(|pair| pair[side]))));
    let got = run(&model.unwrap(), &gpu(), &named([("a", a), ("b", b)])).unwrap();
    assert_exact(&pairs, &got["quotient"].to_vec(), |a, b| a / b);
    assert_exact(&pairs, &got["floor"].to_vec(), |a, b| (a / b).floor());
    assert_exact(&pairs, &got["remainder"].to_vec(), |a, b| a % b);
}

/// Runs `div_float` as on a GPU whose reciprocals are off by `error` units in the last place.
fn divide_with_bad_reciprocals(pairs: &[[f32; 2]], error: i32) -> Vec<f32> {
    let library = Kernel::Elementwise {
        expression: Expression::default(),
    }
    .source();
    let spoilt = format!("return bitcast<f32>(bitcast<i32>(1.0 / x) + ({error}));");
    let mut source = library.replace("return 1.0 / x;", &spoilt);
    assert_ne!(source, library);
    source += "@group(0) @binding(1) var<storage, read_write> pairs: array<vec2<f32>>;
        @compute @workgroup_size(1) fn divide(@builtin(workgroup_id) id: vec3<u32>) {
            pairs[id.x].x = div_float(pairs[id.x].x, pairs[id.x].y);
        }";
    let opening = unspool_gpu_rnn::adapters()[0].request_device(&Default::default());
    let (device, queue) = pollster::block_on(opening).unwrap();
    let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label: None,
        layout: None,
        module: &device.create_shader_module(wgpu::ShaderModuleDescriptor {
            label: None,
            source: wgpu::ShaderSource::Wgsl(source.into()),
        }),
        entry_point: Some("divide"),
        compilation_options: Default::default(),
        cache: None,
    });
    let contents = &Vec::from_iter(pairs.as_flattened().iter().flat_map(|x| x.to_le_bytes()));
    let buffer = |usage| {
        device.create_buffer_init(&wgpu::util::BufferInitDescriptor {
            label: None,
            contents,
            usage,
        })
    };
    let storage = buffer(wgpu::BufferUsages::STORAGE | wgpu::BufferUsages::COPY_SRC);
    let staging = buffer(wgpu::BufferUsages::MAP_READ | wgpu::BufferUsages::COPY_DST);
    let bind_group = device.create_bind_group(&wgpu::BindGroupDescriptor {
        label: None,
        layout: &pipeline.get_bind_group_layout(0),
        entries: &[wgpu::BindGroupEntry {
            binding: 1,
            resource: storage.as_entire_binding(),
        }],
    });
    let mut encoder = device.create_command_encoder(&Default::default());
    let mut pass = encoder.begin_compute_pass(&Default::default());
    pass.set_pipeline(&pipeline);
    pass.set_bind_group(0, &bind_group, &[]);
    pass.dispatch_workgroups(pairs.len() as u32, 1, 1);
    drop(pass);
    encoder.copy_buffer_to_buffer(&storage, 0, &staging, 0, storage.size());
    queue.submit([encoder.finish()]);
    staging.map_async(wgpu::MapMode::Read, .., Result::unwrap);
    device.poll(wgpu::PollType::wait_indefinitely()).unwrap();
    let bytes = staging.get_mapped_range(..).unwrap();
    let quotients = bytes.as_chunks().0.iter().step_by(2);
    quotients.map(|&word| f32::from_le_bytes(word)).collect()
}

#[test]
fn division_is_exact_with_the_worst_reciprocals_that_wgsl_allows() {
    let pairs = divisions();
    for error in [-3, 3] {
        assert_exact(
            &pairs,
            &divide_with_bad_reciprocals(&pairs, error),
            |a, b| a / b,
        );
    }
}

#[test]
fn sine_and_cosine_are_accurate_for_every_finite_angle() {
    let model = Model::build(|g| {
        let x = g.input("x", DType::F32, ["n"]);
        g.output("sin", x.sin());
        g.output("cos", x.cos());
    });
    let mut rng = Rng::with_seed(0);
    let mut angles = vec![
        0.0,
        0.75,
        4e5,
        1e10,
        f32::MAX,
        f32::MIN,
        f32::INFINITY,
        f32::NAN,
    ];
    // Near a zero of either function, all but the last bits of the angle cancel.
    angles.extend((1..2000).map(|quarters| quarters as f32 * std::f32::consts::FRAC_PI_2));
    angles.extend((0..20_000).map(|_| any_normal(&mut rng)));
    let got = run(&model.unwrap(), &gpu(), &named([("x", floats(&angles))])).unwrap();
    for (name, function) in [("sin", f64::sin as fn(f64) -> f64), ("cos", f64::cos)] {
        for (&angle, got) in angles.iter().zip(got[name].to_vec::<f32>()) {
            let expected = function(angle.into());
            let is_close = (f64::from(got) - expected).abs() <= 1e-6 * expected.abs();
            assert!(
                is_close || got.is_nan() && expected.is_nan(),
                "{name}({angle:e}) is {expected:e}, not {got:e}"
            );
        }
    }
}

#[test]
fn a_float64_difference_that_float32_would_cancel_at_a_pole_is_refused() {
    let functions: [fn(Var) -> Var; 2] = [|x| (x - 1).log(), |x| x / (1 - x)];
    for function in functions {
        let model = Model::build(|g| g.output("y", function(g.input("x", DType::F64, ["n"]))));
        let model = model.unwrap();
        let near = named([("x", Tensor::from([2.0, 1.0 + 1e-12]))]);
        assert_refused(run(&model, &gpu(), &near), &["float64", "use the CPU"]);
        let on_cpu = run(&model, &Device::cpu(), &near).unwrap();
        assert!(on_cpu["y"].to_vec::<f64>().iter().all(|y| y.is_finite()));

        // At the pole itself, infinity is right.
        let others = named([("x", Tensor::from([2.0, 1.0, 1.5]))]);
        let expected = run(&model, &Device::reference(), &others).unwrap();
        assert_close(&run(&model, &gpu(), &others).unwrap(), &expected, "the GPU");
    }
}
