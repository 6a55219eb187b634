//! Exec, attach, port-forward and run: joins a client to the runtime.

use std::sync::Arc;

use http::{Request, Response};
use hyper::body::Incoming;
use keelson_runtime::{Attach, Exec, Runtime, TerminalSize};
use keelson_streams::{Connection, Refusal, Streams, Wanted};
use tokio::sync::mpsc;

use super::messages::{self, Body, Failure, Query};
use crate::context::Context;
use crate::lifecycle::state::runtime_id;
use crate::worker::Snapshot;

pub fn exec(
    context: &Context,
    snapshot: &Snapshot,
    container: &str,
    query: &Query,
    mut request: Request<Incoming>,
) -> Result<Response<Body>, Failure> {
    let (runtime, id) = (context.runtime.clone(), live_container(snapshot, container)?);
    let command: Vec<_> = query.all("command").map(str::to_owned).collect();
    if command.is_empty() {
        return Err(Failure::bad_request("you must specify a command".to_owned()));
    }
    switched(keelson_streams::upgrade(&mut request, wanted(query), |streams| async move {
        let Attach { stdin, stdout, stderr, terminal } = for_runtime(streams);
        let outcome = runtime.exec(&id, Exec { command, stdin, stdout, stderr, terminal }).await;
        outcome.map_err(|error| explain("error executing command in container", &error))
    }))
}

pub fn attach(
    context: &Context,
    snapshot: &Snapshot,
    container: &str,
    query: &Query,
    mut request: Request<Incoming>,
) -> Result<Response<Body>, Failure> {
    let (runtime, id) = (context.runtime.clone(), live_container(snapshot, container)?);
    switched(keelson_streams::upgrade(&mut request, wanted(query), |streams| async move {
        let outcome = runtime.attach(&id, for_runtime(streams)).await;
        outcome.map(|()| 0).map_err(|error| explain("error attaching to container", &error))
    }))
}

pub fn port_forward(
    context: &Context,
    snapshot: &Snapshot,
    query: &Query,
    mut request: Request<Incoming>,
) -> Result<Response<Body>, Failure> {
    let parse = |port: &str| match port.parse() {
        Ok(0) => Err(Failure::bad_request(format!("port {port:?} must be > 0"))),
        parsed => parsed.map_err(|_| Failure::bad_request(format!("unable to parse {port:?} as a port"))),
    };
    let ports = query.all("port").flat_map(|ports| ports.split(',')).map(parse).collect::<Result<_, _>>()?;
    let (runtime, pod) = (context.runtime.clone(), snapshot.pod.clone());
    switched(keelson_streams::upgrade_port_forward(&mut request, ports, move |port| {
        let (runtime, pod) = (runtime.clone(), pod.clone());
        async move {
            let (name, uid) = (&pod.metadata.name, &pod.metadata.uid);
            let dialled = dial(runtime, uid, port).await;
            dialled.map_err(|why| format!("error forwarding port {port} to pod {name}, uid {uid}: {why}"))
        }
    }))
}

/// The sandbox is looked up for each connection, since a port-forward can outlast one.
async fn dial(runtime: Arc<dyn Runtime>, uid: &str, port: u16) -> Result<Box<dyn Connection>, String> {
    let sandboxes = runtime.sandboxes().await.map_err(|error| error.to_string())?;
    let sandbox = sandboxes.iter().find(|sandbox| sandbox.ready && sandbox.metadata.uid == uid);
    let connection = runtime.port_forward(&sandbox.ok_or("the pod is not running")?.id, port).await;
    Ok(Box::new(connection.map_err(|error| error.to_string())?))
}

/// Runs the words of `cmd`, and answers with all that they printed.
pub async fn run(
    context: &Context,
    snapshot: &Snapshot,
    container: &str,
    query: &Query,
) -> Result<Response<Body>, Failure> {
    let id = live_container(snapshot, container)?;
    let command = query.all("cmd").next().filter(|command| !command.is_empty());
    let command = command.ok_or_else(|| Failure::bad_request("you must specify a command".to_owned()))?;
    let words = command.split(' ').map(str::to_owned).collect();
    let output = context.runtime.exec_sync(&id, words, None).await.map_err(Failure::internal)?;
    let printed = [output.stdout, output.stderr].concat();
    match output.exit_code {
        0 => Ok(messages::text(printed)),
        code => Err(Failure::internal(format!(
            "command '{command}' exited with {code}: {}",
            String::from_utf8_lossy(&printed)
        ))),
    }
}

fn live_container(snapshot: &Snapshot, name: &str) -> Result<String, Failure> {
    let container = snapshot.status.container(name).filter(|container| container.is_live());
    let container = container.ok_or_else(|| Failure::not_found(format!("container not found ({name:?})")))?;
    Ok(runtime_id(&container.container_id).to_owned())
}

fn wanted(query: &Query) -> Wanted {
    let [stdin, stdout, stderr, tty] = ["input", "output", "error", "tty"].map(|stream| query.flag(stream));
    Wanted { stdin, stdout, stderr, tty }
}

fn switched(answer: Result<Response<()>, Refusal>) -> Result<Response<Body>, Failure> {
    Ok(answer.map_err(|refusal| Failure(refusal.code(), refusal.to_string()))?.map(|()| Body::default()))
}

/// A CRI runtime's message names the step already.
fn explain(step: &str, error: &keelson_runtime::Error) -> String {
    let message = error.to_string();
    if message.contains(step) { message } else { format!("{step}: {message}") }
}

fn for_runtime(streams: Streams) -> Attach {
    let terminal = streams.resize.map(|mut requested| {
        let (resize, sizes) = mpsc::channel(1);
        tokio::spawn(async move {
            while let Some(size) = requested.recv().await
                && resize.send(TerminalSize { width: size.width, height: size.height }).await.is_ok()
            {}
        });
        sizes
    });
    Attach {
        stdin: streams.stdin.map(|stream| Box::new(stream) as _),
        stdout: streams.stdout.map(|stream| Box::new(stream) as _),
        stderr: streams.stderr.map(|stream| Box::new(stream) as _),
        terminal,
    }
}
