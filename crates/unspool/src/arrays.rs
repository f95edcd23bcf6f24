//! Tensors in files: those of NumPy, and of ONNX tests.
//!
//! Arrays may have either byte order, and C or Fortran order. Unsigned integers of 16 bits and more are read as
//! int64.

use std::io::{Cursor, Read, Write};
use std::path::Path;

use half::f16;
use npyz::{NpyFile, NpyHeader, Order, TypeChar, WriterBuilder};
use unspool_cpu::Layout;
use unspool_ir::limits::{MAX_FILE_BYTES, MAX_TENSOR_BYTES, checked_len};
use unspool_ir::{DType, Element, Result, Tensor, bail, ensure, error, with_element};

use crate::{NamedTensors, files};

/// Several times what an array of the highest rank needs.
const MAX_HEADER_BYTES: u64 = 1024;

/// Reads an `.npy` file.
pub fn read_npy(path: impl AsRef<Path>) -> Result<Tensor> {
    files::parse(path.as_ref(), |bytes| array(&bytes[..]))
}

/// Reads the arrays of an `.npz` file, with their names.
pub fn read_npz(path: impl AsRef<Path>) -> Result<NamedTensors> {
    files::parse(path.as_ref(), |bytes| {
        let damaged = |cause| error!(Damaged, "not a whole npz file: {cause}");
        let mut archive = zip::ZipArchive::new(Cursor::new(bytes)).map_err(damaged)?;
        let size = archive.decompressed_size().unwrap_or(0);
        ensure!(
            size <= MAX_FILE_BYTES.into(),
            Limit,
            "arrays of {size} bytes exceed the limit of {MAX_FILE_BYTES}"
        );
        let count = archive.len();
        let entry = |index| {
            let mut file = archive.by_index(index).map_err(damaged)?;
            let name = String::from_utf8_lossy(file.name_raw()).into_owned();
            let name = name.strip_suffix(".npy").unwrap_or(&name).to_string();
            // The checksum is compared when the end is reached.
            let tensor =
                array(&mut file).and_then(|tensor| Ok(file.read(&mut [0]).map(|_| tensor)?));
            Ok((
                name.clone(),
                tensor.map_err(|error| error.within(format_args!("array '{name}'")))?,
            ))
        };
        (0..count).map(entry).collect()
    })
}

/// Writes an `.npz` file. An existing file is replaced only when the new one is whole.
pub fn write_npz<'a>(
    path: impl AsRef<Path>,
    arrays: impl IntoIterator<Item = (&'a str, &'a Tensor)>,
) -> Result<()> {
    let (written, ()) = files::write(path.as_ref(), |file| {
        // In memory first, because a zip file is written with seeks and the target may be a pipe.
        let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
        for (name, tensor) in arrays {
            let stored = zip::write::SimpleFileOptions::default()
                .compression_method(zip::CompressionMethod::Stored);
            let options = stored.large_file(tensor.bytes() >= 1 << 31);
            archive
                .start_file(format!("{name}.npy"), options)
                .map_err(std::io::Error::from)?;
            with_element!(tensor.dtype(), T => write_array::<T>(&mut archive, tensor), write_array::<bool>(&mut archive, tensor))?;
        }
        Ok(file.write_all(archive.finish().map_err(std::io::Error::from)?.get_ref())?)
    })?;
    written.commit()
}

fn write_array<T: Element + npyz::AutoSerialize>(
    file: impl Write,
    tensor: &Tensor,
) -> std::io::Result<()> {
    let shape: Vec<_> = tensor.shape().iter().map(|&size| size as u64).collect();
    let mut buffered = std::io::BufWriter::new(file);
    let mut writer = npyz::WriteOptions::new()
        .default_dtype()
        .shape(&shape)
        .writer(&mut buffered)
        .begin_nd()?;
    writer.extend(tensor.to_vec::<T>())?;
    writer.finish()?;
    buffered.flush()
}

fn array(mut file: impl Read) -> Result<Tensor> {
    let header = NpyHeader::from_reader(file.by_ref().take(MAX_HEADER_BYTES));
    let header = header.map_err(|cause| error!(Damaged, "not an npy array: {cause}"))?;
    let npyz::DType::Plain(kind) = header.dtype() else {
        bail!(Unsupported, "arrays of records are not supported")
    };
    ensure!(
        kind.type_char() != TypeChar::Object,
        Unsupported,
        "this is an object array, which holds pickles. Pad the sequences and save their lengths: \
         np.savez(path, input=torch.nn.utils.rnn.pad_sequence(sequences), lengths=[len(s) for s in sequences])"
    );
    let mut shape: Vec<_> = header
        .shape()
        .iter()
        .map(|&size| usize::try_from(size).unwrap_or(usize::MAX))
        .collect();
    checked_len(DType::F32, &shape, MAX_TENSOR_BYTES)?;
    let is_fortran = header.order() == Order::Fortran;
    if is_fortran {
        shape.reverse();
    }
    let array = NpyFile::with_header(header, std::io::BufReader::new(file));
    let tensor = match (kind.type_char(), kind.size_field()) {
        (TypeChar::Bool, _) => elements(array, &shape, Some::<bool>),
        (TypeChar::Float, 2) => elements(array, &shape, Some::<f16>),
        (TypeChar::Float, 4) => elements(array, &shape, Some::<f32>),
        (TypeChar::Float, 8) => elements(array, &shape, Some::<f64>),
        (TypeChar::Int, 1) => elements(array, &shape, Some::<i8>),
        (TypeChar::Int, 2) => elements(array, &shape, Some::<i16>),
        (TypeChar::Int, 4) => elements(array, &shape, Some::<i32>),
        (TypeChar::Int, 8) => elements(array, &shape, Some::<i64>),
        (TypeChar::Uint, 1) => elements(array, &shape, Some::<u8>),
        (TypeChar::Uint, 2) => elements(array, &shape, |value: u16| Some(i64::from(value))),
        (TypeChar::Uint, 4) => elements(array, &shape, |value: u32| Some(i64::from(value))),
        (TypeChar::Uint, 8) => elements(array, &shape, |value: u64| i64::try_from(value).ok()),
        _ => bail!(
            Unsupported,
            "expected floats, integers or booleans, found the type '{kind}'"
        ),
    }?;
    Ok(if is_fortran {
        Layout::dense(&shape)
            .permuted((0..shape.len()).rev())
            .read(&tensor)
    } else {
        tensor
    })
}

/// Memory grows with what the file really holds, not with what its header claims.
fn elements<S: npyz::Deserialize, T: Element>(
    array: NpyFile<impl Read>,
    shape: &[usize],
    convert: fn(S) -> Option<T>,
) -> Result<Tensor> {
    let mut values = Vec::new();
    for value in array
        .data::<S>()
        .map_err(|cause| error!(Unsupported, "{cause}"))?
    {
        let value =
            value.map_err(|cause| error!(Damaged, "the array is cut short or damaged: {cause}"))?;
        values.push(
            convert(value).ok_or_else(|| error!(Invalid, "an element does not fit in int64"))?,
        );
    }
    Tensor::new(shape, values)
}

/// Reads one tensor, and its name, from a `.pb` file of ONNX's test layout.
pub fn read_onnx_tensor(path: impl AsRef<Path>) -> Result<(String, Tensor)> {
    files::parse(path.as_ref(), unspool_onnx_decode::decode_tensor)
}
