//! What a step does after its product: each cell's equations, on whole SIMD vectors of units.

use std::ops::Range;

use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, SimdOp, SimdUnaryOp};
use unspool_ir::Activation;

use crate::kernels::vector::{Sigmoid, Tanh, bounded};
use crate::panels::Panels;
use crate::widths::LINE;

/// The part of a step that follows one product.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stage {
    Rnn,
    Lstm {
        input_forget: bool,
    },
    /// A GRU that resets after its product.
    Gru,
    /// One that resets first: this keeps the update gate as its state, and gives `reset * h`.
    GruGates,
    /// This then gives its `h`.
    GruCandidate,
}

impl Stage {
    /// The gates in the input's sums, and in those of the stage's own product.
    pub fn gates(self) -> (usize, usize) {
        match self {
            Self::Rnn => (1, 1),
            Self::Lstm { .. } => (4, 4),
            Self::Gru => (3, 3),
            Self::GruGates => (3, 2),
            Self::GruCandidate => (3, 1),
        }
    }
}

/// Rows that lie `stride` apart, each from the first of the blocks in hand.
pub(super) struct Strided<T> {
    pub values: T,
    pub stride: usize,
}

/// One stage on some blocks of units, for the live rows.
pub(super) struct Gates<'a> {
    pub stage: Stage,
    pub activations: &'a [Activation],
    pub clip: Option<f32>,
    pub peepholes: &'a Panels,
    pub blocks: Range<usize>,
    pub rows: usize,
    pub input_sums: Strided<&'a [f32]>,
    pub hidden_sums: Strided<&'a [f32]>,
    pub h: Strided<&'a [f32]>,
    pub state: Strided<&'a mut [f32]>,
    pub results: Strided<&'a mut [f32]>,
}

/// The functions that are too rare to have SIMD forms.
#[cold]
fn activate_each(activation: Activation, values: &mut [f32]) {
    for value in values {
        *value = unspool_oracle::activate(activation, (*value).into()) as f32;
    }
}

/// A layer's functions. `USUAL` promises sigmoid gates, tanh elsewhere and no clip, which takes all
/// the branches out of the innermost loop.
#[derive(Clone, Copy)]
struct Functions<'a, I, const USUAL: bool> {
    isa: I,
    activations: &'a [Activation],
    clip: Option<f32>,
}

impl<I: Isa, const USUAL: bool> Functions<'_, I, USUAL> {
    #[inline(always)]
    fn unclipped(self, function: usize, x: I::F32) -> I::F32 {
        let (isa, ops) = (self.isa, self.isa.f32());
        let usual = if function == 0 {
            Activation::Sigmoid
        } else {
            Activation::Tanh
        };
        match if USUAL {
            usual
        } else {
            self.activations[function]
        } {
            Activation::Sigmoid => Sigmoid.eval(isa, x),
            Activation::Tanh => Tanh.eval(isa, x),
            Activation::Relu => ops.select(ops.zero(), x, ops.lt(x, ops.zero())),
            other => {
                let mut lanes = [0.0; LINE];
                ops.store(x, &mut lanes);
                activate_each(other, &mut lanes[..ops.len()]);
                ops.load(&lanes)
            }
        }
    }

    #[inline(always)]
    fn gate(self, function: usize, sum: I::F32) -> I::F32 {
        match self.clip {
            Some(clip) if !USUAL => self.unclipped(function, bounded(self.isa, sum, -clip, clip)),
            _ => self.unclipped(function, sum),
        }
    }
}

impl Gates<'_> {
    #[inline(always)]
    fn run<I: Isa, const USUAL: bool>(self, isa: I) {
        let ops = isa.f32();
        let lanes = ops.len();
        let width = 2 * lanes;
        let functions = Functions::<I, USUAL> {
            isa,
            activations: self.activations,
            clip: self.clip,
        };
        let (input_gates, hidden_gates) = self.stage.gates();
        for row in 0..self.rows {
            for vector in 0..2 * self.blocks.len() {
                let (block, lane) = (vector / 2, vector % 2 * lanes);
                let input = &self.input_sums.values
                    [row * self.input_sums.stride + block * input_gates * width + lane..];
                let hidden = &self.hidden_sums.values
                    [row * self.hidden_sums.stride + block * hidden_gates * width + lane..];
                let state = &mut self.state.values[row * self.state.stride + vector * lanes..];
                // Macros, since closures would not inherit the instruction set.
                macro_rules! sum {
                    ($gate:expr) => {
                        ops.add(
                            ops.load(&input[$gate * width..]),
                            ops.load(&hidden[$gate * width..]),
                        )
                    };
                }
                macro_rules! peeping {
                    ($gate:expr, $c:expr) => {
                        functions.gate(
                            0,
                            match USUAL || self.peepholes.columns == 0 {
                                true => sum!($gate),
                                false => {
                                    let weights = self
                                        .peepholes
                                        .panel(3 * (self.blocks.start + block) + $gate, width)
                                        .0;
                                    ops.mul_add(ops.load(&weights[lane..]), $c, sum!($gate))
                                }
                            },
                        )
                    };
                }
                macro_rules! previous {
                    () => {
                        ops.load(&self.h.values[row * self.h.stride + vector * lanes..])
                    };
                }
                macro_rules! blend {
                    ($update:expr, $past:expr) => {{
                        let candidate =
                            functions.gate(1, ops.add(ops.load(&input[2 * width..]), $past));
                        let fresh = ops.mul(ops.sub(ops.one(), $update), candidate);
                        ops.mul_add($update, previous!(), fresh)
                    }};
                }
                let result = match self.stage {
                    Stage::Rnn => functions.gate(0, sum!(0)),
                    Stage::Lstm { input_forget } => {
                        let c = ops.load(state);
                        let input_gate = peeping!(0, c);
                        let forget = if input_forget {
                            ops.sub(ops.one(), input_gate)
                        } else {
                            peeping!(2, c)
                        };
                        let c =
                            ops.mul_add(forget, c, ops.mul(input_gate, functions.gate(1, sum!(3))));
                        ops.store(c, state);
                        ops.mul(peeping!(1, c), functions.unclipped(2, c))
                    }
                    Stage::Gru => {
                        let update = functions.gate(0, sum!(0));
                        let reset = functions.gate(0, sum!(1));
                        blend!(update, ops.mul(reset, ops.load(&hidden[2 * width..])))
                    }
                    Stage::GruGates => {
                        ops.store(functions.gate(0, sum!(0)), state);
                        ops.mul(functions.gate(0, sum!(1)), previous!())
                    }
                    Stage::GruCandidate => {
                        let update = ops.load(state);
                        blend!(update, ops.load(hidden))
                    }
                };
                ops.store(
                    result,
                    &mut self.results.values[row * self.results.stride + vector * lanes..],
                );
            }
        }
    }
}

impl SimdOp for Gates<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        use Activation::{Sigmoid, Tanh};
        let has_usual_functions =
            matches!(self.activations, [Sigmoid, Tanh] | [Sigmoid, Tanh, Tanh]);
        if has_usual_functions && self.clip.is_none() && self.peepholes.columns == 0 {
            self.run::<I, true>(isa);
        } else {
            self.run::<I, false>(isa);
        }
    }
}
