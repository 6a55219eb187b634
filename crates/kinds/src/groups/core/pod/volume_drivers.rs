//! The rules for volume sources that name outside storage.

use keelson_primitives::{JsonExt, names};

use crate::Field;

const HOST_PATH_TYPES: &[&str] =
    &["", "BlockDevice", "CharDevice", "Directory", "DirectoryOrCreate", "File", "FileOrCreate", "Socket"];

/// Checks the source of this kind in a volume.
pub fn validate(kind: &str, source: Field, volume: Field) {
    let source = if kind == "gcePersistentDisk" { source.renamed("persistentDisk") } else { source };
    required_fields(kind).iter().for_each(|name| _ = source.required(name));
    match kind {
        "hostPath" => {
            let has_path = source.required("path").no_backsteps().is_live();
            source.optional("type").when(has_path).one_of(HOST_PATH_TYPES);
        }
        "gitRepo" => _ = source.optional("directory").descending_path(),
        "gcePersistentDisk" | "awsElasticBlockStore" => _ = source.optional("partition").range(1..=255),
        "nfs" => _ = source.field("path").must(source.str_at("path").starts_with('/'), "must be an absolute path"),
        "iscsi" => validate_iscsi(source, volume.field("name")),
        "fc" => validate_fibre_channel(source),
        "flocker" => validate_flocker(source),
        "quobyte" => validate_quobyte(source),
        "azureDisk" => validate_azure_disk(source),
        "cinder" => _ = source.optional("secretRef").required("name"),
        "storageos" => {
            source.optional("volumeName").dns_label();
            source.optional("volumeNamespace").dns_label();
            source.optional("secretRef").required("name");
        }
        "flexVolume" => {
            for (key, option) in source.optional("options").entries() {
                let domain = format!(".{}", key.split('/').next().unwrap_or(key).to_lowercase());
                let reserved = domain.ends_with(".kubernetes.io") || domain.ends_with(".k8s.io");
                option.when(reserved).invalid_value(key, "kubernetes.io and k8s.io namespaces are reserved");
            }
        }
        "csi" => {
            let driver = source.field("driver").max_bytes(63);
            driver.format(|name| names::dns_subdomain(&name.to_lowercase()));
            source.optional("nodePublishSecretRef").required("name").reported_at(source.field("name")).dns_subdomain();
        }
        _ => {}
    }
}

fn required_fields(kind: &str) -> &'static [&'static str] {
    match kind {
        "awsElasticBlockStore" | "cinder" | "portworxVolume" => &["volumeID"],
        "azureDisk" => &["diskName", "diskURI"],
        "azureFile" => &["secretName", "shareName"],
        "cephfs" => &["monitors"],
        "csi" | "flexVolume" => &["driver"],
        "gcePersistentDisk" => &["pdName"],
        "gitRepo" => &["repository"],
        "glusterfs" => &["endpoints", "path"],
        "iscsi" => &["targetPortal", "iqn"],
        "nfs" => &["server", "path"],
        "photonPersistentDisk" => &["pdID"],
        "quobyte" => &["registry", "volume"],
        "rbd" => &["monitors", "image"],
        "scaleIO" => &["gateway", "system", "volumeName"],
        "storageos" => &["volumeName"],
        "vsphereVolume" => &["volumePath"],
        _ => &[],
    }
}

fn validate_iscsi(source: Field, volume_name: Field) {
    for name in [source.field("iqn").unless_empty(), source.optional("initiatorName").renamed("initiatorname")] {
        name.must(is_iscsi_name(name.str()), "must be valid format starting with iqn, eui, or naa");
    }
    source.field("lun").range(0..=255);
    if source.bool_at("chapAuthDiscovery") || source.bool_at("chapAuthSession") {
        source.field("secretRef").require_set("");
    }
    let fits = !source.has("initiatorName") || volume_name.len() + source.str_at("targetPortal").len() < 64;
    volume_name.must(fits, "with an `initiatorName`, <volume name>:<targetPortal> must be under 64 characters");
}

/// `iqn.YYYY-MM.domain:name`, or `eui.` or `naa.` and an identifier.
fn is_iscsi_name(name: &str) -> bool {
    let is_identifier = |text: &str, length| text.len() == length && text.bytes().all(|b| b.is_ascii_alphanumeric());
    let is_qualified = |text: &str| {
        let (date, rest) = text.split_once('.')?;
        let (domain, target) = rest.split_once(':')?;
        let dated = date.len() == 7
            && date.bytes().enumerate().all(|(i, b)| if i == 4 { b == b'-' } else { b.is_ascii_digit() });
        let named = !domain.is_empty() && domain.chars().all(|c| c.is_ascii_alphanumeric() || c == '-' || c == '.');
        Some(
            dated
                && named
                && !target.is_empty()
                && !target.contains(|c: char| ",;*&$|".contains(c) || c.is_whitespace()),
        )
    };
    match name.split_once('.') {
        Some(("iqn", rest)) => is_qualified(rest) == Some(true),
        Some(("eui", rest)) => is_identifier(rest, 16),
        Some(("naa", rest)) => is_identifier(rest, 32),
        _ => false,
    }
}

fn validate_fibre_channel(source: Field) {
    let targets = source.field("targetWWNs");
    if targets.is_empty() {
        targets.when(!source.has("wwids")).missing("must specify either targetWWNs or wwids, but not both");
    } else {
        targets.must(!source.has("wwids"), "targetWWNs and wwids can not be specified simultaneously");
        source.field("lun").require_set("lun is required if targetWWNs is specified").range(0..=255);
    }
}

fn validate_flocker(source: Field) {
    source.require("one of datasetName and datasetUUID is required");
    source.must(source.len() < 2, "datasetName and datasetUUID can not be specified simultaneously");
    source.optional("datasetName").must(!source.str_at("datasetName").contains('/'), "must not contain '/'");
}

fn validate_quobyte(source: Field) {
    let registry = source.field("registry").unless_empty();
    if registry.is_live() && source.str_at("tenant").len() > 64 {
        return source.field("tenant").missing("must be a UUID and may not exceed a length of 64 characters");
    }
    let has_port =
        |pair: &str| pair.rsplit_once(':').is_some_and(|(host, _)| !host.contains(':') || host.ends_with(']'));
    registry.must(
        registry.str().split(',').all(has_port),
        "must be a host:port pair or multiple pairs separated by commas",
    );
}

fn validate_azure_disk(source: Field) {
    source.optional("cachingMode").one_of(&["None", "ReadOnly", "ReadWrite"]);
    let (prefix, form) = match source.optional("kind").one_of(&["Dedicated", "Managed", "Shared"]).str() {
        "Managed" => (
            "/subscriptions/",
            "/subscriptions/{sub-id}/resourcegroups/{group-name}/providers/microsoft.compute/disks/{disk-id}",
        ),
        _ => ("https://", "https://{account-name}.blob.core.windows.net/{container-name}/{disk-name}.vhd"),
    };
    source.field("diskURI").when(!source.str_at("diskURI").starts_with(prefix)).not_supported(&[form]);
}
