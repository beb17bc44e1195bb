//! What nerdctl and Docker, which take the same commands, must both be able to do.

use serde_json::Value;

use crate::image::{self, Image};
use crate::{Outcome, Session, Terminal, Tree, command, eventually, node, paths, run};

/// A command like `docker`.
pub struct Client {
    /// It, with its global flags.
    pub program: String,
    /// What each `run` needs: the runtime and a network.
    pub run_flags: String,
}

impl Client {
    fn words(&self, line: &str) -> Vec<String> {
        let line = line
            .strip_prefix("run ")
            .map_or(line.into(), |rest| format!("run --pull never {} {rest}", self.run_flags));
        // A `+` is a space within a word.
        format!("{} {line}", self.program)
            .split_whitespace()
            .map(|word| word.replace('+', " "))
            .collect()
    }

    /// Runs the client with the words of `line`.
    pub fn call(&self, line: &str) -> Outcome {
        run(self.words(line))
    }

    /// What `inspect` says of the container `name`.
    pub fn inspect(&self, name: &str) -> Value {
        serde_json::from_str::<Value>(self.call(&format!("inspect {name}")).ok()).unwrap()[0].take()
    }

    fn converse(&self, line: &str) -> Session {
        Session::new(line, command(self.words(line)), || ())
    }

    /// Loads [`node::PROBES`], and returns an archive of the module as the layer of `test.example/layer:1`.
    pub fn load_probes(&self) -> String {
        self.call(&format!("load -i {}", Image::of_guests(node::PROBES, "/probe.wasm").save()))
            .ok();
        image::probe_layer("test.example/layer:1")
    }

    /// Shows that containers of a Wasm layer keep their code when the image's name is moved or
    /// removed. `load` is the command that loads an archive with such a layer.
    pub fn move_the_name_of_a_wasm_layer(&self, load: &str) {
        let name = "test.example/moving:1";
        let image = format!("--platform wasip1/wasm {name}");
        self.call(&format!("{load} -i {}", image::probe_layer(name))).ok();
        self.call(&format!("run -d --name pinned {image} sleep+1000")).ok();
        self.call(&format!("create --pull never {} --name unstarted {image}", self.run_flags)).ok();

        self.call(&format!("{load} -i {}", image::replacement_layer(name))).ok();
        assert_eq!(self.call(&format!("run --rm {image}")).status, 42);
        self.call("start unstarted").fails("create the container again");
        for change in [
            "exec pinned /probe.wasm exit+0",
            "restart pinned",
            &format!("rmi -f {name}"),
            "restart pinned",
        ] {
            self.call(change).ok();
            assert_eq!(self.call("exec pinned /probe.wasm say+old").ok(), "ok old");
        }
        self.refuses_missing_commands("pinned");
        self.call("rm -f pinned unstarted").ok();
    }

    /// The status is what the client gives under runc: 127 from Docker 28, 126 from Docker 26, and 1
    /// from nerdctl.
    fn refuses_missing_commands(&self, container: &str) {
        let runc = "--runtime io.containerd.runc.v2 --entrypoint /probe";
        self.call(&format!("run -d --name runc {runc} {} sleep+1000", node::PROBES)).ok();
        let status = self.call("exec runc absent").status;
        self.call("rm -f runc").ok();
        assert_ne!(status, 0);
        for (command, words) in
            [("absent", "executable file not found"), ("/bin/absent", "no such file or directory")]
        {
            let outcome = self.call(&format!("exec {container} {command}"));
            let output = format!("{}{}", outcome.stdout, outcome.stderr);
            assert!(outcome.status == status && output.contains(words), "{outcome:?}");
        }
    }

    /// Tries each command that a user of runc would expect to work.
    pub fn exercise(&self) {
        self.a_packed_image_runs();
        self.rules_hold();
        self.logs_exec_pause_update_stats_and_stop_work();
        self.a_terminal_works();
        self.running_out_of_memory_is_told();
    }

