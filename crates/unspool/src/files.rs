//! Reading the files that users bring, and replacing files without ever leaving half of one.

use std::fs::File;
use std::io::{BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;
use unspool_ir::limits::MAX_FILE_BYTES;
use unspool_ir::{Error, Result, bail, ensure};

/// Reads a file and parses it. Errors name it.
pub(crate) fn parse<T>(path: &Path, parse: impl FnOnce(Vec<u8>) -> Result<T>) -> Result<T> {
    read(path)
        .and_then(parse)
        .map_err(|error| error.within(path.display()))
}

fn read(path: &Path) -> Result<Vec<u8>> {
    if has_extension(path, &["pt", "pth", "ckpt"]) {
        bail!(
            Unsupported,
            "this is a PyTorch pickle, which can run code when it is read. Convert it in Python: \
             safetensors.torch.save_file(torch.load(path, weights_only=True), \"model.safetensors\")"
        );
    }
    let file = File::open(path)?;
    let size = file.metadata()?.len();
    ensure!(
        size <= MAX_FILE_BYTES,
        Limit,
        "a file of {size} bytes exceeds the limit of {MAX_FILE_BYTES}"
    );
    let mut bytes = Vec::with_capacity(size as usize);
    file.take(MAX_FILE_BYTES).read_to_end(&mut bytes)?;
    let is_pointer = bytes.starts_with(b"version https://git-lfs");
    ensure!(
        !is_pointer,
        Damaged,
        "this is a Git LFS pointer, not the file itself; fetch that with `git lfs pull`"
    );
    Ok(bytes)
}

pub(crate) fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    path.extension().is_some_and(|own| {
        extensions
            .iter()
            .any(|extension| own.eq_ignore_ascii_case(extension))
    })
}

pub(crate) fn folder_of(path: &Path) -> &Path {
    path.parent()
        .filter(|folder| !folder.as_os_str().is_empty())
        .unwrap_or(Path::new("."))
}

/// A file that is whole, and has not yet taken its place.
pub(crate) struct Written(Option<NamedTempFile>, PathBuf);

/// Writes beside `path`. A device or a pipe cannot be replaced, and is written directly.
pub(crate) fn write<T>(
    path: &Path,
    write: impl FnOnce(&mut BufWriter<&File>) -> Result<T>,
) -> Result<(Written, T)> {
    let fill = |file: &File| -> Result<T> {
        let mut buffered = BufWriter::new(file);
        let result = write(&mut buffered)?;
        buffered.flush()?;
        Ok(result)
    };
    let attempt = || {
        let existing = path.metadata().ok();
        if existing
            .as_ref()
            .is_some_and(|existing| !existing.is_file())
        {
            return Ok((Written(None, path.into()), fill(&File::create(path)?)?));
        }
        // A link keeps pointing to the file, and the file keeps its permissions.
        let target = if existing.is_some() {
            path.canonicalize()?
        } else {
            path.into()
        };
        let create = |path: &Path| File::create_new(path);
        let temporary = tempfile::Builder::new().make_in(folder_of(&target), create)?;
        existing
            .map(|existing| temporary.as_file().set_permissions(existing.permissions()))
            .transpose()?;
        let result = fill(temporary.as_file())?;
        temporary.as_file().sync_all()?;
        Ok((Written(Some(temporary), target), result))
    };
    attempt().map_err(|error: Error| error.within(format_args!("cannot write {}", path.display())))
}

impl Written {
    pub fn commit(self) -> Result<()> {
        let persisted = self.0.map(|file| file.persist(&self.1)).transpose();
        persisted.map(drop).map_err(|failure| {
            Error::from(failure.error).within(format_args!("cannot write {}", self.1.display()))
        })
    }
}

/// Writes a file atomically.
pub(crate) fn replace(path: &Path, bytes: &[u8]) -> Result<()> {
    write(path, |file| Ok(file.write_all(bytes)?))?.0.commit()
}
