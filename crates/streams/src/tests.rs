//! Runs commands through a real HTTP upgrade on an in-memory connection.

use std::convert::Infallible;

use bytes::Bytes;
use futures_util::{SinkExt, StreamExt};
use http_body_util::Full;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncWriteExt, DuplexStream};
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::{self, Message};

use crate::client::{self, Output};
use crate::{Outcome, Streams, Wanted, upgrade};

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

pub(crate) fn server() -> DuplexStream {
    let (near, far) = tokio::io::duplex(4096);
    let service = hyper::service::service_fn(|mut request| async move {
        let path = request.uri().path().to_owned();
        let wanted = Wanted { stdin: true, stdout: true, stderr: true, tty: path == "/size" };
        Ok::<_, Infallible>(match upgrade(&mut request, wanted, |streams| command(path, streams)) {
            Ok(response) => response.map(|()| Full::<Bytes>::default()),
            Err(refusal) => http::Response::builder().status(refusal.code()).body(Full::default()).unwrap(),
        })
    });
    tokio::spawn(
        hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(far), service).with_upgrades(),
    );
    near
}

async fn converse(path: &str, protocols: &str, said: Message) -> Result<Vec<Bytes>, Box<tungstenite::Error>> {
    let mut request = format!("ws://localhost{path}").into_client_request()?;
    request.headers_mut().insert("sec-websocket-protocol", protocols.parse().unwrap());
    let (mut socket, _) = tokio_tungstenite::client_async(request, server()).await?;
    socket.send(said).await?;
    let mut heard = Vec::new();
    while let Some(message @ (Message::Binary(_) | Message::Text(_))) = socket.next().await.transpose()? {
        heard.push(message.into_data());
    }
    Ok(heard)
}

#[tokio::test]
async fn input_far_beyond_the_buffers_comes_back_before_the_exit_code() {
    let input: Vec<u8> = (0..1_000_000u32).map(|i| (i % 251) as u8).collect();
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
