//! The elements behind host tensors, which a back end can also hold, view and reuse by themselves.

use crate::{Class, Narrow};

/// Elements of one [`Class`], with no shape.
pub enum Storage {
    Single(Vec<f32>),
    Double(Vec<f64>),
    Integer(Vec<i64>),
    Boolean(Vec<bool>),
    /// Integers or float32, in one byte each.
    Narrow(Box<Narrow>),
}

impl PartialEq for Storage {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Single(a), Self::Single(b)) => a == b,
            (Self::Double(a), Self::Double(b)) => a == b,
            (Self::Integer(a), Self::Integer(b)) => a == b,
            (Self::Boolean(a), Self::Boolean(b)) => a == b,
            (Self::Narrow(narrow), other) | (other, Self::Narrow(narrow)) => {
                narrow.widened() == *other
            }
            _ => false,
        }
    }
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
            Storage::Narrow(narrow) => narrow.codes().len(),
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
            Self::Narrow(narrow) => narrow.class(),
        }
    }

    /// The bytes, if the elements are held as such.
    pub fn as_narrow(&self) -> Option<&Narrow> {
        if let Self::Narrow(narrow) = self {
            Some(narrow)
        } else {
            None
        }
    }

    /// The wide copy of narrow elements. Panics for any others, which were asked for as the wrong class.
    #[cold]
    pub(crate) fn wide(&self) -> &Self {
        let narrow = self.as_narrow();
        narrow
            .unwrap_or_else(|| panic!("used {:?} elements wrongly", self.class()))
            .wide()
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
