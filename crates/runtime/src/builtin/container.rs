//! A container as Keelson knows it: its record on disk, and how far it has come.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::connection::Connection;
use super::sandbox::Sandbox;
use super::{Events, State, bundle};
use crate::api::{ContainerConfig, ContainerState, ContainerStatus, Event, Exit, User};
use crate::cgroup::Cgroup;
use crate::error::{Error, Result, fail};
use crate::files::{self, Durability};
use crate::shim::CONFIG_FILE;
use crate::shim::protocol::{Progress, Reply, Request};
use crate::spec::{self, SPEC_FILE, Spec, Surroundings};

const RECORD_FILE: &str = "container.json";
/// How long a killed container may take to exit.
const KILL_TIMEOUT: Duration = Duration::from_secs(120);

pub struct Container {
    pub id: String,
    pub sandbox: Arc<Sandbox>,
    record: Record,
    progress: watch::Sender<Progress>,
}

/// Written last, so a directory without one is a creation that was cut short.
#[derive(Serialize, Deserialize)]
struct Record {
    name: String,
    attempt: u32,
    created_at: Timestamp,
    image: String,
    image_ref: String,
    user: User,
    log_path: PathBuf,
    stop_signal: i32,
    annotations: BTreeMap<String, String>,
}

impl Container {
    /// Makes the container's directory, cgroup and spec. Blocks.
    pub fn create(state: &State, sandbox: Arc<Sandbox>, config: ContainerConfig) -> Result<Self> {
        let id = files::random_id();
        match Self::prepare(state, &sandbox, &id, config) {
            Ok(record) => Ok(Self { id, sandbox, record, progress: watch::Sender::default() }),
            Err(error) => {
                let _ = Self::delete(state, &sandbox, &id);
                Err(error)
            }
        }
    }

    fn prepare(state: &State, sandbox: &Sandbox, id: &str, mut config: ContainerConfig) -> Result<Record> {
        let image = state.images.lease(&config.image, id)?;
        state.images.resolve_mounts(&mut config.mounts, id)?;
        let stop_signal =
            [&config.stop_signal, &image.run.stop_signal].into_iter().flatten().find(|name| !name.is_empty());
        let stop_signal = stop_signal.map_or(Ok(libc::SIGTERM), |name| spec::parse_signal(name))?;
        let place = Surroundings {
            sandbox: &sandbox.record.config,
            sandbox_dir: &sandbox.dir,
            cgroup: sandbox.record.cgroup.child(id),
            capabilities: spec::own_capabilities()?,
        };
        let spec = Spec::new(&config, &image, place)?;

        let dir = sandbox.dir.join(id);
        crate::shim::prepare_overlay(&dir)?;
        spec.cgroup.create()?;
        spec.cgroup.limit(&config.resources)?;
        spec.cgroup.kill_together()?;
        match sandbox.shim_pid().filter(|_| sandbox.record.runtime.is_some()) {
            Some(shim) => {
                let bundle = bundle::config(&spec, config.security.privileged, &sandbox.record.config, shim)?;
                files::write_json(&dir.join(CONFIG_FILE), &bundle, Durability::Cached)?;
            }
            None if config.security.privileged => {}
            None => spec.cgroup.restrict_devices()?,
        }
        files::write_json(&dir.join(SPEC_FILE), &spec, Durability::Cached)?;
        let record = Record {
            name: config.name,
            attempt: config.attempt,
            created_at: Timestamp::now(),
            image: image.name,
            image_ref: image.image_ref,
            user: spec.process.user,
            log_path: config.log_path,
            stop_signal,
            annotations: config.annotations,
        };
        files::write_json(&dir.join(RECORD_FILE), &record, Durability::Cached)?;
        Ok(record)
    }

    /// Reads what an earlier run left, unless a crash or a power cut left it incomplete.
    pub fn load(sandbox: &Arc<Sandbox>, dir: &Path) -> Option<Self> {
        let record = files::read_json(&dir.join(RECORD_FILE)).ok()??;
        let (id, progress) = (files::file_name(dir).to_owned(), watch::Sender::new(Progress::load(dir)));
        Some(Self { id, sandbox: sandbox.clone(), record, progress })
    }

