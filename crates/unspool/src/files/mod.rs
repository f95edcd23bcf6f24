//! Opens the files that users bring, and says what one is if it only looks like a model.

pub(crate) mod npy;
mod replace;
pub(crate) mod unfinished;

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use unspool_ir::limits::MAX_FILE_BYTES;
use unspool_ir::{Result, allocate, bail, ensure};

#[cfg(feature = "cli")]
pub(crate) use replace::check_writable;
pub(crate) use replace::{replace, write};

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

/// Fails if a file that starts like this is one that users take for a model, and Unspool cannot read.
pub(crate) fn refuse_lookalikes(start: &[u8]) -> Result<()> {
    ensure!(
        !start.starts_with(b"version https://git-lfs"),
        Damaged,
        "this is a Git LFS pointer, not the file itself; fetch that with `git lfs pull`"
    );
    ensure!(!is_pickle(start), Unsupported, "{PICKLE}");
    Ok(())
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
        refuse_lookalikes(reader.fill_buf()?)?;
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
pub fn data_files(model: &Path) -> Result<Vec<std::path::PathBuf>> {
    let locations = parse(model, |bytes| Ok(unspool_onnx_decode::data_files(bytes)))?;
    Ok(locations
        .iter()
        .map(|location| folder_of(model).join(location))
        .collect())
}

pub(crate) fn is_safetensors(path: &Path) -> bool {
    has_extension(path, &["safetensors"])
}

fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    let own = path.extension().unwrap_or_default();
    extensions.iter().any(|it| own.eq_ignore_ascii_case(it))
}

fn folder_of(path: &Path) -> &Path {
    path.parent()
        .filter(|folder| !folder.as_os_str().is_empty())
        .unwrap_or(Path::new("."))
}
