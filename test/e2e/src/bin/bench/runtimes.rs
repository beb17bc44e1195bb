//! The runtimes that are measured, and the images that they run.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};
use std::{fs, io};

use wasmlsm_e2e::image::Image;
use wasmlsm_e2e::spin::{SpinApp, SpinComponent};
use wasmlsm_e2e::{RUNTIME, TempTree, node, paths, run_ok};

use crate::row::{Sampler, sampler};

// These constants label the runtimes in the reports. A `_LAYER` variant runs the module from a Wasm
// layer instead of the image's root file system.
pub const WASMLSM: &str = "wasmlsm";
pub const WASMLSM_LAYER: &str = "wasmlsm, layer";
/// wasmlsm with the native program that runc runs.
pub const WASMLSM_NATIVE: &str = "wasmlsm, native";
pub const NATIVE_WITHOUT_BPF: &str = "wasmlsm, native, bpf=off";
/// The shim given with `--older`.
pub const OLDER: &str = "older wasmlsm";
pub const RUNC: &str = "runc";
/// The shim given with `--peer`, usually runwasi's Wasmtime shim.
pub const PEER: &str = "runwasi";
pub const PEER_LAYER: &str = "runwasi, layer";

const BIN: &str = "/usr/local/bin";
/// The files that have a read rule each. The tenth rule is for a writable directory.
const FILES: [&str; 9] = ["1", "2", "3", "4", "5", "6", "7", "8", "9"];

/// The installed runtimes and the files that the benchmarks share.
pub struct BenchSetup {
    runtimes: Vec<Runtime>,
    /// The directory that is mounted at `/data` in every task.
    pub data: TempTree,
    /// The path of the `restrict` example.
    pub restrict: String,
    /// The path of `wasmlsm-agent`.
    pub agent: PathBuf,
    /// The path of the Wasmtime command, if it is being measured.
    pub wasmtime: Option<String>,
}

/// A shim, with the `ctr run` flags under which it is measured.
#[derive(Clone)]
pub struct Runtime {
    pub name: &'static str,
    shim: String,
    flags: Vec<String>,
}

/// The name of a module that has been imported both as a root file system and as a Wasm layer.
#[derive(Clone, Copy)]
pub struct App(&'static str);

pub const PROBE: App = App("probe");

impl App {
    pub fn import(name: &'static str, module: &Path) -> Self {
        let file = "/run/app.wasm";
        fs::copy(module, file).expect("hack/bench builds the guests");
        for (form, flag) in [("rootfs", ""), ("layer", " --layer")] {
            run_ok(&format!(
                "wasmlsm pack {file} -t test.example/{name}:{form} -o {file}.tar{flag}"
            ));
            run_ok(&format!("ctr image import --all-platforms {file}.tar"));
        }
        Self(name)
    }

    /// Imports `component` as a Spin application, which is the name's Wasm layer.
    pub fn import_spin(name: &'static str, component: &Path) -> Self {
        let application =
            SpinApp::new(name).component(SpinComponent::new(name, component).route("/..."));
        run_ok(&format!(
            "ctr image tag {} test.example/{name}:layer",
            application.build().import()
        ));
        Self(name)
    }
}

/// Returns ten file rules for [`BenchSetup::data`] when it is mounted at `directory`.
pub fn ten_rules(directory: &str) -> String {
    FILES.map(|name| format!("{directory}/{name}:R;")).concat() + directory + "/out:rw"
}

impl BenchSetup {
    /// Copies every shim to the same file system, and starts containerd.
    pub fn install(
        programs: &Path,
        [peer, older]: [Option<PathBuf>; 2],
        wasmtime: Option<PathBuf>,
    ) -> io::Result<Self> {
        node::use_empty_install_dir();
        let install = |from: PathBuf, name: &str| {
            let to = format!("{BIN}/{name}");
            let copied = fs::copy(&from, &to).map(|_| to);
            copied.map_err(|error| io::Error::other(format!("{}: {error}", from.display())))
        };
        for name in ["wasmlsm", "containerd-shim-wasmlsm-v1"] {
            install(programs.join(name), name)?;
        }
        install(paths::guests().join("probe"), "probe")?;
        let restrict = install(programs.join("examples/restrict"), "restrict")?;
        let wasmtime = wasmtime.map(|path| install(path, "wasmtime")).transpose()?;
        let mut runtimes = vec![
            (WASMLSM, RUNTIME.into()),
            (WASMLSM_LAYER, RUNTIME.into()),
            (WASMLSM_NATIVE, RUNTIME.into()),
            (RUNC, "io.containerd.runc.v2".into()),
        ];
        if let Some(peer) = peer {
            let path = install(peer, "containerd-shim-peer-v1")?;
            runtimes.extend([(PEER, path.clone()), (PEER_LAYER, path)]);
        }
        if let Some(older) = older {
            runtimes.push((OLDER, install(older, "containerd-shim-older-v1")?));
        }

        node::ensure_ready();
        App::import(PROBE.0, &paths::guests().join("probe.wasm"));
        let native = [("app".into(), paths::guests().join("probe"))];
        Image::from_paths("test.example/probe:native", &["/app"], &native).import();
        let data = TempTree::new(&(FILES.map(|name| format!("{name}=text ")).concat() + "out/"));
        let mount = format!("type=bind,src={},dst=/data,options=rbind:rw", data.root().display());
        let make_runtime = |(name, shim)| {
            let runtime = Runtime { name, shim, flags: vec!["--mount".into(), mount.clone()] };
            runtime.with(name, "fs-allow", &ten_rules("/data"))
        };
        Ok(Self {
            runtimes: runtimes.into_iter().map(make_runtime).collect(),
            data,
            restrict,
            agent: programs.join("wasmlsm-agent"),
            wasmtime,
        })
    }

    /// Returns the runtimes among `names` that are installed.
    pub fn pick(&self, names: &[&str]) -> Vec<Runtime> {
        self.runtimes.iter().filter(|runtime| names.contains(&runtime.name)).cloned().collect()
    }

    pub fn wasmlsm(&self) -> Runtime {
        self.runtimes[0].clone()
    }
}

/// Returns one sampler for each runtime, which calls `sample` with that runtime.
pub fn samplers_for<'a>(
    runtimes: Vec<Runtime>,
    sample: impl Fn(&Runtime) -> f64 + Copy + 'a,
) -> Vec<Sampler<'a>> {
    runtimes.into_iter().map(|runtime| sampler(runtime.name, move || sample(&runtime))).collect()
}

