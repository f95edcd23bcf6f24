//! The ways in which a file is damaged.

use fastrand::Rng;
use unspool_onnx_proto::{Attribute, Dimension, GraphProto, ModelProto, NodeProto, TensorProto};

const SMALL_EDGES: [i64; 8] = [0, 1, -1, 2, 3, -2, 16, -17];
const HUGE_EDGES: [i64; 4] = [1 << 31, 1 << 40, i64::MAX, i64::MIN];
const FLOAT_EDGES: [f32; 8] = [0.0, -1.0, 0.5, 3.0, 1e-30, 1e30, f32::INFINITY, f32::NAN];
/// Settings that some operator knows.
const WORDS: &str = "reverse bidirectional SAME_UPPER SAME_LOWER VALID linear cubic nearest reflect \
                     edge wrap border add mul max align_corners tf_crop_and_resize tanh CRD Relu";
/// ONNX numbers its element types from 1. These are all that are read, and a few that are not.
const LAST_ELEMENT_TYPE: i32 = 17;

fn edge(rng: &mut Rng) -> i64 {
    let edges = [&SMALL_EDGES[..], &HUGE_EDGES].concat();
    edges[rng.usize(..edges.len())]
}

pub fn bytes(rng: &mut Rng, bytes: &mut Vec<u8>) {
    // Headers come first, and are where the damage matters.
    let at = rng.usize(..bytes.len()).min(rng.usize(..bytes.len()));
    match rng.usize(..8) {
        0 => bytes.truncate(at + 1),
        1 => bytes.insert(at, rng.u8(..)),
        2 => bytes[at] = rng.digit(10) as u8,
        3 => bytes[at] = rng.u8(..),
        _ => bytes[at] ^= 1 << rng.u8(..8),
    }
}

/// Damage that leaves a valid protobuf, and so reaches the operators.
pub fn file(rng: &mut Rng, file: &mut ModelProto) {
    if rng.usize(..20) == 0 {
        file.opset_import[0].version = rng.i64(1..32);
    } else if let Some(function) = rng.choice(&mut file.functions).filter(|_| rng.bool()) {
        let mut body = GraphProto {
            node: std::mem::take(&mut function.node),
            ..GraphProto::default()
        };
        graph(rng, &mut body);
        function.node = body.node;
    } else {
        graph(rng, file.graph.as_mut().unwrap());
    }
}

/// Each kind of damage gives `None` if the graph has no place for it.
fn graph(rng: &mut Rng, graph: &mut GraphProto) -> Option<()> {
    match rng.usize(..12) {
        0..5 => {
            let node = rng.choice(&mut graph.node)?;
            attributes(rng, node)
        }
        5 => {
            let node = rng.choice(&mut graph.node)?;
            other_operator(rng, node)
        }
        6 => rng.choice(&mut graph.node)?.input.pop().map(drop),
        7 => constant(rng, graph),
        8 | 9 => input_type(rng, graph),
        _ => rewire(rng, graph),
    }
}

fn attributes(rng: &mut Rng, node: &mut NodeProto) -> Option<()> {
    let at = rng.choice(0..node.attribute.len())?;
    if rng.usize(..8) == 0 {
        node.attribute.remove(at);
        return Some(());
    }
    attribute(rng, &mut node.attribute[at])
}

fn attribute(rng: &mut Rng, attribute: &mut Attribute) -> Option<()> {
    if let Some(block) = &mut attribute.graph {
        return graph(rng, block);
    }
    if let Some(float) = (attribute.float.as_mut()).or(rng.choice(&mut attribute.floats)) {
        *float = rng.choice(FLOAT_EDGES)?;
    } else if let Some(text) = (attribute.string.as_mut()).or(rng.choice(&mut attribute.strings)) {
        *text = rng.choice(Vec::from_iter(WORDS.split(' ')))?.into();
    } else if let Some(number) = rng.choice(&mut attribute.ints) {
        *number = edge(rng);
    } else {
        attribute.int = Some(edge(rng));
    }
    Some(())
}

fn other_operator(rng: &mut Rng, node: &mut NodeProto) -> Option<()> {
    let names = unspool_onnx_decode::operators().map(|(name, _)| name);
    let name = rng.choice(Vec::from_iter(names))?;
    let (domain, op_type) = name.rsplit_once('.').unwrap_or(("", name));
    node.domain = domain.into();
    node.op_type = op_type.into();
    Some(())
}

fn constant(rng: &mut Rng, graph: &mut GraphProto) -> Option<()> {
    let literals = (graph.node.iter_mut())
        .filter_map(|node| node.attribute.first_mut()?.tensor.as_deref_mut());
    let tensor: &mut TensorProto =
        rng.choice(Vec::from_iter(literals.chain(&mut graph.initializer)))?;
    if tensor.dims.len() >= 2 {
        rng.shuffle(&mut tensor.dims);
        return Some(());
    }
    // Short constants are mostly sizes and axes, of eight bytes each.
    let mut content = tensor.raw_data.as_deref().unwrap_or_default().to_vec();
    content.resize(content.len().max(8), 0);
    *rng.choice(content.as_chunks_mut().0)? = edge(rng).to_le_bytes();
    tensor.raw_data = Some(content.into());
    Some(())
}

fn input_type(rng: &mut Rng, graph: &mut GraphProto) -> Option<()> {
    let input = rng.choice(&mut graph.input)?;
    let ty = input.ty.as_mut()?.tensor.as_mut()?;
    let axes = &mut ty.shape.as_mut()?.dim;
    let fixed = |size| Dimension {
        value: Some(size),
        param: None,
    };
    match rng.usize(..8) {
        0 => ty.elem_type = rng.i32(1..=LAST_ELEMENT_TYPE),
        1 => axes.truncate(axes.len().saturating_sub(1)),
        2 => axes.push(fixed(1)),
        3..6 => *rng.choice(axes)? = fixed(edge(rng)),
        _ => {
            *rng.choice(axes)? = Dimension {
                value: None,
                param: Some("n".into()),
            }
        }
    }
    Some(())
}

/// Gives a node another of the graph's values.
fn rewire(rng: &mut Rng, graph: &mut GraphProto) -> Option<()> {
    let names = (graph.node.iter()).flat_map(|node| node.input.iter().chain(&node.output));
    let other = rng.choice(Vec::from_iter(names))?.clone();
    let node = rng.choice(&mut graph.node)?;
    *rng.choice(&mut node.input)? = other;
    Some(())
}
