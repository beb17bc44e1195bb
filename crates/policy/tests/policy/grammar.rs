//! The syntax of file, network, device and IPC rules.

use wasmlsm_policy::Rights;
use wasmlsm_policy::rule::RulePath;

use crate::{assert_refused, policy, texts};

fn rights(flags: &str) -> Rights {
    policy(&[&format!("fs-allow=/a:{flags}")]).unwrap().allow.fs[0].rights()
}

#[test]
fn group_flags_expand_to_their_single_flags() {
    let make = "MReg,MDir,MSym,MSock,MFifo";
    assert_eq!(rights("read"), rights("X,R,RDir"));
    assert_eq!(rights("ro"), rights("R,RDir"));
    assert_eq!(rights("write"), rights(&format!("W,D,DDir,{make},MChar,MBlock,Refer")));
    assert_eq!(rights("rw"), rights(&format!("R,RDir,W,D,DDir,{make},Refer")));
    assert_eq!(rights("*"), rights("read,write,Ioctl"));
}

#[test]
fn flags_apply_from_left_to_right_and_w_includes_trunc() {
    assert_eq!(rights("R,W,-W"), Rights::READ);
    assert_eq!(rights("-W,R,W"), Rights::READ | Rights::W);
    assert_eq!(rights("W,-Trunc"), Rights::WRITE | Rights::APPEND);
    assert_eq!(rights("*,-X,-D"), Rights::all() - Rights::EXECUTE - Rights::REMOVE_FILE);
}

#[test]
fn spaces_empty_items_line_ends_and_case_do_not_matter() {
    let loose = policy(&["fs-allow= ; /a : r , rdir ,\r\n\r\n ? /b c/ :Rw;;"]).unwrap();
    assert_eq!(texts(&loose.allow.fs), ["/a:R,RDir", "?/b c/:rw"]);
    let loose = policy(&["net-allow=CONNECT\tTcp  10.0.0.0/8 : 80 - 90 \r\n"]).unwrap();
    assert_eq!(texts(&loose.allow.net), ["connect tcp 10.0.0.0/8:80-90"]);
}

#[test]
fn a_quoted_path_is_literal_and_brackets_braces_and_backslashes_are_not_wildcards() {
    let rules = policy(&[r#"fs-allow=?"/a;b*\n":R; /c:d:R; /[e]{f}\:R; /g/*.txt:R"#]).unwrap();
    let paths: Vec<_> = rules.allow.fs.iter().map(|rule| rule.path.clone()).collect();
    let literal = |path: &str| RulePath::Literal(path.into());
    let glob = RulePath::Glob("/g/*.txt".into());
    assert_eq!(paths, [literal("/a;b*\n"), literal("/c:d"), literal(r"/[e]{f}\"), glob]);
    assert!(rules.allow.fs[0].optional);
}

#[test]
fn syntax_errors_say_what_to_write_instead() {
    for (annotation, expected) in [
        ("fs-allow=/a:R,/b:R", "fs-allow:1:5: a comma does not end a rule"),
        ("fs-allow=/a:R,W, b:R", "a comma does not end a rule"),
        ("fs-allow=/a:R,/b", "`/b` is a path, where a flag should be"),
        ("fs-allow=/a:RW", "`RW` could mean `R,W` or `rw`"),
        ("fs-allow=/a:R;\n/b:Wirte", "2:4: unknown flag `Wirte`; did you mean `write`?"),
        ("fs-allow=/a", "`/a` has no flags"),
        ("fs-allow=:R", "the path is missing"),
        ("fs-allow=/a:R,-R", "leave no rights"),
        ("fs-allow=/a:W,-append", "remove `-append`"),
        (r#"fs-allow="/a:R"#, "is not one quoted path"),
        ("net-allow=conect tcp *:1", "did you mean `connect`?"),
        ("net-allow=connect *:1", "unknown protocol"),
        ("net-allow=connect tcp 10.0.0.1", "has no port"),
        ("net-allow=connect tcp [::1]", "has no port"),
        ("net-allow=connect tcp ::1:80", "needs brackets"),
        ("net-allow=connect tcp 10.0.0.1/8:80", "write `10.0.0.0/8` for the range"),
        ("net-allow=connect tcp 010.0.0.0/8:80", "is not an address"),
        ("net-allow=connect tcp *:70000", "is not a port"),
        ("net-allow=connect tcp *:9-1", "is not a port"),
        ("net-allow=connect tcp *:80,443", "more ports need more rules"),
        ("dev-deny=c 1", "is not a device number"),
        ("dev-deny=c 1:3 x", "unknown device access"),
        ("dev-deny=nul", "did you mean `null`?"),
        ("ipc-deny=signal TREM", "did you mean `TERM`?"),
        ("ipc-deny=unix a b", "unexpected `b` at the end of the rule"),
        ("ipc-deny=unix,signal", "unknown kind of IPC"),
    ] {
        assert_refused(policy(&[annotation]), expected);
    }
}

#[test]
fn addresses_devices_and_signals_have_one_printed_form() {
    let parsed = policy(&[
        "net-deny=bind any [fd00::]/8:*; connect udp [::ffff:10.0.0.1]:53",
        "dev-deny=c *; B 8:* R; terminal rw",
        "ipc-deny=signal sigterm, 1; signal web; signal term KILL; all *",
    ]);
    let deny = parsed.unwrap().deny;
    assert_eq!(texts(&deny.net), ["bind any [fd00::/8]:*", "connect udp 10.0.0.1:53"]);
    assert_eq!(texts(&deny.dev), ["c *:*", "b 8:* r", "terminal"]);
    assert_eq!(texts(&deny.ipc), ["signal HUP,TERM", "signal web", "signal term KILL", "all"]);
}
