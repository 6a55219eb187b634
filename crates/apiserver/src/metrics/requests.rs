//! Counts, times and sizes of requests and of watch events.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU16, AtomicU64};
use std::time::Instant;

use http_body::Body as _;
use http_body_util::BodyExt;
use keelson_metrics::{Histogram, Page};
use parking_lot::Mutex;

use super::labels::Labels;
use crate::registry::{Named, Registry};
use crate::wire::body::{RequestBody, Response};

#[rustfmt::skip]
const SECONDS: [f64; 23] = [
    0.005, 0.025, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8, 1.0, 1.25, 1.5, 2.0, 3.0, 4.0, 5.0, 6.0, 8.0, 10.0, 15.0, 20.0, 30.0,
    45.0, 60.0,
];
const RESPONSE_BYTES: [f64; 7] = [1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9];
const EVENT_BYTES: [f64; 8] = [1024.0, 2048.0, 4096.0, 8192.0, 16384.0, 32768.0, 65536.0, 131072.0];
const BODY_BYTES: [f64; 31] = {
    let (mut bounds, mut i) = ([0.0; 31], 0);
    while i < bounds.len() {
        bounds[i] = 5e4 + 1e5 * i as f64;
        i += 1;
    }
    bounds
};

const LABELS: &[&str] = &["component", "group", "resource", "scope", "subresource", "verb", "version"];
const WITH_DRY_RUN: &[&str] = &["component", "dry_run", "group", "resource", "scope", "subresource", "verb", "version"];

type Pairs<'a> = Vec<(&'static str, &'a str)>;

/// The requests that have the same labels.
#[derive(Clone)]
struct Series {
    running: u64,
    by_code: BTreeMap<u16, u64>,
    seconds: Histogram,
    body_bytes: Histogram,
    response_bytes: Histogram,
}

impl Default for Series {
    fn default() -> Self {
        let [seconds, body_bytes, response_bytes] = [&SECONDS[..], &BODY_BYTES, &RESPONSE_BYTES].map(Histogram::new);
        Self { running: 0, by_code: BTreeMap::new(), seconds, body_bytes, response_bytes }
    }
}

/// All that one server has measured.
#[derive(Default)]
pub struct Requests {
    series: Mutex<HashMap<Labels, Arc<Mutex<Series>>>>,
    /// By group, resource and version.
    events: Mutex<BTreeMap<[Cow<'static, str>; 3], WatchEvents>>,
}

/// The sizes of the events that one resource's watchers were sent.
#[derive(Clone)]
pub struct WatchEvents(Arc<Mutex<Histogram>>);

impl WatchEvents {
    pub fn observe(&self, bytes: usize) {
        self.0.lock().observe(bytes as f64);
    }
}

/// One request, which counts as running until this is dropped.
pub struct Measurement {
    labels: Labels,
    series: Arc<Mutex<Series>>,
    started: Instant,
    body_bytes: u64,
    /// 0 if the client left before there was an answer.
    code: AtomicU16,
    response_bytes: AtomicU64,
}

impl Measurement {
    /// Whether the request may rightly go on for hours.
    pub fn is_long_running(&self) -> bool {
        self.labels.is_long_running()
    }

    /// Notes the answer. One that is streamed keeps the measurement until its last byte.
    pub fn follow(self: Arc<Self>, response: Response) -> Response {
        self.code.store(response.status().as_u16(), Relaxed);
        if let Some(size) = response.body().size_hint().exact() {
            self.response_bytes.store(size, Relaxed);
            return response;
        }
        response.map(|body| {
            let counted = body.map_frame(move |frame| {
                self.response_bytes.fetch_add(frame.data_ref().map_or(0, |data| data.len() as u64), Relaxed);
                frame
            });
            counted.boxed_unsync()
        })
    }
}

impl Drop for Measurement {
    fn drop(&mut self) {
        let seconds = self.started.elapsed().as_secs_f64();
        let mut series = self.series.lock();
        series.running -= 1;
        *series.by_code.entry(*self.code.get_mut()).or_default() += 1;
        series.seconds.observe(seconds);
        if self.labels.is_read() {
            series.response_bytes.observe(*self.response_bytes.get_mut() as f64);
        } else {
            series.body_bytes.observe(self.body_bytes as f64);
        }
    }
}

impl Requests {
    pub fn begin(
        &self,
        registry: &Registry,
        request: &http::Request<RequestBody>,
        is_authenticated: bool,
    ) -> Arc<Measurement> {
        let labels = Labels::of(registry, request, is_authenticated);
        let series = self.series.lock().entry(labels.clone()).or_default().clone();
        series.lock().running += 1;
        let (started, body_bytes) = (Instant::now(), request.body().announced_size());
        Arc::new(Measurement { labels, series, started, body_bytes, code: 0.into(), response_bytes: 0.into() })
    }

