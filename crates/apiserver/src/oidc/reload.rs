//! Follows the configuration file. A version that is invalid, or whose new issuers do not answer, changes nothing.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::RwLock;

use super::Configuration;
use super::issuer::Issuers;
use crate::FileChanges;

/// How soon to look again while an issuer does not answer, or the file cannot be watched.
const RETRY: Duration = Duration::from_secs(5);

enum Refusal {
    /// Only another change to the file can help.
    Invalid(String),
    Unreachable(String),
}

pub async fn run(mut active: Configuration, reserved: Vec<String>, issuers: Arc<RwLock<Arc<Issuers>>>) {
    let Some(file) = active.file.clone() else { return };
    let mut last_fault = None;
    let mut changes: Option<FileChanges> = None;
    loop {
        changes = changes.or_else(|| FileChanges::watch(std::slice::from_ref(&file)).ok());
        let outcome = apply(&file, &mut active, &reserved, &issuers).await;
        let must_retry = changes.is_none() || matches!(outcome, Err(Refusal::Unreachable(_)));
        let fault = outcome.err().map(|(Refusal::Invalid(fault) | Refusal::Unreachable(fault))| fault);
        if let Some(fault) = fault.as_ref().filter(|_| fault != last_fault) {
            tracing::warn!("keeping the previous authentication configuration: {fault}");
        }
        last_fault = fault;
        let is_broken = tokio::select! {
            Some(changed) = async { Some(changes.as_mut()?.next().await) } => changed.is_err(),
            () = tokio::time::sleep(RETRY), if must_retry => false,
        };
        if is_broken {
            changes = None;
        }
    }
}

async fn apply(
    file: &Path,
    active: &mut Configuration,
    reserved: &[String],
    issuers: &RwLock<Arc<Issuers>>,
) -> Result<(), Refusal> {
    let next = Configuration::from_file(file).map_err(|error| Refusal::Invalid(error.to_string()))?;
    if next.document == active.document {
        return Ok(());
    }
    if next.anonymous != active.anonymous {
        return Err(Refusal::Invalid(format!("{}: a change to `anonymous` needs a restart", file.display())));
    }
    let compiled = next.compile(reserved).map_err(|error| Refusal::Invalid(error.to_string()))?;
    let previous = issuers.read().clone();
    let candidate = Issuers::new(compiled, Some(&previous));
    // A mistyped URL or authority would otherwise lock out everyone, whoever could mend it included.
    candidate.reach_added().await.map_err(Refusal::Unreachable)?;
    *issuers.write() = Arc::new(candidate);
    *active = next;
    tracing::info!("reloaded the authentication configuration in {}", file.display());
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::oidc::tests::{Signer, TestIssuer, write_configuration};
    use crate::outbound::testing::{Remote, reply};

    #[tokio::test]
    async fn a_version_that_would_lock_users_out_is_refused() {
        let (issuer, broken) = (TestIssuer::start().await, Remote::start(|_| reply(503, "")).await);
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("authentication.yaml");
        write_configuration(&file, json!({"jwt": [issuer.entry()]}));
        let mut active = Configuration::from_file(&file).unwrap();
        let issuers = RwLock::new(Arc::new(Issuers::new(active.compile(&[]).unwrap(), None)));

        let mut unreachable = issuer.entry();
        unreachable["issuer"] =
            json!({"url": broken.url, "certificateAuthority": broken.certificate, "audiences": ["a"]});
        let cases = [
            (json!({"jwt": [{}]}), false),
            (json!({"anonymous": {"enabled": true}}), false),
            (json!({"jwt": [unreachable]}), true),
        ];
        for (document, is_retried) in cases {
            write_configuration(&file, document);
            let refusal = apply(&file, &mut active, &[], &issuers).await.err().unwrap();
            assert_eq!(matches!(refusal, Refusal::Unreachable(_)), is_retried);
        }
        let signer = Signer::elliptic("ES256", "one");
        issuer.publish(&[&signer]);
        let kept = issuers.read().clone();
        assert!(kept.authenticate(&signer.sign(&issuer.claims(json!({})))).await.unwrap().is_some());
    }
}
