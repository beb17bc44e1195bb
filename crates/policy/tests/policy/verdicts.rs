use std::path::Path;

use wasmlsm_policy::FileKind::{Dir, Regular, Symlink};
use wasmlsm_policy::path::Segment;
use wasmlsm_policy::rule::{Action, Protocol};
use wasmlsm_policy::{
    DenyPattern, FileAccess, FileOp, FileVerdict, NetAccess, NetOp, NetVerdict, Rights,
};

use crate::policy;

fn network(pairs: &[&str]) -> impl Fn(NetOp, &str) -> bool {
    let access = NetAccess::of(&policy(pairs).unwrap());
    move |op, address| {
        access.judge(op, Protocol::Tcp, address.parse().unwrap()) == NetVerdict::Allowed
    }
}

#[test]
fn no_spelling_of_a_denied_address_is_allowed() {
    let allowed = network(&["policy=container", "net-deny=connect tcp 127.0.0.0/8:80"]);
    for address in ["127.0.0.1:80", "[::ffff:127.0.0.1]:80", "0.0.0.0:80", "[::]:80"] {
        assert!(!allowed(NetOp::Connect, address), "{address}");
    }
    assert!(allowed(NetOp::Connect, "127.0.0.1:81") && allowed(NetOp::Connect, "[::1]:80"));
}

#[test]
fn a_wildcard_bind_needs_a_rule_as_wide_as_itself() {
    let allowed = network(&[
        "net-allow=bind tcp 127.0.0.1:80; bind tcp *:81-82",
        "net-deny=bind tcp 10.0.0.1:82",
    ]);
    assert!(allowed(NetOp::Bind, "127.0.0.1:80") && !allowed(NetOp::Bind, "0.0.0.0:80"));
    assert!(allowed(NetOp::Bind, "0.0.0.0:81") && !allowed(NetOp::Bind, "0.0.0.0:82"));
}

#[test]
fn a_connect_rule_brings_its_implicit_bind_but_no_listener() {
    let allowed = network(&["net-allow=connect tcp 10.0.0.1:80", "net-deny=bind any *:*"]);
    assert!(allowed(NetOp::Bind, "0.0.0.0:0"));
    assert!(!allowed(NetOp::Bind, "0.0.0.0:80") && !allowed(NetOp::Listen, "0.0.0.0:0"));
}

#[test]
fn landlock_gets_the_ports_that_some_address_may_use() {
    let rules = [
        "net-allow=connect tcp 10.0.0.1:80-83",
        "net-deny=connect any *:81; connect tcp 10.0.0.1:82",
    ];
    let access = NetAccess::of(&policy(&rules).unwrap());
    let ports = |action, protocol| access.ports(action, protocol).iter().collect::<Vec<_>>();
    assert_eq!(ports(Action::Connect, Protocol::Tcp), [80, 82, 83]);
    assert_eq!(ports(Action::Bind, Protocol::Tcp), [0]);
    assert_eq!(ports(Action::Connect, Protocol::Udp), [0_u16; 0]);
}

#[test]
fn a_file_denial_says_what_would_allow_it() {
    let at = Path::new;
    let mut files = FileAccess::default();
    files.allow(at("/"), Dir, Rights::READ);
    files.allow(at("/d/a"), Dir, Rights::RW);
    files.allow(at("/d/b"), Dir, Rights::RW);
    files.deny(at("/d/a/key"), Rights::all(), "the rule".into());
    files.seal(at("/proc"));

    let read = |path| files.judge(FileOp::Use { path: at(path), rights: Rights::READ });
    assert_eq!(read("/etc/x"), FileVerdict::Allowed);
    assert_eq!(read("/proc/1"), FileVerdict::Lacks(vec![("/proc/1".into(), Rights::READ)]));
    assert_eq!(read("/d/a/key"), FileVerdict::Excepted("the rule".into()));
    let create = FileOp::Create { path: at("/d/x"), kind: Regular, rights: Rights::WRITE };
    let needed = vec![("/d".into(), Rights::MAKE_FILE | Rights::W)];
    assert_eq!(files.judge(create), FileVerdict::Lacks(needed));
    let link = FileOp::Link { from: at("/d/a/x"), to: at("/d/b/x"), kind: Regular };
    assert_eq!(files.judge(link), FileVerdict::Apart("/d".into()));
}

/// Everything is allowed, but for what the rule `deny` matches at the time of the call.
fn denying_later(deny: &str) -> FileAccess {
    let root = Path::new("/");
    let rule = &policy(&[&format!("fs-deny={deny}")]).unwrap().deny.fs[0];
    let mut files = FileAccess::default();
    files.allow(root, Dir, Rights::all());
    files.deny_matching([DenyPattern::new(root, &rule.path.segments(root), rule.rights(), deny)]);
    files
}

#[test]
fn a_deny_pattern_covers_its_matches_and_what_is_beneath_them() {
    for (deny, covered, free) in [
        ("/d/*.key:R", ["/d/a.key", "/d/a.key/b"], ["/d", "/d/sub/a.key"]),
        ("/d/**/.env:R", ["/d/.env", "/d/a/b/.env/c"], ["/.env", "/d/a/.envy"]),
        ("/d/**:R", ["/d/a", "/d/a/b"], ["/d", "/e/a"]),
        ("/**/**/a/b:R", ["/a/b", "/a/a/b"], ["/a", "/a/c/b"]),
        ("?\"/d/*\":R", ["/d/*", "/d/*/a"], ["/d", "/d/a"]),
    ] {
        let files = denying_later(deny);
        let denied = |path| files.denied(Path::new(path));
        assert_eq!(
            (covered.map(denied), free.map(denied)),
            ([Rights::READ; 2], [Rights::empty(); 2]),
            "{deny}"
        );
    }
}

#[test]
fn a_file_that_may_not_be_read_can_be_made_and_cannot_be_given_a_readable_name() {
    let (files, at) = (denying_later("?/d/drop:R"), Path::new);
    let allows = |operation| files.judge(operation) == FileVerdict::Allowed;
    let create = |rights| allows(FileOp::Create { path: at("/d/drop"), kind: Regular, rights });
    assert!(create(Rights::WRITE) && !create(Rights::WRITE | Rights::READ));
    let rename = |from, to, kind| {
        allows(FileOp::Rename { from: at(from), to: at(to), kind, replaces: None })
    };
    assert!(rename("/d/drop/a", "/d/drop/b", Regular) && rename("/d/a", "/d/b", Dir));
    assert!(!rename("/d/drop/a", "/d/a", Regular) && !rename("/d", "/e", Dir));
    assert!(!allows(FileOp::Link { from: at("/d/drop"), to: at("/d/a"), kind: Regular }));
}

#[test]
fn no_link_that_is_made_in_advance_gives_a_denied_file_another_name() {
    let mut access = FileAccess::default();
    access.allow("/data".as_ref(), Dir, Rights::all());
    let segments = [Segment::Name("data".into()), Segment::Name(".env".into())];
    access.deny_matching([DenyPattern::new("/".as_ref(), &segments, Rights::READ, "`the rule`")]);
    let from = Path::new("/data/loot");
    for (name, is_allowed) in [("/data/.env", false), ("/data/other", true)] {
        let path = Path::new(name);
        for operation in [
            FileOp::Create { path, kind: Symlink, rights: Rights::empty() },
            FileOp::Link { from, to: path, kind: Regular },
            FileOp::Rename { from, to: path, kind: Symlink, replaces: None },
        ] {
            assert_eq!(
                access.judge(operation) == FileVerdict::Allowed,
                is_allowed,
                "{operation:?}"
            );
        }
    }
}
