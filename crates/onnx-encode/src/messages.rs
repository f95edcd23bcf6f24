//! Attributes, tensors and declarations as ONNX's messages.

use unspool_ir::internal::FileBytes;
use unspool_ir::{Axis, DType, Tensor};
use unspool_onnx_proto::{
    Attribute, AttributeKind, DataType, Dimension, GraphProto, ShapeProto, TensorProto, TensorType,
    TypeProto, ValueInfo,
};

/// The value of an attribute.
pub(crate) enum Setting {
    Int(i64),
    Float(f32),
    Text(&'static str),
    Ints(Vec<usize>),
    Floats(Vec<f32>),
    Texts(Vec<&'static str>),
    Graph(GraphProto),
    Tensor(Tensor),
}

pub(crate) type Settings = Vec<(&'static str, Setting)>;

/// The attribute `axis`.
pub(crate) fn on(axis: usize) -> Settings {
    vec![("axis", Setting::Int(axis as i64))]
}

pub(crate) fn attribute((name, setting): (&str, Setting)) -> Attribute {
    let of = |kind: AttributeKind| Attribute {
        name: name.into(),
        kind: kind.into(),
        ..Attribute::default()
    };
    match setting {
        Setting::Int(number) => Attribute {
            int: Some(number),
            ..of(AttributeKind::Int)
        },
        Setting::Float(number) => Attribute {
            float: Some(number),
            ..of(AttributeKind::Float)
        },
        Setting::Text(text) => Attribute {
            string: Some(text.into()),
            ..of(AttributeKind::String)
        },
        Setting::Ints(sizes) => Attribute {
            ints: sizes.into_iter().map(|size| size as i64).collect(),
            ..of(AttributeKind::Ints)
        },
        Setting::Floats(floats) => Attribute {
            floats,
            ..of(AttributeKind::Floats)
        },
        Setting::Texts(texts) => Attribute {
            strings: texts.into_iter().map(Vec::from).collect(),
            ..of(AttributeKind::Strings)
        },
        Setting::Graph(graph) => Attribute {
            graph: Some(Box::new(graph)),
            ..of(AttributeKind::Graph)
        },
        Setting::Tensor(tensor) => {
            let proto = TensorProto {
                raw_data: Some(tensor.to_file_bytes().into()),
                ..header("", &tensor)
            };
            Attribute {
                tensor: Some(Box::new(proto)),
                ..of(AttributeKind::Tensor)
            }
        }
    }
}

pub(crate) fn header(name: &str, tensor: &Tensor) -> TensorProto {
    TensorProto {
        name: name.into(),
        dims: tensor.shape().iter().map(|&size| size as i64).collect(),
        data_type: data_type(tensor.dtype()),
        ..TensorProto::default()
    }
}

pub(crate) fn data_type(dtype: DType) -> i32 {
    let code = match dtype {
        DType::F16 => DataType::Float16,
        DType::F32 => DataType::Float,
        DType::F64 => DataType::Double,
        DType::U8 => DataType::Uint8,
        DType::I8 => DataType::Int8,
        DType::I16 => DataType::Int16,
        DType::I32 => DataType::Int32,
        DType::I64 => DataType::Int64,
        DType::Bool => DataType::Bool,
        // A type that is added later and not listed here gives a file that every reader refuses.
        _ => DataType::Undefined,
    };
    code.into()
}

pub(crate) fn value_info(name: &str, dtype: DType, axes: Option<&[Axis]>) -> ValueInfo {
    let dimension = |axis: &Axis| Dimension {
        value: axis.size().map(|size| size as i64),
        param: axis.label().map(String::from),
    };
    let shape = axes.map(|axes| ShapeProto {
        dim: axes.iter().map(dimension).collect(),
    });
    ValueInfo {
        name: name.into(),
        ty: Some(TypeProto {
            tensor: Some(TensorType {
                elem_type: data_type(dtype),
                shape,
            }),
            ..TypeProto::default()
        }),
    }
}
