//! The verdicts for file and network operations.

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
        access.evaluate(op, Protocol::Tcp, address.parse().unwrap()) == NetVerdict::Allowed
    }
}

#[test]
fn every_form_of_a_denied_address_is_denied() {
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
fn a_connect_rule_allows_the_implicit_bind_but_not_listening() {
    let allowed = network(&["net-allow=connect tcp 10.0.0.1:80", "net-deny=bind any *:*"]);
    assert!(allowed(NetOp::Bind, "0.0.0.0:0"));
    assert!(!allowed(NetOp::Bind, "0.0.0.0:80") && !allowed(NetOp::Listen, "0.0.0.0:0"));
}

#[test]
fn the_landlock_ports_are_those_allowed_for_any_address() {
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
    let path_of = Path::new;
    let mut files = FileAccess::default();
    files.allow(path_of("/"), Dir, Rights::READ);
    files.allow(path_of("/d/a"), Dir, Rights::RW);
    files.allow(path_of("/d/b"), Dir, Rights::RW);
    files.deny(path_of("/d/a/key"), Rights::all(), "the rule".into());
    files.stop_inheritance(path_of("/proc"));

    let read = |path| files.evaluate(FileOp::Use { path: path_of(path), rights: Rights::READ });
    assert_eq!(read("/etc/x"), FileVerdict::Allowed);
    assert_eq!(read("/proc/1"), FileVerdict::Lacks(vec![("/proc/1".into(), Rights::READ)]));
    assert_eq!(read("/d/a/key"), FileVerdict::Excepted("the rule".into()));
    let create = FileOp::Create { path: path_of("/d/x"), kind: Regular, rights: Rights::WRITE };
    let needed = vec![("/d".into(), Rights::MAKE_FILE | Rights::W)];
    assert_eq!(files.evaluate(create), FileVerdict::Lacks(needed));
    let link = FileOp::Link { from: path_of("/d/a/x"), to: path_of("/d/b/x"), kind: Regular };
    assert_eq!(files.evaluate(link), FileVerdict::Apart("/d".into()));
}

/// File access that allows everything except what the rule `deny` matches at the time of the
/// operation.
fn with_deny_pattern(deny: &str) -> FileAccess {
    let root = Path::new("/");
    let rule = &policy(&[&format!("fs-deny={deny}")]).unwrap().deny.fs[0];
    let mut files = FileAccess::default();
    files.allow(root, Dir, Rights::all());
    files.deny_matching([DenyPattern::new(root, &rule.path.segments(root), rule.rights(), deny)]);
    files
}

#[test]
fn a_deny_pattern_covers_its_matches_and_everything_beneath_them() {
    for (deny, covered, not_covered) in [
        ("/d/*.key:R", ["/d/a.key", "/d/a.key/b"], ["/d", "/d/sub/a.key"]),
        ("/d/**/.env:R", ["/d/.env", "/d/a/b/.env/c"], ["/.env", "/d/a/.envy"]),
        ("/d/**:R", ["/d/a", "/d/a/b"], ["/d", "/e/a"]),
        ("/**/**/a/b:R", ["/a/b", "/a/a/b"], ["/a", "/a/c/b"]),
        ("?\"/d/*\":R", ["/d/*", "/d/*/a"], ["/d", "/d/a"]),
    ] {
        let files = with_deny_pattern(deny);
        let denied = |path| files.denied(Path::new(path));
        assert_eq!(
            (covered.map(denied), not_covered.map(denied)),
            ([Rights::READ; 2], [Rights::empty(); 2]),
            "{deny}"
        );
    }
}

#[test]
fn a_read_denied_file_can_be_created_but_not_moved_or_linked_to_a_readable_path() {
    let (files, path_of) = (with_deny_pattern("?/d/drop:R"), Path::new);
    let allows = |operation| files.evaluate(operation) == FileVerdict::Allowed;
    let create =
        |rights| allows(FileOp::Create { path: path_of("/d/drop"), kind: Regular, rights });
    assert!(create(Rights::WRITE) && !create(Rights::WRITE | Rights::READ));
    let rename = |from, to, kind| {
        allows(FileOp::Rename { from: path_of(from), to: path_of(to), kind, replaces: None })
    };
    assert!(rename("/d/drop/a", "/d/drop/b", Regular) && rename("/d/a", "/d/b", Dir));
    assert!(!rename("/d/drop/a", "/d/a", Regular) && !rename("/d", "/e", Dir));
    assert!(!allows(FileOp::Link { from: path_of("/d/drop"), to: path_of("/d/a"), kind: Regular }));
}

#[test]
fn a_symlink_or_hard_link_cannot_be_created_at_a_denied_path() {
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
                access.evaluate(operation) == FileVerdict::Allowed,
                is_allowed,
                "{operation:?}"
            );
        }
    }
}
