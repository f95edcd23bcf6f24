//! Host tensors.

use std::fmt;
use std::sync::Arc;

use half::f16;
use smallvec::SmallVec;

use crate::dtype::DTypeInternals;
use crate::limits::{MAX_TENSOR_BYTES, checked_len};
use crate::storage::Storage;
use crate::{Class, DType, Result, allocate, ensure, error};

/// The sizes of a tensor's axes.
pub type Shape = SmallVec<[usize; 4]>;

/// A dense, row-major array in host memory. Clones share their elements.
#[derive(Clone, PartialEq)]
pub struct Tensor {
    dtype: DType,
    shape: Shape,
    storage: Arc<Storage>,
}

/// A Rust type that a [`Tensor`] can be made from or read as. This trait is sealed.
pub trait Element: Copy + sealed::Convert {
    /// The element type of a tensor made from this type.
    const DTYPE: DType;
}

mod sealed {
    pub trait Convert: Sized {
        type Wide: super::Stored;
        fn widen(values: Vec<Self>) -> Vec<Self::Wide>;
        fn try_widen(values: Vec<Self>) -> crate::Result<Vec<Self::Wide>>;
        fn narrow(value: Self::Wide) -> Self;
        fn borrow(values: &[Self::Wide]) -> Option<&[Self]>;
    }
}

/// The four types that elements are held as; what host kernels are generic over.
pub trait Stored: Copy + Default + PartialOrd + fmt::Debug + Send + Sync + 'static {
    /// The tensor's elements. Panics if it is of another [`Class`], which the type rule excludes.
    fn view(tensor: &Tensor) -> &[Self];
    /// The same for bare storage.
    fn elements(storage: &Storage) -> &[Self];
    /// The same, for writing and resizing.
    fn elements_mut(storage: &mut Storage) -> &mut Vec<Self>;
    /// Storage that holds these elements.
    fn storage(values: Vec<Self>) -> Storage;
    /// The elements for writing, copied first if they are shared.
    fn view_mut(tensor: &mut Tensor) -> &mut [Self];
    /// A tensor of the given type, whose class must be this one, and whose shape must fit `values`.
    fn tensor(dtype: DType, shape: &[usize], values: Vec<Self>) -> Tensor;
    /// Converts as a cast does.
    fn from_f64(value: f64) -> Self;
    /// Converts as a cast does.
    fn from_i64(value: i64) -> Self;
    /// Converts as a cast does.
    fn convert<T: Stored>(self) -> T;
}

macro_rules! stored {
    ($type:ty, $variant:ident, $from_f64:expr, $from_i64:expr, $convert:ident) => {
        impl Stored for $type {
            #[inline]
            fn view(tensor: &Tensor) -> &[Self] {
                Self::elements(&tensor.storage)
            }
            #[inline]
            fn elements(storage: &Storage) -> &[Self] {
                match storage {
                    Storage::$variant(values) => values,
                    other => Self::elements(other.wide()),
                }
            }
            #[inline]
            fn elements_mut(storage: &mut Storage) -> &mut Vec<Self> {
                if let Storage::Narrow(narrow) = storage {
                    *storage = narrow.widened();
                }
                let Storage::$variant(values) = storage else {
                    panic!("wrote {:?} elements wrongly", storage.class())
                };
                values
            }
            fn storage(values: Vec<Self>) -> Storage {
                Storage::$variant(values)
            }
            fn view_mut(tensor: &mut Tensor) -> &mut [Self] {
                if Arc::get_mut(&mut tensor.storage).is_none() {
                    tensor.storage = Arc::new(Self::storage(Self::view(tensor).to_vec()));
                }
                Self::elements_mut(Arc::get_mut(&mut tensor.storage).expect("it was copied above"))
            }
            fn tensor(dtype: DType, shape: &[usize], values: Vec<Self>) -> Tensor {
                debug_assert!(
                    dtype.storage_class() == Class::$variant
                        && shape.iter().product::<usize>() == values.len()
                );
                Tensor {
                    dtype,
                    shape: Shape::from_slice(shape),
                    storage: Arc::new(Storage::$variant(values)),
                }
            }
            #[inline]
            fn from_f64(value: f64) -> Self {
                $from_f64(value)
            }
            #[inline]
            fn from_i64(value: i64) -> Self {
                $from_i64(value)
            }
            #[inline]
            fn convert<T: Stored>(self) -> T {
                T::$convert(self.into())
            }
        }

        impl sealed::Convert for $type {
            type Wide = Self;
            fn widen(values: Vec<Self>) -> Vec<Self> {
                values
            }
            fn try_widen(values: Vec<Self>) -> Result<Vec<Self>> {
                Ok(values)
            }
            fn narrow(value: Self) -> Self {
                value
            }
            fn borrow(values: &[Self]) -> Option<&[Self]> {
                Some(values)
            }
        }
    };
}

