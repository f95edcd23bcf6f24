//! Quantised weights, held as one byte each.
//!
//! To the graph they are ordinary integer or float32 constants, so no pass has to know of them.
//! Whoever asks for their elements gets a wide copy, which is made once. Folding keeps them narrow
//! through the steps that dequantise them, and a back end that packs the bytes never asks.

use std::sync::{Arc, OnceLock};

use crate::limits::{MAX_TENSOR_BYTES, checked_len};
use crate::{Binary, Class, DType, Layout, Op, Result, Storage, Stored, Tensor, allocate, ensure};

/// The fewest elements for each scale or zero point. With fewer, little would be saved.
const MIN_RUN: usize = 8;

/// A number for each element of a tensor: each of `values` `run` times, over and over.
#[derive(Clone, PartialEq)]
pub struct Periodic {
    values: Vec<f32>,
    run: usize,
}

impl Periodic {
    fn uniform(value: f32) -> Self {
        Self {
            values: vec![value],
            run: 1,
        }
    }

    /// The float32 `numbers` broadcast to `shape`, if the axes on which they differ are neighbours.
    fn broadcast(numbers: &Tensor, shape: &[usize]) -> Option<Self> {
        let count: usize = shape.iter().product();
        if numbers.dtype() != DType::F32 || numbers.len() * MIN_RUN > count {
            return None;
        }
        let own = numbers.shape();
        let met = &shape[shape.len().checked_sub(own.len())?..];
        let first = own.iter().position(|&size| size != 1).unwrap_or(0);
        let end = own
            .iter()
            .rposition(|&size| size != 1)
            .map_or(0, |last| last + 1);
        (own[first..end] == met[first..end]).then(|| Self {
            values: numbers.to_vec(),
            run: met[end..].iter().product(),
        })
    }

    /// The number at a row-major position.
    pub fn at(&self, position: usize) -> f32 {
        self.values[position / self.run % self.values.len()]
    }

    /// The number, if there is only one.
    pub fn only(&self) -> Option<f32> {
        (self.values.len() == 1).then(|| self.values[0])
    }

    fn map(&self, function: impl Fn(f32) -> f32) -> Self {
        Self {
            values: self.values.iter().copied().map(function).collect(),
            run: self.run,
        }
    }

    fn is_constant_along(&self, stride: usize, size: usize) -> bool {
        self.only().is_some()
            || self.run.is_multiple_of(stride * size)
            || stride.is_multiple_of(self.run * self.values.len())
    }

    /// The same numbers for the elements in the order of `view`, if they follow one of its axes.
    fn reordered(&self, view: &Layout) -> Option<Self> {
        if self.only().is_some() {
            return Some(self.clone());
        }
        let mut axes = view.shape.iter().zip(&view.strides);
        let axis = axes.position(|(&size, &stride)| {
            size == self.values.len() && stride == self.run as isize
        })?;
        Some(Self {
            values: self.values.clone(),
            run: view.shape[axis + 1..].iter().product(),
        })
    }
}

/// Elements that are each `(code - zero point) * scale`. A zero point is a whole number from 0 to 255.
pub struct Narrow {
    class: Class,
    codes: Arc<Vec<u8>>,
    zero_points: Periodic,
    scales: Periodic,
    wide: OnceLock<Storage>,
}

