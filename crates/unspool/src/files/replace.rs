//! Replaces files without ever leaving half of one.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;
use unspool_ir::{Error, Result, ensure};

use super::folder_of;
use super::unfinished::Unfinished;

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
