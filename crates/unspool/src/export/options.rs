//! What users can ask of an export.

/// Where an export puts the model's named weights.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum WeightsAs {
    /// In the file. Past 2 GiB they go to a data file beside it, as with `ExternalData`.
    #[default]
    Initializers,
    /// In a second file, whose name is the model's with `.data` added.
    ExternalData,
    /// Nowhere: each becomes an input, in the layout that it was loaded in.
    Inputs,
    /// In the file, and listed as inputs too, so that a caller may override them.
    InputsWithDefaults,
}

/// How to export a model.
///
/// ```
/// use unspool::{DType, ExportOptions, Model};
///
/// let model = Model::build(|g| g.output("y", g.input("x", DType::F32, [5, 3]).tanh()))?;
/// let options = ExportOptions::new().opset(18).rename_input("x", "frames").dynamic_axis("frames", 0, "time");
/// assert!(model.to_onnx(&options)?.to_string().contains("output y: float[time, 3]"));
/// # Ok::<(), unspool::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ExportOptions {
    pub(super) opset: i64,
    pub(super) input_names: Vec<(String, String)>,
    pub(super) output_names: Vec<(String, String)>,
    pub(super) parameter_names: Vec<(String, String)>,
    pub(super) dynamic_axes: Vec<(String, i64, Option<String>)>,
    pub(super) pinned: Vec<(String, usize)>,
    pub(super) weights: WeightsAs,
    pub(super) source_lines: bool,
    pub(super) fold_constants: bool,
    pub(super) lengths: bool,
    pub(super) initial_state: bool,
}

impl Default for ExportOptions {
    fn default() -> Self {
        Self {
            opset: 17,
            input_names: vec![],
            output_names: vec![],
            parameter_names: vec![],
            dynamic_axes: vec![],
            pinned: vec![],
            weights: WeightsAs::default(),
            source_lines: false,
            fold_constants: true,
            lengths: true,
            initial_state: false,
        }
    }
}

impl ExportOptions {
    /// Opset 17, with the model's own names and axes, and the weights in the file.
    pub fn new() -> Self {
        Self::default()
    }

    /// The opset, from 13 to 28. The file gets the lowest IR version that has it.
    #[must_use]
    pub fn opset(self, opset: i64) -> Self {
        Self { opset, ..self }
    }

    /// Renames an input. A parameter that has the new name gets another.
    #[must_use]
    pub fn rename_input(mut self, old: &str, new: &str) -> Self {
        self.input_names.push((old.into(), new.into()));
        self
    }

    /// Renames an output.
    #[must_use]
    pub fn rename_output(mut self, old: &str, new: &str) -> Self {
        self.output_names.push((old.into(), new.into()));
        self
    }

    /// Renames a weight.
    #[must_use]
    pub fn rename_parameter(mut self, old: &str, new: &str) -> Self {
        self.parameter_names.push((old.into(), new.into()));
        self
    }

    /// Lets an axis of an input have any size, or labels an axis of an output. `name` is the name in the export.
    #[must_use]
    pub fn dynamic_axis(mut self, name: &str, axis: i64, label: &str) -> Self {
        self.dynamic_axes
            .push((name.into(), axis, Some(label.into())));
        self
    }

    /// Like [`dynamic_axis`](Self::dynamic_axis), with the labels `<name>_dynamic_axes_<k>`, where `k` is the axis's
    /// position, from 1, among all those asked for under this name.
    #[must_use]
    pub fn dynamic_axes(mut self, name: &str, axes: impl IntoIterator<Item = i64>) -> Self {
        self.dynamic_axes
            .extend(axes.into_iter().map(|axis| (name.into(), axis, None)));
        self
    }

    /// Fixes the size of the input axes with this label.
    #[must_use]
    pub fn dim(mut self, label: &str, size: usize) -> Self {
        self.pinned.push((label.into(), size));
        self
    }

    /// Where the weights go.
    #[must_use]
    pub fn weights(self, weights: WeightsAs) -> Self {
        Self { weights, ..self }
    }

    /// Whether each node's doc string is the Rust line, or the imported node, that it came from; no by default.
    #[must_use]
    pub fn source_lines(self, source_lines: bool) -> Self {
        Self {
            source_lines,
            ..self
        }
    }

    /// Whether what follows from constants and fixed sizes is computed now; yes by default.
    #[must_use]
    pub fn fold_constants(self, fold_constants: bool) -> Self {
        Self {
            fold_constants,
            ..self
        }
    }

    /// Whether a state dict's export takes `lengths`; yes by default.
    #[must_use]
    pub fn lengths(self, lengths: bool) -> Self {
        Self { lengths, ..self }
    }

    /// Whether a state dict's export takes `h0` and, for an LSTM, `c0`; no by default.
    #[must_use]
    pub fn initial_state(self, initial_state: bool) -> Self {
        Self {
            initial_state,
            ..self
        }
    }
}
