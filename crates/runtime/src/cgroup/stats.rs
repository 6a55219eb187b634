//! Reads the kernel's counters, for a cgroup of either version and for the whole machine.

use std::fs;
use std::path::Path;

use super::Cgroup;
use crate::error::{Context, Result, fail};
use crate::usage::{Pressure, Stall, Throttling, Usage};

impl Cgroup {
    /// What the processes here and below use.
    pub fn usage(&self) -> Result<Usage> {
        let read = |file: &str| {
            let controller = file.split('.').next().unwrap_or_default();
            // Beside version 1, the unified hierarchy still has the pressure figures.
            let dir = self.legacy(controller).filter(|_| !file.ends_with(".pressure")).or(self.unified())?;
            fs::read_to_string(dir.join(file)).ok()
        };
        let Some(usage) = (if self.is_v2() { unified_usage(&read) } else { legacy_usage(&read) }) else {
            let dir = self.legacy("memory").or(self.unified()).unwrap_or(Path::new(""));
            fail!("cannot read the counters of the cgroup {}", dir.display());
        };
        let pressure = |file| pressure(&read(file)?);
        Ok(Usage {
            tasks: read("pids.current").and_then(number),
            cpu_pressure: pressure("cpu.pressure"),
            memory_pressure: pressure("memory.pressure"),
            io_pressure: pressure("io.pressure"),
            ..usage
        })
    }
}

fn unified_usage(read: &dyn Fn(&str) -> Option<String>) -> Option<Usage> {
    let (cpu, memory, memory_bytes) = (read("cpu.stat")?, read("memory.stat")?, number(read("memory.current")?)?);
    let nanos = |name| field(&cpu, name).map(|micros| micros.saturating_mul(1000));
    let amount = |name| field(&memory, name).unwrap_or(0);
    let io = read("io.stat");
    let transferred = |key: &str| {
        let amounts = io.as_ref()?.split_whitespace().filter_map(|word| number(word.strip_prefix(key)?));
        Some(amounts.sum())
    };
    Some(Usage {
        cpu_nanos: nanos("usage_usec")?,
        cpu_user_nanos: nanos("user_usec"),
        cpu_system_nanos: nanos("system_usec"),
        throttling: throttling(&cpu, nanos("throttled_usec")),
        memory_bytes,
        working_set_bytes: memory_bytes.saturating_sub(amount("inactive_file")),
        rss_bytes: amount("anon"),
        cache_bytes: field(&memory, "file"),
        page_faults: amount("pgfault"),
        major_page_faults: amount("pgmajfault"),
        oom_kills: read("memory.events").and_then(|events| field(&events, "oom_kill")),
        read_bytes: transferred("rbytes="),
        written_bytes: transferred("wbytes="),
        ..Usage::default()
    })
}

fn legacy_usage(read: &dyn Fn(&str) -> Option<String>) -> Option<Usage> {
    let (memory, memory_bytes) = (read("memory.stat")?, number(read("memory.usage_in_bytes")?)?);
    let (cpu, ticks) = (read("cpu.stat").unwrap_or_default(), read("cpuacct.stat").unwrap_or_default());
    let amount = |name| field(&memory, name).unwrap_or(0);
    let io = read("blkio.throttle.io_service_bytes_recursive");
    let transferred = |key| Some(io.as_ref()?.lines().filter_map(|line| field(line.split_once(' ')?.1, key)).sum());
    Some(Usage {
        cpu_nanos: read("cpuacct.usage").and_then(number).unwrap_or(0),
        cpu_user_nanos: field(&ticks, "user").map(ticks_to_nanos),
        cpu_system_nanos: field(&ticks, "system").map(ticks_to_nanos),
        throttling: throttling(&cpu, field(&cpu, "throttled_time")),
        memory_bytes,
        working_set_bytes: memory_bytes.saturating_sub(amount("total_inactive_file")),
        rss_bytes: amount("total_rss"),
        cache_bytes: field(&memory, "total_cache"),
        page_faults: amount("total_pgfault"),
        major_page_faults: amount("total_pgmajfault"),
        oom_kills: read("memory.oom_control").and_then(|control| field(&control, "oom_kill")),
        read_bytes: transferred("Read"),
        written_bytes: transferred("Write"),
        ..Usage::default()
    })
}

