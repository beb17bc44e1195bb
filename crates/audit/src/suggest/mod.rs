//! Chooses the rule that a denial suggests.
//!
//! A suggested rule must pass three tests. The node accepts it, which [`wasmlsm_policy::Acceptance`]
//! decides. The operation succeeds once the rule is added. And the rule still does so in the next
//! run, which has other process ids and ports, and none of the files that this run has created. If
//! no rule passes, the denial says why.

mod devices;
pub(crate) mod files;
mod history;
pub(crate) mod ipc;
mod lasting_path;
pub(crate) mod network;
mod rule_list;

pub use history::FileHistory;

use crate::Event;

/// The start of the note on a denial that no rule can prevent.
const NO_RULE_PREFIX: &str = "no rule can allow it: ";

/// A rule to add, as the annotation `KEY=RULES`.
#[derive(Debug, Default)]
pub(crate) struct Suggestion {
    pub annotation: String,
    /// The same with the host's paths, if it is for a document that has the guest's.
    pub flag: Option<String>,
    /// Why the rule is wider than the operation, or what else the user has to know.
    pub notes: Vec<String>,
}

/// A suggestion, or the reason why no rule can help.
pub(crate) type Advice = Result<Suggestion, String>;

impl Event {
    /// Sets the `allow` field and the note from `advice`.
    pub(crate) fn advise(&mut self, advice: Advice) {
        match advice {
            Ok(Suggestion { annotation, flag, notes }) => {
                let notes = Vec::from_iter(self.note.take().into_iter().chain(notes));
                self.note = (!notes.is_empty()).then(|| notes.join("; "));
                (self.allow, self.flag) = (Some(annotation), flag);
            }
            Err(reason) => {
                (self.allow, self.note) = (None, Some(format!("{NO_RULE_PREFIX}{reason}")));
            }
        }
    }
}

/// The first of `candidates` that passes `check`, or else the reason why the first one does not.
fn first_accepted<T>(
    candidates: impl IntoIterator<Item = T>,
    check: impl Fn(&T) -> Result<(), String>,
) -> Result<T, String> {
    let mut first_reason = None;
    for candidate in candidates {
        match check(&candidate) {
            Ok(()) => return Ok(candidate),
            Err(reason) => _ = first_reason.get_or_insert(reason),
        }
    }
    Err(first_reason.unwrap_or_default())
}
