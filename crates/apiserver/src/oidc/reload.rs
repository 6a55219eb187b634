//! Follows the configuration file. A version that is invalid, or whose new issuers do not answer, changes nothing.

use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use parking_lot::RwLock;
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;

use super::Configuration;
use super::issuer::Issuers;

/// Editors save in several steps.
const SETTLE: Duration = Duration::from_millis(100);
/// How soon to look again while an issuer does not answer, or the file cannot be watched.
const RETRY: Duration = Duration::from_secs(5);

enum Refusal {
    /// Only another change to the file can help.
    Invalid(String),
    Unreachable(String),
}

pub async fn run(mut active: Configuration, reserved: Vec<String>, issuers: Arc<RwLock<Arc<Issuers>>>) {
    let Some(file) = active.file.clone() else { return };
    let (mut last_fault, mut changes) = (None, Changes::default());
    loop {
        // Before reading, so that no change falls in between.
        let is_watched = changes.watch(&file).is_ok();
        let outcome = apply(&file, &mut active, &reserved, &issuers).await;
        let must_retry = !is_watched || matches!(outcome, Err(Refusal::Unreachable(_)));
        let fault = outcome.err().map(|(Refusal::Invalid(fault) | Refusal::Unreachable(fault))| fault);
        if let Some(fault) = fault.as_ref().filter(|_| fault != last_fault) {
            tracing::warn!("keeping the previous authentication configuration: {fault}");
        }
        last_fault = fault;
        tokio::select! {
            () = changes.next() => {}
            () = tokio::time::sleep(RETRY), if must_retry => {}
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

/// An inotify instance, which is waited for and read like a pipe.
#[derive(Default)]
struct Changes(Option<pipe::Receiver>);

impl Changes {
    /// The folders are watched too, since an editor or a mounted ConfigMap puts a new file or link in the old one's
    /// place. For the same reason this is repeated after each change.
    fn watch(&mut self, file: &Path) -> io::Result<()> {
        let inotify = match &mut self.0 {
            Some(inotify) => inotify,
            none => {
                let descriptor = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
                none.insert(pipe::Receiver::from_owned_fd_unchecked(descriptor)?)
            }
        };
        let events = WatchFlags::CLOSE_WRITE | WatchFlags::CREATE | WatchFlags::DELETE | WatchFlags::MOVE;
        let (file, target) = (std::path::absolute(file)?, fs::canonicalize(file)?);
        for path in [file.parent(), target.parent(), Some(target.as_path())].into_iter().flatten() {
            inotify::add_watch(inotify.as_fd(), path, events | WatchFlags::MOVE_SELF)?;
        }
        Ok(())
    }

    /// Waits for a change to the file, or to anything beside it.
    async fn next(&mut self) {
        let Some(inotify) = &mut self.0 else { return std::future::pending().await };
        let mut events = vec![0; 4096];
        let _ = inotify.read(&mut events).await;
        tokio::time::sleep(SETTLE).await;
        while inotify.try_read(&mut events).is_ok() {}
    }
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
