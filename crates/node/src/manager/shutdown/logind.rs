//! What the node asks of systemd-logind.

use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::Duration;
use std::{fs, io};

use super::bus::Bus;
use super::wire::Argument::{Int, Text};
use super::wire::Object;

const LOGIND: Object = Object {
    service: "org.freedesktop.login1",
    path: "/org/freedesktop/login1",
    interface: "org.freedesktop.login1.Manager",
};
const SYSTEMD: Object = Object {
    service: "org.freedesktop.systemd1",
    path: "/org/freedesktop/systemd1",
    interface: "org.freedesktop.systemd1.Manager",
};
const SIGNAL: &str = "PrepareForShutdown";
/// Under `/run`, so that nothing is left after the next boot.
const DROP_IN: &str = "/run/systemd/logind.conf.d/99-keelson.conf";
const SIGHUP: i32 = 1;
/// logind does not say when it has read its configuration again.
const RELOAD_CHECKS: u32 = 20;
const RELOAD_PAUSE: Duration = Duration::from_millis(100);

pub struct Logind(Bus);

impl Logind {
    pub async fn connect() -> io::Result<Self> {
        let mut bus = Bus::system().await?;
        bus.subscribe(LOGIND, SIGNAL).await?;
        Ok(Self(bus))
    }

    /// Raises logind's limit on a delay, which is 5 s unless configured, to `needed`.
    pub async fn allow_delay(&mut self, needed: Duration) -> io::Result<()> {
        if self.longest_delay().await? >= needed {
            return Ok(());
        }
        Path::new(DROP_IN).parent().map_or(Ok(()), fs::create_dir_all)?;
        fs::write(DROP_IN, format!("[Login]\nInhibitDelayMaxSec={}\n", needed.as_millis().div_ceil(1000)))?;
        self.0.call(SYSTEMD, "KillUnit", &[Text("systemd-logind.service"), Text("all"), Int(SIGHUP)]).await?;
        for _ in 0..RELOAD_CHECKS {
            tokio::time::sleep(RELOAD_PAUSE).await;
            if self.longest_delay().await? >= needed {
                return Ok(());
            }
        }
        Err(io::Error::other(format!("logind's InhibitDelayMaxSec is shorter, and overrides {DROP_IN}")))
    }

    async fn longest_delay(&mut self) -> io::Result<Duration> {
        let properties = Object { interface: "org.freedesktop.DBus.Properties", ..LOGIND };
        let reply = self.0.call(properties, "Get", &[Text(LOGIND.interface), Text("InhibitDelayMaxUSec")]).await?;
        reply.variant_u64().map(Duration::from_micros).ok_or_else(|| io::Error::other("logind's delay is no number"))
    }

    /// Delays a shutdown until the result is dropped.
    pub async fn inhibit(&mut self) -> io::Result<OwnedFd> {
        let arguments = ["shutdown", "keelson", "Pods need time to stop", "delay"].map(Text);
        self.0.call(LOGIND, "Inhibit", &arguments).await?;
        self.0.take_descriptor().ok_or_else(|| io::Error::other("logind sent no lock"))
    }

    /// Waits until a shutdown begins, or until it is called off.
    pub async fn until_shutting_down(&mut self, wanted: bool) -> io::Result<()> {
        loop {
            let signal = self.0.signal().await?;
            if signal.member == SIGNAL && signal.boolean() == Some(wanted) {
                return Ok(());
            }
        }
    }
}
