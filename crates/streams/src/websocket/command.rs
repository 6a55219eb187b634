//! Serves exec and attach over WebSocket.

use super::Encoding;
use crate::session::{self, Channel, Command, StatusFormat, Wanted};
use crate::transport::{self, Connection};

/// From version 5, a message on this channel closes the channel that it names.
pub(crate) const CLOSE: u8 = 255;
pub(crate) const V5: &str = "v5.channel.k8s.io";
const V4: &str = "v4.channel.k8s.io";
const V4_BASE64: &str = "v4.base64.channel.k8s.io";
pub(crate) const PROTOCOLS: &[&str] =
    &[V5, V4, V4_BASE64, "v3.channel.k8s.io", "v2.channel.k8s.io", "channel.k8s.io", "base64.channel.k8s.io"];

pub(crate) async fn serve(io: Box<dyn Connection>, protocol: &str, wanted: Wanted, command: Command) {
    let encoding = Encoding::of(protocol);
    let format = if matches!(protocol, V5 | V4 | V4_BASE64) { StatusFormat::Json } else { StatusFormat::Text };
    let (outgoing, mut incoming, connection) = super::accept(io);
    let (mut stdin, resize, mut output, running) = session::start(wanted, format, command);

    let sending = async move {
        // Clients take an empty message on the lowest channel that they read as the sign of a working connection.
        let first = match wanted {
            Wanted { stdout: true, .. } => Channel::Stdout,
            Wanted { stderr: true, .. } => Channel::Stderr,
            _ => Channel::Status,
        };
        let _ = outgoing.send(encoding.encode(first as u8, &[])).await;
        while let Some((channel, data)) = output.recv().await
            && outgoing.send(encoding.encode(channel as u8, &data)).await.is_ok()
        {}
    };
    let receiving = async move {
        while let Some(message) = incoming.recv().await {
            let Some((number, data)) = encoding.decode(&message) else { continue };
            match Channel::from_number(number) {
                Some(Channel::Stdin) => stdin.deliver(&data).await,
                Some(Channel::Resize) => resize.deliver(&data).await,
                None if protocol == V5 && number == CLOSE && *data == [Channel::Stdin as u8] => stdin.close(),
                _ => {}
            }
        }
    };
    transport::serve(connection, transport::beside(async { tokio::join!(running, sending) }, receiving)).await;
}
