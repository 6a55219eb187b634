//! Keeps the server's revocations in step with the ConfigMap that lists them.

use keelson_pki::{REVOCATIONS_NAME, REVOCATIONS_NAMESPACE, RevocationList, Revocations};
use keelson_primitives::JsonExt;
use keelson_store::Object;

use crate::registry::Registry;

/// A change is in force before its writer hears that it was stored.
pub fn follow(registry: &Registry) -> Revocations {
    let revocations = Revocations::default();
    let current = revocations.clone();
    registry.builtin("configmaps").collection.observe(move |old, new| {
        if new.or(old).is_some_and(|it| it.name() == REVOCATIONS_NAME && it.namespace() == REVOCATIONS_NAMESPACE) {
            current.replace(new.map(|config_map| list_in(config_map)).unwrap_or_default());
        }
    });
    revocations
}

fn list_in(config_map: &Object) -> RevocationList {
    let config_map = config_map.to_value();
    let entries = config_map.entries_at("data");
    RevocationList(
        entries.map(|(key, value)| (key.to_owned(), value.as_str().unwrap_or_default().to_owned())).collect(),
    )
}
