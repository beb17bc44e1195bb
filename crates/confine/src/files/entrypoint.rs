//! Finds the file that a task's first argument names, and determines whether it is Wasm or native
//! code.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::mem::offset_of;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use object::elf::{self, FileHeader64, ProgramHeader64};
use object::read::elf::{FileHeader, ProgramHeader};
use object::{LittleEndian, ReadCache, ReadRef};
use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};
use wasmlsm_policy::FileKind;

use super::grants::check_not_redirected;
use super::tree::{FileTree, ResolvedPath};
use crate::error::{Context, display_path};
use crate::{Error, Result, mount};

/// How many bytes of a script Linux reads to find its `#!` line.
const HEAD_SIZE: usize = 256;
/// The longest chain of interpreters that Linux follows, including the dynamic loader at its end.
pub const MAX_INTERPRETERS: usize = 6;
/// The ELF `EI_OSABI` value of code that Wasmtime has precompiled.
const ELF_OS_WASMTIME: u8 = 200;
/// The longest `PT_INTERP` that Linux accepts, which is `PATH_MAX`.
const MAX_LOADER_PATH: u64 = 4096;

/// The kind of file that a task runs.
#[derive(Debug)]
pub enum Entrypoint {
    /// A file that looks like Wasm. The compiler decides whether it is valid.
    Wasm(File),
    /// An ELF program or a script.
    Native(Program),
    /// No such file exists. The image may have a Wasm layer instead.
    Missing,
}

/// A native entrypoint.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Program {
    path: OsString,
    files: Vec<OsString>,
}

impl Program {
    /// The path to execute. Its symlinks are not resolved, because a script sees it as `$0`.
    pub fn path(&self) -> &Path {
        Path::new(&self.path)
    }

    /// The resolved paths that the kernel opens to execute the program: the program itself, and
    /// then its interpreters.
    pub fn files(&self) -> impl Iterator<Item = &Path> {
        self.files.iter().map(Path::new)
    }
}

