//! One array in NumPy's format, streamed between a file and a tensor's own memory.

use std::io::{BufReader, BufWriter, Read, Write};

use half::f16;
use npyz::{NpyFile, NpyHeader, Order, TypeChar, WriterBuilder};
use unspool_ir::limits::{MAX_TENSOR_BYTES, checked_len};
use unspool_ir::{DType, Layout, Result, Stored, Tensor, allocate, bail, error, with_stored};

/// Several times what an array of the highest rank needs.
const MAX_HEADER_BYTES: u64 = 1024;

/// The header of an array that is within the limits, and of a type that can be read.
pub(crate) struct Header {
    npy: NpyHeader,
    /// Of the tensor, which may be wider than the file's.
    dtype: DType,
    bytes_per_element: u64,
    shape: Vec<usize>,
}

impl Header {
    /// Reads no further than the header. `size` is that of the whole array, if it is known.
    pub fn read(file: impl Read, size: Option<u64>) -> Result<Self> {
        let mut start = file.take(MAX_HEADER_BYTES);
        let npy = NpyHeader::from_reader(&mut start)
            .map_err(|cause| error!(Damaged, "not an npy array: {cause}"))?;
        let npyz::DType::Plain(kind) = npy.dtype() else {
            bail!(Unsupported, "arrays of records are not supported")
        };
        let dtype = match (kind.type_char(), kind.size_field()) {
            (TypeChar::Bool, _) => DType::Bool,
            (TypeChar::Float, 2) => DType::F16,
            (TypeChar::Float, 4) => DType::F32,
            (TypeChar::Float, 8) => DType::F64,
            (TypeChar::Int, 1) => DType::I8,
            (TypeChar::Int, 2) => DType::I16,
            (TypeChar::Int, 4) => DType::I32,
            (TypeChar::Uint, 1) => DType::U8,
            (TypeChar::Int, 8) | (TypeChar::Uint, 2 | 4 | 8) => DType::I64,
            (TypeChar::Object, _) => bail!(
                Unsupported,
                "this is an object array, which holds pickles. Pad the sequences and save their lengths: \
                 np.savez(path, input=torch.nn.utils.rnn.pad_sequence(sequences), lengths=[len(s) for s in sequences])"
            ),
            _ => bail!(
                Unsupported,
                "expected floats, integers or booleans, found the type '{kind}'"
            ),
        };
        let sizes = npy.shape().iter();
        let shape: Vec<_> = sizes
            .map(|&size| size.try_into().unwrap_or(usize::MAX))
            .collect();
        let len = checked_len(dtype, &shape, MAX_TENSOR_BYTES)?;
        let bytes_per_element = kind.size_field();
        let needed = MAX_HEADER_BYTES - start.limit() + len as u64 * bytes_per_element;
        if let Some(size) = size.filter(|&size| size < needed) {
            bail!(
                Damaged,
                "the array is cut short: {dtype}{shape:?} needs {needed} bytes, found {size}"
            );
        }
        Ok(Self {
            npy,
            dtype,
            bytes_per_element,
            shape,
        })
    }

    /// Reads the elements that follow the header.
    pub fn read_tensor(self, file: impl Read) -> Result<Tensor> {
        let is_unsigned = matches!(self.npy.dtype(), npyz::DType::Plain(kind) if kind.type_char() == TypeChar::Uint);
        match (self.dtype, self.bytes_per_element) {
            (DType::Bool, _) => self.elements::<bool, bool>(file),
            (DType::F16, _) => self.elements::<f16, f32>(file),
            (DType::F32, _) => self.elements::<f32, f32>(file),
            (DType::F64, _) => self.elements::<f64, f64>(file),
            (DType::U8, _) => self.elements::<u8, i64>(file),
            (DType::I8, _) => self.elements::<i8, i64>(file),
            (DType::I16, _) => self.elements::<i16, i64>(file),
            (DType::I32, _) => self.elements::<i32, i64>(file),
            (_, 2) => self.elements::<u16, i64>(file),
            (_, 4) => self.elements::<u32, i64>(file),
            _ if is_unsigned => self.elements::<u64, i64>(file),
            _ => self.elements::<i64, i64>(file),
        }
    }

    /// The file holds `S`, and the tensor `T`.
    fn elements<S: npyz::Deserialize + TryInto<T>, T: Stored>(
        self,
        file: impl Read,
    ) -> Result<Tensor> {
        let is_fortran = self.npy.order() == Order::Fortran;
        let mut values = allocate::room_for(self.shape.iter().product())?;
        let elements = NpyFile::with_header(self.npy, BufReader::new(file)).data::<S>();
        for value in elements.map_err(|cause| error!(Unsupported, "{cause}"))? {
            let value = value
                .map_err(|cause| error!(Damaged, "the array is cut short or damaged: {cause}"))?;
            let value = value.try_into();
            values.push(value.map_err(|_| error!(Invalid, "an element does not fit in int64"))?);
        }
        if !is_fortran {
            return Ok(T::tensor(self.dtype, &self.shape, values));
        }
        let mut tensor = Tensor::zeros(self.dtype, &self.shape)?;
        let reversed: Vec<_> = self.shape.iter().copied().rev().collect();
        let columns = Layout::dense(&reversed).permuted((0..reversed.len()).rev());
        columns.copy(
            &values,
            &Layout::dense(&self.shape),
            T::view_mut(&mut tensor),
        );
        Ok(tensor)
    }
}

pub(crate) fn write(file: impl Write, tensor: &Tensor) -> std::io::Result<()> {
    match tensor.dtype() {
        DType::F16 => write_as(file, tensor, f16::from_f32),
        DType::U8 => write_as(file, tensor, |value: i64| value as u8),
        DType::I8 => write_as(file, tensor, |value: i64| value as i8),
        DType::I16 => write_as(file, tensor, |value: i64| value as i16),
        DType::I32 => write_as(file, tensor, |value: i64| value as i32),
        dtype => with_stored!(dtype, T => write_as(file, tensor, |value: T| value)),
    }
}

fn write_as<T: Stored, S: npyz::AutoSerialize>(
    file: impl Write,
    tensor: &Tensor,
    narrow: impl Fn(T) -> S,
) -> std::io::Result<()> {
    let shape: Vec<_> = tensor.shape().iter().map(|&size| size as u64).collect();
    let mut buffered = BufWriter::new(file);
    let mut writer = npyz::WriteOptions::new()
        .default_dtype()
        .shape(&shape)
        .writer(&mut buffered)
        .begin_nd()?;
    writer.extend(T::view(tensor).iter().copied().map(narrow))?;
    writer.finish()?;
    buffered.flush()
}
