//! A connection to the D-Bus system bus, for one call at a time.

use std::collections::VecDeque;
use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::UnixStream;

use super::wire::{self, Argument, Kind, Message, Object};

const DEFAULT_SOCKET: &str = "/run/dbus/system_bus_socket";
const BUS: Object =
    Object { service: "org.freedesktop.DBus", path: "/org/freedesktop/DBus", interface: "org.freedesktop.DBus" };
/// The customary limit on a call.
const PATIENCE: Duration = Duration::from_secs(25);

pub struct Bus {
    socket: UnixStream,
    serial: u32,
    unread: Vec<u8>,
    /// Those that came while a call waited for its reply.
    signals: VecDeque<Message>,
    descriptor: Option<OwnedFd>,
}

impl Bus {
    pub async fn system() -> io::Result<Self> {
        let address = std::env::var("DBUS_SYSTEM_BUS_ADDRESS").unwrap_or(format!("unix:path={DEFAULT_SOCKET}"));
        let path =
            address.strip_prefix("unix:").and_then(|keys| keys.split(',').find_map(|it| it.strip_prefix("path=")));
        let path =
            path.ok_or_else(|| io::Error::other(format!("the bus address {address:?} is not unix:path=PATH")))?;
        let socket = UnixStream::connect(path).await.map_err(|error| io::Error::other(format!("{path}: {error}")))?;
        let mut bus = Self { socket, serial: 0, unread: Vec::new(), signals: VecDeque::new(), descriptor: None };
        let user: String =
            rustix::process::geteuid().as_raw().to_string().bytes().map(|it| format!("{it:02x}")).collect();
        bus.negotiate(&format!("\0AUTH EXTERNAL {user}"), "OK").await?;
        bus.negotiate("NEGOTIATE_UNIX_FD", "AGREE_UNIX_FD").await?;
        bus.socket.write_all(b"BEGIN\r\n").await?;
        bus.call(BUS, "Hello", &[]).await?;
        Ok(bus)
    }

    async fn negotiate(&mut self, line: &str, expected: &str) -> io::Result<()> {
        self.socket.write_all(format!("{line}\r\n").as_bytes()).await?;
        while !self.unread.ends_with(b"\r\n") {
            tokio::time::timeout(PATIENCE, self.read()).await??;
        }
        match String::from_utf8_lossy(&std::mem::take(&mut self.unread)).trim_end() {
            answer if answer.starts_with(expected) => Ok(()),
            answer => Err(io::Error::other(format!("the bus answered {answer:?}"))),
        }
    }

    pub async fn subscribe(&mut self, from: Object, member: &str) -> io::Result<()> {
        let Object { service, path, interface } = from;
        let rule = format!("type='signal',sender='{service}',path='{path}',interface='{interface}',member='{member}'");
        self.call(BUS, "AddMatch", &[Argument::Text(&rule)]).await.map(drop)
    }

    pub async fn call(&mut self, object: Object, member: &str, arguments: &[Argument<'_>]) -> io::Result<Message> {
        self.serial += 1;
        self.socket.write_all(&wire::call(self.serial, object, member, arguments)).await?;
        loop {
            let message = tokio::time::timeout(PATIENCE, self.receive()).await??;
            match message.kind {
                Kind::Reply if message.reply_to == self.serial => return Ok(message),
                Kind::Error if message.reply_to == self.serial => {
                    return Err(io::Error::other(format!("{member}: {}", message.text().unwrap_or("refused"))));
                }
                Kind::Broadcast => self.signals.push_back(message),
                _ => {}
            }
        }
    }

    /// The file that came with the last reply.
    pub fn take_descriptor(&mut self) -> Option<OwnedFd> {
        self.descriptor.take()
    }

    /// The next signal that was subscribed to.
    pub async fn signal(&mut self) -> io::Result<Message> {
        if let Some(signal) = self.signals.pop_front() {
            return Ok(signal);
        }
        loop {
            let message = self.receive().await?;
            if message.kind == Kind::Broadcast {
                return Ok(message);
            }
        }
    }

    async fn receive(&mut self) -> io::Result<Message> {
        loop {
            if let Some(length) = wire::length(&self.unread).filter(|length| *length <= self.unread.len()) {
                // Any user can send us a message, so one that we cannot read is no reason to hang up.
                if let Some(message) = wire::parse(self.unread.drain(..length).as_slice()) {
                    return Ok(message);
                }
            } else {
                self.read().await?;
            }
        }
    }

    async fn read(&mut self) -> io::Result<()> {
        let (mut bytes, mut space) = ([0; 1024], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
        let receive = || {
            let mut control = RecvAncillaryBuffer::new(&mut space);
            let got = recvmsg(&self.socket, &mut [IoSliceMut::new(&mut bytes)], &mut control, RecvFlags::CMSG_CLOEXEC)?;
            let descriptor = control.drain().find_map(|message| match message {
                RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
                _ => None,
            });
            Ok((got.bytes, descriptor))
        };
        let (count, descriptor) = self.socket.async_io(Interest::READABLE, receive).await?;
        if count == 0 {
            return Err(io::Error::other("the bus hung up"));
        }
        self.unread.extend(&bytes[..count]);
        self.descriptor = descriptor.or(self.descriptor.take());
        Ok(())
    }
}
