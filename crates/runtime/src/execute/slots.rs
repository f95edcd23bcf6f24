//! Where each value of a running program is: on the host, on the device, or both.

use unspool_ir::{DType, Graph, Stored, Tensor, TensorType, ValueId, with_stored};

use crate::value::{Scalar, Value, View};

/// A value on the host. Sizes and trip numbers are many, so they need no allocation.
#[derive(Clone)]
pub(super) enum Host {
    /// An integer or boolean scalar.
    Integer(DType, i64),
    Tensor(Tensor),
}

impl From<Tensor> for Host {
    fn from(tensor: Tensor) -> Self {
        match TensorType::of(&tensor).value.fixed() {
            Some(number) => Self::Integer(tensor.dtype(), number),
            None => Self::Tensor(tensor),
        }
    }
}

impl Host {
    pub fn tensor(&self) -> Tensor {
        match self {
            Self::Integer(dtype, number) => {
                with_stored!(*dtype, T => T::tensor(*dtype, &[], vec![T::from_i64(*number)]))
            }
            Self::Tensor(tensor) => tensor.clone(),
        }
    }

    /// Of a value that is a scalar.
    pub fn scalar(&self) -> Scalar {
        match self {
            Self::Integer(_, number) => Scalar::Integer(*number),
            Self::Tensor(tensor) => {
                Scalar::Float(with_stored!(tensor.dtype(), T => T::view(tensor)[0].convert()))
            }
        }
    }
}

/// A value, on the side that computed it and on the other once something has needed it there.
pub(super) struct Slot<M> {
    pub host: Option<Host>,
    pub device: Option<View<M>>,
}

impl<M> Default for Slot<M> {
    fn default() -> Self {
        Self {
            host: None,
            device: None,
        }
    }
}

impl<M> Clone for Slot<M> {
    fn clone(&self) -> Self {
        Self {
            host: self.host.clone(),
            device: self.device.clone(),
        }
    }
}

impl<M> From<Host> for Slot<M> {
    fn from(host: Host) -> Self {
        Self {
            host: Some(host),
            device: None,
        }
    }
}

impl<M> From<View<M>> for Slot<M> {
    fn from(view: View<M>) -> Self {
        Self {
            host: None,
            device: Some(view),
        }
    }
}

impl<M> From<Value<M>> for Slot<M> {
    fn from(value: Value<M>) -> Self {
        match value {
            Value::Host(tensor) => Host::from(tensor).into(),
            Value::Device(view) => view.into(),
        }
    }
}

impl<M> Slot<M> {
    /// The element type and the shape. Panics if the slot is empty, which lowering excludes.
    pub fn layout(&self) -> (DType, &[usize]) {
        match (&self.host, &self.device) {
            (Some(Host::Integer(dtype, _)), _) => (*dtype, &[]),
            (Some(Host::Tensor(tensor)), _) => (tensor.dtype(), tensor.shape()),
            (None, Some(view)) => (view.dtype, view.shape()),
            (None, None) => unreachable!("a value is read only while it lives"),
        }
    }

    pub fn shape(&self) -> &[usize] {
        self.layout().1
    }

    /// The content of an integer or boolean scalar, if the host has it.
    pub fn integer(&self) -> Option<i64> {
        match self.host {
            Some(Host::Integer(_, number)) => Some(number),
            Some(Host::Tensor(_)) | None => None,
        }
    }

    /// With the content of a scalar that the host has.
    pub fn ty(&self) -> TensorType {
        let (dtype, shape) = self.layout();
        match self.integer() {
            Some(number) => TensorType::scalar(dtype, unspool_ir::Dim::Fixed(number)),
            None => TensorType::concrete(dtype, shape),
        }
    }

    /// The value, on the host if it is there.
    pub fn value(&self) -> Value<M> {
        match (&self.host, &self.device) {
            (Some(host), _) => Value::Host(host.tensor()),
            (None, Some(view)) => Value::Device(view.clone()),
            (None, None) => unreachable!("a value is read only while it lives"),
        }
    }
}

/// A slot for each value of a graph. Those of the constants are always filled.
pub(super) struct Slots<M>(Vec<Slot<M>>);

impl<M> Slots<M> {
    pub fn new(graph: &Graph) -> Self {
        let mut slots = Self((0..graph.value_count()).map(|_| Slot::default()).collect());
        for (value, constant) in graph.constants() {
            slots[value] = Host::from(constant.tensor.clone()).into();
        }
        slots
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// The views that the slots hold.
    pub fn views_mut(&mut self) -> impl Iterator<Item = &mut View<M>> {
        self.0.iter_mut().filter_map(|slot| slot.device.as_mut())
    }
}

impl<M> std::ops::Index<ValueId> for Slots<M> {
    type Output = Slot<M>;

    fn index(&self, value: ValueId) -> &Slot<M> {
        &self.0[value.index()]
    }
}

impl<M> std::ops::IndexMut<ValueId> for Slots<M> {
    fn index_mut(&mut self, value: ValueId) -> &mut Slot<M> {
        &mut self.0[value.index()]
    }
}