impl Runtime {
    /// Returns this runtime under another `name`, with an annotation that only wasmlsm reads.
    pub fn with(self, name: &'static str, key: &str, value: &str) -> Self {
        Self { name, ..self.annotated(&format!("wasmlsm.io/{key}"), value) }
    }

    /// Adds an annotation with the full name `key`.
    pub fn annotated(mut self, key: &str, value: &str) -> Self {
        self.flags.extend(["--annotation".into(), format!("{key}={value}")]);
        self
    }

    /// Returns this runtime with the path of a shim that does not exist.
    pub fn without_shim(self) -> Self {
        Self { shim: format!("{BIN}/containerd-shim-missing-v1"), ..self }
    }

    /// Returns the `ctr run --rm` command line for `app`.
    pub fn run(&self, app: App, argument: &str) -> Vec<String> {
        self.command_line("--rm", app, argument).1
    }

    /// Starts `app` in the background.
    pub fn detach(&self, app: App, argument: &str) -> RunningTask {
        let (id, args) = self.command_line("--detach --null-io", app, argument);
        RunningTask { id, start_time: crate::row::timed(&args).0 }
    }

    fn command_line(
        &self,
        run_flags: &str,
        App(app): App,
        argument: &str,
    ) -> (String, Vec<String>) {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let id = format!("task-{}", COUNT.fetch_add(1, Ordering::Relaxed));
        let operands = match self.name {
            RUNC | WASMLSM_NATIVE | NATIVE_WITHOUT_BPF => {
                format!("test.example/{app}:native {id} /app")
            }
            name if name.ends_with("layer") => {
                format!("--platform wasip1/wasm test.example/{app}:layer {id} /app.wasm")
            }
            _ => format!("test.example/{app}:rootfs {id} /app.wasm"),
        };
        let split = |line: String| Vec::from_iter(line.split(' ').map(String::from));
        let start = split(format!("ctr run {run_flags} --runtime {}", self.shim));
        (id, [start, self.flags.clone(), split(operands), vec![argument.into()]].concat())
    }
}

/// A running task. Dropping it deletes the task and its container.
pub struct RunningTask {
    pub id: String,
    /// The milliseconds that `ctr run --detach` took.
    pub start_time: f64,
}

impl Drop for RunningTask {
    fn drop(&mut self) {
        wasmlsm_e2e::run(["ctr", "task", "delete", "--force", &self.id]);
        wasmlsm_e2e::run(["ctr", "container", "delete", &self.id]);
    }
}
