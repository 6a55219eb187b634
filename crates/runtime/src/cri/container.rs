//! Containers. A runtime skips the fields that it does not know, so the newer ones are checked for.

use std::time::Duration;

use keelson_plugins::cri;

use super::client::{CALL_TIMEOUT, about, whole_seconds};
use super::sandbox::handler_features;
use super::{Node, config, status};
use crate::api::{ContainerConfig, ContainerId, ContainerState, ContainerStatus};
use crate::error::{Error, Result, fail};
use crate::files;

const CONTAINER: &str = "container";

impl Node {
    pub async fn create_container(&self, sandbox: &str, config: ContainerConfig) -> Result<ContainerId> {
        let raw_sandbox = self.raw_sandbox(sandbox).await?;
        let Some(sandbox_config) = config::saved_sandbox(&raw_sandbox.annotations) else {
            fail!("the runtime has lost the annotations of sandbox {sandbox}; delete the pod");
        };
        self.check_features(&config, &raw_sandbox.runtime_handler).await?;
        let image = match (config.security.run_as_user, config.security.run_as_group) {
            (None, Some(_)) => self.client.image(&config.image).await?,
            _ => None,
        };
        let mut labels = self.record.labels();
        labels.insert(config::SANDBOX_ID.into(), sandbox.into());
        let wanted = config::container(&config, &sandbox_config, image.as_ref(), labels)?;
        config.log_path.parent().map_or(Ok(()), files::make_private_dir)?;

        let request = cri::CreateContainerRequest {
            pod_sandbox_id: sandbox.into(),
            config: Some(wanted.clone()),
            sandbox_config: Some(sandbox_config),
        };
        let created = async {
            let created = self.client.call(cri::CREATE_CONTAINER, request).await.map_err(|error| match error {
                error if has_image_volume(&wanted.mounts) => {
                    Error::Failed(format!("{error} (the container runtime may not support image volumes)"))
                }
                error => error,
            });
            let made = self.raw_container(&created?.id).await?;
            check_honoured(&wanted, &made)?;
            Ok(status::container(made))
        };
        match created.await {
            Ok(container) => {
                self.watch.note_container(&container);
                Ok(container.id)
            }
            Err(error) => {
                // What was made would keep its name from the next try.
                let _ = self.remove_unstarted(sandbox, &config).await;
                Err(error)
            }
        }
    }

    async fn check_features(&self, config: &ContainerConfig, handler: &str) -> Result<()> {
        let recursive = config.mounts.iter().any(|mount| mount.recursive_read_only);
        if !recursive && !config.security.strict_groups {
            return Ok(());
        }
        let runtime = self.client.status().await?;
        if recursive && !handler_features(&runtime, handler).recursive_read_only_mounts {
            fail!("the container runtime does not support recursive read-only mounts");
        }
        if config.security.strict_groups && !runtime.features.is_some_and(|it| it.supplemental_groups_policy) {
            fail!("the container runtime does not support supplementalGroupsPolicy: Strict");
        }
        Ok(())
    }

    async fn remove_unstarted(&self, sandbox: &str, config: &ContainerConfig) -> Result<()> {
        for it in self.containers(Some(sandbox)).await? {
            if (&it.name, it.attempt, &it.state) == (&config.name, config.attempt, &ContainerState::Created) {
                self.remove_container(&it.id).await?;
            }
        }
        Ok(())
    }

    pub async fn start_container(&self, id: &str) -> Result<()> {
        let result = self.client.call_on(cri::START_CONTAINER, CONTAINER, id).await;
        if let Err(error) = &result {
            self.watch.note_failed_start(id, error.to_string());
        }
        result
    }

    pub async fn stop_container(&self, id: &str, grace: Duration) -> Result<()> {
        let request = cri::StopContainerRequest { id: id.into(), timeout_seconds: whole_seconds(grace) };
        let limit = Duration::from_secs(request.timeout_seconds.unsigned_abs()) + CALL_TIMEOUT;
        let result = self.client.channel.call(cri::STOP_CONTAINER, request, Some(limit)).await;
        self.watch.wake();
        result.map_err(|status| about(CONTAINER, id, status))
    }

    pub async fn remove_container(&self, id: &str) -> Result<()> {
        self.watch.forget_containers(|container| container.id == id);
        self.client.call_on(cri::REMOVE_CONTAINER, CONTAINER, id).await?;
        self.watch.forget_failed_start(id);
        Ok(())
    }

    async fn raw_container(&self, id: &str) -> Result<cri::ContainerStatus> {
        let reply = self.client.call_on(cri::CONTAINER_STATUS, CONTAINER, id).await?;
        reply.status.ok_or_else(|| Error::Failed(format!("the runtime gave no status for container {id}")))
    }

    pub async fn container(&self, id: &str) -> Result<ContainerStatus> {
        let mut raw = self.raw_container(id).await?;
        // It may still run, and must not run beside its successor.
        if raw.state() == cri::ContainerState::Unknown {
            self.stop_container(id, Duration::ZERO).await?;
            raw = self.raw_container(id).await?;
        }
        let mut container = status::container(raw);
        if container.state == ContainerState::Created
            && let Some(exit) = self.watch.failed_start(id)
        {
            container.state = ContainerState::Exited(exit);
        }
        self.watch.note_container(&container);
        Ok(container)
    }

    pub async fn list_containers(&self, sandbox: Option<&str>) -> Result<Vec<cri::Container>> {
        let pod_sandbox_id = sandbox.unwrap_or_default().into();
        let filter = Some(cri::ContainerFilter { pod_sandbox_id, label_selector: self.record.labels() });
        Ok(self.client.call(cri::LIST_CONTAINERS, cri::ListContainersRequest { filter }).await?.containers)
    }

    pub async fn containers(&self, sandbox: Option<&str>) -> Result<Vec<ContainerStatus>> {
        let mut containers = Vec::new();
        for listed in self.list_containers(sandbox).await? {
            match self.container(&listed.id).await {
                Err(Error::NotFound(_)) => {}
                found => containers.push(found?),
            }
        }
        Ok(containers)
    }
}

fn has_image_volume(mounts: &[cri::Mount]) -> bool {
    mounts.iter().any(|mount| mount.image.is_some())
}

/// CRI has no feature flag for these, but a runtime that knows them repeats them in the status.
fn check_honoured(wanted: &cri::ContainerConfig, made: &cri::ContainerStatus) -> Result<()> {
    if wanted.stop_signal != 0 && made.stop_signal == 0 {
        fail!("the container runtime does not support lifecycle.stopSignal");
    }
    if has_image_volume(&wanted.mounts) && !has_image_volume(&made.mounts) {
        fail!("the container runtime does not support image volumes");
    }
    Ok(())
}
