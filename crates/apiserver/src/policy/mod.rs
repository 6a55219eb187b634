//! Admission policies: CEL expressions that change or refuse a request, inside the server.
//!
//! A policy says what to do, and each of its bindings where and with which parameters. `active` keeps them compiled,
//! `invocations` finds those that a request concerns, and `mutating` and `validating` run them.

mod active;
mod compiled;
mod invocations;
mod metrics;
mod mutating;
mod parameters;
mod patches;
mod validating;

use keelson_admission::Settings;
use keelson_metrics::Page;

use self::active::Source;
pub use self::mutating::mutate;
pub use self::parameters::check_access;
pub use self::validating::validate;
use crate::registry::Registry;
use crate::server::Shared;

const GROUP: &str = "admissionregistration.k8s.io";

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Mutating,
    Validating,
}

/// The policies of both phases.
pub struct Policies {
    mutating: Source,
    validating: Source,
}

impl Policies {
    pub fn new(registry: &Registry, settings: &Settings) -> Self {
        let source = |phase| Source::new(phase, registry, settings);
        Self { mutating: source(Phase::Mutating), validating: source(Phase::Validating) }
    }

    pub fn write_metrics(&self, page: &mut Page) {
        self.mutating.checks.write(Phase::Mutating, page);
        self.validating.checks.write(Phase::Validating, page);
    }
}

/// Whether no policy is bound, so that a request need not be shown to any.
pub fn is_idle(server: &Shared) -> bool {
    server.policies.mutating.is_idle(server) && server.policies.validating.is_idle(server)
}
