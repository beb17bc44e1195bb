//! `wasmlsm pack`: writes an OCI image archive with a Wasm module or component, and the files, policy
//! and settings that it runs with.

mod archive;
mod rootfs;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use archive::Image;
use oci_spec::distribution::Reference;
use oci_spec::image::Config;
use rootfs::{FileId, Owner, RootFs, file_id};
use wasmlsm_policy::document::{self, Format, Style};
use wasmlsm_policy::{image, path, printable};

use crate::support::policy_input;

#[derive(clap::Args)]
pub struct Args {
    /// A `.wasm` or `.wat` file
    module: PathBuf,
    /// The image's name, such as `example.com/app:1`
    #[arg(short, long, value_name = "REF")]
    tag: String,
    /// The archive to write, for `ctr image import`, `nerdctl load` or `docker load`
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// Store the module as a Wasm layer for the platform wasip1/wasm, instead of as a file in a
    /// root filesystem
    #[arg(long)]
    layer: bool,
    /// Put the file or directory SRC into the image as DEST. A file goes into a DEST that ends with
    /// `/`
    #[arg(long, value_name = "SRC:DEST")]
    add: Vec<String>,
    /// A policy document for the image to carry. It takes effect only where it is accepted, as
    /// with the annotation `wasmlsm.io/image-policy=accept`
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// Set an environment variable
    #[arg(long, short, value_name = "NAME=VALUE")]
    env: Vec<String>,
    /// The working directory, which is created in the image
    #[arg(long, short, value_name = "DIR")]
    workdir: Option<String>,
    /// The user to run as, who also owns the added files and the working directory
    #[arg(long, short, value_name = "UID[:GID]")]
    user: Option<String>,
}

pub fn run(args: &Args) -> Result<()> {
    let Args { module, tag, output, layer, .. } = args;
    let reference: Reference = tag.parse().map_err(|error| {
        anyhow!("`{tag}` is not a valid image name ({error}); write it as `example.com/app:1`")
    })?;
    ensure!(
        reference.digest().is_none(),
        "`{tag}` has a digest, but the digest is computed from the image; give a tag instead"
    );
    let binary = read_module(module)?;
    for input in [module].into_iter().chain(&args.policy) {
        args.check_not_output(input)?;
    }
    let stem = module.file_stem().unwrap_or_default().to_string_lossy().replace('#', "_");
    let entrypoint = format!("/{stem}.wasm");
    let (workdir, user) = (args.workdir()?, args.user.as_deref().map(parse_user).transpose()?);

    let mut process = Config::default();
    process.set_entrypoint(Some(vec![entrypoint.clone()]));
    process.set_env(Some(args.environment()?).filter(|variables| !variables.is_empty()));
    process.set_working_dir(workdir.as_ref().map(|workdir| workdir.to_string_lossy().into()));
    process.set_user(user.as_ref().map(|(text, _)| text.clone()));

    let mut rootfs = RootFs::new();
    if !layer {
        rootfs.add_bytes(entrypoint.as_ref(), binary.clone())?;
    }
    let owner = user.map_or(Owner::ROOT, |(_, owner)| owner);
    args.add_files(&mut rootfs, entrypoint.as_ref(), &workdir.unwrap_or("/".into()), owner)?;
    // An image that is nothing but a Wasm layer stays in the form that other Wasm runtimes expect.
    let has_files =
        !layer || !args.add.is_empty() || args.policy.is_some() || args.workdir.is_some();
    let image = Image {
        reference: &reference,
        process,
        rootfs: has_files.then_some(&rootfs),
        wasm_layer: layer.then_some(&binary),
    };

    let directory = output.parent().filter(|directory| *directory != "").unwrap_or(Path::new("."));
    let write = || -> Result<()> {
        let mut staged = tempfile::Builder::new()
            .permissions(fs::Permissions::from_mode(0o644))
            .tempfile_in(directory)?;
        image.write(&mut staged, tempfile::tempfile_in(directory)?)?;
        Ok(staged.persist(output).map(drop).map_err(|error| error.error)?)
    };
    write().with_context(|| format!("cannot write {}", output.display()))?;
    outln!("{}: {}", output.display(), reference.whole());
    Ok(())
}

impl Args {
    fn check_not_output(&self, input: &Path) -> Result<()> {
        ensure!(
            id_of(input).is_none_or(|input| Some(input) != id_of(&self.output)),
            "the archive would replace {}; choose another output file",
            input.display()
        );
        Ok(())
    }

    fn workdir(&self) -> Result<Option<PathBuf>> {
        let Some(workdir) = &self.workdir else { return Ok(None) };
        ensure!(
            workdir.starts_with('/'),
            "`--workdir {}` is not an absolute path; write it as `/app`",
            printable(workdir)
        );
        Ok(Some(path::absolute(Path::new("/"), workdir.as_ref())))
    }

