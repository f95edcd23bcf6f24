//! Gives a kernel its packed weights: constants once for the model, and others on every launch.

use std::sync::{Arc, OnceLock};

use unspool_ir::{Op, Result, Tensor};
use unspool_runtime::Operator;

use crate::context::Context;
use crate::panels::{Panels, Recipe};

pub(super) struct Packed {
    /// The operands that are packed, if they are all constant.
    constants: Option<Vec<Tensor>>,
    panels: OnceLock<Arc<[Panels]>>,
    /// Whether the matrices stay one byte each.
    pub as_bytes: bool,
}

fn constant_weights(operator: &Operator) -> Option<Vec<Tensor>> {
    let constants: Vec<_> = operator.constants.iter().map(Option::as_ref).collect();
    let weights = match operator.op() {
        Op::MatMul { .. } => vec![constants[1]],
        Op::Conv { .. } => constants[1..].to_vec(),
        Op::Recurrent(layer) => layer.operands(&constants).weights().collect(),
        _ => return None,
    };
    weights.into_iter().map(Option::<&Tensor>::cloned).collect()
}

impl Packed {
    pub fn new(operator: Option<&Operator>) -> Self {
        Self {
            constants: operator.and_then(constant_weights),
            panels: OnceLock::new(),
            as_bytes: operator.is_some_and(Operator::has_byte_weights),
        }
    }

    pub fn is_constant(&self) -> bool {
        self.constants.is_some()
    }

    /// What `pack` gives, which must follow from the weights and the recipe alone.
    pub fn get(
        &self,
        context: &Context,
        recipe: Recipe,
        pack: impl FnOnce() -> Result<Vec<Panels>>,
    ) -> Result<Arc<[Panels]>> {
        let pack = || pack().map(Arc::from);
        let Some(constants) = &self.constants else {
            return pack();
        };
        if let Some(panels) = self.panels.get() {
            return Ok(panels.clone());
        }
        let panels = context
            .weights
            .0
            .get(recipe, &Vec::from_iter(constants), pack)?;
        Ok(self.panels.get_or_init(|| panels).clone())
    }
}