    pub fn watch_events(&self, resource: &Named) -> WatchEvents {
        let new = || WatchEvents(Arc::new(Mutex::new(Histogram::new(&EVENT_BYTES))));
        let key = [&resource.group, &resource.plural, &resource.version].map(Clone::clone);
        self.events.lock().entry(key).or_insert_with(new).clone()
    }

    /// Drops the series of a resource that is no longer served.
    pub fn forget(&self, group: &str, plural: &str) {
        self.series.lock().retain(|labels, _| labels.group != group || labels.resource != plural);
        self.events.lock().retain(|key, _| key[0] != group || key[1] != plural);
    }

    pub(super) fn write(&self, page: &mut Page) {
        let shared: Vec<_> =
            self.series.lock().iter().map(|(labels, series)| (labels.clone(), series.clone())).collect();
        let all: BTreeMap<_, _> = shared.into_iter().map(|(labels, series)| (labels, series.lock().clone())).collect();
        write_counts(&all, page);
        write_histograms(&all, page);

        let events = self.events.lock().clone();
        fn labels<'a>([group, resource, version]: &'a [Cow<'_, str>; 3]) -> [(&'static str, &'a str); 3] {
            [("group", group), ("resource", resource), ("version", version)]
        }
        page.family("apiserver_watch_events_total", "counter", "Events sent to watchers.");
        events.iter().for_each(|(key, sizes)| page.sample(&labels(key), sizes.0.lock().count()));
        page.family("apiserver_watch_events_sizes", "histogram", "Bytes in an event sent to a watcher.");
        events.iter().for_each(|(key, sizes)| page.histogram(&labels(key), &sizes.0.lock().clone()));
    }
}

fn write_counts(all: &BTreeMap<Labels, Series>, page: &mut Page) {
    page.family("apiserver_request_total", "counter", "Finished requests.");
    for (labels, series) in all {
        for (code, count) in &series.by_code {
            page.sample(&[&[("code", code.to_string().as_str())], &labels.pick(WITH_DRY_RUN)[..]].concat(), count);
        }
    }

    page.family("apiserver_current_inflight_requests", "gauge", "Requests in progress, without long-running ones.");
    for (kind, is_read) in [("mutating", false), ("readOnly", true)] {
        let of_kind = all.iter().filter(|(labels, _)| !labels.is_long_running() && labels.is_read() == is_read);
        page.sample(&[("request_kind", kind)], of_kind.map(|(_, series)| series.running).sum::<u64>());
    }

    page.family("apiserver_longrunning_requests", "gauge", "Open watches, logs, streams and proxied requests.");
    let mut running = BTreeMap::<_, u64>::new();
    for (labels, series) in all.iter().filter(|(labels, _)| labels.is_long_running()) {
        *running.entry(labels.pick(LABELS)).or_default() += series.running;
    }
    running.iter().for_each(|(labels, count)| page.sample(labels, count));

    page.family("apiserver_requested_deprecated_apis", "gauge", "1 for each deprecated resource that was asked for.");
    let names = ["group", "removed_release", "resource", "subresource", "version"];
    let deprecated: BTreeSet<_> = all.keys().filter(|it| it.is_deprecated).map(|it| it.pick(&names)).collect();
    deprecated.iter().for_each(|labels| page.sample(labels, 1));
}

fn write_histograms(all: &BTreeMap<Labels, Series>, page: &mut Page) {
    let mut write = |name, help, histogram: fn(&Series) -> &Histogram, pick: fn(&Labels) -> Option<Pairs<'_>>| {
        let mut merged = BTreeMap::<_, Histogram>::new();
        for (labels, series) in all.iter().filter_map(|(labels, series)| Some((pick(labels)?, histogram(series)))) {
            merged.entry(labels).and_modify(|sum| sum.absorb(series)).or_insert_with(|| series.clone());
        }
        page.family(name, "histogram", help);
        merged.iter().for_each(|(labels, histogram)| page.histogram(labels, histogram));
    };
    write("apiserver_request_duration_seconds", "Time to answer.", |it| &it.seconds, |it| Some(it.pick(WITH_DRY_RUN)));
    write(
        "apiserver_request_sli_duration_seconds",
        "Time to answer, without time spent in queues and webhooks.",
        |it| &it.seconds,
        |it| Some(it.pick(LABELS)),
    );
    write(
        "apiserver_response_sizes",
        "Bytes in the answer to a read.",
        |it| &it.response_bytes,
        |it| Some(it.pick(LABELS)),
    );
    write(
        "apiserver_request_body_size_bytes",
        "Bytes that a write announced for its body.",
        |it| &it.body_bytes,
        |it| Some(vec![("group", &it.group), ("resource", &it.resource), ("verb", it.body_verb()?)]),
    );
}
