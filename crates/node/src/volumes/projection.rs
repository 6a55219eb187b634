//! Works out the files of a projected volume from its sources, and notices when they may have changed.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use jiff::Timestamp;
use keelson_client::Resource;
use keelson_primitives::time;
use serde_json::{Value, json};

use super::atomic::{File, Payload};
use crate::context::Context;
use crate::objects::{Content, Data, Kind, Watched};
use crate::pod::Pod;
use crate::pod::volume::{Files, Projected, Source, Token};

const DEFAULT_MODE: u32 = 0o644;
const LONGEST_TOKEN_AGE: Duration = Duration::from_secs(24 * 3600);
const TOKEN_RETRY: Duration = Duration::from_secs(10);

/// The sources of one pod's projected volumes.
pub struct Projector<'a> {
    context: &'a Context,
    objects: HashMap<(Kind, String), Followed>,
    tokens: HashMap<Token, Issued>,
}

struct Issued {
    token: String,
    /// When to replace it.
    due: Timestamp,
    expiry: Timestamp,
}

struct Followed {
    content: Watched,
    _watch: Arc<Watched>,
}

impl<'a> Projector<'a> {
    pub fn new(context: &'a Context, pod: &Pod) -> Self {
        let sources = pod.spec.volumes.iter().flat_map(|volume| match &volume.source {
            Source::Projected(projected) => &projected.sources[..],
            _ => &[],
        });
        let objects =
            sources.filter_map(|source| Kind::either(&source.config_map, &source.secret)).map(|(kind, files)| {
                let watch = context.objects.watch(kind, &pod.metadata.namespace, &files.name);
                ((kind, files.name.clone()), Followed { content: (*watch).clone(), _watch: watch })
            });
        Self { context, objects: objects.collect(), tokens: HashMap::new() }
    }

    /// Call before reading the volumes. Two may share an object, so a change between the two reads must count as new.
    pub fn begin_round(&mut self) {
        self.objects.values_mut().for_each(|object| object.content.mark_unchanged());
    }

    pub async fn payload(&mut self, pod: &Pod, volume: &Projected) -> Result<Payload, String> {
        let mut payload = Payload::new();
        let security = &pod.spec.security_context;
        let group_bits = if security.fs_group.is_some() { 0o440 } else { 0 };
        let file = |content, mode: Option<u32>| File {
            content,
            mode: mode.or(volume.default_mode).unwrap_or(DEFAULT_MODE) | group_bits,
            owner: None,
        };
        for source in &volume.sources {
            if let Some((kind, files)) = Kind::either(&source.config_map, &source.secret) {
                let data = self.data(kind, &files.name).await;
                let selected = select(kind, files, data.as_deref())?.into_iter();
                payload.extend(selected.map(|(path, content, mode)| (path.to_owned(), file(content.to_vec(), mode))));
            }
            for item in source.downward_api.iter().flat_map(|files| &files.items) {
                let downward = self.context.downward(pod, &[]);
                let text = match (&item.field_ref, &item.resource_field_ref) {
                    (Some(field), _) => downward.field(field)?,
                    (_, Some(field)) => downward.resource(field, "")?,
                    _ => continue,
                };
                payload.insert(item.path.clone(), file(text.into(), item.mode));
            }
            if let Some(token) = &source.service_account_token {
                // Where it is known who will read the token, nobody else can.
                let owner = sole_user(pod);
                let mode = owner.or(security.fs_group).map(|_| 0o600);
                payload.insert(token.path.clone(), File { owner, ..file(self.token(pod, token).await?.into(), mode) });
            }
        }
        Ok(payload)
    }

    /// Waits until an object changes or, if `renew` is set, a token is due.
    pub async fn changed(&mut self, renew: bool) {
        let due = self.tokens.values().map(|issued| issued.due).min().filter(|_| renew);
        let wait = due.and_then(|due| Timestamp::now().duration_until(due).try_into().ok()).unwrap_or_default();
        let mut changes: FuturesUnordered<_> =
            self.objects.values_mut().map(|object| object.content.changed()).collect();
        tokio::select! {
            Some(Ok(())) = changes.next() => {}
            () = tokio::time::sleep(wait), if due.is_some() => {}
            else => std::future::pending().await,
        }
    }

    async fn data(&self, kind: Kind, name: &str) -> Option<Arc<Data>> {
        let mut content = self.objects.get(&(kind, name.to_owned()))?.content.clone();
        match &*content.wait_for(|content| !matches!(content, Content::Unknown)).await.ok()? {
            Content::Present(data) => Some(data.clone()),
            Content::Missing | Content::Unknown => None,
        }
    }

