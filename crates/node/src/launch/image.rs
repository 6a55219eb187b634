//! Gets a container's image onto the node, as its pull policy and its pod's pull secrets allow.

use std::time::Instant;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use keelson_runtime::{Error, Image, Reference, RegistryAuth};
use serde_json::Value;

use crate::context::Context;
use crate::objects::{Data, Kind};
use crate::pod::Pod;
use crate::pod::spec::PullPolicy;
use crate::pod::status::Waiting;

pub async fn ensure(context: &Context, pod: &Pod, index: usize) -> Result<Image, Waiting> {
    let (name, policy) = (&pod.container(index).image, pod.container(index).image_pull_policy);
    let note = |reason, message: String| context.recorder.normal(pod.container_reference(index), reason, message);
    let unreadable = |error: Error| match error {
        Error::InvalidImageName { .. } => Waiting::new("InvalidImageName", error.to_string()),
        _ => Waiting::new("ImageInspectError", format!("Failed to inspect image {name:?}: {error}")),
    };
    match (context.runtime.image(name).await.map_err(unreadable)?, policy) {
        (Some(image), PullPolicy::IfNotPresent | PullPolicy::Never) => {
            note("Pulled", format!("Container image {name:?} already present on machine"));
            return Ok(image);
        }
        (None, PullPolicy::Never) => {
            let message = format!("Container image {name:?} is not present with pull policy of Never");
            return Err(Waiting::new("ErrImageNeverPull", message));
        }
        _ => {}
    }
    let mut logins = logins(context, pod, &Reference::parse(name).map_err(unreadable)?.to_string()).await.into_iter();
    note("Pulling", format!("Pulling image {name:?}"));
    let began = Instant::now();
    loop {
        match context.runtime.pull_image(name, logins.next()).await {
            Ok(image) => {
                let (took, size) = (began.elapsed(), image.size_bytes);
                note("Pulled", format!("Successfully pulled image {name:?} in {took:.0?}. Image size: {size} bytes."));
                context.status_due.notify_one();
                return Ok(image);
            }
            Err(error) if logins.len() == 0 => return Err(Waiting::new("ErrImagePull", error.to_string())),
            Err(_) => {}
        }
    }
}

/// The credentials in the pod's pull secrets that apply to `image`, a full name; the most specific first.
async fn logins(context: &Context, pod: &Pod, image: &str) -> Vec<RegistryAuth> {
    let mut found = Vec::new();
    for secret in pod.spec.image_pull_secrets.iter().filter(|secret| !secret.name.is_empty()) {
        match context.objects.get(Kind::Secret, &pod.metadata.namespace, &secret.name).await {
            Ok(Some(data)) => found.extend(entries(&data).into_iter().filter(|(scope, _)| covers(scope, image))),
            _ => {
                let message = format!(
                    "Unable to retrieve some image pull secrets ({}); attempting to pull the image may not succeed.",
                    secret.name
                );
                context.recorder.warning(pod.reference(), "FailedToRetrieveImagePullSecret", message);
            }
        }
    }
    found.sort_by(|(a, _), (b, _)| b.cmp(a));
    found.into_iter().map(|(_, login)| login).collect()
}

/// Reads a Docker configuration, in its present or its older form, as scopes and their credentials.
fn entries(secret: &Data) -> Vec<(String, RegistryAuth)> {
    let parsed = |key| serde_json::from_slice::<Value>(secret.values.get(key)?).ok();
    let auths = parsed(".dockerconfigjson").map(|config| config["auths"].clone()).or_else(|| parsed(".dockercfg"));
    let login = |entry: &Value| {
        let text = |field| entry[field].as_str().filter(|text| !text.is_empty());
        let joined = text("auth").and_then(|auth| String::from_utf8(STANDARD.decode(auth).ok()?).ok());
        let pair =
            joined.as_deref().and_then(|joined| joined.split_once(':')).or(text("username").zip(text("password")));
        let basic = pair
            .map(|(username, password)| RegistryAuth::Basic { username: username.into(), password: password.into() });
        basic.or(text("registrytoken").map(|token| RegistryAuth::Token(token.to_owned())))
    };
    let entries = auths.iter().filter_map(Value::as_object).flatten();
    entries.filter_map(|(key, entry)| Some((scope(key), login(entry)?))).collect()
}

/// `HOST/PATH`, from a key that may be the URL of a registry's API.
fn scope(key: &str) -> String {
    let key = key.split_once("://").map_or(key, |(_, rest)| rest);
    let (host, path) = key.split_once('/').unwrap_or((key, ""));
    let host = if matches!(host, "index.docker.io" | "registry-1.docker.io") { "docker.io" } else { host };
    let path = match path.split_once('/').unwrap_or((path, "")) {
        ("v1" | "v2", rest) => rest,
        _ => path,
    };
    format!("{host}/{path}")
}

/// The ports must agree, `*` matches within one label of the host, and the path is a prefix.
fn covers(scope: &str, image: &str) -> bool {
    fn split(name: &str) -> (Vec<&str>, &str, &str) {
        let (authority, path) = name.split_once('/').unwrap_or((name, ""));
        let (host, port) = authority.rsplit_once(':').unwrap_or((authority, ""));
        (host.split('.').collect(), port, path)
    }
    let ((patterns, scope_port, prefix), (labels, port, path)) = (split(scope), split(image));
    let fits = |(pattern, label): (&&str, &&str)| match pattern.split_once('*') {
        Some((start, end)) => label.strip_prefix(start).is_some_and(|rest| rest.ends_with(end)),
        None => pattern == label,
    };
    patterns.len() == labels.len()
        && patterns.iter().zip(&labels).all(fits)
        && scope_port == port
        && path.starts_with(prefix)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_go_only_to_the_registry_that_they_name() {
        let cases = [
            ("https://index.docker.io/v1/", "docker.io/library/nginx:latest", true),
            ("reg.example:5000", "reg.example:5000/app:1", true),
            ("reg.example", "reg.example:5000/app:1", false),
            ("reg.example", "reg.example.other/app:1", false),
            ("*.example", "reg.example/app:1", true),
            ("*.example", "a.reg.example/app:1", false),
            ("reg.example/team/", "reg.example/team/app:1", true),
            ("reg.example/team/", "reg.example/other/app:1", false),
        ];
        for (key, image, expected) in cases {
            assert_eq!(covers(&scope(key), image), expected, "{key} {image}");
        }
    }

    #[test]
    fn both_forms_of_secret_are_read() {
        let forms = [
            (".dockerconfigjson", r#"{"auths": {"r": {"auth": "dTpwOnE="}}}"#),
            (".dockercfg", r#"{"r": {"username": "u", "password": "p:q"}}"#),
        ];
        for (key, text) in forms {
            let found = entries(&Data { values: [(key.into(), text.into())].into(), ..Data::default() });
            assert!(
                found == [("r/".into(), RegistryAuth::Basic { username: "u".into(), password: "p:q".into() })],
                "{key}"
            );
        }
    }
}
