//! The runtime's images.

use keelson_plugins::cri;

use super::client::{Client, failed};
use super::config::image_spec;
use crate::api::RegistryAuth;
use crate::error::{Error, Result, fail};
use crate::image::Reference;
use crate::usage::{DiskUsage, ImageFilesystem};

impl Client {
    pub async fn image(&self, reference: &str) -> Result<Option<cri::Image>> {
        let request = cri::ImageRequest { image: Some(image_spec(&tagged(reference)?)) };
        Ok(self.call(cri::IMAGE_STATUS, request).await?.image)
    }

    pub async fn pull_image(&self, reference: &str, auth: Option<RegistryAuth>) -> Result<cri::Image> {
        let auth = auth.map(|auth| match auth {
            RegistryAuth::Basic { username, password } => cri::AuthConfig { username, password, ..Default::default() },
            RegistryAuth::Token(registry_token) => cri::AuthConfig { registry_token, ..Default::default() },
        });
        let request = cri::PullImageRequest { image: Some(image_spec(&tagged(reference)?)), auth };
        // A large image takes as long as it takes.
        let pulled = self.channel.call(cri::PULL_IMAGE, request, None).await.map_err(failed)?;
        let gone = || Error::Failed(format!("the runtime pulled {reference}, but does not have it"));
        self.image(&pulled.image_ref).await?.ok_or_else(gone)
    }

    pub async fn remove_image(&self, reference: &str) -> Result<()> {
        match self.image(reference).await? {
            None => Err(Error::NotFound(format!("image {reference}"))),
            Some(image) if image.pinned => fail!("the runtime has pinned the image {reference}"),
            Some(_) => {
                self.call(cri::REMOVE_IMAGE, cri::ImageRequest { image: Some(image_spec(&tagged(reference)?)) }).await
            }
        }
    }

    pub async fn image_filesystem(&self) -> Result<ImageFilesystem> {
        let Some(usage) = self.call(cri::IMAGE_FS_INFO, ()).await?.image_filesystems.into_iter().next() else {
            fail!("the runtime does not say where it keeps images");
        };
        Ok(ImageFilesystem { used: disk_usage(&usage), path: usage.fs_id.unwrap_or_default().mountpoint.into() })
    }
}

pub fn disk_usage(usage: &cri::FilesystemUsage) -> DiskUsage {
    let count = |count: &Option<cri::UInt64Value>| count.as_ref().map_or(0, |count| count.value);
    DiskUsage { bytes: count(&usage.used_bytes), inodes: count(&usage.inodes_used) }
}

/// Checks a name and gives it the default tag. Which registry a short name means is the runtime's to say.
fn tagged(reference: &str) -> Result<String> {
    let digits = reference.strip_prefix("sha256:").unwrap_or(reference);
    if digits.len() == 64 && digits.bytes().all(|digit| digit.is_ascii_hexdigit()) {
        return Ok(reference.into());
    }
    Reference::parse(reference)?;
    let has_version = reference.rsplit('/').next().is_some_and(|last| last.contains(':'));
    Ok(if has_version { reference.into() } else { format!("{reference}:latest") })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_missing_tag_is_added() {
        let id = "a".repeat(64);
        for (given, sent) in
            [("web", "web:latest"), ("r:5000/web", "r:5000/web:latest"), ("web:1", "web:1"), (&id, &id)]
        {
            assert_eq!(tagged(given).unwrap(), sent);
        }
        assert!(matches!(tagged("Not A Name"), Err(Error::InvalidImageName { .. })));
    }
}
