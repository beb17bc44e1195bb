//! The gate's path resolution and its decisions on file calls.

use std::fs;
use std::os::unix::fs::symlink;
use std::sync::Arc;

use wasmlsm_audit::{Op, Verdict};
use wasmlsm_policy::{AuditContext, FileKind, Rights};
use wasmtime_wasi::p2::bindings::filesystem::types::ErrorCode;

use super::fixture::{Fixture, GateConfig, READ, ROOT_FD, WRITE, call, open};
use crate::gate::{OpenRequest, Outcome};

#[test]
fn a_denied_open_gets_eacces_and_is_reported_with_the_rule_that_would_allow_it() {
    let tree = Fixture::new();
    let instance = tree.instance(tree.allow(&[("public", Rights::RO)]));
    assert_eq!(open(&instance, "public/file", READ), Ok(tree.path("public/file")));
    assert_eq!(tree.events(), []);

    assert_eq!(open(&instance, "secret/key", READ), Err(ErrorCode::Access));
    let [event] = tree.events().try_into().unwrap();
    let key = tree.path("secret/key").display().to_string();
    assert_eq!((event.op, event.verdict), (Op::Read, Some(Verdict::Denied)));
    assert_eq!(event.allow, Some(format!("fs-allow={key}:R")));
    assert_eq!(event.path, Some(key));
}

#[test]
fn the_decision_is_about_the_file_that_symlinks_and_dot_dot_lead_to() {
    let tree = Fixture::new();
    symlink("../secret/key", tree.path("public/to-key")).unwrap();
    symlink("../secret", tree.path("public/to-secret")).unwrap();
    symlink("../public/file", tree.path("secret/to-file")).unwrap();
    let instance = tree.instance(tree.allow(&[("public", Rights::RO)]));
    // The last path reaches `secret/key` only if `..` applies after the symlink, as in the kernel.
    for path in [
        "public/to-key",
        "public/to-secret/key",
        "public/../secret/key",
        "public/to-secret/../secret/key",
    ] {
        assert_eq!(open(&instance, path, READ), Err(ErrorCode::Access), "{path}");
    }
    for path in ["secret/to-file", "secret/../public//./file"] {
        assert_eq!(open(&instance, path, READ), Ok(tree.path("public/file")), "{path}");
    }
}

#[test]
fn creating_a_file_through_a_dangling_symlink_needs_rights_at_its_target() {
    let tree = Fixture::new();
    symlink("../secret/new", tree.path("public/outward")).unwrap();
    symlink("new", tree.path("public/inward")).unwrap();
    let instance = tree.instance(tree.allow(&[("public", Rights::RW)]));
    let create = OpenRequest { create: true, ..WRITE };
    assert_eq!(open(&instance, "public/outward", create), Err(ErrorCode::Access));
    assert_eq!(open(&instance, "public/inward", create), Ok(tree.path("public/new")));
    let exclusive = OpenRequest { exclusive: true, ..create };
    assert_eq!(open(&instance, "public/inward", exclusive), Err(ErrorCode::Exist));
}

#[test]
fn a_path_that_cannot_be_resolved_gets_the_kernels_error_and_is_not_a_denial() {
    let tree = Fixture::new();
    symlink("loop", tree.path("public/loop")).unwrap();
    let instance = tree.instance(tree.allow(&[("public", Rights::RO)]));
    for (path, error) in [
        ("", ErrorCode::NoEntry),
        ("public/missing", ErrorCode::NoEntry),
        ("missing/../public/file", ErrorCode::NoEntry),
        ("public/file/", ErrorCode::NotDirectory),
        ("public/loop", ErrorCode::Loop),
        ("public/../..", ErrorCode::NotPermitted),
        ("/public/file", ErrorCode::NotPermitted),
    ] {
        assert_eq!(open(&instance, path, READ), Err(error), "{path}");
    }
    assert_eq!(tree.events(), []);
}

#[test]
fn an_absolute_symlink_is_judged_by_its_target_and_can_be_removed() {
    let tree = Fixture::new();
    symlink(tree.path("public/file"), tree.path("public/absolute")).unwrap();
    symlink(tree.path("secret/key"), tree.path("public/to-key")).unwrap();
    symlink(tree.root.parent().unwrap(), tree.path("public/outside")).unwrap();
    let instance = tree.instance(tree.allow(&[("public", Rights::RW)]));
    assert_eq!(open(&instance, "public/absolute", READ), Ok(tree.path("public/file")));
    assert_eq!(open(&instance, "public/outside", READ), Err(ErrorCode::NotPermitted));
    assert_eq!(tree.events()[0].op, Op::Follow);
    assert_eq!(open(&instance, "public/to-key", READ), Err(ErrorCode::Access));
    let permit = call(&instance).check_remove((ROOT_FD, "public/absolute")).unwrap();
    assert_eq!(permit.path, tree.path("public/absolute"));
}

