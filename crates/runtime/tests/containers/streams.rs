//! Attaching, forwarding ports and rotating logs.

use std::time::Duration;

use keelson_runtime::*;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, DuplexStream, duplex};
use tokio::sync::mpsc;

use crate::fixture::*;

/// A request, and the client's ends of its input and output.
fn client() -> (Attach, DuplexStream, BufReader<DuplexStream>) {
    let ((stdin, keyboard), (stdout, screen)) = (duplex(64), duplex(4096));
    let attach = Attach { stdin: Some(Box::new(stdin)), stdout: Some(Box::new(stdout)), ..Default::default() };
    (attach, keyboard, BufReader::new(screen))
}

async fn line(screen: &mut BufReader<DuplexStream>) -> String {
    screen.lines().next_line().await.unwrap().unwrap()
}

pub async fn clients_come_and_go(node: &mut Node) {
    let config = ContainerConfig { stdin: true, ..node.config(&["copy"]) };
    let id = node.start(&node.sandbox().await, config).await;
    let ((first, mut keyboard, mut screen), (second, mut other_keyboard, mut other_screen)) = (client(), client());
    let (joined, has_joined) = tokio::sync::oneshot::channel();
    let second = async {
        has_joined.await.unwrap();
        node.runtime.attach(&id, second).await
    };
    let users = async {
        keyboard.write_all(b"one\n").await.unwrap();
        assert_eq!(line(&mut screen).await, "one");
        joined.send(()).unwrap();
        other_keyboard.write_all(b"two\n").await.unwrap();
        assert_eq!([line(&mut screen).await, line(&mut other_screen).await], ["two", "two"]);
        // The end of one client's input detaches it, and nobody else.
        drop(keyboard);
        assert_eq!(screen.read(&mut [0]).await.unwrap(), 0);
        other_keyboard.write_all(b"three\n").await.unwrap();
        assert_eq!(line(&mut other_screen).await, "three");
        node.runtime.stop_container(&id, Duration::ZERO).await.unwrap();
    };
    let (first, second, ()) = tokio::join!(node.runtime.attach(&id, first), second, users);
    assert_eq!((first, second), (Ok(()), Ok(())));
    assert_eq!(lines(&node.runtime.container(&id).await.unwrap().log_path), ["one", "two", "three"]);
    assert_fails(node.runtime.attach(&id, Attach::default()).await, "not running");
}

pub async fn input_can_end_with_its_first_client(node: &mut Node) {
    let config = ContainerConfig { stdin: true, stdin_once: true, ..node.config(&["copy", "warn done", "exit 4"]) };
    let id = node.start(&node.sandbox().await, config).await;
    let ((attach, mut keyboard, mut screen), (stderr, mut errors)) = (client(), duplex(64));
    keyboard.write_all(b"all").await.unwrap();
    drop(keyboard);
    node.runtime.attach(&id, Attach { stderr: Some(Box::new(stderr)), ..attach }).await.unwrap();
    let mut complaints = String::new();
    errors.read_to_string(&mut complaints).await.unwrap();
    assert_eq!((&*line(&mut screen).await, &*complaints, node.exit(&id).await.code), ("all", "done\n", 4));
}

pub async fn an_attached_terminal_is_resized(node: &mut Node) {
    let config = ContainerConfig { stdin: true, tty: true, ..node.config(&["line", "size"]) };
    let id = node.start(&node.sandbox().await, config).await;
    let ((attach, mut keyboard, mut screen), (sizes, terminal)) = (client(), mpsc::channel(1));
    sizes.send(TerminalSize { width: 132, height: 43 }).await.unwrap();
    keyboard.write_all(b"typed\n").await.unwrap();
    node.runtime.attach(&id, Attach { terminal: Some(terminal), ..attach }).await.unwrap();
    assert_eq!([line(&mut screen).await, line(&mut screen).await], ["typed", "132x43"]);
}

pub async fn a_slow_client_holds_nothing_up(node: &mut Node) {
    // The first falls behind by more than any pipe holds, and the second by more than is kept for it.
    for (count, is_kept) in [(3_000, true), (34_000, false)] {
        let sandbox = node.sandbox().await;
        let config = ContainerConfig { stdin: true, ..node.playing(&format!("flood {count}")) };
        let id = node.start_playing(&sandbox, config).await;
        let (attach, mut keyboard, mut screen) = client();
        keyboard.write_all(b"go\n").await.unwrap();
        let user = async {
            assert_eq!(node.exit(&id).await.code, 0);
            node.runtime.stop_sandbox(&sandbox.id).await.unwrap();
            tokio::io::copy_buf(&mut screen, &mut tokio::io::sink()).await.unwrap()
        };
        let (attached, received) = tokio::join!(node.runtime.attach(&id, attach), user);
        if is_kept {
            assert_eq!((attached, received), (Ok(()), count << 10));
        } else {
            assert_fails(attached, "32 MiB behind");
        }
        let log = lines(&node.runtime.container(&id).await.unwrap().log_path);
        assert_eq!(log.last().unwrap().parse(), Ok(count - 1));
    }
}

pub async fn ports_are_forwarded(node: &mut Node) {
    let (sandbox, neighbour) = (node.sandbox().await, node.sandbox().await);
    node.start_playing(&sandbox, node.playing("echo 127.0.0.1:80")).await;
    let mut connection = node.runtime.port_forward(&sandbox.id, 80).await.unwrap();
    connection.write_all(b"there and back").await.unwrap();
    connection.shutdown().await.unwrap();
    let mut echoed = String::new();
    connection.read_to_string(&mut echoed).await.unwrap();
    assert_eq!(echoed, "there and back");

    assert_fails(node.runtime.port_forward(&neighbour.id, 80).await.map(drop), "connection refused");
    node.runtime.stop_sandbox(&sandbox.id).await.unwrap();
    assert_fails(node.runtime.port_forward(&sandbox.id, 80).await.map(drop), "not running");
}

pub async fn logs_rotate_while_the_runtime_is_away(node: &mut Node) {
    let log_rotation = LogRotation { max_bytes: 10_000, max_files: 3 };
    node.close().await;
    node.runtime =
        Builtin::open_with(&node.data_dir, BuiltinSettings { log_rotation, ..Default::default() }).await.unwrap();
    let sandbox = node.sandbox().await;
    let config = ContainerConfig { stdin: true, ..node.playing("flood 100") };
    let log = config.log_path.clone();
    node.start_playing(&sandbox, config).await;
    node.close().await;
    std::fs::write(format!("/proc/{}/fd/0", children(shim(&sandbox))[0]), "go\n").unwrap();
    eventually(|| lines(&log).last().is_some_and(|line| line.parse() == Ok(99))).await;

    let mut files: Vec<_> = log.parent().unwrap().read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    files.sort();
    files.rotate_left(1);
    assert!(files.len() == 3 && files.iter().all(|file| file.metadata().unwrap().len() <= 10_000), "{files:?}");
    let kept: Vec<u32> = files.iter().flat_map(|file| lines(file)).map(|line| line.parse().unwrap()).collect();
    assert_eq!(kept, Vec::from_iter(81..100));
}
