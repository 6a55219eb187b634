//! `kubectl logs`, `exec`, `attach`, `cp`, `debug` and `port-forward`.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::path::Path;
use std::process::{Command, Output};

use futures_util::StreamExt;
use jiff::{SignedDuration, Timestamp};
use keelson_e2e::{Process, becomes, tool, until};
use keelson_streams::client::{self, Message};
use serde_json::{Value, json};

use super::Kubectl;
use crate::fixtures::{whole_cluster, with};

const BUILTIN: &str = "--image=localhost/keelson:builtin";
/// Whether kubectl uses WebSocket or SPDY.
const TRANSPORTS: [&str; 2] = ["true", "false"];

fn reflector() -> Value {
    json!({"terminationGracePeriodSeconds": 0, "containers": [tool("main", &["reflect", "7000"])]})
}

fn much() -> Vec<u8> {
    (0..3_000_000u32).map(|i| (i % 251) as u8).collect()
}

impl Kubectl {
    fn over(&self, websockets: &str, arguments: &[&str]) -> Command {
        let mut command = self.command(arguments);
        command.env("KUBECTL_REMOTE_COMMAND_WEBSOCKETS", websockets).env("KUBECTL_PORT_FORWARD_WEBSOCKETS", websockets);
        command
    }

    fn pipe(&self, websockets: &str, arguments: &[&str], input: &[u8]) -> Output {
        let file = self.folder.path().join("input");
        fs::write(&file, input).expect("a file");
        self.over(websockets, arguments).stdin(File::open(file).expect("a file")).output().expect("kubectl")
    }
}

/// Covers: logs should be able to retrieve and filter logs
#[test]
fn it_filters_logs() {
    let Some(kubectl) = Kubectl::with_node() else { return };
    let talker = tool("main", &["steps", "echo", "first", ";", "reflect", "7000"]);
    kubectl.start_pod("talker", with(reflector(), &json!({"containers": [talker]})));
    let logs = |options: &[&str]| kubectl.run(&[&["logs", "talker"], options].concat());
    let all = "first\nlistening on port 7000\n";
    becomes(|| logs(&[]), all);
    assert_eq!(logs(&["--tail=1"]), "listening on port 7000\n");
    assert_eq!(logs(&["--limit-bytes=1"]), "f");
    let stamped = logs(&["--tail=1", "--timestamps"]);
    let (time, line) = stamped.split_once(' ').expect("a time");
    let time: Timestamp = time.parse().expect("RFC 3339");
    assert_eq!(line, "listening on port 7000\n");
    assert_eq!(logs(&[&format!("--since-time={}", time + SignedDuration::from_secs(1))]), "");
    becomes(|| logs(&["--since=1s"]), "");
    assert_eq!(logs(&["--since=24h"]), all);
}

/// Covers: should support retrieving logs from the container over websockets
#[test]
fn a_log_is_sent_over_a_websocket() {
    let Some(scene) = whole_cluster() else { return };
    scene.create(&scene.core("pods"), &json!({"metadata": {"name": "talker"}, "spec": reflector()}));
    scene.api.wait_for_condition(&scene.core("pods/talker"), "Ready");
    let read = || {
        scene.api.http1(async |io| {
            let mut socket = client::open(io, &scene.core("pods/talker/log"), "binary.k8s.io").await.expect("a log");
            let mut log = Vec::new();
            while let Some(Ok(Message::Binary(text))) = socket.next().await {
                log.extend(text);
            }
            log
        })
    };
    becomes(read, b"listening on port 7000\n");
}

