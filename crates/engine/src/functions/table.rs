//! The names of a module's functions. Wasmtime keeps no list of those in a component, so the
//! compiler writes one after the code: JSON, and then its length in eight bytes.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result};
use wasmparser::{ExternalKind, KnownCustom, Name, Parser, Payload, TypeRef};

/// Each name, from a name section or an export, with where that function's body is in the file.
#[derive(Debug, Clone, Default)]
pub(crate) struct Table(pub Vec<(Range<usize>, String)>);

/// What is known so far of one core module.
#[derive(Default)]
struct Module<'a> {
    imported: usize,
    bodies: Vec<Range<usize>>,
    names: Vec<(u32, &'a str)>,
}

impl Table {
    /// That of `binary`, which is valid.
    pub fn of(binary: &[u8]) -> Self {
        let (mut table, mut module) = (Vec::new(), Module::default());
        for part in Parser::new(0).parse_all(binary).map_while(Result::ok) {
            match part {
                Payload::ImportSection(imports) => {
                    let imports = imports.into_imports().map_while(Result::ok);
                    module.imported = imports
                        .filter(|own| matches!(own.ty, TypeRef::Func(_) | TypeRef::FuncExact(_)))
                        .count();
                }
                Payload::ExportSection(exports) => {
                    let functions = exports
                        .into_iter()
                        .map_while(Result::ok)
                        .filter(|own| own.kind == ExternalKind::Func);
                    module.names.extend(functions.map(|own| (own.index, own.name)));
                }
                Payload::CodeSectionEntry(body) => module.bodies.push(body.range()),
                Payload::CustomSection(section) => {
                    let KnownCustom::Name(lists) = section.as_known() else { continue };
                    for list in lists.into_iter().map_while(Result::ok) {
                        if let Name::Function(names) = list {
                            module.names.extend(
                                names
                                    .into_iter()
                                    .map_while(Result::ok)
                                    .map(|own| (own.index, own.name)),
                            );
                        }
                    }
                }
                Payload::Version { .. } | Payload::End(_) => {
                    let Module { imported, bodies, names } = std::mem::take(&mut module);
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
        let text = serde_json::to_vec(&self.0)?;
        code.extend(&text);
        code.extend((text.len() as u64).to_le_bytes());
        Ok(())
    }

    /// The one at the end of the file of compiled code at `path`.
    pub fn read(path: &Path) -> Result<Self> {
        let (file, mut length) = (File::open(path)?, [0; 8]);
        let end = file.metadata()?.len().saturating_sub(8);
        file.read_exact_at(&mut length, end)?;
        let start = end.checked_sub(u64::from_le_bytes(length)).context("it has no names")?;
        let mut text = vec![0; usize::try_from(end - start)?];
        file.read_exact_at(&mut text, start)?;
        Ok(Self(serde_json::from_slice(&text)?))
    }
}
