//! Function names as their authors wrote them.

/// No real name is longer, and a hostile one could take long to demangle.
const LONGEST: usize = 2048;

/// How the standard libraries of Rust, C++, Go and Zig start their names.
const LIBRARIES: [&str; 16] = [
    "std::",
    "core::",
    "alloc::",
    "wasi::",
    "wasip1::",
    "wasip2::",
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
];
/// What C has for reaching a file.
const C_LIBRARY: &str = "creat descriptor_table_insert fdopendir fopen freopen ftruncate futimens \
    link linkat mkdir mkdirat mkstemp open openat opendir opendirat pwrite readdir remove rename \
    renameat rmdir scandir symlink symlinkat truncate unlink unlinkat utime utimensat utimes write writev";
/// The same in WASI 0.1, which a component's adapter exports.
const ADAPTER: &str = "fd_filestat_set_size fd_filestat_set_times fd_pwrite fd_readdir fd_write \
    path_create_directory path_filestat_set_times path_link path_open path_remove_directory \
    path_rename path_symlink path_unlink_file";
/// What C compilers call `main`.
const MAINS: [&str; 2] = ["__main_argc_argv", "__original_main"];

/// `raw` demangled, and without the hash that ends a Rust name.
pub(super) fn demangled(raw: &str) -> String {
    let short = Some(raw).filter(|raw| raw.len() <= LONGEST);
    let rust = || Some(format!("{:#}", rustc_demangle::try_demangle(short?).ok()?));
    let cpp = || {
        cpp_demangle::Symbol::new(short.filter(|own| own.starts_with("_Z"))?).ok()?.demangle().ok()
    };
    let mut name = rust().or_else(cpp).unwrap_or_else(|| raw.into());
    // The linker may have demangled it, but for that.
    if let Some((path, hash)) = name.rsplit_once("::h")
        && hash.len() == 16
        && hash.bytes().all(|byte| byte.is_ascii_hexdigit())
    {
        name.truncate(path.len());
    }
    name.truncate(name.floor_char_boundary(LONGEST));
    name
}

/// A C++ name, for all of its overloads.
pub(super) fn without_parameters(name: &str) -> &str {
    name.split_once('(').map_or(name, |(name, _)| name)
}

/// Whether `name`, in the module called `module`, only passes a program's calls on.
pub(super) fn is_library(module: Option<&str>, name: &str) -> bool {
    let name = name.trim_start_matches(['<', '&']);
    module.is_some_and(|module| module.starts_with("wit-component:"))
        || (name.starts_with("__") && !MAINS.contains(&name))
        // The go-betweens of a component are known only by the numbers that they are exported under.
        || name.bytes().all(|byte| byte.is_ascii_digit())
        || LIBRARIES.iter().any(|start| name.starts_with(start))
        || C_LIBRARY.split(' ').chain(ADAPTER.split(' ')).any(|own| own == name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_of_rust_and_cpp_read_as_in_their_source() {
        for (raw, name) in [
            ("_ZN3web4auth11check_login17h0123456789abcdefE", "web::auth::check_login"),
            ("web::auth::check_login::h0123456789abcdef", "web::auth::check_login"),
            ("_RNvNtCs1234_3web4auth11check_login", "web::auth::check_login"),
            ("_ZN4auth11check_loginEPKci", "auth::check_login(char const*, int)"),
            ("i", "i"),
        ] {
            assert_eq!(demangled(raw), name);
        }
        assert_eq!(without_parameters("auth::check_login(char const*, int)"), "auth::check_login");
    }
}
