//! A WebSocket client that runs one command and collects what it printed.

use futures_util::{SinkExt, StreamExt};
use http::header::{HeaderValue, SEC_WEBSOCKET_PROTOCOL};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite;
pub use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::client::IntoClientRequest;

use crate::session::{Channel, decode_status};
use crate::websocket::Encoding;
use crate::websocket::command::{CLOSE, V5};

/// What a command printed, and how it ended.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Output {
    /// Standard output.
    pub stdout: Vec<u8>,
    /// Standard error.
    pub stderr: Vec<u8>,
    /// The exit code.
    pub exit_code: i32,
}

/// Why a command gave no exit code.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The server answered without upgrading the connection.
    #[error("the server refused with status {code}: {body}")]
    Refused {
        /// The HTTP status.
        code: u16,
        /// As much of the answer as arrived with its head.
        body: String,
    },
    /// The connection failed.
    #[error("the connection failed")]
    Connection(#[source] Box<tungstenite::Error>),
    /// The server could not run the command.
    #[error("{0}")]
    Failed(String),
}

impl From<tungstenite::Error> for Error {
    fn from(error: tungstenite::Error) -> Self {
        match error {
            tungstenite::Error::Http(answer) => Self::Refused {
                code: answer.status().as_u16(),
                body: String::from_utf8_lossy(answer.body().as_deref().unwrap_or_default()).into_owned(),
            },
            other => Self::Connection(Box::new(other)),
        }
    }
}

/// Opens a WebSocket that speaks `protocol`, on a fresh HTTP/1.1 connection.
pub async fn open<Io: AsyncRead + AsyncWrite + Unpin>(
    io: Io,
    path_and_query: &str,
    protocol: &'static str,
) -> Result<WebSocketStream<Io>, Error> {
    let mut request = format!("ws://localhost{path_and_query}").into_client_request()?;
    request.headers_mut().insert(SEC_WEBSOCKET_PROTOCOL, HeaderValue::from_static(protocol));
    Ok(tokio_tungstenite::client_async(request, io).await?.0)
}

/// Requests `path_and_query` on `io`, a fresh HTTP/1.1 connection, sends `stdin` and waits for the command to end.
pub async fn exec(
    io: impl AsyncRead + AsyncWrite + Unpin,
    path_and_query: &str,
    stdin: &[u8],
) -> Result<Output, Error> {
    let (mut sink, mut source) = open(io, path_and_query, V5).await?.split();
    let sending = async {
        for chunk in stdin.chunks(32 << 10) {
            sink.send(Encoding::Binary.encode(Channel::Stdin as u8, chunk)).await?;
        }
        sink.send(Message::binary(vec![CLOSE, Channel::Stdin as u8])).await
    };
    let (mut output, mut status) = (Output::default(), Vec::new());
    let receiving = async {
        while let Some(message) = source.next().await.transpose()?.filter(|message| !message.is_close()) {
            let Message::Binary(message) = message else { continue };
            let Some((number, data)) = message.split_first() else { continue };
            match Channel::from_number(*number) {
                Some(Channel::Stdout) => output.stdout.extend(data),
                Some(Channel::Stderr) => output.stderr.extend(data),
                Some(Channel::Status) => status.extend(data),
                _ => {}
            }
        }
        Ok::<(), Error>(())
    };
    // Sending fails when a command ends without reading its input, which is not a fault.
    tokio::join!(sending, receiving).1?;
    output.exit_code = decode_status(&status).map_err(Error::Failed)?;
    Ok(output)
}
