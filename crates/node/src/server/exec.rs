//! `GET` or `POST /exec/NAMESPACE/POD/CONTAINER`.

use std::sync::Arc;

use http::{Request, Response};
use hyper::body::Incoming;
use keelson_runtime::{Exec, Runtime, TerminalSize};
use keelson_streams::{Outcome, Streams, Wanted};
use tokio::sync::mpsc;

use super::{Body, Failure, Query, text};
use crate::context::Context;
use crate::lifecycle::state::runtime_id;
use crate::worker::Snapshot;

pub fn serve(
    context: &Context,
    snapshot: &Snapshot,
    name: &str,
    query: &Query,
    mut request: Request<Incoming>,
) -> Result<Response<Body>, Failure> {
    let container = snapshot.status.container(name).filter(|container| container.is_live());
    let container = container.ok_or_else(|| Failure::not_found(format!("container not found ({name:?})")))?;
    let command: Vec<_> = query.all("command").map(str::to_owned).collect();
    if command.is_empty() {
        return Err(Failure::bad_request("you must specify a command".to_owned()));
    }
    let [stdin, stdout, stderr, tty] = ["input", "output", "error", "tty"].map(|stream| query.flag(stream));
    let (runtime, id) = (context.runtime.clone(), runtime_id(&container.container_id).to_owned());
    let wanted = Wanted { stdin, stdout, stderr, tty };
    let response = keelson_streams::upgrade(&mut request, wanted, |streams| run(runtime, id, command, streams));
    Ok(response.map_err(|refusal| Failure(refusal.code(), refusal.to_string()))?.map(|()| text(String::new())))
}

async fn run(runtime: Arc<dyn Runtime>, id: String, command: Vec<String>, streams: Streams) -> Outcome {
    let terminal = streams.resize.map(|mut requested| {
        let (resize, sizes) = mpsc::channel(1);
        tokio::spawn(async move {
            while let Some(size) = requested.recv().await
                && resize.send(TerminalSize { width: size.width, height: size.height }).await.is_ok()
            {}
        });
        sizes
    });
    let request = Exec {
        command,
        stdin: streams.stdin.map(|stream| Box::new(stream) as _),
        stdout: streams.stdout.map(|stream| Box::new(stream) as _),
        stderr: streams.stderr.map(|stream| Box::new(stream) as _),
        terminal,
    };
    runtime.exec(&id, request).await.map_err(|error| error.to_string())
}
