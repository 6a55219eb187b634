//! Flow control's metrics and debug dumps, under upstream's names.

use http::StatusCode;
use keelson_metrics::{Histogram, Page};
use keelson_primitives::Status;

use super::FlowControl;
use super::levels::{Counts, Level, Levels, Refusal};
use crate::wire::body::{self, Response};
use crate::wire::query::Query;

/// A metric's name, its help and how to read it.
type Family<Read> = (&'static str, &'static str, Read);
type Gauge<T> = Family<fn(&T) -> u32>;
type Distribution = Family<fn(&Counts) -> &Histogram>;
type Rows = Vec<Vec<String>>;

#[rustfmt::skip]
const LEVEL_GAUGES: [Gauge<Level>; 6] = [
    ("apiserver_flowcontrol_nominal_limit_seats", "A level's own seats.", |it| it.bounds.nominal),
    ("apiserver_flowcontrol_request_concurrency_limit", "A level's own seats.", |it| it.bounds.nominal),
    ("apiserver_flowcontrol_lower_limit_seats", "The seats that a level never lends.", |it| it.bounds.lower),
    ("apiserver_flowcontrol_upper_limit_seats", "The most seats that borrowing can give a level.", |it| it.bounds.upper),
    ("apiserver_flowcontrol_current_limit_seats", "A level's seats after loans.", |it| it.current_limit),
    ("apiserver_flowcontrol_demand_seats_high_watermark", "The most seats that a level wanted lately.", Level::peak_demand),
];

#[rustfmt::skip]
const SCHEMA_GAUGES: [Gauge<Counts>; 5] = [
    ("apiserver_flowcontrol_current_inqueue_requests", "Requests that wait.", |it| it.waiting.requests),
    ("apiserver_flowcontrol_current_inqueue_seats", "The seats that they wait for.", |it| it.waiting.seats),
    ("apiserver_flowcontrol_current_executing_requests", "Requests that have seats.", |it| it.executing.requests),
    ("apiserver_flowcontrol_current_executing_seats", "Seats that are taken.", |it| it.executing.seats),
    ("apiserver_flowcontrol_request_concurrency_in_use", "Seats that are taken.", |it| it.executing.seats),
];

#[rustfmt::skip]
const HISTOGRAMS: [Distribution; 3] = [
    ("apiserver_flowcontrol_request_execution_seconds", "Time in a seat.", |it| &it.execution_seconds),
    ("apiserver_flowcontrol_request_queue_length_after_enqueue", "The length of a queue that was joined.", |it| &it.queue_lengths),
    ("apiserver_flowcontrol_work_estimated_seats", "The seats that a request is worth.", |it| &it.seats),
];

impl FlowControl {
    pub fn write_metrics(&self, page: &mut Page) {
        if !self.settings.priority_and_fairness {
            return;
        }
        let levels = self.current_levels();
        for (name, help, read) in LEVEL_GAUGES {
            page.family(name, "gauge", help);
            levels.by_name.iter().for_each(|(name, level)| page.sample(&[("priority_level", name)], read(level)));
        }
        // Copied, so that requests do not wait while the rest is formatted.
        let copies = levels.by_name.iter().flat_map(|(name, level)| {
            level.counts.iter().map(|(schema, counts)| (schema.clone(), name.clone(), counts.clone()))
        });
        let copies: Vec<_> = copies.collect();
        drop(levels);
        let all = || {
            copies
                .iter()
                .map(|(schema, level, counts)| ([("flow_schema", &**schema), ("priority_level", level)], counts))
        };

        for (name, help, read) in SCHEMA_GAUGES {
            page.family(name, "gauge", help);
            all().for_each(|(labels, counts)| page.sample(&labels, read(counts)));
        }
        page.family("apiserver_flowcontrol_dispatched_requests_total", "counter", "Requests that were given seats.");
        all().for_each(|(labels, counts)| page.sample(&labels, counts.wait_seconds.count()));
        page.family("apiserver_flowcontrol_rejected_requests_total", "counter", "Requests that were given none.");
        for ([schema, level], counts) in all() {
            counts
                .refused
                .iter()
                .for_each(|(why, count)| page.sample(&[schema, level, ("reason", why.as_str())], count));
        }
        page.family("apiserver_flowcontrol_request_wait_duration_seconds", "histogram", "Time in a queue.");
        for ([schema, level], counts) in all() {
            page.histogram(&[("execute", "false"), schema, level], &counts.futile_wait_seconds);
            page.histogram(&[("execute", "true"), schema, level], &counts.wait_seconds);
        }
        for (name, help, read) in HISTOGRAMS {
            page.family(name, "histogram", help);
            all().for_each(|(labels, counts)| page.histogram(&labels, read(counts)));
        }
    }

