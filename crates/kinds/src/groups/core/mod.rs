//! The core group, served at `/api/v1`.

mod claim;
pub mod claim_spec;
mod component_status;
mod config;
mod endpoints;
pub mod event;
mod limit_range;
mod namespace;
mod node;
mod persistent_volume;
pub mod pod;
mod pod_template;
mod replication_controller;
pub mod resource_list;
mod resource_quota;
pub mod service;
mod service_account;
pub mod volume_spec;

use crate::Resource;

const V1: (&str, &str) = ("", "v1");

pub const RESOURCES: &[Resource] = &[
    pod::BINDINGS,
    component_status::RESOURCE,
    config::CONFIG_MAPS,
    endpoints::RESOURCE,
    event::RESOURCE,
    limit_range::RESOURCE,
    namespace::RESOURCE,
    node::RESOURCE,
    claim::RESOURCE,
    persistent_volume::RESOURCE,
    pod::RESOURCE,
    pod_template::RESOURCE,
    replication_controller::RESOURCE,
    resource_quota::RESOURCE,
    config::SECRETS,
    service_account::RESOURCE,
    service::RESOURCE,
];
