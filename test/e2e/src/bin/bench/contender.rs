//! The runtimes that are measured, and the images that they run.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};
use std::{fs, io};

use wasmlsm_e2e::image::Image;
use wasmlsm_e2e::{RUNTIME, Tree, must, node, paths};

use crate::row::{Sampler, sampler};

pub const OURS: &str = "wasmlsm";
pub const OURS_LAYER: &str = "wasmlsm, layer";
pub const RUNC: &str = "runc";
pub const STOCK: &str = "stock";
pub const PEER: &str = "peer";
pub const PEER_LAYER: &str = "peer, layer";

const BIN: &str = "/usr/local/bin";
/// Nine of them, and a tenth rule for a folder that is written.
const FILES: [&str; 9] = ["1", "2", "3", "4", "5", "6", "7", "8", "9"];

/// All contenders.
pub struct Field {
    contenders: Vec<Contender>,
    /// Every task has it at `/data`.
    pub data: Tree,
    /// The `restrict` example.
    pub restrict: String,
    /// The Wasmtime command, if it takes part.
    pub wasmtime: Option<String>,
}

#[derive(Clone)]
pub struct Contender {
    pub name: &'static str,
    runtime: String,
    flags: Vec<String>,
}

/// The name of a module that has been imported in both forms.
#[derive(Clone, Copy)]
pub struct App(&'static str);

pub const PROBE: App = App("probe");

impl App {
    pub fn import(name: &'static str, module: &Path) -> Self {
        let file = "/run/app.wasm";
        fs::copy(module, file).expect("hack/bench builds the guests");
        for (form, flag) in [("rootfs", ""), ("layer", " --layer")] {
            must(&format!("wasmlsm pack {file} -t test.example/{name}:{form} -o {file}.tar{flag}"));
            must(&format!("ctr image import --all-platforms {file}.tar"));
        }
        Self(name)
    }
}

/// Ten rules about the files of [`Field::data`], which is at `folder`.
pub fn ten_rules(folder: &str) -> String {
    FILES.map(|name| format!("{folder}/{name}:R;")).concat() + folder + "/out:rw"
}

impl Field {
    /// Copies every shim to the same file system, and starts containerd.
    pub fn install(
        programs: &Path,
        peer: Option<&Path>,
        wasmtime: Option<PathBuf>,
    ) -> io::Result<Self> {
        node::await_install();
        let install = |from: PathBuf, name: &str| {
            let to = format!("{BIN}/{name}");
            let copied = fs::copy(&from, &to).map(|_| to);
            copied.map_err(|error| io::Error::other(format!("{}: {error}", from.display())))
        };
        for name in ["wasmlsm", "containerd-shim-wasmlsm-v1"] {
            install(programs.join(name), name)?;
        }
        install(paths::guests().join("probe"), "probe")?;
        let stock = install(programs.join("examples/stock"), "containerd-shim-stock-v1")?;
        let restrict = install(programs.join("examples/restrict"), "restrict")?;
        let wasmtime = wasmtime.map(|path| install(path, "wasmtime")).transpose()?;
        let mut runtimes = vec![
            (OURS, RUNTIME.into()),
            (OURS_LAYER, RUNTIME.into()),
            (RUNC, "io.containerd.runc.v2".into()),
            (STOCK, stock),
        ];
        if let Some(peer) = peer {
            let name = peer.file_name().unwrap_or_default().to_string_lossy();
            // Two builds of wasmlsm have the same name.
            fs::create_dir(format!("{BIN}/peer"))?;
            let path = install(peer.into(), &format!("peer/{name}"))?;
            runtimes.extend([(PEER, path.clone()), (PEER_LAYER, path)]);
        }

        node::ready();
        App::import(PROBE.0, &paths::guests().join("probe.wasm"));
        let native = [("app".into(), paths::guests().join("probe"))];
        Image::of_paths("test.example/probe:native", &["/app"], &native).import();
        let data = Tree::new(&(FILES.map(|name| format!("{name}=text ")).concat() + "out/"));
        let mount = format!("type=bind,src={},dst=/data,options=rbind:rw", data.root().display());
        let enter = |(name, runtime)| {
            let contender =
                Contender { name, runtime, flags: vec!["--mount".into(), mount.clone()] };
            contender.with(name, "fs-allow", &ten_rules("/data"))
        };
        Ok(Self { contenders: runtimes.into_iter().map(enter).collect(), data, restrict, wasmtime })
    }

    /// Those of `names` that take part.
    pub fn pick(&self, names: &[&str]) -> Vec<Contender> {
        self.contenders.iter().filter(|own| names.contains(&own.name)).cloned().collect()
    }

    pub fn all(&self) -> Vec<Contender> {
        self.contenders.clone()
    }

    pub fn ours(&self) -> Contender {
        self.contenders[0].clone()
    }
}

/// What takes a `sample` of each.
pub fn each<'a>(
    contenders: Vec<Contender>,
    sample: impl Fn(&Contender) -> f64 + Copy + 'a,
) -> Vec<Sampler<'a>> {
    contenders.into_iter().map(|own| sampler(own.name, move || sample(&own))).collect()
}

impl Contender {
    /// The same under another `name`, with an annotation that only wasmlsm reads.
    pub fn with(mut self, name: &'static str, key: &str, value: &str) -> Self {
        self.flags.extend(["--annotation".into(), format!("wasmlsm.io/{key}={value}")]);
        Self { name, ..self }
    }

    /// A `ctr run --rm` of `app`.
    pub fn run(&self, app: App, argument: &str) -> Vec<String> {
        self.line("--rm", app, argument).1
    }

    /// Starts `app` in the background.
    pub fn detach(&self, app: App, argument: &str) -> Running {
        let (id, words) = self.line("--detach --null-io", app, argument);
        crate::row::timed(&words);
        Running(id)
    }

    fn line(&self, how: &str, App(app): App, argument: &str) -> (String, Vec<String>) {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let id = format!("task-{}", COUNT.fetch_add(1, Ordering::Relaxed));
        let rest = match self.name {
            RUNC => format!("test.example/{app}:native {id} /app"),
            name if name.ends_with("layer") => {
                format!("--platform wasip1/wasm test.example/{app}:layer {id} /app.wasm")
            }
            _ => format!("test.example/{app}:rootfs {id} /app.wasm"),
        };
        let split = |line: String| Vec::from_iter(line.split(' ').map(String::from));
        let start = split(format!("ctr run {how} --runtime {}", self.runtime));
        (id, [start, self.flags.clone(), split(rest), vec![argument.into()]].concat())
    }
}

/// A task, which is removed when this is dropped.
pub struct Running(pub String);

impl Drop for Running {
    fn drop(&mut self) {
        wasmlsm_e2e::run(["ctr", "task", "delete", "--force", &self.0]);
        wasmlsm_e2e::run(["ctr", "container", "delete", &self.0]);
    }
}
