//! Commands, attachment and forwarded ports. For a stream, the runtime gives out a URL at which it speaks SPDY.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::{StreamExt, stream};
use keelson_plugins::{Code, cri};
use keelson_streams::remote::{self, Stdio};
use tokio::io::{AsyncRead, AsyncWrite, DuplexStream, ReadBuf};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::client::{CALL_TIMEOUT, Client, about, whole_seconds};
use crate::api::{Attach, Duplex, Exec, ExecOutput};
use crate::error::{Error, Result};

const CONTAINER: &str = "container";
const PIPE_BYTES: usize = 64 << 10;
/// Time for the runtime to kill a command that is late, and to say so.
const KILL_ALLOWANCE: Duration = Duration::from_secs(2);

impl Client {
    pub async fn exec_sync(&self, id: &str, cmd: Vec<String>, timeout: Option<Duration>) -> Result<ExecOutput> {
        let request = cri::ExecSyncRequest { id: id.into(), cmd, timeout_seconds: timeout.map_or(0, whole_seconds) };
        let began = Instant::now();
        let limit = timeout.map(|timeout| timeout.saturating_add(KILL_ALLOWANCE));
        let result = self.channel.call(cri::EXEC_SYNC, request, limit).await;
        let is_late = timeout.is_some_and(|timeout| began.elapsed() >= timeout);
        match (result, timeout) {
            (Err(status), Some(timeout)) if is_late || status.code() == Code::DeadlineExceeded => {
                Err(Error::TimedOut(timeout))
            }
            (Err(status), _) => Err(about(CONTAINER, id, status)),
            // Some runtimes report a time-out as an exit code that no process can have.
            (Ok(done), Some(timeout)) if is_late && done.exit_code < 0 => Err(Error::TimedOut(timeout)),
            (Ok(done), _) => Ok(ExecOutput { exit_code: done.exit_code, stdout: done.stdout, stderr: done.stderr }),
        }
    }

    pub async fn exec(&self, id: &str, Exec { command, stdin, stdout, stderr, terminal }: Exec) -> Result<i32> {
        let stdio = stdio(Attach { stdin, stdout, stderr, terminal });
        let cri::AttachRequest { id, stdin, tty, stdout, stderr } = wanted(id, &stdio);
        let request = cri::ExecRequest { id: id.clone(), cmd: command, tty, stdin, stdout, stderr };
        let reply = self.channel.call(cri::EXEC, request, Some(CALL_TIMEOUT)).await;
        remote::command(&reply.map_err(|status| about(CONTAINER, &id, status))?.url, stdio).await.map_err(broken)
    }

    pub async fn attach(&self, id: &str, request: Attach) -> Result<()> {
        let stdio = stdio(request);
        let reply = self.channel.call(cri::ATTACH, wanted(id, &stdio), Some(CALL_TIMEOUT)).await;
        let url = reply.map_err(|status| about(CONTAINER, id, status))?.url;
        remote::command(&url, stdio).await.map(drop).map_err(broken)
    }

    pub async fn port_forward(&self, sandbox: &str, port: u16) -> Result<Box<dyn Duplex>> {
        let url = self.call_on(cri::PORT_FORWARD, "sandbox", sandbox).await?.url;
        let (pipe, far) = tokio::io::duplex(PIPE_BYTES);
        let task = tokio::spawn(async move { remote::forward_port(&url, port, far).await });
        Ok(Box::new(Forwarded { pipe, task: Some(AbortOnDropHandle::new(task)) }))
    }
}

fn stdio(Attach { stdin, mut stdout, stderr, terminal }: Attach) -> Stdio {
    let stderr = stderr.filter(|_| terminal.is_none());
    // CRI refuses a request for no stream at all.
    if stdin.is_none() && stderr.is_none() {
        stdout.get_or_insert_with(|| Box::new(tokio::io::sink()));
    }
    let resize = terminal.map(|mut sizes| {
        let sizes = stream::poll_fn(move |context| sizes.poll_recv(context));
        sizes.map(|size| keelson_streams::TerminalSize { width: size.width, height: size.height }).boxed()
    });
    Stdio { stdin, stdout, stderr, resize }
}

fn wanted(id: &str, stdio: &Stdio) -> cri::AttachRequest {
    cri::AttachRequest {
        id: id.into(),
        stdin: stdio.stdin.is_some(),
        tty: stdio.resize.is_some(),
        stdout: stdio.stdout.is_some(),
        stderr: stdio.stderr.is_some(),
    }
}

fn broken(error: io::Error) -> Error {
    Error::Failed(error.to_string())
}

/// A forwarded connection. The runtime connects only once the stream is open, so a refusal comes as a read error.
struct Forwarded {
    pipe: DuplexStream,
    task: Option<AbortOnDropHandle<io::Result<()>>>,
}

impl Forwarded {
    fn poll_outcome(&mut self, context: &mut Context) -> Poll<io::Result<()>> {
        let Some(task) = &mut self.task else { return Poll::Ready(Ok(())) };
        let outcome = ready!(Pin::new(task).poll(context));
        self.task = None;
        Poll::Ready(outcome?)
    }
}

impl AsyncRead for Forwarded {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let room = buffer.remaining();
        ready!(Pin::new(&mut self.pipe).poll_read(context, buffer))?;
        if room > 0 && buffer.remaining() == room { self.poll_outcome(context) } else { Poll::Ready(Ok(())) }
    }
}

impl AsyncWrite for Forwarded {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, data: &[u8]) -> Poll<io::Result<usize>> {
        let written = ready!(Pin::new(&mut self.pipe).poll_write(context, data));
        if written.is_err() {
            ready!(self.poll_outcome(context))?;
        }
        Poll::Ready(written)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.pipe).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.pipe).poll_shutdown(context)
    }
}
