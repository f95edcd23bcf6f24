//! Reading the files that users bring, and replacing files without ever leaving half of one.

use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;
use unspool_ir::limits::MAX_FILE_BYTES;
use unspool_ir::{Error, Result, allocate, bail, ensure};

use crate::unfinished::Unfinished;

/// The copies are for tied weights, which safetensors refuses, and for views.
const PICKLE: &str = "this is a PyTorch checkpoint: a pickle, which can run code when it is read. \
    Convert it in Python: import torch, safetensors.torch; \
    d = torch.load(path, map_location=\"cpu\", weights_only=True); d = d.get(\"state_dict\", d); \
    safetensors.torch.save_file({k: v.clone().contiguous() for k, v in d.items() if torch.is_tensor(v)}, \"model.safetensors\")";

/// Whether a file starts as `torch.save` starts one, whatever it is called.
fn is_pickle(start: &[u8]) -> bool {
    /// A pickle of PyTorch's magic number.
    const OLD_FORMAT: &[u8] = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
    // The newer format is a zip archive, whose first header has the name of `data.pkl`.
    let first_name = || {
        let length = u16::from_le_bytes(*start.get(26..)?.first_chunk()?);
        start.get(30..30 + usize::from(length))
    };
    start.starts_with(OLD_FORMAT)
        || start.starts_with(b"PK\x03\x04")
            && first_name().is_some_and(|name| name.ends_with(b"/data.pkl"))
}

/// A file that is open for reading.
pub(crate) struct Opened {
    pub reader: BufReader<File>,
    /// In bytes. A pipe has none, and cannot seek.
    pub size: Option<u64>,
}

impl Opened {
    fn new(path: &Path) -> Result<Self> {
        if has_extension(path, &["pt", "pth", "ckpt"]) {
            bail!(Unsupported, "{PICKLE}");
        }
        let file = File::open(path)?;
        let metadata = file.metadata()?;
        let size = metadata.len();
        ensure!(
            size <= MAX_FILE_BYTES,
            Limit,
            "a file of {size} bytes exceeds the limit of {MAX_FILE_BYTES}"
        );
        let mut reader = BufReader::new(file);
        ensure!(
            !reader.fill_buf()?.starts_with(b"version https://git-lfs"),
            Damaged,
            "this is a Git LFS pointer, not the file itself; fetch that with `git lfs pull`"
        );
        ensure!(!is_pickle(reader.fill_buf()?), Unsupported, "{PICKLE}");
        Ok(Self {
            reader,
            size: metadata.is_file().then_some(size),
        })
    }

    pub fn into_bytes(self) -> Result<Vec<u8>> {
        let mut bytes = allocate::room_for(self.size.unwrap_or(0) as usize)?;
        self.reader.take(MAX_FILE_BYTES).read_to_end(&mut bytes)?;
        Ok(bytes)
    }
}

/// Opens a file for `read`. Errors name it.
pub(crate) fn open<T>(path: &Path, read: impl FnOnce(Opened) -> Result<T>) -> Result<T> {
    Opened::new(path)
        .and_then(read)
        .map_err(|error| error.within(path.display()))
}

/// Reads a whole file and parses it. Errors name it.
pub(crate) fn parse<T>(path: &Path, parse: impl FnOnce(Vec<u8>) -> Result<T>) -> Result<T> {
    open(path, |file| parse(file.into_bytes()?))
}

/// The files that hold an ONNX model's external data.
#[cfg(feature = "cli")]
pub fn data_files(model: &Path) -> Result<Vec<PathBuf>> {
    let locations = parse(model, |bytes| Ok(unspool_onnx_decode::data_files(bytes)))?;
    Ok(locations
        .iter()
        .map(|location| folder_of(model).join(location))
        .collect())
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

/// A new file beside the one whose place it will take.
struct Replacement {
    file: Unfinished<NamedTempFile>,
    target: PathBuf,
}

impl Replacement {
    /// `None` for a device or a pipe, which cannot be replaced.
    fn new(path: &Path) -> Result<Option<Self>> {
        let existing = match path.metadata() {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => None,
            existing => Some(existing?),
        };
        let names_folder = path.to_string_lossy().ends_with(std::path::is_separator);
        ensure!(
            !names_folder && !path.is_dir(),
            Io,
            "expected a file, found a folder"
        );
        let mut target = path.to_path_buf();
        if let Some(existing) = &existing {
            if !existing.is_file() {
                return Ok(None);
            }
            // A rename asks only the folder's permission, so the file's is checked here.
            ensure!(!existing.permissions().readonly(), Io, "it is read-only");
            File::options().write(true).open(path)?;
            // A link keeps pointing to the file.
            target = path.canonicalize()?;
        }
        let create = |path: &Path| File::create_new(path);
        let file =
            Unfinished::new(|| tempfile::Builder::new().make_in(folder_of(&target), create))?;
        if let Some(existing) = existing {
            file.as_file().set_permissions(existing.permissions())?;
        }
        Ok(Some(Self { file, target }))
    }
}

fn cannot_write(path: &Path) -> impl Fn(Error) -> Error {
    move |error| error.within(format_args!("cannot write {}", path.display()))
}

/// Fails as writing to `path` would begin to fail, and changes nothing.
#[cfg(feature = "cli")]
pub fn check_writable(path: &Path) -> Result<()> {
    Replacement::new(path).map(drop).map_err(cannot_write(path))
}

/// A file that is whole, and has not yet taken its place.
pub(crate) struct Written(Option<Replacement>);

/// Writes beside `path`, or directly to a device or a pipe.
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
        let Some(replacement) = Replacement::new(path)? else {
            return Ok((Written(None), fill(&File::create(path)?)?));
        };
        let result = fill(replacement.file.as_file())?;
        replacement.file.as_file().sync_all()?;
        Ok((Written(Some(replacement)), result))
    };
    attempt().map_err(cannot_write(path))
}

impl Written {
    pub fn commit(self) -> Result<()> {
        let Some(Replacement { file, target }) = self.0 else {
            return Ok(());
        };
        file.finish(|file| file.persist(&target).map_err(|failure| failure.error))
            .map(drop)
            .map_err(|cause| cannot_write(&target)(cause.into()))
    }
}

/// Writes a file atomically.
pub(crate) fn replace(path: &Path, bytes: &[u8]) -> Result<()> {
    write(path, |file| Ok(file.write_all(bytes)?))?.0.commit()
}
