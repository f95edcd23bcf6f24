//! Element types.
//!
//! Nine element types share four kinds of storage ([`Class`]), so each kernel is written four times at most:
//! float16 is held as `f32`, and every integer as `i64`. Quantised weights are the exception: see [`Narrow`](crate::Narrow).

use std::fmt;

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// 16-bit float. Arithmetic on it is done in 32 bits; casts and outputs are rounded.
    F16,
    /// 32-bit float.
    F32,
    /// 64-bit float. A GPU computes it in 32 bits, with a warning.
    F64,
    /// 8-bit unsigned integer.
    U8,
    /// 8-bit signed integer.
    I8,
    /// 16-bit signed integer.
    I16,
    /// 32-bit signed integer.
    I32,
    /// 64-bit signed integer.
    I64,
    /// Boolean.
    Bool,
}

/// How elements are held on the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// As `f32`.
    Single,
    /// As `f64`.
    Double,
    /// As `i64`.
    Integer,
    /// As `bool`.
    Boolean,
}

impl Class {
    /// Bytes of one element.
    pub fn bytes(self) -> usize {
        match self {
            Self::Single => 4,
            Self::Double | Self::Integer => 8,
            Self::Boolean => 1,
        }
    }
}

impl DType {
    /// Whether this is one of the floating-point types.
    pub fn is_float(self) -> bool {
        matches!(self.storage_class(), Class::Single | Class::Double)
    }

    /// Whether this is one of the integer types.
    pub fn is_integer(self) -> bool {
        self.storage_class() == Class::Integer
    }
}

/// What Unspool's crates know about an element type.
pub trait DTypeInternals: Sized {
    /// How its elements are held on the host.
    fn storage_class(self) -> Class;
    /// Bytes of one element in a file.
    fn file_bytes(self) -> usize;
    /// The least and greatest value of an integer or boolean type.
    fn value_range(self) -> (i64, i64);
    /// Wraps an integer into this type's range, as two's complement does.
    fn wrapped(self, value: i64) -> i64;
}

impl DTypeInternals for DType {
    #[inline]
    fn storage_class(self) -> Class {
        match self {
            Self::F16 | Self::F32 => Class::Single,
            Self::F64 => Class::Double,
            Self::U8 | Self::I8 | Self::I16 | Self::I32 | Self::I64 => Class::Integer,
            Self::Bool => Class::Boolean,
        }
    }

    #[inline]
    fn file_bytes(self) -> usize {
        match self {
            Self::U8 | Self::I8 | Self::Bool => 1,
            Self::F16 | Self::I16 => 2,
            Self::F32 | Self::I32 => 4,
            Self::F64 | Self::I64 => 8,
        }
    }

    #[inline]
    fn value_range(self) -> (i64, i64) {
        match self {
            Self::Bool => (0, 1),
            Self::U8 => (0, u8::MAX.into()),
            Self::I8 => (i8::MIN.into(), i8::MAX.into()),
            Self::I16 => (i16::MIN.into(), i16::MAX.into()),
            Self::I32 => (i32::MIN.into(), i32::MAX.into()),
            Self::I64 | Self::F16 | Self::F32 | Self::F64 => (i64::MIN, i64::MAX),
        }
    }

    #[inline]
    fn wrapped(self, value: i64) -> i64 {
        let (least, greatest) = self.value_range();
        (value.wrapping_sub(least) & greatest.wrapping_sub(least)).wrapping_add(least)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::F16 => "float16",
            Self::F32 => "float32",
            Self::F64 => "float64",
            Self::U8 => "uint8",
            Self::I8 => "int8",
            Self::I16 => "int16",
            Self::I32 => "int32",
            Self::I64 => "int64",
            Self::Bool => "bool",
        })
    }
}
