//! Writes small ONNX files by hand.

use prost::Message;
use unspool::{Model, Tensor};
use unspool_ir::internal::FileBytes;
use unspool_onnx_proto::{
    Attribute, AttributeKind, DataType, Dimension, GraphProto, ModelProto, NodeProto,
    OperatorSetId, ShapeProto, TensorProto, TensorType, TypeProto, ValueInfo,
};

fn data_type(name: &str) -> i32 {
    let kind = match name {
        "float16" => DataType::Float16,
        "float32" => DataType::Float,
        "float64" => DataType::Double,
        "bfloat16" => DataType::Bfloat16,
        "uint8" => DataType::Uint8,
        "int8" => DataType::Int8,
        "int32" => DataType::Int32,
        "int64" => DataType::Int64,
        "bool" => DataType::Bool,
        other => panic!("add {other}"),
    };
    kind.into()
}

/// `x`, `x:float32[n,3]`, or with no rank `x:float32[...]`.
fn value(text: &str) -> ValueInfo {
    let Some((name, ty)) = text.split_once(':') else {
        return ValueInfo {
            name: text.into(),
            ty: None,
        };
    };
    let (dtype, axes) = ty.trim_end_matches(']').split_once('[').unwrap();
    let dimension = |axis: &str| Dimension {
        value: axis.parse().ok(),
        param: axis.parse::<i64>().is_err().then(|| axis.into()),
    };
    let shape = ShapeProto {
        dim: axes.split_terminator(',').map(dimension).collect(),
    };
    ValueInfo {
        name: name.into(),
        ty: Some(TypeProto {
            tensor: Some(TensorType {
                elem_type: data_type(dtype),
                shape: (axes != "...").then_some(shape),
            }),
            ..TypeProto::default()
        }),
    }
}

/// `name=1`, `name=0.5`, `name=[1,2]`, `name=[0.5]`, `name=[Relu,Tanh]` or `name=text`.
pub fn attribute(text: &str) -> Attribute {
    let (name, value) = text.split_once('=').unwrap();
    let of = |kind: AttributeKind| Attribute {
        name: name.into(),
        kind: kind.into(),
        ..Attribute::default()
    };
    let items = || value.trim_matches(['[', ']']).split(',');
    match (
        value.starts_with('['),
        items().map(str::parse).collect::<Result<Vec<_>, _>>(),
        items().map(str::parse).collect::<Result<Vec<_>, _>>(),
    ) {
        (true, Ok(ints), _) => Attribute {
            ints,
            ..of(AttributeKind::Ints)
        },
        (true, _, Ok(floats)) => Attribute {
            floats,
            ..of(AttributeKind::Floats)
        },
        (true, ..) => Attribute {
            strings: items().map(Vec::from).collect(),
            ..of(AttributeKind::Strings)
        },
        (false, Ok(ints), _) => Attribute {
            int: Some(ints[0]),
            ..of(AttributeKind::Int)
        },
        (false, _, Ok(floats)) => Attribute {
            float: Some(floats[0]),
            ..of(AttributeKind::Float)
        },
        (false, ..) => Attribute {
            string: Some(value.into()),
            ..of(AttributeKind::String)
        },
    }
}

/// A graph from the values that it takes and gives, separated by spaces, and one line for each node, such as
/// `y = Gather(x,i) axis=1`. An attribute `name=@0` is the first of `blocks`, and in a
/// function `name=$other` is the call's attribute `other`. An operator may have a domain before its name.
pub fn block(inputs: &str, nodes: &str, outputs: &str, blocks: &[GraphProto]) -> GraphProto {
    let node = |line: &str| {
        let (outputs, rest) = line.trim().split_once(" = ").unwrap();
        let (op_type, rest) = rest.split_once('(').unwrap();
        let (domain, op_type) = op_type.rsplit_once('.').unwrap_or(("", op_type));
        let (inputs, settings) = rest.split_once(')').unwrap();
        let setting = |text: &str| match text.split_once("=@") {
            Some((name, index)) => {
                let graph = Some(Box::new(blocks[index.parse::<usize>().unwrap()].clone()));
                Attribute {
                    name: name.into(),
                    graph,
                    kind: AttributeKind::Graph.into(),
                    ..Attribute::default()
                }
            }
            None => match text.split_once("=$") {
                Some((name, other)) => Attribute {
                    name: name.into(),
                    ref_attr_name: other.into(),
                    ..Attribute::default()
                },
                None => attribute(text),
            },
        };
        let [input, output] =
            [inputs, outputs].map(|names| names.split_terminator(',').map(String::from).collect());
        NodeProto {
            input,
            output,
            op_type: op_type.into(),
            domain: domain.into(),
            attribute: settings.split_whitespace().map(setting).collect(),
            ..NodeProto::default()
        }
    };
    let [input, output] =
        [inputs, outputs].map(|values| values.split_whitespace().map(value).collect());
    let node = nodes
        .lines()
        .filter(|line| !line.trim().is_empty())
        .map(node)
        .collect();
    GraphProto {
        name: "test".into(),
        node,
        input,
        output,
        ..GraphProto::default()
    }
}

pub fn initializer(name: &str, tensor: &Tensor) -> TensorProto {
    let dims = tensor.shape().iter().map(|&size| size as i64).collect();
    let (data_type, raw_data) = (
        data_type(&tensor.dtype().to_string()),
        Some(tensor.to_file_bytes().into()),
    );
    TensorProto {
        name: name.into(),
        dims,
        data_type,
        raw_data,
        ..TensorProto::default()
    }
}

pub fn file(opset: i64, mut graph: GraphProto, constants: &[(&str, Tensor)]) -> ModelProto {
    graph.initializer.extend(
        constants
            .iter()
            .map(|(name, tensor)| initializer(name, tensor)),
    );
    let opset_import = vec![OperatorSetId {
        domain: Some(String::new()),
        version: opset,
    }];
    ModelProto {
        ir_version: 8,
        graph: Some(graph),
        opset_import,
        ..ModelProto::default()
    }
}

pub fn load(file: &ModelProto) -> unspool::Result<Model> {
    Model::from_onnx(file.encode_to_vec())
}

pub fn decode(bytes: &[u8]) -> GraphProto {
    ModelProto::decode(bytes).unwrap().graph.unwrap()
}
