//! Deletes unused images when their disk fills or they grow old.

use std::collections::HashSet;
use std::time::Duration;
use std::{fs, io};

use keelson_client::Resource;
use keelson_reconcile::ObjectRef;
use keelson_runtime::Image;

use super::plan::{Disk, Unused, excess_bytes, plan};
use crate::context::{Context, blocking};
use crate::layout::{PodDir, pod_uids};

const PERIOD: Duration = Duration::from_secs(300);
/// A pod may be between finding an image and creating its container, whatever minimum age is set.
const HANDOVER: Duration = Duration::from_secs(5);

/// Collects after each pull, and periodically while the node has an image that it pulled. Never returns.
pub async fn keep(context: &Context) {
    let (images, settings) = (&context.images, &context.config.images);
    let period =
        if settings.maximum_gc_age.is_zero() { PERIOD } else { settings.maximum_gc_age.clamp(HANDOVER, PERIOD) };
    loop {
        let has_none = images.records().await.is_ok_and(|records| records.is_empty());
        tokio::select! {
            () = images.0.pulled.notified() => {}
            () = tokio::time::sleep(period), if !has_none => {}
        }
        if let Err(error) = collect(context).await {
            context.recorder.warning(node(context), "ImageGCFailed", error.to_string());
        }
    }
}

/// Deletes every unused image that is past the minimum age, as eviction does before it turns to pods.
pub async fn reclaim(context: &Context) {
    if let Err(error) = free(context, u64::MAX).await {
        tracing::warn!("cannot delete unused images: {error}");
    }
}

async fn collect(context: &Context) -> io::Result<()> {
    let path = context.runtime.image_filesystem().await.map_err(io::Error::other)?.path;
    let found = blocking(move || Ok(rustix::fs::statvfs(&path)?)).await?;
    let disk =
        Disk { capacity_bytes: found.f_blocks * found.f_frsize, available_bytes: found.f_bavail * found.f_frsize };
    let wanted = excess_bytes(&context.config.images, disk);
    let freed = free(context, wanted).await?;
    if freed < wanted {
        let message = format!(
            "Failed to garbage collect required amount of images: {wanted} bytes should go, and {freed} were unused."
        );
        context.recorder.warning(node(context), "FreeDiskSpaceFailed", message);
    }
    Ok(())
}

/// Returns the size of the images that it deleted.
async fn free(context: &Context, wanted_bytes: u64) -> io::Result<u64> {
    let (images, runtime) = (&context.images, &context.runtime);
    let records = images.records().await?.clone();
    if records.is_empty() {
        return Ok(0);
    }
    let present = runtime.images().await.map_err(io::Error::other)?;
    let used = names_in_use(context).await?;
    let is_used =
        |image: &Image| image.tags.iter().chain(&image.digests).chain([&image.id]).any(|name| used.contains(name));
    let mut unused = Vec::new();
    for image in present.iter().filter(|image| records.can_pull_again(image)) {
        if is_used(image) {
            images.touch(&image.id);
        } else {
            unused.push(Unused { id: image.id.clone(), size_bytes: image.size_bytes, idle: images.idle(&image.id) });
        }
    }
    let mut freed = 0;
    for image in plan(&context.config.images, unused, wanted_bytes) {
        // A pod may have asked for it since.
        if images.idle(&image.id) < image.idle.max(HANDOVER) {
            continue;
        }
        match runtime.remove_image(&image.id).await {
            Ok(()) => freed += image.size_bytes,
            Err(error) => tracing::warn!("cannot delete image {}: {error}", image.id),
        }
        context.status_due.notify_one();
    }
    images.forget_missing().await?;
    Ok(freed)
}

/// The names and ids of the images of every container, running or not, and of every image volume.
async fn names_in_use(context: &Context) -> io::Result<HashSet<String>> {
    let containers = context.runtime.containers(None).await.map_err(io::Error::other)?;
    let pods_dir = context.pods_dir.clone();
    let volumes = blocking(move || {
        let directories = pod_uids(&pods_dir).into_iter().map(|uid| PodDir::new(&pods_dir, &uid).image_volumes());
        let links = directories.flat_map(fs::read_dir).flatten().flatten();
        Ok(links.flat_map(|link| fs::read_link(link.path())).map(|id| id.display().to_string()).collect::<Vec<_>>())
    });
    let of_containers = containers.into_iter().flat_map(|container| [container.image, container.image_ref]);
    Ok(of_containers.chain(volumes.await?).collect())
}

fn node(context: &Context) -> ObjectRef {
    ObjectRef::new(&Resource::NODES, "", &context.config.name, &context.config.name)
}
