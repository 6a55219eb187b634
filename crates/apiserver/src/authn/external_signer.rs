//! Has another process sign service-account tokens, so that the key need not be on this machine.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
use keelson_auth::token::{Claims, PublicKey, Verifier};
use keelson_plugins::jwt_signer::{FETCH_KEYS, Key, METADATA, SIGN, SignRequest};
use keelson_plugins::{Channel, Status};
use serde::Deserialize;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

const CALL_DEADLINE: Option<Duration> = Some(Duration::from_secs(10));
/// Anyone can show a token with an unknown key, so this bounds the calls that strangers cause.
const FETCH_SPACING: Duration = Duration::from_millis(200);
const RETRY_DELAY: Duration = Duration::from_secs(10);
const LONGEST_REFRESH_SECONDS: u64 = 24 * 3600;
const SHORTEST_MAX_LIFETIME_SECONDS: i64 = 600;
const LONGEST_KEY_ID: usize = 1024;

pub struct ExternalSigner {
    pub verifier: Verifier,
    channel: Channel,
    further_keys: Vec<PublicKey>,
    refresh_seconds: AtomicU64,
    /// Held during a fetch, so that an older answer never replaces a newer one.
    fetches: Mutex<Fetches>,
}

/// When fetches began. The two differ if a caller went away during one.
struct Fetches {
    latest: Instant,
    latest_finished: Instant,
}

/// All that a signer may put in a token's header.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Header {
    alg: String,
    kid: String,
    typ: String,
}

impl ExternalSigner {
    /// Returns the signer, and the longest lifetime that it signs for. `@NAME` is an abstract socket.
    pub async fn connect(
        socket: &Path,
        issuers: Vec<String>,
        further_keys: Vec<PublicKey>,
        stopping: &CancellationToken,
    ) -> Result<(Arc<Self>, i64), String> {
        let abstract_name = socket.to_str().and_then(|path| path.strip_prefix('@'));
        let channel =
            Channel::unix(&abstract_name.map_or(socket.to_owned(), |name| PathBuf::from(format!("\0{name}"))));
        let max = channel.call(METADATA, (), CALL_DEADLINE).await.map_err(explain)?.max_token_expiration_seconds;
        if max < SHORTEST_MAX_LIFETIME_SECONDS {
            return Err(format!(
                "the signer allows tokens of {max}s, and {SHORTEST_MAX_LIFETIME_SECONDS}s is the least"
            ));
        }
        let signer = Arc::new(Self {
            verifier: Verifier::new(issuers, Vec::new()),
            channel,
            further_keys,
            refresh_seconds: AtomicU64::default(),
            fetches: Mutex::new(Fetches { latest: Instant::now(), latest_finished: Instant::now() }),
        });
        signer.fetch_keys().await?;
        tokio::spawn(stopping.clone().run_until_cancelled_owned(signer.clone().keep_fresh()));
        Ok((signer, max))
    }

    /// How often the signer wants its keys fetched.
    pub fn refresh_interval(&self) -> Duration {
        Duration::from_secs(self.refresh_seconds.load(Ordering::Relaxed))
    }

    /// A token that states `claims`, and that this server will accept.
    pub async fn sign(&self, claims: &Claims) -> Result<String, String> {
        let claims = BASE64.encode(serde_json::to_vec(claims).map_err(|error| error.to_string())?);
        let reply = self.channel.call(SIGN, SignRequest { claims: claims.clone() }, CALL_DEADLINE).await;
        let reply = reply.map_err(explain)?;
        let header = BASE64.decode(&reply.header).ok().and_then(|json| serde_json::from_slice::<Header>(&json).ok());
        let header = header.filter(|header| header.typ == "JWT");
        let header = header.ok_or("the signer's header must hold only alg, kid and the typ JWT")?;

        let find_key = || self.verifier.keys().into_iter().find(|key| key.id == header.kid);
        if find_key().is_none() {
            self.catch_up().await;
        }
        let key = find_key().ok_or("the signer used a key that it does not list")?;
        if !key.is_published {
            return Err("the signer used a key that is excluded from OIDC discovery".to_owned());
        }
        let token = format!("{}.{claims}.{}", reply.header, reply.signature);
        if header.alg != key.algorithm() || !key.signed(&token) {
            return Err("the signer's algorithm or signature does not match its key".to_owned());
        }
        Ok(token)
    }

    /// Makes the keys at least as new as this call, unless the signer fails. Callers share fetches.
    pub async fn catch_up(&self) -> bool {
        let asked = Instant::now();
        let mut fetches = self.fetches.lock().await;
        if fetches.latest_finished > asked {
            return true;
        }
        sleep_until(fetches.latest + FETCH_SPACING).await;
        fetches.latest = Instant::now();
        let outcome = self.fetch_keys().await;
        fetches.latest_finished = fetches.latest;
        outcome.inspect_err(|fault| tracing::warn!("cannot fetch the keys of the token signer: {fault}")).is_ok()
    }

    async fn keep_fresh(self: Arc<Self>) {
        let mut delay = self.refresh_interval();
        loop {
            sleep(delay).await;
            delay = if self.catch_up().await { self.refresh_interval() } else { delay.min(RETRY_DELAY) };
        }
    }

    async fn fetch_keys(&self) -> Result<(), String> {
        let reply = self.channel.call(FETCH_KEYS, (), CALL_DEADLINE).await.map_err(explain)?;
        if reply.keys.is_empty() || reply.refresh_hint_seconds <= 0 {
            return Err("the signer must list a key, and give a positive refresh hint".to_owned());
        }
        let keys = reply.keys.into_iter().map(read_key).collect::<Result<Vec<_>, _>>()?;
        self.verifier.set_keys([keys, self.further_keys.clone()].concat());
        let seconds = reply.refresh_hint_seconds.unsigned_abs().min(LONGEST_REFRESH_SECONDS);
        self.refresh_seconds.store(seconds, Ordering::Relaxed);
        Ok(())
    }
}

fn read_key(Key { key_id, key, exclude_from_oidc_discovery }: Key) -> Result<PublicKey, String> {
    if key_id.is_empty() || key_id.len() > LONGEST_KEY_ID {
        return Err(format!("the id of a key must have 1 to {LONGEST_KEY_ID} bytes"));
    }
    let mut key = PublicKey::from_der(&key).map_err(|error| format!("the key {key_id:?} is unusable: {error}"))?;
    (key.id, key.is_published) = (key_id, !exclude_from_oidc_discovery);
    Ok(key)
}

fn explain(status: Status) -> String {
    format!("{} ({:?})", status.message().replace('\0', "@"), status.code())
}
