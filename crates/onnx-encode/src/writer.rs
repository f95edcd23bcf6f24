//! Names, initializers, scopes and blocks: everything about writing ONNX that is not one operator's translation.

use std::collections::{BTreeMap, HashMap, HashSet};

use unspool_ir::internal::FileBytes;
use unspool_ir::{
    Axis, Block, Constant, DType, Element, Graph, Input, Node, Op, Origin, Result, Tensor, ValueId,
    ensure,
};
use unspool_onnx_proto::{GraphProto, NodeProto, ValueInfo};

use crate::Options;
use crate::messages::{Setting, Settings, attribute, header, value_info};
use crate::tidy::{prune, rename};

/// An ONNX graph being written.
#[derive(Default)]
struct Scope {
    nodes: Vec<NodeProto>,
    /// The position in `nodes` of the one that gives each name.
    producers: HashMap<String, usize>,
    /// The output of each node without attributes, so that helpers such as `Shape` are written once.
    written: HashMap<(&'static str, Vec<String>), String>,
}

/// A graph whose initializers have no data yet.
pub(crate) struct Written {
    pub graph: GraphProto,
    /// One for each initializer.
    pub tensors: Vec<Tensor>,
    /// What each `Constant` node gives, by its output.
    pub literals: HashMap<String, Tensor>,
}

pub(crate) struct Writer<'a> {
    pub graph: &'a Graph,
    pub opset: i64,
    pub uses: Vec<u32>,
    options: &'a Options,
    names: HashMap<ValueId, String>,
    taken: HashSet<String>,
    numbered: usize,
    initializers: BTreeMap<String, Tensor>,
    constants: HashMap<Constant, String>,
    /// Small constants without a name. They become `Constant` nodes, which leaves the initializers to the weights.
    literals: Vec<(String, Tensor)>,
    literal_names: HashMap<(DType, Vec<usize>, Vec<u8>), String>,
    scopes: Vec<Scope>,
    origin: String,
}

impl<'a> Writer<'a> {
    pub fn new(graph: &'a Graph, options: &'a Options) -> Self {
        let inputs = graph.inputs.iter().map(|input| input.name.clone());
        let defaults = graph
            .inputs
            .iter()
            .filter_map(|input| Some((input.name.clone(), input.default.clone()?)));
        Self {
            graph,
            opset: options.opset,
            uses: graph.use_counts(),
            options,
            names: graph
                .body
                .params
                .iter()
                .copied()
                .zip(inputs.clone())
                .collect(),
            taken: inputs
                .chain(graph.outputs.iter().map(|output| output.name.clone()))
                .collect(),
            numbered: 0,
            initializers: defaults.collect(),
            constants: HashMap::new(),
            literals: Vec::new(),
            literal_names: HashMap::new(),
            scopes: vec![Scope::default()],
            origin: String::new(),
        }
    }

    /// Writes the whole graph.
    pub fn finish(mut self) -> Result<Written> {
        let graph = self.graph;
        // Parameters choose their names before anything else is numbered.
        for (value, constant) in graph.constants() {
            if constant.name.is_some() {
                self.name(value);
            }
        }
        self.nodes(&graph.body)?;
        let renamed = self.output_names()?;
        let declare_input = |input: &Input| value_info(&input.name, input.dtype, Some(&input.axes));
        let declare_output = |at: usize| {
            let dtype = self.dtype(graph.body.results[at]);
            let axes = &self.options.output_axes[at];
            value_info(&graph.outputs[at].name, dtype, Some(axes))
        };
        let inputs = graph.inputs.iter().map(declare_input).collect();
        let outputs = (0..graph.outputs.len()).map(declare_output).collect();
        let mut proto = self.close("model", inputs, outputs);

        rename(&mut proto, &renamed);
        let mut read = graph.inputs.iter().map(|it| it.name.clone()).collect();
        prune(&mut proto, &mut read);
        Ok(self.with_constants(proto, &read))
    }

