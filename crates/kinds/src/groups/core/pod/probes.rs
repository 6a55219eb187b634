//! The rules for a container's probes and lifecycle hooks.

use keelson_primitives::{JsonExt, names};

use super::spec::Scope;
use crate::Field;

/// The fields of a container that hold a probe.
pub const PROBES: [&str; 3] = ["livenessProbe", "readinessProbe", "startupProbe"];

/// Checks the probes and hooks of a container that may have them.
pub fn validate(container: Field, scope: &Scope) {
    for name in PROBES {
        let Some(probe) = container.child(name) else { continue };
        validate_handler(probe, scope);
        for count in ["initialDelaySeconds", "timeoutSeconds", "periodSeconds", "successThreshold", "failureThreshold"]
        {
            probe.optional(count).non_negative();
        }
        let grace = probe.optional("terminationGracePeriodSeconds").positive();
        if name == "readinessProbe" {
            grace.invalid("must not be set for readinessProbes");
        } else {
            probe.field("successThreshold").must(probe.int_at("successThreshold") == 1, "must be 1");
        }
    }
    for hook in ["lifecycle.postStart", "lifecycle.preStop"] {
        container.optional(hook).check(|handler| validate_handler(handler, scope));
    }
    if let Some(signal) = container.child("lifecycle.stopSignal") {
        match scope.spec.str_at("os.name") {
            "" => signal.forbidden("may not be set for containers with empty `spec.os.name`"),
            "windows" => _ = signal.one_of(&["SIGKILL", "SIGTERM"]),
            _ => {
                let known = keelson_schema::Catalog::builtin().named("", "v1", "Signal");
                signal.one_of(&known.into_iter().flat_map(|signals| signals.enum_values()).collect::<Vec<_>>());
            }
        }
    }
}

fn validate_handler(handler: Field, scope: &Scope) {
    match handler.union(&["exec", "httpGet", "tcpSocket", "grpc", "sleep"], "handler type") {
        None => handler.missing("must specify a handler type"),
        Some(("exec", exec)) => _ = exec.required("command"),
        Some(("httpGet", get)) => {
            get.field("port").port_or_name();
            get.field("scheme").one_of(&["HTTP", "HTTPS"]);
            let headers = get.optional("httpHeaders");
            headers.items().for_each(|header| _ = headers.text_format(header.str_at("name"), names::http_header_name));
        }
        Some(("sleep", sleep)) => {
            let grace = scope.spec.int_at("terminationGracePeriodSeconds");
            if !(0..=grace).contains(&sleep.int_at("seconds")) {
                let rule = format!("must be non-negative and less than terminationGracePeriodSeconds ({grace})");
                sleep.field("seconds").reported_at(sleep).invalid(&rule);
            }
        }
        Some((_, socket)) => _ = socket.field("port").port_or_name(),
    }
}
