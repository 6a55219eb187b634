//! `/metrics/resource` and `/metrics/cadvisor`, under upstream's names.

use jiff::Timestamp;
use keelson_metrics::Page;
use keelson_rules::{Requirements, Resources};
use keelson_runtime::{DiskUsage, Usage};
use serde::Deserialize;

use super::traffic::{self, Link};
use super::{PodReading, Reading};
use crate::context::Context;

/// The machine, a pod or a container.
struct Subject<'a> {
    namespace: &'a str,
    pod: &'a str,
    container: &'a str,
    /// Stands in for the cgroup's path. Dashboards rely only on `/` being the machine.
    id: String,
    /// The runtime's id of a container, and its image.
    name: &'a str,
    image: &'a str,
    start: Timestamp,
    usage: &'a Usage,
    limits: Resources,
    writable_layer: Option<DiskUsage>,
}

/// A name, a description, and the figure of a subject.
type Family = (&'static str, &'static str, fn(&Subject<'_>) -> Option<f64>);

fn seconds(nanos: u64) -> f64 {
    nanos as f64 / 1e9
}

const CPU: fn(&Subject<'_>) -> Option<f64> = |it| Some(seconds(it.usage.cpu_nanos));
const WORKING_SET: fn(&Subject<'_>) -> Option<f64> = |it| Some(it.usage.working_set_bytes as f64);
const START: Family = ("container_start_time_seconds", "When it started.", |it| Some(it.start.as_second() as f64));
const CONTAINER_CPU: Family = ("container_cpu_usage_seconds_total", "CPU time used.", CPU);
const CONTAINER_MEMORY: Family = ("container_memory_working_set_bytes", "Memory in active use.", WORKING_SET);

#[rustfmt::skip]
const CADVISOR: &[Family] = &[
    START, CONTAINER_CPU, CONTAINER_MEMORY,
    ("container_cpu_user_seconds_total",          "CPU time in user mode.",              |it| it.usage.cpu_user_nanos.map(seconds)),
    ("container_cpu_system_seconds_total",        "CPU time in the kernel.",             |it| it.usage.cpu_system_nanos.map(seconds)),
    ("container_cpu_cfs_periods_total",           "Periods of the CPU limit.",           |it| Some(it.usage.throttling?.periods as f64)),
    ("container_cpu_cfs_throttled_periods_total", "Periods in which the limit was hit.", |it| Some(it.usage.throttling?.throttled_periods as f64)),
    ("container_cpu_cfs_throttled_seconds_total", "Time held back by the limit.",        |it| Some(seconds(it.usage.throttling?.throttled_nanos))),
    ("container_memory_usage_bytes",              "Memory in use, with the page cache.", |it| Some(it.usage.memory_bytes as f64)),
    ("container_memory_rss",                      "Anonymous memory.",                   |it| Some(it.usage.rss_bytes as f64)),
    ("container_memory_cache",                    "Page cache.",                         |it| Some(it.usage.cache_bytes? as f64)),
    ("container_oom_events_total",                "Kills for want of memory.",           |it| Some(it.usage.oom_kills? as f64)),
    ("container_threads",                         "Processes and threads.",              |it| Some(it.usage.tasks? as f64)),
    ("container_fs_reads_bytes_total",            "Bytes read from disks.",              |it| Some(it.usage.read_bytes? as f64)),
    ("container_fs_writes_bytes_total",           "Bytes written to disks.",             |it| Some(it.usage.written_bytes? as f64)),
    ("container_fs_usage_bytes",                  "The size of the writable layer.",     |it| Some(it.writable_layer?.bytes as f64)),
    ("container_spec_memory_limit_bytes",         "The memory limit, or 0.",             |it| Some(it.limits.memory as f64)),
    ("container_spec_cpu_quota",                  "Microseconds allowed in a period.",   |it| (it.limits.milli_cpu > 0).then_some(it.limits.milli_cpu as f64 * 100.0)),
    ("container_spec_cpu_period",                 "Microseconds in a period.",           |it| (it.limits.milli_cpu > 0).then_some(100_000.0)),
    ("container_pressure_cpu_waiting_seconds_total",    "Time that some task waited for CPU.",     |it| Some(it.usage.cpu_pressure?.some.total_micros as f64 / 1e6)),
    ("container_pressure_cpu_stalled_seconds_total",    "Time that all tasks waited for CPU.",     |it| Some(it.usage.cpu_pressure?.full.total_micros as f64 / 1e6)),
    ("container_pressure_memory_waiting_seconds_total", "Time that some task waited for memory.",  |it| Some(it.usage.memory_pressure?.some.total_micros as f64 / 1e6)),
    ("container_pressure_memory_stalled_seconds_total", "Time that all tasks waited for memory.",  |it| Some(it.usage.memory_pressure?.full.total_micros as f64 / 1e6)),
    ("container_pressure_io_waiting_seconds_total",     "Time that some task waited for I/O.",     |it| Some(it.usage.io_pressure?.some.total_micros as f64 / 1e6)),
    ("container_pressure_io_stalled_seconds_total",     "Time that all tasks waited for I/O.",     |it| Some(it.usage.io_pressure?.full.total_micros as f64 / 1e6)),
];

type LinkFamily = (&'static str, &'static str, fn(&Link) -> u64);

#[rustfmt::skip]
const NETWORK: [LinkFamily; 8] = [
    ("container_network_receive_bytes_total",            "Bytes received.",                  |link| link.rx_bytes),
    ("container_network_receive_errors_total",           "Errors in receiving.",             |link| link.rx_errors),
    ("container_network_receive_packets_total",          "Packets received.",                |link| link.packets[0]),
    ("container_network_receive_packets_dropped_total",  "Packets dropped on the way in.",   |link| link.dropped[0]),
    ("container_network_transmit_bytes_total",           "Bytes sent.",                      |link| link.tx_bytes),
    ("container_network_transmit_errors_total",          "Errors in sending.",               |link| link.tx_errors),
    ("container_network_transmit_packets_total",         "Packets sent.",                    |link| link.packets[1]),
    ("container_network_transmit_packets_dropped_total", "Packets dropped on the way out.",  |link| link.dropped[1]),
];

impl<'a> Subject<'a> {
    fn machine(reading: &'a Reading) -> Self {
        let (id, start, usage, limits) = ("/".to_owned(), reading.booted, &reading.machine, Resources::default());
        Self {
            namespace: "",
            pod: "",
            container: "",
            id,
            name: "",
            image: "",
            start,
            usage,
            limits,
            writable_layer: None,
        }
    }

    fn pod(PodReading { pod, status, stats }: &'a PodReading) -> Self {
        Self {
            namespace: &pod.metadata.namespace,
            pod: &pod.metadata.name,
            container: "",
            id: format!("/kubepods/pod{}", pod.metadata.uid),
            name: "",
            image: "",
            start: status.start_time.unwrap_or_default(),
            usage: &stats.usage,
            limits: pod.needs.limits.clone(),
            writable_layer: None,
        }
    }

    fn containers(reading: &'a PodReading) -> impl Iterator<Item = Self> {
        reading.containers().map(move |(stats, status, start)| Self {
            container: &stats.name,
            id: format!("/kubepods/pod{}/{}", reading.pod.metadata.uid, stats.id),
            name: &stats.id,
            image: &status.image,
            start,
            usage: &stats.usage,
            limits: Requirements::deserialize(&status.resources).unwrap_or_default().limits,
            writable_layer: stats.writable_layer,
            ..Self::pod(reading)
        })
    }

    fn short_labels(&self) -> Vec<(&str, &str)> {
        let labels = [("container", self.container), ("namespace", self.namespace), ("pod", self.pod)];
        labels.into_iter().filter(|(_, value)| !value.is_empty()).collect()
    }

    fn labels(&self) -> Vec<(&str, &str)> {
        let Self { namespace, pod, container, id, name, image, .. } = self;
        vec![
            ("container", container),
            ("id", id),
            ("image", image),
            ("name", name),
            ("namespace", namespace),
            ("pod", pod),
        ]
    }
}

/// Samples carry their time, which metrics-server needs.
fn write<'a>(
    page: &mut Page,
    at: Timestamp,
    families: &[Family],
    subjects: &'a [Subject<'a>],
    labels: fn(&'a Subject<'a>) -> Vec<(&'a str, &'a str)>,
) {
    for (name, help, figure) in families {
        let samples: Vec<_> = subjects.iter().filter_map(|subject| Some((subject, figure(subject)?))).collect();
        if !samples.is_empty() {
            page.family(name, if name.ends_with("_total") { "counter" } else { "gauge" }, help);
        }
        for (subject, value) in samples {
            page.sample(&labels(subject), format_args!("{value} {}", at.as_millisecond()));
        }
    }
}

/// The few figures that metrics-server reads.
pub async fn resource_metrics(context: &Context) -> Result<String, String> {
    let (reading, mut page) = (Reading::take(context, false).await?, Page::default());
    let containers: Vec<_> = reading.pods.iter().flat_map(Subject::containers).collect();
    let (pods, machine): (Vec<_>, _) = (reading.pods.iter().map(Subject::pod).collect(), [Subject::machine(&reading)]);
    let pair = |cpu, memory| [(cpu, CONTAINER_CPU.1, CPU), (memory, CONTAINER_MEMORY.1, WORKING_SET)];
    for (families, subjects) in [
        (&[CONTAINER_CPU, CONTAINER_MEMORY, START][..], &containers[..]),
        (&pair("node_cpu_usage_seconds_total", "node_memory_working_set_bytes"), &machine),
        (&pair("pod_cpu_usage_seconds_total", "pod_memory_working_set_bytes"), &pods),
    ] {
        write(&mut page, reading.at, families, subjects, Subject::short_labels);
    }
    Ok(page.into())
}

/// The figures that dashboards take from cAdvisor.
pub async fn cadvisor_metrics(context: &Context) -> Result<String, String> {
    let (reading, mut page) = (Reading::take(context, true).await?, Page::default());
    let pods = reading.pods.iter().flat_map(|pod| std::iter::once(Subject::pod(pod)).chain(Subject::containers(pod)));
    let subjects: Vec<_> = std::iter::once(Subject::machine(&reading)).chain(pods).collect();
    write(&mut page, reading.at, CADVISOR, &subjects, Subject::labels);

    let pods = reading.pods.iter().filter_map(|pod| Some((Subject::pod(pod), traffic::links(pod.stats.network_pid?))));
    let networks: Vec<_> = pods.chain([(Subject::machine(&reading), traffic::links(std::process::id()))]).collect();
    for (name, help, figure) in NETWORK {
        page.family(name, "counter", help);
        for (subject, link) in
            networks.iter().flat_map(|(subject, links)| links.iter().map(move |link| (subject, link)))
        {
            page.sample(&[subject.labels(), vec![("interface", &link.name)]].concat(), figure(link));
        }
    }
    page.family("machine_cpu_cores", "gauge", "The machine's logical processors.");
    page.sample(&[], context.machine.capacity.milli_cpu / 1000);
    page.family("machine_memory_bytes", "gauge", "The machine's memory.");
    page.sample(&[], context.machine.capacity.memory);
    Ok(page.into())
}
