//! A stub that replaces the `rust-criu` crate, because wasmlsm does not support checkpoints.
//!
//! libcontainer always depends on `rust-criu`, which needs a newer `protobuf` than runwasi allows.
//! This crate declares the items that libcontainer uses. No value of [`Criu`] can exist, so none of
//! its methods can ever be called.

#![forbid(unsafe_code)]

use std::error::Error;

/// A connection to CRIU. The type has no values.
#[derive(Debug)]
pub enum Criu {}

/// How CRIU treats cgroups. The type has no values.
#[derive(Debug, Clone)]
pub enum CgMode {}

/// Declares the methods that libcontainer calls on a [`Criu`]. Their bodies are unreachable.
macro_rules! methods {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {$(
        #[doc(hidden)]
        pub fn $name(&mut self, $(_: $argument),*) $(-> $result)? {
            match *self {}
        }
    )*};
}

impl Criu {
    /// Always fails, because checkpoints are not supported.
    pub fn new() -> Result<Self, Box<dyn Error>> {
        Err("wasmlsm takes no checkpoints".into())
    }

    methods! {
        add_external(String);
        cgroups_mode(CgMode);
        dump() -> Result<(), Box<dyn Error>>;
        get_criu_version() -> Result<u32, Box<dyn Error>>;
        set_empty_net_ns(bool);
        set_ext_unix_sk(bool);
        set_external_mount(String, String);
        set_file_locks(bool);
        set_images_dir_fd(i32);
        set_leave_running(bool);
        set_link_remap(bool);
        set_log_file(String);
        set_log_level(i32);
        set_manage_cgroups(bool);
        set_orphan_pts_master(bool);
        set_page_server(String, i32);
        set_pid(i32);
        set_root(String);
        set_shell_job(bool);
        set_tcp_established(bool);
        set_tcp_skip_in_flight(bool);
        set_work_dir_fd(i32);
    }
}

/// The key of a namespace in a checkpoint. libcontainer calls this only after it has created a
/// [`Criu`], so the result is never used.
pub fn criu_ns_to_key(name: &str) -> String {
    name.into()
}