/// What the whole machine uses. Memory is counted as the root cgroup counts it: processes and page cache.
pub fn machine_usage() -> Result<Usage> {
    let read = |path: &str| fs::read_to_string(path).context(format_args!("cannot read {path}"));
    let (stat, memory, events) = (read("/proc/stat")?, read("/proc/meminfo")?, read("/proc/vmstat")?);
    let ticks: Vec<u64> = stat.lines().next().unwrap_or_default().split(' ').filter_map(number).collect();
    let &[user, nice, system, _idle, _waiting, interrupts, soft_interrupts, ..] = &ticks[..] else {
        fail!("cannot understand /proc/stat");
    };
    let (user, system) = (ticks_to_nanos(user + nice), ticks_to_nanos(system + interrupts + soft_interrupts));
    let bytes = |name| field(&memory, name).unwrap_or(0) * 1024;
    let (anonymous, cache) = (bytes("AnonPages:"), bytes("Cached:") + bytes("Buffers:"));
    let pressure = |resource| pressure(&read(&format!("/proc/pressure/{resource}")).ok()?);
    Ok(Usage {
        cpu_nanos: user + system,
        cpu_user_nanos: Some(user),
        cpu_system_nanos: Some(system),
        memory_bytes: anonymous + cache,
        working_set_bytes: (anonymous + cache).saturating_sub(bytes("Inactive(file):")),
        rss_bytes: anonymous,
        cache_bytes: Some(cache),
        page_faults: field(&events, "pgfault").unwrap_or(0),
        major_page_faults: field(&events, "pgmajfault").unwrap_or(0),
        oom_kills: field(&events, "oom_kill"),
        // The fourth field is `RUNNABLE/ALL`.
        tasks: read("/proc/loadavg").ok().and_then(|load| number(load.split_once('/')?.1.split(' ').next()?)),
        cpu_pressure: pressure("cpu"),
        memory_pressure: pressure("memory"),
        io_pressure: pressure("io"),
        ..Usage::default()
    })
}

fn throttling(stat: &str, throttled_nanos: Option<u64>) -> Option<Throttling> {
    let (periods, throttled_periods) = (field(stat, "nr_periods")?, field(stat, "nr_throttled")?);
    Some(Throttling { periods, throttled_periods, throttled_nanos: throttled_nanos? })
}

fn pressure(text: &str) -> Option<Pressure> {
    let stall = |kind| {
        let line = text.lines().find_map(|line| line.strip_prefix(kind))?;
        let value = |key| line.split(' ').find_map(|word| word.strip_prefix(key));
        let average = |key| value(key)?.parse().ok();
        Some(Stall {
            total_micros: number(value("total=")?)?,
            avg10: average("avg10=")?,
            avg60: average("avg60=")?,
            avg300: average("avg300=")?,
        })
    };
    // Older kernels have no `full` line for the CPU.
    Some(Pressure { some: stall("some")?, full: stall("full").unwrap_or_default() })
}

/// The number after `name`, in lines of names and numbers.
fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| number(line.strip_prefix(name)?.strip_prefix(' ')?.split_whitespace().next()?))
}

fn number(text: impl AsRef<str>) -> Option<u64> {
    text.as_ref().trim().parse().ok()
}

fn ticks_to_nanos(ticks: u64) -> u64 {
    ticks.saturating_mul(1_000_000_000 / rustix::param::clock_ticks_per_second())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn files(files: &'static [(&str, &str)]) -> impl Fn(&str) -> Option<String> {
        |name| files.iter().find(|file| file.0 == name).map(|file| file.1.to_owned())
    }

    #[test]
    fn both_versions_give_the_same_figures() {
        let unified = unified_usage(&files(&[
            ("cpu.stat", "usage_usec 7\nnr_periods 5\nnr_throttled 2\nthrottled_usec 3\n"),
            ("memory.current", "100\n"),
            ("memory.stat", "anon 60\nfile_mapped 1\nfile 40\ninactive_file 30\npgfault 9\n"),
            ("io.stat", "8:0 rbytes=1 wbytes=2 rios=9\n8:16 rbytes=10 wbytes=20 rios=9\n"),
        ]));
        let legacy = legacy_usage(&files(&[
            ("cpuacct.usage", "7000\n"),
            ("cpu.stat", "nr_periods 5\nnr_throttled 2\nthrottled_time 3000\n"),
            ("memory.usage_in_bytes", "100\n"),
            ("memory.stat", "rss 1\ntotal_rss 60\ntotal_cache 40\ntotal_inactive_file 30\ntotal_pgfault 9\n"),
            ("blkio.throttle.io_service_bytes_recursive", "8:0 Read 11\n8:0 Write 22\n8:0 Total 33\nTotal 33\n"),
        ]));
        assert_eq!(unified, legacy);
        let usage = unified.unwrap();
        assert_eq!((usage.cpu_nanos, usage.working_set_bytes, usage.written_bytes), (7000, 70, Some(22)));
    }

    #[test]
    fn pressure_needs_no_full_line() {
        let found = pressure("some avg10=1.50 avg60=0.25 avg300=0.00 total=42\n").unwrap();
        assert_eq!((found.some.avg10, found.some.total_micros, found.full), (1.5, 42, Stall::default()));
        assert_eq!(pressure(""), None);
    }
}
