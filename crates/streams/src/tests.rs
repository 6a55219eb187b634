//! Runs commands and forwards ports through a real HTTP upgrade on an in-memory connection.

use std::convert::Infallible;

use bytes::Bytes;
use futures_util::{SinkExt, StreamExt};
use http_body_util::Full;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::{self, Message};

use crate::client::{self, Output};
use crate::remote::{self, Purpose, Stdio};
use crate::spdy::frame::{self, Encoder, FIN, Frame, Reader};
use crate::{Connection, Outcome, Streams, TerminalSize, Wanted, upgrade, upgrade_port_forward};

const ECHO_PORT: u16 = 7;
const LATE_PORT: u16 = 8;

/// `/cat` copies its input and exits with 7, `/size` prints the terminal's size, and anything else cannot run.
async fn command(path: String, streams: Streams) -> Outcome {
    let mut stdout = streams.stdout.unwrap();
    match &*path {
        "/cat" => {
            tokio::io::copy(&mut streams.stdin.unwrap(), &mut stdout).await.unwrap();
            streams.stderr.unwrap().write_all(b"done").await.unwrap();
            Ok(7)
        }
        "/size" => {
            let size = streams.resize.unwrap().recv().await.unwrap();
            stdout.write_all(format!("{}x{}", size.width, size.height).as_bytes()).await.unwrap();
            Ok(0)
        }
        _ => Err("no such program".into()),
    }
}

async fn dial(port: u16) -> Result<Box<dyn Connection>, String> {
    if port == LATE_PORT {
        let failing = futures_util::stream::iter([Err::<Bytes, _>(std::io::Error::other("refused late"))]);
        return Ok(Box::new(tokio::io::join(tokio_util::io::StreamReader::new(failing), tokio::io::sink())));
    }
    if port != ECHO_PORT {
        return Err("connection refused".into());
    }
    let (near, far) = tokio::io::duplex(4096);
    tokio::spawn(async {
        let (mut reader, mut writer) = tokio::io::split(far);
        tokio::io::copy(&mut reader, &mut writer).await
    });
    Ok(Box::new(near))
}

fn server() -> DuplexStream {
    let (near, far) = tokio::io::duplex(4096);
    let service = hyper::service::service_fn(|mut request| async move {
        let path = request.uri().path().to_owned();
        let wanted = Wanted { stdin: true, stdout: true, stderr: true, tty: path == "/size" };
        let answer = match &*path {
            "/ports" => upgrade_port_forward(&mut request, vec![ECHO_PORT, 9], dial),
            _ => upgrade(&mut request, wanted, |streams| command(path, streams)),
        };
        Ok::<_, Infallible>(match answer {
            Ok(response) => response.map(|()| Full::<Bytes>::default()),
            Err(refusal) => http::Response::builder().status(refusal.code()).body(Full::default()).unwrap(),
        })
    });
    tokio::spawn(
        hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(far), service).with_upgrades(),
    );
    near
}

async fn websocket(path: &str, protocols: &str) -> Result<WebSocketStream<DuplexStream>, Box<tungstenite::Error>> {
    let mut request = format!("ws://localhost{path}").into_client_request()?;
    request.headers_mut().insert("sec-websocket-protocol", protocols.parse().unwrap());
    Ok(tokio_tungstenite::client_async(request, server()).await?.0)
}

async fn spdy(path: &str, purpose: Purpose) -> Box<dyn Connection> {
    remote::switch(Box::new(server()), "localhost", path, purpose).await.unwrap()
}

/// Far more than any buffer holds.
fn much() -> Vec<u8> {
    (0..1_000_000u32).map(|i| (i % 251) as u8).collect()
}

async fn read_all(mut stream: impl AsyncReadExt + Unpin) -> Vec<u8> {
    let mut all = Vec::new();
    stream.read_to_end(&mut all).await.unwrap();
    all
}

