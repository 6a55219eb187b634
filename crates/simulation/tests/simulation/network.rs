//! The way from the components to the server: it delays, loses requests, loses answers, and breaks watches.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::stream;
use http::{Method, Request, Response, StatusCode};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use keelson_apiserver::{ApiServer, UserInfo};
use keelson_client::{Body, Client, Clients, Transport};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use crate::checks::{Verdict, require};
use crate::dice::Dice;

const USUAL_DELAY: Duration = Duration::from_millis(40);
/// Longer than the first retries of a failed write, so that those are planned on a cache that does not show it.
const LONGEST_STALL: Duration = Duration::from_secs(6);
/// Makes the client list again.
const EXPIRED: &str = concat!(r#"{"type":"ERROR","object":{"kind":"Status","code":410,"reason":"Expired"}}"#, "\n");

pub struct Network {
    server: ApiServer,
    dice: Dice,
    is_faulty: AtomicBool,
    faults: AtomicUsize,
    /// Every write that a component sent, whether or not it changed anything.
    writes: Mutex<Vec<String>>,
    forbidden: Mutex<Vec<String>>,
}

impl Network {
    pub fn new(server: ApiServer, dice: Dice) -> Self {
        let (faults, writes, forbidden) = Default::default();
        Self { server, dice, is_faulty: true.into(), faults, writes, forbidden }
    }

    /// The clients of a process that ends at `stop`. Each has only the rights of its user.
    pub fn connect(self: &Arc<Self>, stop: CancellationToken) -> Clients {
        let link = Arc::new(Link { network: self.clone(), stop, silent_until: Mutex::new(Instant::now()) });
        Arc::new(move |user| Client::new(Connection { link: link.clone(), user: user.to_owned() }))
    }

    /// Ends the faults.
    pub fn heal(&self) {
        self.is_faulty.store(false, Relaxed);
    }

    /// The writes since the last call.
    pub fn take_writes(&self) -> Vec<String> {
        std::mem::take(&mut self.writes.lock())
    }

    pub fn nothing_was_forbidden(&self) -> Verdict {
        let forbidden = self.forbidden.lock();
        require(forbidden.is_empty(), || format!("the server forbade {}", forbidden[0]))
    }

    pub fn summary(&self) -> String {
        format!("{} faults", self.faults.load(Relaxed))
    }

    fn fails(&self, percent: u32) -> bool {
        let fails = self.is_faulty.load(Relaxed) && self.dice.percent(percent);
        self.faults.fetch_add(fails.into(), Relaxed);
        fails
    }

    async fn delay(&self, stall_percent: u32) {
        let longest = if self.fails(stall_percent) { LONGEST_STALL } else { USUAL_DELAY };
        sleep(self.dice.up_to(longest)).await;
    }
}

/// What the clients of one process share.
struct Link {
    network: Arc<Network>,
    stop: CancellationToken,
    /// No watch delivers anything before this.
    silent_until: Mutex<Instant>,
}

impl Link {
    /// Holds back a watch's events, in order, and now and then ends it.
    fn disturb(self: Arc<Self>, events: Body) -> Body {
        let frames = stream::unfold((self, Some(events)), |(link, events)| async move {
            let mut events = events?;
            let frame = events.frame().await?;
            let silent_until = *link.silent_until.lock();
            sleep_until(silent_until).await;
            link.network.delay(8).await;
            Some(if link.network.fails(3) {
                (Err(io::ErrorKind::ConnectionReset.into()), (link, None))
            } else if link.network.fails(3) {
                (Ok(Frame::data(Bytes::from_static(EXPIRED.as_bytes()))), (link, None))
            } else {
                (frame, (link, Some(events)))
            })
        });
        StreamBody::new(frames).boxed_unsync()
    }
}

struct Connection {
    link: Arc<Link>,
    user: String,
}

impl Transport for Connection {
    fn send(&self, request: Request<Bytes>) -> BoxFuture<'_, io::Result<Response<Body>>> {
        let (link, network) = (&self.link, &self.link.network);
        let description = format!("{} {} by {}", request.method(), request.uri(), self.user);
        let is_watch = request.uri().query().is_some_and(|query| query.contains("watch="));
        // Starting takes many reads. If they failed as often, a component would spend its life on that.
        let (stall_percent, loss_percent) = match request.uri().path().rsplit('/').next() {
            _ if request.method() == Method::GET => (1, 1),
            // Few writes are bindings, and the scheduler's promises all rest on them.
            Some("binding") => (10, 20),
            _ => (3, 5),
        };
        if request.method() != Method::GET {
            network.writes.lock().push(description.clone());
        }
        Box::pin(async move {
            network.delay(stall_percent).await;
            if link.stop.is_cancelled() || network.fails(loss_percent) {
                return Err(io::ErrorKind::ConnectionRefused.into());
            }
            let loses_answer = network.fails(loss_percent);
            // The worst case: neither the answer nor a cache tells the process what it has done.
            if loses_answer && network.fails(2 * loss_percent + 15) {
                *link.silent_until.lock() = Instant::now() + network.dice.up_to(LONGEST_STALL);
            }
            let response = network.server.call(UserInfo::named(&self.user), request).await;
            if response.status() == StatusCode::FORBIDDEN {
                network.forbidden.lock().push(description);
            }
            network.delay(stall_percent).await;
            if loses_answer {
                return Err(io::ErrorKind::ConnectionReset.into());
            }
            let is_stream = is_watch && response.status().is_success();
            Ok(if is_stream { response.map(|events| link.clone().disturb(events)) } else { response })
        })
    }
}
