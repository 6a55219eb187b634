//! Slices, for a runtime whose cgroups systemd manages. systemd is told each limit, since a reload resets the files.

use std::process::{Command, Stdio};

use super::limits::{CPU_PERIOD_MICROS, cpu_weight};
use crate::api::Resources;
use crate::error::{Context, Result, fail};

/// Calls a method of systemd's manager. The first argument is the signature of the rest, as `busctl` takes them.
pub fn call(method: &str, arguments: &[&str]) -> Result<()> {
    let manager = ["org.freedesktop.systemd1", "/org/freedesktop/systemd1", "org.freedesktop.systemd1.Manager"];
    let mut command = Command::new("busctl");
    command.arg("call").args(manager).arg(method).args(arguments).stdin(Stdio::null());
    let output = command.output().context("cannot run busctl to reach systemd")?;
    if !output.status.success() {
        let (unit, why) = (arguments.get(1).unwrap_or(&""), String::from_utf8_lossy(&output.stderr));
        fail!("systemd refused {method} for {unit}: {}", why.trim());
    }
    Ok(())
}

/// Has a slice started, which systemd does after this returns.
pub fn start_slice(unit: &str) -> Result<()> {
    let head = ["ssa(sv)a(sa(sv))", unit, "replace", "4"];
    let accounts = ["CPUAccounting", "MemoryAccounting", "TasksAccounting", "IOAccounting"].map(|it| [it, "b", "true"]);
    // A slice that systemd still has loaded cannot be defined again.
    call("StartTransientUnit", &[&head, accounts.as_flattened(), &["0"]].concat())
        .or_else(|refusal| call("StartUnit", &["ss", unit, "replace"]).map_err(|_| refusal))
}

pub fn limit_slice(unit: &str, resources: &Resources, v2: bool) -> Result<()> {
    let properties: Vec<_> = properties(resources, v2).map(|(name, value)| (name, value.to_string())).collect();
    let count = properties.len().to_string();
    let mut arguments = vec!["sba(sv)", unit, "true", &count];
    arguments.extend(properties.iter().flat_map(|(name, value)| [*name, "t", value.as_str()]));
    call("SetUnitProperties", &arguments)
}

pub fn stop_slice(unit: &str) -> Result<()> {
    call("StopUnit", &["ss", unit, "replace"])
}

fn properties(resources: &Resources, v2: bool) -> impl Iterator<Item = (&'static str, u64)> {
    let unified = |file: &str| resources.unified.get(file).filter(|_| v2).and_then(|value| value.parse().ok());
    // systemd keeps a quota in whole percents, and rounding down would put it below a container's.
    let per_second = |quota: u64| quota.saturating_mul(1_000_000 / CPU_PERIOD_MICROS).div_ceil(10_000);
    let properties = [
        if v2 { ("CPUWeight", resources.cpu_shares.map(cpu_weight)) } else { ("CPUShares", resources.cpu_shares) },
        ("CPUQuotaPerSecUSec", resources.cpu_quota_micros.map(|quota| per_second(quota).saturating_mul(10_000))),
        (if v2 { "MemoryMax" } else { "MemoryLimit" }, resources.memory_limit_bytes),
        ("MemoryMin", unified("memory.min")),
        ("MemoryLow", unified("memory.low")),
        ("MemoryHigh", unified("memory.high")),
        ("TasksMax", resources.pids_limit),
    ];
    properties.into_iter().filter_map(|(name, value)| Some((name, value?)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quota_rounds_up_to_a_whole_percent() {
        let resources = Resources { cpu_shares: Some(1024), cpu_quota_micros: Some(1500), ..Resources::default() };
        let found: Vec<_> = properties(&resources, true).collect();
        assert_eq!(found, [("CPUWeight", 100), ("CPUQuotaPerSecUSec", 20_000)]);
    }
}
