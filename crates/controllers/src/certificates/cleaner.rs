//! Deletes requests that nobody is waiting for any more.

use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::future::BoxFuture;
use jiff::{SignedDuration, Timestamp};
use keelson_client::{Client, DeleteOptions, Result};
use keelson_pki::Issued;
use keelson_reconcile::{Controller, Key, MetaCache, Pass, View, drive};

use super::{ACCOUNT, Request, Requests, follow};
use crate::Context;
use crate::writes::unless_gone;

const SETTLED_LIFETIME: SignedDuration = SignedDuration::from_hours(1);
const WAITING_LIFETIME: SignedDuration = SignedDuration::from_hours(24);

pub(crate) fn start(context: &Context) -> BoxFuture<'static, ()> {
    let (requests, queue) = follow(context, |request| !request.metadata.is_terminating());
    Box::pin(drive(Cleaner { client: context.client(ACCOUNT), requests }, queue, context.stop.clone()))
}

fn expiry(request: &Request) -> Option<Timestamp> {
    let after = |condition, lifetime: SignedDuration| {
        request.status.conditions.get(condition)?.last_update_time?.checked_add(lifetime).ok()
    };
    let certificate = || {
        let pem = BASE64_STANDARD.decode(&request.status.certificate).ok()?;
        Issued::from_pem(&String::from_utf8_lossy(&pem)).ok()
    };
    let is_pending = !["Approved", "Denied", "Failed"].into_iter().any(|condition| request.has(condition));
    let ends = [
        after("Approved", if request.is_issued() { SETTLED_LIFETIME } else { WAITING_LIFETIME }),
        after("Denied", SETTLED_LIFETIME),
        after("Failed", SETTLED_LIFETIME),
        certificate().filter(|_| request.has("Approved")).map(|certificate| certificate.not_after),
        request.metadata.created.checked_add(WAITING_LIFETIME).ok().filter(|_| is_pending),
    ];
    ends.into_iter().flatten().min()
}

struct Cleaner {
    client: Client,
    requests: Requests,
}

impl Controller for Cleaner {
    type Key = Key;
    const NAME: &'static str = "the certificate request cleaner";
    const QUEUE: &'static str = "certificate_csrcleaner";

    fn caches(&self) -> Vec<&MetaCache> {
        vec![&self.requests]
    }

    async fn reconcile(&self, key: &Key, pass: &mut Pass) -> Result<()> {
        let Some(request) = self.requests.get("", &key.name).filter(|it| !it.metadata.is_terminating()) else {
            return Ok(());
        };
        let Some(left) = expiry(&request).map(|expiry| expiry.duration_since(Timestamp::now())) else { return Ok(()) };
        if left.is_positive() {
            // A client may write any time into a condition.
            pass.again_after(left.min(WAITING_LIFETIME).unsigned_abs());
            return Ok(());
        }
        let options = DeleteOptions {
            // It may just have been approved.
            resource_version: Some(request.metadata.resource_version),
            ..DeleteOptions::with_uid(&request.metadata.uid)
        };
        unless_gone(self.client.api(&Request::RESOURCE, "").delete(&key.name, &options).await)?;
        pass.deleted(&self.requests, &request.metadata);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::condition::{Condition, Truth};
    use crate::testing::at;

    #[test]
    fn a_settled_request_stays_an_hour_and_a_waiting_one_a_day() {
        #[rustfmt::skip]
        let cases: [(&[&str], bool, i64); 5] = [
            (&[],                     false, 86_400),
            (&["Approved"],           false, 86_500),
            (&["Approved"],           true,  3700),
            (&["Approved", "Failed"], false, 3700),
            (&["Denied"],             false, 3700),
        ];
        for (conditions, is_issued, expected) in cases {
            let mut request = Request::default();
            request.status.certificate = if is_issued { "AAAA" } else { "" }.to_owned();
            for kind in conditions {
                let condition = Condition::new(kind, Truth::True, "", "", at(0));
                request.status.conditions.set(Condition { last_update_time: Some(at(100)), ..condition });
            }
            assert_eq!(expiry(&request), Some(at(expected)), "{conditions:?}");
        }
    }
}
