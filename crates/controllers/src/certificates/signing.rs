//! Issues the certificate of each approved request to a built-in signer, or marks the request as failed.

use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::future::BoxFuture;
use jiff::Timestamp;
use keelson_client::{Client, Error, Result};
use keelson_pki::{CertificateRequest, Signer};
use keelson_primitives::JsonExt;
use keelson_reconcile::{Controller, Key, MetaCache, Pass, drive};

use super::policy::Asked;
use super::{ACCOUNT, BuiltinSigner, Request, Requests, add_condition, follow, replace};
use crate::Context;

/// The least that a request can ask for.
const SHORTEST: Duration = Duration::from_mins(10);

/// Which signers have a key, and for how long they sign.
#[derive(Clone, Debug)]
pub struct Signing {
    /// Requests to any other signer are left for someone else.
    pub signers: Vec<(BuiltinSigner, Arc<Signer>)>,
    /// The lifetime of a certificate, unless its request asks for less.
    pub duration: Duration,
}

impl Default for Signing {
    fn default() -> Self {
        Self { signers: Vec::new(), duration: Duration::from_hours(365 * 24) }
    }
}

impl Signing {
    fn lifetime(&self, asked_seconds: Option<u64>) -> Duration {
        let asked = asked_seconds.map(Duration::from_secs).filter(|asked| *asked <= self.duration);
        asked.map_or(self.duration, |asked| asked.max(SHORTEST))
    }
}

pub(crate) fn start(context: &Context) -> BoxFuture<'static, ()> {
    let (requests, queue) = follow(context, awaits_signature);
    let issuer = Issuer { client: context.client(ACCOUNT), requests, signing: context.config.signing.clone() };
    Box::pin(drive(issuer, queue, context.stop.clone()))
}

fn awaits_signature(request: &Request) -> bool {
    request.has("Approved") && !request.has("Denied") && !request.has("Failed") && !request.is_issued()
}

struct Issuer {
    client: Client,
    requests: Requests,
    signing: Signing,
}

impl Controller for Issuer {
    type Key = Key;
    const NAME: &'static str = "the certificate signer";
    const QUEUE: &'static str = "certificate_csrsigning";

    fn caches(&self) -> Vec<&MetaCache> {
        vec![&self.requests]
    }

    async fn reconcile(&self, key: &Key, pass: &mut Pass) -> Result<()> {
        let Some(request) = self.requests.get("", &key.name).filter(|it| awaits_signature(it)) else { return Ok(()) };
        let (spec, wanted) = (&request.spec, BuiltinSigner::named(&request.spec.signer_name));
        let Some((kind, signer)) = self.signing.signers.iter().find(|(kind, _)| Some(*kind) == wanted) else {
            return Ok(());
        };
        let parsed = CertificateRequest::from_base64(&spec.request).map_err(|error| error.to_string());
        let mut object = request.for_update()?;
        match parsed.and_then(|parsed| Ok((kind.check(&Asked::new(&parsed, &spec.usages))?, parsed))) {
            Ok((usages, parsed)) => {
                let pem =
                    signer.sign(&parsed, &usages, self.signing.lifetime(spec.expiration_seconds), Timestamp::now());
                let pem = pem.map_err(|error| Error::Request(error.to_string()))?;
                object.set_at("status.certificate", BASE64_STANDARD.encode(pem));
            }
            Err(why) => add_condition(&mut object, "Failed", "SignerValidationFailure", &why),
        }
        pass.wrote(&self.requests, &replace(&self.client, "status", &object).await?)?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_can_shorten_its_lifetime_but_not_prolong_it() {
        let signing = Signing { duration: Duration::from_secs(3600), ..Signing::default() };
        for (asked, given) in [(None, 3600), (Some(7200), 3600), (Some(700), 700), (Some(1), 600)] {
            assert_eq!(signing.lifetime(asked).as_secs(), given, "{asked:?}");
        }
    }
}
