//! Places pods on nodes.
//!
//! A pure planner holds the nodes and the waiting pods, and a thin driver connects it to the API. A further rule is
//! one more entry in the list of filters or of scorers.

mod cluster;
mod driver;
mod filters;
mod node;
mod planner;
mod queue;
mod ranking;
mod scores;

pub use driver::run;

/// The `schedulerName` of the pods that this scheduler places, and the source of its events.
const SCHEDULER_NAME: &str = "default-scheduler";
