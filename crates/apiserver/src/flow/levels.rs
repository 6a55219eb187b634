//! All priority levels, the schemas that lead to them, and what has been counted for each.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use http::HeaderValue;
use keelson_auth::{Access, UserInfo};
use keelson_metrics::Histogram;
use keelson_primitives::JsonExt;
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::matching::SchemaSpec;
use super::queues::{Arrival, Grant, Need, Place, QueueSet, Queuing, Usage};
use super::shares::{self, Bounds, Claim};

/// Loans follow the highest demand of this long a period and the one before.
const LOAN_PERIOD: Duration = Duration::from_secs(10);
const MAX_SEATS_PER_REQUEST: u32 = 100;
const SECONDS: [f64; 13] = [0.0, 0.005, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0, 2.0, 5.0, 10.0, 15.0, 30.0];
const QUEUE_LENGTHS: [f64; 8] = [0.0, 10.0, 25.0, 50.0, 100.0, 250.0, 500.0, 1000.0];
const SEATS: [f64; 8] = [1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0, 100.0];

/// A FlowSchema whose level exists.
pub struct Schema {
    pub name: Arc<str>,
    pub level: Arc<str>,
    pub spec: SchemaSpec,
    pub is_exempt: bool,
    /// Of the schema and of the level.
    pub uids: [Option<HeaderValue>; 2],
}

/// Why a request was not served.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Refusal {
    ConcurrencyLimit,
    QueueFull,
    TimeOut,
    Cancelled,
}

impl Refusal {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::ConcurrencyLimit => "concurrency-limit",
            Self::QueueFull => "queue-full",
            Self::TimeOut => "time-out",
            Self::Cancelled => "cancelled",
        }
    }
}

/// What one schema's requests have met at one level.
#[derive(Clone)]
pub struct Counts {
    pub waiting: Usage,
    pub executing: Usage,
    pub refused: BTreeMap<Refusal, u64>,
    /// Of the requests that were then served. It counts those.
    pub wait_seconds: Histogram,
    pub futile_wait_seconds: Histogram,
    pub execution_seconds: Histogram,
    pub queue_lengths: Histogram,
    pub seats: Histogram,
}

impl Default for Counts {
    fn default() -> Self {
        let (waiting, executing, refused) = Default::default();
        let [wait_seconds, futile_wait_seconds, execution_seconds, queue_lengths, seats] =
            [&SECONDS[..], &SECONDS, &SECONDS, &QUEUE_LENGTHS, &SEATS].map(Histogram::new);
        Self { waiting, executing, refused, wait_seconds, futile_wait_seconds, execution_seconds, queue_lengths, seats }
    }
}

/// A request in a queue.
pub struct Caller {
    pub schema: Arc<Schema>,
    pub distinguisher: String,
    /// The user, verb, path, namespace, name, version, resource and subresource, for a dump.
    pub details: [String; 8],
    pub arrived: Instant,
    pub seated: oneshot::Sender<Grant>,
}

pub struct Level {
    pub seats: QueueSet<Caller>,
    pub bounds: Bounds,
    /// The nominal limit after loans. An exempt level has one only to lend from.
    pub current_limit: u32,
    pub is_exempt: bool,
    /// Its object is gone, and it stays only until its requests have ended.
    pub is_quiescing: bool,
    pub counts: BTreeMap<Arc<str>, Counts>,
    /// The most seats wanted at once, in this period and in the last.
    peaks: [u32; 2],
}

impl Level {
    pub fn demand(&self) -> u32 {
        self.seats.executing().seats + self.seats.waiting().seats
    }

    pub fn peak_demand(&self) -> u32 {
        self.peaks[0].max(self.peaks[1])
    }

    /// As upstream, so that neither one request nor one hand of queues fills the level.
    fn widest_request(&self) -> u32 {
        let (nominal, hand_size) = (self.bounds.nominal, self.seats.queuing.map_or(1, |it| it.hand_size.max(1)));
        nominal.saturating_mul(15).div_ceil(100).min(nominal / hand_size).clamp(1, MAX_SEATS_PER_REQUEST)
    }

    fn counts(&mut self, schema: &Schema) -> &mut Counts {
        self.counts.entry(schema.name.clone()).or_default()
    }

