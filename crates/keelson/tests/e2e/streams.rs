//! Exec, attach, port-forward and followed logs, on every protocol and by both ways from API server to node.

use std::io::Cursor;

use futures_util::{SinkExt, StreamExt};
use keelson_e2e::{Api, until};
use keelson_streams::client::{self, Message};
use keelson_streams::remote::{self, Purpose, Stdio};
use keelson_streams::{Connection, TerminalSize};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::fixtures::*;

const CONSOLE: &str = "command=/keelson&command=tool&command=console";

#[test]
fn streams_reach_the_node_in_the_same_process() {
    let Some((_cluster, api)) = running_node() else { return };
    use_every_stream(&api);
}

#[test]
fn streams_reach_a_node_over_its_port() {
    let Some(mut control) = cluster_with_root() else { return };
    let api = control.up(&["--components", "api,controllers,scheduler"]);
    let node = control.beside();
    let mut process =
        node.spawn(&["up", "--components", "node", "--kubeconfig", control.kubeconfig().to_str().unwrap()]);
    process.line_after("  Data ");
    until("the default service account", || api.find("/api/v1/namespaces/default/serviceaccounts/default"));
    use_every_stream(&api);
}

fn use_every_stream(api: &Api) {
    let console = with(tool("console", &["console"]), json!({"stdin": true, "tty": true}));
    let spec = json!({"restartPolicy": "Never", "containers": [tool("main", &["reflect", "7000"]), console]});
    let pod = start_pod(api, &pod("box", spec));
    let log = format!("{pod}/log?container=main");
    until("the pod to listen", || api.call("GET", &log).send().text().contains("listening").then_some(()));
    run_commands(api, &pod);
    forward_ports(api, &pod);
    attach(api, &pod);
}

fn numbers(last: u32) -> String {
    (1..=last).map(|number| format!("{number}\n")).collect()
}

/// Sends `said` on a WebSocket, and returns what each channel carried by the time that the server closed it.
fn converse(api: &Api, url: &str, protocol: &'static str, said: &[&str]) -> [String; 4] {
    api.http1(async |io| {
        let mut socket = client::open(io, url, protocol).await.unwrap();
        for message in said {
            socket.send(Message::binary(message.to_string())).await.unwrap();
        }
        let mut channels = <[String; 4]>::default();
        while let Some(message) = socket.next().await.map(Result::unwrap).filter(|message| !message.is_close()) {
            if let (true, [channel, text @ ..]) = (message.is_binary(), &*message.into_data()) {
                channels[usize::from(*channel)] += str::from_utf8(text).unwrap();
            }
        }
        channels
    })
}

/// The exit code and standard output of what runs at `url`.
fn over_spdy(api: &Api, url: &str, input: &str, size: Option<TerminalSize>) -> (i32, String) {
    api.http1(async |io| {
        let io = remote::switch(Box::new(io), "localhost", url, Purpose::Command).await.unwrap();
        let ((stdout, mut output), mut text) = (tokio::io::duplex(512), String::new());
        let stdio = Stdio {
            stdin: Some(Box::new(Cursor::new(input.to_owned()))),
            stdout: Some(Box::new(stdout)),
            stderr: None,
            resize: size.map(|size| futures_util::stream::iter([size]).boxed()),
        };
        let (code, _) = tokio::try_join!(remote::command_on(io, stdio), output.read_to_string(&mut text)).unwrap();
        (code, text)
    })
}

fn run_commands(api: &Api, pod: &str) {
    let exec = |options: &str| format!("{pod}/exec?container=main&stdin=1&stdout=1&{options}&{CONSOLE}");
    for protocol in ["v5.channel.k8s.io", "v4.channel.k8s.io", "channel.k8s.io"] {
        let [_, output, errors, status] =
            converse(api, &exec("stderr=1"), protocol, &["\0count 100000\nwarn a\nexit 3\n"]);
        assert!(output == numbers(100_000) && errors == "warned a\n", "{protocol}: {} bytes, {errors}", output.len());
        assert!(status.contains("exit status 3") && status.contains("NonZeroExitCode") == protocol.starts_with('v'));

        let said = ["\x04{\"Width\":80,\"Height\":24}", "\0size 80 24\nexit 0\n"];
        let [_, output, ..] = converse(api, &exec("tty=1"), protocol, &said);
        assert!(output.contains("sized 80x24\r\n"), "{protocol}: {output}");
    }
    assert!(over_spdy(api, &exec("tty=0"), "count 100000\n", None) == (0, numbers(100_000)));
    let size = TerminalSize { width: 132, height: 43 };
    let (code, output) = over_spdy(api, &exec("tty=1"), "size 132 43\nexit 5\n", Some(size));
    assert!(code == 5 && output.contains("sized 132x43"), "{code}: {output}");

    let missing = format!("{pod}/exec?container=main&stdout=1&command=/missing");
    let [.., status] = converse(api, &missing, "v5.channel.k8s.io", &[]);
    assert!(status.contains("/missing") && !status.contains("occurred: Internal"), "{status}");
}

