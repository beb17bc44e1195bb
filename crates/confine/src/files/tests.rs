//! Resolves rules and entrypoints against files in a temporary directory. Nothing is mounted.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use tempfile::TempDir;
use wasmlsm_policy::{Ceiling, FileKind, Rights, Workload};

use super::ceiling::ResolvedCeiling;
use super::grants::Grants;
use super::tree::MountedVolume;
use super::{Entrypoint, FileTree, Layout, deny_patterns, volume_overlap};
use crate::Result;
use crate::test_support::policy;

/// A tree whose working directory is a new temporary directory, which relative paths refer to.
struct Fixture {
    tree: FileTree,
    _directory: TempDir,
}

impl Fixture {
    fn with_files(names: &[&str]) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let layout = Layout { cwd: directory.path().canonicalize().unwrap(), ..Layout::default() };
        let tree = FileTree::in_current_namespace(File::open("/proc").unwrap().into(), layout);
        let fixture = Self { tree: tree.unwrap(), _directory: directory };
        names.iter().for_each(|name| fixture.write(name, b"", 0o644));
        fixture
    }

    fn path(&self, name: &str) -> PathBuf {
        self.tree.layout.cwd.join(name)
    }

    fn write(&self, name: &str, content: &[u8], mode: u32) {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
    }

    fn symlink(&self, name: &str, target: &str) {
        symlink(target, self.path(name)).unwrap();
    }

    /// Treats the directory `name` as a volume.
    fn add_volume(&mut self, name: &str) {
        let (destination, path) = (self.path(name), self.path(name));
        self.tree.volumes.push(MountedVolume {
            destination,
            path,
            kind: FileKind::Dir,
            secret: false,
        });
    }

    fn resolve(&self, annotations: &[(&str, &str)]) -> Result<Grants> {
        Grants::resolve(&self.tree, &policy(annotations), Workload::Wasm, |_, _| Rights::all())
    }

    /// The resolved paths on which the `fs-allow` rule grants rights.
    fn granted_paths(&self, rule: &str) -> Vec<String> {
        let grants = self.resolve(&[("fs-allow", rule)]).unwrap();
        grants.list.iter().map(|grant| self.relative(&grant.path)).collect()
    }

    /// The files that the kernel opens to execute the native program `name`.
    fn program_files(&self, name: &str) -> Vec<String> {
        match self.tree.entrypoint(name, "first:second").unwrap() {
            Entrypoint::Native(program) => {
                program.files().map(|path| self.relative(path)).collect()
            }
            other => panic!("{other:?} is not a native program"),
        }
    }

    fn relative(&self, path: &Path) -> String {
        path.strip_prefix(&self.tree.layout.cwd).unwrap().display().to_string()
    }
}

#[track_caller]
fn assert_fails<T>(result: Result<T>, expected: &str) {
    let message = result.err().expect("the operation should fail").to_string();
    assert!(message.contains(expected), "{message}");
}

/// A 64-bit ELF file with a `PT_LOAD` segment and, if there is a `loader`, a `PT_INTERP` segment.
/// The fields that finding the loader does not need are zero, including `EI_VERSION`.
fn elf(loader: Option<&str>) -> Vec<u8> {
    let mut bytes = vec![0; 64 + 2 * 56];
    bytes[..6].copy_from_slice(b"\x7fELF\x02\x01");
    (bytes[32], bytes[54], bytes[56]) = (64, 56, 2); // e_phoff, e_phentsize and e_phnum
    bytes[64] = 1; // PT_LOAD
    if let Some(loader) = loader {
        (bytes[120], bytes[128]) = (3, 176); // PT_INTERP and p_offset
        bytes[152..160].copy_from_slice(&(loader.len() as u64 + 1).to_le_bytes()); // p_filesz
        bytes.extend(loader.bytes().chain([0]));
    }
    bytes
}

#[test]
fn wasm_is_recognized_by_its_header_and_the_text_format_only_by_its_extension() {
    let fixture = Fixture::with_files(&[]);
    fixture.write("module", b"\0asm\x01\0\0\0", 0o644);
    fixture.write("precompiled", b"\x7fELF\x02\x01\x01\xc8", 0o755);
    fixture.write("text.WAT", b"(module)", 0o644);
    fixture.write("text", b"(module)", 0o755);
    for name in ["module", "precompiled", "text.WAT"] {
        assert!(matches!(fixture.tree.entrypoint(name, ""), Ok(Entrypoint::Wasm(_))), "{name}");
    }
    assert_fails(fixture.tree.entrypoint("text", ""), "(exec format error)");
}

#[test]
fn the_search_path_comes_before_the_working_directory_unless_the_name_has_a_slash() {
    let fixture = Fixture::with_files(&["first/app/not-a-program"]);
    fixture.write("second/app", &elf(None), 0o755);
    fixture.write("app", &elf(None), 0o755);
    assert_eq!(fixture.program_files("app"), ["second/app"]);
    assert_eq!(fixture.program_files("./app"), ["app"]);
    assert!(matches!(fixture.tree.entrypoint("other", "first"), Ok(Entrypoint::Missing)));
}

