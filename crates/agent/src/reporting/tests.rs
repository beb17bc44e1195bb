//! Tests of following the logs, and of each output's limits. They pass the time in, and never wait.

use std::sync::Arc;
use std::time::{Duration, Instant};

use prometheus_client::registry::Registry;
use wasmlsm_audit::{Event, Op, Record};
use wasmlsm_policy::Mode;

use super::metrics::{MAX_CONTAINERS, MAX_CONTAINERS_PER_NAMESPACE};
use super::{EventFilter, Follower, JsonLines, Metrics};
use crate::test_support::{denied, log_denials, start_log, task};

const MINUTE: Duration = Duration::from_secs(60);

fn record(pod: &str, path: &str) -> Record {
    Record::new(task(pod), denied(path))
}

fn poll(follower: &mut Follower) -> Vec<String> {
    let mut paths = Vec::new();
    follower.poll(|_, records| {
        paths.extend(records.iter().filter_map(|record| record.event.path.clone()))
    });
    paths
}

#[test]
fn a_restart_repeats_no_denial_and_misses_none() {
    let home = tempfile::tempdir().unwrap();
    let (logs, positions) = (home.path().join("logs"), home.path().join("positions"));
    let mut web = start_log(&logs, "shop/web", Mode::Enforce);
    log_denials(&mut web, ["/before-the-first-start"]);
    let mut follower = Follower::open(&logs, &positions).unwrap();
    log_denials(&mut web, ["/first"]);
    log_denials(&mut start_log(&logs, "shop", Mode::Enforce), ["/in-no-pod"]);
    assert_eq!(poll(&mut follower), ["/first"]);
    assert_eq!(poll(&mut follower), [""; 0]);

    log_denials(&mut web, ["/while-down"]);
    log_denials(&mut start_log(&logs, "shop/job", Mode::Enforce), ["/ended-while-down"]);
    let mut follower = Follower::open(&logs, &positions).unwrap();
    assert_eq!(poll(&mut follower), ["/while-down", "/ended-while-down"]);
    assert_eq!(poll(&mut Follower::open(&logs, &positions).unwrap()), [""; 0]);

    std::fs::remove_dir_all(&logs).unwrap();
    poll(&mut follower);
    assert_eq!(positions.read_dir().unwrap().count(), 1);
}

#[test]
fn a_flood_in_one_log_does_not_delay_another() {
    let home = tempfile::tempdir().unwrap();
    let logs = home.path().join("logs");
    let mut follower = Follower::open(&logs, &home.path().join("positions")).unwrap();
    log_denials(
        &mut start_log(&logs, "a/noisy", Mode::Enforce),
        (0..3000).map(|n| format!("/{n}")),
    );
    log_denials(&mut start_log(&logs, "b/quiet", Mode::Enforce), ["/quiet"]);
    let first = poll(&mut follower);
    assert!(first.len() < 3000 && first.last().unwrap() == "/quiet");
    let rest: usize = (0..5).map(|_| poll(&mut follower).len()).sum();
    assert_eq!(first.len() + rest, 3001);
}

fn denial_series(metrics: &Arc<Metrics>) -> Vec<String> {
    let (mut registry, mut text) = (Registry::default(), String::new());
    registry.register_collector(Box::new(metrics.clone()));
    prometheus_client::encoding::text::encode(&mut text, &registry).unwrap();
    text.lines()
        .filter_map(|line| line.strip_prefix("wasmlsm_denials_total"))
        .map(String::from)
        .collect()
}

#[test]
fn a_series_lasts_while_its_container_runs_and_its_count_never_wraps() {
    let (metrics, start) = (Arc::new(Metrics::new(10 * MINUTE)), Instant::now());
    let forged = Record::new(task("shop/web"), Event { count: u64::MAX, ..denied("/a") });
    metrics.count(&task("shop/web"), &[forged, record("shop/web", "/b")], start);
    metrics.count(&task("shop/gone"), &[record("shop/gone", "/a")], start);
    metrics.count(&task("shop/web"), &[], start + 9 * MINUTE);
    assert_eq!(denial_series(&metrics).len(), 2);
    metrics.remove_expired(start + 11 * MINUTE);
    let labels = r#"{namespace="shop",pod="web",container="app",kind="fs",verdict="denied"}"#;
    assert_eq!(denial_series(&metrics), [format!("{labels} {}", u64::MAX)]);
}