/// A byte stream whose other end is in the binary messages of a WebSocket.
async fn tunnel(io: impl Connection + 'static, url: &str) -> Box<dyn Connection> {
    let (mut sink, mut source) = client::open(io, url, "SPDY/3.1+portforward.k8s.io").await.unwrap().split();
    let (near, far) = tokio::io::duplex(4096);
    let (mut reader, mut writer) = tokio::io::split(far);
    tokio::spawn(async move {
        let mut chunk = [0; 4096];
        while let Ok(count @ 1..) = reader.read(&mut chunk).await
            && sink.send(Message::binary(chunk[..count].to_vec())).await.is_ok()
        {}
    });
    tokio::spawn(async move {
        while let Some(Ok(message)) = source.next().await
            && writer.write_all(&message.into_data()).await.is_ok()
        {}
    });
    Box::new(near)
}

/// The whole answer to an HTTP GET of `/` on a port of the pod at `path`, forwarded as kubectl does it.
pub fn fetch_through_tunnel(api: &Api, path: &str, port: u16) -> String {
    api.http1(async |io| {
        let (io, mut answer) = (tunnel(io, &format!("{path}/portforward")).await, Vec::new());
        let local = tokio::io::join(&b"GET / HTTP/1.0\r\n\r\n"[..], &mut answer);
        remote::forward_port_on(io, port, local).await.unwrap();
        String::from_utf8(answer).unwrap()
    })
}

fn forward_ports(api: &Api, pod: &str) {
    assert!(fetch_through_tunnel(api, pod, 7000).starts_with("GET / "));
    let url = format!("{pod}/portforward");
    for is_tunnelled in [false, true] {
        let forward = |port, said: &str| {
            api.http1(async |io| {
                let io = match is_tunnelled {
                    true => tunnel(io, &url).await,
                    false => remote::switch(Box::new(io), "localhost", &url, Purpose::PortForward).await?,
                };
                let mut heard = Vec::new();
                remote::forward_port_on(io, port, tokio::io::join(said.as_bytes(), &mut heard)).await.map(|()| heard)
            })
        };
        assert!(forward(7000, &numbers(100_000)).unwrap() == numbers(100_000).as_bytes());
        let refusal = forward(7001, "").unwrap_err().to_string();
        assert!(refusal.starts_with("error forwarding port 7001 to pod box"), "{refusal}");
    }
    api.http1(async |io| {
        let mut socket = client::open(io, &format!("{url}?ports=7000"), "v4.channel.k8s.io").await.unwrap();
        socket.send(Message::binary("\0hello")).await.unwrap();
        let [low, high] = 7000u16.to_le_bytes();
        for expected in [&[0, low, high][..], &[1, low, high], b"\0hello"] {
            assert_eq!(socket.next().await.unwrap().unwrap().into_data(), expected);
        }
    });
}

fn attach(api: &Api, pod: &str) {
    let url = format!("{pod}/attach?container=console&stdin=1&stdout=1&tty=1");
    let said = ["\x04{\"Width\":100,\"Height\":30}", "\0size 100 30\nexit 0\n"];
    let [_, output, _, status] = converse(api, &url, "v5.channel.k8s.io", &said);
    assert!(output.contains("sized 100x30") && status.contains("Success"), "{output} {status}");
    assert!(api.call("GET", &format!("{pod}/log?container=console&follow=1")).send().text().contains("sized 100x30"));
}

#[test]
fn a_followed_log_goes_on_across_rotations_and_stays_as_the_previous_one() {
    let Some(mut cluster) = cluster_with_root() else { return };
    let api = cluster.up(&["--container-log-max-size", "64Ki", "--container-log-max-files", "1000"]);
    until("the default service account", || api.find("/api/v1/namespaces/default/serviceaccounts/default"));
    let pod =
        start_pod(&api, &pod("box", json!({"containers": [with(tool("main", &["console"]), json!({"stdin": true}))]})));
    let previous = || api.call("GET", &format!("{pod}/log?previous=1&tailLines=1")).send();
    previous().refused(400, "previous terminated container");

    let mut follower =
        api.http1(async |io| client::open(io, &format!("{pod}/log?follow=1"), "binary.k8s.io").await.unwrap());
    converse(&api, &format!("{pod}/attach?stdin=1&stdout=1"), "v5.channel.k8s.io", &["\0count 30000\nexit 1\n"]);
    let followed = api.http1(async |_| {
        let mut followed = Vec::new();
        while let Some(Ok(Message::Binary(text))) = follower.next().await {
            followed.extend(text);
        }
        followed
    });
    assert!(followed == numbers(30_000).as_bytes(), "{} bytes", followed.len());
    let last = until("the previous log", || Some(previous()).filter(|answer| answer.code == 200));
    assert_eq!(last.text(), "30000\n");
    let kept = api.call("GET", &format!("{pod}/log?previous=1")).send().text();
    assert!(!kept.starts_with("1\n"), "the log was never rotated");
}