async fn converse(path: &str, protocols: &str, said: Message) -> Result<Vec<Bytes>, Box<tungstenite::Error>> {
    let mut socket = websocket(path, protocols).await?;
    socket.send(said).await?;
    let mut heard = Vec::new();
    while let Some(message @ (Message::Binary(_) | Message::Text(_))) = socket.next().await.transpose()? {
        heard.push(message.into_data());
    }
    Ok(heard)
}

#[tokio::test]
async fn input_far_beyond_the_buffers_comes_back_before_the_exit_code() {
    let input = much();
    let output = client::exec(server(), "/cat", &input).await.unwrap();
    assert!(output == Output { stdout: input, stderr: b"done".to_vec(), exit_code: 7 });
}

#[tokio::test]
async fn a_command_that_cannot_run_says_why() {
    let error = client::exec(server(), "/missing", b"").await.unwrap_err();
    assert!(error.to_string().ends_with("no such program"), "{error}");
}

#[tokio::test]
async fn each_protocol_frames_output_and_status_its_own_way() {
    let binary = Message::binary(&b"\x04{\"Width\":80,\"Height\":24}\n"[..]);
    let text = Message::text("4eyJXaWR0aCI6ODAsIkhlaWdodCI6MjR9");
    let success = "\x03{\"metadata\":{},\"status\":\"Success\"}";
    let cases = [
        ("v9.channel.k8s.io,v4.channel.k8s.io", binary.clone(), vec!["\x01", "\x0180x24", success]),
        ("channel.k8s.io", binary, vec!["\x01", "\x0180x24"]),
        ("base64.channel.k8s.io", text, vec!["1", "1ODB4MjQ="]),
    ];
    for (protocols, said, expected) in cases {
        assert_eq!(converse("/size", protocols, said).await.unwrap(), expected, "{protocols}");
    }
}

#[tokio::test]
async fn an_unknown_protocol_is_refused() {
    let error = converse("/cat", "v9.channel.k8s.io", Message::text("")).await.unwrap_err();
    assert!(matches!(&*error, tungstenite::Error::Http(answer) if answer.status() == 403), "{error}");
}

/// Runs a command over SPDY, and reads nothing of its output for the first hour.
async fn run_over_spdy(path: &str, input: Vec<u8>, size: Option<TerminalSize>) -> (i32, Vec<u8>, Vec<u8>) {
    let ((stdout, output), (stderr, errors)) = (tokio::io::duplex(100), tokio::io::duplex(100));
    let stdio = Stdio {
        stdin: Some(Box::new(std::io::Cursor::new(input))),
        stdout: Some(Box::new(stdout)),
        stderr: Some(Box::new(stderr)),
        resize: size.map(|size| futures_util::stream::iter([size]).boxed()),
    };
    let running = remote::command_on(spdy(path, Purpose::Command).await, stdio);
    let late = async {
        tokio::time::sleep(std::time::Duration::from_hours(1)).await;
        read_all(output).await
    };
    let (code, output, errors) = tokio::join!(running, late, read_all(errors));
    (code.unwrap(), output, errors)
}

#[tokio::test(start_paused = true)]
async fn spdy_loses_nothing_to_a_slow_reader() {
    assert!(run_over_spdy("/cat", much(), None).await == (7, much(), b"done".to_vec()));
}

#[tokio::test(start_paused = true)]
async fn spdy_carries_the_size_of_the_terminal() {
    let size = TerminalSize { width: 80, height: 24 };
    assert_eq!(run_over_spdy("/size", Vec::new(), Some(size)).await, (0, b"80x24".to_vec(), Vec::new()));
}

