use crate::{folder, wasmlsm};

const FIRST: &str =
    "wasmlsm: audit mode: what the file and network rules would deny is allowed, and recorded
hello
wasmlsm: would deny reading /srv/a; allow with fs-allow=/srv/a:R
wasmlsm: would deny reading /srv/b; allow with fs-allow=/srv/b:R
";
const SECOND: &str = "wasmlsm: would deny connecting to tcp 10.0.0.1:80; allow with net-allow=connect tcp 10.0.0.1:80
wasmlsm: 12 more denials came too fast to be shown
";

#[test]
fn runs_are_merged_and_each_format_has_their_rules() {
    let files = folder(&[
        ("first.log", FIRST),
        ("second.log", SECOND),
        ("base.yaml", "# Ours.\nallow: {fs: '/etc:ro'}"),
    ]);
    let learn = |arguments: &str| {
        wasmlsm(files.path(), &Vec::from_iter(["learn"].into_iter().chain(arguments.split(' '))))
    };
    let both = learn("first.log second.log --format annotations");
    let flags = "--annotation 'wasmlsm.io/fs-allow=/srv/a:R;/srv/b:R' --annotation 'wasmlsm.io/net-allow=connect tcp 10.0.0.1:80'\n";
    assert_eq!(both.ok(), flags);
    assert!(both.stderr.contains("12 events were dropped"));

    let folded = learn("first.log --merge base.yaml --max-rules 2");
    assert!(
        ["# Ours.", "/etc:ro", "/srv:R"].iter().all(|part| folded.ok().contains(part)),
        "{folded:?}"
    );
    assert!(folded.stderr.contains("widened: /srv:R stands for 2 rules"));

    let dmng: serde_json::Value =
        serde_json::from_str(learn("first.log --format dmng").ok()).unwrap();
    assert_eq!(dmng["policies"][0]["read"], serde_json::json!(["/srv/a", "/srv/b"]));
    learn("second.log --format dmng").fails("cannot hold");
    learn("base.yaml").fails("has no line of wasmlsm's");
    learn("absent").fails("there is no record of `absent`");
}
