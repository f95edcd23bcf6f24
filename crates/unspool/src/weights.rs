//! Weights by name.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use half::bf16;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use unspool_ir::internal::FileBytes;
use unspool_ir::{DType, Result, Tensor, allocate, bail, error};

use crate::convert::faithfully;
use crate::files;

/// The tensors of a state dict, or of one module in it. Floats of every width become float32.
///
/// ```
/// use unspool::{Tensor, Weights, nn::Linear};
///
/// let weights = Weights::from_iter([("head.weight", Tensor::new([1, 2], vec![0.5_f32, 2.0])?)]);
/// let head = Linear::load(&weights.module("head"))?;
/// # Ok::<(), unspool::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Weights {
    /// A tensor that cannot be read is an error only for those who ask for it.
    tensors: Arc<BTreeMap<String, Result<Tensor>>>,
    prefix: String,
}

fn single(tensor: Tensor) -> Result<Tensor> {
    if tensor.dtype().is_float() {
        faithfully(&tensor, DType::F32, "it")
    } else {
        Ok(tensor)
    }
}

fn convert(view: &TensorView) -> Result<Tensor> {
    let dtype = match view.dtype() {
        Dtype::BF16 => {
            let values = view
                .data()
                .as_chunks()
                .0
                .iter()
                .map(|&bytes| bf16::from_le_bytes(bytes).to_f32());
            return Tensor::new(view.shape(), allocate::collected(values)?);
        }
        Dtype::F16 => DType::F16,
        Dtype::F32 => DType::F32,
        Dtype::F64 => DType::F64,
        Dtype::U8 => DType::U8,
        Dtype::I8 => DType::I8,
        Dtype::I16 => DType::I16,
        Dtype::I32 => DType::I32,
        Dtype::I64 => DType::I64,
        Dtype::BOOL => DType::Bool,
        other => bail!(Unsupported, "the element type {other} is not supported"),
    };
    Tensor::from_file_bytes(dtype, view.shape(), view.data()).and_then(single)
}

impl Weights {
    /// Reads a `.safetensors` file.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        files::parse(path.as_ref(), |bytes| Self::from_safetensors(&bytes))
    }

    /// Reads the bytes of a `.safetensors` file.
    pub fn from_safetensors(bytes: &[u8]) -> Result<Self> {
        let file = SafeTensors::deserialize(bytes)
            .map_err(|cause| error!(Damaged, "not a whole safetensors file: {cause}"))?;
        Ok(Self {
            tensors: Arc::new(
                file.iter()
                    .map(|(name, view)| (name.into(), convert(&view)))
                    .collect(),
            ),
            prefix: String::new(),
        })
    }

    /// The weights whose names start with `name` and a dot.
    #[must_use]
    pub fn module(&self, name: &str) -> Self {
        let dot = if name.is_empty() || name.ends_with('.') {
            ""
        } else {
            "."
        };
        Self {
            tensors: self.tensors.clone(),
            prefix: format!("{}{name}{dot}", self.prefix),
        }
    }

    /// The names in this module, sorted, without its prefix.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors
            .keys()
            .filter_map(|name| name.strip_prefix(&self.prefix))
    }

    /// A tensor of this module.
    pub fn get(&self, name: &str) -> Result<Tensor> {
        let name = self.full_name(name);
        match self.tensors.get(&name) {
            Some(tensor) => tensor
                .clone()
                .map_err(|error| error.within(format_args!("weight '{name}'"))),
            None => bail!(Invalid, "the weight '{name}' is missing"),
        }
    }

    /// The module around this one, if this one is its `child`, such as `rnn.`.
    pub(crate) fn outside(&self, child: &str) -> Option<Self> {
        let prefix = self.prefix.strip_suffix(child)?;
        (prefix.is_empty() || prefix.ends_with('.')).then(|| Self {
            tensors: self.tensors.clone(),
            prefix: prefix.into(),
        })
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.tensors.contains_key(&self.full_name(name))
    }

    pub(crate) fn full_name(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }
}

impl<N: Into<String>> FromIterator<(N, Tensor)> for Weights {
    fn from_iter<I: IntoIterator<Item = (N, Tensor)>>(tensors: I) -> Self {
        let tensors = tensors
            .into_iter()
            .map(|(name, tensor)| (name.into(), single(tensor)));
        Self {
            tensors: Arc::new(tensors.collect()),
            prefix: String::new(),
        }
    }
}
