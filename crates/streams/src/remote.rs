//! The SPDY client, which reaches a container runtime's streaming server or a kubelet.

use std::io;
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use http::header::{CONNECTION, HOST, UPGRADE};
use http::{HeaderMap, HeaderValue, Request, StatusCode, Uri};
use http_body_util::{BodyExt, Empty, Limited};
use hyper_util::rt::TokioIo;
use serde_json::json;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use crate::session::{Channel, Streams, TerminalSize, decode_status};
use crate::spdy::command::STREAM_TYPES;
use crate::spdy::{self, Session, Side, Source, Stream};
use crate::transport::{self, Connection};
use crate::upgrade::{SPDY, SPDY_PROTOCOL};

const SET_UP_LIMIT: Duration = Duration::from_secs(30);
const MAX_MESSAGE_BYTES: usize = 64 << 10;

type Writer = Box<dyn AsyncWrite + Send + Unpin>;

/// The caller's ends of a command's streams. They must be those that the server was told to expect.
#[derive(Default)]
pub struct Stdio {
    /// Its end closes the command's input.
    pub stdin: Option<Box<dyn AsyncRead + Send + Unpin>>,
    /// Takes standard output.
    pub stdout: Option<Writer>,
    /// Takes standard error, unless there is a terminal.
    pub stderr: Option<Writer>,
    /// The sizes of the terminal, if there is one.
    pub resize: Option<BoxStream<'static, TerminalSize>>,
}

impl From<Streams> for Stdio {
    fn from(streams: Streams) -> Self {
        Self {
            stdin: streams.stdin.map(|stream| Box::new(stream) as _),
            stdout: streams.stdout.map(|stream| Box::new(stream) as _),
            stderr: streams.stderr.map(|stream| Box::new(stream) as _),
            resize: streams.resize.map(|mut sizes| stream::poll_fn(move |context| sizes.poll_recv(context)).boxed()),
        }
    }
}

/// What a connection is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// Exec or attach.
    Command,
    /// Port-forward.
    PortForward,
}

impl Purpose {
    /// The headers of a request that asks for it over SPDY.
    pub fn headers(self) -> HeaderMap {
        let protocol = match self {
            Self::Command => spdy::command::V4,
            Self::PortForward => spdy::port_forward::PROTOCOL,
        };
        let headers = [(CONNECTION, "Upgrade"), (UPGRADE, SPDY), (SPDY_PROTOCOL, protocol)];
        headers.into_iter().map(|(name, value)| (name, HeaderValue::from_static(value))).collect()
    }
}

/// Joins the exec or attach that a runtime offers at `url`, and returns the exit code once all output is written.
pub async fn command(url: &str, stdio: Stdio) -> io::Result<i32> {
    command_on(open(url, Purpose::Command).await?, stdio).await
}

/// Joins `local` to `port`, through the port-forward that a runtime offers at `url`, until the port's side ends.
pub async fn forward_port(url: &str, port: u16, local: impl Connection) -> io::Result<()> {
    forward_port_on(open(url, Purpose::PortForward).await?, port, local).await
}

async fn open(url: &str, purpose: Purpose) -> io::Result<Box<dyn Connection>> {
    // A runtime may leave out the scheme.
    let whole = if url.starts_with("//") { format!("http:{url}") } else { url.to_owned() };
    let unusable = || io::Error::other(format!("the streaming URL {url:?} is not an absolute HTTP one"));
    let uri: Uri = whole.parse().map_err(|_| unusable())?;
    let (Some(scheme @ ("http" | "https")), Some(authority)) = (uri.scheme_str(), uri.authority()) else {
        return Err(unusable());
    };
    let (host, is_tls) = (authority.host().trim_matches(['[', ']']), scheme == "https");
    let opening = async {
        let socket = TcpStream::connect((host, authority.port_u16().unwrap_or(if is_tls { 443 } else { 80 }))).await?;
        socket.set_nodelay(true)?;
        let io: Box<dyn Connection> = if is_tls {
            // Runtimes sign their own certificates; the secret is the token in the URL.
            let connector = TlsConnector::from(keelson_pki::unverified_client_config().map_err(io::Error::other)?);
            Box::new(connector.connect(host.to_owned().try_into().map_err(|_| unusable())?, socket).await?)
        } else {
            Box::new(socket)
        };
        switch(io, authority.as_str(), uri.path_and_query().map_or("/", |it| it.as_str()), purpose).await
    };
    tokio::time::timeout(SET_UP_LIMIT, opening).await?
}