stored!(f32, Single, |v| v as f32, |v| v as f32, from_f64);
stored!(f64, Double, |v| v, |v| v as f64, from_f64);
stored!(i64, Integer, |v| v as i64, |v| v, from_i64);
stored!(bool, Boolean, |v| v != 0.0, |v| v != 0, from_i64);

macro_rules! widened {
    ($($type:ty as $wide:ty: $narrow:expr),*) => {$(
        impl sealed::Convert for $type {
            type Wide = $wide;
            fn widen(values: Vec<Self>) -> Vec<$wide> {
                values.into_iter().map(Into::into).collect()
            }
            fn try_widen(values: Vec<Self>) -> Result<Vec<$wide>> {
                allocate::collected(values.into_iter().map(Into::into))
            }
            fn narrow(value: $wide) -> Self {
                $narrow(value)
            }
            fn borrow(_: &[$wide]) -> Option<&[Self]> {
                None
            }
        }
    )*};
}

widened!(f16 as f32: f16::from_f32, u8 as i64: |v| v as u8, i8 as i64: |v| v as i8);
widened!(i16 as i64: |v| v as i16, i32 as i64: |v| v as i32);

macro_rules! elements {
    ($($type:ty: $dtype:ident),*) => {$(impl Element for $type { const DTYPE: DType = DType::$dtype; })*};
}

elements!(f16: F16, f32: F32, f64: F64, u8: U8, i8: I8, i16: I16, i32: I32, i64: I64, bool: Bool);

/// Evaluates `$body` with `$T` naming the [`Stored`] type of a [`DType`].
#[macro_export]
macro_rules! with_stored {
    ($dtype:expr, $T:ident => $body:expr) => {
        match $crate::internal::DTypeInternals::storage_class($dtype) {
            $crate::Class::Single => $crate::with_stored!(@as f32, $T, $body),
            $crate::Class::Double => $crate::with_stored!(@as f64, $T, $body),
            $crate::Class::Integer => $crate::with_stored!(@as i64, $T, $body),
            $crate::Class::Boolean => $crate::with_stored!(@as bool, $T, $body),
        }
    };
    (@as $type:ty, $T:ident, $body:expr) => {{
        type $T = $type;
        $body
    }};
}

impl Tensor {
    /// A tensor with the given elements in row-major order. Fails unless they fill the shape exactly.
    pub fn new<T: Element>(shape: impl AsRef<[usize]>, values: Vec<T>) -> Result<Self> {
        let shape = shape.as_ref();
        let len = checked_len(T::DTYPE, shape, MAX_TENSOR_BYTES)?;
        ensure!(
            len == values.len(),
            Invalid,
            "shape {shape:?} needs {len} elements, found {}",
            values.len()
        );
        Ok(Stored::tensor(T::DTYPE, shape, T::try_widen(values)?))
    }

    /// A tensor with no axes and one element.
    pub fn scalar<T: Element>(value: T) -> Self {
        Stored::tensor(T::DTYPE, &[], T::widen(vec![value]))
    }

    /// A tensor of zeros. Fails if it would be larger than the limit on tensors, or than the free memory.
    pub fn zeros(dtype: DType, shape: impl AsRef<[usize]>) -> Result<Self> {
        let len = checked_len(dtype, shape.as_ref(), MAX_TENSOR_BYTES)?;
        Ok(with_stored!(dtype, T => T::tensor(dtype, shape.as_ref(), allocate::zeroed(len)?)))
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether some axis has size 0.
    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// Borrows the elements of a float32, float64, int64 or bool tensor as exactly that type.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        ensure!(
            self.dtype == T::DTYPE,
            Invalid,
            "expected a {} tensor, found {}",
            T::DTYPE,
            self.dtype
        );
        T::borrow(Stored::view(self))
            .ok_or_else(|| error!(Unsupported, "read a {} tensor with `to_vec`", self.dtype))
    }

    /// Copies the elements, converting them as [`cast`](Self::cast) does.
    ///
    /// # Panics
    ///
    /// If there is no memory for the copy.
    pub fn to_vec<T: Element>(&self) -> Vec<T> {
        self.try_to_vec().unwrap_or_else(|error| panic!("{error}"))
    }

    /// Converts the elements: floats are truncated to integers, integers wrap, and anything but zero is true.
    ///
    /// # Panics
    ///
    /// If the elements must be copied, and there is no memory for that.
    #[must_use]
    pub fn cast(&self, dtype: DType) -> Self {
        try_cast(self, dtype).unwrap_or_else(|error| panic!("{error}"))
    }

    /// Rounds or wraps elements that are held in a wider type than their own.
    fn round_to_dtype(&mut self) {
        let dtype = self.dtype;
        if dtype == DType::F16 {
            f32::view_mut(self)
                .iter_mut()
                .for_each(|value| *value = f16::from_f32(*value).into());
        } else if dtype.is_integer() && dtype != DType::I64 {
            i64::view_mut(self)
                .iter_mut()
                .for_each(|value| *value = dtype.wrapped(*value));
        }
    }

    /// The same elements in another shape, without a copy.
    pub fn reshape(&self, shape: impl AsRef<[usize]>) -> Result<Self> {
        let shape = shape.as_ref();
        let len = checked_len(self.dtype, shape, u64::MAX)?;
        ensure!(
            len == self.len(),
            Invalid,
            "cannot reshape {:?} to {shape:?}",
            self.shape()
        );
        Ok(Self {
            dtype: self.dtype,
            shape: Shape::from_slice(shape),
            storage: self.storage.clone(),
        })
    }
}

