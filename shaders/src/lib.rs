//! Unspool's WGSL kernels: the templates in `wgsl/`, and the descriptions that choose a variant of each.
//!
//! Binding 0 of every kernel is its [`Params`], followed there by scalar operands and strided views. The storage
//! buffers come next, in the order of their numbers.
//!
//! This crate is internal to Unspool: only what the `unspool` crate re-exports is stable.

mod params;
mod samples;
mod scan;
mod tile;

use std::sync::LazyLock;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Serde, merge_maps};
use minijinja::{Environment, UndefinedBehavior, Value, context};
use serde::Serialize;

pub use params::{
    ChannelsParams, ElementwiseParams, IndexedParams, LanesParams, Layer, LeftRows, MergeParams,
    Panels, Params, PersistentParams, PersistentScanParams, ProductParams, Ranking, ScanParams,
    ScanStepParams, Share, StepParams, Sums, WaveParams,
};
pub use samples::samples;
pub use scan::{ChannelStep, Register, Sweep, TeamStep};
pub use tile::{Residence, Staging, Tile};

/// Bytes of a kernel's uniform block, at most.
pub const PARAMS_BYTES: u64 = 2304;
/// Threads in a workgroup of the elementwise, indexed, merge and channels kernels.
pub const MAP_THREADS: usize = 64;
/// Threads in a workgroup of the lanes kernel.
pub const LANES_THREADS: usize = 256;
/// Groups of four weights in a panel. See `weights.wgsl`.
pub const GROUPS_PER_PANEL: usize = 8;
/// The first row of a panel's matrix, which follows the bias and the peepholes.
pub const MATRIX_ROW: usize = 2;

/// A module that adds one to the word at its only binding.
pub const TALLY: &str = include_str!("../wgsl/tally.wgsl");

/// How an element is held on the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub enum Class {
    /// One word.
    Float,
    /// Two words.
    Int,
    /// One word, 0 or 1.
    Bool,
}

/// WGSL statements on the loaded elements `x0, x1, ...`, the scalars `s0, s1, ...` and, after a product, `product`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize)]
pub struct Expression {
    pub loads: Vec<Class>,
    pub scalars: Vec<Class>,
    pub lines: Vec<String>,
    /// Each result's class and value.
    pub stores: Vec<(Class, String)>,
    /// Whether a line calls `fail`.
    pub can_fail: bool,
}

/// What follows a recurrent product. A GRU that resets first, and an LSTM with a projection, take two a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub enum Stage {
    Rnn,
    Gru,
    GruGates,
    GruCandidate,
    Lstm,
    LstmUnprojected,
    Projection,
}

impl Stage {
    /// The components of a group of weights that the stage reads.
    pub fn components(self) -> &'static str {
        match self {
            Self::Rnn | Self::Projection => "x",
            Self::Gru => "xyz",
            Self::GruGates => "xy",
            Self::GruCandidate => "z",
            Self::Lstm | Self::LstmUnprojected => "xyzw",
        }
    }
}

/// The equations of a recurrent layer.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Cell {
    pub stage: Stage,
    /// Each of the cell's functions, for each direction, as a WGSL expression of `x`.
    pub activations: Vec<Vec<String>>,
    /// A WGSL expression.
    pub clip: Option<String>,
    pub peepholes: bool,
    pub input_forget: bool,
}

/// What the lanes kernel computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub enum LaneFunction {
    Reduce,
    /// A bias plus the sum of products with a second operand.
    Dot,
    CumSum,
    Softmax,
    LogSoftmax,
    Normalize,
    /// The best elements in order, and their indices.
    Pick,
}

/// How packed weights are held. See `weights.wgsl`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize)]
pub enum WeightFormat {
    #[default]
    Single,
    Half,
    /// A code of one byte, with a scale and a zero point for each column.
    Byte,
}

/// What a product is, whatever its tile.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize)]
pub struct Product {
    /// The components of a group of weights that are used.
    pub components: &'static str,
    pub format: WeightFormat,
    /// Whether a table gives the offsets along a row.
    pub tabled: bool,
    /// What becomes of the sums: a step of a layer or of a compiled recurrence, or else the expression.
    pub cell: Option<Cell>,
    pub scan: Option<ChannelStep>,
    pub expression: Expression,
    /// Whether the matrices of a `cell` are layers that feed each other, and not directions.
    pub stacked: bool,
}