impl Narrow {
    /// A tensor of uint8 or int8 from its bytes in a file, which must not be empty.
    pub fn from_file_bytes(dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<Tensor> {
        let count = checked_len(dtype, shape, MAX_TENSOR_BYTES)?;
        ensure!(
            bytes.len() == count,
            Damaged,
            "{dtype}{shape:?} needs {count} bytes, found {}",
            bytes.len()
        );
        let zero_point: u8 = if dtype == DType::I8 { 128 } else { 0 };
        let narrow = Self {
            class: Class::Integer,
            codes: Arc::new(allocate::collected(
                bytes.iter().map(|byte| byte.wrapping_add(zero_point)),
            )?),
            zero_points: Periodic::uniform(zero_point.into()),
            scales: Periodic::uniform(1.0),
            wide: OnceLock::new(),
        };
        Ok(narrow.tensor(dtype, shape))
    }

    /// The elements of a tensor, if they are narrow.
    pub fn of(tensor: &Tensor) -> Option<&Self> {
        Storage::of(tensor).as_narrow()
    }

    /// One for each element.
    pub fn codes(&self) -> &[u8] {
        &self.codes
    }

    /// The codes that stand for 0.
    pub fn zero_points(&self) -> &Periodic {
        &self.zero_points
    }

    /// What a step of a code is worth.
    pub fn scales(&self) -> &Periodic {
        &self.scales
    }

    /// Whether elements that differ only on an axis of this stride and size share their scale and zero point.
    pub fn is_uniform_along(&self, stride: usize, size: usize) -> bool {
        self.scales.is_constant_along(stride, size)
            && self.zero_points.is_constant_along(stride, size)
    }

    /// Whether the two are made of the same numbers.
    pub fn is_same(&self, other: &Self) -> bool {
        self.scales == other.scales
            && self.zero_points == other.zero_points
            && self.codes == other.codes
    }

    /// How the elements are held once they are wide.
    pub(crate) fn class(&self) -> Class {
        self.class
    }

    /// The elements, without keeping a wide copy.
    pub(crate) fn values(&self) -> impl ExactSizeIterator<Item = f32> {
        let codes = self.codes.iter().enumerate();
        codes.map(|(at, &code)| (f32::from(code) - self.zero_points.at(at)) * self.scales.at(at))
    }

    pub(crate) fn widened(&self) -> Storage {
        match self.class {
            Class::Integer => i64::storage(self.values().map(|value| value as i64).collect()),
            _ => f32::storage(self.values().collect()),
        }
    }

    pub(crate) fn wide(&self) -> &Storage {
        self.wide.get_or_init(|| self.widened())
    }

    /// The same codes with the same meaning, to be changed.
    fn shared(&self) -> Self {
        Self {
            class: self.class,
            codes: self.codes.clone(),
            zero_points: self.zero_points.clone(),
            scales: self.scales.clone(),
            wide: OnceLock::new(),
        }
    }

    fn tensor(self, dtype: DType, shape: &[usize]) -> Tensor {
        Storage::tensor(Arc::new(Storage::Narrow(Box::new(self))), dtype, shape)
    }

    /// A narrow float32 tensor times a number, which goes into its scales. That may round differently.
    pub fn rescaled(tensor: &Tensor, factor: f32) -> Option<Tensor> {
        let narrow = Self::of(tensor).filter(|_| tensor.dtype() == DType::F32)?;
        let scales = narrow.scales.map(|scale| scale * factor);
        let is_usable = scales.values.iter().all(|scale| scale.is_normal());
        let rescaled = narrow.with_scales(scales).filter(|_| is_usable)?;
        Some(rescaled.tensor(DType::F32, tensor.shape()))
    }

    /// Exactly the result of an operator, if an operand is narrow and the result can be too.
    pub fn evaluate(op: &Op, operands: &[&Tensor]) -> Option<Tensor> {
        let at = operands.iter().position(|it| Self::of(it).is_some())?;
        let x = operands[at];
        let narrow = Self::of(x)?;
        // Once there is a scale, more arithmetic would round differently.
        let is_unscaled = narrow.scales.only() == Some(1.0);
        let other = || Periodic::broadcast(operands[1 - at], x.shape());
        let result = match op {
            Op::Cast(DType::F32) => Self {
                class: Class::Single,
                ..narrow.shared()
            },
            Op::Binary(Binary::Sub) if is_unscaled && at == 0 => narrow.minus(&other()?)?,
            Op::Binary(Binary::Mul) if is_unscaled => narrow.with_scales(other()?)?,
            Op::Transpose(order) => {
                let view = Layout::dense(x.shape()).permuted(order.iter().copied());
                return Some(narrow.reordered(&view)?.tensor(x.dtype(), &view.shape));
            }
            _ => return None,
        };
        Some(result.tensor(DType::F32, x.shape()))
    }

    /// With numbers subtracted, if they can go into the zero points.
    fn minus(&self, numbers: &Periodic) -> Option<Self> {
        let earlier = self.zero_points.only()?;
        let zero_points = numbers.map(|it| it + earlier);
        let is_whole = numbers.values.iter().all(|it| it.fract() == 0.0);
        let is_code = |it: &f32| (0.0..=255.0).contains(it);
        (is_whole && zero_points.values.iter().all(is_code)).then(|| Self {
            zero_points,
            ..self.shared()
        })
    }

    fn with_scales(&self, scales: Periodic) -> Option<Self> {
        let is_finite = scales.values.iter().all(|it| it.is_finite());
        is_finite.then(|| Self {
            scales,
            ..self.shared()
        })
    }

    /// With the elements in the order of `view`.
    fn reordered(&self, view: &Layout) -> Option<Self> {
        Some(Self {
            zero_points: self.zero_points.reordered(view)?,
            scales: self.scales.reordered(view)?,
            codes: Arc::new(view.collect(&self.codes)),
            ..self.shared()
        })
    }
}
