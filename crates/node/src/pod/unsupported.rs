//! Everything in a pod's spec that this node cannot do yet. Such a pod does not start, and is told why.
//!
//! The lists name what is understood, so a field that a later API adds is refused too.

use serde_json::Value;

/// The node acts on these.
const POD: &str = "activeDeadlineSeconds affinity containers dnsConfig dnsPolicy enableServiceLinks \
    ephemeralContainers hostAliases hostIPC hostNetwork hostPID hostname hostnameOverride imagePullSecrets \
    initContainers nodeName nodeSelector os overhead readinessGates restartPolicy securityContext serviceAccountName \
    setHostnameAsFQDN subdomain terminationGracePeriodSeconds tolerations volumes";
/// These are for the scheduler or for admission, and ask nothing of a node.
const POD_FOR_OTHERS: &str = "automountServiceAccountToken preemptionPolicy priority priorityClassName schedulerName \
    schedulingGates schedulingGroup serviceAccount topologySpreadConstraints workloadRef";
/// The SELinux change policy has no label to apply, and Windows options never apply to Linux.
const POD_SECURITY: &str = "fsGroup fsGroupChangePolicy runAsGroup runAsNonRoot runAsUser seLinuxChangePolicy \
    supplementalGroups supplementalGroupsPolicy sysctls windowsOptions";
const CONTAINER: &str = "args command env envFrom image imagePullPolicy lifecycle livenessProbe name ports \
    readinessProbe resizePolicy resources restartPolicy restartPolicyRules securityContext startupProbe stdin \
    terminationMessagePath terminationMessagePolicy tty volumeMounts workingDir";
const CONTAINER_SECURITY: &str = "allowPrivilegeEscalation capabilities privileged procMount readOnlyRootFilesystem \
    runAsGroup runAsNonRoot runAsUser windowsOptions";
const VOLUME: &str = "configMap downwardAPI emptyDir ephemeral hostPath name persistentVolumeClaim projected secret";
const PROJECTION: &str = "configMap downwardAPI secret serviceAccountToken";
const MOUNT: &str = "mountPath mountPropagation name readOnly subPath subPathExpr";
const ENV_SOURCE: &str = "configMapKeyRef fieldRef resourceFieldRef secretKeyRef";
/// Those that upstream allows by default, since they cannot affect another pod.
const SAFE_SYSCTLS: &str = "kernel.shm_rmid_forced net.ipv4.ip_local_port_range net.ipv4.ip_local_reserved_ports \
    net.ipv4.ip_unprivileged_port_start net.ipv4.ping_group_range net.ipv4.tcp_fin_timeout \
    net.ipv4.tcp_keepalive_intvl net.ipv4.tcp_keepalive_probes net.ipv4.tcp_keepalive_time net.ipv4.tcp_rmem \
    net.ipv4.tcp_syncookies net.ipv4.tcp_wmem";

/// The fields of `spec`, outside its containers, that cannot be honoured.
pub fn in_pod(spec: &Value) -> Vec<String> {
    let mut found = Findings::default();
    found.unknown(spec, "spec", &[POD, POD_FOR_OTHERS]);
    found.unknown(&spec["securityContext"], "spec.securityContext", &[POD_SECURITY]);
    for (path, sysctl) in items(&spec["securityContext"], "spec.securityContext", "sysctls") {
        let name = sysctl["name"].as_str().unwrap_or_default().replace('/', ".");
        found.add_if(!lists(SAFE_SYSCTLS, &name), || format!("{path} ({name} is not a safe sysctl)"));
    }
    for (path, volume) in items(spec, "spec", "volumes") {
        found.unknown(volume, &path, &[VOLUME]);
        for (path, source) in items(&volume["projected"], &format!("{path}.projected"), "sources") {
            found.unknown(source, &path, &[PROJECTION]);
        }
        let (medium, limit) = (&volume["emptyDir"]["medium"], &volume["emptyDir"]["sizeLimit"]);
        found.add_if(!medium.is_null() && medium != "Memory", || format!("{path}.emptyDir.medium"));
        found.add_if(medium.is_null() && !limit.is_null() && limit != "0", || {
            format!("{path}.emptyDir.sizeLimit (except in memory)")
        });
    }
    found.0
}