    fn dispatch(&mut self, now: Instant) {
        while let Some((caller, grant)) = self.seats.next() {
            let counts = self.counts(&caller.schema);
            counts.waiting.remove(grant.need);
            counts.executing.add(grant.need);
            counts.wait_seconds.observe((now - caller.arrived).as_secs_f64());
            // A caller leaves the queue before it stops listening, so this only guards against a lost seat.
            if let Err(grant) = caller.seated.send(grant) {
                self.finish(&caller.schema, grant, Duration::ZERO);
            }
        }
    }

    fn finish(&mut self, schema: &Schema, grant: Grant, took: Duration) {
        let counts = self.counts(schema);
        counts.executing.remove(grant.need);
        counts.execution_seconds.observe(took.as_secs_f64());
        self.seats.finish(grant, took);
    }
}

pub struct Levels {
    /// In the order in which they are tried.
    schemas: Vec<Arc<Schema>>,
    pub by_name: BTreeMap<Arc<str>, Level>,
    all_seats: u32,
    wide_per_flow: u32,
    period_began: Instant,
}

impl Levels {
    pub fn new(all_seats: u32, wide_per_flow: u32, now: Instant) -> Self {
        Self { schemas: Vec::new(), by_name: BTreeMap::new(), all_seats, wide_per_flow, period_began: now }
    }

    /// Takes on these objects. Requests that wait or run stay where they are.
    pub fn configure(&mut self, schemas: &[Value], levels: &[Value], now: Instant) {
        let is_exempt = |level: &Value| level.str_at("spec.type") == "Exempt";
        let claim = |level: &Value| {
            Claim::deserialize(level.at(if is_exempt(level) { "spec.exempt" } else { "spec.limited" }))
                .unwrap_or_default()
        };
        let all_shares = levels.iter().map(|level| u64::from(claim(level).nominal_concurrency_shares)).sum();
        self.by_name.values_mut().for_each(|level| level.is_quiescing = true);
        for object in levels {
            let level = self.by_name.entry(object.name().into()).or_insert_with(|| Level {
                seats: QueueSet::new(self.wide_per_flow),
                bounds: Bounds::default(),
                current_limit: 0,
                is_exempt: false,
                is_quiescing: false,
                counts: BTreeMap::new(),
                peaks: [0; 2],
            });
            (level.is_exempt, level.is_quiescing) = (is_exempt(object), false);
            level.bounds = claim(object).bounds(all_shares, self.all_seats);
            level.seats.queuing = Queuing::deserialize(object.at("spec.limited.limitResponse.queuing")).ok();
        }

        let schema = |object: &Value| {
            let spec = SchemaSpec::deserialize(object.at("spec"));
            let spec =
                spec.inspect_err(|error| tracing::warn!("skipping FlowSchema {}: {error}", object.name())).ok()?;
            let level = levels.iter().find(|level| level.name() == spec.priority_level_configuration.name)?;
            let uids = [object, level].map(|it| it.opt_at("metadata.uid")?.as_str()?.parse().ok());
            let (name, is_exempt) = (object.name().into(), is_exempt(level));
            Some(Arc::new(Schema { name, level: level.name().into(), spec, is_exempt, uids }))
        };
        self.schemas = schemas.iter().filter_map(schema).collect();
        self.schemas.sort_by_key(|schema| (schema.spec.matching_precedence, schema.name.clone()));
        self.settle_loans(now);
    }

    /// The first schema that matches. `catch-all` also takes a user who is in neither of its groups.
    pub fn classify(&self, user: &UserInfo, access: &Access<'_>) -> Option<Arc<Schema>> {
        let matching = self.schemas.iter().find(|schema| schema.spec.matches(user, access));
        matching.or_else(|| self.schemas.iter().find(|schema| &*schema.name == "catch-all")).cloned()
    }