    /// The answer to a path below `/debug/`.
    pub fn dump(&self, path: &str, query: &Query<'_>) -> Result<Response, Status> {
        let name = path.strip_prefix("api_priority_and_fairness/").filter(|_| self.settings.priority_and_fairness);
        let rows = match name {
            Some("dump_priority_levels") => level_rows(&self.current_levels()),
            Some("dump_queues") => queue_rows(&self.current_levels()),
            Some("dump_requests") => {
                request_rows(&self.current_levels(), !query.text("includeRequestDetails").is_empty())
            }
            _ => return Err(Status::no_such_path()),
        };
        Ok(body::whole(StatusCode::OK, "text/plain; charset=utf-8", table(&rows)))
    }
}

macro_rules! row {
    ($($cell:expr),* $(,)?) => { vec![$($cell.to_string()),*] };
}

fn heading(names: &str) -> Vec<String> {
    names.split_whitespace().map(str::to_owned).collect()
}

fn level_rows(levels: &Levels) -> Rows {
    let mut rows = vec![heading(
        "PriorityLevelName ActiveQueues IsIdle IsQuiescing WaitingRequests ExecutingRequests DispatchedRequests \
         RejectedRequests TimedoutRequests CancelledRequests",
    )];
    for (name, level) in &levels.by_name {
        let refused = |why| level.counts.values().filter_map(|counts| counts.refused.get(&why)).sum::<u64>();
        rows.push(row![
            name,
            level.seats.queues().len(),
            level.demand() == 0,
            level.is_quiescing,
            level.seats.waiting().requests,
            level.seats.executing().requests,
            level.counts.values().map(|counts| counts.wait_seconds.count()).sum::<u64>(),
            refused(Refusal::ConcurrencyLimit) + refused(Refusal::QueueFull),
            refused(Refusal::TimeOut),
            refused(Refusal::Cancelled),
        ]);
    }
    rows
}

fn queue_rows(levels: &Levels) -> Rows {
    /// Of a level with more queues than this, the rest are shown only while they are in use.
    const ALWAYS_SHOWN: u32 = 512;
    let mut rows = vec![heading(
        "PriorityLevelName Index PendingRequests ExecutingRequests SeatsInUse NextDispatchR InitialSeatsSum",
    )];
    for (name, level) in &levels.by_name {
        let (in_use, shown) = (level.seats.queues(), level.seats.queuing.map_or(0, |it| it.queues.min(ALWAYS_SHOWN)));
        for index in (0..shown).chain(in_use.range(shown..).map(|(index, _)| *index)) {
            rows.push(in_use.get(&index).map_or_else(
                || row![name, index, 0, 0, 0, "0.00000000ss", 0],
                |queue| {
                    let wanted: u32 = queue.waiting.iter().map(|waiting| waiting.need.seats).sum();
                    let (executing, served) = (queue.executing, format!("{:.8}ss", queue.served));
                    row![name, index, queue.waiting.len(), executing.requests, executing.seats, served, wanted]
                },
            ));
        }
    }
    rows
}

fn request_rows(levels: &Levels, with_details: bool) -> Rows {
    // The misspelling is upstream's, and scripts look for it.
    let mut rows = vec![heading(
        "PriorityLevelName FlowSchemaName QueueIndex RequestIndexInQueue FlowDistingsher ArriveTime InitialSeats",
    )];
    if with_details {
        rows[0].extend(heading("UserName Verb APIPath Namespace Name APIVersion Resource SubResource"));
    }
    let now = jiff::Timestamp::now();
    for (name, level) in &levels.by_name {
        for (index, queue) in level.seats.queues() {
            for (position, waiting) in queue.waiting.iter().enumerate() {
                let caller = &waiting.caller;
                let arrived = now.checked_sub(caller.arrived.elapsed()).unwrap_or(now);
                let flow = caller.distinguisher.escape_debug();
                let mut row = row![name, caller.schema.name, index, position, flow, arrived, waiting.need.seats];
                row.extend(caller.details.iter().filter(|_| with_details).map(|text| text.escape_debug().to_string()));
                rows.push(row);
            }
        }
    }
    rows
}

/// Cells end in commas and are padded into columns, as far as they are of an ordinary length.
fn table(rows: &Rows) -> String {
    const WIDEST_COLUMN: usize = 80;
    let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0).min(WIDEST_COLUMN) + 1;
    let widths: Vec<_> = (0..rows[0].len()).map(width).collect();
    let line = |row: &Vec<String>| {
        let padded: String =
            row.iter().zip(&widths).map(|(cell, width)| format!("{:width$} ", format!("{cell},"))).collect();
        let padded = padded.trim_end();
        format!("{}\n", padded.strip_suffix(',').unwrap_or(padded))
    };
    rows.iter().map(line).collect()
}
