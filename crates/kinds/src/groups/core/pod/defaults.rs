//! The defaults of pods and pod templates.

use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use super::{CONTAINER_LISTS, resources};
use crate::defaults::{Defaults, sync_with_list};
use crate::groups::core::claim_spec;

const FILE_MODE: i64 = 0o644;

/// Fills in the defaults of a pod template.
pub fn default_template(template: &mut Value) {
    let spec = template.ensure("spec");
    spec.or_set_text("dnsPolicy", "ClusterFirst")
        .or_set_text("restartPolicy", "Always")
        .or_set_text("schedulerName", "default-scheduler")
        .or_set("securityContext", json!({}))
        .or_set("terminationGracePeriodSeconds", 30)
        .round_resources("overhead")
        .within("resources", default_requirements)
        .each("volumes", default_volume);
    for list in CONTAINER_LISTS {
        spec.each(list, default_container);
    }
    // `serviceAccount` is an old name for the same field.
    if spec.at("serviceAccountName") != spec.at("serviceAccount") {
        let name = spec.opt_at("serviceAccountName").unwrap_or(spec.at("serviceAccount")).clone();
        spec.set_at("serviceAccountName", name.clone());
        spec.set_at("serviceAccount", name);
    }
}

/// Fills in the defaults of a pod. Those that a template lacks would make every workload roll if it gained them.
pub fn default_pod(pod: &mut Value) {
    default_template(pod);
    let spec = pod.ensure("spec").or_set("enableServiceLinks", true);
    if spec.int_at("terminationGracePeriodSeconds") < 0 {
        spec.set_at("terminationGracePeriodSeconds", 1);
    }
    let host_network = spec.bool_at("hostNetwork");
    for list in ["containers", "initContainers"] {
        spec.each(list, |container| {
            container.within("resources", |requirements| resources::request_limits(requirements, |_| true));
            container.each("ports", |port| {
                if host_network && port.int_at("containerPort") != 0 {
                    port.or_set("hostPort", port.int_at("containerPort"));
                }
            });
        });
    }
    resources::default_pod_level(spec);
    for list in super::STATUS_LISTS {
        pod.within("status", |status| {
            status.each(list, |container| {
                container.round_resources("allocatedResources");
                container.round_resources("resources.limits").round_resources("resources.requests");
            });
        });
    }
    sync_with_list(pod, "status.podIP", "status.podIPs", "ip");
}

fn default_container(container: &mut Value) {
    if !container.has("imagePullPolicy") {
        container.set_at("imagePullPolicy", pull_policy(container.str_at("image")));
    }
    container
        .or_set_text("terminationMessagePath", "/dev/termination-log")
        .or_set_text("terminationMessagePolicy", "File")
        .within("resources", default_requirements)
        .each("ports", |port| _ = port.or_set_text("protocol", "TCP"))
        .each("env", |variable| _ = variable.within("valueFrom", default_value_source))
        .within("lifecycle.postStart", default_handler)
        .within("lifecycle.preStop", default_handler);
    for name in super::probes::PROBES {
        container.within(name, |probe| {
            default_handler(probe);
            probe
                .or_set("timeoutSeconds", 1)
                .or_set("periodSeconds", 10)
                .or_set("successThreshold", 1)
                .or_set("failureThreshold", 3);
        });
    }
}

fn default_requirements(requirements: &mut Value) {
    requirements.round_resources("limits").round_resources("requests");
}

fn default_handler(handler: &mut Value) {
    handler
        .within("httpGet", |get| _ = get.or_set_text("path", "/").or_set_text("scheme", "HTTP"))
        .within("grpc", |grpc| _ = grpc.or_set("service", ""));
}

fn default_value_source(source: &mut Value) {
    source
        .within("fieldRef", |reference| _ = reference.or_set_text("apiVersion", "v1"))
        .within("fileKeyRef", |reference| _ = reference.or_set("optional", false));
}

