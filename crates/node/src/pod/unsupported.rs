//! Everything in a pod's spec that this node cannot do yet. Such a pod does not start, and is told why.
//!
//! The lists name what is understood, so a field that a later API adds is refused too.

use serde_json::Value;

/// The node acts on these.
const POD: &str = "activeDeadlineSeconds affinity containers dnsConfig dnsPolicy enableServiceLinks \
    ephemeralContainers hostAliases hostIPC hostNetwork hostPID hostUsers hostname hostnameOverride imagePullSecrets \
    initContainers nodeName nodeSelector os overhead readinessGates resources restartPolicy runtimeClassName securityContext \
    serviceAccountName setHostnameAsFQDN shareProcessNamespace subdomain terminationGracePeriodSeconds tolerations volumes";
/// These are for the scheduler or for admission, and ask nothing of a node.
const POD_FOR_OTHERS: &str = "automountServiceAccountToken preemptionPolicy priority priorityClassName schedulerName \
    schedulingGates schedulingGroup serviceAccount topologySpreadConstraints workloadRef";
/// Windows options never apply to Linux.
const POD_SECURITY: &str = "appArmorProfile fsGroup fsGroupChangePolicy runAsGroup runAsNonRoot runAsUser \
    seLinuxChangePolicy seLinuxOptions seccompProfile supplementalGroups supplementalGroupsPolicy sysctls \
    windowsOptions";
const CONTAINER: &str = "args command env envFrom image imagePullPolicy lifecycle livenessProbe name ports \
    readinessProbe resizePolicy resources restartPolicy restartPolicyRules securityContext startupProbe stdin stdinOnce \
    targetContainerName terminationMessagePath terminationMessagePolicy tty volumeMounts workingDir";
const CONTAINER_SECURITY: &str = "allowPrivilegeEscalation appArmorProfile capabilities privileged procMount \
    readOnlyRootFilesystem runAsGroup runAsNonRoot runAsUser seLinuxOptions seccompProfile windowsOptions";
const RESOURCES: &str = "limits requests";
const VOLUME: &str =
    "configMap downwardAPI emptyDir ephemeral hostPath image name persistentVolumeClaim projected secret";
const PROJECTION: &str = "configMap downwardAPI secret serviceAccountToken";
const MOUNT: &str = "mountPath mountPropagation name readOnly recursiveReadOnly subPath subPathExpr";
const ENV_SOURCE: &str = "configMapKeyRef fieldRef fileKeyRef resourceFieldRef secretKeyRef";

/// The fields of `spec`, outside its containers, that cannot be honoured.
pub fn in_pod(spec: &Value) -> Vec<String> {
    let mut found = Findings::default();
    found.unknown(spec, "spec", &[POD, POD_FOR_OTHERS]);
    found.unknown(&spec["securityContext"], "spec.securityContext", &[POD_SECURITY]);
    found.unknown(&spec["resources"], "spec.resources", &[RESOURCES]);
    for (path, volume) in items(spec, "spec", "volumes") {
        found.unknown(volume, &path, &[VOLUME, "gitRepo"]);
        found.add_if(!volume["gitRepo"].is_null(), || {
            format!("{path}.gitRepo (clone the repository in an init container instead)")
        });
        for (path, source) in items(&volume["projected"], &format!("{path}.projected"), "sources") {
            found.unknown(source, &path, &[PROJECTION]);
        }
    }
    found.0
}

/// The fields of the container at `path` that cannot be honoured.
pub fn in_container(container: &Value, path: &str) -> Vec<String> {
    let mut found = Findings::default();
    found.unknown(container, path, &[CONTAINER]);
    found.unknown(&container["securityContext"], &format!("{path}.securityContext"), &[CONTAINER_SECURITY]);
    found.unknown(&container["resources"], &format!("{path}.resources"), &[RESOURCES]);
    for (path, mount) in items(container, path, "volumeMounts") {
        found.unknown(mount, &path, &[MOUNT]);
    }
    for (path, variable) in items(container, path, "env") {
        found.unknown(&variable["valueFrom"], &format!("{path}.valueFrom"), &[ENV_SOURCE]);
    }
    for (path, rule) in items(container, path, "restartPolicyRules") {
        found.add_if(rule["action"] != "Restart" && rule["action"] != "RestartAllContainers", || {
            format!("{path}.action")
        });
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
        for field in object.as_object().into_iter().flat_map(|fields| fields.keys()) {
            self.add_if(!known.iter().any(|names| lists(names, field)), || format!("{path}.{field}"));
        }
    }

    fn add_if(&mut self, unsupported: bool, describe: impl FnOnce() -> String) {
        self.0.extend(unsupported.then(describe));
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
            (json!({"resourceClaims": [{"name": "gpu"}], "runtimeClassName": "kata"}), vec!["spec.resourceClaims"]),
            (json!({"addedNextYear": 1}), vec!["spec.addedNextYear"]),
            (json!({"volumes": [{"emptyDir": {}}, {"gitRepo": {}}]}), vec!["spec.volumes[1].gitRepo (clone the repository in an init container instead)"]),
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
            (json!({"stdinOnce": true, "volumeDevices": [{}]}), vec!["c.volumeDevices"]),
            (json!({"resources": {"limits": {}, "claims": [{}]}}), vec!["c.resources.claims"]),
            (json!({"env": [{"valueFrom": {"laterRef": {}}}]}), vec!["c.env[0].valueFrom.laterRef"]),
        ];
        for (container, expected) in cases {
            assert_eq!(in_container(&container, "c"), expected, "{container}");
        }
    }
}
