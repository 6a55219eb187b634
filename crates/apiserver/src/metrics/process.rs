//! The `process_*` metrics. They cover all the components that share this process.

use std::fs;

use keelson_metrics::Page;
use rustix::param::{clock_ticks_per_second, page_size};
use rustix::process::{Resource, getrlimit};

/// A figure that `/proc` does not give is left out.
pub fn write(page: &mut Page) {
    let [own, system] = ["/proc/self/stat", "/proc/stat"].map(|file| fs::read_to_string(file).unwrap_or_default());
    // Numbered as in proc(5). The second field is the command, which may hold anything.
    let field = |number: usize| own.rsplit_once(") ")?.1.split(' ').nth(number - 3)?.parse::<f64>().ok();
    let seconds = |number| Some(field(number)? / clock_ticks_per_second() as f64);
    let booted = system.lines().find_map(|line| line.strip_prefix("btime ")?.parse::<f64>().ok());
    let add = |a: Option<f64>, b: Option<f64>| Some(a? + b?);
    let limit = |resource| Some(getrlimit(resource).current.unwrap_or(u64::MAX) as f64);
    let open = fs::read_dir("/proc/self/fd").ok().map(|entries| entries.count() as f64);
    let resident = field(24).map(|pages| pages * page_size() as f64);
    #[rustfmt::skip]
    let figures = [
        ("process_cpu_seconds_total",        "counter", "User and system time.",     add(seconds(14), seconds(15))),
        ("process_max_fds",                  "gauge",   "The limit on descriptors.", limit(Resource::Nofile)),
        ("process_open_fds",                 "gauge",   "Open descriptors.",         open),
        ("process_resident_memory_bytes",    "gauge",   "Resident memory.",          resident),
        ("process_start_time_seconds",       "gauge",   "The Unix time of start.",   add(booted, seconds(22))),
        ("process_virtual_memory_bytes",     "gauge",   "Virtual memory.",           field(23)),
        ("process_virtual_memory_max_bytes", "gauge",   "The limit on that memory.", limit(Resource::As)),
    ];
    for (name, kind, help, value) in figures {
        if let Some(value) = value {
            page.family(name, kind, help);
            page.sample(&[], value);
        }
    }
}
