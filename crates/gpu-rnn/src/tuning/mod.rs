//! What chooses among a kernel's variants: a `table` for each kind of adapter, the `costs` that are
//! estimated from it, and the table that a user has `saved`.

mod costs;
pub(crate) mod saved;
mod table;

pub(crate) use self::costs::{LayerSizes, MIN_TEAM, ProductSizes};
pub(crate) use self::table::AdapterKind;
pub use self::table::{Tuning, When};
