//! Ratcheting: a rule that is newer than some stored objects does not block updates to those that already break it.

use keelson_primitives::{FieldError, FieldErrors};
use serde_json::Value;

use super::{Field, Walk};

/// A rule that a stored object may break, because it was added later or depends on a feature gate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ratchet {
    /// Only the very address or range that was stored is excused.
    AmbiguousAddress,
    DeletionCost,
    /// Only the very CEL expression that was stored is excused.
    Expression,
    HostNamespaceSysctl,
    IndivisibleHugePages,
    InitContainerResizeRestart,
    LabelKeys,
    LabelSelectorValue,
    NodeSelectorValue,
    RestartAction,
    SeLinuxChangePolicy,
    TokenPath,
    TolerationOperator,
    UserNamespaceDevices,
    UserNamespaceHostNetwork,
}

/// The errors of a walk.
#[derive(Default)]
pub(super) struct Findings {
    pub errors: FieldErrors,
    /// The index of each error that breaks a ratcheted rule, in order.
    pub ratcheted: Vec<(usize, Ratchet)>,
}

impl Findings {
    /// What an old error must share with a new one to excuse it.
    fn excuse(error: &FieldError, rule: Ratchet) -> (u8, Option<&Value>) {
        let value = error.value.as_ref().filter(|_| matches!(rule, Ratchet::AmbiguousAddress | Ratchet::Expression));
        (rule as u8, value)
    }
}

impl Walk {
    /// Runs rules on a changed object, and leaves out the ratcheted errors that `old_rules` find in the old one too.
    /// The old object is looked at only if there are such errors.
    pub fn ratcheted_errors(
        (object, rules): (&Value, impl FnOnce(Field)),
        (old, old_rules): (&Value, impl FnOnce(Field)),
    ) -> FieldErrors {
        let found = Self::findings(object, rules);
        if found.ratcheted.is_empty() {
            return found.errors;
        }
        let before = Self::findings(old, old_rules);
        let excuses: std::collections::HashSet<_> =
            before.ratcheted.iter().map(|&(index, rule)| Findings::excuse(&before.errors[index], rule)).collect();
        let mut ratcheted = found.ratcheted.into_iter().peekable();
        let mut errors = FieldErrors::new();
        for (index, error) in found.errors.into_iter().enumerate() {
            let rule = ratcheted.next_if(|(at, _)| *at == index);
            if !rule.is_some_and(|(_, rule)| excuses.contains(&Findings::excuse(&error, rule))) {
                errors.push(error);
            }
        }
        errors
    }
}