/// One variant of a kernel.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(untagged)]
pub enum Kernel {
    Elementwise {
        expression: Expression,
    },
    Indexed {
        class: Class,
        scatters: bool,
        /// What a scatter that does not overwrite stores, as WGSL of `held` and `update`.
        combine: Option<String>,
    },
    Lanes {
        class: Class,
        function: LaneFunction,
        /// The stem of a function on two elements, such as `add`.
        combine: &'static str,
        tabled: bool,
    },
    Merge {
        class: Class,
    },
    Product {
        #[serde(flatten)]
        product: Product,
        tile: Tile,
        /// Lanes that every subgroup is known to have.
        subgroup: usize,
        /// Whether weights are loaded as 64-bit integers.
        wide_loads: bool,
    },
    Persistent {
        #[serde(flatten)]
        product: Product,
        hidden: usize,
        residence: Residence,
    },
    Channels {
        scan: ChannelStep,
        sweep: Sweep,
    },
    Team {
        scan: TeamStep,
        /// Threads for each sequence.
        team: usize,
    },
}

/// The functions on single numbers, which are plain WGSL and the same in every kernel.
pub const LIBRARY: &str = concat!(
    include_str!("../wgsl/floats.wgsl"),
    include_str!("../wgsl/integers.wgsl"),
    include_str!("../wgsl/booleans.wgsl"),
);

macro_rules! templates {
    ($($name:literal)*) => { [$(($name, include_str!(concat!("../wgsl/", $name)))),*] };
}

static TEMPLATES: LazyLock<Environment> = LazyLock::new(|| {
    let mut environment = Environment::new();
    environment.set_syntax(
        SyntaxConfig::builder()
            .trim_blocks(true)
            .build()
            .expect("the delimiters are the default"),
    );
    environment.set_undefined_behavior(UndefinedBehavior::Strict);
    let sources = templates!(
        "cell.wgsl" "common.wgsl" "elementwise.wgsl" "indexed.wgsl" "lanes.wgsl" "macros.wgsl"
        "merge.wgsl" "persistent.wgsl" "ranking.wgsl" "weights.wgsl"
        "product/product.wgsl" "product/expression.wgsl"
        "product/step.wgsl" "product/direct.wgsl" "product/subgroup.wgsl" "product/workgroup.wgsl"
        "product/begin.wgsl" "product/remainder.wgsl" "product/end.wgsl" "product/join.wgsl"
        "product/scan.wgsl" "product/stack.wgsl"
        "scan/channels.wgsl" "scan/operands.wgsl" "scan/registers.wgsl" "scan/team.wgsl"
    );
    for (name, source) in sources {
        environment
            .add_template(name, source)
            .expect("the tests parse every template");
    }
    environment
});

impl Kernel {
    /// The WGSL module, whose entry point is `main`.
    pub fn source(&self) -> String {
        format!("{}\n\n{LIBRARY}", self.rendered())
    }

    /// The module without the functions on single numbers.
    pub fn rendered(&self) -> String {
        let (template, fields, threads) = match self {
            Self::Elementwise { .. } => {
                ("elementwise.wgsl", ElementwiseParams::fields(), MAP_THREADS)
            }
            Self::Indexed { .. } => ("indexed.wgsl", IndexedParams::fields(), MAP_THREADS),
            Self::Lanes { .. } => ("lanes.wgsl", LanesParams::fields(), LANES_THREADS),
            Self::Merge { .. } => ("merge.wgsl", MergeParams::fields(), MAP_THREADS),
            Self::Product { product, .. } if product.stacked => {
                ("product/product.wgsl", WaveParams::fields(), 0)
            }
            Self::Product { product, .. } if product.cell.is_some() => {
                ("product/product.wgsl", StepParams::fields(), 0)
            }
            Self::Product { product, .. } if product.scan.is_some() => {
                ("product/product.wgsl", ScanStepParams::fields(), 0)
            }
            Self::Product { .. } => ("product/product.wgsl", ProductParams::fields(), 0),
            Self::Persistent { product, .. } if product.scan.is_some() => {
                ("persistent.wgsl", PersistentScanParams::fields(), 0)
            }
            Self::Channels { .. } => ("scan/channels.wgsl", ChannelsParams::fields(), MAP_THREADS),
            Self::Team { .. } => ("scan/team.wgsl", ScanParams::fields(), 0),
            Self::Persistent { .. } => ("persistent.wgsl", PersistentParams::fields(), 0),
        };
        let sizes = match self {
            Self::Product { tile, .. } => context! { fields, ..tile.variables() },
            _ => context! { fields, threads },
        };
        let variables = merge_maps([sizes, Value::from(Serde(self))]);
        TEMPLATES
            .get_template(template)
            .and_then(|template| template.render(variables))
            .expect("the tests render every variant")
    }

