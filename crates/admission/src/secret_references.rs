//! Finding the secrets that a pod refers to, and those among them that its service account does not list.

use keelson_primitives::JsonExt;
use serde_json::Value;

/// Whether the pod names any secret at all.
pub fn references_secrets(pod: &Value) -> bool {
    let in_volume = |volume: &Value| {
        let names_one = |source: &Value| {
            ["secretName", "secretRef.name", "nodePublishSecretRef.name"].iter().any(|it| source.has(it))
        };
        volume.entries_at("").any(|(_, source)| names_one(source))
            || volume.items_at("projected.sources").iter().any(|source| source.has("secret.name"))
    };
    let lists = ["spec.initContainers", "spec.containers", "spec.ephemeralContainers"];
    pod.items_at("spec.imagePullSecrets").iter().any(|secret| secret.has("name"))
        || pod.items_at("spec.volumes").iter().any(in_volume)
        || lists.iter().flat_map(|list| pod.items_at(list)).any(|container| environment(container).next().is_some())
}

/// Describes the first secret of a new pod that `account` does not list.
pub fn unlisted_in_pod(pod: &Value, account: &Value) -> Option<String> {
    let in_volumes =
        pod.items_at("spec.volumes").iter().filter_map(|volume| volume.opt_at("secret")).find_map(|source| {
            let secret = source.str_at("secretName");
            unlisted(account, "secrets", secret).map(|why| format!("volume with secret.secretName={why} secret"))
        });
    in_volumes
        .or_else(|| unlisted_in_containers(pod.items_at("spec.initContainers"), "init container", account))
        .or_else(|| unlisted_in_containers(pod.items_at("spec.containers"), "container", account))
        .or_else(|| {
            pod.items_at("spec.imagePullSecrets").iter().enumerate().find_map(|(i, secret)| {
                let why = unlisted(account, "imagePullSecrets", secret.str_at("name"))?;
                Some(format!("imagePullSecrets[{i}].name={why} imagePullSecret"))
            })
        })
}

/// Describes the first secret in the environment of `containers` that `account` does not list.
pub fn unlisted_in_containers(containers: &[Value], role: &str, account: &Value) -> Option<String> {
    containers.iter().find_map(|container| {
        environment(container).find_map(|(variable, secret)| {
            let why = unlisted(account, "secrets", secret)?;
            let place = variable.map_or("envFrom".to_owned(), |name| format!("envVar {name}"));
            Some(format!("{role} {} with {place} referencing secret.secretName={why} secret", container.str_at("name")))
        })
    })
}

/// The secrets in a container's environment, each with its variable unless it is taken whole.
fn environment(container: &Value) -> impl Iterator<Item = (Option<&str>, &str)> {
    let single = container.items_at("env").iter().filter_map(|variable| {
        Some((Some(variable.str_at("name")), variable.opt_at("valueFrom.secretKeyRef")?.str_at("name")))
    });
    let whole = container.items_at("envFrom").iter().filter_map(|source| source.opt_at("secretRef"));
    single.chain(whole.map(|secret| (None, secret.str_at("name"))))
}

fn unlisted(account: &Value, list: &str, secret: &str) -> Option<String> {
    let is_listed = account.items_at(list).iter().any(|listed| listed.str_at("name") == secret);
    (!is_listed).then(|| {
        format!("{secret:?} is not allowed because service account {} does not reference that", account.name())
    })
}
