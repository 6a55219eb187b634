//! A sandbox's life: started or adopted, watched through its shim, and cleared away when that ends.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use jiff::Timestamp;
use rustix::mount::UnmountFlags;
use rustix::process::{Pid, Signal};
use tokio::sync::{Mutex, watch};
use tokio::time::timeout;

use super::State;
use super::connection::Connection;
use super::container::Container;
use crate::api::{Event, SandboxConfig, SandboxStatus};
use crate::error::{Result, fail};
use crate::files::{self, Durability, blocking};
use crate::shim::protocol::{self, Reply, Request, SandboxRecord};
use crate::spec::SHM_DIR;

/// How long a shim may take to answer or to exit, before it counts as stuck.
const SHIM_TIMEOUT: Duration = Duration::from_secs(20);

pub struct Sandbox {
    pub id: String,
    pub dir: PathBuf,
    pub record: SandboxRecord,
    /// The shim's pid, until it has ended and its containers are settled.
    shim: watch::Sender<Option<Pid>>,
    stopping: AtomicBool,
    /// Held while containers are added or removed, and while the sandbox is cleared away.
    pub changing: Mutex<()>,
}

impl Sandbox {
    fn new(dir: PathBuf, record: SandboxRecord) -> Arc<Self> {
        let (id, (shim, stopping, changing)) = (files::file_name(&dir).to_owned(), Default::default());
        Arc::new(Self { id, dir, record, shim, stopping, changing })
    }

    pub async fn run(state: Arc<State>, mut config: SandboxConfig) -> Result<SandboxStatus> {
        crate::shim::check_sysctls(&config)?;
        let runtime = super::handlers::resolve(&state.settings, &config)?;
        if config.host_network {
            config.hostname = rustix::system::uname().nodename().to_string_lossy().into_owned();
        }
        let spawner = state.spawner.get(&state.dir).await?;
        let id = files::random_id();
        let cgroup = state.cgroups.locate(config.qos, &id)?;
        let record = SandboxRecord { config, created_at: Timestamp::now(), cgroup, runtime };
        let sandbox = Self::new(state.dir.join(super::SANDBOXES).join(id), record);

        let started = async {
            let (recorded, limited, cgroups) = (sandbox.clone(), sandbox.clone(), state.cgroups.clone());
            blocking(move || {
                files::make_private_dir(&recorded.dir)?;
                files::write_json(&recorded.dir.join(SandboxRecord::FILE), &recorded.record, Durability::Cached)
            })
            .await?;
            let shim = spawner.spawn(sandbox.dir.clone()).await?;
            // The cgroup is made while the shim makes the namespaces.
            let limited = blocking(move || {
                let config = &limited.record.config;
                cgroups.create(config.qos, &limited.id, &config.resources).map(drop)
            });
            let (limited, greeted) = tokio::join!(limited, sandbox.greet(&shim));
            Ok((greeted.map(|()| shim)?, limited))
        };
        let ready = match started.await {
            Ok((shim, limited)) => {
                tokio::spawn(sandbox.clone().watch(state.clone(), shim));
                limited
            }
            Err(error) => Err(error),
        };
        state.sandboxes.lock().insert(sandbox.id.clone(), sandbox.clone());
        if ready.is_err() {
            sandbox.clone().remove(state).await?;
        }
        ready.map(|()| sandbox.status())
    }

    /// Takes over a sandbox of an earlier run, or settles it if its shim is gone.
    pub async fn adopt(state: Arc<State>, dir: PathBuf) -> Result<()> {
        let Ok(Some(mut record)) = files::read_json::<SandboxRecord>(&dir.join(SandboxRecord::FILE)) else {
            // A crash came before the record was written, or a power cut before it reached the disk.
            return blocking(move || delete_dir(&dir)).await;
        };
        // In a copy of a data directory the record names cgroups that belong to the original.
        if !crate::cgroup::is_root_of(&record.cgroup.root(), &state.dir) {
            record.cgroup.0.clear();
        }
        let sandbox = Self::new(dir, record);
        // Watching starts before the containers are read, so no exit falls between the two.
        let shim = match Connection::request(&sandbox.dir, &Request::Watch, &[]).await {
            Ok(shim) => sandbox.greet(&shim).await.ok().map(|()| shim),
            Err(_) => None,
        };
        state.sandboxes.lock().insert(sandbox.id.clone(), sandbox.clone());
        let (loader, loaded, alive) = (state.clone(), sandbox.clone(), shim.is_some());
        blocking(move || {
            for dir in files::subdirectories(&loaded.dir).iter().filter(|dir| !dir.ends_with(SHM_DIR)) {
                match Container::load(&loaded, dir) {
                    Some(container) => drop(loader.containers.lock().insert(container.id.clone(), container.into())),
                    None => Container::delete(&loader, &loaded, files::file_name(dir))?,
                }
            }
            if alive { Ok(()) } else { loaded.clear_away(&loader) }
        })
        .await?;
        shim.map(|shim| tokio::spawn(sandbox.watch(state, shim)));
        Ok(())
    }

