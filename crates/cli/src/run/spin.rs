//! Loads a Spin application from an image archive, for `wasmlsm run`.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use tempfile::TempDir;
use wasmlsm_guest::Invocation;
use wasmlsm_policy::node::Config;
use wasmlsm_policy::rule::{Action, Protocol};
use wasmlsm_policy::{NetAccess, Policy, Preopen, printable};
use wasmlsm_spin::{Application, Image, LISTEN_VARIABLE};

use super::code::{self, CodeGuards};
use crate::support::image_archive::{self, Archive};

/// How many components are compiled at once. Each compiler already uses every processor.
const COMPILERS: usize = 2;

/// A Spin application, and the archive that has its layers.
pub struct SpinRun {
    pub application: Application,
    archive: Archive,
    image: Image,
    /// Whether the user has set [`LISTEN_VARIABLE`].
    has_address: bool,
    /// The components' files, which are removed when the run ends.
    files: TempDir,
}

/// The directory with the compiled code of each component, by the digest of its Wasm.
pub type ComponentCode = BTreeMap<String, (PathBuf, CodeGuards)>;

impl SpinRun {
    /// Returns `None` if the command of `invocation` is not an image archive.
    pub fn find(invocation: &Invocation) -> Result<Option<Self>> {
        let path = Path::new(invocation.file());
        if !path.is_file() || !image_archive::is_archive(path) {
            return Ok(None);
        }
        let archive = Archive::open(path)?;
        let mut images = archive.images()?;
        images.retain(image_archive::Image::is_spin);
        let listed = match &images[..] {
            [listed] => listed,
            [] => bail!(
                "it is an image archive without a Spin application; give the Wasm file, or run the \
                 image as a container"
            ),
            _ => bail!("it has {} Spin applications; save one image alone", images.len()),
        };
        let image = Image::open(listed.spin_layers.clone(), &listed.config, &archive)?;
        let files = TempDir::with_prefix_in("wasmlsm-", std::env::temp_dir().canonicalize()?)
            .context("cannot make a directory for the application's files")?;
        let application = image.load(&invocation.variables, files.path())?;
        image.unpack_files(&application, files.path(), &archive)?;
        let has_address = (invocation.variables.iter().filter_map(|pair| pair.split_once('=')))
            .any(|(name, value)| name == LISTEN_VARIABLE && !value.trim().is_empty());
        Ok(Some(Self { application, archive, image, has_address, files }))
    }

    pub fn files_directory(&self) -> &Path {
        self.files.path()
    }

    /// Fails for a directory that the components would not get, or through which one of them could
    /// read the files of another.
    pub fn check_preopens(&self, preopens: &[Preopen]) -> Result<()> {
        for preopen in preopens {
            let (name, path) = (printable(preopen.name()), preopen.path().display());
            ensure!(
                !["/", "."].contains(&preopen.name()),
                "`{name}` is where each component has its own files; give {path} another name, as \
                 in `--mapdir {path}::/data`"
            );
            ensure!(
                !self.files.path().starts_with(preopen.path()),
                "{path} contains the files of every component; give a directory beneath it, or set \
                 TMPDIR to one outside it"
            );
        }
        Ok(())
    }

    /// Narrows `policy` to what the application lists, and sets the address to listen on.
    ///
    /// Only the user's own flags make the environment, so an address from there needs no rule.
    pub fn adjust(&self, policy: &mut Policy) -> Result<()> {
        let address = Some(self.application.listen).filter(|_| self.has_address);
        policy.http.listen = policy.http.listen.or(address);
        ensure!(
            policy.http.listen.is_some()
                || NetAccess::of(policy.requested()).ever_allows(Action::Bind, Protocol::Tcp),
            "a Spin application needs an address to listen on; add `--http-listen 127.0.0.1:3000`"
        );
        self.application.restrict(policy)
    }

    pub fn compile(&self, config: &Config) -> Result<ComponentCode> {
        self.application.compile_each(COMPILERS, |component| {
            let wasm = self.image.read_wasm(&component.digest, &self.archive)?;
            code::find_or_compile_bytes(wasm, config)
        })
    }

    /// Opens the directory with the code of each component, in the order of the components.
    pub fn open_code(&self, code: &ComponentCode) -> Result<Vec<OwnedFd>> {
        let components = self.application.components.iter();
        components.map(|component| Ok(File::open(&code[&component.digest].0)?.into())).collect()
    }
}
