//! The descriptions that choose a variant of a kernel. Their fields are the templates' variables.

use serde::Serialize;

use crate::scan::{ChannelStep, Sweep, TeamStep};
use crate::tile::{Residence, Tile};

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

impl Kernel {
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
