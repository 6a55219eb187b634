//! `keelson image`: the node's image store.

use anyhow::{Result, ensure};
use keelson_runtime::{Image, ImageStore};

use crate::cli::ImageAction;
use crate::data_dir::{DataDir, is_root};
use crate::output::{say, table};

pub fn run(data_dir: &DataDir, action: ImageAction) -> Result<()> {
    ensure!(is_root(), "images belong to the node, which needs root; run this with sudo");
    let is_import = matches!(action, ImageAction::Import { .. });
    ensure!(is_import || data_dir.is_marked()?, "there is no cluster in {data_dir}; is --data-dir right?");
    let store = ImageStore::open(data_dir.claim()?.path())?;
    match action {
        ImageAction::Import { files } => {
            for file in files {
                for image in store.import(&file)? {
                    say!("Imported {}", names(&image).join(", "));
                }
            }
        }
        ImageAction::List => table(["IMAGE", "ID", "SIZE"], store.list()?.iter().flat_map(rows)),
        ImageAction::Remove { references } => {
            for reference in references {
                store.remove(&reference)?;
                say!("Removed {reference}");
            }
        }
    }
    Ok(())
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