/// The fields of the container at `path` that cannot be honoured.
pub fn in_container(container: &Value, path: &str) -> Vec<String> {
    let mut found = Findings::default();
    found.unknown(container, path, &[CONTAINER]);
    found.unknown(&container["securityContext"], &format!("{path}.securityContext"), &[CONTAINER_SECURITY]);
    let resources = &container["resources"];
    found.unknown(resources, &format!("{path}.resources"), &["limits requests"]);
    // A name with a slash is an extended resource, which is only counted.
    for name in resources["limits"].as_object().into_iter().flat_map(|limits| limits.keys()) {
        found.add_if(!lists("cpu memory", name) && !name.contains('/'), || format!("{path}.resources.limits.{name}"));
    }
    for (path, mount) in items(container, path, "volumeMounts") {
        found.unknown(mount, &path, &[MOUNT]);
    }
    for (path, variable) in items(container, path, "env") {
        found.unknown(&variable["valueFrom"], &format!("{path}.valueFrom"), &[ENV_SOURCE]);
    }
    for (path, rule) in items(container, path, "restartPolicyRules") {
        found.add_if(rule["action"] != "Restart", || format!("{path}.action"));
    }
    found.0
}

/// The message for a status and an event.
pub fn explain(fields: &[String]) -> String {
    format!("this node does not support {}", fields.join(", "))
}

#[derive(Default)]
struct Findings(Vec<String>);

impl Findings {
    fn unknown(&mut self, object: &Value, path: &str, known: &[&str]) {
        for (field, value) in object.as_object().into_iter().flatten() {
            let understood = known.iter().any(|names| lists(names, field)) || asks_nothing(field, value);
            self.add_if(!understood, || format!("{path}.{field}"));
        }
    }

    fn add_if(&mut self, unsupported: bool, describe: impl FnOnce() -> String) {
        self.0.extend(unsupported.then(describe));
    }
}

/// Whether a field that we do not act on is set to what happens anyway.
fn asks_nothing(field: &str, value: &Value) -> bool {
    match field {
        "hostUsers" => value == true,
        "shareProcessNamespace" => value == false,
        "appArmorProfile" | "seccompProfile" => value["type"] == "Unconfined",
        "recursiveReadOnly" => value == "Disabled" || value == "IfPossible",
        "resources" | "seLinuxOptions" => value.as_object().is_some_and(|fields| fields.is_empty()),
        _ => false,
    }
}

fn lists(names: &str, name: &str) -> bool {
    names.split(' ').any(|listed| listed == name)
}

/// The elements of the list `field` of `parent`, each with its path.
pub fn items<'a>(parent: &'a Value, path: &'a str, field: &'a str) -> impl Iterator<Item = (String, &'a Value)> {
    let elements = parent[field].as_array().into_iter().flatten().enumerate();
    elements.map(move |(i, element)| (format!("{path}.{field}[{i}]"), element))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn pod_fields_are_refused_by_path() {
        #[rustfmt::skip]
        let cases = [
            (json!({"hostUsers": true, "shareProcessNamespace": false, "priority": 1, "resources": {}}), vec![]),
            (json!({"hostUsers": false, "runtimeClassName": "kata"}), vec!["spec.hostUsers", "spec.runtimeClassName"]),
            (json!({"addedNextYear": 1}), vec!["spec.addedNextYear"]),
            (json!({"securityContext": {"seLinuxOptions": {"level": "s0"}}}), vec!["spec.securityContext.seLinuxOptions"]),
            (json!({"volumes": [{"emptyDir": {}}, {"gitRepo": {}}]}), vec!["spec.volumes[1].gitRepo"]),
            (json!({"volumes": [{"emptyDir": {"medium": "Memory", "sizeLimit": "1Mi"}}]}), vec![]),
            (json!({"volumes": [{"emptyDir": {"sizeLimit": "1Mi"}}]}), vec!["spec.volumes[0].emptyDir.sizeLimit (except in memory)"]),
            (json!({"volumes": [{"projected": {"sources": [{"podCertificate": {}}]}}]}), vec!["spec.volumes[0].projected.sources[0].podCertificate"]),
        ];
        for (spec, expected) in cases {
            assert_eq!(in_pod(&spec), expected, "{spec}");
        }
    }

    #[test]
    fn container_fields_are_refused_by_path() {
        #[rustfmt::skip]
        let cases = [
            (json!({"stdin": true, "stdinOnce": true}), vec!["c.stdinOnce"]),
            (json!({"resources": {"limits": {"cpu": "1", "a.io/b": "1", "hugepages-2Mi": "2Mi"}}}), vec!["c.resources.limits.hugepages-2Mi"]),
            (json!({"env": [{"valueFrom": {"fileKeyRef": {}}}]}), vec!["c.env[0].valueFrom.fileKeyRef"]),
            (json!({"volumeMounts": [{"recursiveReadOnly": "Enabled"}]}), vec!["c.volumeMounts[0].recursiveReadOnly"]),
        ];
        for (container, expected) in cases {
            assert_eq!(in_container(&container, "c"), expected, "{container}");
        }
    }
}