    async fn token(&mut self, pod: &Pod, wanted: &Token) -> Result<String, String> {
        let now = Timestamp::now();
        if let Some(issued) = self.tokens.get(wanted).filter(|issued| issued.due > now) {
            return Ok(issued.token.clone());
        }
        let issued = match self.request_token(pod, wanted).await {
            Ok((token, expiry)) => Issued { token, due: renewal_time(now, expiry), expiry },
            // One that is still good serves meanwhile, so that the volume's other files stay current.
            Err(error) => {
                let old = self.tokens.remove(wanted).filter(|old| old.expiry > now).ok_or(error)?;
                Issued { due: now + TOKEN_RETRY, ..old }
            }
        };
        let token = issued.token.clone();
        self.tokens.insert(wanted.clone(), issued);
        Ok(token)
    }

    async fn request_token(&self, pod: &Pod, wanted: &Token) -> Result<(String, Timestamp), String> {
        let meta = &pod.metadata;
        let request = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "TokenRequest", "spec": {
            "audiences": (!wanted.audience.is_empty()).then_some([&wanted.audience]),
            "expirationSeconds": wanted.expiration_seconds,
            "boundObjectRef": {"apiVersion": "v1", "kind": "Pod", "name": meta.name, "uid": meta.uid},
        }});
        let accounts = self.context.client.api(&Resource::SERVICE_ACCOUNTS, &meta.namespace).subresource("token");
        let reply =
            accounts.post(&pod.spec.service_account_name, &request).await.and_then(|reply| reply.json::<Value>());
        let status = &reply.map_err(|error| format!("failed to fetch token: {error}"))?["status"];
        let expiry = status["expirationTimestamp"].as_str().and_then(time::parse);
        let (token, expiry) = status["token"].as_str().zip(expiry).ok_or("failed to fetch token: none was issued")?;
        Ok((token.to_owned(), expiry))
    }
}

/// When to replace a token: with a fifth of its life left, and within a day.
fn renewal_time(now: Timestamp, expiry: Timestamp) -> Timestamp {
    let lifetime = Duration::try_from(now.duration_until(expiry)).unwrap_or_default();
    now + (lifetime / 5 * 4).clamp(Duration::from_secs(1), LONGEST_TOKEN_AGE)
}

/// A file's path, content and mode.
type Selected<'a> = (&'a str, &'a [u8], Option<u32>);

/// The keys of an object that a volume shows.
fn select<'a>(kind: Kind, files: &'a Files, data: Option<&'a Data>) -> Result<Vec<Selected<'a>>, String> {
    let Some(data) = data else {
        return if files.optional { Ok(Vec::new()) } else { Err(kind.not_found(&files.name)) };
    };
    if files.items.is_empty() {
        return Ok(data.values.iter().chain(&data.binary).map(|(key, value)| (&**key, &**value, None)).collect());
    }
    let found = files.items.iter().filter_map(|item| match data.values.get(&item.key).or(data.binary.get(&item.key)) {
        Some(value) => Some(Ok((&*item.path, &**value, item.mode))),
        None if files.optional => None,
        None if kind == Kind::Secret => Some(Err(format!("references non-existent secret key: {}", item.key))),
        None => Some(Err(format!("configmap references non-existent config key: {}", item.key))),
    });
    found.collect()
}

/// The user that all of the pod's containers are told to run as, if there is one.
fn sole_user(pod: &Pod) -> Option<u32> {
    let default = pod.spec.security_context.run_as_user;
    let mut users = pod.containers().map(|(_, container)| container.security_context.run_as_user.or(default));
    let first = users.next()?;
    first.filter(|_| users.all(|user| user == first))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_is_replaced_early_but_never_in_a_spin() {
        for (lifetime, expected) in [(600, 480), (1_000_000, 86_400), (-5, 1)] {
            let due = renewal_time(Timestamp::UNIX_EPOCH, Timestamp::from_second(lifetime).unwrap());
            assert_eq!(due.as_second(), expected);
        }
    }

    #[test]
    fn items_choose_keys_and_optional_forgives_their_absence() {
        let data = Data {
            values: [("a".into(), b"1".into())].into(),
            binary: [("b".into(), b"2".into())].into(),
            ..Data::default()
        };
        let items = json!([{"key": "b", "path": "dir/x", "mode": 256}, {"key": "absent", "path": "y"}]);
        let shown = |files: Value, data| {
            let files = serde_json::from_value(files).unwrap();
            let selected = select(Kind::Secret, &files, data)?;
            Ok::<_, String>(json!(selected))
        };
        assert_eq!(shown(json!({}), Some(&data)), Ok(json!([["a", [49], null], ["b", [50], null]])));
        assert_eq!(shown(json!({"items": items, "optional": true}), Some(&data)), Ok(json!([["dir/x", [50], 256]])));
        assert_eq!(
            shown(json!({"items": items}), Some(&data)),
            Err("references non-existent secret key: absent".into())
        );
        assert_eq!(shown(json!({"secretName": "s"}), None), Err("secret \"s\" not found".into()));
        assert_eq!(shown(json!({"optional": true}), None), Ok(json!([])));
    }
}
