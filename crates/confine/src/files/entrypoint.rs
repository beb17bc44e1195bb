//! Finds the file that a task's first argument names, and tells Wasm from native code.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};
use wasmlsm_policy::FileKind;

use super::grants::check_not_steered;
use super::tree::{Found, Tree};
use crate::error::{Doing, show};
use crate::{Error, Result, mount};

/// As much of a script as Linux looks at for `#!`.
const HEAD: usize = 256;
/// Linux follows no longer a chain of scripts, with the loader at its end.
const MAX_INTERPRETERS: usize = 6;
/// The ELF "OS ABI" of what Wasmtime has compiled.
const ELF_OS_WASMTIME: u8 = 200;

/// What a task runs.
#[derive(Debug)]
pub enum Entrypoint {
    /// A file for the compiler, which has the last word on what it is.
    Wasm(File),
    /// An ELF program or a script.
    Native(Program),
    /// No file has that name: the image may have a Wasm layer instead.
    Missing,
}

/// A native entrypoint.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Program {
    path: OsString,
    files: Vec<OsString>,
}

impl Program {
    /// The path to execute. It keeps its links, since a script sees it as `$0`.
    pub fn path(&self) -> &Path {
        Path::new(&self.path)
    }

    /// What the kernel opens to execute it, with no links: itself, then its interpreters.
    pub(super) fn files(&self) -> impl Iterator<Item = &Path> {
        self.files.iter().map(Path::new)
    }
}

impl Tree {
    /// Looks for `name` as a shell would in the folders of `search`, then in the working directory.
    pub fn entrypoint(&self, name: &str, search: &str) -> Result<Entrypoint> {
        let folders = search.split(':').filter(|_| !name.contains('/')).chain(["."]);
        for folder in folders {
            let written: PathBuf = self.layout.cwd.join(folder).join(name).components().collect();
            match self.find(&written)? {
                Some(found) if found.kind == FileKind::Regular => {
                    return self.classify(written, &found);
                }
                Some(found) if found.kind == FileKind::Dir && name.contains('/') => {
                    let item = format!("the entrypoint {}", show(&written));
                    return Err(Error::refused(
                        item,
                        "it is a directory: permission denied",
                        "name a file",
                    ));
                }
                _ => {}
            }
        }
        Ok(Entrypoint::Missing)
    }

    /// What is in the regular file that the annotation `key` names, if it is no larger than `most`.
    pub fn read_named(&self, key: &str, name: &str, most: u64) -> Result<Vec<u8>> {
        let item = format!("`{key}={}`", show(Path::new(name)));
        let written = wasmlsm_policy::path::absolute(&self.layout.cwd, Path::new(name));
        let is_small =
            |found: &Found| found.kind == FileKind::Regular && found.metadata.len() <= most;
        let Some(found) = self.find(&written)?.filter(is_small) else {
            let cause = format!("the container has no such file, or it is over {most} bytes");
            return Err(Error::refused(item, cause, "mount it, or correct the path"));
        };
        check_not_steered(self, &item, &written, &found.path)?;
        let mut bytes = Vec::new();
        open(&found.path)?.0.take(most).read_to_end(&mut bytes).doing_to("read", &found.path)?;
        Ok(bytes)
    }

    fn classify(&self, written: PathBuf, found: &Found) -> Result<Entrypoint> {
        let item = format!("the entrypoint {}", show(&written));
        let (file, head) = open(&found.path)?;
        let is_elf = head.starts_with(b"\x7fELF");
        // Errors in the text format quote the file, which must not become a way to read any file.
        let is_text =
            found.path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("wat"));
        if head.starts_with(b"\0asm")
            || is_text
            || (is_elf && head.get(7) == Some(&ELF_OS_WASMTIME))
        {
            let written = wasmlsm_policy::path::absolute(Path::new("/"), &written);
            check_not_steered(self, &item, &written, &found.path)?;
            return Ok(Entrypoint::Wasm(file));
        }
        // Clients choose their exit status by the words in parentheses, which are runc's.
        let is_executable = found.metadata.mode() & 0o111 != 0;
        if !is_elf && !head.starts_with(b"#!") {
            let words = if is_executable { "exec format error" } else { "permission denied" };
            let cause = format!(
                "it is not a Wasm binary, a `.wat` file, an ELF program or a `#!` script ({words})"
            );
            return Err(Error::refused(item, cause, "check the image's entrypoint"));
        }
        if !is_executable {
            return Err(Error::refused(
                item,
                "it is not executable (permission denied)",
                "give it mode 755",
            ));
        }

        let mut files = vec![found.path.clone().into()];
        let mut next = interpreter(&file, &head);
        while let Some(name) = next.filter(|_| files.len() <= MAX_INTERPRETERS) {
            let found = self.find(&self.layout.cwd.join(&name))?;
            let Some(found) = found.filter(|found| found.kind == FileKind::Regular) else {
                let cause =
                    "the interpreter or dynamic loader that it names is not in the container";
                return Err(Error::refused(
                    item,
                    cause,
                    format!("add {} to the image", show(&name)),
                ));
            };
            let (file, head) = open(&found.path)?;
            next = interpreter(&file, &head);
            files.push(found.path.into());
        }
        Ok(Entrypoint::Native(Program { path: written.into(), files }))
    }
}

fn open(path: &Path) -> Result<(File, Vec<u8>)> {
    // Not blocking, in case a FIFO has taken the file's place.
    let file = mount::open_plain(path, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY);
    let file = File::from(file.doing_to("open", path)?);
    let mut head = vec![0; HEAD];
    let length = file.read_at(&mut head, 0).doing_to("read", path)?;
    head.truncate(length);
    Ok((file, head))
}

/// The program that the kernel would run this file with.
fn interpreter(file: &File, head: &[u8]) -> Option<PathBuf> {
    let name = match head.strip_prefix(b"#!") {
        Some(line) => {
            let line = line.split(|byte| *byte == b'\n').next()?;
            line.split(|byte| b" \t\0".contains(byte)).find(|word| !word.is_empty())?.to_vec()
        }
        None => elf_loader(file, head)?,
    };
    Some(OsStr::from_bytes(&name).into())
}

/// The `PT_INTERP` of a 64-bit little-endian ELF file; seccomp lets no other kind run.
fn elf_loader(file: &File, head: &[u8]) -> Option<Vec<u8>> {
    const PT_INTERP: [u8; 4] = 3_u32.to_le_bytes();
    const HEADER_SIZE: usize = 56;
    let word = |bytes: &[u8], at: usize| Some(u64::from_le_bytes(*bytes.get(at..)?.first_chunk()?));
    let read = |offset: u64, length: usize| {
        let mut bytes = vec![0; length];
        file.read_exact_at(&mut bytes, offset).ok().map(|()| bytes)
    };
    head.strip_prefix(b"\x7fELF\x02\x01")?;
    let count = u16::from_le_bytes(*head.get(56..)?.first_chunk()?);
    let headers = read(word(head, 32)?, usize::from(count) * HEADER_SIZE)?;
    let header = headers.chunks(HEADER_SIZE).find(|header| header.starts_with(&PT_INTERP))?;
    let length = usize::try_from(word(header, 32)?).ok().filter(|length| *length <= 4096)?;
    let name = read(word(header, 8)?, length)?;
    name.split(|byte| *byte == 0).next().map(<[u8]>::to_vec)
}