#[test]
fn a_script_needs_its_interpreter_and_that_interpreters_loader() {
    let fixture = Fixture::with_files(&[]);
    fixture.write("script", b"#! \tsh -e\nexit\n", 0o755);
    fixture.write("busybox", &elf(Some("ld.so")), 0o755);
    fixture.symlink("sh", "busybox");
    assert_fails(fixture.tree.entrypoint("script", ""), "add ld.so to the image");
    fixture.write("ld.so", &elf(None), 0o755);
    assert_eq!(fixture.program_files("script"), ["script", "busybox", "ld.so"]);
}

#[test]
fn a_script_that_is_its_own_interpreter_is_not_followed_forever() {
    let fixture = Fixture::with_files(&[]);
    fixture.write("loop", b"#!loop\n", 0o755);
    assert_eq!(fixture.program_files("loop").len(), 7);
}

#[test]
fn a_native_program_must_be_executable() {
    let fixture = Fixture::with_files(&[]);
    fixture.write("app", &elf(None), 0o644);
    assert_fails(fixture.tree.entrypoint("app", ""), "(permission denied)");
    fixture.write("app", &elf(None), 0o744);
    assert_eq!(fixture.program_files("app"), ["app"]);
}

#[test]
fn a_malformed_or_foreign_elf_file_has_no_loader() {
    let fixture = Fixture::with_files(&["ld.so"]);
    let files_after = |offset: usize, patch: &[u8]| {
        let mut bytes = elf(Some("ld.so"));
        bytes[offset..][..patch.len()].copy_from_slice(patch);
        // The padding keeps a long `PT_INTERP` within the file.
        bytes.resize(8192, 0);
        fixture.write("app", &bytes, 0o755);
        fixture.program_files("app")
    };
    assert_eq!(files_after(152, &4096_u64.to_le_bytes()), ["app", "ld.so"]);
    assert_eq!(files_after(152, &4097_u64.to_le_bytes()), ["app"], "a path that is too long");
    assert_eq!(files_after(4, &[1]), ["app"], "a 32-bit file");
    assert_eq!(files_after(5, &[2]), ["app"], "a big-endian file");
    assert_eq!(files_after(32, &[0xff; 8]), ["app"], "program headers beyond the end");
    assert_eq!(files_after(128, &[0xff; 8]), ["app"], "a path beyond the end");
}

#[test]
fn the_extended_program_header_count_of_an_elf_file_is_ignored() {
    let fixture = Fixture::with_files(&["ld.so"]);
    let mut bytes = elf(Some("ld.so"));
    bytes.resize(4 << 20, 0);
    bytes[56..58].fill(0xff); // e_phnum is PN_XNUM
    (bytes[41], bytes[58]) = (1, 64); // e_shoff is 256, and e_shentsize
    bytes[300..304].fill(0xff); // sh_info claims 224 GiB of program headers
    fixture.write("app", &bytes, 0o755);
    assert_eq!(fixture.program_files("app"), ["app", "ld.so"]);
}

#[test]
fn a_star_matches_in_one_directory_and_a_double_star_at_any_depth() {
    let fixture = Fixture::with_files(&["a.pem", "a.txt", "sub/b.pem", "sub/deep/c.pem"]);
    assert_eq!(fixture.granted_paths("*.pem:R"), ["a.pem"]);
    assert_eq!(fixture.granted_paths("*/*.pem:R"), ["sub/b.pem"]);
    assert_eq!(fixture.granted_paths("**/*.pem:R"), ["a.pem", "sub/b.pem", "sub/deep/c.pem"]);
}

#[test]
fn a_double_star_does_not_descend_through_a_symlink_but_a_name_does() {
    let fixture = Fixture::with_files(&["app/a.pem", "secrets/b.pem"]);
    fixture.symlink("app/shortcut", "../secrets");
    assert_eq!(fixture.granted_paths("app/**/*.pem:R"), ["app/a.pem"]);
    assert_eq!(fixture.granted_paths("app/shortcut/*.pem:R"), ["secrets/b.pem"]);
}

#[test]
fn a_rule_for_a_missing_file_is_an_error_unless_it_is_optional() {
    let fixture = Fixture::with_files(&[]);
    assert_fails(fixture.resolve(&[("fs-allow", "missing:R")]), "does not exist");
    assert_fails(fixture.resolve(&[("fs-deny", "*.pem:*")]), "matches it");
    assert!(fixture.granted_paths("?missing:R").is_empty());
}

