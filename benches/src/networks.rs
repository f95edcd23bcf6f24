//! Whole models, written for one example with the public builder, and examples for them.

use anyhow::Result;
use unspool::nn::{Conv1d, Conv2d, Embedding, LayerNorm, Linear, Pool, Recurrent, RecurrentState};
use unspool::{Axis, Batching, Builder, DType, Model, Tensor, Var, Weights, axes};

use crate::random::Random;

const VOCABULARY: usize = 10_000;
/// Of each step that a custom cell reads.
const FEATURES: usize = 64;
/// Of a custom cell.
const UNITS: usize = 128;

/// A model from `input` to `output`, and the examples that it is timed on.
pub struct Network {
    pub name: &'static str,
    /// For one example, whose length is labelled `time`.
    pub one: Model,
    /// For a padded batch, as a peer's user would write it: with no mask that it can do without.
    pub padded: Model,
    pub examples: usize,
    /// The median of the log-normal lengths, and the deviation of their logarithm.
    pub lengths: (f64, f64),
    /// The multiply-adds of the products, for each step of an example.
    pub work_per_step: usize,
}

impl Network {
    pub fn batched(&self) -> Result<Model> {
        Ok(self.one.batch(Batching::new().ragged("time"))?)
    }

    /// A random example of each length.
    pub fn examples_of(&self, lengths: &[usize]) -> Result<Vec<Tensor>> {
        let port = &self.one.inputs()[0];
        let mut random = Random::new(1);
        let example = |&length: &usize| {
            let axes = port.axes.iter().flatten();
            let shape: Vec<_> = axes.map(|axis| axis.size().unwrap_or(length)).collect();
            if port.dtype.is_float() {
                random.tensor(&shape, 1.0)
            } else {
                Ok(random.tokens(length, VOCABULARY))
            }
        };
        lengths.iter().map(example).collect()
    }
}

/// `[time, rest...]` for one example, or `[time, batch, rest...]`.
fn time_major<'g>(g: Builder<'g>, is_padded: bool, dtype: DType, rest: &[usize]) -> Var<'g> {
    let leading = &["time", "batch"][..1 + usize::from(is_padded)];
    let leading = leading.iter().map(|&label| Axis::from(label));
    let rest = rest.iter().map(|&size| Axis::from(size));
    g.input("input", dtype, leading.chain(rest))
}

/// A state of zeros, for each example if `x` is a padded batch.
fn zero_state<'g>(x: Var<'g>, sizes: &[usize]) -> Var<'g> {
    let zeros = x.builder().zeros(DType::F32, sizes.iter().copied());
    if x.rank() == 2 {
        return zeros;
    }
    zeros.expand([x.size(1)].into_iter().chain(zeros.sizes()))
}

fn linear(random: &mut Random, inputs: usize, outputs: usize) -> Result<Linear> {
    Ok(Linear::load(&random.layer(&[outputs, inputs])?)?)
}

fn recurrent(tensors: unspool::NamedTensors) -> Result<Recurrent> {
    Ok(Recurrent::load(&Weights::from_iter(tensors))?)
}

/// An embedding, a bidirectional LSTM, two linear layers and a log-softmax.
pub fn tagger() -> Result<Network> {
    const WIDTH: usize = 128;
    const TAGS: usize = 48;
    let random = &mut Random::new(0);
    let table = random.tensor(&[VOCABULARY, WIDTH], 1.0)?;
    let embedding = Embedding::load(&Weights::from_iter([("weight", table)]))?;
    let lstm = recurrent(random.recurrent(4, WIDTH, WIDTH, 1, 2)?)?;
    let middle = linear(random, 2 * WIDTH, WIDTH)?;
    let head = linear(random, WIDTH, TAGS)?;
    let build = |is_padded: bool| {
        Model::build(|g| {
            let x = embedding.forward(time_major(g, is_padded, DType::I64, &[]));
            let lengths = is_padded.then(|| g.input("lengths", DType::I32, ["batch"]));
            let x = lstm.forward_with(x, lengths, RecurrentState::default());
            let scores = head.forward(middle.forward(x.output).relu());
            g.output("output", scores.log_softmax(-1));
        })
    };
    Ok(Network {
        name: "tagger",
        one: build(false)?,
        padded: build(true)?,
        examples: 200,
        lengths: (18.0, 0.6),
        work_per_step: (2 * 4 * 2 + 2) * WIDTH * WIDTH + WIDTH * TAGS,
    })
}

