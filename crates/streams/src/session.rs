//! The streams of one command, whichever transport carries them.

use bytes::Bytes;
use futures_util::future::BoxFuture;
use serde_json::{Value, json};
use tokio::io::{AsyncWriteExt, DuplexStream};
use tokio::sync::mpsc;

use crate::transport::{CHUNK_BYTES, read_chunk};

const INTERNAL_ERROR: &str = "Internal error occurred: ";

/// Which streams the client asked for.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Wanted {
    /// The client sends standard input.
    pub stdin: bool,
    /// The client reads standard output.
    pub stdout: bool,
    /// The client reads standard error, which a terminal merges into standard output.
    pub stderr: bool,
    /// The command runs on a terminal.
    pub tty: bool,
}

/// The size of the client's terminal, in characters.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct TerminalSize {
    /// Columns.
    pub width: u16,
    /// Rows.
    pub height: u16,
}

/// The command's ends of the streams. One that was not asked for is `None`.
#[derive(Debug)]
pub struct Streams {
    /// Ends when the client closes it.
    pub stdin: Option<DuplexStream>,
    /// Reaches the client's standard output.
    pub stdout: Option<DuplexStream>,
    /// Reaches the client's standard error.
    pub stderr: Option<DuplexStream>,
    /// Each new size of the terminal.
    pub resize: Option<mpsc::Receiver<TerminalSize>>,
}

/// The command's exit code, or why it could not run.
pub type Outcome = Result<i32, String>;

/// What runs once the streams exist. It is dropped if the client goes away.
pub(crate) type Command = Box<dyn FnOnce(Streams) -> BoxFuture<'static, Outcome> + Send>;

/// The channels, numbered as the WebSocket protocols number them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Channel {
    Stdin = 0,
    Stdout = 1,
    Stderr = 2,
    Status = 3,
    Resize = 4,
}

impl Channel {
    pub const ALL: [Self; 5] = [Self::Stdin, Self::Stdout, Self::Stderr, Self::Status, Self::Resize];

    pub fn from_number(number: u8) -> Option<Self> {
        Self::ALL.get(usize::from(number)).copied()
    }
}

/// Takes the client's standard input to the command. Dropping it ends the input.
pub(crate) struct Stdin(Option<DuplexStream>);

impl Stdin {
    pub async fn deliver(&mut self, data: &[u8]) {
        if let Some(stdin) = &mut self.0 {
            // A command may exit without reading all of its input.
            let _ = stdin.write_all(data).await;
        }
    }

    pub fn close(&mut self) {
        self.0 = None;
    }
}

/// Takes the sizes of the client's terminal to the command.
pub(crate) struct Resize(mpsc::Sender<TerminalSize>);

impl Resize {
    pub async fn deliver(&self, data: &[u8]) {
        let sizes = serde_json::Deserializer::from_slice(data).into_iter::<Value>();
        for size in sizes.map_while(Result::ok).filter_map(|size| terminal_size(&size)) {
            // Fails only if the command has no terminal.
            let _ = self.0.send(size).await;
        }
    }
}

fn terminal_size(size: &Value) -> Option<TerminalSize> {
    let side = |name| u16::try_from(size.get(name)?.as_u64()?).ok();
    Some(TerminalSize { width: side("Width")?, height: side("Height")? })
}

/// How the outcome is put on the status channel.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum StatusFormat {
    /// Before version 4: a message, and only on failure.
    Text,
    /// A `Status` object.
    Json,
}

/// The command's output and then its status, for the transport to send.
pub(crate) type Output = mpsc::Receiver<(Channel, Bytes)>;

/// Starts `command`, which runs in the returned future. Its `Output` ends after the status.
pub(crate) fn start(
    wanted: Wanted,
    format: StatusFormat,
    command: Command,
) -> (Stdin, Resize, Output, impl Future<Output = ()>) {
    let pipe = |wanted: bool| wanted.then(|| tokio::io::duplex(CHUNK_BYTES)).unzip();
    let (stdin, stdin_writer) = pipe(wanted.stdin);
    let (stdout, stdout_reader) = pipe(wanted.stdout);
    let (stderr, stderr_reader) = pipe(wanted.stderr);
    let (resize, sizes) = mpsc::channel(16);
    let (output, queued) = mpsc::channel(1);
    let running = command(Streams { stdin, stdout, stderr, resize: wanted.tty.then_some(sizes) });
    let finished = async move {
        let (outcome, (), ()) = tokio::join!(
            running,
            forward(stdout_reader, Channel::Stdout, &output),
            forward(stderr_reader, Channel::Stderr, &output)
        );
        if let Some(status) = encode_status(outcome, format) {
            let _ = output.send((Channel::Status, status.into())).await;
        }
    };
    (Stdin(stdin_writer), Resize(resize), queued, finished)
}

async fn forward(reader: Option<DuplexStream>, channel: Channel, output: &mpsc::Sender<(Channel, Bytes)>) {
    let Some(mut reader) = reader else { return };
    while let Some(chunk) = read_chunk(&mut reader).await
        && output.send((channel, chunk)).await.is_ok()
    {}
}

fn encode_status(outcome: Outcome, format: StatusFormat) -> Option<String> {
    let status = match outcome {
        Ok(0) => json!({"metadata": {}, "status": "Success"}),
        Ok(code) => json!({
            "metadata": {},
            "status": "Failure",
            "reason": "NonZeroExitCode",
            "message": format!("command terminated with non-zero exit code: exit status {code}"),
            "details": {"causes": [{"reason": "ExitCode", "message": code.to_string()}]},
        }),
        Err(cause) => json!({
            "metadata": {},
            "status": "Failure",
            "reason": "InternalError",
            "code": 500,
            "message": format!("{INTERNAL_ERROR}{cause}"),
            "details": {"causes": [{"message": cause}]},
        }),
    };
    match format {
        StatusFormat::Json => Some(status.to_string()),
        StatusFormat::Text => status["message"].as_str().map(str::to_owned),
    }
}

/// Reads what `encode_status` writes as JSON.
pub(crate) fn decode_status(bytes: &[u8]) -> Outcome {
    let status: Value = serde_json::from_slice(bytes).map_err(|_| "the server sent no exit status")?;
    if status["status"] == "Success" {
        return Ok(0);
    }
    let mut causes = status["details"]["causes"].as_array().into_iter().flatten();
    let code = causes.find(|cause| cause["reason"] == "ExitCode").and_then(|cause| cause["message"].as_str());
    let message = status["message"].as_str().unwrap_or_default();
    code.and_then(|code| code.parse().ok()).ok_or_else(|| message.trim_start_matches(INTERNAL_ERROR).to_owned())
}
