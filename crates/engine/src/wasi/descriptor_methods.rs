//! The check of each `descriptor` method that WASI 0.2 and 0.3 have in common. There is one table, so
//! that the two versions cannot come to check a method differently.

/// Defines those methods on the linker instance `$types`.
///
/// The calling module supplies its version's types, `follows_symlink`, and the two macros
/// `define_checked_methods` and `define_metadata_methods`.
macro_rules! define_descriptor_methods {
    ($types:ident) => {
        define_checked_methods! { $types,
            set_size(fd: Fd, size: u64), |call| call.check_resize(fd.rep());
            set_times(fd: Fd, accessed: NewTimestamp, modified: NewTimestamp),
                |call| call.check_set_times(fd.rep(), None);
            set_times_at(fd: Fd, lookup: PathFlags, path: String, accessed: NewTimestamp, modified: NewTimestamp),
                |call| routing::set_times(&call, &mut fd, &mut path, follows_symlink(lookup));
            create_directory_at(fd: Fd, path: String),
                |call| call.check_create(routing::entry(&call, &mut fd, &mut path)?, FileKind::Dir);
            symlink_at(fd: Fd, target: String, path: String),
                |call| call.check_create(routing::entry(&call, &mut fd, &mut path)?, FileKind::Symlink);
            unlink_file_at(fd: Fd, path: String), |call| routing::remove(&call, &mut fd, &mut path);
            remove_directory_at(fd: Fd, path: String), |call| routing::remove(&call, &mut fd, &mut path);
            link_at(fd: Fd, lookup: PathFlags, path: String, to_fd: Fd, to: String),
                |call| call.check_hard_link(routing::entry(&call, &mut fd, &mut path)?, routing::entry(&call, &mut to_fd, &mut to)?);
        }
        define_metadata_methods! { $types,
            stat_at(fd: Fd, lookup: PathFlags, path: String),
                |call| routing::metadata(&call, &mut fd, &mut path, follows_symlink(lookup));
            metadata_hash_at(fd: Fd, lookup: PathFlags, path: String),
                |call| routing::metadata(&call, &mut fd, &mut path, follows_symlink(lookup));
            readlink_at(fd: Fd, path: String), |call| routing::metadata(&call, &mut fd, &mut path, false);
        }
    };
}
pub(super) use define_descriptor_methods;
