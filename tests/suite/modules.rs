//! No module of the runtime or of a back end imports one that imports it, however indirectly.

use std::collections::BTreeSet;
use std::path::Path;

use crate::support::path;

/// A path from the crate's root.
type Module = Vec<String>;

/// The source of each module in a folder, without its tests.
fn sources(folder: &Path, parent: &[String]) -> Vec<(Module, String)> {
    let mut all = Vec::new();
    for entry in folder.read_dir().unwrap() {
        let file = entry.unwrap().path();
        let name = file.file_stem().unwrap().to_str().unwrap().to_string();
        let module = match name.as_str() {
            "tests" => continue,
            "lib" | "mod" => parent.to_vec(),
            _ => [parent, &[name]].concat(),
        };
        if file.is_dir() {
            all.extend(sources(&file, &module));
        } else if file.extension().is_some_and(|it| it == "rs") {
            let text = std::fs::read_to_string(file).unwrap();
            all.push((module, text.split("\nmod tests {").next().unwrap().into()));
        }
    }
    all
}

/// Every path in the `use` items of a source, with the braces multiplied out.
fn used_paths(source: &str) -> Vec<String> {
    let code: Vec<_> = source
        .lines()
        .filter(|line| !line.trim().starts_with("//"))
        .collect();
    let code = format!(" {}", code.join(" "));
    let mut paths = Vec::new();
    for item in code.split(" use ").skip(1) {
        let mut prefixes = vec![String::new()];
        let tree = item.split(';').next().unwrap().to_string() + ",";
        for piece in tree.split_inclusive(['{', '}', ',']) {
            let (text, delimiter) = piece.split_at(piece.len() - 1);
            let path = prefixes.last().unwrap().clone() + text.trim();
            if delimiter == "{" {
                prefixes.push(path);
            } else if !text.trim().is_empty() {
                paths.push(path);
            }
            if delimiter == "}" {
                prefixes.pop();
            }
        }
    }
    paths
}

/// The module that a path leads into. One of another crate leads nowhere.
fn resolve(from: &Module, path: &str, modules: &BTreeSet<&Module>) -> Module {
    let mut module = from.clone();
    for segment in path.split("::") {
        match segment {
            "crate" => module.clear(),
            "self" => {}
            "super" => _ = module.pop(),
            name if modules.contains(&[&module[..], &[name.into()]].concat()) => {
                module.push(name.into())
            }
            _ => break,
        }
    }
    module
}

/// The imports that lie on a cycle or lead to one. One between two folders counts for those.
fn cyclic_imports(sources: &[(Module, String)]) -> BTreeSet<[String; 2]> {
    let modules = sources.iter().map(|(module, _)| module).collect();
    let mut imports = BTreeSet::new();
    for (from, source) in sources {
        let targets = used_paths(source)
            .into_iter()
            .map(|path| resolve(from, &path, &modules));
        for to in targets.filter(|to| to != from) {
            let shared = from.iter().zip(&to).take_while(|(a, b)| a == b).count();
            imports.insert(
                [from, &to].map(|module| module[..module.len().min(shared + 1)].join("::")),
            );
        }
    }
    loop {
        let importers: BTreeSet<_> = imports.iter().map(|[from, _]| from.clone()).collect();
        let before = imports.len();
        imports.retain(|[_, to]| importers.contains(to));
        if imports.len() == before {
            return imports;
        }
    }
}

#[test]
fn no_module_imports_one_that_imports_it() {
    for name in ["runtime", "cpu", "gpu-rnn"] {
        let sources = sources(&path(&format!("crates/{name}/src")), &[]);
        assert!(sources.len() > 10);
        assert_eq!(cyclic_imports(&sources), BTreeSet::new(), "{name}");
    }
}

#[test]
fn a_cycle_is_found_through_braces_folders_and_the_root() {
    let count = |root: &str, first: &str, second: &str| {
        let files = [
            ("", root),
            ("a", ""),
            ("a/x", first),
            ("a/y", ""),
            ("b", second),
        ];
        let module = |path: &str| path.split_terminator('/').map(String::from).collect();
        cyclic_imports(&files.map(|(path, source)| (module(path), source.into()))).len()
    };
    let uses_b = "use crate::{b::{B, C}, a::y};";
    assert_eq!(count("pub use b::B;", uses_b, "use std::fmt;"), 0);
    assert_eq!(count("", uses_b, "use super::a::y::Y;"), 2);
    assert_eq!(count("pub use b::B;", "", "use crate::Other;"), 2);
}
