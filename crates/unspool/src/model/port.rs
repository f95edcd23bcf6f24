//! What a model says about each of its inputs and outputs.

use std::fmt;

use unspool_ir::{Axis, DType};

/// An input or an output of a model.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Port {
    /// What callers call it.
    pub name: String,
    /// The type of its elements.
    pub dtype: DType,
    /// Its axes, or `None` for an input of no declared rank, or an output whose rank depends on the inputs.
    pub axes: Option<Vec<Axis>>,
    /// Whether it is an input that callers may leave out.
    pub optional: bool,
    /// The axes on which the examples of a batch can differ in size. They are padded at their ends.
    pub ragged_axes: Vec<usize>,
    /// For an input that gives each example's size on the ragged axes with some label, that label.
    pub lengths_of: Option<String>,
    /// For an output that gives each example's shape of another, the other's name.
    pub shape_of: Option<String>,
}

impl Port {
    pub(crate) fn new(name: &str, dtype: DType, axes: Option<Vec<Axis>>) -> Self {
        Self {
            name: name.into(),
            dtype,
            axes,
            optional: false,
            ragged_axes: vec![],
            lengths_of: None,
            shape_of: None,
        }
    }

    /// That of each axis, if it has one.
    pub(crate) fn labels(&self) -> impl Iterator<Item = Option<&str>> {
        self.axes.iter().flatten().map(Axis::label)
    }

    /// The first axis that has this label.
    pub(crate) fn axis_of(&self, label: &str) -> Option<usize> {
        self.labels().position(|own| own == Some(label))
    }

    pub(crate) fn shape_text(&self) -> String {
        let axes = self.axes.as_ref().map_or("...".into(), |axes| {
            Vec::from_iter(axes.iter().map(Axis::to_string)).join(", ")
        });
        format!("[{}]", axes.escape_debug())
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let note = if self.optional { " (optional)" } else { "" };
        write!(
            f,
            "{}: {}{}{note}",
            self.name.escape_debug(),
            self.dtype,
            self.shape_text()
        )
    }
}
