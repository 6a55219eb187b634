//! Starts one container: its image, environment and mounts, and then the runtime.

use std::collections::hash_map::Entry;
use std::fs::{self, Permissions};
use std::io;
use std::net::IpAddr;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;

use keelson_rules::Requirements;
use keelson_runtime::{ContainerConfig, ContainerStatus, Mount, Propagation};
use serde::Deserialize;
use serde_json::json;
use tokio_util::sync::CancellationToken;

use super::env::{self, Environment, Sources, expand};
use super::{image, services, settings};
use crate::context::{Context, blocking};
use crate::layout::PodDir;
use crate::lifecycle::state::Memo;
use crate::pod::Pod;
use crate::pod::spec::{Container, VolumeMount};
use crate::pod::status::Waiting;
use crate::volumes;

/// One attempt to run a container.
pub struct Launch {
    pub context: Arc<Context>,
    pub pod: Arc<Pod>,
    pub index: usize,
    pub sandbox: String,
    pub addresses: Vec<IpAddr>,
    pub attempt: u32,
    pub memo: Memo,
}

impl Launch {
    /// Returns the container, which may have exited already, or `None` if `abandon` came before it was created.
    pub async fn run(self, abandon: CancellationToken) -> Result<Option<ContainerStatus>, Waiting> {
        let Some(mut config) = abandon.run_until_cancelled(self.configure()).await.transpose()? else {
            return Ok(None);
        };
        let (dir, pod, index, attempt) = (self.dir(), self.pod.clone(), self.index, self.attempt);
        let environment = config.env.iter().cloned().collect();
        let mounts = blocking(move || mounts(&dir, &pod, pod.container(index), attempt, &environment)).await;
        config.mounts = mounts.map_err(misconfigured)?;

        let (runtime, recorder) = (&self.context.runtime, &self.context.recorder);
        let (name, reference) = (&self.pod.container(index).name, self.pod.container_reference(index));
        let refused = |reason, error: keelson_runtime::Error| Waiting::new(reason, error.to_string());
        let id = runtime
            .create_container(&self.sandbox, config)
            .await
            .map_err(|error| refused("CreateContainerError", error))?;
        let started = runtime.start_container(&id).await;
        recorder.normal(reference.clone(), "Created", format!("Created container: {name}"));
        match &started {
            Ok(()) => recorder.normal(reference, "Started", format!("Started container {name}")),
            Err(error) => recorder.warning(reference, "Failed", format!("Error: {error}")),
        }
        runtime.container(&id).await.map(Some).map_err(|error| refused("RunContainerError", error))
    }

    fn dir(&self) -> PodDir {
        self.context.pod_dir(&self.pod.metadata.uid)
    }

    async fn configure(&self) -> Result<ContainerConfig, Waiting> {
        let (context, pod, spec) = (&*self.context, &*self.pod, self.pod.container(self.index));
        let image = image::ensure(context, pod, self.index).await?;
        let security = settings::security(pod, spec, &image.user).map_err(misconfigured)?;
        let environment = self.environment(spec).await.map_err(misconfigured)?;
        let expanded = |words: &[String]| words.iter().map(|word| expand(word, &environment)).collect();
        let Requirements { requests, limits } = Requirements::deserialize(&self.memo.resources).unwrap_or_default();
        Ok(ContainerConfig {
            name: spec.name.clone(),
            attempt: self.attempt,
            // By id, so that what runs is what was just checked, even if the name moves.
            image: image.id,
            command: expanded(&spec.command),
            args: expanded(&spec.args),
            working_dir: spec.working_dir.clone(),
            env: environment.into_iter().collect(),
            mounts: Vec::new(),
            log_path: self.dir().log(&spec.name, self.attempt),
            stdin: spec.stdin,
            tty: spec.tty,
            stop_signal: spec.lifecycle.stop_signal.clone(),
            resources: settings::cgroup(&requests, &limits),
            oom_score_adj: settings::oom_score_adj(pod, requests.memory, context.machine.capacity.memory),
            security,
            annotations: [(Memo::ANNOTATION.to_owned(), json!(self.memo).to_string())].into(),
            ..ContainerConfig::default()
        })
    }

