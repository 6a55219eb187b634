//! The rules for the three sorts of container.

use keelson_primitives::{JsonExt, names};

use super::probes::{self, PROBES};
use super::spec::Scope;
use super::{environment, is_sidecar, mounts, resources, security};
use crate::Field;
use crate::validation::{Ratchet, Seen};

/// When an image is pulled.
pub const PULL_POLICIES: &[&str] = &["Always", "IfNotPresent", "Never"];

/// Checks every container of a pod.
pub fn validate(spec: Field, scope: &Scope) {
    let (mut names, mut host_ports) = (Seen::new(), Seen::new());
    for container in spec.required("containers").items() {
        validate_common(container, scope);
        container.field("name").unique(&mut names);
        validate_host_ports(container, &mut host_ports);
        probes::validate(container, scope);
        validate_restart_rules(container, scope);
    }
    for container in spec.each("initContainers") {
        validate_common(container, scope);
        container.field("name").unless_empty().unique(&mut names);
        // Init containers run one at a time, so they may share a port.
        validate_host_ports(container, &mut Seen::new());
        validate_restart_rules(container, scope);
        if is_sidecar(&container) {
            probes::validate(container, scope);
        } else {
            for name in PROBES.into_iter().chain(["lifecycle"]) {
                container.optional(name).forbidden("may not be set for init containers without restartPolicy=Always");
            }
            for policy in container.each("resizePolicy").map(|policy| policy.field("restartPolicy")) {
                let rule = "must not be set to 'RestartContainer' for non-sidecar initContainers";
                policy.ratcheted(Ratchet::InitContainerResizeRestart).must(policy.str() != "RestartContainer", rule);
            }
        }
    }
    let mut ephemeral_names = Seen::new();
    for container in spec.each("ephemeralContainers") {
        validate_common(container, scope);
        let name = container.field("name").unique(&mut ephemeral_names);
        name.when(names.contains(name.str())).duplicate();
        let target = container.optional("targetContainerName");
        target.when(!names.contains(target.str())).not_found();
        validate_ephemeral(container);
    }
}

fn validate_common(container: Field, scope: &Scope) {
    container.required("name").dns_label();
    let image = container.required("image");
    image.when(scope.is_pod).must(image.str().trim() == image.str(), "must not have leading or trailing whitespace");
    container.field("imagePullPolicy").one_of(PULL_POLICIES);
    container.field("terminationMessagePolicy").one_of(&["File", "FallbackToLogsOnError"]);
    let mut port_names = Seen::new();
    for port in container.each("ports") {
        let name = port.optional("name");
        name.when(name.passes(|name| _ = name.format(names::port_name))).unique(&mut port_names);
        port.required("containerPort").port();
        port.optional("hostPort").port();
        port.field("protocol").protocol();
    }
    environment::validate(container);
    mounts::validate(container, scope);
    resources::validate_container(container, scope);
    container.optional("securityContext").check(|context| security::validate_container(context, scope.spec));
}

fn validate_host_ports<'a>(container: Field<'a>, taken: &mut Seen<(&'a str, &'a str, i64)>) {
    for port in container.each("ports").filter(|port| port.has("hostPort")) {
        let (protocol, address, number) = (port.str_at("protocol"), port.str_at("hostIP"), port.int_at("hostPort"));
        if !taken.insert((protocol, address, number)) {
            port.field("hostPort").holding(&format!("{protocol}/{address}/{number}").into()).duplicate();
        }
    }
}

fn validate_restart_rules(container: Field, scope: &Scope) {
    let rules = container.optional("restartPolicyRules");
    container
        .field("restartPolicy")
        .when(rules.is_live())
        .require_set("must specify restartPolicy when restart rules are used");
    container.optional("restartPolicy").one_of(&["Always", "Never", "OnFailure"]);
    let restart_all = scope.context.gates.enabled("RestartAllContainersOnContainerExits");
    for rule in rules.max_items(20).items() {
        rule.field("action").ratcheted(Ratchet::RestartAction).one_of(if restart_all {
            &["Restart", "RestartAllContainers"]
        } else {
            &["Restart"]
        });
        let codes = rule.field("exitCodes").require_set("must be specified");
        codes.field("operator").one_of(&["In", "NotIn"]);
        codes.optional("values").max_items(255);
    }
}

/// An ephemeral container gets no resources of its own, and nothing depends on its health.
fn validate_ephemeral(container: Field) {
    const RULE: &str = "cannot be set for an Ephemeral Container";
    container.field("resources").unless_empty().forbidden(RULE);
    for name in PROBES.into_iter().chain(["lifecycle", "ports", "resizePolicy", "restartPolicy", "restartPolicyRules"])
    {
        container.optional(name).forbidden(RULE);
    }
    for mount in container.each("volumeMounts") {
        mount.optional("subPath").forbidden(RULE);
        mount.optional("subPathExpr").forbidden(RULE);
    }
}
