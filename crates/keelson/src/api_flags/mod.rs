//! The flags that only an API server has, under kube-apiserver's names.

pub mod admission;
mod aggregation;
pub mod audit;
pub mod authentication;
mod authorization;
pub mod encryption;
mod limits;
pub mod oidc;

use anyhow::Result;
use clap::Args;
use keelson_apiserver::Options;

#[derive(Args, Default)]
pub struct ApiFlags {
    #[command(flatten)]
    pub encryption: encryption::EncryptionFlags,
    #[command(flatten)]
    pub authentication: authentication::AuthenticationFlags,
    #[command(flatten)]
    pub oidc: oidc::OidcFlags,
    #[command(flatten)]
    pub admission: admission::AdmissionFlags,
    #[command(flatten)]
    pub aggregation: aggregation::AggregationFlags,
    #[command(flatten)]
    pub audit: audit::AuditFlags,
    #[command(flatten)]
    pub limits: limits::LimitFlags,
    #[command(flatten)]
    pub authorization: authorization::AuthorizationFlags,
}

impl ApiFlags {
    pub fn options(&self) -> Result<Options> {
        Ok(Options {
            authentication: self.authentication.settings()?,
            oidc: self.oidc.settings()?,
            authorization: self.authorization.settings()?,
            admission: self.admission.settings()?,
            audit: self.audit.settings()?,
            limits: self.limits.settings()?,
            ..Options::default()
        })
    }
}
