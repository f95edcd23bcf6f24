//! The weights that a layer computes with, where a state dict holds them in another form.
//!
//! | Stored for `W` | Written by | `W` is |
//! |---|---|---|
//! | `W_raw` | weight dropout | `W_raw` |
//! | `W_orig`, `W_mask` | pruning | their product |
//! | `W_g`, `W_v` | weight normalisation | `g * v / norm(v)` |
//! | `parametrizations.W.original0`, `original1` | its newer form | the same |
//!
//! The forms nest. A plain `W` beside one of them is left over from the last training step, and
//! PyTorch would overwrite it before using it.

use std::collections::BTreeSet;

use unspool_ir::{Layout, Result, Tensor, ensure};

use crate::Weights;

const PARAMETRIZATIONS: &str = "parametrizations.";
const SUFFIXES: [&str; 5] = ["_raw", "_orig", "_mask", "_g", "_v"];
/// What a weight-dropout wrapper calls the layer in it. Some keep `W_raw` on the wrapper.
pub(crate) const WRAPPED: &str = "module.";

/// Splits a stored name into its module's prefix, and the weight that it is a part of.
pub(crate) fn owner(name: &str) -> (&str, &str) {
    let mut start = name.rfind('.').map_or(0, |dot| dot + 1);
    let mut weight = &name[start..];
    if let Some((module, rest)) = name.split_once(PARAMETRIZATIONS)
        && (module.is_empty() || module.ends_with('.'))
    {
        start = module.len();
        weight = rest.split_once('.').map_or(rest, |(weight, _)| weight);
    }
    while let Some(shorter) = SUFFIXES.iter().find_map(|end| weight.strip_suffix(end)) {
        weight = shorter;
    }
    (&name[..start], weight)
}

/// The weights of a layer that has those of these names, or some of them.
pub(super) fn among(module: &Weights, names: &[&str]) -> Result<Weights> {
    weights(module, |name| names.contains(&name))
}

/// A layer's weights under their plain names. A tensor of the layer that goes into none of them is
/// an error. Modules inside it are left to the caller, who may load them as other layers.
pub(super) fn weights(module: &Weights, is_weight: impl Fn(&str) -> bool) -> Result<Weights> {
    let wrapper = module.outside(WRAPPED);
    let own = || module.names().filter(|name| owner(name).0.is_empty());
    let on_wrapper = wrapper
        .iter()
        .flat_map(Weights::names)
        .filter(|name| owner(name).0.is_empty());
    let wanted: BTreeSet<_> = own().chain(on_wrapper).map(|name| owner(name).1).collect();

    let mut reader = Reader::new(module);
    let mut found = Vec::new();
    for name in wanted.into_iter().filter(|name| is_weight(name)) {
        let mut tensor = reader.effective(name)?;
        if let Some(wrapper) = &wrapper {
            let raw = Reader::new(wrapper).effective(&format!("{name}_raw"))?;
            tensor = raw.or(tensor);
        }
        found.extend(tensor.map(|tensor| (module.full_name(name), tensor)));
    }
    refuse_strays(module, own().filter(|name| !reader.used.contains(*name)))?;
    Ok(Weights::from_iter(found).module(&module.full_name("")))
}

/// Fails if there are any `names`, which are those of tensors that a layer would ignore.
pub(crate) fn refuse_strays<'a>(
    module: &Weights,
    names: impl Iterator<Item = &'a str>,
) -> Result<()> {
    let strays: Vec<_> = names.map(|name| module.full_name(name)).collect();
    ensure!(
        strays.is_empty(),
        Unsupported,
        "the layer has tensors that are not its weights, nor their dropped, pruned or normalised \
         form: {}. Its results would be wrong without them; if they play no part, remove them",
        quoted(&strays)
    );
    Ok(())
}

/// Names for a message.
pub(crate) fn quoted(names: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let names = names.into_iter();
    Vec::from_iter(names.map(|name| format!("'{}'", name.as_ref().escape_debug()))).join(", ")
}

struct Reader<'w> {
    module: &'w Weights,
    /// The stored names that have gone into a weight.
    used: BTreeSet<String>,
}

