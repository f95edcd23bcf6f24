//! A model's weights on one GPU. Those of products are `packed` as `weights.wgsl` describes, by an
//! `arrangement`: constants once, on the host, after which they are `uploaded` for all programs, and
//! others on the device at each use.

mod arrangement;
mod packed;
mod uploaded;

pub use self::arrangement::{Arrangement, Part, Role};
pub use self::packed::{
    BIAS_ROW, GROUPS_PER_PANEL, MATRIX_ROW, PEEPHOLE_ROW, Weights, float_format,
};
pub use self::uploaded::{Packer, UploadedWeights, are_constant, format_of};
