//! Passes the programs through this kernel's verifier. Nothing is attached or pinned.
//!
//! The canary shows only that one small program loads. Whether the others do depends on the kernel
//! and on the clang that compiled them.

use std::borrow::Cow;
use std::fs;
use std::path::Path;

use super::programs::{Family, is_unsupported};
use super::support::{Availability, check_node};
use crate::error::Doing;
use crate::{Error, Result};

/// Where the compiled programs come from.
#[derive(Debug, Clone, Copy)]
pub enum Objects<'a> {
    /// This build.
    BuiltIn,
    /// A directory with the files that this crate's build script writes.
    Directory(&'a Path),
}

/// What the kernel said to each family of programs that tasks on this node would load.
#[derive(Debug, Default)]
pub struct Report {
    /// The families that it accepted.
    pub loaded: Vec<&'static str>,
    /// The families that it did not accept, each with its error.
    pub rejected: Vec<(&'static str, Error)>,
}

/// Loads the programs that report denials and, if `has_lsm`, those that enforce.
///
/// A kernel need not offer the hooks of the former, so a family of them can be in neither list.
pub fn load_all(objects: Objects<'_>, has_lsm: bool) -> Result<Availability<Report>> {
    if let Err(why) = check_node()? {
        return Ok(Err(why));
    }
    let mut report = Report::default();
    // Returns whether the kernel offers the family's hooks.
    let mut load = |family: Family| -> Result<bool> {
        let loaded = family.load(&objects.read(family)?, |_| true, |_| None);
        match loaded.doing(&format!("load the `{}` programs", family.name())) {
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
    }
    Ok(Ok(report))
}

impl Objects<'_> {
    fn read(self, family: Family) -> Result<Cow<'static, [u8]>> {
        match self {
            Self::BuiltIn => Ok(family.object().into()),
            Self::Directory(directory) => {
                let path = directory.join(format!("{}.o", family.source()));
                Ok(fs::read(&path).doing_to("read", &path)?.into())
            }
        }
    }
}
