//! Finds where the resources that quotas name are served.

use keelson_client::{Discovery, Error, Resource, Result};

use super::view::qualified;

/// The resource with this plural and group, if it is served and can be counted. A silent group is an error.
pub fn countable(discovery: &Discovery, name: &str) -> Result<Option<Resource>> {
    let group = name.split_once('.').map_or("", |(_, group)| group);
    let served = discovery.resources.iter().find(|served| qualified(&served.resource) == name);
    let failure = discovery.failures.iter().find(|(version, _)| Resource::group_of(version) == group);
    if let (None, Some((version, error))) = (served, failure) {
        return Err(Error::Request(format!("cannot discover {version}: {error}")));
    }
    let countable = served.filter(|it| it.resource.namespaced && it.allows(&["list", "watch", "delete"]));
    Ok(countable.map(|served| served.resource.clone()))
}