    async fn environment(&self, spec: &Container) -> Result<Environment, String> {
        let mut sources = Sources::new();
        let references: Vec<_> = env::references(spec).collect();
        for (kind, reference) in references {
            if let Entry::Vacant(entry) = sources.entry((kind, &reference.name))
                && let Some(data) =
                    self.context.objects.get(kind, &self.pod.metadata.namespace, &reference.name).await?
            {
                entry.insert(data);
            }
        }
        let links = services::links(self.context.services(), &self.pod).await;
        env::resolve(spec, links, &sources, self.context.downward(&self.pod, &self.addresses))
    }
}

fn misconfigured(cause: impl ToString) -> Waiting {
    Waiting::new("CreateContainerConfigError", cause.to_string())
}

/// The container's volumes, and the files that the node supplies wherever no volume is mounted in their place.
fn mounts(
    dir: &PodDir,
    pod: &Pod,
    spec: &Container,
    attempt: u32,
    environment: &Environment,
) -> io::Result<Vec<Mount>> {
    let volumes = spec.volume_mounts.iter().enumerate();
    let mount = |(index, mount)| volume_mount(dir, pod, mount, &dir.sub_path(&spec.name, index), environment);
    let mut mounts = volumes.map(mount).collect::<io::Result<Vec<_>>>()?;

    let message = dir.termination_message(&spec.name, attempt);
    message.parent().map_or(Ok(()), fs::create_dir_all)?;
    fs::File::create(&message)?.set_permissions(Permissions::from_mode(0o666))?;
    let supplied = [
        (dir.hosts(), "/etc/hosts", false),
        (dir.resolv_conf(), "/etc/resolv.conf", spec.security_context.read_only_root_filesystem),
        (message, &spec.termination_message_path, false),
    ];
    for (host_path, path, read_only) in supplied.into_iter().filter(|(_, path, _)| !path.is_empty()) {
        let container_path = Path::new("/").join(path);
        if !mounts.iter().any(|mount| mount.container_path == container_path) {
            mounts.push(Mount { host_path, container_path, read_only, ..Mount::default() });
        }
    }
    Ok(mounts)
}

fn volume_mount(
    dir: &PodDir,
    pod: &Pod,
    mount: &VolumeMount,
    staging: &Path,
    environment: &Environment,
) -> io::Result<Mount> {
    let fail = |why: String| io::Error::other(format!("failed to prepare volumeMount {:?}: {why}", mount.name));
    let volume = pod.spec.volumes.iter().find(|volume| volume.name == mount.name);
    let volume = volume.ok_or_else(|| fail("there is no such volume".to_owned()))?;
    let mut references = mount.sub_path_expr.split("$(").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0));
    if let Some(unset) = references.find(|name| environment.get(*name).is_none_or(String::is_empty)) {
        return Err(fail(format!("missing value for {unset}")));
    }
    let sub_path =
        if mount.sub_path.is_empty() { expand(&mount.sub_path_expr, environment) } else { mount.sub_path.clone() };
    let mut host_path = volumes::host_path(dir, volume);
    if !sub_path.is_empty() {
        volumes::bind_sub_path(&host_path, &sub_path, staging)
            .map_err(|error| fail(format!("subPath {sub_path:?}: {error}")))?;
        host_path = staging.to_owned();
    }
    Ok(Mount {
        host_path,
        container_path: Path::new("/").join(&mount.mount_path),
        read_only: mount.read_only || volume.is_read_only(),
        propagation: match &*mount.mount_propagation {
            "HostToContainer" => Propagation::HostToContainer,
            "Bidirectional" => Propagation::Bidirectional,
            _ => Propagation::Private,
        },
        ..Mount::default()
    })
}