    async fn greet(&self, shim: &Connection) -> Result<()> {
        match timeout(SHIM_TIMEOUT, shim.reply()).await {
            Ok(Ok((Reply::Ready { version, pid }, _))) => {
                if version > protocol::VERSION {
                    tracing::debug!("the shim of sandbox {} has the later protocol {version}", self.id);
                }
                self.shim.send_replace(Pid::from_raw(pid));
                Ok(())
            }
            Ok(Err(error)) => Err(error),
            _ => fail!("the pod's shim does not answer"),
        }
    }

    async fn watch(self: Arc<Self>, state: Arc<State>, shim: Connection) {
        loop {
            let reply = tokio::select! {
                biased;
                () = state.closed.cancelled() => return,
                reply = shim.reply() => reply,
            };
            match reply {
                Ok((Reply::Progress { container, progress }, _)) => {
                    let _ = state.container(&container).map(|container| container.advance(progress, &state.events));
                }
                Ok(_) => {}
                Err(_) => break,
            }
        }
        let _changing = self.changing.lock().await;
        let (sandbox, clearer) = (self.clone(), state.clone());
        if let Err(error) = blocking(move || sandbox.clear_away(&clearer)).await {
            tracing::warn!("cannot clean up after sandbox {}: {error}", self.id);
        }
        self.shim.send_replace(None);
        if !self.stopping.load(Ordering::Relaxed) {
            let pod = &self.record.config.metadata;
            tracing::warn!("the shim of pod {}/{} has died, and its containers with it", pod.namespace, pod.name);
            state.events.send(Event::SandboxLost(Box::new(self.status())));
        }
    }

    /// Ends whatever outlived the shim. Blocks.
    fn clear_away(&self, state: &State) -> Result<()> {
        let destroyed = self.record.cgroup.destroy();
        unmount_shm(&self.dir);
        state.containers_of(Some(&self.id)).iter().for_each(|container| container.outlive_shim(&state.events));
        destroyed
    }

    pub fn shim_pid(&self) -> Option<Pid> {
        *self.shim.borrow()
    }

    pub fn is_ready(&self) -> bool {
        self.shim.borrow().is_some()
    }

    pub fn status(&self) -> SandboxStatus {
        let (config, shim) = (&self.record.config, *self.shim.borrow());
        SandboxStatus {
            id: self.id.clone(),
            metadata: config.metadata.clone(),
            ready: shim.is_some(),
            created_at: self.record.created_at,
            netns: shim.filter(|_| !config.host_network).map(|pid| format!("/proc/{}/ns/net", pid.as_raw_pid()).into()),
            addresses: Vec::new(),
            annotations: config.annotations.clone(),
        }
    }

    pub async fn stop(&self) -> Result<()> {
        let Some(pid) = *self.shim.borrow() else { return Ok(()) };
        self.stopping.store(true, Ordering::Relaxed);
        let mut shim = self.shim.subscribe();
        let mut ended = async || timeout(SHIM_TIMEOUT, shim.wait_for(Option::is_none)).await.is_ok();
        let asked = Connection::request(&self.dir, &Request::Shutdown, &[]).await;
        if ended().await {
            return Ok(());
        }
        // While its socket takes connections, the pid is still the shim's.
        if asked.is_ok() && protocol::connect(&self.dir).is_ok() {
            let _ = rustix::process::kill_process(pid, Signal::KILL);
        }
        if !ended().await {
            fail!("sandbox {} has processes that cannot be killed", self.id);
        }
        Ok(())
    }

    pub async fn remove(self: Arc<Self>, state: Arc<State>) -> Result<()> {
        self.stop().await?;
        let _changing = self.changing.lock().await;
        let sandbox = self.clone();
        blocking(move || {
            sandbox.record.cgroup.destroy()?;
            delete_dir(&sandbox.dir)?;
            for container in state.containers_of(Some(&sandbox.id)) {
                state.containers.lock().remove(&container.id);
                state.images.release(&container.id);
            }
            state.sandboxes.lock().remove(&sandbox.id);
            Ok(())
        })
        .await
    }
}

/// The mount may be gone, or lie in another namespace, where removing its directory ends it.
pub fn unmount_shm(sandbox_dir: &Path) {
    let _ = rustix::mount::unmount(sandbox_dir.join(SHM_DIR), UnmountFlags::DETACH | UnmountFlags::NOFOLLOW);
}

/// Deletes a sandbox's directory, with its containers' writable layers.
fn delete_dir(sandbox_dir: &Path) -> Result<()> {
    unmount_shm(sandbox_dir);
    files::remove_tree(sandbox_dir)
}
