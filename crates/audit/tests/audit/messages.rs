//! Tests of parsing events back from stderr messages and saved records.

use proptest::prelude::*;
use wasmlsm_audit::text::{self, Line};
use wasmlsm_audit::{Event, Identity, Op, Record};
use wasmlsm_policy::Rights;
use wasmlsm_policy::rule::FileRule;

use crate::{event, read};

fn lines(bytes: &[u8]) -> Vec<Line> {
    let mut all = Vec::new();
    text::read(bytes, |line| {
        all.extend((line != Line::Other).then_some(line));
        std::io::Result::Ok(())
    })
    .unwrap();
    all
}

#[test]
fn a_later_version_or_a_truncated_record_is_unreadable_but_an_unknown_field_is_ignored() {
    let record = Record::new(Identity::default(), read("/a")).json();
    assert_eq!(
        lines(record.replace("\"count\"", "\"new\":1,\"count\"").as_bytes()),
        [Line::Record(read("/a"))]
    );
    assert_eq!(
        lines(record.replace("\"version\":1", "\"version\":2").as_bytes()),
        [Line::Unreadable]
    );
    assert_eq!(lines(&record.as_bytes()[..60]), [Line::Unreadable]);
}

#[test]
fn a_log_saved_with_crlf_or_as_utf16_gives_the_same_events() {
    let text = format!(
        "hello\nwasmlsm: {}\n{}\n",
        read("/é"),
        Record::new(Identity::default(), read("/b")).json()
    );
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let utf16: Vec<_> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(lines(text.as_bytes()).len(), 2);
    for saved in [windows.as_bytes(), &utf16] {
        assert_eq!(lines(saved), lines(text.as_bytes()));
    }
}

#[test]
fn a_message_names_its_component_and_can_still_be_learned_from() {
    let ended = Some("`startup.fs=/a:R` has ended".into());
    let original = Event { component: Some("api".into()), note: ended, ..read("/a") };
    let message = format!("wasmlsm: {original}");
    assert!(message.contains("reading /a; in component `api`, `startup.fs"), "{message}");
    let parsed = Event::from_message(&message).unwrap();
    assert_eq!((parsed.component, parsed.allow), (original.component, original.allow));
    assert_eq!(parsed.rule.as_deref(), Some("startup.fs=/a:R"));
}

proptest! {
    #[test]
    fn any_file_name_round_trips_through_a_message_and_a_record(name in r#"([^/\x00]|; | to |wasmlsm: |, allow with |["\\\n\x1b]){1,8}"#) {
        let path = format!("/data/{name}");
        let original = event(Op::Read, &path, &FileRule::text_for(path.as_ref(), Rights::READ));
        let (message, record) = (format!("wasmlsm: {original}"), Record::new(Identity::default(), original.clone()).json());
        prop_assert!(!(message.clone() + &record).contains(char::is_control));
        let parsed = Event::from_message(&message).unwrap();
        prop_assert_eq!((&parsed.path, &parsed.allow), (&original.path, &original.allow));
        prop_assert_eq!(lines(record.as_bytes()), [Line::Record(original)]);
    }
}
