//! Waiting for a condition, and fetching a page.

use std::fmt::Debug;
use std::io::{self, Write};
use std::net::{SocketAddr, TcpStream};
use std::thread::sleep;
use std::time::{Duration, Instant};

/// Generous, since it only bounds a test that is going to fail.
pub(crate) const PATIENCE: Duration = Duration::from_secs(90);

fn poll<T>(mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
    let (deadline, mut pause) = (Instant::now() + PATIENCE, Duration::from_millis(5));
    while Instant::now() < deadline {
        if let Some(found) = attempt() {
            return Some(found);
        }
        sleep(pause);
        pause = pause.mul_f32(1.5).min(Duration::from_millis(250));
    }
    None
}

/// Tries until `attempt` gives something, and returns that.
#[track_caller]
pub fn until<T>(what: &str, attempt: impl FnMut() -> Option<T>) -> T {
    match poll(attempt) {
        Some(found) => found,
        None => panic!("timed out waiting for {what}"),
    }
}

/// Reads until the value equals `wanted`.
#[track_caller]
pub fn becomes<T: Debug + PartialEq<U>, U: Debug>(mut read: impl FnMut() -> T, wanted: U) {
    if poll(|| (read() == wanted).then_some(())).is_none() {
        assert_eq!(read(), wanted, "timed out");
    }
}

/// The body of an HTTP GET of `/`, over a new connection.
pub fn fetch(address: SocketAddr) -> io::Result<String> {
    let limit = Duration::from_secs(5);
    let mut connection = TcpStream::connect_timeout(&address, limit)?;
    connection.set_read_timeout(Some(limit))?;
    connection.write_all(b"GET / HTTP/1.0\r\n\r\n")?;
    let answer = io::read_to_string(connection)?;
    answer.split_once("\r\n\r\n").map(|(_, body)| body.to_owned()).ok_or_else(|| io::Error::other("not HTTP"))
}