    fn a_packed_image_runs(&self) {
        let module = paths::guests().join("component.wasm");
        crate::must(&format!(
            "wasmlsm pack {} -t example.com/app:1 -o /run/app.tar",
            module.display()
        ));
        self.call("load -i /run/app.tar").ok();
        assert_eq!(self.call("run --rm example.com/app:1 say+hi").ok(), "ok hi");
    }

    fn rules_hold(&self) {
        let data = Tree::new("a=1 b=2 out/");
        let image = node::PROBES;
        let flags = format!(
            "--rm -v {}:/data --annotation wasmlsm.io/fs-allow=/data/a:R;/data/out:rw",
            data.root().display()
        );
        let outcome = self.call(&format!(
            "run {flags} {image} read+/data/a read+/data/b create+/data/out/new+x exit+7"
        ));
        assert_eq!(
            (outcome.says("denied reading /data/b").status, &*outcome.stdout),
            (7, "ok 1\nEACCES\nok\n")
        );
        let native = self.call(&format!("run {flags} --cap-drop ALL --entrypoint /probe {image} read+/data/a read+/data/b capabilities"));
        assert_eq!(native.ok(), "ok 1\nEACCES\nok 0");

        let mut piped = self.converse(&format!("run -i {flags} --read-only --user 65534 {image}"));
        piped.expect("read /data/a -> ok 1");
        piped.close().ok();
        self.call(&format!("run --rm --annotation wasmlsm.io/fs-allow=/absent:R {image}"))
            .fails("/absent does not exist");
    }

    fn logs_exec_pause_update_stats_and_stop_work(&self) {
        self.call(&format!("run -d --name kept --annotation wasmlsm.io/fs-allow=/probe:read {} say+out warn+err eat+20 sleep+1000", node::PROBES)).ok();
        eventually("the logs have it", || {
            let logs = self.call("logs kept");
            (&*logs.stdout, &*logs.stderr) == ("ok out\nok\nok\n", "err\n")
        });
        assert_eq!(
            self.call("exec kept /probe.wasm open+/probe open+/probe.wasm").ok(),
            "ok\nEACCES"
        );
        assert_eq!(
            self.call("exec --user 7:8 kept /probe id capabilities keyctl")
                .ok()
                .replace("+-1", "+8"),
            "ok 7:8+8\nok 0\nEPERM"
        );

        self.refuses_missing_commands("kept");

        self.call("pause kept").ok();
        assert_eq!(self.inspect("kept")["State"]["Paused"], true);
        self.call("unpause kept").ok();
        self.call("update --memory 100m --memory-swap 100m kept").ok();
        let stats: Value =
            serde_json::from_str(self.call("stats --no-stream --format {{json+.}} kept").ok())
                .unwrap();
        let (used, limit) =
            stats["MemUsage"].as_str().unwrap().split_once("MiB / ").expect("sizes in MiB");
        assert!(
            (20.0..60.0).contains(&used.parse::<f64>().unwrap()) && limit == "100MiB",
            "{stats}"
        );

        for _ in 0..2 {
            self.call("stop kept").ok();
            assert_eq!(self.inspect("kept")["State"]["ExitCode"], 143);
            self.call("start kept").ok();
        }
        self.call("rm -f kept").ok();
    }

    fn a_terminal_works(&self) {
        let mut terminal = Terminal::run(
            self.words(&format!("run --rm -it --entrypoint /probe {}", node::PROBES)),
        );
        eventually("it has its size", || terminal.value("winsize") == "100x30");
        assert_eq!(terminal.end_with("exit 3\n"), 3);
        let mut terminal = Terminal::run(self.words(&format!("run --rm -it {}", node::PROBES)));
        assert_eq!(terminal.value("isatty"), "1");
        assert_eq!(terminal.end_with("\x03"), 130);
    }

    fn running_out_of_memory_is_told(&self) {
        assert_eq!(
            self.call(&format!(
                "run --name greedy --memory 32m --memory-swap 32m {} eat+512",
                node::PROBES
            ))
            .status,
            137
        );
        // nerdctl keeps no record of it, whatever the runtime.
        if let Some(told) = self.inspect("greedy")["State"].get("OOMKilled") {
            assert_eq!(told, true);
        }
        self.call("rm greedy").ok();
    }
}
