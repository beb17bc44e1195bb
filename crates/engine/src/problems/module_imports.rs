//! Checks each import of a core module against the linker.

use std::collections::BTreeSet;

use wasmparser::{CompositeInnerType, FuncType, Import, Parser, Payload, TypeRef, ValType};
use wasmtime::{Engine, Linker, Module, Result};

use super::problem::{Problem, ProblemKind, one_line};
use crate::wasi::{self, ModuleHost};

pub(super) fn find(engine: &Engine, binary: &[u8]) -> Result<Vec<Problem>> {
    let mut linker = wasi::module_linker(engine)?;
    let (mut missing, mut provided) = (Vec::new(), BTreeSet::new());
    for (import, signature) in read_imports(binary)? {
        let Import { module, name, .. } = import;
        // Looking a name up takes a store, but giving it an alias fails in the same cases.
        if linker.allow_shadowing(true).alias(module, name, module, name).is_ok() {
            provided.insert((module, name, signature));
        } else {
            missing.push((ProblemKind::MissingImport, help(&import), format!("{module}::{name}")));
        }
    }
    let mut problems = Problem::group_missing(missing);
    let declaration = |(module, name, signature): &(&str, &str, String)| {
        format!(r#"(import "{module}" "{name}" {signature})"#)
    };
    if link(&linker, &provided.iter().map(declaration).collect::<String>()).is_err() {
        problems.extend(provided.iter().filter_map(|import| {
            let error = link(&linker, &declaration(import)).err()?;
            let name = format!("{}::{}", import.0, import.1);
            // Wasmtime calls the module's type the expected one, and the linker's the one it found.
            let cause = one_line(&error.root_cause());
            let ours =
                cause.split_once("found ").map(|(_, ours)| format!("wasmlsm provides {ours}"));
            Some(Problem::wrong_type(name, &ours.unwrap_or(cause)))
        }));
    }
    Ok(problems)
}

/// Links a module that consists of the import `declarations`, which are in the text format.
fn link(linker: &Linker<ModuleHost>, declarations: &str) -> Result<()> {
    let binary = wat::parse_str(format!("(module {declarations})"))?;
    linker.instantiate_pre(&Module::from_binary(linker.engine(), &binary)?).map(drop)
}

/// Returns each import with its type in the text format. The linker has only functions on numbers,
/// so any other type is simplified.
fn read_imports(binary: &[u8]) -> Result<Vec<(Import<'_>, String)>> {
    let mut types = Vec::new();
    for payload in Parser::new(0).parse_all(binary) {
        match payload? {
            Payload::Version { .. } | Payload::CustomSection(_) => {}
            Payload::TypeSection(groups) => {
                for group in groups {
                    types.extend(group?.into_types().map(|ty| ty.composite_type.inner));
                }
            }
            Payload::ImportSection(imports) => {
                let signature = |ty| match ty {
                    TypeRef::Func(index) | TypeRef::FuncExact(index) => {
                        match types.get(index as usize) {
                            Some(CompositeInnerType::Func(function)) => function_text(function),
                            _ => "(func)".into(),
                        }
                    }
                    TypeRef::Table(_) => "(table 0 funcref)".into(),
                    TypeRef::Memory(_) => "(memory 0)".into(),
                    TypeRef::Global(_) => "(global i32)".into(),
                    TypeRef::Tag(_) => "(tag)".into(),
                };
                let imports = imports.into_imports().collect::<Result<Vec<_>, _>>()?;
                return Ok(imports.iter().map(|import| (*import, signature(import.ty))).collect());
            }
            _ => break,
        }
    }
    Ok(Vec::new())
}

fn function_text(function: &FuncType) -> String {
    let list = |types: &[ValType]| {
        let text =
            |ty: &ValType| if ty.is_reference_type() { "externref".into() } else { ty.to_string() };
        types.iter().map(text).collect::<Vec<String>>().join(" ")
    };
    format!("(func (param {}) (result {}))", list(function.params()), list(function.results()))
}

/// The remedy for a missing import, by the toolchain that is known to emit it.
fn help(import: &Import<'_>) -> &'static str {
    let starts_with =
        |prefixes: &[&str]| prefixes.iter().any(|prefix| import.name.starts_with(prefix));
    match (import.module, import.name) {
        ("wasi", "thread-spawn" | "thread_spawn") => {
            "wasi-threads is not supported, so build it for `wasm32-wasip1` and not for \
             `wasm32-wasip1-threads`"
        }
        ("go" | "gojs", _) => "it was built for JavaScript, so build it with `GOOS=wasip1`",
        _ if starts_with(&["__wbg_", "__wbindgen_"]) => {
            "it was built for JavaScript with wasm-bindgen, so build it for `wasm32-wasip1` or \
             `wasm32-wasip2`"
        }
        ("env", _) if starts_with(&["emscripten_", "_emscripten_", "__syscall_", "invoke_"]) => {
            "it was built for Emscripten's JavaScript, so build it with the WASI SDK"
        }
        ("wasix_32v1" | "wasix_64v1", _) => "WASIX is not supported, so build it for plain WASI",
        ("wasi_snapshot_preview1", _) if starts_with(&["sock_"]) => {
            "that is another runtime's extension, so build it for WASI 0.2, which has sockets"
        }
        (module, _) if module.starts_with("wasi:") => {
            "only a component can import a WIT interface, so make one with `wasm-tools component new`"
        }
        _ if matches!(import.ty, TypeRef::Memory(_)) => {
            "a module must define its own memory, so link it without `--import-memory`"
        }
        _ => "build it to import only WASI 0.1",
    }
}
