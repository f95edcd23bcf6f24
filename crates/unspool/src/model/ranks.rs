//! Models with inputs of no declared rank, which are imported once for each set of ranks.

use std::sync::Arc;

use unspool_ir::limits::MAX_RANK;
use unspool_ir::{Result, bail, ensure};
use unspool_onnx_decode::Unranked;

use super::Inner;
use super::prepared::Once;
use crate::{Model, inputs};

/// A file that is imported when the ranks of its inputs are seen.
pub(super) struct Waiting {
    file: Arc<Unranked>,
    /// For each input that declares none, the rank that it has been given since.
    ranks: Vec<Option<usize>>,
    models: Once<Vec<Option<usize>>, Model>,
}

impl Inner {
    /// A model that has only its inputs and outputs.
    pub(super) fn waiting(file: Arc<Unranked>, ranks: Vec<Option<usize>>) -> Result<Self> {
        let mut inner = Self::new(file.outline(&ranks)?)?;
        let is_unknown = |name: &String| {
            let mut all = file.inputs().iter().zip(&ranks);
            all.any(|(own, rank)| own == name && rank.is_none())
        };
        let unknown = inner
            .inputs
            .iter_mut()
            .filter(|port| is_unknown(&port.name));
        for port in unknown.chain(&mut inner.outputs) {
            port.axes = None;
        }
        inner.waiting = Some(Waiting {
            file,
            ranks,
            models: Once::default(),
        });
        Ok(inner)
    }
}

impl Model {
    /// The model with a rank for an input that declares none. Running it needs no such thing, but
    /// batching, streaming and exporting it do.
    pub fn with_rank(&self, input: &str, rank: usize) -> Result<Self> {
        let port = &self.inputs()[inputs::position(self.inputs(), "input", input)?];
        let Some(waiting) = self.0.waiting.as_ref().filter(|_| port.axes.is_none()) else {
            let own = port.axes.as_ref().map_or(0, Vec::len);
            ensure!(
                own == rank,
                Invalid,
                "input '{input}' has rank {own}, not {rank}"
            );
            return Ok(self.clone());
        };
        let given = |(name, &earlier): (&String, &Option<usize>)| {
            earlier.or((name == input).then_some(rank))
        };
        let ranks = waiting.file.inputs().iter().zip(&waiting.ranks).map(given);
        self.of_file(waiting.file.clone(), ranks.collect())
    }

    /// This model's `file`, with ranks for some or all of the inputs that need them.
    fn of_file(&self, file: Arc<Unranked>, ranks: Vec<Option<usize>>) -> Result<Self> {
        if let Some(rank) = ranks.iter().flatten().find(|&&rank| rank > MAX_RANK) {
            bail!(
                Limit,
                "a tensor of rank {rank} exceeds the limit of {MAX_RANK}"
            );
        }
        let mut inner = match ranks.iter().copied().collect::<Option<Vec<_>>>() {
            Some(all) => Inner::new(file.import(&all)?)?,
            None => Inner::waiting(file, ranks)?,
        };
        inner.operators.clone_from(&self.0.operators);
        inner.metadata = self.0.metadata.clone();
        Ok(inner.into())
    }

    /// The model for inputs of these ranks, given by their position among all the inputs.
    pub(crate) fn for_ranks(&self, rank_of: impl Fn(usize) -> Option<usize>) -> Result<Self> {
        let Some(waiting) = &self.0.waiting else {
            return Ok(self.clone());
        };
        let rank =
            |name: &String| rank_of(self.inputs().iter().position(|port| port.name == *name)?);
        let ranks: Vec<_> = waiting.file.inputs().iter().map(rank).collect();
        let model = waiting
            .models
            .get(&ranks, || self.of_file(waiting.file.clone(), ranks.clone()))?;
        Ok(Self::clone(&model))
    }

    /// Fails unless every input has a rank.
    pub(crate) fn require_ranks(&self) -> Result<()> {
        match self.inputs().iter().find(|port| port.axes.is_none()) {
            Some(port) => bail!(
                Invalid,
                "input '{0}' has no declared rank; give it one with Model::with_rank, or with --rank {0}=N",
                port.name.escape_debug()
            ),
            None => Ok(()),
        }
    }
}
