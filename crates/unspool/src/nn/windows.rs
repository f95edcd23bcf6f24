//! Convolution and pooling. Both take `[batch, channels, ...]`, or one example as `[channels, ...]`.

use unspool_ir::{Draft, Op, Pooling, Result, Var, Window};

use super::{Parameter, effective};
use crate::Weights;

/// A convolution over `N` axes, from `weight: [filters, channels / groups, kernel...]` and maybe `bias: [filters]`.
#[derive(Clone, Debug)]
pub struct Conv<const N: usize> {
    weight: Parameter,
    bias: Option<Parameter>,
    window: Window,
    groups: usize,
}

/// A convolution over one axis.
pub type Conv1d = Conv<1>;
/// A convolution over two axes.
pub type Conv2d = Conv<2>;

/// Pooling over `N` axes.
#[derive(Clone, Debug)]
pub struct Pool<const N: usize> {
    kind: Pooling,
    kernel: [usize; N],
    window: Window,
}

macro_rules! window_options {
    () => {
        /// The distance between windows.
        #[must_use]
        pub fn stride(mut self, stride: [usize; N]) -> Self {
            self.window.strides = stride.into();
            self
        }

        /// The padding at both ends of each axis; none by default.
        #[must_use]
        pub fn padding(mut self, padding: [usize; N]) -> Self {
            self.window.pads = padding.map(|size| (size, size)).into();
            self
        }

        /// The distance between a window's elements; 1 by default.
        #[must_use]
        pub fn dilation(mut self, dilation: [usize; N]) -> Self {
            self.window.dilations = dilation.into();
            self
        }
    };
}

#[track_caller]
fn apply<'g>(op: Op, axes: usize, x: Var<'g>, weights: &[Var<'g>]) -> Var<'g> {
    let (draft, is_alone) = (Draft::of(x), x.rank() == axes + 1);
    let y = draft.apply(
        op,
        &[&[if is_alone { x.unsqueeze(0) } else { x }], weights].concat(),
    );
    if is_alone { y.squeeze(0) } else { y }
}

impl<const N: usize> Conv<N> {
    /// Reads the module's weights. The stride is 1 by default.
    pub fn load(weights: &Weights) -> Result<Self> {
        let weights = &effective::among(weights, &["weight", "bias"])?;
        let weight = Parameter::load(weights, "weight", &vec![None; N + 2])?;
        Ok(Self {
            bias: Parameter::optional(weights, "bias", &[Some(weight.size(0))])?,
            weight,
            window: Window::dense(N),
            groups: 1,
        })
    }

    window_options!();

    /// How many groups the channels and filters are in; 1 by default.
    #[must_use]
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    /// Applies the filters.
    #[track_caller]
    pub fn forward<'g>(&self, x: Var<'g>) -> Var<'g> {
        let weights: Vec<_> = [&self.weight]
            .into_iter()
            .chain(&self.bias)
            .map(|weight| weight.beside(x))
            .collect();
        apply(
            Op::Conv {
                window: Box::new(self.window.clone()),
                groups: self.groups,
            },
            N,
            x,
            &weights,
        )
    }
}

impl<const N: usize> Pool<N> {
    /// The largest element of each window. The stride is the kernel's size by default.
    pub fn max(kernel: [usize; N]) -> Self {
        Self {
            kind: Pooling::Max,
            kernel,
            window: Window::dense(N),
        }
        .stride(kernel)
    }

    /// The mean of each window, in which padding counts as zeros. The stride is the kernel's size by default.
    pub fn average(kernel: [usize; N]) -> Self {
        Self {
            kind: Pooling::Mean,
            ..Self::max(kernel)
        }
    }

    window_options!();

    /// Pools each channel.
    #[track_caller]
    pub fn forward<'g>(&self, x: Var<'g>) -> Var<'g> {
        apply(
            Op::Pool {
                kind: self.kind,
                kernel: self.kernel.into(),
                window: Box::new(self.window.clone()),
            },
            N,
            x,
            &[],
        )
    }
}