    /// Whether the kernel writes each of its storage buffers.
    pub fn writes(&self) -> Vec<bool> {
        let of = |expression: &Expression| {
            let written = expression.stores.len() + usize::from(expression.can_fail);
            [vec![false; expression.loads.len()], vec![true; written]].concat()
        };
        // The state, the constants and what is collected follow a kernel's own.
        let of_scan = |own: &[bool], row_buffers| {
            [own, &[true, false, true], &vec![false; row_buffers]].concat()
        };
        match self {
            Self::Elementwise { expression } => of(expression),
            Self::Channels { scan, .. } => of_scan(&[false], scan.row_buffers),
            Self::Team { scan, .. } => of_scan(&[false; 2], scan.row_buffers),
            Self::Indexed { scatters, .. } => vec![*scatters, false, !scatters, true],
            Self::Merge { .. } => vec![false, true, true, false, true],
            Self::Lanes {
                function, tabled, ..
            } => {
                let more: &[bool] = match function {
                    LaneFunction::Pick => &[true],
                    LaneFunction::Dot => &[false; 2],
                    _ => &[],
                };
                [&[false, true], more, &[false][..usize::from(*tabled)]].concat()
            }
            Self::Product { product, .. } | Self::Persistent { product, .. } => {
                match (&product.cell, &product.scan) {
                    (Some(_), _) => vec![false, false, true, true, true],
                    (None, Some(scan)) => of_scan(&[false, false, true], scan.row_buffers),
                    (None, None) => {
                        [vec![false, false, true, false], of(&product.expression)].concat()
                    }
                }
            }
        }
    }

    /// How many operators it applies to each of its results, apart from any product.
    pub fn operators(&self) -> usize {
        match self {
            Self::Elementwise { expression } => expression.lines.len(),
            Self::Product { product, .. } => match &product.scan {
                // A unit has a group of four results.
                Some(scan) => (scan.setup.len() + scan.lines.len()).div_ceil(4),
                None => product.expression.lines.len(),
            },
            Self::Indexed { .. }
            | Self::Lanes { .. }
            | Self::Merge { .. }
            | Self::Persistent { .. }
            | Self::Channels { .. }
            | Self::Team { .. } => 0,
        }
    }

    /// A short description, for profiles.
    pub fn label(&self) -> String {
        match self {
            Self::Elementwise { expression } => {
                format!("elementwise, {} operators", expression.lines.len())
            }
            Self::Indexed { scatters, .. } => if *scatters { "scatter" } else { "gather" }.into(),
            Self::Lanes { function, .. } => format!("{function:?}").to_lowercase(),
            Self::Merge { .. } => "merge".into(),
            Self::Product { product, tile, .. } => {
                let job = if product.stacked {
                    "wave"
                } else if product.cell.is_some() || product.scan.is_some() {
                    "step"
                } else if product.tabled {
                    "convolution"
                } else {
                    "product"
                };
                format!(
                    "{job}, {} rows by {} by {}, {:?}",
                    tile.rows, tile.width, tile.split, tile.staging
                )
            }
            Self::Persistent {
                hidden, residence, ..
            } => {
                let Residence {
                    split,
                    reloaded,
                    nearby,
                    ..
                } = residence;
                format!(
                    "persistent, {hidden} units by {split}, {nearby} nearby, {reloaded} reloaded"
                )
            }
            Self::Channels { scan, sweep } => {
                format!("scan, {} channels, {sweep:?}", scan.channels)
            }
            Self::Team { team, .. } => format!("scan, team of {team}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_misspelt_variable_is_an_error() {
        let render = |source| TEMPLATES.render_str(source, context! { tabled => true });
        assert_eq!(render("{% if tabled %}yes{% endif %}").unwrap(), "yes");
        assert!(render("{% if tabeld %}yes{% endif %}").is_err());
        assert!(render("{{ tabeld }}").is_err());
    }
}
