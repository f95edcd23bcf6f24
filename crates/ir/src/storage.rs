//! The elements behind host tensors, which a back end can also hold, view and reuse by themselves.

use crate::Class;

/// Elements of one [`Class`], with no shape.
#[derive(PartialEq)]
pub enum Storage {
    Single(Vec<f32>),
    Double(Vec<f64>),
    Integer(Vec<i64>),
    Boolean(Vec<bool>),
}

impl Default for Storage {
    fn default() -> Self {
        Self::Boolean(Vec::new())
    }
}

macro_rules! of_elements {
    ($storage:expr, $method:ident) => {
        match $storage {
            Storage::Single(values) => values.$method(),
            Storage::Double(values) => values.$method(),
            Storage::Integer(values) => values.$method(),
            Storage::Boolean(values) => values.$method(),
        }
    };
}

impl Storage {
    /// How the elements are held.
    pub fn class(&self) -> Class {
        match self {
            Self::Single(_) => Class::Single,
            Self::Double(_) => Class::Double,
            Self::Integer(_) => Class::Integer,
            Self::Boolean(_) => Class::Boolean,
        }
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        of_elements!(self, len)
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The elements that there is room for.
    pub fn capacity(&self) -> usize {
        of_elements!(self, capacity)
    }
}
