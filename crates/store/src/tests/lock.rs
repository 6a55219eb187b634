//! The directory lock, within one process and between two.

use std::io::{BufRead, BufReader, Read};
use std::process::{Command, Stdio};

use crate::{DirLock, LockError};

#[test]
fn a_process_cannot_take_its_own_lock_twice() {
    let dir = tempfile::tempdir().unwrap();
    assert_eq!(DirLock::holder(dir.path().join("missing")).unwrap(), None);
    let lock = DirLock::acquire(dir.path()).unwrap();
    let message = DirLock::acquire(dir.path()).unwrap_err().to_string();
    assert!(message.contains(&format!("in use by process {}", std::process::id())), "{message}");
    drop(lock);
    assert_eq!(DirLock::holder(dir.path()).unwrap(), None);
    DirLock::acquire(dir.path()).unwrap();
}

/// Runs itself again as the other process, which leaves behind a child of its own.
#[test]
fn the_lock_names_its_holder_and_dies_with_it() {
    const HOLD: &str = "KEELSON_TEST_HOLD_LOCK";
    if let Some(dir) = std::env::var_os(HOLD) {
        let _lock = DirLock::acquire(&dir).unwrap();
        // Asking must not release it.
        assert_eq!(DirLock::holder(&dir).unwrap(), Some(std::process::id()));
        Command::new("sh").args(["-c", "echo; echo locked; read line"]).status().unwrap();
        return;
    }

    let dir = tempfile::tempdir().unwrap();
    let mut holder = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", "tests::lock::the_lock_names_its_holder_and_dies_with_it"])
        .env(HOLD, dir.path())
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let (keeps_the_child_alive, mut output) = (holder.stdin.take(), BufReader::new(holder.stdout.take().unwrap()));
    assert!(output.by_ref().lines().any(|line| line.unwrap() == "locked"));

    assert_eq!(DirLock::holder(dir.path()).unwrap(), Some(holder.id()));
    assert!(matches!(DirLock::acquire(dir.path()), Err(LockError::Held { pid, .. }) if pid == holder.id()));
    holder.kill().unwrap();
    holder.wait().unwrap();
    DirLock::acquire(dir.path()).unwrap();
    drop(keeps_the_child_alive);
}