#[tokio::test]
async fn a_port_is_forwarded_both_ways_and_each_way_ends_by_itself() {
    let (near, far) = tokio::io::duplex(4096);
    let (reader, mut writer) = tokio::io::split(near);
    let forwarding = remote::forward_port_on(spdy("/ports", Purpose::PortForward).await, ECHO_PORT, far);
    let writing = async {
        writer.write_all(&much()).await.unwrap();
        writer.shutdown().await.unwrap();
    };
    let (forwarded, (), echoed) = tokio::join!(forwarding, writing, read_all(reader));
    forwarded.unwrap();
    assert!(echoed == much());
}

#[tokio::test]
async fn a_port_that_cannot_be_reached_says_why() {
    for (port, expected) in
        [(9, "connection refused"), (LATE_PORT, "refused late"), (0, r#"unable to parse "0" as a port"#)]
    {
        let (_near, far) = tokio::io::duplex(64);
        let outcome = remote::forward_port_on(spdy("/ports", Purpose::PortForward).await, port, far).await;
        assert_eq!(outcome.unwrap_err().to_string(), expected);
    }
}

#[tokio::test]
async fn the_tunnel_carries_spdy_however_it_is_cut() {
    let (mut sink, source) = websocket("/ports", "SPDY/3.1+portforward.k8s.io").await.unwrap().split();
    let mut encoder = Encoder::new().unwrap();
    let mut open = |id, kind| encoder.open(id, &[("streamtype", kind), ("port", "7")]).unwrap();
    for piece in [open(1, "error"), open(3, "data"), frame::data(3, FIN, b"hello")].concat().chunks(5) {
        sink.feed(Message::binary(piece.to_vec())).await.unwrap();
    }
    sink.flush().await.unwrap();
    let bytes = source.map(|message| message.map(Message::into_data).map_err(std::io::Error::other));
    let (mut reader, mut echoed) = (Reader::new(tokio_util::io::StreamReader::new(bytes)), Vec::new());
    loop {
        match reader.next().await.unwrap() {
            Frame::Data { stream: 3, data, .. } => echoed.extend(data),
            Frame::Data { stream: 1, fin: true, .. } => break,
            _ => {}
        }
    }
    assert_eq!(echoed, b"hello");
}

#[tokio::test]
async fn each_port_has_two_channels_that_start_with_its_number() {
    let binary = ["\0\x07\0", "\x01\x07\0", "\x02\x09\0", "\x03\x09\0", "\x03connection refused", "\0hi"];
    let text = ["0BwA=", "1BwA=", "2CQA=", "3CQA=", "3Y29ubmVjdGlvbiByZWZ1c2Vk", "0aGk="];
    for (protocol, expected) in [("v4.channel.k8s.io", binary), ("v4.base64.channel.k8s.io", text)] {
        let mut socket = websocket("/ports", protocol).await.unwrap();
        for (index, message) in expected.into_iter().enumerate() {
            if index == 5 {
                socket.send(Message::binary(message)).await.unwrap();
            }
            assert_eq!(socket.next().await.unwrap().unwrap().into_data(), message, "{protocol}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_command_is_dropped_when_its_client_leaves_with_input_unread() {
    let (near, far) = tokio::io::duplex(4096);
    let mut headers = Purpose::Command.headers();
    headers.insert("upgrade", "websocket".parse().unwrap());
    headers.insert("sec-websocket-key", "key".parse().unwrap());
    let handshake = crate::CommandHandshake::new(&headers, Wanted { stdin: true, ..Wanted::default() }).unwrap();
    let serving = handshake.serve(Box::new(far), |streams| async move {
        let _unread = streams;
        std::future::pending().await
    });
    let leaving = async {
        let mut socket = WebSocketStream::from_raw_socket(near, tungstenite::protocol::Role::Client, None).await;
        let flood = async { while socket.send(Message::binary(vec![0; 1000])).await.is_ok() {} };
        tokio::time::timeout(std::time::Duration::from_mins(1), flood).await.unwrap_err();
    };
    tokio::time::timeout(std::time::Duration::from_mins(2), async { tokio::join!(serving, leaving) }).await.unwrap();
}