#[test]
fn an_exception_applies_to_the_target_of_a_symlink_and_not_to_its_neighbours() {
    let fixture = Fixture::with_files(&["data/key", "data/public"]);
    fixture.symlink("alias", "data/key");
    let grants = fixture.resolve(&[("fs-allow", "data:ro"), ("fs-deny", "alias:*")]).unwrap();
    assert!(grants.exceptions.contains(&fixture.path("data/key")));
    assert!(grants.access.allowed(&fixture.path("data/key")).is_empty());
    assert!(grants.access.allowed(&fixture.path("data/public")).contains(Rights::READ));
}

#[test]
fn a_symlink_may_not_redirect_a_rule_into_a_volume() {
    let mut fixture = Fixture::with_files(&["volume/key"]);
    fixture.add_volume("volume");
    fixture.symlink("config", "volume/key");
    assert_fails(fixture.resolve(&[("fs-allow", "config:R")]), "into another mount");
    assert_eq!(fixture.granted_paths("volume/key:R"), ["volume/key"]);
}

#[test]
fn a_symlink_may_not_extend_a_rule_over_a_volume_that_has_no_rule() {
    let mut fixture = Fixture::with_files(&["srv/volume/key"]);
    fixture.add_volume("srv/volume");
    fixture.symlink("assets", "srv");
    let check =
        |rules| volume_overlap::check(&fixture.tree, &fixture.resolve(&[("fs-allow", rules)])?);
    assert_fails(check("assets:ro"), "cover the volume");
    check("assets:ro; srv/volume:ro").unwrap();
}

#[test]
fn one_key_of_a_volume_that_the_kubelet_updates_cannot_be_denied() {
    let mut fixture = Fixture::with_files(&["secret/..2026/key"]);
    fixture.add_volume("secret");
    fixture.symlink("secret/..data", "..2026");
    fixture.symlink("secret/key", "..data/key");
    assert_fails(fixture.resolve(&[("fs-deny", "secret/key:*")]), "volume is updated");
    fixture.resolve(&[("fs-deny", "secret:*")]).unwrap();
}

#[test]
fn a_volume_is_preopened_only_if_a_rule_grants_something_in_it() {
    let mut fixture = Fixture::with_files(&["granted/file", "denied/file", "unused/file"]);
    ["granted", "denied", "unused"].into_iter().for_each(|name| fixture.add_volume(name));
    let rules = [("fs-allow", "granted/file:R; denied:ro"), ("fs-deny", "denied:*")];
    let preopens = fixture.resolve(&rules).unwrap().preopens(&fixture.tree);
    let paths = Vec::from_iter(preopens.iter().map(|preopen| preopen.path()));
    assert_eq!(paths, [Path::new("/"), &fixture.path("granted")]);
}

#[test]
fn a_rule_must_be_within_the_ceiling_both_as_written_and_as_resolved() {
    let fixture = Fixture::with_files(&["data/file", "private/file"]);
    fixture.symlink("data/out", "../private");
    fixture.symlink("private/in", "../data");
    let ceiling = Ceiling {
        name: "node".into(),
        constraint: None,
        policy: policy(&[("fs-allow", "data:ro")]),
    };
    let ceiling = ResolvedCeiling::resolve(&fixture.tree, &ceiling, Workload::Wasm);
    let check = |rule| ceiling.check(&fixture.resolve(&[("fs-allow", rule)]).unwrap());
    check("data/file:R").unwrap();
    for rule in ["data/file:W", "data/out/file:R", "private/in/file:R"] {
        assert_fails(check(rule), "does not give");
    }
}

#[test]
fn a_rule_for_a_standard_stream_must_be_within_the_ceiling_under_any_of_its_names() {
    let fixture = Fixture::with_files(&[]);
    let ceiling = Ceiling {
        name: "node".into(),
        constraint: None,
        policy: policy(&[("fs-allow", "/dev/stdout:W")]),
    };
    let ceiling = ResolvedCeiling::resolve(&fixture.tree, &ceiling, Workload::Wasm);
    let check = |rule| ceiling.check(&fixture.resolve(&[("fs-allow", rule)]).unwrap());
    check("/dev/fd/1:W").unwrap();
    assert_fails(check("/dev/stderr:W"), "does not give");
}

#[test]
fn a_deny_for_later_files_is_a_pattern_for_wasm_and_a_warning_for_a_native_program() {
    let fixture = Fixture::with_files(&["data/file", "other/file"]);
    let patterns_and_warnings = |workload, deny| {
        let rules = [("fs-allow", "data:rw"), ("fs-deny", deny)];
        let mut grants = fixture.resolve(&rules).unwrap();
        let patterns =
            deny_patterns::resolve(&fixture.tree, &policy(&rules), workload, &mut grants);
        (!patterns.unwrap().is_empty(), grants.warnings.len())
    };
    assert_eq!(patterns_and_warnings(Workload::Wasm, "?data/*.key:*"), (true, 0));
    assert_eq!(patterns_and_warnings(Workload::Native, "?data/*.key:*"), (false, 1));
    assert_eq!(patterns_and_warnings(Workload::Native, "?other/*.key:*"), (false, 0));
}
