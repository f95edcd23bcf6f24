//! A file with inputs of no declared rank. Operators need ranks, so it is imported once they are known.

use std::path::PathBuf;

use unspool_ir::{DType, Draft, Graph, Labels, Op, Origin, Output, Result, error};
use unspool_onnx_proto::{GraphProto, ValueInfo};

use crate::importer::{self, Source};
use crate::tensors;

/// A file that waits for the ranks of some inputs.
pub struct Unranked {
    pub(crate) graph: GraphProto,
    pub(crate) opset: i64,
    pub(crate) ir_version: i64,
    pub(crate) path: Option<PathBuf>,
    pub(crate) inputs: Vec<String>,
}

/// The inputs that have neither a shape nor an initializer.
pub(crate) fn inputs(graph: &GraphProto) -> Vec<String> {
    let has_default = |info: &ValueInfo| graph.initializer.iter().any(|it| it.name == info.name);
    let lacks_shape =
        |info: &ValueInfo| tensors::declared_type(info).is_some_and(|ty| ty.shape.is_none());
    let unranked = graph
        .input
        .iter()
        .filter(|info| lacks_shape(info) && !has_default(info));
    unranked.map(|info| info.name.clone()).collect()
}

impl Unranked {
    /// The names of those inputs.
    pub fn inputs(&self) -> &[String] {
        &self.inputs
    }

    fn source<'a>(&'a self, ranks: &[usize]) -> Source<'a> {
        Source {
            graph: &self.graph,
            opset: self.opset,
            ir_version: self.ir_version,
            path: self.path.as_deref(),
            ranks: self
                .inputs
                .iter()
                .map(String::as_str)
                .zip(ranks.iter().copied())
                .collect(),
        }
    }

    /// Imports the file, with one rank for each of [`inputs`](Self::inputs).
    pub fn import(&self, ranks: &[usize]) -> Result<Graph> {
        importer::import(&self.source(ranks))
    }

    /// A graph that has the file's inputs and outputs, and can only fail. An unknown rank is 0 there.
    pub fn outline(&self, ranks: &[Option<usize>]) -> Result<Graph> {
        let draft = Draft::new(Labels::Untrusted);
        let _origin = draft.at(Some(Origin::Internal));
        let source = self.source(&Vec::from_iter(ranks.iter().map(|rank| rank.unwrap_or(0))));
        importer::Importer::new(&draft, &source).inputs()?;
        for info in source.outputs() {
            let declared =
                tensors::declared_type(info).map(|ty| tensors::dtype(ty.elem_type.into()));
            let dtype: DType = declared.ok_or_else(|| {
                error!(
                    Unsupported,
                    "output '{}' needs a declared type, since an input has no declared rank",
                    info.name.escape_debug()
                )
            })??;
            let nothing = draft.apply(Op::Undefined { dtype, rank: 0 }, &[]);
            let failure = draft.check(nothing, draft.flag(false), "an input has no declared rank");
            draft.output(Output::new(&info.name), failure);
        }
        draft.finish()
    }
}
