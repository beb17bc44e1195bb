//! Checks that are shared by the nerdctl and Docker suites, since both clients take the same
//! commands.

use serde_json::Value;

use crate::image::{self, Image};
use crate::{Outcome, Session, TempTree, Terminal, command, eventually, node, paths, run};

/// A client with Docker's command line: `docker` or `nerdctl`.
pub struct Client {
    /// The path of the client, followed by its global flags.
    pub program: String,
    /// The flags added to every `run` command, which select the runtime and a network.
    pub run_flags: String,
}

impl Client {
    fn args(&self, line: &str) -> Vec<String> {
        let line = line
            .strip_prefix("run ")
            .map_or(line.into(), |rest| format!("run --pull never {} {rest}", self.run_flags));
        // The line is split at whitespace, so `+` stands for a space inside an argument.
        format!("{} {line}", self.program)
            .split_whitespace()
            .map(|word| word.replace('+', " "))
            .collect()
    }

    /// Runs the client with the arguments in `line`, in which `+` stands for a space inside an
    /// argument.
    pub fn call(&self, line: &str) -> Outcome {
        run(self.args(line))
    }

    /// Returns the output of `inspect` for the container `name`.
    pub fn inspect(&self, name: &str) -> Value {
        serde_json::from_str::<Value>(self.call(&format!("inspect {name}")).ok()).unwrap()[0].take()
    }

    fn start_session(&self, line: &str) -> Session {
        Session::new(line, command(self.args(line)), || ())
    }

    /// Loads the image [`node::PROBES`]. Returns the path of another archive, not yet loaded, in
    /// which the probe module is the Wasm layer of `test.example/layer:1`.
    pub fn load_probes(&self) -> String {
        self.call(&format!("load -i {}", Image::from_guests(node::PROBES, "/probe.wasm").save()))
            .ok();
        image::probe_layer("test.example/layer:1")
    }

    /// Checks that a guest on a user-defined network reaches a service by the names that Compose
    /// gives it. `alias_flag` is the flag with which this client's Compose passes the service's name.
    pub fn check_service_names(&self, alias_flag: &str) {
        self.call("network create --subnet 10.89.7.0/24 shop").ok();
        let rules = "wasmlsm.io/net-allow=connect+tcp+db:8080;connect+tcp+shop_db_1:8080";
        let mut guest = self.start_session(&format!(
            "run --rm -i --network shop --annotation {rules} --entrypoint /component.wasm {}",
            node::PROBES
        ));
        guest.expect("say ready -> ok ready");
        // The service starts after the guest, and gets another address when it is replaced.
        for address in ["10.89.7.20", "10.89.7.21"] {
            self.call(&format!(
                "run -d --network shop --ip {address} --name shop_db_1 {alias_flag} db --entrypoint /server.wasm {}",
                node::PROBES
            ))
            .ok();
            guest.expect(&format!(
                "lookup db -> ok {address}
                 connect tcp {address}:8080 -> ok
                 lookup shop_db_1 -> ok {address}
                 lookup other -> EACCES"
            ));
            self.call("rm -f shop_db_1").ok();
        }
        guest.finish().ok();
        self.call("network rm shop").ok();
    }

    /// Checks that a container created from a Wasm layer keeps its code when the image's tag is
    /// moved to another image or removed. `load` is the client command that loads an archive with
    /// such a layer.
    pub fn check_wasm_layer_survives_retagging(&self, load: &str) {
        let name = "test.example/moving:1";
        let image = format!("--platform wasip1/wasm {name}");
        self.call(&format!("{load} -i {}", image::probe_layer(name))).ok();
        self.call(&format!("run -d --name pinned {image} sleep+1000")).ok();
        self.call(&format!("create --pull never {} --name unstarted {image}", self.run_flags)).ok();

        self.call(&format!("{load} -i {}", image::replacement_layer(name))).ok();
        assert_eq!(self.call(&format!("run --rm {image}")).status, 42);
        self.call("start unstarted").assert_fails_with("create the container again");
        for change in [
            "exec pinned /probe.wasm exit+0",
            "restart pinned",
            &format!("rmi -f {name}"),
            "restart pinned",
        ] {
            self.call(change).ok();
            assert_eq!(self.call("exec pinned /probe.wasm say+old").ok(), "ok old");
        }
        self.check_missing_commands("pinned");
        self.call("rm -f pinned unstarted").ok();
    }

