//! Serves port-forward over SPDY. Each connection is a `data` and an `error` stream that share a `requestID`.

use std::collections::HashMap;

use tokio::io::{AsyncWriteExt, BufReader};
use tokio::task::JoinSet;

use super::{Session, Side, Sink, Stream, header};
use crate::transport::{self, Connection, Dial};

pub(crate) const PROTOCOL: &str = "portforward.k8s.io";

/// A connection of which one stream may have yet to arrive.
#[derive(Default)]
struct Pair {
    data: Option<Stream>,
    errors: Option<Sink>,
}

pub(crate) async fn serve(io: Box<dyn Connection>, dial: Dial) {
    let (session, connection) = super::connect(io, Side::Server);
    transport::serve(connection, pair_streams(session, dial)).await;
}

async fn pair_streams(mut session: Session, dial: Dial) {
    let (mut waiting, mut connections) = (HashMap::<String, Pair>::new(), JoinSet::new());
    while let Some((headers, stream)) = session.accept().await {
        while connections.try_join_next().is_some() {}
        let is_data = match header(&headers, "streamType") {
            Some("data") => true,
            Some("error") => false,
            _ => {
                stream.sink.finish().await;
                continue;
            }
        };
        // The oldest clients send no id, and open the data stream right after the error stream.
        let implied = || stream.sink.id.saturating_sub(if is_data { 2 } else { 0 }).to_string();
        let request = header(&headers, "requestID").map_or_else(implied, str::to_owned);
        let mut pair = waiting.remove(&request).unwrap_or_default();
        if is_data {
            pair.data = Some(stream);
        } else {
            pair.errors = Some(stream.sink);
        }
        match pair {
            Pair { data: Some(data), errors: Some(errors) } => {
                let port = header(&headers, "port").unwrap_or_default().to_owned();
                connections.spawn(forward(dial.clone(), port, data, errors));
            }
            half => drop(waiting.insert(request, half)),
        }
    }
    while connections.join_next().await.is_some() {}
}

async fn forward(dial: Dial, port: String, Stream { source, sink }: Stream, errors: Sink) {
    let dialled = match port.parse() {
        Ok(number @ 1..) => dial(number).await,
        _ => Err(format!("unable to parse {port:?} as a port")),
    };
    // kubectl gives up all of its connections at the first error, so one that breaks later only ends.
    let (from_pod, mut to_pod) = match dialled {
        Ok(connection) => tokio::io::split(connection),
        Err(why) => {
            let _ = errors.send(why.as_bytes()).await;
            errors.finish().await;
            return sink.finish().await;
        }
    };
    let inwards = async {
        if transport::write_queue(source, &mut to_pod).await.is_ok() {
            let _ = to_pod.shutdown().await;
        }
    };
    let outwards = async {
        let mut from_pod = BufReader::new(from_pod);
        match sink.reset.run_until_cancelled(transport::late_refusal(&mut from_pod)).await.flatten() {
            Some(why) => {
                let _ = errors.send(why.as_bytes()).await;
                sink.finish().await;
            }
            None => sink.send_all(from_pod).await,
        }
        errors.finish().await;
    };
    tokio::join!(inwards, outwards);
}
