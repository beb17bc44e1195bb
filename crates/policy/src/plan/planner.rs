//! Finds the layers for each rule.

use std::fmt;

use super::{
    ABI_ALL_THREADS, ABI_TRUNCATE, Assignment, Layer, Refusal, Support, Workload, appends_only,
    is_mountable,
};
use crate::rule::{Address, FileRule, NetRule, Protocol};
use crate::{BpfMode, NetAccess, Policy, Rights};

const ABI_TCP: u32 = 4;
const ABI_IOCTL: u32 = 5;
const ABI_UDP: u32 = 10;

pub(super) struct Planner<'a> {
    policy: &'a Policy,
    workload: Workload,
    pub abi: u32,
    pub bpf: Result<(), String>,
    network: NetAccess,
    /// Those that some rule allows.
    protocols: Vec<Protocol>,
    is_open: bool,
}

impl<'a> Planner<'a> {
    pub fn new(policy: &'a Policy, workload: Workload, support: &Support) -> Result<Self, Refusal> {
        if policy.wasm_only && workload == Workload::Native {
            return Err(Refusal("the entrypoint is a native program, and this node runs only Wasm (`native = false`); use another runtime for it".into()));
        }
        let abi = support.usable_landlock().map_err(Refusal)?;
        let bpf = match policy.bpf {
            BpfMode::Off => Err("`bpf=off` turns it off; remove that annotation".into()),
            _ => support.bpf.clone(),
        };
        let network = NetAccess::of(policy);
        let protocols = Protocol::ALL.into_iter().filter(|own| network.uses(*own)).collect();
        Ok(Self { policy, workload, abi, bpf, protocols, is_open: network.is_open(), network })
    }

    pub fn assignments(&self) -> Vec<Assignment> {
        let Policy { allow, deny, audit, startup, taint, functions, .. } = self.policy;
        let mut rows = Vec::new();
        let mut row = |key, rule: &dyn fmt::Display, rights: String, layers| {
            rows.push(Assignment { key, rule: rule.to_string(), rights, layers });
        };
        for rule in &allow.fs {
            row("fs-allow", rule, rule.rights().spelled_out(), self.file_allow(rule));
        }
        for rule in &deny.fs {
            row("fs-deny", rule, rule.rights().spelled_out(), self.file_deny(rule));
        }
        for (key, rules) in [("net-allow", &allow.net), ("net-deny", &deny.net)] {
            for rule in rules {
                row(key, rule, rule.meaning(), self.network(rule, key == "net-deny"));
            }
        }
        for rule in &allow.dev {
            row("dev-allow", rule, rule.meaning(), Ok(self.gated([Layer::Landlock])));
        }
        for rule in &deny.dev {
            row("dev-deny", rule, rule.meaning(), self.need_bpf().map(|bpf| vec![bpf]));
        }
        for (key, rules) in [("ipc-allow", &allow.ipc), ("ipc-deny", &deny.ipc)] {
            for rule in rules {
                row(key, rule, rule.meaning(), self.need_bpf().map(|bpf| vec![bpf]));
            }
        }
        for rule in &startup.fs {
            row(
                "startup.fs",
                rule,
                rule.rights().spelled_out(),
                self.file_allow(rule).and(self.taint()),
            );
        }
        for rule in &startup.net {
            row("startup.net", rule, rule.meaning(), self.network(rule, false).and(self.taint()));
        }
        for rule in &taint.fs {
            row("taint.fs", rule, rule.rights().spelled_out(), self.taint());
        }
        for rule in &taint.net {
            row("taint.net", rule, rule.meaning(), self.named_host(rule).and(self.taint()));
        }
        for (name, rule) in
            functions.iter().flat_map(|(name, own)| own.iter().map(move |rule| (name, rule)))
        {
            let layers = match self.workload {
                Workload::Wasm => self.file_allow(rule).map(|_| vec![Layer::Gate]),
                Workload::Native => {
                    Err("a native program has no Wasm function; move it to `allow`".into())
                }
            };
            row("functions", &format_args!("{name}: {rule}"), rule.rights().spelled_out(), layers);
        }
        let watcher =
            || vec![if self.workload == Workload::Wasm { Layer::Gate } else { Layer::Watch }];
        for rule in &audit.fs {
            row("audit.fs", rule, rule.rights().spelled_out(), Ok(watcher()));
        }
        for rule in &audit.net {
            row("audit.net", rule, rule.meaning(), self.named_host(rule).map(|()| watcher()));
        }
        if let Some(kept) = &self.policy.capabilities {
            row("capabilities", kept, "at most these".into(), Ok(vec![Layer::Capabilities]));
        }
        if self.policy.bpf == BpfMode::Required {
            let rights = "no bpf(), module, mount or other cgroup".into();
            row("bpf", &"required", rights, self.need_bpf().map(|bpf| vec![bpf]));
        }
        rows
    }