#[test]
fn containers_beyond_the_limits_are_counted_under_their_namespace() {
    let metrics = Arc::new(Metrics::new(MINUTE));
    let deny = |pod: String| metrics.count(&task(&pod), &[record(&pod, "/a")], Instant::now());
    (0..MAX_CONTAINERS_PER_NAMESPACE + 7).for_each(|number| deny(format!("churn/{number}")));
    deny("other/web".into());
    let series = denial_series(&metrics);
    assert_eq!(series.len(), MAX_CONTAINERS_PER_NAMESPACE + 2);
    assert_eq!(
        series[0],
        r#"{namespace="churn",pod="",container="",kind="fs",verdict="denied"} 7"#
    );
    assert!(series.last().unwrap().contains(r#"pod="web""#));
    (0..2 * MAX_CONTAINERS).for_each(|number| deny(format!("{}/{number}", number % 10)));
    assert_eq!(denial_series(&metrics).len(), MAX_CONTAINERS + 10);
}

#[test]
fn json_lines_are_limited_for_each_pod_by_number_and_size_and_account_for_the_rest() {
    let (mut out, now) = (Vec::new(), Instant::now());
    let mut lines = JsonLines::new(&mut out);
    (0..1000).for_each(|number| lines.report(&record("a/many", &format!("/{number}")), now));
    (0..20).for_each(|_| lines.report(&record("a/long", &"/".repeat(10_000)), now));
    let hostile = "/\n{\"version\":1}\u{1b}[2J\u{202e}\u{2028}";
    lines.report(&record("a/quiet", hostile), now);
    lines.summarize(now + MINUTE);

    let text = String::from_utf8(out).unwrap();
    assert!(text.is_ascii() && !text.contains('\u{1b}'));
    let records =
        Vec::from_iter(text.lines().map(|line| serde_json::from_str::<Record>(line).unwrap()));
    let of = |pod| {
        Vec::from_iter(
            records
                .iter()
                .filter(|record| record.identity == task(pod))
                .map(|record| &record.event),
        )
    };
    assert_eq!(
        (of("a/many").len(), of("a/many")[100].op, of("a/many")[100].count),
        (101, Op::Drop, 900)
    );
    assert_eq!((of("a/long").len(), of("a/long")[5].count), (6, 15));
    assert_eq!(of("a/quiet")[0].path.as_deref(), Some(hostile));
}

/// The notes of the Events that `act` causes.
fn notes(act: impl FnOnce(&mut EventFilter)) -> Vec<String> {
    let (mut events, mut queue) = EventFilter::new("node");
    act(&mut events);
    std::iter::from_fn(|| queue.try_recv().ok()?.note).collect()
}

#[test]
fn a_day_of_denials_makes_few_events_and_a_repeated_one_makes_one_every_half_hour() {
    let (start, began) = (record("shop/web", "/"), Instant::now());
    let for_a_day = |path: fn(u32) -> String| {
        notes(|events| {
            for second in (0..24 * 3600).step_by(10) {
                let now = began + Duration::from_secs(second.into());
                events.summarize(now);
                events.report(&start, &denied(&path(second)), now);
            }
        })
    };
    let distinct = for_a_day(|second| format!("/{second}"));
    assert!((500..600).contains(&distinct.len()), "{}", distinct.len());
    assert!(distinct[11].ends_with("more denials came too fast to be shown; see `kubectl logs`"));
    assert_eq!(
        for_a_day(|_| "/a".into()),
        ["Container app: denied reading /a; allow with fs-allow=/a:R"; 48]
    );
}

#[test]
fn a_long_note_keeps_the_whole_rule_or_none_of_it() {
    let (start, long) = (record("shop/web", "/"), format!("/{}", "é\n".repeat(2000)));
    let short_rule = Event { allow: Some("fs-allow=/data:R".into()), ..denied(&long) };
    let notes = notes(|events| {
        events.report(&start, &short_rule, Instant::now());
        events.report(&start, &denied(&long), Instant::now());
    });
    assert!(notes.iter().all(|note| note.len() <= 1024 && !note.contains('\n')));
    assert!(notes[0].ends_with("…; allow with fs-allow=/data:R"));
    assert!(!notes[1].contains("fs-allow") && notes[1].ends_with("see `kubectl logs`"));
}