impl FileTree {
    /// Looks for `name` in the colon-separated directories of `search_path`, as a shell would, and
    /// then in the working directory.
    pub fn entrypoint(&self, name: &str, search_path: &str) -> Result<Entrypoint> {
        let directories = search_path.split(':').filter(|_| !name.contains('/')).chain(["."]);
        for directory in directories {
            let written: PathBuf =
                self.layout.cwd.join(directory).join(name).components().collect();
            match self.find(&written)? {
                Some(found) if found.kind == FileKind::Regular => {
                    return self.classify(written, &found);
                }
                Some(found) if found.kind == FileKind::Dir && name.contains('/') => {
                    let item = format!("the entrypoint {}", display_path(&written));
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

    /// Reads the file `name` that the annotation `key` refers to. It must be a regular file of at
    /// most `max_size` bytes.
    pub fn read_annotation_file(&self, key: &str, name: &str, max_size: u64) -> Result<Vec<u8>> {
        let item = format!("`{key}={}`", display_path(Path::new(name)));
        let written = wasmlsm_policy::path::absolute(&self.layout.cwd, Path::new(name));
        let is_small = |found: &ResolvedPath| {
            found.kind == FileKind::Regular && found.metadata.len() <= max_size
        };
        let Some(found) = self.find(&written)?.filter(is_small) else {
            let cause = format!("the container has no such file, or it is over {max_size} bytes");
            return Err(Error::refused(item, cause, "mount it, or correct the path"));
        };
        check_not_redirected(self, &item, &written, &found.path)?;
        let mut bytes = Vec::new();
        open_with_head(&found.path)?
            .0
            .take(max_size)
            .read_to_end(&mut bytes)
            .path_context("read", &found.path)?;
        Ok(bytes)
    }

    fn classify(&self, written: PathBuf, found: &ResolvedPath) -> Result<Entrypoint> {
        let item = format!("the entrypoint {}", display_path(&written));
        let (file, head) = open_with_head(&found.path)?;
        let is_elf = head.starts_with(b"\x7fELF");
        // Parse errors in the text format quote the file. Requiring the extension prevents them
        // from being used to read arbitrary files.
        let is_text =
            found.path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("wat"));
        if head.starts_with(b"\0asm")
            || is_text
            || (is_elf && head.get(offset_of!(elf::Ident, os_abi)) == Some(&ELF_OS_WASMTIME))
        {
            let written = wasmlsm_policy::path::absolute(Path::new("/"), &written);
            check_not_redirected(self, &item, &written, &found.path)?;
            return Ok(Entrypoint::Wasm(file));
        }
        // Clients choose their exit status by the text in parentheses, which is the same as runc's.
        let is_executable = found.metadata.mode() & 0o111 != 0;
        if !is_elf && !head.starts_with(b"#!") {
            let runc_text = if is_executable { "exec format error" } else { "permission denied" };
            let cause = format!(
                "it is not a Wasm binary, a `.wat` file, an ELF program or a `#!` script ({runc_text})"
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
                    format!("add {} to the image", display_path(&name)),
                ));
            };
            let (file, head) = open_with_head(&found.path)?;
            next = interpreter(&file, &head);
            files.push(found.path.into());
        }
        Ok(Entrypoint::Native(Program { path: written.into(), files }))
    }
}

/// Opens `path` and reads its first [`HEAD_SIZE`] bytes.
fn open_with_head(path: &Path) -> Result<(File, Vec<u8>)> {
    // `O_NONBLOCK` prevents a hang if a FIFO has replaced the file.
    let file = mount::open_no_symlinks(path, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY);
    let file = File::from(file.path_context("open", path)?);
    let mut head = vec![0; HEAD_SIZE];
    let length = file.read_at(&mut head, 0).path_context("read", path)?;
    head.truncate(length);
    Ok((file, head))
}

/// The script interpreter or dynamic loader that the kernel would run `file` with.
pub fn interpreter_of(file: &File) -> Option<PathBuf> {
    let mut head = [0; HEAD_SIZE];
    let length = file.read_at(&mut head, 0).ok()?;
    interpreter(file, &head[..length])
}

/// Like [`interpreter_of`], for a file whose `head` has been read.
fn interpreter(file: &File, head: &[u8]) -> Option<PathBuf> {
    let name = match head.strip_prefix(b"#!") {
        Some(line) => {
            let line = line.split(|byte| *byte == b'\n').next()?;
            line.split(|byte| b" \t\0".contains(byte)).find(|word| !word.is_empty())?.to_vec()
        }
        None => elf_loader(file)?,
    };
    Some(OsStr::from_bytes(&name).into())
}

/// The `PT_INTERP` of a 64-bit little-endian ELF file. seccomp lets no other kind of ELF file run.
///
/// The file is hostile and may be huge, so only the headers and the path are read.
fn elf_loader(file: &File) -> Option<Vec<u8>> {
    let data = &ReadCache::new(file);
    // `FileHeader::parse` would reject an unknown `EI_VERSION`, which Linux ignores.
    let header: &FileHeader64<LittleEndian> = data.read_at(0).ok()?;
    if header.e_ident().magic != elf::ELFMAG || !header.is_class_64() || !header.is_little_endian()
    {
        return None;
    }
    // `FileHeader::program_headers` would follow `PN_XNUM` to a 32-bit count, and read gigabytes.
    // Linux uses only the 16-bit count.
    let (offset, count) = (header.e_phoff(LittleEndian), header.e_phnum(LittleEndian));
    let segments: &[ProgramHeader64<LittleEndian>] =
        data.read_slice_at(offset, count.into()).ok()?;
    let segment = segments.iter().find(|segment| segment.p_type(LittleEndian) == elf::PT_INTERP)?;
    if segment.p_filesz(LittleEndian) > MAX_LOADER_PATH {
        return None;
    }
    let path = segment.data(LittleEndian, data).ok()?;
    path.split(|byte| *byte == 0).next().map(<[u8]>::to_vec)
}
