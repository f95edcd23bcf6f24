//! The temporary files and folders that exist now, so that a process that is being interrupted
//! can remove them: it runs no destructors.

use std::io;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

static PATHS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

fn paths() -> MutexGuard<'static, Vec<PathBuf>> {
    PATHS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Keeps a path on the list.
struct Listed(PathBuf);

impl Drop for Listed {
    fn drop(&mut self) {
        paths().retain(|path| *path != self.0);
    }
}

/// A file or folder that removes itself when it is dropped, and is on the list until then.
pub(crate) struct Unfinished<T> {
    // Fields drop in order, so it is listed for as long as it exists.
    temporary: T,
    _listed: Listed,
}

impl<T: AsRef<Path>> Unfinished<T> {
    pub fn new(create: impl FnOnce() -> io::Result<T>) -> io::Result<Self> {
        let mut paths = paths();
        let temporary = create()?;
        let path = temporary.as_ref().to_path_buf();
        paths.push(path.clone());
        Ok(Self {
            temporary,
            _listed: Listed(path),
        })
    }

    /// Lets `keep` give it a lasting place.
    pub fn finish<R>(self, keep: impl FnOnce(T) -> R) -> R {
        let _not_while_removing = paths();
        keep(self.temporary)
    }
}

impl<T> Deref for Unfinished<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.temporary
    }
}

/// Removes them all and calls `exit`. Meanwhile, threads that would make or keep one wait.
#[cfg(feature = "cli")]
pub fn remove_unfinished_files(exit: impl FnOnce()) {
    let paths = paths();
    for path in paths.iter() {
        _ = std::fs::remove_file(path).or_else(|_| std::fs::remove_dir_all(path));
    }
    exit();
}
