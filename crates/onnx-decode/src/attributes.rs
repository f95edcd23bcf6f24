//! A node's attributes. Each is read as one kind, and one of another kind fails the import.

use unspool_ir::limits::MAX_SIZE;
use unspool_ir::{DType, Result, ensure, error};
use unspool_onnx_proto::{Attribute, AttributeKind, GraphProto, TensorProto, TypeProto};

use crate::call::Call;
use crate::tensors;

fn describe(kind: AttributeKind) -> &'static str {
    match kind {
        AttributeKind::Undefined => "another kind",
        AttributeKind::Float => "a float",
        AttributeKind::Int => "an integer",
        AttributeKind::String => "a string",
        AttributeKind::Tensor => "a tensor",
        AttributeKind::Graph => "a graph",
        AttributeKind::Floats => "a list of floats",
        AttributeKind::Ints => "a list of integers",
        AttributeKind::Strings => "a list of strings",
        AttributeKind::Type => "a type",
    }
}

fn is_list(kind: AttributeKind) -> bool {
    matches!(
        kind,
        AttributeKind::Floats | AttributeKind::Ints | AttributeKind::Strings
    )
}

/// The kind of an attribute that is not of the `expected` one.
fn other_kind(attribute: &Attribute, expected: AttributeKind) -> Option<AttributeKind> {
    let fields = [
        (AttributeKind::Float, attribute.float.is_some()),
        (AttributeKind::Int, attribute.int.is_some()),
        (AttributeKind::String, attribute.string.is_some()),
        (AttributeKind::Tensor, attribute.tensor.is_some()),
        (AttributeKind::Graph, attribute.graph.is_some()),
        (AttributeKind::Type, attribute.ty.is_some()),
        (AttributeKind::Floats, !attribute.floats.is_empty()),
        (AttributeKind::Ints, !attribute.ints.is_empty()),
        (AttributeKind::Strings, !attribute.strings.is_empty()),
    ];
    let declared = attribute.kind();
    // The oldest files declare no kind, and writers guess that of an empty list.
    let is_declared_wrongly =
        attribute.kind != 0 && declared != expected && !(is_list(declared) && is_list(expected));
    if is_declared_wrongly {
        return Some(declared);
    }
    // Some writers leave out a value of zero, so it is no fault if no field is set.
    let first_set = fields.iter().find(|(_, is_set)| *is_set)?.0;
    (!fields.contains(&(expected, true))).then_some(first_set)
}

fn missing(name: &str) -> unspool_ir::Error {
    error!(Damaged, "the attribute '{name}' is missing")
}

impl<'g> Call<'_, 'g> {
    fn attribute(&self, name: &str, expected: AttributeKind) -> Option<&'g Attribute> {
        let attribute = self
            .node
            .attribute
            .iter()
            .find(|attribute| attribute.name == name)?;
        if let Some(found) = other_kind(attribute, expected) {
            self.draft.fail(error!(
                Damaged,
                "expected the attribute '{name}' to be {}, found {}",
                describe(expected),
                describe(found)
            ));
            return None;
        }
        Some(attribute)
    }

    pub fn optional_int(&self, name: &str) -> Option<i64> {
        self.attribute(name, AttributeKind::Int).map(Attribute::int)
    }

    pub fn required_int(&self, name: &str) -> Result<i64> {
        self.optional_int(name).ok_or_else(|| missing(name))
    }

    pub fn int(&self, name: &str, default: i64) -> i64 {
        self.optional_int(name).unwrap_or(default)
    }

    pub fn flag(&self, name: &str, default: bool) -> bool {
        self.int(name, default.into()) != 0
    }

    pub fn optional_float(&self, name: &str) -> Option<f32> {
        self.attribute(name, AttributeKind::Float)
            .map(Attribute::float)
    }

    pub fn float(&self, name: &str, default: f32) -> f32 {
        self.optional_float(name).unwrap_or(default)
    }

    pub fn ints(&self, name: &str) -> Option<&'g [i64]> {
        Some(&self.attribute(name, AttributeKind::Ints)?.ints)
    }

    pub fn required_ints(&self, name: &str) -> Result<&'g [i64]> {
        self.ints(name).ok_or_else(|| missing(name))
    }

    /// Empty if the attribute is missing.
    pub fn floats(&self, name: &str) -> &'g [f32] {
        self.attribute(name, AttributeKind::Floats)
            .map_or(&[], |attribute| &attribute.floats)
    }

    pub fn text(&self, name: &str, default: &str) -> String {
        self.attribute(name, AttributeKind::String)
            .map_or(default.into(), |attribute| {
                String::from_utf8_lossy(attribute.string()).into()
            })
    }

    /// What the attribute's text stands for among `choices`, of which the first is the default.
    pub fn choice<T: Copy>(&self, name: &str, choices: &[(&str, T)]) -> Result<T> {
        let given = self.text(name, choices[0].0);
        let found = choices.iter().find(|(text, _)| *text == given);
        found.map(|&(_, value)| value).ok_or_else(|| {
            let known = Vec::from_iter(choices.iter().map(|(text, _)| *text)).join(", ");
            error!(
                Unsupported,
                "expected {name} to be one of {known}, found '{}'",
                given.escape_debug()
            )
        })
    }

    /// An attribute that is a size or a count of 1 or more.
    pub fn positive(&self, name: &str, default: Option<i64>) -> Result<usize> {
        let number = self
            .optional_int(name)
            .or(default)
            .ok_or_else(|| missing(name))?;
        ensure!(
            (1..=MAX_SIZE as i64).contains(&number),
            Invalid,
            "expected {name} to be from 1 to {MAX_SIZE}, found {number}"
        );
        Ok(number as usize)
    }

    /// An attribute that is an element type, where 0 is as good as none.
    pub fn dtype(&self, name: &str, default: DType) -> Result<DType> {
        match self.int(name, 0) {
            0 => Ok(default),
            code => tensors::dtype(code),
        }
    }

    pub fn ty(&self, name: &str) -> Result<&'g TypeProto> {
        self.attribute(name, AttributeKind::Type)
            .and_then(|attribute| attribute.ty.as_deref())
            .ok_or_else(|| missing(name))
    }

    pub fn texts(&self, name: &str) -> Option<&'g [Vec<u8>]> {
        Some(&self.attribute(name, AttributeKind::Strings)?.strings)
    }

    pub fn tensor(&self, name: &str) -> Option<&'g TensorProto> {
        self.attribute(name, AttributeKind::Tensor)?
            .tensor
            .as_deref()
    }

    pub fn graph(&self, name: &str) -> Result<&'g GraphProto> {
        self.attribute(name, AttributeKind::Graph)
            .and_then(|attribute| attribute.graph.as_deref())
            .ok_or_else(|| missing(name))
    }
}
