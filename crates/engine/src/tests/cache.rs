//! The code cache's keys, integrity checks, eviction and locking.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Duration, SystemTime};

use anyhow::{Result, bail};
use tempfile::TempDir;

use crate::cache::{CODE_FILE, Cache, Digest};

fn new_cache() -> (TempDir, Cache) {
    let root = TempDir::new().unwrap();
    fs::set_permissions(&root, Permissions::from_mode(0o700)).unwrap();
    Cache::prepare(root.path()).unwrap();
    let cache = Cache::open(root.path()).unwrap();
    (root, cache)
}

fn digest(module: &str) -> Digest {
    Digest::of(module.as_bytes()).unwrap()
}

/// Adds an entry for `module` whose code is the module's own text.
fn add(cache: &Cache, module: &str) -> PathBuf {
    cache.get_or_compile(&digest(module), || Ok(module)).unwrap()
}

/// Counts the cache's directories, including staging and evicted ones.
fn directory_count(root: &TempDir) -> usize {
    root.path().join("v1").read_dir().unwrap().count()
}

#[test]
fn an_oci_digest_is_accepted_only_if_it_is_a_sha256_in_hexadecimal() {
    let empty = "sha256:e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855";
    assert_eq!(Digest::from_oci(empty), Some(digest("")));
    let path = format!("sha256:{}a", "../".repeat(21));
    for invalid in [&empty[..70], &empty.replace("sha256", "sha512"), &path] {
        assert_eq!(Digest::from_oci(invalid), None, "{invalid}");
    }
}

#[test]
fn a_cache_that_another_user_could_write_to_is_refused() {
    let (root, _) = new_cache();
    for directory in [root.path(), &root.path().join("v1")] {
        fs::set_permissions(directory, Permissions::from_mode(0o770)).unwrap();
        assert!(Cache::prepare(root.path()).unwrap_err().to_string().contains("another user"));
        fs::set_permissions(directory, Permissions::from_mode(0o755)).unwrap();
        Cache::prepare(root.path()).unwrap();
    }
}

#[test]
fn an_entry_is_found_only_for_its_own_module_and_compiler() {
    let (root, cache) = new_cache();
    let entry = add(&cache, "a");
    assert_eq!(cache.find(&digest("a")).as_ref(), Some(&entry));
    assert_eq!(cache.find(&digest("b")), None);

    let other_compiler = format!("v1/0123456789abcdef-{}", digest("a").hex());
    fs::rename(entry, root.path().join(other_compiler)).unwrap();
    assert_eq!(cache.find(&digest("a")), None);
    let [listed] = cache.list().unwrap().try_into().unwrap();
    assert_eq!((listed.digest, listed.is_usable), (digest("a"), false));
}

#[test]
fn a_modified_entry_is_not_used_and_is_compiled_again() {
    let (_root, cache) = new_cache();
    let code = add(&cache, "good").join(CODE_FILE);
    let mode = code.metadata().unwrap().permissions();
    fs::set_permissions(&code, Permissions::from_mode(0o644)).unwrap();
    fs::write(&code, "torn").unwrap();
    fs::set_permissions(&code, mode).unwrap();
    assert!(cache.find_locked(&digest("good")).is_none());
    assert_eq!(fs::read(add(&cache, "good").join(CODE_FILE)).unwrap(), b"good");
}

#[test]
fn a_full_cache_evicts_the_least_recently_used_entry() {
    let (_root, cache) = new_cache();
    let cache = cache.with_max_size(8);
    for (module, hours_ago) in [("aaaa", 2), ("bbbb", 1)] {
        let last_use = SystemTime::now() - Duration::from_hours(hours_ago);
        File::open(add(&cache, module)).unwrap().set_modified(last_use).unwrap();
    }
    cache.find(&digest("aaaa")).unwrap();
    add(&cache, "cccc");
    let is_cached = ["aaaa", "bbbb", "cccc"].map(|module| cache.find(&digest(module)).is_some());
    assert_eq!(is_cached, [true, false, true]);
}

#[test]
fn an_evicted_entry_stays_readable_until_its_last_lock_is_dropped() {
    let (root, cache) = new_cache();
    add(&cache, "a");
    let [first, second] = [(); 2].map(|()| cache.find_locked(&digest("a")).unwrap());
    assert_eq!(cache.shrink_to(0).unwrap().len(), 1);
    assert_eq!(cache.find(&digest("a")), None);

    drop(first);
    cache.clear_abandoned();
    assert_eq!(fs::read(second.path().join(CODE_FILE)).unwrap(), b"a");
    drop(second);
    assert_eq!(directory_count(&root), 0);
}

#[test]
fn concurrent_callers_compile_a_module_once() {
    let (root, cache) = new_cache();
    let compilations = AtomicUsize::new(0);
    let compile = || {
        compilations.fetch_add(1, Ordering::SeqCst);
        std::thread::sleep(Duration::from_millis(50));
        Ok("code")
    };
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| cache.get_or_compile(&digest("a"), compile).unwrap());
        }
    });
    assert_eq!((compilations.into_inner(), directory_count(&root)), (1, 1));
}

#[test]
fn a_wait_for_another_compilation_can_be_cancelled() {
    let (root, cache) = new_cache();
    let cancelled = Arc::new(AtomicBool::new(false));
    let waiter = Cache::open(root.path()).unwrap().with_cancel_flag(cancelled.clone());
    let compile = || {
        std::thread::scope(|scope| {
            let waiting = scope.spawn(|| waiter.get_or_compile(&digest("a"), || Ok("second")));
            std::thread::sleep(Duration::from_millis(30));
            cancelled.store(true, Ordering::SeqCst);
            assert!(format!("{:#}", waiting.join().unwrap().unwrap_err()).contains("cancelled"));
        });
        Ok("first")
    };
    let entry = cache.get_or_compile(&digest("a"), compile).unwrap();
    assert_eq!(fs::read(entry.join(CODE_FILE)).unwrap(), b"first");
}

#[test]
fn a_failed_compilation_leaves_nothing_behind() {
    let (root, cache) = new_cache();
    let compile = || -> Result<Vec<u8>> { bail!("invalid module") };
    let error = cache.get_or_compile(&digest("a"), compile).unwrap_err();
    assert_eq!((error.to_string(), directory_count(&root)), ("invalid module".into(), 0));
}

#[test]
fn code_that_the_cache_cannot_store_goes_to_the_fallback() {
    let (root, cache) = new_cache();
    // Permissions would not stop root, so the cache's directory is replaced by a file.
    fs::remove_dir(root.path().join("v1")).unwrap();
    fs::write(root.path().join("v1"), "").unwrap();
    let (code, reason) = cache
        .lock_or_compile_with_fallback(
            &digest("a"),
            || Ok(b"code".into()),
            |_| bail!("the code was cached"),
            |code, reason| Ok((code.to_vec(), reason.to_string())),
        )
        .unwrap();
    assert_eq!(code, b"code");
    assert!(reason.contains("cannot write to the code cache"), "{reason}");
}
