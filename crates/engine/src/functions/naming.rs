//! Turns symbol names into the names that appear in source code, and recognizes library functions.

/// The longest name that is demangled or returned. No real name is longer, and a hostile one could
/// take a long time to demangle.
const MAX_NAME_LENGTH: usize = 2048;

/// The prefixes of function names in the standard libraries of Rust, C++, Go and Zig, and in
/// generated component glue.
const LIBRARY_PREFIXES: [&str; 21] = [
    "std::",
    "core::",
    "alloc::",
    "wasi::",
    "wasip1::",
    "wasip2::",
    "wasip3::",
    "wit_bindgen::",
    "futures_util::",
    "rustix::",
    "syscall.",
    "os.",
    "os__",
    "internal_",
    "runtime.",
    "posix.",
    "fs.",
    "indirect-",
    "adapt-",
    "filesystem_method_",
    "wasi_filesystem_types_",
];
/// The module that `wit_bindgen::generate!` writes into a Rust program's own crate.
const GENERATED_MODULE: &str = "::wasi::filesystem::types::";
/// The C library's functions that access files.
const LIBC_FUNCTIONS: &str = "creat descriptor_table_insert fdopendir fopen freopen ftruncate futimens \
    link linkat mkdir mkdirat mkstemp open openat opendir opendirat pwrite readdir remove rename \
    renameat rmdir scandir symlink symlinkat truncate unlink unlinkat utime utimensat utimes write writev";
/// The WASI 0.1 functions that access files. The adapter in a component exports them under these
/// names.
const ADAPTER_FUNCTIONS: &str = "fd_filestat_set_size fd_filestat_set_times fd_pwrite fd_readdir fd_write \
    path_create_directory path_filestat_set_times path_link path_open path_remove_directory \
    path_rename path_symlink path_unlink_file";
/// The names that C compilers give to `main`.
const MAIN_SYMBOLS: [&str; 2] = ["__main_argc_argv", "__original_main"];

/// Demangles a Rust or C++ symbol, and removes the hash at the end of a Rust name.
pub(super) fn demangle(symbol: &str) -> String {
    let bounded = Some(symbol).filter(|symbol| symbol.len() <= MAX_NAME_LENGTH);
    let rust = || Some(format!("{:#}", rustc_demangle::try_demangle(bounded?).ok()?));
    let cpp = || {
        cpp_demangle::Symbol::new(bounded.filter(|symbol| symbol.starts_with("_Z"))?)
            .ok()?
            .demangle()
            .ok()
    };
    let mut name = rust().or_else(cpp).unwrap_or_else(|| symbol.into());
    // The linker may already have demangled the name and left the hash in place.
    if let Some((path, hash)) = name.rsplit_once("::h")
        && hash.len() == 16
        && hash.bytes().all(|byte| byte.is_ascii_hexdigit())
    {
        name.truncate(path.len());
    }
    name.truncate(name.floor_char_boundary(MAX_NAME_LENGTH));
    name
}

/// Removes the parameter list from a C++ name, so that the name matches every overload.
pub(super) fn without_parameters(name: &str) -> &str {
    name.split_once('(').map_or(name, |(name, _)| name)
}

/// Whether the function `name` in `module` is library code, which only forwards the program's
/// calls.
pub(super) fn is_library(module: Option<&str>, name: &str) -> bool {
    let name = name.trim_start_matches(['<', '&']);
    module.is_some_and(|module| module.starts_with("wit-component:"))
        || (name.starts_with("__") && !MAIN_SYMBOLS.contains(&name))
        // A component's generated shims have no names, only the numbers under which they are
        // exported.
        || name.bytes().all(|byte| byte.is_ascii_digit())
        || LIBRARY_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
        // What follows `::<` are type arguments, which the program's own functions can have too.
        || name.split("::<").next().is_some_and(|path| path.contains(GENERATED_MODULE))
        || LIBC_FUNCTIONS.split(' ').chain(ADAPTER_FUNCTIONS.split(' ')).any(|function| function == name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rust_and_cpp_symbols_are_demangled_to_their_source_names() {
        for (symbol, name) in [
            ("_ZN3web4auth11check_login17h0123456789abcdefE", "web::auth::check_login"),
            ("web::auth::check_login::h0123456789abcdef", "web::auth::check_login"),
            ("_RNvNtCs1234_3web4auth11check_login", "web::auth::check_login"),
            ("_ZN4auth11check_loginEPKci", "auth::check_login(char const*, int)"),
            ("i", "i"),
        ] {
            assert_eq!(demangle(symbol), name);
        }
        assert_eq!(without_parameters("auth::check_login(char const*, int)"), "auth::check_login");
    }

    #[test]
    fn library_functions_are_told_apart_from_the_programs() {
        for name in ["fopen", "__wasilibc_open", "<std::fs::File as Read>::read", "os.Open", "17"] {
            assert!(is_library(None, name), "{name}");
        }
        for name in ["open_config", "__original_main", "stdlib::load", "main.load"] {
            assert!(!is_library(None, name), "{name}");
        }
        assert!(is_library(Some("wit-component:shim"), "open_config"));
    }

    #[test]
    fn bindings_that_are_generated_into_the_programs_crate_count_as_a_library() {
        let descriptor = "app::wasi::filesystem::types::Descriptor";
        assert!(is_library(None, &format!("<{descriptor}>::open_at::{{closure#0}}")));
        assert!(!is_library(None, &format!("app::load::<{descriptor}>::{{closure#0}}")));
    }

    #[test]
    fn an_overlong_name_is_cut_at_a_character_boundary() {
        assert_eq!(demangle(&"€".repeat(1000)), "€".repeat(MAX_NAME_LENGTH / 3));
    }
}
