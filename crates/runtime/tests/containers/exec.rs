//! Commands in running containers.

use std::time::Duration;

use keelson_runtime::*;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::fixture::*;

pub async fn streams_and_exit_codes_arrive(node: &mut Node) {
    let id = node.start_waiting(&node.sandbox().await, node.config(&["touch /mark"])).await;
    let output = node.runtime.exec_sync(&id, act(&["cat /mark", "copy", "warn oops", "exit 7"]), None).await.unwrap();
    assert_eq!(output, ExecOutput { exit_code: 7, stdout: b"touched\n".into(), stderr: b"oops\n".into() });

    let sent: Vec<u8> = (0..3_000_000u32).map(|number| (number % 251) as u8).collect();
    let (stdout, mut reader) = tokio::io::duplex(4096);
    let stdin = Box::new(std::io::Cursor::new(sent.clone()));
    let exec =
        Exec { command: act(&["copy"]), stdin: Some(stdin), stdout: Some(Box::new(stdout)), ..Default::default() };
    let mut received = Vec::new();
    let (code, _) = tokio::join!(node.runtime.exec(&id, exec), reader.read_to_end(&mut received));
    assert!(code == Ok(0) && received == sent);

    let long = format!("echo {}", "x".repeat(100_000));
    assert_eq!(node.exec(&id, &[&long, &long, &long]).await.len(), 3);
    assert_fails(node.runtime.exec_sync(&id, vec!["/absent".into()], None).await, "no such file or directory");
    node.runtime.stop_container(&id, Duration::ZERO).await.unwrap();
    assert_fails(node.runtime.exec_sync(&id, act(&[]), None).await, "not running");
}

pub async fn a_terminal_is_resized(node: &mut Node) {
    let id = node.start_waiting(&node.sandbox().await, node.config(&[])).await;
    let (sizes, terminal) = tokio::sync::mpsc::channel(1);
    let ((stdin, mut keyboard), (stdout, mut screen)) = (tokio::io::duplex(64), tokio::io::duplex(4096));
    let exec = Exec {
        command: act(&["line", "size", "link /proc/self/fd/0", "exit 2"]),
        stdin: Some(Box::new(stdin)),
        stdout: Some(Box::new(stdout)),
        stderr: None,
        terminal: Some(terminal),
    };
    let user = async {
        // Each send completes once the size before it has been taken.
        for width in [80, 132, 132, 132] {
            sizes.send(TerminalSize { width, height: 43 }).await.unwrap();
        }
        keyboard.write_all(b"typed\n").await.unwrap();
        let mut shown = String::new();
        screen.read_to_string(&mut shown).await.unwrap();
        shown
    };
    let (code, shown) = tokio::join!(node.runtime.exec(&id, exec), user);
    assert_eq!((code, &*shown), (Ok(2), "typed\r\n132x43\r\n/dev/pts/0\r\n"));
}

pub async fn a_time_out_kills_the_command(node: &mut Node) {
    let sandbox = node.sandbox().await;
    let id = node.start_waiting(&sandbox, node.config(&[])).await;
    // The shortest limits strike while the command is still being launched.
    for limit in [0, 1, 2, 200].map(Duration::from_millis) {
        assert_eq!(node.runtime.exec_sync(&id, act(&["wait"]), Some(limit)).await, Err(Error::TimedOut(limit)));
    }
    eventually(|| children(shim(&sandbox)).len() == 1).await;
    assert_eq!(node.runtime.container(&id).await.unwrap().state, ContainerState::Running);
}
