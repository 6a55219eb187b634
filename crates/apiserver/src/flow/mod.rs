//! API priority and fairness: who runs, who waits and who is told to come back.
//!
//! `matching`, `shares`, `queues` and `estimate` decide; `levels` joins them under one lock; `turns` shares the
//! processors among the requests that have a seat.

mod estimate;
mod levels;
mod matching;
mod queues;
mod report;
mod seat;
mod settings;
mod shares;
mod suggested;
mod turns;
mod upkeep;
mod waiting;

use std::hash::{BuildHasher, Hash, RandomState};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use http::request::Parts;
use http::{HeaderName, Method};
use http_body::Body as _;
use http_body_util::BodyExt;
use keelson_auth::{Access, MASTERS_GROUP, UserInfo};
use keelson_primitives::{JsonExt, Status};
use keelson_store::Collection;
use parking_lot::{Mutex, MutexGuard};
use serde_json::Value;
use tokio::sync::{Notify, Semaphore, oneshot};
use tokio::time::Instant;

use crate::connection::Link;
use crate::registry::Registry;
use crate::wire::body::{CHUNK_BYTES, Response};
use crate::wire::encode;
use crate::wire::media::Accepted;
use levels::{Caller, Levels, Schema};
use queues::{Arrival, Need};
use seat::{Seat, SeatedBody, Ticket};
pub use settings::Settings;
pub use turns::Pace;
use turns::Turns;
pub use upkeep::keep_objects;
pub use waiting::unseated;

const SCHEMA_KIND: &str = "FlowSchema";
const LEVEL_KIND: &str = "PriorityLevelConfiguration";
const UID_HEADERS: [HeaderName; 2] = [
    HeaderName::from_static("x-kubernetes-pf-flowschema-uid"),
    HeaderName::from_static("x-kubernetes-pf-prioritylevel-uid"),
];
/// An informer's start is a handful of lists, which should not wait for each other on a small machine.
const MIN_WIDE_PER_FLOW: usize = 4;

/// News that a FlowSchema or a level has been written.
#[derive(Default)]
struct Changes {
    is_applied: AtomicBool,
    upkeep: Notify,
}

pub struct FlowControl {
    pub settings: Settings,
    stored_schemas: Collection,
    stored_levels: Collection,
    changes: Arc<Changes>,
    levels: Arc<Mutex<Levels>>,
    /// For reads and for writes, when priority and fairness is off.
    plain_limits: [Arc<Semaphore>; 2],
    turns: Turns,
    /// Keyed, so that nobody can choose a name that shares another's queues.
    hasher: RandomState,
}

impl FlowControl {
    pub fn new(settings: Settings, registry: &Registry) -> Self {
        let changes = Arc::new(Changes::default());
        let names =
            ["flowschemas.flowcontrol.apiserver.k8s.io", "prioritylevelconfigurations.flowcontrol.apiserver.k8s.io"];
        let [stored_schemas, stored_levels] = names.map(|name| {
            let (collection, changes) = (registry.builtin(name).collection.clone(), changes.clone());
            collection.observe(move |_, _| {
                changes.is_applied.store(false, Ordering::SeqCst);
                changes.upkeep.notify_one();
            });
            collection
        });
        let plain_limits = [settings.max_requests_inflight, settings.max_mutating_requests_inflight]
            .map(|limit| Arc::new(Semaphore::new(if limit == 0 { Semaphore::MAX_PERMITS } else { limit as usize })));
        let processors = tokio::runtime::Handle::current().metrics().num_workers();
        let levels = Levels::new(settings.seats(), processors.max(MIN_WIDE_PER_FLOW) as u32, Instant::now());
        let (levels, turns, hasher) = (Arc::new(Mutex::new(levels)), Turns::new(processors), RandomState::new());
        Self { settings, stored_schemas, stored_levels, changes, levels, plain_limits, turns, hasher }
    }

    /// Turns at the processors for whatever `flow` names.
    pub fn pace(&self, flow: impl Hash) -> Pace {
        self.turns.pace(self.hasher.hash_one(flow))
    }

