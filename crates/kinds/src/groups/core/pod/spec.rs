//! The rules for a pod's spec as a whole.

use keelson_primitives::{JsonExt, names};
use serde_json::Value;

use super::{all_containers, annotations, containers, resources, scheduling, security, volumes};
use crate::validation::metadata::{validate_annotations, validate_labels};
use crate::validation::{Ratchet, Seen};
use crate::{Context, Field};

/// What the rules for a container need to know about its pod.
pub struct Scope<'a> {
    pub spec: &'a Value,
    /// False for a template.
    pub is_pod: bool,
    /// The names of the valid volumes.
    pub volumes: Seen<&'a str>,
    /// The names of the resource claims.
    pub claims: Seen<&'a str>,
    pub context: Context<'a>,
}

/// Checks a pod template.
pub fn validate_template(template: Field, context: Context) {
    // Upstream leaves `metadata` out of these paths.
    let metadata = template.field("metadata").reported_at(template);
    metadata.optional("labels").check(validate_labels);
    let spec = template.field("spec");
    annotations::validate(metadata.optional("annotations").check(validate_annotations), spec, context);
    validate_spec(spec, None, context);
    annotations::validate_agreement_with_fields(template);
    spec.optional("ephemeralContainers").forbidden("ephemeral containers not allowed in pod template");
}

/// Checks what must hold of a pod at any time.
pub fn validate_pod(pod: Field, context: Context) {
    let spec = pod.field("spec");
    annotations::validate(pod.optional("metadata.annotations"), spec, context);
    if spec.has("resourceClaims") && annotations::is_mirror(&pod) {
        pod.key("").forbidden("static pods do not support resource claims");
    }
    validate_spec(spec, Some(pod.value.name()), context);
    if !spec.has("serviceAccountName") {
        for projection in spec.each("volumes").flat_map(|volume| volume.each("projected.sources")) {
            projection
                .optional("serviceAccountToken")
                .forbidden("must not be specified when serviceAccountName is not set");
        }
    }
}

/// Checks a pod that is being created.
pub fn validate_new_pod(pod: Field, context: Context) {
    validate_pod(pod, context);
    annotations::validate_agreement_with_fields(pod);
    let spec = pod.field("spec");
    spec.optional("ephemeralContainers")
        .forbidden("cannot be set on create; use the ephemeralcontainers updates instead");
    spec.optional("nodeName")
        .when(spec.has("schedulingGates"))
        .forbidden("cannot be set until all schedulingGates have been cleared");
}

/// `pod_name` is `None` for a template.
fn validate_spec(spec: Field, pod_name: Option<&str>, context: Context) {
    let scope = Scope {
        spec: spec.value,
        is_pod: pod_name.is_some(),
        volumes: volumes::validate(spec, pod_name),
        claims: spec.value.items_at("resourceClaims").iter().map(|claim| claim.str_at("name")).collect(),
        context,
    };
    resources::validate_claims(spec);
    containers::validate(spec, &scope);
    resources::validate_pod_level(spec);
    security::validate_pod(spec, context.gates);
    scheduling::validate(spec, context.gates);
    validate_network(spec, &scope);

    spec.field("restartPolicy").one_of(&["Always", "OnFailure", "Never"]);
    spec.optional("activeDeadlineSeconds").range(1..=i32::MAX.into());
    for name in ["serviceAccountName", "nodeName", "priorityClassName", "runtimeClassName"] {
        spec.optional(name).dns_subdomain();
    }
    for gate in spec.each("readinessGates") {
        gate.field("conditionType").qualified_name();
    }
}

fn validate_network(spec: Field, scope: &Scope) {
    spec.optional("hostname").dns_label();
    spec.optional("subdomain").dns_label();
    if let Some(hostname) = spec.child("hostnameOverride") {
        hostname.max_bytes(64).dns_subdomain();
        hostname
            .when(spec.bool_at("setHostnameAsFQDN"))
            .forbidden("may not be specified when setHostnameAsFQDN is true");
        hostname.when(spec.bool_at("hostNetwork")).forbidden("may not be specified when hostNetwork is true");
    }
    for alias in spec.each("hostAliases") {
        alias.field("ip").legacy_ip(scope.context);
        alias.each("hostnames").for_each(|hostname| _ = hostname.dns_subdomain());
    }
    if spec.bool_at("hostNetwork") {
        for port in spec.each("containers").flat_map(|container| container.each("ports")) {
            let host_port = port.field("hostPort").when(scope.is_pod || port.has("hostPort"));
            host_port.must(
                host_port.int() == port.int_at("containerPort"),
                "must match `containerPort` when `hostNetwork` is true",
            );
        }
    }
    validate_dns(spec, scope.context);
    if spec.at("hostUsers") == false {
        validate_user_namespace(spec, scope.context);
    }
}

fn validate_user_namespace(spec: Field, context: Context) {
    const RULE: &str = "when `hostUsers` is false";
    spec.optional("hostNetwork")
        .ratcheted(Ratchet::UserNamespaceHostNetwork)
        .when(!context.gates.enabled("UserNamespacesHostNetworkSupport"))
        .forbidden(RULE);
    spec.optional("hostPID").renamed("HostPID").forbidden(RULE);
    spec.optional("hostIPC").renamed("HostIPC").forbidden(RULE);
    all_containers(spec).for_each(|container| {
        container.optional("volumeDevices").ratcheted(Ratchet::UserNamespaceDevices).forbidden(RULE)
    });
}

fn validate_dns(spec: Field, context: Context) {
    let policy = spec.field("dnsPolicy").one_of(&["ClusterFirstWithHostNet", "ClusterFirst", "Default", "None"]);
    let config = spec.field("dnsConfig");
    if policy.str() == "None" {
        let servers = config.require_set("must provide `dnsConfig` when `dnsPolicy` is None").field("nameservers");
        if servers.require("must provide at least one DNS nameserver when `dnsPolicy` is None").is_empty() {
            return;
        }
    }
    let servers = config.optional("nameservers");
    servers.must(servers.len() <= 3, "must not have more than 3 nameservers");
    servers.items().for_each(|server| _ = server.legacy_ip(context));
    let searches = config.optional("searches");
    searches.must(searches.len() <= 32, "must not have more than 32 search paths");
    let with_spaces: usize = searches.strings_at("").map(|search| search.len() + 1).sum();
    searches
        .must(with_spaces <= 2048 + 1, "must not have more than 2048 characters (including spaces) in the search list");
    for search in searches.items().filter(|search| search.str() != ".") {
        search
            .text_format(search.str().strip_suffix('.').unwrap_or(search.str()), names::dns_subdomain_with_underscore);
    }
    for option in config.each("options") {
        option.when(!option.has("name")).missing("must not be empty");
    }
}
