//! Programs that talk to terminals and streams.

use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::Subcommand;

use crate::output::say;

const PATIENCE: Duration = Duration::from_secs(30);
const LONGEST_REQUEST_BYTES: u64 = 16 << 10;

#[derive(Subcommand)]
pub enum Tool {
    /// Obeys lines of input: `say WORD`, `warn WORD`, `count N`, `size COLUMNS ROWS` (waits for that size), `exit CODE`
    Console,
    /// Sends back all that each connection to a loopback port sends
    Reflect { port: u16 },
    /// Keeps one entry, which `GET /set/TEXT` writes and `GET /get` reads, or passes those on
    Guestbook {
        #[arg(long)]
        port: u16,
        #[arg(long)]
        write_to: Option<SocketAddr>,
        #[arg(long)]
        read_from: Option<SocketAddr>,
    },
}

pub fn run(tool: Tool) -> Result<ExitCode> {
    match tool {
        Tool::Console => return console(),
        Tool::Reflect { port } => {
            for connection in listen(Ipv4Addr::LOCALHOST, port)?.incoming().flatten() {
                thread::spawn(move || io::copy(&mut &connection, &mut &connection));
            }
        }
        Tool::Guestbook { port, write_to, read_from } => {
            let mut entry = String::new();
            for connection in listen(Ipv4Addr::UNSPECIFIED, port)?.incoming().flatten() {
                if let Err(error) = answer_guest(&connection, &mut entry, write_to, read_from) {
                    say!("{error}");
                }
            }
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn listen(address: Ipv4Addr, port: u16) -> Result<TcpListener> {
    let listener = TcpListener::bind((address, port)).with_context(|| format!("cannot use port {port}"))?;
    say!("listening on port {port}");
    Ok(listener)
}

fn console() -> Result<ExitCode> {
    for line in io::stdin().lines() {
        let line = line?;
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            [] => {}
            ["say", word] => say!("said {word}"),
            ["warn", word] => writeln!(io::stderr(), "warned {word}")?,
            ["count", last] => {
                let mut out = BufWriter::new(io::stdout());
                (1..=last.parse::<u64>()?).try_for_each(|number| writeln!(out, "{number}"))?;
                out.flush()?;
            }
            ["size", columns, rows] => await_size((columns.parse()?, rows.parse()?))?,
            ["exit", code] => return Ok(code.parse::<u8>()?.into()),
            _ => bail!("cannot obey {line:?}"),
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// A size travels apart from the input, so it may arrive after it.
fn await_size(wanted: (u16, u16)) -> Result<()> {
    const PAUSE: Duration = Duration::from_millis(10);
    for _ in 0..PATIENCE.as_millis() / PAUSE.as_millis() {
        let size = rustix::termios::tcgetwinsize(io::stdin()).context("the input is not a terminal")?;
        if (size.ws_col, size.ws_row) == wanted {
            say!("sized {}x{}", size.ws_col, size.ws_row);
            return Ok(());
        }
        thread::sleep(PAUSE);
    }
    bail!("the terminal did not get the size {wanted:?}")
}

fn answer_guest(
    mut connection: &TcpStream,
    entry: &mut String,
    write_to: Option<SocketAddr>,
    read_from: Option<SocketAddr>,
) -> io::Result<()> {
    connection.set_read_timeout(Some(PATIENCE))?;
    let lines = BufReader::new(connection.take(LONGEST_REQUEST_BYTES)).lines().map_while(Result::ok);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let Some(path) = head.first().and_then(|request| request.split(' ').nth(1)) else { return Ok(()) };
    let written = path.strip_prefix("/set/");
    if let Some(address) = if written.is_some() { write_to } else { read_from } {
        let mut backend = TcpStream::connect_timeout(&address, Duration::from_secs(2))?;
        backend.set_read_timeout(Some(PATIENCE))?;
        backend.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes())?;
        return io::copy(&mut backend, &mut connection).map(drop);
    }
    if let Some(text) = written {
        text.clone_into(entry);
    }
    connection.write_all(format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{entry}", entry.len()).as_bytes())
}
