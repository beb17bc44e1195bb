//! Builds a container with libcontainer: step 1 of `task/lifecycle.rs`.

use std::fs;

use anyhow::{Context, Result, ensure};
use containerd_shim::protos::api::Mount;
use containerd_shimkit::zygote::WireFd;
use libcontainer::container::builder::ContainerBuilder;
use libcontainer::syscall::syscall::SyscallType;
use oci_spec::runtime::LinuxNamespaceType;
use serde::{Deserialize, Serialize};

use super::fork::{self, ChildFds};
use super::{libcontainer_call, rootfs, spec_fixups, userns};
use crate::init::InitExecutor;
use crate::oci::bundle::Bundle;
use crate::oci::bundle_lock;
use crate::worker::Job;

/// Checks that the task will share neither its mount namespace nor its cgroup, since its rules are
/// attached to those. Then creates the shim's directory in the bundle and mounts the root.
pub fn prepare_bundle(bundle: &Bundle, root_mounts: &[Mount]) -> Result<()> {
    ensure!(
        bundle.has_new_namespace(LinuxNamespaceType::Mount),
        "the spec gives the task no mount namespace of its own, which its file rules need; add one"
    );
    bundle.cgroup.check_empty()?;
    let directory = Bundle::state_directory(&bundle.path);
    fs::create_dir(&directory).with_context(|| format!("cannot make {}", directory.display()))?;
    bundle_lock::create(bundle)?;
    root_mounts.iter().try_for_each(|mount| rootfs::mount(mount, &bundle.rootfs_mount_point()))
}

/// The job that builds the container. It ends only when init has confined itself or has failed.
#[derive(Serialize, Deserialize)]
pub struct BuildContainer {
    pub bundle: Bundle,
    pub fds: ChildFds,
}

impl Job for BuildContainer {
    type Output = ();
    const DIES_WITH_SERVER: bool = true;

    fn execute(self) -> Result<()> {
        let Self { bundle, fds: ChildFds { channel, stdio } } = self;
        let [stdin, stdout, stderr] = stdio.map(WireFd::into_inner);
        libcontainer_call::enter_bundle(&bundle)?;
        fork::prepare_to_fork()?;
        let (limits, _namespaces) = bundle.rewrite_spec(|spec| {
            spec_fixups::apply(spec, &bundle)?;
            let limits = bundle.cgroup.rewrite_resources(&mut spec["linux"]["resources"])?;
            Ok((limits, userns::prepare(spec, &bundle)?))
        })?;
        let (path, cgroup) = (bundle.path.clone(), bundle.cgroup.clone());
        let builder = ContainerBuilder::new(bundle.id.clone(), SyscallType::Linux)
            .with_root_path(libcontainer_call::state_root(&bundle))?
            .with_pid_file(Some(bundle.pid_file()))?
            .with_stdin(stdin)
            .with_stdout(stdout)
            .with_stderr(stderr)
            .with_executor(InitExecutor::new(bundle, channel.into_inner().into()))
            .as_init(path)
            .with_systemd(cgroup.is_systemd());
        cgroup.join_other_hierarchies()?;
        libcontainer_call::with_causes(|| builder.build().map(drop))
            .context("cannot build the container")?;
        cgroup.finish_limits(&limits)
    }
}
