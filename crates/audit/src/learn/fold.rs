//! Makes a policy shorter by giving a folder the rights of the rules beneath it.
//!
//! What else is in a folder is not known here. So a fold counts as wider the nearer its folder is
//! to `/` and the more harm its rights can do, and the one with the least width for each rule that
//! it saves goes first.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use wasmlsm_policy::Rights;
use wasmlsm_policy::edit::is_within;
use wasmlsm_policy::path::KERNEL_FOLDERS;

use super::Paths;

/// Where secrets are mounted by custom, for logs that do not say.
const SECRETS: [&str; 2] = ["/run/secrets", "/var/run/secrets"];
/// The rights by which a file gets new content.
const FILLING: Rights = Rights::WRITE.union(Rights::APPEND).union(Rights::MAKE_FILE);
/// A folder is taken to hold this many times as much as one within it.
const FAN_OUT: f64 = 8.0;

/// Rights that a folder was given so that the policy is shorter.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Widening {
    /// The folder.
    pub folder: PathBuf,
    /// What it did not have.
    pub rights: Rights,
    /// How many rules beneath it that stands for.
    pub replaces: usize,
}

#[derive(Debug, Default)]
pub(super) struct Guards {
    pub secrets: HashSet<PathBuf>,
    pub programs: HashSet<PathBuf>,
}

impl Guards {
    pub fn may_fold_into(&self, folder: &Path) -> bool {
        let mut secrets = self.secrets.iter().map(PathBuf::as_path).chain(SECRETS.map(Path::new));
        folder.parent().is_some()
            && !is_within(folder, &["/proc", "/sys", "/dev"])
            && !secrets.any(|secret| secret.starts_with(folder) || folder.starts_with(secret))
    }
}

/// The rights that `paths` give on `path`.
fn granted(paths: &Paths, path: &Path) -> Rights {
    // For a Wasm guest, a rule on `/` does not reach into these.
    let reaching =
        path.ancestors().filter(|own| own.parent().is_some() || !is_within(path, &KERNEL_FOLDERS));
    reaching.filter_map(|own| paths.get(own).copied()).collect()
}

/// Takes from each path the rights that it has from above, or from `wider`.
pub(super) fn minimise(paths: &mut Paths, wider: Option<&Paths>) {
    let own = |(path, rights): (&PathBuf, &Rights)| {
        let above = path.parent().filter(|_| !KERNEL_FOLDERS.iter().any(|own| path == *own));
        let above = above.map_or(Rights::empty(), |folder| granted(paths, folder));
        let left = *rights - above - wider.map_or(Rights::empty(), |wider| granted(wider, path));
        (!left.is_empty()).then(|| (path.clone(), left.as_flags_give()))
    };
    *paths = paths.iter().filter_map(own).collect();
}

fn is_exposed(rights: Rights) -> bool {
    rights.contains(Rights::EXECUTE) && rights.intersects(FILLING)
}

/// The paths that are both writable and executable.
pub(super) fn exposed(paths: &Paths) -> HashSet<PathBuf> {
    if !paths.values().any(|rights| rights.contains(Rights::EXECUTE)) {
        return HashSet::new();
    }
    paths.keys().filter(|path| is_exposed(granted(paths, path))).cloned().collect()
}

fn width(folder: &Path, rights: Rights) -> f64 {
    let harm = |right: Rights| match right {
        Rights::LIST | Rights::REFER | Rights::APPEND | Rights::TRUNCATE => 0.25,
        Rights::READ => 1.0,
        _ => 4.0,
    };
    folder.ancestors().fold(rights.iter().map(harm).sum(), |width, _| width / FAN_OUT)
}

/// For each folder, how many paths beneath it have each set of rights.
fn census(paths: &Paths) -> HashMap<&Path, Vec<(Rights, usize)>> {
    let mut census = HashMap::<_, Vec<_>>::new();
    for (path, rights) in paths {
        for folder in path.ancestors().skip(1) {
            let sets = census.entry(folder).or_default();
            match sets.iter_mut().find(|(own, _)| own == rights) {
                Some((_, count)) => *count += 1,
                None => sets.push((*rights, 1)),
            }
        }
    }
    census
}

/// Makes the narrowest folds that save up to `excess` rules. `union` is all that the task will have.
pub(super) fn round(
    paths: &mut Paths,
    union: &Paths,
    guards: &Guards,
    excess: usize,
) -> Vec<Widening> {
    let in_union = census(union);
    let mut candidates = Vec::new();
    for (folder, sets) in
        census(paths).into_iter().filter(|(folder, _)| guards.may_fold_into(folder))
    {
        let (has, held) = (granted(paths, folder), granted(union, folder));
        let beneath: Rights =
            in_union.get(folder).into_iter().flatten().map(|(own, _)| *own).collect();
        let each = sets.iter().map(|(own, _)| *own);
        let harmless = each.clone().filter(|own| !own.intersects(Rights::CHANGE)).collect();
        for mask in each.clone().chain([harmless, each.collect()]) {
            let rights = (mask - has).as_flags_give();
            let replaces: usize =
                sets.iter().filter(|(own, _)| (rights | has).contains(*own)).map(|own| own.1).sum();
            let saved = replaces.saturating_sub((!paths.contains_key(folder)).into());
            let exposes = rights.intersects(FILLING | Rights::EXECUTE)
                && [(FILLING, Rights::EXECUTE), (Rights::EXECUTE, FILLING)].iter().any(
                    |(one, other)| {
                        rights.intersects(*one) && (rights | held | beneath).intersects(*other)
                    },
                );
            if saved > 0 && !rights.is_empty() && !exposes {
                let useful = u32::try_from(saved.min(excess)).unwrap_or(u32::MAX);
                let price = width(folder, rights) / f64::from(useful);
                candidates.push((
                    price,
                    saved,
                    Widening { folder: folder.into(), rights, replaces },
                ));
            }
        }
    }
    let order = |own: &Widening| (own.folder.clone(), own.rights.bits());
    candidates.sort_by(|one, other| {
        one.0.total_cmp(&other.0).then_with(|| order(&one.2).cmp(&order(&other.2)))
    });

    // A fold changes the price of those above and beneath it, which wait for the next round.
    let (mut made, mut left) = (Vec::new(), excess);
    let (mut folded, mut above) = (HashSet::<PathBuf>::new(), HashSet::<PathBuf>::new());
    let cheapest = candidates.first().map_or(0.0, |(price, ..)| *price);
    for (_, saved, widening) in
        candidates.into_iter().take_while(|(price, ..)| *price <= 2.0 * cheapest)
    {
        let folder = &widening.folder;
        let is_near = above.contains(folder) || folder.ancestors().any(|own| folded.contains(own));
        if is_near || (saved > left && !made.is_empty()) {
            continue;
        }
        above.extend(folder.ancestors().map(PathBuf::from));
        folded.insert(folder.clone());
        *paths.entry(folder.clone()).or_default() |= widening.rights;
        left = left.saturating_sub(saved);
        made.push(widening);
    }
    made
}
