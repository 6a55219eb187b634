//! The views that several components share, so that a process caches each of these resources once.

mod pod;

pub use pod::{DnsName, NamedPort, PodPhase, PodView, Unscheduled};
