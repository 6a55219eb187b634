//! The kinds of volume that the node can set up.

use keelson_primitives::Quantity;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::spec::{FieldRef, PullPolicy, ResourceFieldRef, VolumeMount};

#[derive(Debug, Default, Deserialize)]
#[serde(from = "WrittenVolume")]
pub struct Volume {
    pub name: String,
    pub source: Source,
}

impl Volume {
    /// Whether no container may write to it, however it is mounted.
    pub fn is_read_only(&self) -> bool {
        matches!(self.source, Source::Projected(_) | Source::Image(_) | Source::Claim(Claim { read_only: true, .. }))
    }
}

impl VolumeMount {
    /// Whether the mounts below it are to be read-only too, where the runtime can do that.
    pub fn wants_recursion(&self) -> bool {
        self.read_only && matches!(&*self.recursive_read_only, "Enabled" | "IfPossible")
    }
}

#[derive(Debug, Default)]
pub enum Source {
    EmptyDir(EmptyDir),
    HostPath(HostPath),
    /// A persistent or generic ephemeral volume.
    Claim(Claim),
    /// Files made from API objects. A ConfigMap, Secret or downward API volume is a projection with one source.
    Projected(Projected),
    /// The files of an image, which the runtime mounts.
    Image(ImageVolume),
    /// The pod is refused, so nothing sets this up.
    #[default]
    Unsupported,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct EmptyDir {
    /// Empty for the node's disk, `Memory`, `HugePages` or `HugePages-SIZE`.
    pub medium: String,
    size_limit: Option<Quantity>,
}

impl EmptyDir {
    pub fn limit_bytes(&self) -> Option<i64> {
        self.size_limit.map(|size| size.value()).filter(|bytes| *bytes > 0)
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ImageVolume {
    pub reference: String,
    pub pull_policy: PullPolicy,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Claim {
    /// `None` for an ephemeral volume, whose claim is named after the pod and the volume.
    pub claim_name: Option<String>,
    pub read_only: bool,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct HostPath {
    pub path: String,
    #[serde(rename = "type")]
    pub kind: String,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Projected {
    pub default_mode: Option<u32>,
    pub sources: Vec<Projection>,
}

/// One source of files. At most one field is set.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Projection {
    pub config_map: Option<Files>,
    pub secret: Option<Files>,
    #[serde(rename = "downwardAPI")]
    pub downward_api: Option<Files>,
    pub service_account_token: Option<Token>,
}

/// Which files to make from a ConfigMap, a Secret or the pod itself.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Files {
    #[serde(alias = "secretName")]
    pub name: String,
    pub optional: bool,
    pub items: Vec<Item>,
    default_mode: Option<u32>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Item {
    pub path: String,
    pub mode: Option<u32>,
    pub key: String,
    pub field_ref: Option<FieldRef>,
    pub resource_field_ref: Option<ResourceFieldRef>,
}

#[derive(Debug, Default, Clone, PartialEq, Eq, Hash, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Token {
    pub path: String,
    pub audience: String,
    pub expiration_seconds: Option<u64>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WrittenVolume {
    name: String,
    empty_dir: Option<EmptyDir>,
    host_path: Option<HostPath>,
    persistent_volume_claim: Option<Claim>,
    ephemeral: Option<IgnoredAny>,
    projected: Option<Projected>,
    image: Option<ImageVolume>,
    #[serde(flatten)]
    single: Projection,
}

impl From<WrittenVolume> for Volume {
    fn from(written: WrittenVolume) -> Self {
        let WrittenVolume { name, empty_dir, host_path, persistent_volume_claim, ephemeral, projected, image, single } =
            written;
        let files = [&single.config_map, &single.secret, &single.downward_api].into_iter().flatten().next();
        let single =
            files.map(|files| files.default_mode).map(|default_mode| Projected { default_mode, sources: vec![single] });
        let source = (empty_dir.map(Source::EmptyDir))
            .or(host_path.map(Source::HostPath))
            .or(image.map(Source::Image))
            .or(persistent_volume_claim.or(ephemeral.map(|_| Claim::default())).map(Source::Claim))
            .or(projected.or(single).map(Source::Projected));
        Self { name, source: source.unwrap_or_default() }
    }
}