/// A causal convolution, two GRUs and a wide head.
pub fn speech() -> Result<Network> {
    const BANDS: usize = 80;
    const TAPS: usize = 5;
    const WIDTH: usize = 256;
    const PIECES: usize = 900;
    let random = &mut Random::new(0);
    let front = Conv1d::load(&random.layer(&[WIDTH, BANDS, TAPS])?)?;
    let grus = recurrent(random.recurrent(3, WIDTH, WIDTH, 2, 1)?)?;
    let head = linear(random, WIDTH, PIECES)?;
    let build = |is_padded| {
        Model::build(|g| {
            let x = time_major(g, is_padded, DType::F32, &[BANDS]);
            let x = front.forward(x.move_axis(0, -1).pad(-1, TAPS - 1, 0, 0.0));
            let x = grus.forward(x.relu().move_axis(-1, 0)).output;
            g.output("output", head.forward(x).log_softmax(-1));
        })
    };
    Ok(Network {
        name: "speech",
        one: build(false)?,
        padded: build(true)?,
        examples: 24,
        lengths: (150.0, 0.5),
        work_per_step: (BANDS * TAPS + 2 * 3 * 2 * WIDTH + PIECES) * WIDTH,
    })
}

/// Reads a line of text: three convolutions with pooling, two bidirectional LSTMs and a head.
pub fn crnn() -> Result<Network> {
    const HEIGHT: usize = 32;
    const WIDTH: usize = 96;
    const LETTERS: usize = 37;
    let random = &mut Random::new(0);
    let mut convolution = |channels, filters| -> Result<Conv2d> {
        Ok(Conv2d::load(&random.layer(&[filters, channels, 3, 3])?)?.padding([1, 1]))
    };
    let halve = Pool::max([2, 2]);
    let stages = [
        (convolution(1, 32)?, halve.clone()),
        (convolution(32, 64)?, halve.clone()),
        (convolution(64, 64)?, halve.stride([2, 1]).padding([0, 1])),
    ];
    let lstms = recurrent(random.recurrent(4, 64, WIDTH, 2, 2)?)?;
    let head = linear(random, 2 * WIDTH, LETTERS)?;
    let one = Model::build(|g| {
        let mut x = g.input("input", DType::F32, axes![1, HEIGHT, "time"]);
        for (convolution, pool) in &stages {
            x = pool.forward(convolution.forward(x).relu());
        }
        let columns = lstms.forward(x.mean(1).transpose(0, 1)).output;
        g.output("output", head.forward(columns).log_softmax(-1));
    })?;
    // Each pooling leaves a quarter of the pixels, and the layers see one column in four.
    let convolutions = 9 * HEIGHT * (32 + 32 * 64 / 4 + 64 * 64 / 16);
    let layers = 2 * 4 * WIDTH * (64 + WIDTH + 3 * WIDTH) + 2 * WIDTH * LETTERS;
    Ok(Network {
        name: "CRNN",
        // Its windows look both ways, so only masks make padding harmless.
        padded: one.batch(Batching::new().ragged("time"))?,
        one,
        examples: 16,
        lengths: (140.0, 0.4),
        work_per_step: convolutions + layers / 4,
    })
}

