//! The WebSocket channel protocols: each message starts with the number of its channel.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use futures_util::{SinkExt, StreamExt};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::mpsc;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::protocol::frame::coding::CloseCode;
use tokio_tungstenite::tungstenite::protocol::{CloseFrame, Role, WebSocketConfig};
use tokio_tungstenite::tungstenite::{Error, Message};

use crate::session::{self, Channel, Command, StatusFormat, Wanted};

/// From version 5, a message on this channel closes the channel that it names.
pub(crate) const CLOSE: u8 = 255;
pub(crate) const V5: &str = "v5.channel.k8s.io";
pub(crate) const PROTOCOLS: &[&str] =
    &[V5, "v4.channel.k8s.io", "v4.base64.channel.k8s.io", "channel.k8s.io", "base64.channel.k8s.io"];

const MAX_MESSAGE_BYTES: usize = 32 << 20;

pub(crate) async fn serve(io: impl AsyncRead + AsyncWrite + Unpin, protocol: &str, wanted: Wanted, command: Command) {
    let base64 = protocol.contains("base64");
    let format = if protocol.starts_with('v') { StatusFormat::Json } else { StatusFormat::Text };
    let config = WebSocketConfig::default().read_buffer_size(16 << 10).max_message_size(Some(MAX_MESSAGE_BYTES));
    let (mut sink, mut source) = WebSocketStream::from_raw_socket(io, Role::Server, Some(config)).await.split();
    let (output, mut queued) = mpsc::channel(4);
    let (mut input, finished) = session::start(wanted, format, command, output);

    let sending = async move {
        // Clients take an empty message on the lowest channel that they read as the sign of a working connection.
        let first = match wanted {
            Wanted { stdout: true, .. } => Channel::Stdout,
            Wanted { stderr: true, .. } => Channel::Stderr,
            _ => Channel::Status,
        };
        sink.send(encode(first, &[], base64)).await?;
        while let Some((channel, data)) = queued.recv().await {
            sink.send(encode(channel, &data, base64)).await?;
        }
        sink.send(Message::Close(Some(CloseFrame { code: CloseCode::Normal, reason: "".into() }))).await?;
        Ok::<(), Error>(())
    };
    let receiving = async {
        while let Some(Ok(message)) = source.next().await {
            if !(message.is_binary() || message.is_text()) {
                continue;
            }
            match &*message.into_data() {
                [digit, text @ ..] if base64 => {
                    if let (Some(channel), Ok(data)) =
                        (Channel::from_number(digit.wrapping_sub(b'0')), STANDARD.decode(text))
                    {
                        input.deliver(channel, &data).await;
                    }
                }
                [CLOSE, number] if protocol == V5 => {
                    Channel::from_number(*number).into_iter().for_each(|c| input.close(c))
                }
                [number, data @ ..] => {
                    if let Some(channel) = Channel::from_number(*number) {
                        input.deliver(channel, data).await;
                    }
                }
                [] => {}
            }
        }
    };
    session::drive(async { tokio::join!(finished, sending) }, receiving).await;
}

pub(crate) fn encode(channel: Channel, data: &[u8], base64: bool) -> Message {
    if base64 {
        Message::text(format!("{}{}", channel as u8, STANDARD.encode(data)))
    } else {
        Message::binary([&[channel as u8], data].concat())
    }
}
