//! Sandboxes, and the pod cgroups that CRI leaves to its client.

use futures_util::{StreamExt, TryStreamExt, stream};
use keelson_plugins::cri;

use super::client::{CALL_TIMEOUT, failed};
use super::{Node, allow_missing, config, status};
use crate::api::{Resources, SandboxConfig, SandboxStatus};
use crate::error::{Error, Result, fail};
use crate::files::{self, blocking};

const SANDBOX: &str = "sandbox";
const REMOVALS_AT_ONCE: usize = 8;

impl Node {
    pub async fn run_sandbox(&self, config: SandboxConfig) -> Result<SandboxStatus> {
        let runtime = self.client.status().await?;
        if let Some(fault) = status::network_fault(&runtime).filter(|_| !config.host_network) {
            fail!("network is not ready: {fault}");
        }
        // A runtime skips the fields that it does not know, so the pod would run with the host's users.
        if config.user_namespace.is_some() && !handler_features(&runtime, &config.handler).user_namespaces {
            fail!("the container runtime does not support user namespaces");
        }
        let uid = config.metadata.uid.clone();
        let result = self.start_sandbox(config).await;
        if result.is_err() {
            // A call that broke off may have made the sandbox all the same, and that would keep its name from the next.
            let _ = self.remove_pod(&uid).await;
        }
        result
    }

    async fn start_sandbox(&self, config: SandboxConfig) -> Result<SandboxStatus> {
        let (cgroups, record, pod) = (self.cgroups.clone(), self.record.clone(), config.clone());
        let cgroup_parent = blocking(move || {
            record.add_pod(&pod.metadata.uid)?;
            files::make_private_dir(&pod.details.log_dir)?;
            cgroups.create(pod.qos, &pod.metadata.uid, &pod.resources)
        });
        let request = cri::RunPodSandboxRequest {
            config: Some(config::sandbox(&config, cgroup_parent.await?, self.record.labels())),
            runtime_handler: config.handler,
        };
        // The runtime may have to pull its own image first.
        let made = self.client.channel.call(cri::RUN_POD_SANDBOX, request, Some(CALL_TIMEOUT * 2)).await;
        let sandbox = status::sandbox(self.raw_sandbox(&made.map_err(failed)?.id).await?);
        if !sandbox.ready {
            fail!("the sandbox ended as soon as it started; check the runtime's sandbox image");
        }
        if sandbox.addresses.is_empty() && !config.host_network {
            fail!("the runtime's CNI plugins gave the sandbox no address");
        }
        self.watch.note_sandbox(&sandbox);
        Ok(sandbox)
    }

    pub async fn raw_sandbox(&self, id: &str) -> Result<cri::PodSandboxStatus> {
        let reply = self.client.call_on(cri::POD_SANDBOX_STATUS, SANDBOX, id).await?;
        reply.status.ok_or_else(|| Error::Failed(format!("the runtime gave no status for sandbox {id}")))
    }

    async fn pod_of(&self, id: &str) -> Result<String> {
        Ok(self.raw_sandbox(id).await?.metadata.unwrap_or_default().uid)
    }

    /// This node's sandboxes, or those of one of its pods.
    pub async fn list_sandboxes(&self, uid: Option<&str>) -> Result<Vec<cri::PodSandbox>> {
        let mut label_selector = self.record.labels();
        label_selector.extend(uid.map(|uid| (config::POD_UID.into(), uid.into())));
        let request = cri::ListPodSandboxRequest { filter: Some(cri::PodSandboxFilter { label_selector }) };
        Ok(self.client.call(cri::LIST_POD_SANDBOX, request).await?.items)
    }

    pub async fn sandboxes(&self) -> Result<Vec<SandboxStatus>> {
        let mut sandboxes = Vec::new();
        for listed in self.list_sandboxes(None).await? {
            match self.raw_sandbox(&listed.id).await {
                Err(Error::NotFound(_)) => {}
                found => sandboxes.push(status::sandbox(found?)),
            }
        }
        sandboxes.iter().for_each(|sandbox| self.watch.note_sandbox(sandbox));
        Ok(sandboxes)
    }

    /// Kills the containers and gives back the address.
    pub async fn halt_sandbox(&self, id: &str) -> Result<()> {
        let result = allow_missing(self.client.call_on(cri::STOP_POD_SANDBOX, SANDBOX, id).await);
        self.watch.wake();
        result
    }

    pub async fn stop_sandbox(&self, id: &str) -> Result<()> {
        self.watch.forget_sandbox(id);
        let uid = self.pod_of(id).await?;
        self.halt_sandbox(id).await?;
        if self.list_sandboxes(Some(&uid)).await?.iter().all(|it| it.state() != cri::PodSandboxState::Ready) {
            self.remove_cgroup(&uid).await?;
        }
        Ok(())
    }

    pub async fn remove_sandbox(&self, id: &str) -> Result<()> {
        let uid = self.pod_of(id).await?;
        self.delete_sandbox(id).await?;
        self.forget_pod_if_gone(&uid).await
    }

    async fn delete_sandbox(&self, id: &str) -> Result<()> {
        self.watch.forget_sandbox(id);
        self.watch.forget_containers(|container| container.sandbox == id);
        self.halt_sandbox(id).await?;
        // CRI says that a sandbox takes its containers with it, but not every runtime does that for those never started.
        for container in self.list_containers(Some(id)).await? {
            allow_missing(self.remove_container(&container.id).await)?;
        }
        allow_missing(self.client.call_on(cri::REMOVE_POD_SANDBOX, SANDBOX, id).await)
    }

    async fn remove_pod(&self, uid: &str) -> Result<()> {
        for sandbox in self.list_sandboxes(Some(uid)).await? {
            self.delete_sandbox(&sandbox.id).await?;
        }
        self.forget_pod_if_gone(uid).await
    }

    pub async fn forget_pod_if_gone(&self, uid: &str) -> Result<()> {
        if self.list_sandboxes(Some(uid)).await?.is_empty() {
            self.remove_cgroup(uid).await?;
            self.record.remove_pod(uid);
        }
        Ok(())
    }

    async fn remove_cgroup(&self, uid: &str) -> Result<()> {
        let (cgroups, uid) = (self.cgroups.clone(), uid.to_owned());
        blocking(move || cgroups.remove(&uid)).await
    }

    pub async fn remove_all_sandboxes(&self) -> Result<()> {
        let removals = stream::iter(self.list_sandboxes(None).await?);
        let removals = removals.map(|sandbox| async move { self.delete_sandbox(&sandbox.id).await });
        removals.buffer_unordered(REMOVALS_AT_ONCE).try_collect().await
    }

    pub async fn update_sandbox(&self, id: &str, resources: Resources) -> Result<()> {
        let (cgroups, uid) = (self.cgroups.clone(), self.pod_of(id).await?);
        let request =
            cri::UpdatePodSandboxResourcesRequest { id: id.into(), resources: Some(config::resources(&resources)) };
        blocking(move || cgroups.update(&uid, &resources)).await?;
        // The limits are in force already. This only tells the runtime's plugins.
        if let Err(error) = self.client.call_if_there(cri::UPDATE_POD_SANDBOX_RESOURCES, request).await {
            tracing::debug!("cannot tell the runtime that sandbox {id} was resized: {error}");
        }
        Ok(())
    }
}

pub fn handler_features(runtime: &cri::StatusResponse, name: &str) -> cri::RuntimeHandlerFeatures {
    let handler = runtime.runtime_handlers.iter().find(|handler| handler.name == name);
    handler.and_then(|handler| handler.features.clone()).unwrap_or_default()
}