#[test]
fn a_read_only_rule_allows_no_call_that_changes_anything() {
    let tree = Fixture::new();
    for (rights, expected) in [(Rights::RO, Some(ErrorCode::Access)), (Rights::RW, None)] {
        let instance = tree.instance(tree.allow(&[("public", rights)]));
        let (file, new) = ((ROOT_FD, "public/file"), (ROOT_FD, "public/new"));
        let errors = [
            open(&instance, file.1, WRITE).err(),
            open(&instance, file.1, OpenRequest { truncate: true, ..READ }).err(),
            open(&instance, new.1, OpenRequest { create: true, ..READ }).err(),
            call(&instance).check_create(new, FileKind::Dir).err(),
            call(&instance).check_create(new, FileKind::Symlink).err(),
            call(&instance).check_remove(file).err(),
            call(&instance).check_rename(file, new).err(),
            call(&instance).check_hard_link(file, new).err(),
            call(&instance).check_set_times(ROOT_FD, Some((file.1, true))).err(),
        ];
        assert_eq!(errors, [expected; 9]);
    }
}

#[test]
fn an_append_only_file_cannot_be_overwritten_or_truncated() {
    let tree = Fixture::new();
    let mut instance = tree.instance(tree.allow(&[("public", Rights::APPEND)]));
    let append = OpenRequest { append: true, ..WRITE };
    let path = open(&instance, "public/file", append).unwrap();
    instance.record_open(4, path, FileKind::Regular);

    assert_eq!(open(&instance, "public/file", WRITE), Err(ErrorCode::Access));
    let truncate = OpenRequest { truncate: true, ..append };
    assert_eq!(open(&instance, "public/file", truncate), Err(ErrorCode::Access));
    assert_eq!(call(&instance).check_overwrite(4), Err(ErrorCode::Access));
    assert_eq!(call(&instance).check_resize(4).err(), Some(ErrorCode::Access));
}

#[test]
fn a_descriptor_keeps_its_directory_through_a_rename_and_a_renumbering() {
    let tree = Fixture::new();
    fs::create_dir_all(tree.path("public/old/inner")).unwrap();
    fs::write(tree.path("public/old/inner/file"), "").unwrap();
    let mut instance = tree.instance(tree.allow(&[("public", Rights::RW)]));
    instance.record_open(4, tree.path("public/old/inner"), FileKind::Dir);

    let permit =
        call(&instance).check_rename((ROOT_FD, "public/old"), (ROOT_FD, "public/new")).unwrap();
    fs::rename(tree.path("public/old"), tree.path("public/new")).unwrap();
    instance.finish_call(&permit, Outcome::Succeeded).unwrap();
    instance.record_renumber(4, 5);

    let open_in =
        |fd| call(&instance).check_open((fd, "file"), READ).map(|(permit, _)| permit.path);
    assert_eq!(open_in(5), Ok(tree.path("public/new/inner/file")));
    assert_eq!(open_in(4), Err(ErrorCode::BadDescriptor));
}

#[test]
fn without_landlock_a_directory_that_another_process_replaced_is_not_used() {
    let tree = Fixture::new();
    let mut files = tree.allow(&[("public", Rights::RO)]);
    files.set_lacks_landlock();
    let mut instance = tree.instance(files);
    instance.record_open(4, tree.path("public"), FileKind::Dir);
    assert!(call(&instance).check_open((4, "file"), READ).is_ok());

    fs::rename(tree.path("public"), tree.path("secret/moved")).unwrap();
    fs::create_dir(tree.path("public")).unwrap();
    fs::write(tree.path("public/file"), "").unwrap();
    assert_eq!(call(&instance).check_open((4, "file"), READ).err(), Some(ErrorCode::NoEntry));
}

#[test]
fn audit_mode_allows_what_the_policy_would_deny_and_records_every_call() {
    let tree = Fixture::new();
    let files = tree.allow(&[("public", Rights::RO), ("secret", Rights::RO)]);
    let trial = Some(tree.allow(&[("public", Rights::RO)]));
    let watched = AuditContext { trial, ..AuditContext::default() };
    let instance = tree.preopen(tree.gate(GateConfig { files, watched, ..GateConfig::default() }));
    assert!(open(&instance, "public/file", READ).is_ok());
    assert!(open(&instance, "secret/key", READ).is_ok());
    assert_eq!(open(&instance, "secret/key", WRITE), Err(ErrorCode::Access));
    let verdicts: Vec<_> = tree.events().iter().filter_map(|event| event.verdict).collect();
    assert_eq!(verdicts, [Verdict::Allowed, Verdict::WouldDeny, Verdict::Denied]);
}

#[test]
fn a_refusal_by_the_kernel_of_an_allowed_call_is_explained() {
    let tree = Fixture::new();
    let mut instance = tree.instance(tree.allow(&[("public", Rights::RO)]));
    let (permit, _) = call(&instance).check_open((ROOT_FD, "public/file"), READ).unwrap();
    instance.finish_call(&permit, Outcome::OtherError).unwrap();
    assert_eq!(tree.events(), []);
    instance.finish_call(&permit, Outcome::AccessDenied).unwrap();
    assert!(tree.events()[0].note.as_ref().unwrap().contains("owner and mode"));
}

#[test]
fn a_flood_of_one_denial_is_sent_as_counts_and_none_is_lost() {
    let tree = Fixture::new();
    let gate = Arc::new(tree.gate(GateConfig::default()));
    let instance = tree.preopen(gate.clone());
    for _ in 0..5000 {
        assert_eq!(open(&instance, "secret/key", READ), Err(ErrorCode::Access));
    }
    gate.reporter().finish();
    let events = tree.events();
    assert_eq!(events.iter().map(|event| event.count).sum::<u64>(), 5000);
    assert!(events.len() < 2500, "{} events were sent", events.len());
}
