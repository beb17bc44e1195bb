//! Explains, by the rules, what the kernel has done.

use std::net::SocketAddr;
use std::path::Path;

use rustix::io::Errno;
use wasmlsm_policy::rule::{IpcKind, Protocol};
use wasmlsm_policy::{FileOp, FileVerdict, NetOp, Rights, When};

use super::{Judge, NetCall, Ruling};
use crate::{Board, Event, Layer, Op, Verdict};

/// The event for an operation, if it is to have one, and the taint that it brought about.
type Testimony = (Option<Event>, Option<Event>);

/// One task's rules, for operations that have had their verdict. An `error` is the kernel's refusal.
#[derive(Debug)]
pub struct Witness {
    judge: Judge,
    is_registered: bool,
}

impl Witness {
    /// `is_registered` says whether the BPF LSM holds the task.
    pub fn new(judge: Judge, is_registered: bool) -> Self {
        Self { judge, is_registered }
    }

    /// The right that opening `path` to append takes.
    pub fn right_to_append(&self, path: &Path) -> Rights {
        self.judge.right_to_append(path)
    }

    /// Explains a file operation.
    pub fn file(&self, operation: FileOp<'_>, error: Option<i32>, board: &Board) -> Testimony {
        // The kernel knows no function. What it refuses and only `startup` allows came after the taint.
        let is_tainted = board.is_tainted() || error.is_some();
        let holds = |when| when != When::Startup || !is_tainted;
        let ruling = self.judge.file(operation, &holds);
        let has_lapsed = || self.judge.files().judge(operation) == FileVerdict::Allowed;
        let layer = match &ruling.why {
            _ if error == Some(Errno::ROFS.raw_os_error()) => Layer::Mounts,
            FileVerdict::Excepted(_) if self.is_registered => Layer::Bpf,
            FileVerdict::Excepted(_) => Layer::Mounts,
            FileVerdict::Lacks(_) if self.is_registered && has_lapsed() => Layer::Bpf,
            _ => Layer::Landlock,
        };
        let otherwise = match layer {
            Layer::Mounts => "the file rules allow it, but it is mounted read-only",
            _ => {
                "the file rules allow it, so check whether it was replaced after the task started, `dev-deny`, and the node's other security modules"
            }
        };
        let event = self.judge.file_event(operation, &ruling, &holds);
        self.testify(
            Event { layer: Some(layer), ..event },
            &ruling,
            error.map(|_| otherwise),
            board,
        )
    }

    /// Explains the use of an address.
    pub fn address(
        &self,
        operation: NetOp,
        protocol: Protocol,
        address: SocketAddr,
        error: Option<i32>,
        board: &Board,
    ) -> Testimony {
        let call = NetCall { operation, protocol, address, names: &[] };
        let ruling = self.judge.address(call, board.is_tainted() || error.is_some());
        let layer = Some(if self.is_registered { Layer::Bpf } else { Layer::Landlock });
        let otherwise = "the network rules allow it, so check the node's other security modules";
        let event = Event { layer, ..self.judge.address_event(call, &ruling) };
        self.testify(event, &ruling, error.map(|_| otherwise), board)
    }

    /// `refusal` is the note for a refusal that no rule explains.
    fn testify<V>(
        &self,
        event: Event,
        ruling: &Ruling<V>,
        refusal: Option<&str>,
        board: &Board,
    ) -> Testimony {
        match (refusal, ruling.verdict) {
            (Some(_), Verdict::Denied) => (Some(event), None),
            (Some(note), _) => {
                let (verdict, layer, note) =
                    (Some(Verdict::Denied), Some(Layer::Kernel), Some(note.into()));
                (
                    Some(Event {
                        verdict,
                        layer,
                        note,
                        rule: None,
                        allow: None,
                        needs: None,
                        ..event
                    }),
                    None,
                )
            }
            // No layer judges it, as with a file that has no name any more.
            (None, Verdict::Denied) => (None, None),
            (None, _) => {
                let event = Event { layer: Some(Layer::Bpf), ..event };
                let taint =
                    ruling.taint.clone().filter(|_| board.taint()).map(|rule| event.tainting(rule));
                let is_wanted =
                    ruling.is_notable() || self.judge.is_on_trial() || board.is_tracing();
                (is_wanted.then_some(event), taint)
            }
        }
    }

    /// Explains a refusal to deal with another task.
    pub fn ipc(kind: IpcKind) -> Option<Event> {
        let (op, word) = match kind {
            IpcKind::Signal => (Op::Signal, "signal"),
            IpcKind::Unix => (Op::Unix, "unix"),
            IpcKind::SysV => (Op::Sysv, "sysv"),
            IpcKind::Ptrace => (Op::Ptrace, "ptrace"),
            IpcKind::Mq => return None,
        };
        let note =
            Some(format!("allow with ipc-allow={word} PEER, unless an `ipc-deny` forbids it"));
        Some(Event {
            verdict: Some(Verdict::Denied),
            layer: Some(Layer::Bpf),
            note,
            ..Event::of(op)
        })
    }
}