    /// The name of each output, by the name that its value has so far.
    fn output_names(&mut self) -> Result<HashMap<String, String>> {
        let graph = self.graph;
        let mut renamed = HashMap::new();
        for (output, &value) in graph.outputs.iter().zip(&graph.body.results) {
            let name = self.name(value);
            if name == output.name {
                continue;
            }
            ensure!(
                graph.inputs.iter().all(|input| input.name != output.name),
                Invalid,
                "an input and an output are both named '{}'; rename one",
                output.name
            );
            let own = self.owned(name, |name| renamed.contains_key(name));
            renamed.insert(own, output.name.clone());
        }
        Ok(renamed)
    }

    /// Adds the initializers and `Constant` nodes that are `read`.
    fn with_constants(mut self, mut graph: GraphProto, read: &HashSet<String>) -> Written {
        self.initializers.retain(|name, _| read.contains(name));
        self.literals.retain(|(name, _)| read.contains(name));
        for (name, tensor) in &self.initializers {
            graph.initializer.push(header(name, tensor));
        }
        let constant_node = |(name, tensor): &(String, Tensor)| NodeProto {
            name: name.clone(),
            op_type: "Constant".into(),
            output: vec![name.clone()],
            attribute: vec![attribute(("value", Setting::Tensor(tensor.clone())))],
            ..NodeProto::default()
        };
        let constant_nodes = self.literals.iter().map(constant_node);
        graph.node.splice(..0, constant_nodes);
        Written {
            graph,
            tensors: self.initializers.into_values().collect(),
            literals: self.literals.into_iter().collect(),
        }
    }

    fn close(&mut self, name: &str, input: Vec<ValueInfo>, output: Vec<ValueInfo>) -> GraphProto {
        let node = self.scopes.pop().unwrap_or_default().nodes;
        GraphProto {
            name: name.into(),
            node,
            input,
            output,
            ..GraphProto::default()
        }
    }

    fn scope(&mut self) -> &mut Scope {
        self.scopes
            .last_mut()
            .expect("the outermost scope is closed last")
    }

    /// A graph's output must come from one of its own nodes, and only once.
    fn owned(&mut self, name: String, is_output: impl Fn(&String) -> bool) -> String {
        if self.scope().producers.contains_key(&name) && !is_output(&name) {
            return name;
        }
        self.add_many("Identity", &[&name], vec![], 1).remove(0)
    }

    fn nodes(&mut self, block: &Block) -> Result<()> {
        for node in &block.nodes {
            self.origin = match &node.origin {
                Origin::Line(line) if self.options.origins => line.to_string(),
                Origin::Named(name) if self.options.origins => name.to_string(),
                _ => String::new(),
            };
            let outputs = self.translate(node).map_err(|error| {
                if node.blocks.is_empty() {
                    error.within(node)
                } else {
                    error
                }
            })?;
            self.names.extend(node.outputs.iter().copied().zip(outputs));
        }
        Ok(())
    }

    /// One of `node`'s blocks as an attribute.
    pub fn subgraph(&mut self, node: &Node, block: &Block) -> Result<Setting> {
        let (origin, title) = (self.origin.clone(), self.fresh("block"));
        self.scopes.push(Scope::default());
        let mut inputs = Vec::new();
        for &param in &block.params {
            let name = self.fresh("t");
            inputs.push(self.inner_info(&name, param));
            self.names.insert(param, name);
        }
        if node.op == Op::Loop {
            inputs.insert(1, value_info(&self.fresh("t"), DType::Bool, Some(&[])));
        }
        self.nodes(block)?;
        self.origin = origin;
        let mut outputs = Vec::<ValueInfo>::new();
        for &result in &block.results {
            let name = self.name(result);
            let name = self.owned(name, |name| {
                outputs.iter().any(|output| output.name == *name)
            });
            outputs.push(self.inner_info(&name, result));
        }
        Ok(Setting::Graph(self.close(&title, inputs, outputs)))
    }

    fn inner_info(&self, name: &str, value: ValueId) -> ValueInfo {
        let axes = self.graph.ty(value).tensor().map(|ty| {
            ty.shape
                .iter()
                .map(|dim| dim.size().map_or(Axis::Any, Axis::Fixed))
        });
        value_info(name, self.dtype(value), axes.map(Vec::from_iter).as_deref())
    }