    /// Returns the `--env` variables. If a name is repeated, its last value is kept.
    fn environment(&self) -> Result<Vec<String>> {
        let mut variables: Vec<String> = Vec::new();
        for variable in &self.env {
            let name = variable.split_once('=').map(|(name, _)| name);
            let name = name.filter(|name| !name.is_empty() && name.trim() == *name);
            let name = name.with_context(|| {
                format!("`--env {}` is not a variable; write NAME=VALUE", printable(variable))
            })?;
            variables.retain(|earlier| earlier.split('=').next() != Some(name));
            variables.push(variable.clone());
        }
        Ok(variables)
    }

    /// Adds the files of `--add`, the policy and the working directory to `rootfs`.
    fn add_files(
        &self,
        rootfs: &mut RootFs,
        entrypoint: &Path,
        workdir: &Path,
        owner: Owner,
    ) -> Result<()> {
        // A project's directory often contains the previous archive, and the module and the policy,
        // which are in the image already.
        let (output, module) = (id_of(&self.output), id_of(&self.module));
        let policy = self.policy.as_deref().and_then(id_of);
        let is_left_out = |destination: &Path, id| {
            Some(id) == output
                || (Some(id) == module && destination == entrypoint)
                || (Some(id) == policy && destination == image::POLICY_PATH)
        };
        for text in &self.add {
            let mut add = || {
                let (source, destination) = parse_addition(text, workdir)?;
                self.check_not_output(source)?;
                ensure!(
                    destination != entrypoint || id_of(source) == module,
                    "the module is {} in the image; choose another path",
                    entrypoint.display()
                );
                rootfs.add_tree(source, &destination, owner, is_left_out)
            };
            add().with_context(|| format!("`--add {}`", printable(text)))?;
        }
        if let Some(file) = &self.policy {
            rootfs.add_bytes(image::POLICY_PATH.as_ref(), read_policy(file, workdir)?.into())?;
        }
        rootfs.add_directory(workdir, owner).context("`--workdir`")
    }
}

fn id_of(path: &Path) -> Option<FileId> {
    path.metadata().ok().as_ref().map(file_id)
}

/// Splits `SRC:DEST`, and returns SRC and the absolute path that it gets in the image.
fn parse_addition<'a>(text: &'a str, workdir: &Path) -> Result<(&'a Path, PathBuf)> {
    let (source, destination) = text
        .rsplit_once(':')
        .filter(|(source, destination)| !source.is_empty() && !destination.is_empty())
        .context("it needs two paths; write SRC:DEST, such as `static:/srv`")?;
    ensure!(
        !(text.matches(':').count() > 1 && ["ro", "rw"].contains(&destination)),
        "`:{destination}` has no meaning here; write SRC:DEST, and give rights in the policy"
    );
    let names_directory = matches!(destination.rsplit('/').next(), Some("" | "." | ".."));
    let (source, mut destination) =
        (Path::new(source), path::absolute(workdir, destination.as_ref()));
    if names_directory && !source.is_dir() {
        destination.extend(source.file_name());
    }
    Ok((source, destination))
}

/// Parses `UID[:GID]`, and returns its normalized text too. Names are refused, because clients look
/// them up in an `/etc/passwd` that the image does not have.
fn parse_user(text: &str) -> Result<(String, Owner)> {
    let number = |id: &str| {
        let id = id.trim().parse().ok().and_then(|id: i32| u32::try_from(id).ok());
        id.with_context(|| {
            format!(
                "`--user {}` is not a numeric user; write UID or UID:GID with numbers from 0 to {}, \
                 such as `1000:1000`",
                printable(text),
                i32::MAX
            )
        })
    };
    let (uid, gid) = match text.split_once(':') {
        Some((uid, gid)) => (number(uid)?, Some(number(gid)?)),
        None => (number(text)?, None),
    };
    let text = gid.map_or(uid.to_string(), |gid| format!("{uid}:{gid}"));
    Ok((text, Owner { uid, gid: gid.unwrap_or(0) }))
}

/// Reads a policy document in any syntax and encoding, and returns it as YAML without comments.
fn read_policy(file: &Path, workdir: &Path) -> Result<String> {
    let (name, text) = (file.to_string_lossy(), policy_input::read(file)?);
    let policy = document::parse(&name, &text, Format::of(file), Some(workdir))?;
    let yaml = document::write(&policy, Style::Yaml);
    image::parse_policy(&name, yaml.as_bytes(), Some(workdir))?;
    Ok(yaml)
}

/// Reads a module or component, converts the text format to binary, and checks that it parses.
fn read_module(module: &Path) -> Result<Vec<u8>> {
    let name = module.display();
    let bytes = fs::read(module).with_context(|| format!("cannot read {name}"))?;
    if !bytes.starts_with(b"\0asm")
        && module.extension().is_none_or(|extension| !extension.eq_ignore_ascii_case("wat"))
    {
        bail!(
            "{name} is not WebAssembly; give a `.wasm` file, or a text file whose name ends in `.wat`"
        );
    }
    let binary = wat::Parser::new().parse_bytes(Some(module), &bytes)?.into_owned();
    let parsed =
        wasmparser::Parser::new(0).parse_all(&binary).try_for_each(|payload| payload.map(drop));
    parsed.map_err(|error| anyhow!("{name} is damaged ({error}); build or copy it again"))?;
    Ok(binary)
}