    /// The layers that know when the task is tainted.
    fn taint(&self) -> Result<Vec<Layer>, String> {
        if self.workload == Workload::Wasm {
            let landlock = (self.abi >= ABI_ALL_THREADS).then_some(Layer::Landlock);
            return Ok(self.gated(landlock.into_iter().chain(self.need_bpf().ok())));
        }
        if self.policy.taint.is_empty() {
            return Err("nothing would ever end it; add a `taint` rule".into());
        }
        self.need_bpf().map(|bpf| vec![bpf]).map_err(|why| format!("for a native program {why}"))
    }

    fn named_host(&self, rule: &NetRule) -> Result<(), String> {
        match (&rule.address, self.workload) {
            (Address::Name(_), Workload::Native) => {
                Err("a native program looks names up by itself; write addresses".into())
            }
            _ => Ok(()),
        }
    }

    fn need_bpf(&self) -> Result<Layer, String> {
        match &self.bpf {
            Ok(()) => Ok(Layer::Bpf),
            Err(why) => Err(format!("it needs the BPF LSM, and {why}")),
        }
    }

    fn gated(&self, layers: impl IntoIterator<Item = Layer>) -> Vec<Layer> {
        let gate = (self.workload == Workload::Wasm).then_some(Layer::Gate);
        let is_present =
            |layer: &Layer| *layer != Layer::Landlock || self.abi != Support::WITHOUT_LANDLOCK;
        gate.into_iter().chain(layers).filter(is_present).collect()
    }

    fn file_allow(&self, rule: &FileRule) -> Result<Vec<Layer>, String> {
        let too_old = |flag, abi, linux| {
            format!(
                "`{flag}` needs Landlock ABI {abi} and this kernel has {}; remove the flag, or use \
                 Linux {linux} or later",
                self.abi
            )
        };
        if self.abi < ABI_TRUNCATE && rule.removes(Rights::TRUNCATE) {
            return Err(too_old("-Trunc", ABI_TRUNCATE, "6.2"));
        }
        if self.abi < ABI_IOCTL && rule.removes(Rights::IOCTL) {
            return Err(too_old("-Ioctl", ABI_IOCTL, "6.10"));
        }
        let mut layers = self.gated([Layer::Landlock, Layer::Mounts]);
        if appends_only(rule) {
            layers.extend([Layer::Seccomp, self.need_bpf()?]);
        }
        Ok(layers)
    }

    fn file_deny(&self, rule: &FileRule) -> Result<Vec<Layer>, String> {
        let mut layers = self.gated([Layer::Mounts]);
        if !is_mountable(rule) {
            let hint = |why| format!("{why} (`:*` and `:write` work on every kernel)");
            layers.push(self.need_bpf().map_err(hint)?);
        }
        Ok(layers)
    }

    fn network(&self, rule: &NetRule, is_deny: bool) -> Result<Vec<Layer>, String> {
        let access = &self.network;
        // Seccomp already keeps the task from making a socket that no allow rule has a use for.
        let live = self.protocols.iter().copied().filter(|own| rule.is_about(rule.action, *own));
        let needed_abi = live.map(|p| if p == Protocol::Tcp { ABI_TCP } else { ABI_UDP }).max();
        let mut layers = self.gated([Layer::Seccomp]);
        let Some(needed_abi) = needed_abi.filter(|_| !self.is_open) else {
            return Ok(layers);
        };
        if matches!(rule.address, Address::Name(_)) {
            self.named_host(rule)?;
            let goes_round = |own: &NetRule| {
                own.action == rule.action
                    && !matches!(own.address, Address::Name(_))
                    && own.ports.start() <= rule.ports.end()
                    && rule.ports.start() <= own.ports.end()
            };
            if is_deny && access.allow.iter().any(goes_round) {
                return Err("a rule for addresses lets the guest reach that host by its address; deny addresses, or allow only names".into());
            }
            if is_deny {
                return Ok(vec![Layer::Gate]);
            }
        }
        let by_port = self.abi >= needed_abi;
        if by_port && (!is_deny || rule.address == Address::Any) {
            layers.push(Layer::Landlock);
        }
        match self.need_bpf() {
            Ok(bpf) => layers.push(bpf),
            Err(_) if self.workload == Workload::Wasm => {}
            Err(why) if rule.address != Address::Any => {
                return Err(format!("for a native program {why} (Landlock knows only `*:PORTS`)"));
            }
            Err(why) if !by_port => {
                return Err(format!(
                    "for a native program {why} (Landlock ABI {needed_abi} would do too; this \
                     kernel has {})",
                    self.abi
                ));
            }
            Err(_) => {}
        }
        Ok(layers)
    }
}