/// A model that is one `recurrence` over `[time, FEATURES]`, or over a padded batch of them.
fn custom_cell(
    name: &'static str,
    work_per_step: usize,
    recurrence: impl for<'g> Fn(Var<'g>) -> Var<'g>,
) -> Result<Network> {
    let build = |is_padded| {
        Model::build(|g| {
            let x = time_major(g, is_padded, DType::F32, &[FEATURES]);
            g.output("output", recurrence(x));
        })
    };
    Ok(Network {
        name,
        one: build(false)?,
        padded: build(true)?,
        examples: 64,
        lengths: (60.0, 0.6),
        work_per_step,
    })
}

pub fn normalised_lstm() -> Result<Network> {
    let random = &mut Random::new(0);
    let from_input = linear(random, FEATURES, 4 * UNITS)?;
    let from_hidden = linear(random, UNITS, 4 * UNITS)?;
    // Gains below 1 keep the cell from amplifying the contenders' different roundings.
    let mut norm = |size| -> Result<LayerNorm> {
        let gains = random.tensor(&[size], 0.5)?;
        let bias = random.tensor(&[size], 0.5)?;
        let weights = Weights::from_iter([("weight", gains), ("bias", bias)]);
        Ok(LayerNorm::load(&weights)?)
    };
    let input_norm = norm(4 * UNITS)?;
    let hidden_norm = norm(4 * UNITS)?;
    let cell_norm = norm(UNITS)?;
    let work = 4 * UNITS * (FEATURES + UNITS);
    custom_cell("layer-normalised LSTM", work, |x| {
        let zeros = zero_state(x, &[UNITS]);
        let steps = input_norm.forward(from_input.forward(x));
        let (_, output) = x.builder().scan(steps, (zeros, zeros), |(h, c), step| {
            let gates = step + hidden_norm.forward(from_hidden.forward(h));
            let [input, forget, candidate, output] = gates.chunks(-1);
            let c = forget.sigmoid() * c + input.sigmoid() * candidate.tanh();
            let h = output.sigmoid() * cell_norm.forward(c).tanh();
            ((h, c), h)
        });
        output
    })
}

pub fn min_gru() -> Result<Network> {
    let project = linear(&mut Random::new(0), FEATURES, 2 * UNITS)?;
    custom_cell("minGRU", 2 * UNITS * FEATURES, |x| {
        let [gates, candidates] = project.forward(x).chunks(-1);
        let steps = (gates.sigmoid(), candidates);
        let zeros = zero_state(x, &[UNITS]);
        let (_, output) = x.builder().scan(steps, zeros, |h, (gate, candidate)| {
            let h = h + gate * (candidate - h);
            (h, h)
        });
        output
    })
}

/// Mamba's recurrence: each channel has a small state, with a decay that the input chooses.
pub fn selective_scan() -> Result<Network> {
    const STATES: usize = 16;
    let random = &mut Random::new(0);
    let to_channels = linear(random, FEATURES, 2 * UNITS)?;
    let to_states = linear(random, FEATURES, 2 * STATES)?;
    let log_rates = random.tensor(&[UNITS, STATES], 1.0)?;
    let work = 2 * (UNITS + STATES) * FEATURES + 3 * UNITS * STATES;
    custom_cell("selective scan", work, |x| {
        let g = x.builder();
        let rates = -g.parameter("log_rates", log_rates.clone()).exp();
        let [signal, interval] = to_channels.forward(x).chunks(-1);
        let [write, read] = to_states.forward(x).chunks(-1);
        let steps = (signal, interval.softplus(), write, read);
        let zeros = zero_state(x, &[UNITS, STATES]);
        let (_, output) = g.scan(steps, zeros, |h, (signal, interval, write, read)| {
            let kept = (interval.unsqueeze(-1) * rates).exp() * h;
            let h = kept + (interval * signal).unsqueeze(-1) * write.unsqueeze(-2);
            (h, (h * read.unsqueeze(-2)).sum(-1))
        });
        output
    })
}