    pub fn dtype(&self, value: ValueId) -> DType {
        self.graph.ty(value).dtype().unwrap_or(DType::F32)
    }

    fn fresh(&mut self, stem: &str) -> String {
        loop {
            self.numbered += 1;
            let name = format!("{stem}_{}", self.numbered);
            if self.taken.insert(name.clone()) {
                return name;
            }
        }
    }

    /// What a value is called.
    pub fn name(&mut self, value: ValueId) -> String {
        let Some(constant) = self.graph.constant(value) else {
            return self.names[&value].clone();
        };
        if let Some(name) = self.constants.get(constant) {
            return name.clone();
        }
        let name = match constant.name.as_deref().filter(|wanted| !wanted.is_empty()) {
            None => self.constant(constant.tensor.clone()),
            Some(wanted) => {
                let name = if self.taken.insert(wanted.into()) {
                    wanted.into()
                } else {
                    self.fresh(wanted)
                };
                self.initializers
                    .insert(name.clone(), constant.tensor.clone());
                name
            }
        };
        self.constants.insert(constant.clone(), name.clone());
        name
    }

    pub fn constant(&mut self, tensor: Tensor) -> String {
        let key = (tensor.len() <= 16).then(|| {
            (
                tensor.dtype(),
                tensor.shape().to_vec(),
                tensor.to_file_bytes(),
            )
        });
        if let Some(name) = key.as_ref().and_then(|key| self.literal_names.get(key)) {
            return name.clone();
        }
        let name = self.fresh("constant");
        match key {
            Some(key) => {
                self.literal_names.insert(key, name.clone());
                self.literals.push((name.clone(), tensor));
            }
            None => _ = self.initializers.insert(name.clone(), tensor),
        }
        name
    }

    pub fn number(&mut self, dtype: DType, number: impl Element) -> String {
        self.constant(Tensor::scalar(number).cast(dtype))
    }

    /// Adds a node, and gives its outputs. An optional input that is left out has an empty name.
    pub fn add_many(
        &mut self,
        op_type: &str,
        inputs: &[&str],
        settings: Settings,
        outputs: usize,
    ) -> Vec<String> {
        let output: Vec<_> = (0..outputs).map(|_| self.fresh("t")).collect();
        let given = inputs
            .iter()
            .rposition(|name| !name.is_empty())
            .map_or(0, |last| last + 1);
        let node = NodeProto {
            name: format!("{op_type}_{}", self.numbered),
            op_type: op_type.into(),
            input: inputs[..given].iter().map(|&name| name.into()).collect(),
            output: output.clone(),
            attribute: settings.into_iter().map(attribute).collect(),
            doc_string: self.origin.clone(),
            ..NodeProto::default()
        };
        let scope = self.scope();
        scope
            .producers
            .extend(output.iter().map(|name| (name.clone(), scope.nodes.len())));
        scope.nodes.push(node);
        output
    }

    /// Adds a node of one output.
    pub fn add_with(&mut self, op_type: &str, inputs: &[&str], settings: Settings) -> String {
        self.add_many(op_type, inputs, settings, 1).remove(0)
    }

    /// The same without attributes, unless an equal node is in scope.
    pub fn add(&mut self, op_type: &'static str, inputs: &[&str]) -> String {
        let key = (op_type, inputs.iter().map(|&name| name.into()).collect());
        if let Some(name) = self.scopes.iter().find_map(|scope| scope.written.get(&key)) {
            return name.clone();
        }
        let name = self.add_with(op_type, inputs, vec![]);
        self.scope().written.insert(key, name.clone());
        name
    }

    /// The node of the present graph that gives `name`, if it is an `op_type`.
    pub fn producer(&mut self, name: &str, op_type: &str) -> Option<&mut NodeProto> {
        let scope = self.scope();
        Some(&mut scope.nodes[*scope.producers.get(name)?]).filter(|node| node.op_type == op_type)
    }
}
