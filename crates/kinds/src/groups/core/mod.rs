//! The core group, served at `/api/v1`.

mod claim_spec;
mod config;
mod endpoints;
mod event;
mod namespace;
mod node;
pub mod pod;
mod resource_list;
pub mod service;
mod service_account;

use crate::Resource;

const V1: (&str, &str) = ("", "v1");

pub const RESOURCES: &[Resource] = &[
    config::CONFIG_MAPS,
    endpoints::RESOURCE,
    event::RESOURCE,
    namespace::RESOURCE,
    node::RESOURCE,
    pod::RESOURCE,
    config::SECRETS,
    service_account::RESOURCE,
    service::RESOURCE,
];