/// A few long examples, as lines of text or clips of video are.
const FEW: usize = 16;
const LONG: (f64, f64) = (150.0, 0.4);

fn on_a_few(network: Result<Network>) -> Result<Network> {
    Ok(Network {
        examples: FEW,
        lengths: LONG,
        ..network?
    })
}

/// The simple recurrent unit, whose gates see each channel's own state only.
pub fn sru() -> Result<Network> {
    let random = &mut Random::new(0);
    let project = linear(random, FEATURES, 4 * UNITS)?;
    let peepholes = random.tensor(&[2 * UNITS], 0.5)?;
    on_a_few(custom_cell("SRU", 4 * UNITS * FEATURES, |x| {
        let g = x.builder();
        let [to_forget, to_reset] = g.parameter("peepholes", peepholes.clone()).chunks(0);
        let (_, output) = g.scan(project.forward(x), zero_state(x, &[UNITS]), |c, step| {
            let [candidate, forget, reset, skip] = step.chunks(-1);
            let next = candidate + (forget + to_forget * c).sigmoid() * (c - candidate);
            (
                next,
                skip + (reset + to_reset * c).sigmoid() * (next - skip),
            )
        });
        output
    }))
}

/// A matrix for each head, which each step corrects towards its value.
pub fn delta_net() -> Result<Network> {
    const HEADS: usize = 4;
    const WIDTH: usize = UNITS / HEADS;
    let project = linear(&mut Random::new(0), FEATURES, 3 * UNITS)?;
    let work = 3 * UNITS * (FEATURES + WIDTH);
    on_a_few(custom_cell("DeltaNet", work, |x| {
        let g = x.builder();
        let mut sizes = x.sizes();
        sizes.splice(
            x.rank() - 1..,
            [HEADS, 1, 3 * WIDTH].map(|size| g.constant(size as i64)),
        );
        let [query, key, value] = project.forward(x).reshape(sizes).chunks(-1);
        // Keys shorter than 1 keep the matrix from growing.
        let steps = (query, key.tanh() / (WIDTH as f32).sqrt(), value);
        let zeros = zero_state(x, &[HEADS, WIDTH, WIDTH]);
        let (_, output) = g.scan(steps, zeros, |memory, (query, key, value)| {
            let memory = memory + key.transpose(-1, -2) * (value - key.matmul(memory));
            (memory, query.matmul(memory))
        });
        output.flatten(-3, -1)
    }))
}

/// An LSTM over images, whose product is a convolution. Its loop is not compiled.
pub fn conv_lstm() -> Result<Network> {
    const SIDE: usize = 12;
    const CHANNELS: usize = 16;
    let filters = Random::new(0).layer(&[4 * CHANNELS, 1 + CHANNELS, 3, 3])?;
    let convolution = Conv2d::load(&filters)?.padding([1, 1]);
    let build = |is_padded| {
        Model::build(|g| {
            let x = time_major(g, is_padded, DType::F32, &[1, SIDE, SIDE]);
            let mut sizes = x.sizes().split_off(1);
            sizes[usize::from(is_padded)] = g.constant(CHANNELS as i64);
            let zeros = g.zeros(DType::F32, sizes);
            let (_, output) = g.scan(x, (zeros, zeros), |(h, c), image| {
                let gates = convolution.forward(g.concat(-3, &[image, h]));
                let [input, forget, candidate, output] = gates.chunks(-3);
                let c = forget.sigmoid() * c + input.sigmoid() * candidate.tanh();
                let h = output.sigmoid() * c.tanh();
                ((h, c), h)
            });
            g.output("output", output);
        })
    };
    Ok(Network {
        name: "ConvLSTM",
        one: build(false)?,
        padded: build(true)?,
        examples: FEW,
        lengths: LONG,
        work_per_step: 9 * SIDE * SIDE * (1 + CHANNELS) * 4 * CHANNELS,
    })
}
