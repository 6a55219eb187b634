//! The `storage.k8s.io` group.

mod attachment;
mod capacity;
mod classes;
mod csi_driver;
mod csi_node;

use keelson_primitives::JsonExt;

use crate::{Field, Resource};

const V1: (&str, &str) = ("storage.k8s.io", "v1");
const MAP_MAX_BYTES: usize = 256 * 1024;

pub const RESOURCES: &[Resource] = &[
    csi_driver::RESOURCE,
    csi_node::RESOURCE,
    capacity::RESOURCE,
    classes::STORAGE_CLASSES,
    attachment::RESOURCE,
    classes::ATTRIBUTES_CLASSES,
];

/// Bounds a map of strings that is passed to or from a driver.
fn validate_map_size(map: Field) {
    let bytes: usize = map.entries_at("").map(|(key, value)| key.len() + value.str_at("").len()).sum();
    map.when(bytes > MAP_MAX_BYTES).too_long(MAP_MAX_BYTES);
}