    /// Checks that an `exec` of a missing command exits with the same status as under runc: 127
    /// with Docker 28, 126 with Docker 26, and 1 with nerdctl.
    fn check_missing_commands(&self, container: &str) {
        let runc = "--runtime io.containerd.runc.v2 --entrypoint /probe";
        self.call(&format!("run -d --name runc {runc} {} sleep+1000", node::PROBES)).ok();
        let status = self.call("exec runc absent").status;
        self.call("rm -f runc").ok();
        assert_ne!(status, 0);
        for (command, message) in
            [("absent", "executable file not found"), ("/bin/absent", "no such file or directory")]
        {
            let outcome = self.call(&format!("exec {container} {command}"));
            let output = format!("{}{}", outcome.stdout, outcome.stderr);
            assert!(outcome.status == status && output.contains(message), "{outcome:?}");
        }
    }

    /// Checks each command that a user of runc would expect to work.
    pub fn check_common_commands(&self) {
        self.check_packed_image();
        self.check_application("", "");
        self.check_rule_enforcement();
        self.check_lifecycle_commands();
        self.check_terminal();
        self.check_oom_reporting();
    }

    fn check_packed_image(&self) {
        let module = paths::guests().join("component.wasm");
        crate::run_ok(&format!(
            "wasmlsm pack {} -t example.com/app:1 -o /run/app.tar",
            module.display()
        ));
        self.call("load -i /run/app.tar").ok();
        assert_eq!(self.call("run --rm example.com/app:1 say+hi").ok(), "ok hi");
    }

    /// Checks that an image from [`image::application`] runs with its settings, and that its policy
    /// takes effect only if it is accepted. `pack_flags` and `platform_flag` select the image's form.
    pub fn check_application(&self, pack_flags: &str, platform_flag: &str) {
        let name = "test.example/application:1";
        let archive = image::application(name, pack_flags);
        self.call(&format!("load {platform_flag} -i {archive}")).ok();
        let run = |flags: &str| {
            let work = "env+GREETING env+PWD read+/app/config read+/app/secret create+/tmp/new+x";
            self.call(&format!("run --rm {platform_flag} {flags} {name} {work}"))
        };
        let ignored = run("");
        ignored.assert_stderr_has("the image's policy would have allowed that");
        assert!(!ignored.stderr.contains("pod_annotations"));
        assert_eq!(ignored.ok(), "ok hi\nok /app\nEACCES\nEACCES\nEACCES");
        let accepted = run("--annotation wasmlsm.io/image-policy=accept");
        assert_eq!(accepted.ok(), "ok hi\nok /app\nok packed\nEACCES\nok");
    }

    fn check_rule_enforcement(&self) {
        let data = TempTree::new("a=1 b=2 out/");
        let image = node::PROBES;
        let flags = format!(
            "--rm -v {}:/data --annotation wasmlsm.io/fs-allow=/data/a:R;/data/out:rw",
            data.root().display()
        );
        let outcome = self.call(&format!(
            "run {flags} {image} read+/data/a read+/data/b create+/data/out/new+x exit+7"
        ));
        assert_eq!(
            (outcome.assert_stderr_has("denied reading /data/b").status, &*outcome.stdout),
            (7, "ok 1\nEACCES\nok\n")
        );
        let native = self.call(&format!("run {flags} --cap-drop ALL --entrypoint /probe {image} read+/data/a read+/data/b capabilities"));
        assert_eq!(native.ok(), "ok 1\nEACCES\nok 0");

        let mut piped =
            self.start_session(&format!("run -i {flags} --read-only --user 65534 {image}"));
        piped.expect("read /data/a -> ok 1");
        piped.close().ok();
        self.call(&format!("run --rm --annotation wasmlsm.io/fs-allow=/absent:R {image}"))
            .assert_fails_with("/absent does not exist");
    }

    fn check_lifecycle_commands(&self) {
        self.call(&format!("run -d --name kept --annotation wasmlsm.io/fs-allow=/probe:read {} say+out warn+err eat+20 sleep+1000", node::PROBES)).ok();
        eventually("the logs contain the output", || {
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

        self.check_missing_commands("kept");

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

    fn check_terminal(&self) {
        let mut terminal =
            Terminal::run(self.args(&format!("run --rm -it --entrypoint /probe {}", node::PROBES)));
        eventually("the terminal has its size", || terminal.value("winsize") == "100x30");
        assert_eq!(terminal.end_with("exit 3\n"), 3);
        let mut terminal = Terminal::run(self.args(&format!("run --rm -it {}", node::PROBES)));
        assert_eq!(terminal.value("isatty"), "1");
        assert_eq!(terminal.end_with("\x03"), 130);
    }

    fn check_oom_reporting(&self) {
        assert_eq!(
            self.call(&format!(
                "run --name greedy --memory 32m --memory-swap 32m {} eat+512",
                node::PROBES
            ))
            .status,
            137
        );
        // nerdctl does not record OOM kills, with any runtime.
        if let Some(oom_killed) = self.inspect("greedy")["State"].get("OOMKilled") {
            assert_eq!(oom_killed, true);
        }
        self.call("rm greedy").ok();
    }
}
