//! Checks a namespace's labels, and tells whoever tightens them which pods would no longer be let in.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use keelson_primitives::{JsonExt, Status};
use keelson_rules::pod_security::{Level, Standard};
use serde_json::Value;

use super::PodSecurity;
use super::policy::{LABELS, PREFIX, Policy, field_errors};
use crate::Request;

/// The warnings are a courtesy, so a huge namespace must not hold up its own labelling.
const MAX_PODS_CHECKED: usize = 3000;
const MAX_CHECK_TIME: Duration = Duration::from_millis(500);

impl PodSecurity {
    pub(super) fn check_namespace(&self, request: &Request<'_>, namespace: &Value) -> Result<(), Status> {
        let policy_of = |namespace: &Value| self.0.defaults.for_labels(|key| namespace.label(key).map(str::to_owned));
        let (policy, mut faults) = policy_of(namespace);
        let old = request.old.map(policy_of);
        faults.retain(|fault| old.as_ref().is_none_or(|(_, old_faults)| !old_faults.contains(fault)));
        field_errors(faults).into_result().map_err(|errors| Status::invalid("Namespace", namespace.name(), errors))?;

        let (new, old) = (policy.enforce, old.map(|(old, _)| old.enforce));
        let may_be_stricter = |old: Standard| new.version != old.version || new.level > old.level;
        if old.is_some_and(|old| new.level == Level::Privileged || !may_be_stricter(old)) {
            return Ok(());
        }
        if self.exempts_namespace(namespace.name()) {
            self.warn_of_exemption(request, namespace, policy);
        } else if old.is_some() {
            self.warn_of_existing_pods(request, namespace.name(), new);
        }
        Ok(())
    }

    fn warn_of_exemption(&self, request: &Request<'_>, namespace: &Value, policy: Policy) {
        let ignored = policy.modes().into_iter().zip(LABELS).filter(|(standard, labels)| {
            standard.level != Level::Privileged && labels.iter().any(|key| namespace.label(key).is_some())
        });
        let ignored: Vec<_> =
            ignored.map(|(standard, [key, _])| format!("{}={standard}", &key[PREFIX.len()..])).collect();
        if !ignored.is_empty() && policy != self.0.defaults {
            let (name, ignored) = (namespace.name(), ignored.join(", "));
            let warning =
                format!("namespace {name:?} is exempt from Pod Security, and the policy ({ignored}) will be ignored");
            request.origin.warn(warning);
        }
    }

    fn warn_of_existing_pods(&self, request: &Request<'_>, namespace: &str, standard: Standard) {
        // For each list of reasons: the first pod that has it, and how many more do.
        let mut offenders = BTreeMap::<String, (String, usize)>::new();
        let (started, mut checked) = (Instant::now(), 0);
        let total = request.cluster.visit("pods", namespace, &mut |pod| {
            let violations = if self.exempts_runtime_class(pod) { Vec::new() } else { standard.violations(pod) };
            if !violations.is_empty() {
                let reasons = violations.iter().map(|it| it.reason).collect::<Vec<_>>().join(", ");
                offenders.entry(reasons).and_modify(|(_, more)| *more += 1).or_insert((pod.name().to_owned(), 0));
            }
            checked += 1;
            let goes_on = checked < MAX_PODS_CHECKED && started.elapsed() < MAX_CHECK_TIME;
            if goes_on { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        });

        let warn = |warning| request.origin.warn(warning);
        if checked < total {
            warn(format!(
                "new PodSecurity enforce level only checked against the first {checked} of {total} existing pods"
            ));
        }
        if !offenders.is_empty() {
            warn(format!(
                "existing pods in namespace {namespace:?} violate the new PodSecurity enforce level \"{standard}\""
            ));
        }
        let lines = offenders.into_iter().map(|(reasons, (first, more))| match more {
            0 => format!("{first}: {reasons}"),
            1 => format!("{first} (and 1 other pod): {reasons}"),
            _ => format!("{first} (and {more} other pods): {reasons}"),
        });
        let mut lines: Vec<_> = lines.collect();
        lines.sort();
        lines.into_iter().for_each(warn);
    }
}
