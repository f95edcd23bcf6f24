//! Tensors in files: those of NumPy, and of ONNX tests.
//!
//! Arrays may have either byte order, and C or Fortran order. Unsigned integers of 16 bits and more
//! are read as int64. A file's headers are all checked before any of its data is read.

use std::io::{Cursor, Read, Seek, Write};
use std::path::Path;

use unspool_ir::internal::TensorInternals;
use unspool_ir::limits::MAX_FILE_BYTES;
use unspool_ir::{Error, Result, Tensor, ensure, error};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use crate::files::npy::{self, Header};
use crate::{NamedTensors, files};

/// Reads an `.npy` file.
pub fn read_npy(path: impl AsRef<Path>) -> Result<Tensor> {
    files::open(path.as_ref(), |mut file| {
        Header::read(&mut file.reader, file.size)?.read_tensor(file.reader)
    })
}

/// Reads the arrays of an `.npz` file, with their names.
pub fn read_npz(path: impl AsRef<Path>) -> Result<NamedTensors> {
    files::open(path.as_ref(), |file| match file.size {
        Some(_) => read_archive(file.reader),
        // A zip file's index is at its end, and a pipe cannot go back.
        None => read_archive(Cursor::new(file.into_bytes()?)),
    })
}

fn damaged(cause: zip::result::ZipError) -> Error {
    error!(Damaged, "not a whole npz file: {cause}")
}

fn read_archive(file: impl Read + Seek) -> Result<NamedTensors> {
    let mut archive = ZipArchive::new(file).map_err(damaged)?;
    let size = archive.decompressed_size().unwrap_or(0);
    ensure!(
        size <= MAX_FILE_BYTES.into(),
        Limit,
        "arrays of {size} bytes exceed the limit of {MAX_FILE_BYTES}"
    );
    each_array(&mut archive, |_, _| Ok(()))?;
    each_array(&mut archive, |header, data| {
        let tensor = header.read_tensor(&mut *data)?;
        // The checksum is compared when the end is reached.
        Ok(data.read(&mut [0]).map(|_| tensor)?)
    })
}

/// Calls `read` with each array's header, and what follows that.
fn each_array<T>(
    archive: &mut ZipArchive<impl Read + Seek>,
    read: impl Fn(Header, &mut dyn Read) -> Result<T>,
) -> Result<NamedTensors<T>> {
    let count = archive.len();
    let array = |index| {
        let mut file = archive.by_index(index).map_err(damaged)?;
        let name = String::from_utf8_lossy(file.name_raw()).into_owned();
        let name = name.strip_suffix(".npy").unwrap_or(&name).to_string();
        let size = file.size();
        let value = Header::read(&mut file, Some(size))
            .and_then(|header| read(header, &mut file))
            .map_err(|error| error.within(format_args!("array '{name}'")))?;
        Ok((name, value))
    };
    (0..count).map(array).collect()
}

/// Writes an `.npz` file. An existing file is replaced only when the new one is whole.
pub fn write_npz<'a>(
    path: impl AsRef<Path>,
    arrays: impl IntoIterator<Item = (&'a str, &'a Tensor)>,
) -> Result<()> {
    let (written, ()) = files::write(path.as_ref(), |file| {
        if file.get_ref().metadata()?.is_file() {
            Ok(write_archive(ZipWriter::new(file), arrays)?)
        } else {
            Ok(write_archive(ZipWriter::new_stream(file), arrays)?)
        }
    })?;
    written.commit()
}

fn write_archive<'a>(
    archive: ZipWriter<impl Write + Seek>,
    arrays: impl IntoIterator<Item = (&'a str, &'a Tensor)>,
) -> std::io::Result<()> {
    // Dropped after a failed write, it would try to finish the file and complain on stderr. All
    // that it owns is the list of names.
    let mut archive = std::mem::ManuallyDrop::new(archive);
    for (name, tensor) in arrays {
        let options = SimpleFileOptions::default()
            .compression_method(CompressionMethod::Stored)
            .large_file(tensor.host_bytes() >= 1 << 31);
        archive.start_file(format!("{name}.npy"), options)?;
        npy::write(&mut *archive, tensor)?;
    }
    std::mem::ManuallyDrop::into_inner(archive).finish()?;
    Ok(())
}

/// Reads one tensor, and its name, from a `.pb` file of ONNX's test layout.
pub fn read_onnx_tensor(path: impl AsRef<Path>) -> Result<(String, Tensor)> {
    files::parse(path.as_ref(), unspool_onnx_decode::decode_tensor)
}
