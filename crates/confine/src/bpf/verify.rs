//! Checks that this kernel's verifier accepts the programs, without attaching or pinning them.
//!
//! [`try_probe`](super::try_probe) shows only that one small program loads. Whether the others load
//! depends on the kernel and on the version of clang that compiled them.

use std::borrow::Cow;
use std::fs;
use std::path::Path;

use super::probe::{Availability, check_node};
use super::programs::{Family, is_unsupported};
use crate::error::Context;
use crate::{Error, Result};

/// Where the compiled objects come from.
#[derive(Debug, Clone, Copy)]
pub enum Objects<'a> {
    /// The objects that are embedded in this program.
    BuiltIn,
    /// A directory with the object files that this crate's build script writes.
    Directory(&'a Path),
}

/// The result of loading each family of programs that tasks on this node would use.
#[derive(Debug, Default)]
pub struct Report {
    /// The families that the kernel accepted.
    pub loaded: Vec<&'static str>,
    /// The families that the kernel rejected, each with its error.
    pub rejected: Vec<(&'static str, Error)>,
}

/// Loads the programs that report events and, if `has_lsm` is set, those of the BPF LSM.
///
/// A kernel may lack the hooks of a reporting family. That family is then in neither list.
pub fn load_all(objects: Objects<'_>, has_lsm: bool) -> Result<Availability<Report>> {
    if let Err(reason) = check_node()? {
        return Ok(Err(reason));
    }
    let mut report = Report::default();
    // The closure returns whether the kernel has the family's hooks.
    let mut load = |family: Family| -> Result<bool> {
        let loaded = family.load(&objects.read(family)?, |_| true, |_| None);
        match loaded.context(&format!("load the `{}` programs", family.name())) {
            Ok(_) => report.loaded.push(family.name()),
            Err(error) if is_unsupported(&error) && !Family::LSM.contains(&family) => {
                return Ok(false);
            }
            Err(error) => report.rejected.push((family.name(), error)),
        }
        Ok(true)
    };
    for family in Family::LSM.into_iter().filter(|_| has_lsm) {
        load(family)?;
    }
    if load(Family::WatchFile)? {
        load(Family::WatchNet)?;
        load(Family::WatchIpc)?;
    } else {
        load(Family::WatchLandlock)?;
        load(Family::WatchExit)?;
    }
    Ok(Ok(report))
}

impl Objects<'_> {
    pub(super) fn read(self, family: Family) -> Result<Cow<'static, [u8]>> {
        match self {
            Self::BuiltIn => Ok(family.object().into()),
            Self::Directory(directory) => {
                let path = directory.join(format!("{}.o", family.source()));
                Ok(fs::read(&path).path_context("read", &path)?.into())
            }
        }
    }
}
