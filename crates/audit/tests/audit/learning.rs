//! Tests of learning a policy from events.

use proptest::prelude::*;
use wasmlsm_audit::learn::{Error, Learned, Learner};
use wasmlsm_audit::{Event, Op};
use wasmlsm_policy::document::{self, Format};
use wasmlsm_policy::{FileAccess, FileKind, Policy, Rights};

use crate::{event, read};

fn learn_with_base(
    base: Policy,
    events: &[Event],
    max_rules: Option<usize>,
) -> Result<Learned, Error> {
    let mut learner = Learner::new(base, false);
    events.iter().try_for_each(|event| learner.observe(event))?;
    learner.finish(max_rules)
}

fn learn(events: &[Event], max_rules: Option<usize>) -> Result<Vec<String>, Error> {
    Ok(learn_with_base(Policy::default(), events, max_rules)?
        .policy
        .allow
        .fs
        .iter()
        .map(ToString::to_string)
        .collect())
}

#[test]
fn a_created_file_gives_its_rights_to_its_directory_and_a_removed_file_gets_an_optional_rule() {
    let events = [
        read("/in/a"),
        event(Op::Create, "/out/job", "/out:MDir"),
        event(Op::Create, "/out/job/part", "/out/job:MReg;/out/job/part:W"),
        read("/out/job/part"),
        read("/spool/next"),
        event(Op::Remove, "/spool/next", "/spool:D"),
    ];
    assert_eq!(
        learn(&events, None).unwrap(),
        ["/in/a:R", "/out:R,MReg,MDir,W", "/spool:D", "?/spool/next:R"]
    );
}

#[test]
fn a_function_with_an_empty_name_gets_no_rule_of_its_own() {
    let mut learner = Learner::new(Policy::default(), true);
    learner.observe(&Event { function: Some(String::new()), ..read("/a") }).unwrap();
    let policy = learner.finish(None).unwrap().policy;
    assert_eq!((policy.functions.len(), policy.allow.fs.len()), (0, 1));
}

#[test]
fn a_merged_policy_keeps_its_rules_and_gains_only_what_it_lacks() {
    let base =
        document::parse("p", "{allow: {fs: '/srv:ro'}, deny: {fs: '/key:*'}}", Format::Yaml, None)
            .unwrap();
    let learned =
        learn_with_base(base, &[read("/srv/a"), read("/etc/b"), read("/key")], None).unwrap();
    let rules: Vec<_> = learned.policy.allow.fs.iter().map(ToString::to_string).collect();
    assert!(
        rules.contains(&"/srv:ro".into()) && rules.contains(&"/etc/b:R".into()) && rules.len() == 3,
        "{rules:?}"
    );
    assert_eq!((learned.policy.deny.fs.len(), learned.defeated), (1, vec!["/key:R".to_owned()]));
}

#[test]
fn folding_picks_the_narrowest_directory_and_reports_each_widening() {
    let events =
        ["/app/lib/x/1", "/app/lib/x/2", "/app/lib/x/3", "/app/main", "/etc/a", "/etc/b"].map(read);
    assert_eq!(
        learn(&events, Some(4)).unwrap(),
        ["/app/lib/x:R", "/app/main:R", "/etc/a:R", "/etc/b:R"]
    );
    let widenings = learn_with_base(Policy::default(), &events, Some(4)).unwrap().widenings;
    assert_eq!(
        Vec::from_iter(
            widenings.iter().map(|widening| (widening.folder.to_str().unwrap(), widening.replaces))
        ),
        [("/app/lib/x", 3)]
    );
    assert_eq!(learn(&events, Some(2)).unwrap(), ["/app:R", "/etc:R"]);
}

#[test]
fn nothing_is_folded_into_the_root_a_kernel_file_system_or_a_secret_volume() {
    let start = Event { secrets: vec!["/app/token".into()], ..Event::of(Op::Start) };
    for directory in ["", "/proc/1", "/dev", "/app/token", "/app", "/var/run/secrets/x"] {
        let events =
            [start.clone(), read(&format!("{directory}/a")), read(&format!("{directory}/b"))];
        assert_eq!(
            learn(&events, Some(1)),
            Err(Error::TooMany { least: 2, most: 1 }),
            "{directory}"
        );
    }
    assert_eq!(learn(&[start, read("/srv/a"), read("/srv/b")], Some(1)).unwrap(), ["/srv:R"]);
}

#[test]
fn folding_makes_no_path_both_writable_and_executable() {
    let write = |path| event(Op::Write, path, &format!("{path}:W"));
    let execute = event(Op::Execute, "/app/tool", "/app/tool:X");
    assert!(learn(&[write("/app/a"), write("/app/b"), execute], Some(2)).is_err());
    assert_eq!(
        learn(&[write("/app/a"), write("/app/b"), read("/app/tool")], Some(2)).unwrap(),
        ["/app:W", "/app/tool:R"]
    );
}

proptest! {
    #[test]
    fn a_policy_has_every_right_that_was_needed_however_far_it_is_folded(
        uses in prop::collection::vec(("(/[abc]){2,4}/f[0-2]", 0..3_usize), 1..40),
        max_rules in 1..20_usize,
    ) {
        let kinds = [(Op::Read, "R", Rights::READ), (Op::Write, "W", Rights::WRITE), (Op::Execute, "X", Rights::EXECUTE)];
        let events: Vec<_> = uses.iter().map(|(path, kind)| event(kinds[*kind].0, path, &format!("{path}:{}", kinds[*kind].1))).collect();
        let Ok(Learned { policy, .. }) = learn_with_base(Policy::default(), &events, Some(max_rules)) else { return Ok(()) };
        let mut access = FileAccess::default();
        policy.allow.fs.iter().for_each(|rule| access.allow(rule.path.as_path(), FileKind::Dir, rule.rights()));
        prop_assert!(policy.rule_count() <= max_rules);
        for (path, kind) in &uses {
            let granted = access.granted(path.as_ref());
            prop_assert!(granted.contains(kinds[*kind].2));
            let needed_both = [1, 2].iter().all(|kind| uses.contains(&(path.clone(), *kind)));
            prop_assert!(needed_both || !granted.contains(Rights::WRITE | Rights::EXECUTE));
        }
    }
}

#[test]
fn a_record_whose_rule_does_not_parse_is_reported_as_not_learned() {
    let mut learner = Learner::new(Policy::default(), false);
    learner.observe(&event(Op::Read, "/a", "/a:Wrte")).unwrap();
    learner.observe(&read("/b")).unwrap();
    assert!(matches!(&learner.unlearned[..], [denial] if denial.contains("/a")));
}
