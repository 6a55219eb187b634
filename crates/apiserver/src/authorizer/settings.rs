//! Which authorizers are asked, and in what order.

use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::{Arc, LazyLock};
use std::time::Duration;
use std::{fs, io};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::configuration;
use super::webhook::{Webhook, WebhookSettings};

/// A request looks at the file again if this long has passed, so an idle server does not.
const RELOAD_INTERVAL: Duration = Duration::from_secs(1);

static DEFAULT_CHAIN: LazyLock<Chain> = LazyLock::new(|| [Link::Node, Link::Rbac].into());

/// Why authorization cannot be set up as asked.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct SettingsError(pub(super) String);

/// A type of authorizer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mode {
    Node,
    Rbac,
    Webhook,
    /// Allows every authenticated user.
    AlwaysAllow,
    AlwaysDeny,
}

impl FromStr for Mode {
    type Err = SettingsError;

    fn from_str(name: &str) -> Result<Self, SettingsError> {
        match name {
            "Node" => Ok(Self::Node),
            "RBAC" => Ok(Self::Rbac),
            "Webhook" => Ok(Self::Webhook),
            "AlwaysAllow" => Ok(Self::AlwaysAllow),
            "AlwaysDeny" => Ok(Self::AlwaysDeny),
            _ => Err(SettingsError(format!(
                "Unsupported value: {name:?}: supported values are Node, RBAC, Webhook, AlwaysAllow and AlwaysDeny"
            ))),
        }
    }
}

pub enum Link {
    Node,
    Rbac,
    Webhook(Box<Webhook>),
    AlwaysAllow,
    AlwaysDeny,
}

type Chain = Arc<[Link]>;

/// An authorizer as it is configured. Only [`Mode::Webhook`] has settings.
pub type Entry = (Mode, Option<WebhookSettings>);

/// How requests are authorized. The default is the Node authorizer and then RBAC.
#[derive(Default)]
pub struct Settings(Source);

#[derive(Default)]
enum Source {
    #[default]
    Default,
    Fixed(Chain),
    File(Mutex<ConfigurationFile>),
}

impl Settings {
    /// These authorizers in this order. `webhook` goes with [`Mode::Webhook`].
    pub fn from_modes(modes: &[Mode], mut webhook: Option<WebhookSettings>) -> Result<Self, SettingsError> {
        if modes.contains(&Mode::Webhook) != webhook.is_some() {
            return Err(SettingsError("the mode Webhook and a webhook's configuration file need each other".into()));
        }
        if (1..modes.len()).any(|index| modes[..index].contains(&modes[index])) {
            return Err(SettingsError("a mode is specified more than once".into()));
        }
        if modes == [Mode::Node, Mode::Rbac] {
            return Ok(Self::default());
        }
        let entries = modes.iter().map(|mode| (*mode, webhook.take_if(|_| *mode == Mode::Webhook)));
        Ok(Self(Source::Fixed(build(entries.collect())?)))
    }

    /// The `AuthorizationConfiguration` in a file, which is followed as it changes.
    pub fn from_file(path: &Path) -> Result<Self, SettingsError> {
        let content = fs::read(path).map_err(unreadable)?;
        let entries = configuration::parse(&content)?;
        let file = ConfigurationFile {
            path: path.to_owned(),
            local_modes: local_modes(&entries),
            chain: build(entries)?,
            content: Some(content),
            read_at: Instant::now(),
        };
        Ok(Self(Source::File(Mutex::new(file))))
    }

    pub(super) fn is_default(&self) -> bool {
        matches!(self.0, Source::Default)
    }

    pub(super) fn chain(&self) -> Chain {
        match &self.0 {
            Source::Default => DEFAULT_CHAIN.clone(),
            Source::Fixed(chain) => chain.clone(),
            Source::File(file) => {
                let mut file = file.lock();
                if file.read_at.elapsed() >= RELOAD_INTERVAL
                    && let Err(error) = file.reload()
                {
                    tracing::error!("the authorizers stay as they were, since {}: {error}", file.path.display());
                }
                file.chain.clone()
            }
        }
    }
}

struct ConfigurationFile {
    path: PathBuf,
    /// What was last read, good or bad, so that a fault is reported once. `None` if it could not be read.
    content: Option<Vec<u8>>,
    read_at: Instant,
    local_modes: Vec<Mode>,
    chain: Chain,
}

impl ConfigurationFile {
    fn reload(&mut self) -> Result<(), SettingsError> {
        self.read_at = Instant::now();
        let content = fs::read(&self.path);
        if content.as_ref().ok() == self.content.as_ref() {
            return Ok(());
        }
        self.content = content.as_ref().ok().cloned();
        let entries = configuration::parse(&content.map_err(unreadable)?)?;
        // A file that is half written must not take RBAC away, nor a slip add AlwaysAllow.
        if local_modes(&entries) != self.local_modes {
            return Err(SettingsError("only webhooks can be added or removed without a restart".into()));
        }
        self.chain = build(entries)?;
        tracing::info!("reloaded the authorizers from {}", self.path.display());
        Ok(())
    }
}

fn unreadable(error: io::Error) -> SettingsError {
    SettingsError(format!("cannot read the file: {error}"))
}

fn local_modes(entries: &[Entry]) -> Vec<Mode> {
    let mut modes: Vec<_> = entries.iter().map(|(mode, _)| *mode).filter(|mode| *mode != Mode::Webhook).collect();
    modes.sort();
    modes
}

/// No role is bound to nodes, so their authorizer comes last where it is not listed.
fn build(mut entries: Vec<Entry>) -> Result<Chain, SettingsError> {
    if !entries.iter().any(|(mode, _)| *mode == Mode::Node) {
        entries.push((Mode::Node, None));
    }
    let link = |entry| match entry {
        (Mode::Node, _) => Ok(Link::Node),
        (Mode::Rbac, _) => Ok(Link::Rbac),
        (Mode::AlwaysAllow, _) => Ok(Link::AlwaysAllow),
        (Mode::AlwaysDeny, _) => Ok(Link::AlwaysDeny),
        (Mode::Webhook, Some(settings)) => Ok(Link::Webhook(Box::new(Webhook::new(settings)?))),
        (Mode::Webhook, None) => Err(SettingsError("webhook: Required value: required when type=Webhook".into())),
    };
    entries.into_iter().map(link).collect()
}
