//! The one HTTP client for everything that the server calls out to: webhooks, extension servers and OpenID issuers.
//!
//! It follows no redirect, uses no proxy, and dials only what `guard` allows.

mod cache;
mod client;
mod connector;
mod endpoint;
pub(crate) mod guard;
mod kubeconfig;
mod retry;
mod services;
#[cfg(test)]
pub(crate) mod testing;
#[cfg(test)]
mod tests;
mod trust;

pub use cache::{ExpiringCache, digest};
pub use client::{Client, Error};
pub use endpoint::{Credential, Endpoint, Locate, Place, SetupError};
pub use retry::Backoff;
pub use services::Services;
pub use trust::Trust;
