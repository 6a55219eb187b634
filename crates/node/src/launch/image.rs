//! Gets the images of a container and of its volumes onto the node, as pull policies and pull secrets allow.

use std::collections::HashMap;
use std::os::unix::fs::symlink;
use std::time::Instant;
use std::{fs, io};

use keelson_reconcile::ObjectRef;
use keelson_runtime::{Error, Image, Reference};

use crate::context::{Context, blocking};
use crate::images::{keyring, repository};
use crate::pod::Pod;
use crate::pod::spec::PullPolicy;
use crate::pod::status::Waiting;
use crate::pod::volume::Source;

/// The image of the container at `index`.
pub async fn ensure(context: &Context, pod: &Pod, index: usize) -> Result<Image, Waiting> {
    let container = pod.container(index);
    obtain(context, pod, pod.container_reference(index), &container.image, container.image_pull_policy).await
}

/// The ids of the images of a container's image volumes, by volume name. A volume keeps its image for the pod's life.
pub async fn ensure_volumes(context: &Context, pod: &Pod, index: usize) -> Result<HashMap<String, String>, Waiting> {
    let mut ids = HashMap::new();
    for volume in &pod.spec.volumes {
        let Source::Image(source) = &volume.source else { continue };
        if !pod.container(index).volume_mounts.iter().any(|mount| mount.name == volume.name) {
            continue;
        }
        let link = context.pod_dir(&pod.metadata.uid).image_volumes().join(&volume.name);
        let chosen = fs::read_link(&link).ok().map(|id| id.display().to_string());
        if let Some(id) = &chosen
            && matches!(context.runtime.image(id).await, Ok(Some(_)))
        {
            ids.insert(volume.name.clone(), id.clone());
            continue;
        }
        let id = obtain(context, pod, pod.reference(), &source.reference, source.pull_policy).await?.id;
        let choose = move || {
            link.parent().map_or(Ok(()), fs::create_dir_all)?;
            if chosen.is_some() {
                let _ = fs::remove_file(&link);
            }
            match symlink(id, &link) {
                // Another of the pod's containers was quicker, and its choice holds.
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                made => made?,
            }
            Ok(fs::read_link(link)?.display().to_string())
        };
        let unrecorded =
            |error| Waiting::new("CreateContainerConfigError", format!("volume {:?}: {error}", volume.name));
        ids.insert(volume.name.clone(), blocking(choose).await.map_err(unrecorded)?);
    }
    Ok(ids)
}

/// Events are about `subject`.
async fn obtain(
    context: &Context,
    pod: &Pod,
    subject: ObjectRef,
    name: &str,
    policy: PullPolicy,
) -> Result<Image, Waiting> {
    let note = |reason, message: String| context.recorder.normal(subject.clone(), reason, message);
    let unreadable = |error: &dyn std::error::Error| {
        Waiting::new("ImageInspectError", format!("Failed to inspect image {name:?}: {error}"))
    };
    Reference::parse(name).map_err(|error: Error| Waiting::new("InvalidImageName", error.to_string()))?;
    let present = match policy {
        PullPolicy::Always => None,
        _ => context.runtime.image(name).await.map_err(|error| unreadable(&error))?,
    };
    // Secrets are read only where they matter, since most images are here and open to all.
    let (images, mut logins) = (&context.images, None);
    if let Some(image) = present {
        let mut admitted = !context.config.images.verify_credentials
            || images.admits(&image, name, &[]).await.map_err(|error| unreadable(&error))?;
        if !admitted {
            let logins = logins.insert(keyring::logins(context, pod, &repository(name)).await);
            admitted = images.admits(&image, name, logins).await.map_err(|error| unreadable(&error))?;
        }
        if admitted {
            images.touch(&image.id);
            note(
                "Pulled",
                format!("Container image {name:?} already present on machine and can be accessed by the pod"),
            );
            return Ok(image);
        }
    }
    if matches!(policy, PullPolicy::Never) {
        let message = format!("Container image {name:?} is not present with pull policy of Never");
        return Err(Waiting::new("ErrImageNeverPull", message));
    }
    let logins = match logins {
        Some(logins) => logins,
        None => keyring::logins(context, pod, &repository(name)).await,
    };
    note("Pulling", format!("Pulling image {name:?}"));
    let began = Instant::now();
    let image = images.pull(name, logins).await.map_err(|error| Waiting::new("ErrImagePull", error.to_string()))?;
    let (took, size) = (began.elapsed(), image.size_bytes);
    note("Pulled", format!("Successfully pulled image {name:?} in {took:.0?}. Image size: {size} bytes."));
    context.status_due.notify_one();
    Ok(image)
}
