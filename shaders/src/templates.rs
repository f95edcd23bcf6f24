//! Renders the templates in `wgsl/`, and states the sizes that they and the back end agree on.

use std::sync::LazyLock;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Serde, merge_maps};
use minijinja::{Environment, UndefinedBehavior, Value, context};

use crate::kernel::Kernel;
use crate::params::{
    ChannelsParams, ElementwiseParams, IndexedParams, LanesParams, MergeParams, Params,
    PersistentParams, PersistentScanParams, ProductParams, ScanParams, ScanStepParams, StepParams,
    WaveParams,
};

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
        let fields = self.fields();
        let sizes = match self {
            Self::Product { tile, .. } => context! { fields, ..tile.variables() },
            Self::Lanes { .. } => context! { fields, threads => LANES_THREADS },
            Self::Persistent { .. } | Self::Team { .. } => context! { fields },
            _ => context! { fields, threads => MAP_THREADS },
        };
        let variables = merge_maps([sizes, Value::from(Serde(self))]);
        TEMPLATES
            .get_template(self.template())
            .and_then(|template| template.render(variables))
            .expect("the tests render every variant")
    }

    fn template(&self) -> &'static str {
        match self {
            Self::Elementwise { .. } => "elementwise.wgsl",
            Self::Indexed { .. } => "indexed.wgsl",
            Self::Lanes { .. } => "lanes.wgsl",
            Self::Merge { .. } => "merge.wgsl",
            Self::Product { .. } => "product/product.wgsl",
            Self::Persistent { .. } => "persistent.wgsl",
            Self::Channels { .. } => "scan/channels.wgsl",
            Self::Team { .. } => "scan/team.wgsl",
        }
    }

    /// The names of its parameters.
    fn fields(&self) -> Vec<&'static str> {
        match self {
            Self::Elementwise { .. } => ElementwiseParams::fields(),
            Self::Indexed { .. } => IndexedParams::fields(),
            Self::Lanes { .. } => LanesParams::fields(),
            Self::Merge { .. } => MergeParams::fields(),
            Self::Product { product, .. } if product.stacked => WaveParams::fields(),
            Self::Product { product, .. } if product.cell.is_some() => StepParams::fields(),
            Self::Product { product, .. } if product.scan.is_some() => ScanStepParams::fields(),
            Self::Product { .. } => ProductParams::fields(),
            Self::Persistent { product, .. } if product.scan.is_some() => {
                PersistentScanParams::fields()
            }
            Self::Persistent { .. } => PersistentParams::fields(),
            Self::Channels { .. } => ChannelsParams::fields(),
            Self::Team { .. } => ScanParams::fields(),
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
