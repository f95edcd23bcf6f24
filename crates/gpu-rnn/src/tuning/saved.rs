//! The tuning that `unspool bench --tune --save` has chosen for an adapter.
//!
//! Its file only picks one of the candidates, by repeating all of it. So nothing in a file reaches a
//! kernel, and one from another driver, or from a version with other tables, picks none.

use std::env::var_os;
use std::path::PathBuf;
use std::{fs, io};

use unspool_ir::{Result, error};

use super::table::Tuning;

fn folder() -> Option<PathBuf> {
    let from = |variable| {
        var_os(variable)
            .filter(|it| !it.is_empty())
            .map(PathBuf::from)
    };
    let caches = from("XDG_CACHE_HOME")
        .or_else(|| from("LOCALAPPDATA"))
        .or_else(|| Some(from("HOME")?.join(".cache")));
    from("UNSPOOL_CACHE").or_else(|| Some(caches?.join("unspool")))
}

fn path(adapter: &wgpu::AdapterInfo) -> Option<PathBuf> {
    let words = adapter
        .name
        .split(|letter: char| !letter.is_ascii_alphanumeric());
    let name = Vec::from_iter(words.filter(|word| !word.is_empty())).join("-");
    Some(folder()?.join(format!("tuning-{}-{name}.txt", adapter.backend)))
}

fn content(adapter: &wgpu::AdapterInfo, tuning: &Tuning) -> String {
    format!(
        "{}\n{} {}\n{tuning:?}\n",
        adapter.name, adapter.driver, adapter.driver_info
    )
}

/// Gives the file.
pub(crate) fn save(adapter: &wgpu::AdapterInfo, tuning: &Tuning) -> Result<PathBuf> {
    let homeless = || error!(Io, "there is no folder for the tuning; set UNSPOOL_CACHE");
    let (folder, path) = folder().zip(path(adapter)).ok_or_else(homeless)?;
    fs::create_dir_all(folder)
        .and_then(|()| fs::write(&path, content(adapter, tuning)))
        .map_err(|cause| error!(Io, "cannot write {}: {cause}", path.display()))?;
    Ok(path)
}

/// The candidate that was saved, if any. A file that is of no use is warned about.
pub(crate) fn load(adapter: &wgpu::AdapterInfo, candidates: Vec<Tuning>) -> Option<Tuning> {
    let path = path(adapter)?;
    let fault = match fs::read(&path) {
        Ok(saved) => {
            let is_saved = |tuning: &Tuning| content(adapter, tuning).as_bytes() == saved;
            match candidates.into_iter().find(is_saved) {
                Some(tuning) => return Some(tuning),
                None => "it is damaged, or from another driver or version of Unspool".into(),
            }
        }
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return None,
        Err(cause) => cause.to_string(),
    };
    log::warn!(
        "ignoring the tuning in {}: {fault}; `unspool bench --tune --save` writes it afresh",
        path.display()
    );
    None
}