/// Fills in the defaults of the source in a pod's volume, or in the spec of a PersistentVolume.
pub fn default_volume(volume: &mut Value) {
    let sources = volume.ensure_object("");
    if sources.keys().all(|key| key == "name") {
        sources.insert("emptyDir".to_owned(), json!({}));
    }
    for (kind, source) in sources {
        match kind.as_str() {
            "configMap" | "secret" => source.or_set("defaultMode", FILE_MODE),
            "downwardAPI" => source.or_set("defaultMode", FILE_MODE).each("items", default_value_source),
            "projected" => source.or_set("defaultMode", FILE_MODE).each("sources", |projection| {
                projection
                    .each("downwardAPI.items", default_value_source)
                    .within("serviceAccountToken", |token| _ = token.or_set("expirationSeconds", 3600));
            }),
            "hostPath" => source.or_set("type", ""),
            "ephemeral" => source.within("volumeClaimTemplate.spec", claim_spec::default),
            "image" => source.or_set_text("pullPolicy", pull_policy(source.str_at("reference"))),
            "iscsi" => source.or_set_text("iscsiInterface", "default"),
            "rbd" => source
                .or_set_text("pool", "rbd")
                .or_set_text("user", "admin")
                .or_set_text("keyring", "/etc/ceph/keyring"),
            "scaleIO" => source.or_set_text("storageMode", "ThinProvisioned").or_set_text("fsType", "xfs"),
            "azureDisk" => source
                .or_set("cachingMode", "ReadWrite")
                .or_set("kind", "Shared")
                .or_set("fsType", "ext4")
                .or_set("readOnly", false),
            _ => source,
        };
    }
}

/// `Always` for a well-formed reference to `latest`, which is also what no tag and no digest means.
fn pull_policy(image: &str) -> &'static str {
    let (image, digest) = image.split_once('@').map_or((image, None), |(image, digest)| (image, Some(digest)));
    let (name, latest) = match image.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')) {
        Some((name, tag)) => (name, tag == "latest"),
        None => (image, digest.is_none()),
    };
    if latest && is_repository(name) && digest.is_none_or(is_digest) { "Always" } else { "IfNotPresent" }
}

fn is_repository(name: &str) -> bool {
    let is_host = |host: &str| host.contains(['.', ':']) || host == "localhost" || host.contains(char::is_uppercase);
    let (host, path) = name.split_once('/').filter(|(first, _)| is_host(first)).unwrap_or(("", name));
    let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let is_separator = |text: &str| matches!(text, "." | "_" | "__") || text.bytes().all(|byte| byte == b'-');
    let is_component =
        |part: &str| part.starts_with(plain) && part.ends_with(plain) && part.split(plain).all(is_separator);
    let is_image_id = name.len() == 64 && name.bytes().all(|byte| byte.is_ascii_hexdigit());
    // The limit on length applies once the default registry has been filled in.
    let implied = match (host, path.contains('/')) {
        ("", false) => "docker.io/library/",
        ("", true) => "docker.io/",
        _ => "",
    };
    host.chars().all(|c| c.is_ascii_alphanumeric() || ".-:[]".contains(c))
        && path.split('/').all(is_component)
        && !is_image_id
        && implied.len() + name.len() <= 255
}

fn is_digest(digest: &str) -> bool {
    digest.split_once(':').is_some_and(|(algorithm, hex)| {
        matches!((algorithm, hex.len()), ("sha256", 64) | ("sha384", 96) | ("sha512", 128))
            && hex.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_latest_is_always_pulled() {
        for image in ["nginx", "nginx:latest", "localhost:5000/a/b_c"] {
            assert_eq!(pull_policy(image), "Always", "{image}");
        }
        for image in ["nginx:1.27", "", "Nginx", "not valid", &format!("nginx@sha256:{}", "a".repeat(64))] {
            assert_eq!(pull_policy(image), "IfNotPresent", "{image}");
        }
    }
}
