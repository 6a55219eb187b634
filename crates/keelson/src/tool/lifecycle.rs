//! Programs that answer probes, hooks and signals.

use std::convert::Infallible;
use std::fs::OpenOptions;
use std::io::Write;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use bytes::Bytes;
use clap::Subcommand;
use http::{HeaderMap, HeaderValue, Request, Response, StatusCode, Version};
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Empty, Full};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

use crate::output::say;

#[derive(Subcommand)]
pub enum Tool {
    /// Answers HTTP and gRPC health checks on port 8080 until SIGTERM, failing them while a file exists
    ServeHealth { unless: PathBuf },
    /// Waits until a file exists
    AwaitFile { file: PathBuf },
    /// Prints "waiting", and waits for the signal of this number
    AwaitSignal { number: i32 },
    /// Adds a line to a file
    AddLine { file: PathBuf, line: String },
}

pub fn run(tool: Tool) -> Result<ExitCode> {
    let runtime = || crate::async_runtime(tokio::runtime::Builder::new_current_thread());
    match tool {
        Tool::ServeHealth { unless } => runtime()?.block_on(serve_health(unless))?,
        Tool::AwaitFile { file } => {
            while !file.exists() {
                std::thread::sleep(Duration::from_millis(20));
            }
        }
        Tool::AwaitSignal { number } => runtime()?.block_on(async {
            let mut signals = signal(SignalKind::from_raw(number))?;
            say!("waiting");
            signals.recv().await.context("signals have ended")
        })?,
        Tool::AddLine { file, line } => (OpenOptions::new().create(true).append(true).open(&file))
            .and_then(|mut open| open.write_all(format!("{line}\n").as_bytes()))
            .with_context(|| format!("cannot write {}", file.display()))?,
    }
    Ok(ExitCode::SUCCESS)
}

async fn serve_health(unless: PathBuf) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let listener = TcpListener::bind((Ipv4Addr::UNSPECIFIED, 8080)).await.context("cannot use port 8080")?;
    loop {
        let (socket, _) = tokio::select! {
            accepted = listener.accept() => accepted?,
            _ = terminate.recv() => return Ok(()),
        };
        let unless = unless.clone();
        let service = service_fn(move |request| std::future::ready(Ok::<_, Infallible>(health(&request, &unless))));
        tokio::spawn(async move {
            let _ = auto::Builder::new(TokioExecutor::new()).serve_connection(TokioIo::new(socket), service).await;
        });
    }
}

fn health(request: &Request<Incoming>, unless: &Path) -> Response<BoxBody<Bytes, Infallible>> {
    let healthy = !unless.exists();
    say!("{} {healthy}", request.uri().path());
    if request.version() != Version::HTTP_2 {
        let mut response = Response::new(Empty::new().boxed());
        *response.status_mut() = if healthy { StatusCode::OK } else { StatusCode::INTERNAL_SERVER_ERROR };
        return response;
    }
    // One frame of two bytes: field 1 is SERVING or NOT_SERVING.
    let frame = Full::new(Bytes::from(vec![0, 0, 0, 0, 2, 0x08, if healthy { 1 } else { 2 }]));
    let mut trailers = HeaderMap::new();
    trailers.insert("grpc-status", HeaderValue::from_static("0"));
    let mut response = Response::new(frame.with_trailers(std::future::ready(Some(Ok(trailers)))).boxed());
    response.headers_mut().insert("content-type", HeaderValue::from_static("application/grpc"));
    response
}
