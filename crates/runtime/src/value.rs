//! What kernels and callers exchange: views of a back end's memory, host tensors, and scalars.

use std::sync::Arc;

use unspool_ir::{DType, Layout, Result, Shape, Tensor};

/// A tensor that lies, with any strides, in a back end's memory `M`.
pub struct View<M> {
    /// It may be written only through the one view that holds it.
    pub memory: Arc<M>,
    /// Where each element is.
    pub layout: Layout,
    /// The type of the elements.
    pub dtype: DType,
}

impl<M> Clone for View<M> {
    fn clone(&self) -> Self {
        self.viewed(self.layout.clone())
    }
}

impl<M> View<M> {
    /// A new tensor whose axes lie in memory in this order, outermost first. `allocate` gives a dense one.
    pub fn in_order(
        shape: &[usize],
        order: &[usize],
        allocate: impl FnOnce(&[usize]) -> Result<Self>,
    ) -> Result<Self> {
        let stored: Shape = order.iter().map(|&axis| shape[axis]).collect();
        let view = allocate(&stored)?;
        let layout = view.layout.unpermuted(order);
        Ok(view.with_layout(layout))
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.layout.shape
    }

    /// Other elements of the same memory.
    pub fn viewed(&self, layout: Layout) -> Self {
        Self {
            memory: self.memory.clone(),
            layout,
            dtype: self.dtype,
        }
    }

    /// The same as [`viewed`](Self::viewed), without making the memory shared.
    pub fn with_layout(self, layout: Layout) -> Self {
        Self { layout, ..self }
    }

    /// `count` neighbours on an axis, from `first`.
    pub fn narrowed(&self, axis: usize, first: usize, count: usize) -> Self {
        self.viewed(self.layout.narrowed(axis, first, count))
    }

    /// Whether nothing else can see this memory.
    pub fn is_unique(&self) -> bool {
        Arc::strong_count(&self.memory) == 1
    }

    /// Whether both lie in one allocation.
    pub fn shares_memory_with(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.memory, &other.memory)
    }
}

/// A tensor on either side.
pub enum Value<M> {
    /// In the host's memory.
    Host(Tensor),
    /// In the back end's.
    Device(View<M>),
}

impl<M> Clone for Value<M> {
    fn clone(&self) -> Self {
        match self {
            Self::Host(tensor) => Self::Host(tensor.clone()),
            Self::Device(view) => Self::Device(view.clone()),
        }
    }
}

impl<M> Value<M> {
    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        match self {
            Self::Host(tensor) => tensor.dtype(),
            Self::Device(view) => view.dtype,
        }
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        match self {
            Self::Host(tensor) => tensor.shape(),
            Self::Device(view) => view.shape(),
        }
    }

    /// The tensor, if it is on the host.
    pub fn as_host(&self) -> Option<&Tensor> {
        match self {
            Self::Host(tensor) => Some(tensor),
            Self::Device(_) => None,
        }
    }

    /// The view, if it is on the device.
    pub fn as_device(&self) -> Option<&View<M>> {
        match self {
            Self::Host(_) => None,
            Self::Device(view) => Some(view),
        }
    }
}

/// One number that the host hands to a kernel.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scalar {
    /// An integer of any width, or a boolean as 0 or 1.
    Integer(i64),
    /// A float of any width.
    Float(f64),
}
