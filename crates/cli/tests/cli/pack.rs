use std::fs;

use crate::{folder, wasmlsm};

const MODULE: (&str, &str) = ("app.wat", r#"(module (func (export "_start")))"#);

#[test]
fn one_module_always_gives_one_archive() {
    let files = folder(&[MODULE]);
    let pack = |output, more: &[&str]| {
        let said = wasmlsm(
            files.path(),
            &[&["pack", "app.wat", "-t", "example.com/app", "-o", output], more].concat(),
        );
        assert_eq!(said.ok(), format!("{output}: example.com/app:latest\n"));
        fs::read(files.path().join(output)).unwrap()
    };
    assert_eq!(pack("a.tar", &[]), pack("b.tar", &[]));
    assert_ne!(pack("a.tar", &[]), pack("c.tar", &["--layer"]));
}

#[test]
fn bad_input_is_named_and_nothing_is_written() {
    let files = folder(&[
        MODULE,
        ("text.wasm", "hello"),
        ("cut.wasm", "\0asm\x01\0\0\0\x01\x7f"),
        ("bad.wat", "(module"),
        ("old.tar", "kept"),
    ]);
    for (module, tag, output, message) in [
        ("absent.wasm", "app", "old.tar", "cannot read absent.wasm"),
        ("text.wasm", "app", "old.tar", "is not WebAssembly"),
        ("cut.wasm", "app", "old.tar", "cut.wasm is damaged"),
        ("bad.wat", "app", "old.tar", "bad.wat:1:8"),
        ("app.wat", "My App", "old.tar", "cannot name an image"),
        ("app.wat", "app", "app.wat", "would replace app.wat"),
        ("app.wat", "app", "absent/new.tar", "cannot write absent/new.tar"),
    ] {
        wasmlsm(files.path(), &["pack", module, "-t", tag, "-o", output]).fails(message);
    }
    assert_eq!(fs::read_to_string(files.path().join("old.tar")).unwrap(), "kept");
    assert_eq!(files.path().read_dir().unwrap().count(), 5);
}
