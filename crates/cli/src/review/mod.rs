//! `wasmlsm reviews`, `diff`, `commit` and `discard`.

mod cleaner;
mod commit;
mod show;

use std::path::PathBuf;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Result, bail, ensure};
pub use commit::Commit;
use serde_json::{Value, json};
pub use show::line;
use wasmlsm_policy::{path, printable};
use wasmlsm_review::{About, Change, Layer, Review};

use crate::pick::{self, Scope};
use crate::places::{Places, unless_root};
use crate::table;

#[derive(clap::Args)]
pub struct List {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    places: Places,
}

#[derive(clap::Args)]
pub struct Diff {
    #[command(flatten)]
    held: Held,
    /// Only these files and folders, as the task or the node names them
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Leave out the text diffs
    #[arg(long)]
    name_only: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct Discard {
    #[command(flatten)]
    held: Held,
}

#[derive(clap::Args)]
struct Held {
    /// An id that `wasmlsm reviews` lists, a container's name, POD or POD/CONTAINER
    id: String,
    #[command(flatten)]
    scope: Scope,
    #[command(flatten)]
    places: Places,
}

fn every(places: &Places) -> Result<Vec<Review>> {
    let mut all = Vec::new();
    for dir in places.both(|config| config.reviews)? {
        all.extend(wasmlsm_review::reviews(&dir)?);
    }
    Ok(all)
}

/// What tells it from other runs of its task.
fn full_id(review: &Review) -> String {
    let name = review.path().file_name().unwrap_or_default().to_string_lossy();
    printable(&format!("{}@{}", review.about.identity.task, name.get(5..14).unwrap_or_default()))
}

/// The shortest id that tells it from the others of `all`.
pub fn id_among(all: &[Review], review: &Review) -> String {
    let task = &review.about.identity.task;
    let is_alone = all.iter().filter(|own| own.about.identity.task == *task).count() == 1;
    if is_alone { printable(task) } else { full_id(review) }
}

impl Held {
    fn find(&self) -> Result<Review> {
        let all = every(&self.places)?;
        if let Some(review) = all.iter().find(|own| full_id(own) == self.id) {
            return Ok(review.clone());
        }
        let (id, known) = (
            printable(&self.id),
            all.into_iter().map(|own| (own.about.identity.clone(), own)).collect(),
        );
        match &self.scope.pick(&self.id, known)?[..] {
            [] => bail!(
                "nothing of `{id}` is held{}: it changed nothing, or that was committed or discarded; `wasmlsm reviews` lists what is",
                unless_root()
            ),
            [(_, review)] => Ok(review.clone()),
            several => bail!(
                "several runs of `{id}` have changes; name one, the oldest first: {}",
                Vec::from_iter(several.iter().map(|(_, own)| full_id(own))).join(", ")
            ),
        }
    }
}

/// Each layer with those of its changes that `paths` name, or all. The new folders that such a
/// change needs come with it.
fn select(review: &Review, paths: &[PathBuf]) -> Result<Vec<(Layer, Vec<Change>)>> {
    let (mut selected, mut is_used) = (Vec::new(), vec![false; paths.len()]);
    for layer in review.layers()? {
        let mut changes = layer.changes()?;
        let (name, source) =
            (path::absolute("/".as_ref(), &layer.folder.name), &layer.folder.source);
        let mut wanted = Vec::new();
        for (path, is_used) in paths.iter().zip(&mut is_used) {
            let whole = path::absolute(&std::env::current_dir()?, path);
            let tops = path.is_absolute().then_some(&name).into_iter().chain([source]);
            let within = tops.filter_map(|top| match top.starts_with(&whole) {
                true => Some("".as_ref()),
                false => whole.strip_prefix(top).ok(),
            });
            let found = within
                .map(PathBuf::from)
                .find(|own| changes.iter().any(|change| change.path.starts_with(own)));
            *is_used |= found.is_some();
            wanted.extend(found);
        }
        let is_needed = |change: &Change, path: &PathBuf| {
            let is_way = path.starts_with(&change.path)
                && (change.kind == wasmlsm_review::Kind::New) == change.is_folder;
            change.path.starts_with(path) || is_way && change.kind != wasmlsm_review::Kind::Changed
        };
        changes
            .retain(|change| paths.is_empty() || wanted.iter().any(|path| is_needed(change, path)));
        selected.push((layer, changes));
    }
    for (path, is_used) in paths.iter().zip(is_used) {
        ensure!(
            is_used,
            "no change is held at {}; `wasmlsm diff --name-only` lists them",
            printable(&path.to_string_lossy())
        );
    }
    Ok(selected)
}

fn warn_if_cut_short(review: &Review, is_running: bool) {
    if review.has_overflowed() {
        anstream::eprintln!(
            "warning: the room for reviews ran out while the task was writing, so its work is not whole"
        );
    } else if review.may_have_lost_writes() && !is_running {
        anstream::eprintln!(
            "warning: the task's last writes may be missing, since it was not deleted, the node crashed or its disk was full"
        );
    }
}

impl List {
    pub fn run(&self) -> Result<()> {
        let all = every(&self.places)?;
        let (mut rows, mut objects) = (
            vec![["ID", "CONTAINER", "STARTED", "STATE", "SIZE", "FOLDERS"].map(String::from)],
            Vec::new(),
        );
        for review in &all {
            let About { identity, created, folders, .. } = &review.about;
            let id = id_among(&all, review);
            let state = if review.is_in_use() {
                "running"
            } else if review.has_overflowed() {
                "too-large"
            } else {
                "held"
            };
            let (started, size) = (
                table::time(UNIX_EPOCH + Duration::from_secs((*created).min(1 << 37))),
                review.size().ok(),
            );
            objects.push(json!({ "id": id, "identity": identity, "started": started, "state": state, "size": size, "folders": folders }));
            let sources =
                Vec::from_iter(folders.iter().map(|own| printable(&own.source.to_string_lossy())))
                    .join(", ");
            rows.push([
                id,
                pick::title(identity),
                started,
                state.into(),
                size.map_or("unknown".into(), table::size),
                sources,
            ]);
        }
        if self.json {
            table::json(&json!({ "reviews": objects }))
        } else {
            table::print(&rows)
        }
        Ok(())
    }
}

impl Diff {
    pub fn run(&self) -> Result<()> {
        let review = self.held.find()?;
        warn_if_cut_short(&review, review.is_in_use());
        let mut objects = Vec::new();
        for (layer, changes) in select(&review, &self.paths)? {
            for change in &changes {
                let diff = (!self.name_only).then(|| show::diff(&layer, change)).transpose()?;
                if self.json {
                    let mut object = show::json(&layer, change);
                    object["diff"] = diff.map(|lines| lines.join("\n")).into();
                    objects.push(object);
                } else {
                    outln!("{}", line(&layer, change));
                    show::print_diff(&diff.unwrap_or_default());
                }
            }
        }
        if self.json {
            table::json(&json!({ "changes": Value::from(objects) }));
        }
        Ok(())
    }
}

impl Discard {
    pub fn run(&self) -> Result<()> {
        let review = self.held.find()?;
        let _lock = review.lock()?;
        review.discard()?;
        outln!("Discarded the changes of {}.", pick::title(&review.about.identity));
        Ok(())
    }
}
