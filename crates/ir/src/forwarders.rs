//! Undocumented methods of the first release, kept so that programs that call them still compile.
//!
//! Unspool itself uses the traits in [`crate::internal`], and `clippy.toml` holds it to that.

use crate::internal::{BuilderInternals, DTypeInternals, FileBytes, TensorInternals, VarInternals};
use crate::{Builder, Class, DType, Draft, Result, Tensor, Type, ValueId, Var};

impl DType {
    #[doc(hidden)]
    #[inline]
    pub fn class(self) -> Class {
        self.storage_class()
    }

    #[doc(hidden)]
    #[inline]
    pub fn bytes(self) -> usize {
        self.file_bytes()
    }

    #[doc(hidden)]
    #[inline]
    pub fn integer_range(self) -> (i64, i64) {
        self.value_range()
    }

    #[doc(hidden)]
    #[inline]
    pub fn wrap(self, value: i64) -> i64 {
        self.wrapped(value)
    }
}

impl Tensor {
    #[doc(hidden)]
    pub fn from_le_bytes(dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<Self> {
        Self::from_file_bytes(dtype, shape, bytes)
    }

    #[doc(hidden)]
    pub fn to_le_bytes(&self) -> Vec<u8> {
        self.to_file_bytes()
    }

    #[doc(hidden)]
    pub fn as_integer(&self) -> Option<i64> {
        self.single_integer()
    }

    #[doc(hidden)]
    pub fn storage_id(&self) -> usize {
        self.storage_address()
    }

    #[doc(hidden)]
    pub fn bytes(&self) -> u64 {
        self.host_bytes()
    }
}

impl<'g> Builder<'g> {
    #[doc(hidden)]
    pub fn new(draft: &'g Draft) -> Self {
        Self::for_draft(draft)
    }

    #[doc(hidden)]
    pub fn assemble(self, like: &Type, leaves: &mut impl Iterator<Item = Var<'g>>) -> Var<'g> {
        self.nest_like(like, leaves)
    }
}

impl Var<'_> {
    #[doc(hidden)]
    pub fn id(self) -> ValueId {
        self.value_id()
    }

    #[doc(hidden)]
    #[track_caller]
    pub fn axis(self, axis: impl TryInto<i64>) -> usize {
        self.resolve_axis(axis)
    }

    #[doc(hidden)]
    pub fn product_of(self, sizes: impl IntoIterator<Item = Self>) -> Self {
        self.size_product(sizes)
    }

    #[doc(hidden)]
    pub fn widen(self, rank: usize) -> Self {
        self.widen_to(rank)
    }
}