    /// Deletes all that a container has on the machine. Blocks.
    pub fn delete(state: &State, sandbox: &Sandbox, id: &str) -> Result<()> {
        sandbox.record.cgroup.child(id).destroy()?;
        let dir = sandbox.dir.join(id);
        let _ = std::fs::remove_file(dir.join(RECORD_FILE));
        files::remove_tree(&dir)?;
        state.images.release(id);
        Ok(())
    }

    pub fn name(&self) -> &str {
        &self.record.name
    }

    pub fn cgroup(&self) -> Cgroup {
        self.sandbox.record.cgroup.child(&self.id)
    }

    pub fn is_running(&self) -> bool {
        matches!(*self.progress.borrow(), Progress { started_at: Some(_), exit: None })
    }

    pub fn status(&self) -> ContainerStatus {
        let (record, Progress { started_at, exit }) = (&self.record, self.progress.borrow().clone());
        ContainerStatus {
            id: self.id.clone(),
            sandbox: self.sandbox.id.clone(),
            pod_uid: self.sandbox.record.config.metadata.uid.clone(),
            name: record.name.clone(),
            attempt: record.attempt,
            state: match (exit, started_at) {
                (Some(exit), _) => ContainerState::Exited(exit),
                (None, Some(_)) => ContainerState::Running,
                (None, None) => ContainerState::Created,
            },
            created_at: record.created_at,
            started_at,
            image: record.image.clone(),
            image_ref: record.image_ref.clone(),
            user: record.user.clone(),
            log_path: record.log_path.clone(),
            annotations: record.annotations.clone(),
        }
    }

    /// News arrives over two connections and from the disk, in any order, so it only ever adds to what is known.
    pub fn advance(&self, news: Progress, events: &Events) {
        let mut exited = false;
        self.progress.send_modify(|known| {
            known.started_at = known.started_at.or(news.started_at);
            exited = known.exit.is_none() && news.exit.is_some();
            known.exit = known.exit.take().or(news.exit);
        });
        if exited {
            events.send(Event::ContainerExited(Box::new(self.status())));
        }
    }

    /// Settles how the container ended, once its shim is gone and its processes are dead. Blocks.
    pub fn outlive_shim(&self, events: &Events) {
        if self.progress.borrow().exit.is_some() {
            return;
        }
        let dir = self.sandbox.dir.join(&self.id);
        let mut progress = Progress::load(&dir);
        if progress.exit.is_none() {
            let message = "the pod's sandbox ended before the container did".into();
            progress.exit = Some(Exit { code: 255, reason: "Unknown".into(), message, finished_at: Timestamp::now() });
            // If this fails, the next run comes to the same conclusion.
            let _ = progress.save(&dir);
        }
        self.advance(progress, events);
    }

    pub async fn start(&self, state: &State) -> Result<()> {
        let request = Request::Start { container: self.id.clone(), log_rotation: state.settings.log_rotation };
        let shim = Connection::request(&self.sandbox.dir, &request, &[]).await?;
        let (Reply::Progress { progress, .. }, _) = shim.reply().await? else {
            fail!("the pod's shim gave an unexpected answer");
        };
        self.advance(progress.clone(), &state.events);
        match progress {
            Progress { started_at: None, exit: Some(exit) } => Err(Error::Failed(exit.message)),
            _ => Ok(()),
        }
    }

    pub async fn stop(&self, grace: Duration) -> Result<()> {
        let mut progress = self.progress.subscribe();
        if !self.is_running() {
            return Ok(());
        }
        let graceful = (!grace.is_zero()).then_some((self.record.stop_signal, grace));
        for (signal, patience) in graceful.into_iter().chain([(libc::SIGKILL, KILL_TIMEOUT)]) {
            // A shim that cannot be reached has died, and that ends the container too.
            let request = Request::Signal { container: self.id.clone(), signal };
            let _shim = Connection::request(&self.sandbox.dir, &request, &[]).await;
            if tokio::time::timeout(patience, progress.wait_for(|progress| progress.exit.is_some())).await.is_ok() {
                return Ok(());
            }
        }
        fail!("container {} did not exit after SIGKILL", self.id);
    }
}
