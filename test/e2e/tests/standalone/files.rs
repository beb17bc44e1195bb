//! Under `wasmlsm run` a guest finds files as it does in a container.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;

use wasmlsm_e2e::run;

use crate::{as_user, home};

const PROBES: [&str; 3] = ["probe.wasm", "component.wasm", "p3.wasm"];

#[test]
fn a_relative_path_starts_at_the_current_directory_if_the_guest_has_it() {
    let home = home();
    home.add("image/etc/conf=image in.txt=in");
    let flags = format!(
        "--mapdir image:/ --mapdir {}:/work --fs-allow image:ro;in.txt:R;out:rw --env NO_CHDIR=1",
        home.root().display()
    );
    for probe in PROBES {
        let work = "read+in.txt read+/work/in.txt read+/etc/conf read+../etc/conf mkdir+out/d \
                    rmdir+/work/out/d read+data/a";
        let outcome = as_user(&home, &format!("run {probe} {flags} -- {work}"));
        assert_eq!(outcome.ok(), "ok in\nok in\nok image\nok image\nok\nok\nEACCES");
    }
}

#[test]
fn a_symlink_leads_into_another_directory_of_the_guest_but_nowhere_else() {
    let home = home();
    home.add("out/a->../data/a out/b->../data/b out/hidden->../hidden hidden=h");
    home.add(&format!("out/absolute->{}", home.path("data/a").display()));
    fs::write(home.path("out").join(OsStr::from_bytes(b"\xff")), "").unwrap();
    for (probe, layers) in PROBES.into_iter().zip(["", " --no-landlock", ""]) {
        let flags = "--mapdir out:/x --mapdir data:/y --fs-allow out:ro;data/a:R;hidden:R";
        let work = "read+/x/a read+/x/absolute read+/x/../y/a read+/x/b read+/x/hidden \
                    stat+/x/hidden list+/x read+/y/a/x";
        let outcome = as_user(&home, &format!("run {probe} {flags}{layers} -- {work}"));
        assert_eq!(
            outcome.assert_stderr_has("out/hidden; it leads out of the guest's directories").ok(),
            "ok 1\nok 1\nok 1\nEACCES\nEPERM\nEPERM\nok 4\nENOTDIR"
        );
    }
}

#[test]
fn a_rule_for_stdout_needs_no_directory_and_cannot_truncate_a_redirection() {
    let home = home();
    for probe in PROBES {
        let script = format!(
            "echo kept >log; HOME=$PWD ./wasmlsm run {probe} --fs-allow '/dev/stdout:W; /dev/null:W' \
             'replace /dev/stdout a' 'truncate /dev/stdout' 'write /dev/null b' \
             'write /dev/stderr c' >>log"
        );
        run(["env", "-C", &home.root().display().to_string(), "sh", "-c", &script]).ok();
        assert_eq!(home.read("log"), "kept\naok\nEINVAL\nok\nEACCES\n");
    }
}