    pub fn arrive(&mut self, schema: &Schema, need: Need, now: Instant, caller: impl FnOnce() -> Caller) -> Arrival {
        let Some(level) = self.by_name.get_mut(&schema.level) else { return Arrival::NoSeat };
        let need = Need { seats: need.seats.min(level.widest_request()), ..need };
        let demand = level.demand() + need.seats;
        level.peaks[0] = level.peaks[0].max(demand);
        // A lender gets its seats back at once.
        if level.current_limit < demand.min(level.bounds.nominal) || now - self.period_began >= LOAN_PERIOD {
            self.settle_loans(now);
        }

        let Some(level) = self.by_name.get_mut(&schema.level) else { return Arrival::NoSeat };
        let arrival = level.seats.arrive(need, caller);
        let queue_length = if let Arrival::Waits(place) = arrival { level.seats.length_at(place) } else { 0 };
        let counts = level.counts(schema);
        counts.seats.observe(need.seats.into());
        match arrival {
            Arrival::Runs(_) => {
                counts.executing.add(need);
                counts.wait_seconds.observe(0.0);
            }
            Arrival::Waits(_) => {
                counts.waiting.add(need);
                counts.queue_lengths.observe(queue_length as f64);
                level.dispatch(now);
            }
            Arrival::NoSeat => *counts.refused.entry(Refusal::ConcurrencyLimit).or_default() += 1,
            Arrival::QueueFull => *counts.refused.entry(Refusal::QueueFull).or_default() += 1,
        }
        arrival
    }

    /// Takes a request out of its queue, unless it has been seated meanwhile.
    pub fn leave(&mut self, schema: &Schema, place: Place, why: Refusal, now: Instant) {
        let Some(level) = self.by_name.get_mut(&schema.level) else { return };
        let Some(left) = level.seats.leave(place) else { return };
        let counts = level.counts(schema);
        counts.waiting.remove(left.need);
        counts.futile_wait_seconds.observe((now - left.caller.arrived).as_secs_f64());
        *counts.refused.entry(why).or_default() += 1;
        level.dispatch(now);
    }

    pub fn finish(&mut self, schema: &Schema, grant: Grant, took: Duration, now: Instant) {
        let Some(level) = self.by_name.get_mut(&schema.level) else { return };
        level.finish(schema, grant, took);
        level.dispatch(now);
        if level.is_quiescing && level.demand() == 0 {
            self.by_name.remove(&schema.level);
        }
    }

    /// Runs when a request finds it due, so an idle server keeps no timer.
    fn settle_loans(&mut self, now: Instant) {
        self.by_name.retain(|_, level| !level.is_quiescing || level.demand() > 0);
        if now - self.period_began >= LOAN_PERIOD {
            self.period_began = now;
            self.by_name.values_mut().for_each(|level| level.peaks = [level.demand(), level.peaks[0]]);
        }
        let mut current: Vec<_> = self.by_name.values_mut().filter(|level| !level.is_quiescing).collect();
        let wanted = |level: &Level| match level.peaks {
            _ if level.is_exempt => level.peak_demand().min(level.bounds.nominal),
            // Only demand that has lasted into another period is lent to. A short burst just queues.
            [recent, earlier] => earlier.max(recent.min(level.bounds.nominal)),
        };
        let limits = shares::limits(&Vec::from_iter(current.iter().map(|level| (level.bounds, wanted(level)))));
        for (level, limit) in current.iter_mut().zip(limits) {
            level.current_limit = limit;
            level.seats.limit = if level.is_exempt { u32::MAX } else { limit };
            level.dispatch(now);
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn lasting_demand_borrows_and_the_lender_takes_its_seats_back() {
        let level = |name| {
            let limited = json!({"nominalConcurrencyShares": 1, "lendablePercent": 50});
            json!({"metadata": {"name": name}, "spec": {"type": "Limited", "limited": limited}})
        };
        let schema = |name| json!({"metadata": {"name": name}, "spec": {"priorityLevelConfiguration": {"name": name}}});
        let start = Instant::now();
        let mut levels = Levels::new(8, 2, start);
        levels.configure(&["a", "b"].map(schema), &["a", "b"].map(level), start);
        let mut admitted = |index: usize, periods: u32| {
            let (schema, now) = (levels.schemas[index].clone(), start + LOAN_PERIOD * periods);
            let arrivals = (0..10)
                .map(|_| levels.arrive(&schema, Need { flow: 0, seats: 1, is_local: false }, now, || unreachable!()));
            arrivals.filter(|arrival| matches!(arrival, Arrival::Runs(_))).count()
        };
        assert_eq!([0, 1, 2, 3].map(|periods| admitted(0, periods)), [4, 1, 1, 0]);
        assert_eq!(admitted(1, 3), 4);
        assert_eq!(levels.by_name["a"].current_limit, 4);
    }
}