#[test]
fn it_runs_commands_and_copies_files_over_both_transports() {
    let Some(kubectl) = Kubectl::with_node() else { return };
    // `kubectl cp` needs `tar`, which the pod borrows from the machine.
    let borrowed = || ["usr", "bin", "lib", "lib64"].into_iter().filter(|name| Path::new("/").join(name).exists());
    let mut spec = reflector();
    spec["volumes"] = borrowed().map(|name| json!({"name": name, "hostPath": {"path": format!("/{name}")}})).collect();
    spec["containers"][0]["volumeMounts"] =
        borrowed().map(|name| json!({"name": name, "mountPath": format!("/{name}"), "readOnly": true})).collect();
    kubectl.start_pod("box", spec);
    fs::write(kubectl.folder.path().join("original"), much()).expect("a file");

    for websockets in TRANSPORTS {
        let exec = |program, input: &[u8]| {
            kubectl.pipe(websockets, &["exec", "-i", "box", "--", "/keelson", "tool", program], input)
        };
        let echoed = exec("cat", &much());
        assert!(echoed.status.success() && echoed.stdout == much(), "{}", String::from_utf8_lossy(&echoed.stderr));
        let failed = exec("console", b"say a\nwarn b\nexit 3\n");
        assert_eq!((failed.status.code(), &*failed.stdout), (Some(3), &b"said a\n"[..]));
        assert!(failed.stderr.starts_with(b"warned b\n"), "{failed:?}");

        let (inside, copy) = (format!("box:/{websockets}"), format!("copy-{websockets}"));
        for [from, to] in [["original", &inside], [&inside, &copy]] {
            Process::spawn(&mut kubectl.over(websockets, &["cp", from, to])).finish().succeeded();
        }
        assert!(fs::read(kubectl.folder.path().join(copy)).expect("a copy") == much());
    }
}

#[test]
fn it_attaches_to_new_pods_and_to_debug_containers() {
    let Some(kubectl) = Kubectl::with_node() else { return };
    kubectl.start_pod("box", reflector());
    for websockets in TRANSPORTS {
        let name = format!("console-{websockets}");
        let run = ["run", &name, "-i", "--rm", "--quiet", "--restart=Never", BUILTIN, "--", "tool", "console"];
        let ran = kubectl.pipe(websockets, &run, b"say hello\nexit 4\n");
        assert_eq!((ran.status.code(), &*ran.stdout), (Some(4), &b"said hello\n"[..]), "{ran:?}");

        let debug = ["debug", "box", "-i", "--quiet", "--target=main", BUILTIN, "--", "/keelson", "tool", "console"];
        let debugged = kubectl.pipe(websockets, &debug, b"say inside\nexit 0\n");
        assert_eq!((debugged.status.code(), &*debugged.stdout), (Some(0), &b"said inside\n"[..]), "{debugged:?}");
    }
}

#[test]
fn it_forwards_connections_side_by_side_over_both_transports() {
    let Some(kubectl) = Kubectl::with_node() else { return };
    kubectl.start_pod("box", reflector());
    until("the pod to listen", || kubectl.run(&["logs", "box"]).contains("listening").then_some(()));
    for websockets in TRANSPORTS {
        let forward = |ports| {
            let mut process =
                Process::spawn(&mut kubectl.over(websockets, &["port-forward", "box", "--address=127.0.0.1", ports]));
            let address = process.line_after("Forwarding from ").split(' ').next().expect("an address").to_owned();
            (process, move || TcpStream::connect(&address).expect("a connection"))
        };
        let (_forwarding, connect) = forward(":7000");
        let data = much();
        std::thread::scope(|threads| {
            for connection in [connect(), connect(), connect()] {
                let (mut reader, mut writer, data) = (connection.try_clone().expect("a socket"), connection, &data);
                threads.spawn(move || {
                    writer.write_all(data).and_then(|()| writer.shutdown(Shutdown::Write)).expect("room")
                });
                threads.spawn(move || {
                    let mut echoed = Vec::new();
                    reader.read_to_end(&mut echoed).expect("an echo");
                    assert!(echoed == *data, "{} bytes came back", echoed.len());
                });
            }
        });

        let (mut refused, connect) = forward(":7001");
        let _connection = connect();
        assert!(refused.line_after("error forwarding port 7001 to pod ").to_lowercase().contains("connection refused"));
    }
}
