//! Runs Debian's nginx, Redis, PostgreSQL and Python as tasks, from the root file system that
//! `hack/fetch debian-services` unpacks.

use std::fs;
use std::os::unix::fs::{chown, symlink};
use std::path::PathBuf;

use crate::{Outcome, Session, Task, TempTree, eventually, learning, paths, run, run_ok};

const POSTGRES: &str = "/usr/lib/postgresql/15/bin";
const POSTGRES_DATA: &str = "/var/lib/postgresql/data";
const POSTGRES_ID: u32 = 70;

fn root() -> PathBuf {
    paths::tool("debian-services")
}

/// Returns the command line that runs `args` in Debian's root file system, outside any container.
pub fn command(args: &[&str]) -> Vec<String> {
    let chroot = ["chroot".into(), root().display().to_string()];
    chroot.into_iter().chain(args.iter().map(|arg| (*arg).into())).collect()
}

/// One of Debian's servers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Program {
    Nginx,
    Redis,
    Postgres,
    Python,
}

impl Program {
    /// The port on which the server listens, at 127.0.0.1 of the test node.
    pub fn port(self) -> u16 {
        match self {
            Self::Nginx => 8081,
            Self::Redis => 6379,
            Self::Postgres => 5432,
            Self::Python => 8082,
        }
    }

    fn command_line(self) -> Vec<String> {
        let line = match self {
            Self::Nginx => "/usr/sbin/nginx".into(),
            Self::Redis => "/usr/bin/redis-server /etc/redis/test.conf".into(),
            Self::Postgres => format!(
                "{POSTGRES}/postgres -D {POSTGRES_DATA} -c jit=off -c autovacuum=off -c shared_preload_libraries=dblink"
            ),
            // No maintainer script has compiled the library, and Python should not write to it.
            Self::Python => "/usr/bin/python3 -B /srv/service.py".into(),
        };
        line.split(' ').map(String::from).collect()
    }
}

/// A server with its configuration and data, in a private overlay that lasts from run to run.
pub struct Service {
    /// Which server it is.
    pub program: Program,
    /// The port on which it listens.
    pub port: u16,
    layers: TempTree,
}

impl Service {
    /// Mounts the overlay, and configures `program` in it.
    pub fn install(program: Program) -> Self {
        let layers = TempTree::new("root/ upper/ work/");
        let [merged, upper, work] =
            ["root", "upper", "work"].map(|name| layers.path(name).display().to_string());
        let lower = root().display().to_string();
        run_ok(&format!(
            "mount -t overlay -o lowerdir={lower},upperdir={upper},workdir={work} none {merged}"
        ));
        let service = Self { program, port: program.port(), layers };
        service.write("/var/www/html/index.html", "Welcome");
        service.configure();
        service
    }

    /// Moves nginx or Redis to another port, so that two of them can run at once.
    pub fn on_port(mut self, port: u16) -> Self {
        let edit = |path, change: &dyn Fn(String) -> String| {
            self.write(path, &change(fs::read_to_string(self.path(path)).unwrap()));
        };
        match self.program {
            Program::Nginx => {
                let (old, new) = (self.port.to_string(), port.to_string());
                edit("/etc/nginx/sites-enabled/test", &|site| site.replace(&old, &new));
            }
            Program::Redis => edit("/etc/redis/test.conf", &|text| format!("{text}port {port}\n")),
            other => panic!("{other:?} has a fixed port"),
        }
        self.port = port;
        self
    }

    /// Returns the node's path of `path` in the container.
    pub fn path(&self, path: &str) -> PathBuf {
        self.layers.path(&format!("root{path}"))
    }

    /// Writes a file of the container.
    pub fn write(&self, path: &str, text: &str) {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        fs::write(self.path(path), text).unwrap();
    }