/// Asks for `path_and_query` on a fresh HTTP/1.1 connection, and returns the connection once it speaks SPDY.
pub async fn switch(
    io: Box<dyn Connection>,
    host: &str,
    path_and_query: &str,
    purpose: Purpose,
) -> io::Result<Box<dyn Connection>> {
    let request = Request::post(path_and_query).header(HOST, host).body(Empty::<Bytes>::new());
    let mut request = request.map_err(io::Error::other)?;
    request.headers_mut().extend(purpose.headers());
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(io)).await.map_err(io::Error::other)?;
    // It ends by itself at the upgrade, or when the answer is dropped.
    tokio::spawn(connection.with_upgrades());
    let answer = sender.send_request(request).await.map_err(io::Error::other)?;
    let status = answer.status();
    if status != StatusCode::SWITCHING_PROTOCOLS {
        let body = Limited::new(answer.into_body(), MAX_MESSAGE_BYTES).collect().await.map(|body| body.to_bytes());
        let text = String::from_utf8_lossy(&body.unwrap_or_default()).trim().to_owned();
        return Err(io::Error::other(format!("unable to upgrade connection: {status}: {text}")));
    }
    Ok(Box::new(TokioIo::new(hyper::upgrade::on(answer).await.map_err(io::Error::other)?)))
}

/// As [`command`], on a connection that has been switched for [`Purpose::Command`].
pub async fn command_on(io: Box<dyn Connection>, stdio: Stdio) -> io::Result<i32> {
    let (session, connection) = spdy::connect(io, Side::Client);
    transport::beside(run_command(session, stdio), connection).await
}

async fn run_command(mut session: Session, Stdio { stdin, stdout, stderr, resize }: Stdio) -> io::Result<i32> {
    let status = open_channel(&mut session, Channel::Status).await?;
    let stderr = stderr.filter(|_| resize.is_none());
    let stdin = open_for(&mut session, Channel::Stdin, stdin).await?;
    let stdout = open_for(&mut session, Channel::Stdout, stdout).await?;
    let stderr = open_for(&mut session, Channel::Stderr, stderr).await?;
    let resize = open_for(&mut session, Channel::Resize, resize).await?;

    let typing = async {
        let Some((stream, reader)) = stdin else { return };
        stream.sink.send_all(reader).await;
    };
    let resizing = async {
        let Some((stream, mut sizes)) = resize else { return };
        while let Some(size) = sizes.next().await {
            let line = format!("{}\n", json!({"Width": size.width, "Height": size.height}));
            let _ = stream.sink.send(line.as_bytes()).await;
        }
    };
    let listening = async { tokio::try_join!(show(stdout), show(stderr), read_message(status.source)) };
    let ((), (), status) = transport::beside(listening, async { tokio::join!(typing, resizing) }).await?;
    decode_status(&status).map_err(io::Error::other)
}

async fn open_channel(session: &mut Session, channel: Channel) -> io::Result<Stream> {
    session.open(vec![("streamtype", STREAM_TYPES[channel as usize].to_owned())]).await
}

/// Opens a stream if there is a local `end` for it.
async fn open_for<T>(session: &mut Session, channel: Channel, end: Option<T>) -> io::Result<Option<(Stream, T)>> {
    let Some(end) = end else { return Ok(None) };
    Ok(Some((open_channel(session, channel).await?, end)))
}

async fn show(output: Option<(Stream, Writer)>) -> io::Result<()> {
    let Some((Stream { source, sink: _open }, mut writer)) = output else { return Ok(()) };
    transport::write_queue(source, &mut writer).await
}

async fn read_message(mut source: Source) -> io::Result<Vec<u8>> {
    let mut message = Vec::new();
    while let Some(data) = source.recv().await {
        message.extend(data.iter().take(MAX_MESSAGE_BYTES - message.len()));
    }
    Ok(message)
}

/// As [`forward_port`], on a connection that has been switched for [`Purpose::PortForward`].
pub async fn forward_port_on(io: Box<dyn Connection>, port: u16, local: impl Connection) -> io::Result<()> {
    let (mut session, connection) = spdy::connect(io, Side::Client);
    let headers =
        |kind: &str| vec![("streamtype", kind.to_owned()), ("port", port.to_string()), ("requestid", "0".to_owned())];
    let forwarding = async {
        let Stream { source: errors, sink: unused } = session.open(headers("error")).await?;
        unused.finish().await;
        let Stream { source, sink } = session.open(headers("data")).await?;
        let (reader, mut writer) = tokio::io::split(local);
        let receiving = async {
            transport::write_queue(source, &mut writer).await?;
            // The caller may have hung up already.
            let _ = writer.shutdown().await;
            Ok(())
        };
        let listening = async { tokio::try_join!(receiving, read_message(errors)) };
        let ((), error) = transport::beside(listening, sink.send_all(reader)).await?;
        if error.is_empty() { Ok(()) } else { Err(io::Error::other(String::from_utf8_lossy(&error))) }
    };
    transport::beside(forwarding, connection).await
}
