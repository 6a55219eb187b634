//! The Pod Security Standards: what each level forbids, as of each minor version.

mod baseline;
mod pod;
mod restricted;
#[cfg(test)]
mod tests;

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use serde_json::Value;

use self::pod::Pod;

/// The newest minor version whose rules are known. Later ones are judged by it.
const NEWEST: u64 = 36;

/// How much a pod may ask for. A greater level is stricter.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    #[default]
    Privileged,
    Baseline,
    Restricted,
}

impl FromStr for Level {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "privileged" => Ok(Self::Privileged),
            "baseline" => Ok(Self::Baseline),
            "restricted" => Ok(Self::Restricted),
            _ => Err("must be one of privileged, baseline, restricted"),
        }
    }
}

/// The release whose definition of a level applies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Version {
    #[default]
    Latest,
    Minor(u64),
}

impl FromStr for Version {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text == "latest" {
            return Ok(Self::Latest);
        }
        let canonical = |digits: &str| digits.parse::<u64>().ok().filter(|minor| minor.to_string() == digits);
        text.strip_prefix("v1.").and_then(canonical).map(Self::Minor).ok_or("must be \"latest\" or \"v1.x\"")
    }
}

/// A level at a version, written `baseline:v1.30`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Standard {
    pub level: Level,
    pub version: Version,
}

impl fmt::Display for Standard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let level = match self.level {
            Level::Privileged => "privileged",
            Level::Baseline => "baseline",
            Level::Restricted => "restricted",
        };
        match self.version {
            Version::Latest => write!(f, "{level}:latest"),
            Version::Minor(minor) => write!(f, "{level}:v1.{minor}"),
        }
    }
}

/// One broken rule. Tools match on its wording, which is upstream's.
#[derive(Debug, PartialEq, Eq)]
pub struct Violation {
    /// The rule, in a few words.
    pub reason: &'static str,
    /// What in the pod breaks it.
    pub detail: String,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.reason, self.detail)
    }
}

type Check = fn(&Pod<'_>) -> Option<Violation>;

const ALWAYS: Range<u64> = since(0);
const NEVER: Range<u64> = until(0);

const fn since(minor: u64) -> Range<u64> {
    minor..u64::MAX
}

const fn until(minor: u64) -> Range<u64> {
    0..minor
}

/// Each check in the order of reporting, with the minor versions in which it is part of `baseline` and of
/// `restricted`. A baseline check leaves `restricted` when a stricter one takes its place.
#[rustfmt::skip]
const CHECKS: [(Check, Range<u64>, Range<u64>); 20] = [
    (baseline::app_armor,              ALWAYS,    ALWAYS),
    (baseline::capabilities,           ALWAYS,    until(22)),
    (baseline::host_namespaces,        ALWAYS,    ALWAYS),
    (baseline::host_paths,             ALWAYS,    NEVER),
    (baseline::host_ports,             ALWAYS,    ALWAYS),
    (baseline::probe_hosts,            since(34), since(34)),
    (baseline::privileged,             ALWAYS,    ALWAYS),
    (baseline::proc_mount,             ALWAYS,    until(35)),
    (baseline::se_linux,               ALWAYS,    ALWAYS),
    (baseline::seccomp_annotations,    until(19), until(19)),
    (baseline::seccomp,                since(19), NEVER),
    (baseline::sysctls,                ALWAYS,    ALWAYS),
    (baseline::host_process,           ALWAYS,    ALWAYS),
    (restricted::privilege_escalation, NEVER,     since(8)),
    (restricted::capabilities,         NEVER,     since(22)),
    (restricted::proc_mount,           NEVER,     since(35)),
    (restricted::volumes,              NEVER,     ALWAYS),
    (restricted::run_as_non_root,      NEVER,     ALWAYS),
    (restricted::run_as_user,          NEVER,     since(23)),
    (restricted::seccomp,              NEVER,     since(19)),
];

impl Standard {
    /// The rules that a pod, or a pod template, breaks.
    pub fn violations(self, pod: &Value) -> Vec<Violation> {
        let minor = match self.version {
            Version::Latest => NEWEST,
            Version::Minor(minor) => minor.min(NEWEST),
        };
        let pod = Pod::new(pod, minor);
        let applying = CHECKS.iter().filter(|(_, baseline, restricted)| match self.level {
            Level::Privileged => false,
            Level::Baseline => baseline.contains(&minor),
            Level::Restricted => restricted.contains(&minor),
        });
        applying.filter_map(|(check, ..)| check(&pod)).collect()
    }
}
