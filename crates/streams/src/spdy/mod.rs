//! The channel protocols over SPDY/3.1: the client opens a stream for each channel, and names it in a header.

mod frame;

use std::io;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::sync::mpsc;

use self::frame::{Encoder, FIN, Frame, Reader};
use crate::session::{self, Channel, Command, StatusFormat, Wanted};

const V4: &str = "v4.channel.k8s.io";
const V3: &str = "v3.channel.k8s.io";
pub(crate) const PROTOCOLS: &[&str] = &[V4, V3, "v2.channel.k8s.io", "channel.k8s.io"];

/// The `streamType` of each of `Channel::ALL`.
const STREAM_TYPES: [&str; 5] = ["stdin", "stdout", "stderr", "error", "resize"];
const SET_UP_LIMIT: Duration = Duration::from_secs(30);
/// Bounds what a client can send before it has opened all of its streams.
const MAX_EARLY_BYTES: usize = 1 << 20;

/// The stream of each of `Channel::ALL`.
type StreamIds = [Option<u32>; 5];

pub(crate) async fn serve(
    io: impl AsyncRead + AsyncWrite,
    protocol: &str,
    wanted: Wanted,
    command: Command,
) -> io::Result<()> {
    let (reader, mut writer) = tokio::io::split(io);
    let mut reader = Reader::new(BufReader::new(reader));
    let expected = [wanted.stdin, wanted.stdout, wanted.stderr, true, wanted.tty && matches!(protocol, V3 | V4)];
    let (streams, early) =
        tokio::time::timeout(SET_UP_LIMIT, accept_streams(&mut reader, &mut writer, expected)).await??;

    let format = if protocol == V4 { StatusFormat::Json } else { StatusFormat::Text };
    let (output, mut queued) = mpsc::channel(4);
    let (pong, mut pings) = mpsc::channel(4);
    let (mut input, finished) = session::start(wanted, format, command, output);
    let sending = async move {
        loop {
            let frame = tokio::select! {
                Some(id) = pings.recv() => frame::ping(id),
                next = queued.recv() => match next {
                    Some((channel, data)) => frame::data(streams[channel as usize].unwrap_or_default(), 0, &data),
                    None => break,
                },
            };
            send(&mut writer, &frame).await?;
        }
        let ends: Vec<_> = streams.into_iter().flatten().flat_map(|stream| frame::data(stream, FIN, &[])).collect();
        send(&mut writer, &ends).await
    };
    let receiving = async {
        let mut early = early.into_iter();
        loop {
            let frame = match early.next() {
                Some(frame) => frame,
                None => reader.next().await?,
            };
            match frame {
                Frame::Data { stream, data, fin } => {
                    let Some(channel) = Channel::ALL.into_iter().find(|it| streams[*it as usize] == Some(stream))
                    else {
                        continue;
                    };
                    input.deliver(channel, &data).await;
                    if fin {
                        input.close(channel);
                    }
                }
                // An answer can be dropped when output is flowing anyway.
                Frame::Ping(id) => drop(pong.try_send(id)),
                Frame::Open { .. } => return Err::<(), _>(io::Error::other("the client opened a stream too many")),
                Frame::Ignored => {}
            }
        }
    };
    session::drive(async { tokio::join!(finished, sending) }, receiving).await;
    Ok(())
}

/// Accepts streams until the `expected` ones are open. Returns them, and the data that came meanwhile.
async fn accept_streams(
    reader: &mut Reader<impl AsyncRead + Unpin>,
    writer: &mut (impl AsyncWrite + Unpin),
    expected: [bool; 5],
) -> io::Result<(StreamIds, Vec<Frame>)> {
    let (mut streams, mut early, mut early_bytes) = (StreamIds::default(), Vec::new(), 0);
    let mut encoder = Encoder::new()?;
    while streams.iter().zip(expected).any(|(stream, expected)| expected && stream.is_none()) {
        let frame = match reader.next().await? {
            Frame::Open { stream, headers, fin } => {
                let kind = headers.iter().find(|(name, _)| name.eq_ignore_ascii_case("streamType"));
                let index = STREAM_TYPES.iter().position(|known| kind.is_some_and(|(_, kind)| kind == known));
                streams[index.ok_or_else(|| io::Error::other(format!("unexpected stream type {kind:?}")))?] =
                    Some(stream);
                send(writer, &encoder.reply(stream)?).await?;
                Frame::Data { stream, data: Vec::new(), fin }
            }
            other => other,
        };
        early_bytes += size_of::<Frame>() + if let Frame::Data { data, .. } = &frame { data.len() } else { 0 };
        if early_bytes > MAX_EARLY_BYTES {
            return Err(io::Error::other("the client sent too much before opening its streams"));
        }
        early.push(frame);
    }
    Ok((streams, early))
}

async fn send(writer: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> io::Result<()> {
    writer.write_all(bytes).await?;
    writer.flush().await
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use tokio::io::AsyncBufReadExt;

    use super::*;

    #[tokio::test]
    async fn a_command_runs_once_its_streams_are_open() {
        let mut io = BufReader::new(crate::tests::server());
        let request = "POST /cat HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: SPDY/3.1\r\n\
            X-Stream-Protocol-Version: v5.channel.k8s.io\r\nX-Stream-Protocol-Version: v4.channel.k8s.io\r\n\r\n";
        send(&mut io, request.as_bytes()).await.unwrap();
        let mut head = String::new();
        while io.read_line(&mut head).await.unwrap() > 2 {}
        assert!(head.starts_with("HTTP/1.1 101") && head.contains(V4), "{head}");

        let mut encoder = Encoder::new().unwrap();
        let mut open = |stream, kind| encoder.open(stream, &[("streamtype", kind)]);
        let (early, late) = (frame::data(3, 0, b"early "), frame::data(3, FIN, b"late"));
        send(
            &mut io,
            &[open(1, "error"), open(3, "stdin"), early, open(5, "stdout"), open(7, "stderr"), late].concat(),
        )
        .await
        .unwrap();

        let (mut reader, mut heard, mut ended) = (Reader::new(io), BTreeMap::<_, Vec<u8>>::new(), 0);
        while ended < 4 {
            let Frame::Data { stream, data, fin } = reader.next().await.unwrap() else { continue };
            heard.entry(stream).or_default().extend(data);
            ended += usize::from(fin);
        }
        assert_eq!((&*heard[&5], &*heard[&7]), (&b"early late"[..], &b"done"[..]));
        assert_eq!(session::decode_status(&heard[&1]), Ok(7));
    }
}
