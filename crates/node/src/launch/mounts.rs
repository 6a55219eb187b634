//! What a container has mounted: its volumes, and the files that the node supplies.

use std::collections::HashMap;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;

use keelson_runtime::{ImageSource, Mount, Propagation};
use tokio_util::sync::CancellationToken;

use super::env::{Environment, expand};
use super::{image, runtime_class};
use crate::context::{Context, blocking};
use crate::layout::PodDir;
use crate::pod::Pod;
use crate::pod::spec::{Container, VolumeMount};
use crate::pod::status::Waiting;
use crate::pod::volume::Source;
use crate::volumes;

/// Readies the mounts of one run of a container. `None` if `abandon` came while an image volume was being pulled.
pub async fn build(
    context: &Context,
    pod: &Arc<Pod>,
    index: usize,
    attempt: u32,
    environment: Environment,
    abandon: &CancellationToken,
) -> Result<Option<Vec<Mount>>, Waiting> {
    let Some(images) = abandon.run_until_cancelled(image::ensure_volumes(context, pod, index)).await.transpose()?
    else {
        return Ok(None);
    };
    let wants_recursion = pod.container(index).volume_mounts.iter().any(VolumeMount::wants_recursion);
    let can_recurse = wants_recursion && can_recurse(context, pod).await;
    let mounter =
        Mounter { dir: context.pod_dir(&pod.metadata.uid), pod: pod.clone(), environment, images, can_recurse };
    let mounts = blocking(move || mounter.mounts(mounter.pod.container(index), attempt)).await;
    mounts.map(Some).map_err(|error| Waiting::new("CreateContainerConfigError", error.to_string()))
}

async fn can_recurse(context: &Context, pod: &Pod) -> bool {
    let (Ok(name), Ok(info)) = (runtime_class::handler(context, pod).await, context.runtime.info().await) else {
        return false;
    };
    info.handlers.iter().any(|handler| handler.name == name && handler.recursive_read_only)
}

struct Mounter {
    dir: PodDir,
    pod: Arc<Pod>,
    environment: Environment,
    /// The id of each image volume's image, by the volume's name.
    images: HashMap<String, String>,
    /// Whether the runtime can make a mount read-only together with those below it.
    can_recurse: bool,
}

impl Mounter {
    /// The container's volumes, and the files that the node supplies wherever no volume is mounted in their place.
    fn mounts(&self, spec: &Container, attempt: u32) -> io::Result<Vec<Mount>> {
        let mount = |(index, mount): (usize, &VolumeMount)| {
            self.volume(mount, &self.dir.sub_path(&spec.name, index))
                .map_err(|why| io::Error::other(format!("failed to prepare volumeMount {:?}: {why}", mount.name)))
        };
        let mut mounts = spec.volume_mounts.iter().enumerate().map(mount).collect::<io::Result<Vec<_>>>()?;

        let message = self.dir.termination_message(&spec.name, attempt);
        message.parent().map_or(Ok(()), fs::create_dir_all)?;
        fs::File::create(&message)?.set_permissions(Permissions::from_mode(0o666))?;
        let supplied = [
            (self.dir.hosts(), "/etc/hosts", false),
            (self.dir.resolv_conf(), "/etc/resolv.conf", spec.security_context.read_only_root_filesystem),
            (message, &spec.termination_message_path, false),
        ];
        for (host_path, path, read_only) in supplied.into_iter().filter(|(_, path, _)| !path.is_empty()) {
            let container_path = Path::new("/").join(path);
            if !mounts.iter().any(|mount| mount.container_path == container_path) {
                mounts.push(Mount { host_path, container_path, read_only, relabel: true, ..Mount::default() });
            }
        }
        Ok(mounts)
    }

    /// A sub-path is bound at `staging`, so that nothing can change what it names before the runtime mounts it.
    fn volume(&self, mount: &VolumeMount, staging: &Path) -> Result<Mount, String> {
        let volume = self.pod.spec.volumes.iter().find(|volume| volume.name == mount.name);
        let volume = volume.ok_or("there is no such volume")?;
        if mount.recursive_read_only == "Enabled" && !self.can_recurse {
            return Err("it asks for a recursive read-only mount, which the runtime does not support".into());
        }
        let sub_path = sub_path(mount, &self.environment)?;
        let mut built = Mount {
            container_path: Path::new("/").join(&mount.mount_path),
            read_only: mount.read_only || volume.is_read_only(),
            recursive_read_only: mount.wants_recursion() && self.can_recurse,
            propagation: match &*mount.mount_propagation {
                "HostToContainer" => Propagation::HostToContainer,
                "Bidirectional" => Propagation::Bidirectional,
                _ => Propagation::Private,
            },
            relabel: matches!(volume.source, Source::EmptyDir(_) | Source::Projected(_)),
            ..Mount::default()
        };
        if let Some(id) = self.images.get(&volume.name) {
            built.image = Some(ImageSource { id: id.clone(), sub_path });
        } else if sub_path.is_empty() {
            built.host_path = volumes::host_path(&self.dir, volume);
        } else {
            volumes::bind_sub_path(&volumes::host_path(&self.dir, volume), &sub_path, staging)
                .map_err(|error| format!("subPath {sub_path:?}: {error}"))?;
            built.host_path = staging.to_owned();
        }
        Ok(built)
    }
}

/// The part of its volume that a mount shows; empty for all of it.
fn sub_path(mount: &VolumeMount, environment: &Environment) -> Result<String, String> {
    let mut references = mount.sub_path_expr.split("$(").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0));
    if let Some(unset) = references.find(|name| environment.get(*name).is_none_or(String::is_empty)) {
        return Err(format!("missing value for {unset}"));
    }
    let path =
        if mount.sub_path.is_empty() { expand(&mount.sub_path_expr, environment) } else { mount.sub_path.clone() };
    // The API server checked the expression, but not what it expands to.
    if path.starts_with('/') {
        Err(format!("subPath {path:?} must not be an absolute path"))
    } else if path.split('/').any(|part| part == "..") {
        Err(format!("subPath {path:?} must not contain '..'"))
    } else {
        Ok(path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_expression_must_expand_to_a_path_in_the_volume() {
        let environment = [("POD", "web"), ("UP", ".."), ("ROOT", "/etc"), ("EMPTY", "")];
        let environment: Environment =
            environment.into_iter().map(|(name, value)| (name.into(), value.into())).collect();
        for (expression, expected) in [
            ("logs/$(POD)", "Ok(\"logs/web\")"),
            ("a/$(UP)/b", "must not contain '..'"),
            ("$(ROOT)", "absolute"),
            ("$(EMPTY)", "missing value for EMPTY"),
            ("$(UNSET)", "missing value for UNSET"),
        ] {
            let mount = VolumeMount { sub_path_expr: expression.into(), ..VolumeMount::default() };
            let outcome = format!("{:?}", sub_path(&mount, &environment));
            assert!(outcome.contains(expected), "{expression}: {outcome}");
        }
    }
}