    /// Does `work` once the request has a seat, or answers 429.
    pub async fn run(
        &self,
        registry: &Registry,
        user: &UserInfo,
        access: &Access<'_>,
        head: &Parts,
        work: Pin<&mut impl Future<Output = Response>>,
    ) -> Response {
        if let Some(link) = head.extensions.get::<Arc<Link>>() {
            link.note_user(user);
        }
        // These may last for hours, so they take no seat.
        if matches!(access.subresource, "attach" | "exec" | "log" | "portforward" | "proxy") {
            return self.pace(&user.name).run(work).await;
        }
        let is_watch = access.verb == "watch";
        if !self.settings.priority_and_fairness {
            let is_write = !matches!(head.method, Method::GET | Method::HEAD | Method::OPTIONS);
            return match self.plain_limits[usize::from(is_write)].clone().try_acquire_owned() {
                _ if user.is_in(MASTERS_GROUP) => work.await,
                _ if is_watch => serve((), Some(self.pace(&user.name)), is_watch, work).await,
                Ok(permit) => serve(permit, Some(self.pace(&user.name)), is_watch, work).await,
                Err(_) => too_many_requests(head),
            };
        }

        let seats = estimate::seats(access, head.uri.query().unwrap_or_default(), || {
            let served = registry.find(access.group, access.version, access.resource);
            served.map_or((0, 0), |served| (served.collection.count(), served.collection.size()))
        });
        let Some(Entry { schema, flow, arrival, seated, now }) = self.arrive(user, access, seats, head) else {
            return too_many_requests(head);
        };
        let seat = match (arrival, seated) {
            (Arrival::Runs(grant), _) => Some(Seat::new(&self.levels, &schema, grant, now)),
            (Arrival::Waits(place), Some(seated)) => {
                let patience = self.settings.patience(&head.uri).unwrap_or(self.settings.request_timeout) / 4;
                Box::pin(Ticket { levels: &self.levels, schema: &schema, place: Some(place), seated }.wait(patience))
                    .await
            }
            _ => None,
        };
        let mut response = match seat {
            Some(seat) => serve(seat, (!schema.is_exempt).then(|| self.turns.pace(flow)), is_watch, work).await,
            None => too_many_requests(head),
        };
        let uids = UID_HEADERS.into_iter().zip(&schema.uids).filter_map(|(name, uid)| Some((name, uid.clone()?)));
        response.headers_mut().extend(uids);
        response
    }

    fn arrive(&self, user: &UserInfo, access: &Access<'_>, seats: u32, head: &Parts) -> Option<Entry> {
        let (mut levels, now, mut seated) = (self.current_levels(), Instant::now(), None);
        let schema = levels.classify(user, access)?;
        let distinguisher = schema.spec.distinguisher(user, access);
        let flow = self.hasher.hash_one((&schema.name, distinguisher));
        let is_local = head.extensions.get::<Arc<Link>>().is_none();
        let arrival = levels.arrive(&schema, Need { flow, seats, is_local }, now, || {
            let (sender, receiver) = oneshot::channel();
            seated = Some(receiver);
            let Access { verb, namespace, name, version, resource, subresource, .. } = *access;
            let details = [&user.name, verb, head.uri.path(), namespace, name, version, resource, subresource];
            let (schema, distinguisher) = (schema.clone(), distinguisher.to_owned());
            Caller { schema, distinguisher, details: details.map(str::to_owned), arrived: now, seated: sender }
        });
        Some(Entry { schema, flow, arrival, seated, now })
    }

    /// The levels, as of every write that has been acknowledged.
    fn current_levels(&self) -> MutexGuard<'_, Levels> {
        let mut levels = self.levels.lock();
        if !self.changes.is_applied.swap(true, Ordering::SeqCst) {
            let [mut schemas, mut objects] = [&self.stored_schemas, &self.stored_levels].map(read_all);
            // These hold even before they are stored, and while they are being restored.
            for mandatory in keelson_kinds::mandatory_flow_control() {
                let known = if mandatory.str_at("kind") == SCHEMA_KIND { &mut schemas } else { &mut objects };
                if !known.iter().any(|object| object.name() == mandatory.name()) {
                    known.push(mandatory);
                }
            }
            levels.configure(&schemas, &objects, Instant::now());
        }
        levels
    }
}

/// What became of a request at the door of its level.
struct Entry {
    schema: Arc<Schema>,
    flow: u64,
    arrival: Arrival,
    /// For one that waits.
    seated: Option<oneshot::Receiver<queues::Grant>>,
    now: Instant,
}

fn read_all(collection: &Collection) -> Vec<Value> {
    collection.snapshot().iter().map(|object| object.to_value()).collect()
}

/// Does `work`, and keeps `seat` for as long as much of the answer is still to be made or sent.
async fn serve<S: Send + Unpin + 'static>(
    seat: S,
    mut pace: Option<Pace>,
    is_watch: bool,
    work: Pin<&mut impl Future<Output = Response>>,
) -> Response {
    let mut seat = Some(seat);
    let response = {
        let work = pin!(waiting::seated(&mut seat, work));
        match &mut pace {
            Some(pace) => pace.run(work).await,
            None => work.await,
        }
    };
    if let Some(size) = response.body().size_hint().exact().filter(|size| *size <= CHUNK_BYTES as u64) {
        pace.inspect(|pace| pace.charge_bytes(size));
        return response;
    }
    response.map(|body| SeatedBody { body, hold: Some((seat, pace)), is_watch }.boxed_unsync())
}

fn too_many_requests(head: &Parts) -> Response {
    let status = Status::too_many_requests("Too many requests, please try again later.", 1);
    encode::status(Accepted::negotiate(&head.headers).unwrap_or_default().encoding, &status)
}
