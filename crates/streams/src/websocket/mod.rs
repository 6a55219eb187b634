//! The server's end of a WebSocket, and the channels that Kubernetes puts on it.

pub(crate) mod command;
pub(crate) mod port_forward;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use futures_util::{SinkExt, StreamExt};
use tokio::sync::mpsc;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::protocol::frame::coding::CloseCode;
use tokio_tungstenite::tungstenite::protocol::{CloseFrame, Role, WebSocketConfig};

use crate::transport::{self, CHUNK_BYTES, Connection};

const MAX_MESSAGE_BYTES: usize = 32 << 20;

/// How a message names its channel.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Encoding {
    /// A byte, then the data.
    Binary,
    /// A character counted from `0`, then the data in base64.
    Base64,
}

impl Encoding {
    pub fn of(protocol: &str) -> Self {
        if protocol.contains("base64") { Self::Base64 } else { Self::Binary }
    }

    pub fn encode(self, channel: u8, data: &[u8]) -> Message {
        match self {
            Self::Binary => Message::binary([&[channel], data].concat()),
            Self::Base64 => Message::text(format!("{}{}", char::from(b'0' + channel), STANDARD.encode(data))),
        }
    }

    /// `None` for an empty or damaged message.
    pub fn decode(self, message: &Bytes) -> Option<(u8, Bytes)> {
        let (first, rest) = message.split_first()?;
        match self {
            Self::Binary => Some((*first, message.slice(1..))),
            Self::Base64 => Some((first.checked_sub(b'0')?, STANDARD.decode(rest).ok()?.into())),
        }
    }
}

/// The queues to and from the client, and a future that moves their messages. It ends when the client has gone, or
/// closes the connection when every sender has been dropped.
fn accept(mut io: Box<dyn Connection>) -> (mpsc::Sender<Message>, mpsc::Receiver<Bytes>, impl Future<Output = ()>) {
    let (outgoing, mut queued) = mpsc::channel(4);
    let (arrivals, incoming) = mpsc::channel(1);
    let pongs = outgoing.downgrade();
    let connection = async move {
        let limit = Some(MAX_MESSAGE_BYTES);
        let config =
            WebSocketConfig::default().read_buffer_size(CHUNK_BYTES).max_message_size(limit).max_frame_size(limit);
        let (mut sink, mut source) =
            WebSocketStream::from_raw_socket(&mut io, Role::Server, Some(config)).await.split();
        let sending = async move {
            while let Some(message) = queued.recv().await {
                sink.send(message).await?;
            }
            sink.send(Message::Close(Some(CloseFrame { code: CloseCode::Normal, reason: "".into() }))).await
        };
        let receiving = async move {
            let pong = || drop(pongs.upgrade().map(|outgoing| outgoing.try_send(Message::Pong(Bytes::new()))));
            while let Some(Ok(message)) = source.next().await {
                if message.is_binary() || message.is_text() {
                    transport::enqueue(&arrivals, message.into_data(), pong).await;
                }
            }
        };
        let is_finished = tokio::select! {
            sent = sending => sent.is_ok(),
            () = receiving => false,
        };
        if is_finished {
            transport::linger(&mut io).await;
        }
    };
    (outgoing, incoming, connection)
}
