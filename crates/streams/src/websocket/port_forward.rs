//! The two ways to forward ports over WebSocket: a tunnel for SPDY, and the older channels.

use bytes::Bytes;
use futures_util::future::join_all;
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::sync::mpsc;
use tokio_tungstenite::tungstenite::Message;

use super::Encoding;
use crate::transport::{self, Connection, Dial};

pub(crate) const TUNNEL: &str = "SPDY/3.1+portforward.k8s.io";
pub(crate) const PROTOCOLS: &[&str] = &[TUNNEL, "v4.channel.k8s.io", "v4.base64.channel.k8s.io"];

/// How many ports have channels that `encoding` can name, in a byte or in an ASCII character.
pub(crate) fn max_ports(encoding: Encoding) -> usize {
    match encoding {
        Encoding::Binary => 128,
        Encoding::Base64 => 40,
    }
}

/// Joins the binary messages of `client` to the bytes of `backend`.
pub(crate) async fn tunnel(client: Box<dyn Connection>, backend: Box<dyn Connection>) {
    let (outgoing, incoming, connection) = super::accept(client);
    let (mut reader, mut writer) = tokio::io::split(backend);
    let outwards = async move {
        while let Some(chunk) = transport::read_chunk(&mut reader).await {
            // What the client sent last may still be on its way to the backend, so this goes on to the backend's end.
            let _ = outgoing.send(Message::Binary(chunk)).await;
        }
    };
    let inwards = async move {
        let _ = transport::write_queue(incoming, &mut writer).await;
        let _ = writer.shutdown().await;
    };
    transport::serve(connection, transport::beside(outwards, inwards)).await;
}

/// Makes one connection to each of `ports`. The nth has channel 2n for data and 2n + 1 for errors.
pub(crate) async fn serve_channels(io: Box<dyn Connection>, encoding: Encoding, ports: Vec<u16>, dial: Dial) {
    let (outgoing, mut incoming, connection) = super::accept(io);
    let (inputs, queues): (Vec<_>, Vec<_>) = ports.iter().map(|_| mpsc::channel(4)).unzip();
    let channels = || (0..=u8::MAX).step_by(2).zip(ports.iter().copied());
    let forwarding = async {
        let outgoing = outgoing;
        // Each channel starts with its port.
        for (channel, port) in channels() {
            for channel in [channel, channel + 1] {
                let _ = outgoing.send(encoding.encode(channel, &port.to_le_bytes())).await;
            }
        }
        let forward = |((channel, port), queue)| forward(&dial, port, queue, &outgoing, encoding, channel);
        join_all(channels().zip(queues).map(forward).collect::<Vec<_>>()).await;
    };
    let receiving = async move {
        while let Some(message) = incoming.recv().await {
            if let Some((channel, data)) = encoding.decode(&message)
                && let Some(input) = inputs.get(usize::from(channel / 2)).filter(|_| channel % 2 == 0)
            {
                let _ = input.send(data).await;
            }
        }
    };
    transport::serve(connection, transport::beside(forwarding, receiving)).await;
}

async fn forward(
    dial: &Dial,
    port: u16,
    input: mpsc::Receiver<Bytes>,
    outgoing: &mpsc::Sender<Message>,
    encoding: Encoding,
    channel: u8,
) {
    let refuse = async |why: String| drop(outgoing.send(encoding.encode(channel + 1, why.as_bytes())).await);
    let (from_pod, mut to_pod) = match dial(port).await {
        Ok(connection) => tokio::io::split(connection),
        Err(why) => return refuse(why).await,
    };
    let outwards = async {
        let mut from_pod = BufReader::new(from_pod);
        if let Some(why) = transport::late_refusal(&mut from_pod).await {
            return refuse(why).await;
        }
        while let Some(chunk) = transport::read_chunk(&mut from_pod).await
            && outgoing.send(encoding.encode(channel, &chunk)).await.is_ok()
        {}
    };
    let inwards = async {
        let _ = transport::write_queue(input, &mut to_pod).await;
        let _ = to_pod.shutdown().await;
    };
    transport::beside(outwards, inwards).await;
}
