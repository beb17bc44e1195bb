//! The table of a module's or component's function names.
//!
//! Wasmtime keeps no list of the functions in a component, so the compiler appends this table to
//! the compiled code: first as JSON, and then the length of that JSON in eight little-endian bytes.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result};
use wasmparser::{ExternalKind, KnownCustom, Name, Parser, Payload, TypeRef};

/// Each function name from a name section or an export, with the byte range of the function's body
/// in the Wasm binary.
#[derive(Debug, Clone, Default)]
pub(crate) struct FunctionTable(pub Vec<(Range<usize>, String)>);

/// The parts of one core module that have been parsed so far.
#[derive(Default)]
struct PartialModule<'a> {
    /// The number of imported functions, which come first in the function index space.
    imported: usize,
    bodies: Vec<Range<usize>>,
    names: Vec<(u32, &'a str)>,
}

impl FunctionTable {
    /// Builds the table for `binary`, which must already have been validated.
    pub fn parse(binary: &[u8]) -> Self {
        let (mut table, mut module) = (Vec::new(), PartialModule::default());
        for payload in Parser::new(0).parse_all(binary).map_while(Result::ok) {
            match payload {
                Payload::ImportSection(imports) => {
                    let imports = imports.into_imports().map_while(Result::ok);
                    module.imported = imports
                        .filter(|import| {
                            matches!(import.ty, TypeRef::Func(_) | TypeRef::FuncExact(_))
                        })
                        .count();
                }
                Payload::ExportSection(exports) => {
                    let functions = exports
                        .into_iter()
                        .map_while(Result::ok)
                        .filter(|export| export.kind == ExternalKind::Func);
                    module.names.extend(functions.map(|export| (export.index, export.name)));
                }
                Payload::CodeSectionEntry(body) => module.bodies.push(body.range()),
                Payload::CustomSection(section) => {
                    let KnownCustom::Name(subsections) = section.as_known() else { continue };
                    for subsection in subsections.into_iter().map_while(Result::ok) {
                        if let Name::Function(names) = subsection {
                            module.names.extend(
                                names
                                    .into_iter()
                                    .map_while(Result::ok)
                                    .map(|naming| (naming.index, naming.name)),
                            );
                        }
                    }
                }
                Payload::Version { .. } | Payload::End(_) => {
                    let PartialModule { imported, bodies, names } = std::mem::take(&mut module);
                    let body = |index: u32| {
                        bodies.get(usize::try_from(index).ok()?.checked_sub(imported)?).cloned()
                    };
                    table.extend(
                        names
                            .into_iter()
                            .filter_map(|(index, name)| Some((body(index)?, name.into()))),
                    );
                }
                _ => {}
            }
        }
        Self(table)
    }

    pub fn append_to(&self, code: &mut Vec<u8>) -> Result<()> {
        let json = serde_json::to_vec(&self.0)?;
        code.extend(&json);
        code.extend((json.len() as u64).to_le_bytes());
        Ok(())
    }

    /// Reads the table from the end of the compiled code at `path`.
    pub fn read(path: &Path) -> Result<Self> {
        let (file, mut length) = (File::open(path)?, [0; 8]);
        let end = file.metadata()?.len().saturating_sub(8);
        file.read_exact_at(&mut length, end)?;
        let start = end
            .checked_sub(u64::from_le_bytes(length))
            .context("the compiled code does not end with a function table")?;
        let mut json = vec![0; usize::try_from(end - start)?];
        file.read_exact_at(&mut json, start)?;
        Ok(Self(serde_json::from_slice(&json)?))
    }
}
