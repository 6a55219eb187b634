//! What a container has mounted: its volumes, and the files that the node supplies.

use std::collections::HashMap;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path};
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
        make_nested_points(&mounts, &self.dir.projections())?;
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

/// Makes a place for each mount that lies in a volume below `projections`. Those are always read-only, so the
/// runtime cannot, and only the node writes to them, so their links can be trusted.
fn make_nested_points(mounts: &[Mount], projections: &Path) -> io::Result<()> {
    for inner in mounts {
        let around = |path: &Path| mounts.iter().find(|outer| outer.container_path == path);
        let Some(outer) = inner.container_path.ancestors().skip(1).find_map(around) else { continue };
        let Ok(below) = inner.container_path.strip_prefix(&outer.container_path) else { continue };
        let point = outer.host_path.join(below);
        let stays_inside = below.components().all(|part| matches!(part, Component::Normal(_)));
        if !outer.host_path.starts_with(projections) || !stays_inside || point.exists() {
            continue;
        }
        let made = if inner.image.is_some() || inner.host_path.is_dir() {
            fs::create_dir_all(&point)
        } else {
            point.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(&point, ""))
        };
        let path = inner.container_path.display();
        made.map_err(|error| io::Error::other(format!("cannot create the mount point {path}: {error}")))?;
    }
    Ok(())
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
    fn a_mount_inside_a_projected_volume_gets_a_place_of_its_kind() {
        let root = tempfile::tempdir().unwrap();
        let at = |path: &str| root.path().join(path);
        fs::create_dir_all(at("projected/conf")).unwrap();
        fs::create_dir(at("scratch")).unwrap();
        fs::write(at("file"), "").unwrap();
        let mounts = [
            ("file", "/conf/deep/file"),
            ("file", "/conf/scratch/file"),
            ("scratch", "/conf/scratch/"),
            ("scratch", "/conf/../outside"),
            ("projected/conf", "/conf"),
        ]
        .map(|(source, target)| Mount {
            host_path: at(source),
            container_path: target.into(),
            ..Mount::default()
        });
        make_nested_points(&mounts, &at("projected")).unwrap();
        assert!(at("projected/conf/deep/file").is_file() && at("projected/conf/scratch").is_dir());
        for untouched in ["projected/conf/scratch/file", "scratch/file", "projected/outside"] {
            assert!(!at(untouched).exists(), "{untouched}");
        }
    }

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
