//! Keeps the weights that are constant, so that each is packed and uploaded once.

use std::sync::{Arc, OnceLock};

use unspool_ir::{Layout, Result, Tensor};
use unspool_runtime::{Launch, Operator, WeightCache};
use unspool_shaders::WeightFormat;

use super::arrangement::{Arrangement, Part};
use super::packed::{Weights, float_format};
use crate::device::elements::words_of;
use crate::device::encoder::Encoder;
use crate::device::pool::{Allocation, View};

/// The format of an operator's weights, given which operands they are.
pub fn format_of(
    operator: &Operator,
    weights: impl Iterator<Item = usize>,
    half_weights: bool,
) -> WeightFormat {
    if operator.has_byte_weights() {
        WeightFormat::Byte
    } else {
        float_format(half_weights && are_constant(operator, weights))
    }
}

/// The constants of one model on one GPU, which all its programs share.
#[derive(Default)]
pub struct UploadedWeights {
    plain: WeightCache<(), Arc<Allocation>>,
    /// By their arrangement, and the first row of each part.
    packed: WeightCache<(Arrangement, Vec<usize>), Arc<Weights>>,
}

impl UploadedWeights {
    /// A constant as it is.
    pub(crate) fn plain(&self, encoder: &mut Encoder, tensor: &Tensor) -> Result<View> {
        let upload = || encoder.upload_for_good(&words_of(tensor));
        Ok(View {
            memory: self.plain.get((), &[tensor], upload)?,
            layout: Layout::dense(tensor.shape()),
            dtype: tensor.dtype(),
        })
    }

    /// Constants, packed. There is a source for each part.
    pub(crate) fn packed(
        &self,
        encoder: &mut Encoder,
        arrangement: &Arrangement,
        sources: &[&Tensor],
        parts: &[Part],
    ) -> Result<Arc<Weights>> {
        let how = (
            arrangement.clone(),
            parts.iter().map(|part| part.first_row).collect(),
        );
        let pack = || arrangement.pack_on_host(encoder, sources, parts);
        self.packed.get(how, sources, pack)
    }

    /// The same for what `gather` makes of the `sources`: parts, each with its first row, that need no view.
    pub(crate) fn gathered(
        &self,
        encoder: &mut Encoder,
        arrangement: &Arrangement,
        sources: &[&Tensor],
        gather: impl FnOnce() -> Result<Vec<(usize, Tensor)>>,
    ) -> Result<Arc<Weights>> {
        let pack = || {
            let gathered = gather()?;
            let part = |(operand, &(first_row, _))| Part::whole(operand, first_row);
            let parts: Vec<_> = gathered.iter().enumerate().map(part).collect();
            let tensors: Vec<_> = gathered.iter().map(|(_, tensor)| tensor).collect();
            arrangement.pack_on_host(encoder, &tensors, &parts)
        };
        self.packed
            .get((arrangement.clone(), vec![]), sources, pack)
    }
}

/// Whether all these operands are constants.
pub fn are_constant(operator: &Operator, mut operands: impl Iterator<Item = usize>) -> bool {
    operands.all(|operand| operator.constants[operand].is_some())
}

/// Packs one matrix of a kernel, and keeps it if it is constant.
pub struct Packer {
    /// The content of each operand of the kernel that is constant.
    constants: Vec<Option<Tensor>>,
    kept: OnceLock<Arc<Weights>>,
}

impl Packer {
    pub fn new(operator: &Operator) -> Self {
        Self {
            constants: operator.constants.clone(),
            kept: OnceLock::new(),
        }
    }

    pub fn get(
        &self,
        encoder: &mut Encoder,
        uploaded: &UploadedWeights,
        launch: &Launch<Allocation>,
        arrangement: Arrangement,
        parts: &[Part],
    ) -> Result<Arc<Weights>> {
        if let Some(weights) = self.kept.get() {
            return Ok(weights.clone());
        }
        let constants = parts
            .iter()
            .map(|part| self.constants[part.operand].as_ref());
        let Some(sources) = constants.collect::<Option<Vec<_>>>() else {
            return arrangement.pack_on_device(encoder, launch, parts);
        };
        let weights = uploaded.packed(encoder, &arrangement, &sources, parts)?;
        Ok(self.kept.get_or_init(|| weights).clone())
    }
}
