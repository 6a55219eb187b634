//! SPDY/3.1 frames, sent to an exec session on an in-memory connection.

use std::convert::Infallible;

use bytes::Bytes;
use http_body_util::Empty;
use hyper_util::rt::TokioIo;
use keelson_streams::{Wanted, upgrade};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::Target;

const UPGRADE: &[u8] = b"POST / HTTP/1.1\r\nhost: a\r\nconnection: Upgrade\r\nupgrade: SPDY/3.1\r\n\
    x-stream-protocol-version: v4.channel.k8s.io\r\n\r\n";

pub const SPDY: Target = Target { name: "spdy", seeds, check };

fn seeds() -> Vec<Vec<u8>> {
    let ping = b"\x80\x03\0\x06\0\0\0\x04\0\0\0\x01";
    let data = b"\0\0\0\x01\x01\0\0\x02hi";
    // SYN_STREAM, whose headers are a zlib stream of one stored block.
    let open = b"\x80\x03\0\x01\0\0\0\x2c\0\0\0\x01\0\0\0\0\0\0\x78\x01\0\x1b\0\xe4\xff\
        \0\0\0\x01\0\0\0\x0astreamtype\0\0\0\x05error";
    vec![[&open[..], data, ping].concat(), ping.to_vec()]
}

fn check(input: &[u8]) {
    let service = hyper::service::service_fn(|mut request| async move {
        let wanted = Wanted { stdin: true, stdout: true, stderr: false, tty: true };
        let response = upgrade(&mut request, wanted, |_| async { Ok(0) }).expect("an upgrade");
        Ok::<_, Infallible>(response.map(|()| Empty::<Bytes>::new()))
    });
    // With a paused clock, a session that waits for a time-out ends at once.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    runtime.expect("a runtime").block_on(async {
        let (mut near, far) = tokio::io::duplex(1 << 20);
        tokio::spawn(
            hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(far), service).with_upgrades(),
        );
        near.write_all(UPGRADE).await.expect("a pipe");
        assert_eq!(near.read_u8().await.expect("an answer"), b'H');
        // The server may hang up at any point. What matters is that it does so once the input ends.
        let _ = near.write_all(input).await.and(near.shutdown().await);
        let _ = near.read_to_end(&mut Vec::new()).await;
    });
}