impl<'w> Reader<'w> {
    fn new(module: &'w Weights) -> Self {
        Self {
            module,
            used: BTreeSet::new(),
        }
    }

    /// Whether this name is stored, or a longer one that it could be computed from.
    fn may_have(&self, name: &str) -> bool {
        // Far more suffixes than real layers have, which bounds the recursion.
        const MAX_NAME_BYTES: usize = 100;
        let parametrized = format!("{PARAMETRIZATIONS}{name}");
        let mut stored = self.module.names();
        name.len() <= MAX_NAME_BYTES
            && stored.any(|own| own.starts_with(name) || own.starts_with(&parametrized))
    }

    fn effective(&mut self, name: &str) -> Result<Option<Tensor>> {
        if !self.may_have(name) {
            return Ok(None);
        }
        let derived = self.derived(name)?;
        if !self.module.has(name) {
            return Ok(derived);
        }
        self.used.insert(name.into());
        derived.map_or_else(|| self.module.get(name), Ok).map(Some)
    }

    fn derived(&mut self, name: &str) -> Result<Option<Tensor>> {
        if let Some(raw) = self.effective(&format!("{name}_raw"))? {
            return Ok(Some(raw));
        }
        let original = |index: usize| format!("{PARAMETRIZATIONS}{name}.original{index}");
        type Combine = fn(&Tensor, &Tensor) -> Result<Tensor>;
        let forms: [(_, _, Combine); 3] = [
            (format!("{name}_orig"), format!("{name}_mask"), pruned),
            (format!("{name}_g"), format!("{name}_v"), normalised),
            (original(0), original(1), normalised),
        ];
        for (first, second, combine) in forms {
            if !self.may_have(&first) || !self.may_have(&second) {
                continue;
            }
            let used_before = self.used.clone();
            if let (Some(a), Some(b)) = (self.effective(&first)?, self.effective(&second)?) {
                let names = [first, second].map(|part| self.module.full_name(&part));
                let combined = combine(&a, &b).map_err(|error| error.within(quoted(names)));
                return combined.map(Some);
            }
            // Half of a pair is a stray.
            self.used = used_before;
        }
        Ok(None)
    }
}

fn pruned(original: &Tensor, mask: &Tensor) -> Result<Tensor> {
    ensure!(
        original.dtype().is_float() && original.shape() == mask.shape(),
        Invalid,
        "expected floats and a mask of their shape, found {}{:?} and {:?}",
        original.dtype(),
        original.shape(),
        mask.shape()
    );
    let pairs = original
        .to_vec::<f32>()
        .into_iter()
        .zip(mask.to_vec::<f32>());
    Tensor::new(
        mask.shape(),
        pairs.map(|(value, kept)| value * kept).collect(),
    )
}

/// The shape of `magnitude` says what the norm is over: all axes but the one that it has.
fn normalised(magnitude: &Tensor, direction: &Tensor) -> Result<Tensor> {
    let (kept, shape) = (magnitude.shape(), direction.shape());
    let long_axes: Vec<_> = (0..kept.len()).filter(|&axis| kept[axis] != 1).collect();
    let fits = (kept.is_empty() || kept.len() == shape.len())
        && long_axes.len() <= 1
        && long_axes.iter().all(|&axis| kept[axis] == shape[axis]);
    ensure!(
        fits && magnitude.dtype().is_float() && direction.dtype().is_float(),
        Invalid,
        "expected the floats of weight normalisation, the first with at most one of the second's \
         sizes, found {}{kept:?} and {}{shape:?}",
        magnitude.dtype(),
        direction.dtype()
    );
    let groups = Layout::dense(kept).broadcast(shape).positions();
    let values = direction.to_vec::<f64>();
    let mut squares = vec![0.0; magnitude.len()];
    for (value, &group) in values.iter().zip(&groups) {
        squares[group] += value * value;
    }
    let magnitudes = magnitude.to_vec::<f64>();
    let scale =
        |(value, group): (&f64, usize)| (value * magnitudes[group] / squares[group].sqrt()) as f32;
    Tensor::new(shape, values.iter().zip(groups).map(scale).collect())
}
