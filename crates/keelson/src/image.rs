//! `keelson image`: the node's image store.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use keelson_runtime::{Cri, Image, ImageStore, Runtime};

use crate::cli::ImageAction;
use crate::data_dir::{DataDir, is_root};
use crate::output::{say, table};

pub fn run(data_dir: &DataDir, action: ImageAction) -> Result<()> {
    ensure!(is_root(), "images belong to the node, which needs root; run this with sudo");
    let is_import = matches!(action, ImageAction::Import { .. });
    ensure!(is_import || data_dir.is_marked()?, "there is no cluster in {data_dir}; is --data-dir right?");
    if let Some(socket) = Cri::socket_of(data_dir.path())? {
        return crate::async_runtime(tokio::runtime::Builder::new_current_thread())?
            .block_on(on_cri(data_dir, &socket, action));
    }
    let store = ImageStore::open(data_dir.claim()?.path())?;
    match action {
        ImageAction::Import { files } => {
            for file in files {
                for image in store.import(&file)? {
                    say!("Imported {}", names(&image).join(", "));
                }
            }
        }
        ImageAction::List => list(&store.list()?),
        ImageAction::Remove { references } => {
            for reference in references {
                store.remove(&reference)?;
                say!("Removed {reference}");
            }
        }
    }
    Ok(())
}

/// The same for a node whose images a CRI runtime keeps.
async fn on_cri(data_dir: &DataDir, socket: &Path, action: ImageAction) -> Result<()> {
    let connect = async || Cri::reopen(data_dir.path()).await?.context("the node has just left its runtime; try again");
    match action {
        ImageAction::Import { .. } => bail!(
            "this node keeps its images in the runtime at {}, and CRI has no import; use that runtime's own tool, \
             such as `ctr -n k8s.io images import`",
            socket.display()
        ),
        ImageAction::List => list(&connect().await?.images().await?),
        ImageAction::Remove { references } => {
            let runtime = connect().await?;
            for reference in references {
                ensure!(runtime.image(&reference).await?.is_some(), "image {reference} not found");
                runtime.remove_image(&reference).await?;
                say!("Removed {reference}");
            }
        }
    }
    Ok(())
}

fn list(images: &[Image]) {
    table(["IMAGE", "ID", "SIZE"], images.iter().flat_map(rows));
}

/// The most readable way to refer to an image.
fn names(image: &Image) -> &[String] {
    [&image.tags, &image.digests]
        .into_iter()
        .find(|names| !names.is_empty())
        .map_or(std::slice::from_ref(&image.id), Vec::as_slice)
}

fn rows(image: &Image) -> impl Iterator<Item = [String; 3]> {
    let short_id: String = image.id.trim_start_matches("sha256:").chars().take(12).collect();
    let size = format!("{:.1} MB", image.size_bytes as f64 / 1e6);
    names(image).iter().map(move |name| [name.clone(), short_id.clone(), size.clone()])
}