/// [`Tensor::cast`], with an error if there is no memory for the copy.
pub fn try_cast(tensor: &Tensor, dtype: DType) -> Result<Tensor> {
    let is_same_class = dtype.storage_class() == tensor.dtype.storage_class();
    let fills_its_storage = dtype.file_bytes() == dtype.storage_class().bytes();
    // Arithmetic leaves float16 unrounded, but keeps integers within their type.
    let fits_already = dtype == tensor.dtype && dtype != DType::F16;
    if is_same_class && fills_its_storage || fits_already {
        return Ok(Tensor {
            dtype,
            ..tensor.clone()
        });
    }
    let mut copy =
        with_stored!(dtype, T => T::tensor(dtype, &tensor.shape, tensor.try_to_vec::<T>()?));
    copy.round_to_dtype();
    Ok(copy)
}

/// What Unspool's crates know about a tensor's storage.
pub trait TensorInternals {
    /// The one element of an integer or boolean tensor.
    fn single_integer(&self) -> Option<i64>;
    /// Equal for tensors that share their elements.
    fn storage_address(&self) -> usize;
    /// The host memory that the elements take.
    fn host_bytes(&self) -> u64;
    /// [`Tensor::to_vec`], with an error if there is no memory for the copy.
    fn try_to_vec<T: Element>(&self) -> Result<Vec<T>>;
}

impl TensorInternals for Tensor {
    fn single_integer(&self) -> Option<i64> {
        match &*self.storage {
            Storage::Integer(values) if values.len() == 1 => Some(values[0]),
            Storage::Boolean(values) if values.len() == 1 => Some(values[0].into()),
            _ => None,
        }
    }

    fn storage_address(&self) -> usize {
        Arc::as_ptr(&self.storage) as usize
    }

    fn host_bytes(&self) -> u64 {
        (self.len() * self.dtype.storage_class().bytes()) as u64
    }

    fn try_to_vec<T: Element>(&self) -> Result<Vec<T>> {
        // A copy is no reason to keep narrow elements wide as well.
        if let Some(narrow) = self.storage.as_narrow() {
            return allocate::collected(narrow.values().map(|value| T::narrow(value.convert())));
        }
        with_stored!(self.dtype, S => {
            allocate::collected(S::view(self).iter().map(|value| T::narrow(value.convert())))
        })
    }
}

impl Storage {
    /// The elements of a tensor.
    pub fn of(tensor: &Tensor) -> &Arc<Self> {
        &tensor.storage
    }

    /// A tensor of all these elements, which must fit the type and the shape.
    pub fn tensor(storage: Arc<Self>, dtype: DType, shape: &[usize]) -> Tensor {
        debug_assert_eq!(shape.iter().product::<usize>(), storage.len());
        Tensor {
            dtype,
            shape: Shape::from_slice(shape),
            storage,
        }
    }
}

impl<T: Element> From<Vec<T>> for Tensor {
    /// A tensor with one axis.
    fn from(values: Vec<T>) -> Self {
        Stored::tensor(T::DTYPE, &[values.len()], T::widen(values))
    }
}

impl<T: Element> From<&[T]> for Tensor {
    /// A tensor with one axis.
    fn from(values: &[T]) -> Self {
        values.to_vec().into()
    }
}

impl<T: Element, const N: usize> From<[T; N]> for Tensor {
    /// A tensor with one axis.
    fn from(values: [T; N]) -> Self {
        values.to_vec().into()
    }
}

impl<T: Element> FromIterator<T> for Tensor {
    /// A tensor with one axis.
    fn from_iter<I: IntoIterator<Item = T>>(values: I) -> Self {
        Vec::from_iter(values).into()
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 16;
        write!(f, "{}{:?} ", self.dtype, self.shape())?;
        with_stored!(self.dtype, T => write!(f, "{:?}", &T::view(self)[..self.len().min(SHOWN)]))?;
        f.write_str(if self.len() > SHOWN { "..." } else { "" })
    }
}