    fn configure(&self) {
        let source = |name| paths::repository().join("test/guests/debian").join(name);
        let copy = |name, path| self.write(path, &fs::read_to_string(source(name)).unwrap());
        match self.program {
            Program::Nginx => {
                copy("nginx-site.conf", "/etc/nginx/sites-enabled/test");
                self.write("/etc/nginx/modules-enabled/00-foreground.conf", "daemon off;");
                // Debian's maintainer scripts would enable the modules in the same way.
                for (order, module) in [(10, "mod-http-ndk.conf"), (50, "mod-http-lua.conf")] {
                    let link = self.path(&format!("/etc/nginx/modules-enabled/{order}-{module}"));
                    symlink(format!("/usr/share/nginx/modules-available/{module}"), link).unwrap();
                }
            }
            Program::Redis => {
                let (source, module) = (source("redis_module.c"), self.path("/usr/lib/attempt.so"));
                run_ok(&format!(
                    "cc -shared -fPIC -Wall -Werror {} -o {}",
                    source.display(),
                    module.display()
                ));
                fs::create_dir_all(self.path("/var/lib/redis")).unwrap();
                let config = "bind 127.0.0.1\ndir /var/lib/redis\nsave 3600 1\nloadmodule /usr/lib/attempt.so\n";
                self.write("/etc/redis/test.conf", config);
            }
            Program::Postgres => {
                chown(self.path("/var/lib/postgresql"), Some(POSTGRES_ID), None).unwrap();
                let initdb =
                    self.task_for(&format!("{POSTGRES}/initdb")).with("policy", "container");
                initdb.run(&["--no-sync", "--auth=trust", "--locale=C", POSTGRES_DATA]).ok();
                // Debian's default directory for the socket is made by a maintainer script.
                let config = "listen_addresses = '127.0.0.1'\nunix_socket_directories = '/tmp'\n";
                self.write(&format!("{POSTGRES_DATA}/postgresql.auto.conf"), config);
            }
            Program::Python => {
                copy("service.py", "/srv/service.py");
                fs::create_dir(self.path("/srv/data")).unwrap();
            }
        }
    }

    fn task_for(&self, entrypoint: &str) -> Task {
        let task =
            Task::from_entrypoint(entrypoint).rootfs(&self.path("")).flags("--net-host --seccomp");
        match self.program {
            Program::Postgres => task.flags(&format!("--user {POSTGRES_ID}:{POSTGRES_ID}")),
            _ => task,
        }
    }

    /// Returns a task that runs the server under containerd's default seccomp profile, and has no
    /// annotation yet.
    pub fn task(&self) -> Task {
        self.task_for(&self.program.command_line()[0])
    }

    /// Starts `task`, which comes from [`Self::task`], and waits until the server answers.
    pub fn start(&self, task: &Task) -> Session {
        let command_line = self.program.command_line();
        let session =
            task.launch_with(&Vec::from_iter(command_line[1..].iter().map(String::as_str)));
        let mut session = session.close_stdin();
        let request = match self.program {
            Program::Nginx | Program::Python => "",
            Program::Redis => "ping",
            Program::Postgres => "select 1",
        };
        eventually("the server answers", || {
            assert!(session.is_running(), "{:?} has ended: {}", self.program, session.stderr());
            self.request(request).status == 0
        });
        session
    }

    /// Sends `request` with the server's usual client. It is a path with curl's flags, a Redis
    /// command, or SQL.
    pub fn request(&self, request: &str) -> Outcome {
        let port = self.port;
        match self.program {
            Program::Nginx | Program::Python => {
                run(format!("curl -sS --fail http://127.0.0.1:{port}/{request}").split(' '))
            }
            Program::Redis => run(command(&Vec::from_iter(
                ["redis-cli", "-e", "-p", &port.to_string()].into_iter().chain(request.split(' ')),
            ))),
            Program::Postgres => {
                let psql = format!("{POSTGRES}/psql");
                run(command(&[&psql, "-qtA", "-h127.0.0.1", "-Upostgres", "-c", request]))
            }
        }
    }

    /// Makes the server do its normal work, which includes writing files, and asserts the results.
    #[track_caller]
    pub fn exercise(&self) {
        let work: &[(&str, &str)] = match self.program {
            Program::Nginx => {
                &[("", "Welcome"), ("index.html", "Welcome"), ("upload -d text", "text")]
            }
            Program::Redis => &[("set key value", "OK"), ("save", "OK"), ("get key", "value")],
            Program::Postgres => &[
                ("create extension if not exists dblink", ""),
                ("create table notes (text text); insert into notes values ('note')", ""),
                ("checkpoint", ""),
                ("select text from notes", "note"),
                ("drop table notes", ""),
            ],
            Program::Python => &[("", "Welcome"), ("store?note", "note")],
        };
        for (request, answer) in work {
            assert_eq!(self.request(request).ok(), *answer, "{request}");
        }
    }

    /// Asks the server to shut down, and waits until it has.
    pub fn stop(&self, session: Session) -> Outcome {
        run_ok(&format!("ctr task kill {}", session.id));
        session.wait()
    }

    /// Runs the server once in audit mode, and returns the policy that `wasmlsm learn` writes.
    pub fn learn(&self) -> String {
        let task = self.task().with("mode", "audit");
        let session = self.start(&task);
        self.exercise();
        self.stop(session).ok();
        learning::learn(&task.id)
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        run(["umount".as_ref(), "--lazy".as_ref(), self.path("").as_os_str()]);
    }
}
