//! Certificates, keys and kubeconfig files.

mod authority;
mod cluster;
mod error;
mod files;
mod kubeconfig;
mod tls;
mod unverified;

pub use authority::{Authority, Identity};
pub use cluster::ClusterPki;
pub use error::PkiError;
pub use files::write_private;
pub use kubeconfig::{Credentials, Kubeconfig};
pub use tls::{ClientVerifier, Subject, client_config, server_config};
pub use unverified::{unverified_client_config, unverified_client_config_as};
