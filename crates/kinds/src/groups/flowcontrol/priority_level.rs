//! PriorityLevelConfiguration.

use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use super::{CATCH_ALL, EXEMPT};
use crate::defaults::Defaults;
use crate::validation::metadata;
use crate::{Column, Context, Field, Resource, Strategy, Subresource};

const SHARES: &str = "nominalConcurrencyShares";
/// An earlier version of the API used this to tell zero shares from none.
const RESERVED_ANNOTATION: &str = "flowcontrol.k8s.io/v1beta3-preserve-zero-concurrency-shares";
/// A hand of queues is dealt from this many bits of a flow's hash.
const HASH_BITS: f64 = 60.0;

pub const RESOURCE: Resource = Resource {
    namespaced: false,
    subresources: &[Subresource::STATUS],
    generation_tracks: &["spec"],
    columns: &[
        Column::NAME,
        Column::string("Type", "Whether its requests are limited.", "spec.type"),
        Column::json("NominalConcurrencyShares", "Its share of the server.", |level| limit(level, SHARES)),
        Column::json("Queues", "How many queues it has.", |level| limit(level, "limitResponse.queuing.queues")),
        Column::json("HandSize", "How many one flow uses.", |level| limit(level, "limitResponse.queuing.handSize")),
        Column::json("QueueLengthLimit", "How many requests a queue holds.", |level| {
            limit(level, "limitResponse.queuing.queueLengthLimit")
        }),
        Column::AGE,
    ],
    ..Resource::new(super::V1, "PriorityLevelConfiguration", "prioritylevelconfigurations", &PriorityLevel)
};

fn limit(level: &Value, path: &str) -> Value {
    level.at("spec.limited").opt_at(path).cloned().unwrap_or_else(|| "<none>".into())
}

/// The spec that a mandatory level must have, apart from its `exempt` field.
pub fn fixed_spec(name: &str) -> Option<Value> {
    match name {
        EXEMPT => Some(json!({"type": "Exempt", "exempt": {SHARES: 0, "lendablePercent": 0}})),
        CATCH_ALL => Some(
            json!({"type": "Limited", "limited": {SHARES: 5, "lendablePercent": 0, "limitResponse": {"type": "Reject"}}}),
        ),
        _ => None,
    }
}

struct PriorityLevel;

impl Strategy for PriorityLevel {
    fn default(&self, level: &mut Value) {
        level.within("spec.exempt", |exempt| _ = exempt.or_set(SHARES, 0).or_set("lendablePercent", 0));
        level.within("spec.limited", |limited| _ = limited.or_set(SHARES, 30).or_set("lendablePercent", 0));
        level.within("spec.limited.limitResponse.queuing", |queuing| {
            for (name, default) in [("handSize", 8), ("queues", 64), ("queueLengthLimit", 50)] {
                if queuing.int_at(name) == 0 {
                    queuing.set_at(name, default);
                }
            }
        });
    }

    fn prepare_update(&self, level: &mut Value, old: &Value, context: Context) {
        if context.subresource == "status" {
            metadata::keep_for_status(level, old);
        }
    }

    fn validate(&self, level: Field, _: Context) {
        let (spec, name) = (level.field("spec"), level.value.name());
        if level.annotation(RESERVED_ANNOTATION).is_some() {
            level.field("metadata.annotations").forbidden(&format!("annotation '{RESERVED_ANNOTATION}' is forbidden"));
        }
        let kind = spec.field("type");
        kind.must((name == EXEMPT) == (kind.str() == "Exempt"), "must be 'Exempt' if and only if `name` is 'exempt'");
        match kind.one_of(&["Exempt", "Limited"]).str() {
            "Exempt" => {
                spec.optional("limited").forbidden("must be nil if the type is not Limited");
                validate_shares(spec.optional("exempt"));
            }
            "Limited" => {
                spec.optional("exempt").forbidden("must be nil if the type is Limited");
                validate_limited(spec.field("limited").require_set("must not be empty when type is Limited"));
            }
            _ => {}
        }
        let Some(mut fixed) = fixed_spec(name) else { return };
        if name == EXEMPT {
            fixed.copy_from(&spec, "exempt");
        }
        let except = if name == EXEMPT { " except the 'spec.exempt' field" } else { "" };
        spec.must(fixed == *spec, &format!("spec of '{name}'{except} must equal the fixed value"));
    }

    fn validate_subresource(&self, level: Field, _: &Value, _: Context) {
        super::validate_conditions(level);
    }

    fn reset_fields(&self, subresource: &str) -> Option<&'static [&'static str]> {
        (subresource == "status").then_some(&["metadata", "spec"])
    }
}

fn validate_shares(level: Field) {
    for amount in [level.optional(SHARES), level.optional("borrowingLimitPercent")] {
        amount.must(amount.int() >= 0, "must be a non-negative integer");
    }
    level.optional("lendablePercent").range(0..=100);
}

fn validate_limited(limited: Field) {
    validate_shares(limited);
    let response = limited.field("limitResponse");
    match response.field("type").one_of(&["Queue", "Reject"]).str() {
        "Reject" => response.optional("queuing").forbidden("must be nil if limited.limitResponse.type is not Queue"),
        "Queue" => validate_queuing(
            response.field("queuing").require_set("must not be empty if limited.limitResponse.type is Queue"),
        ),
        _ => {}
    }
}

fn validate_queuing(queuing: Field) {
    let [_, queues, hand] = ["queueLengthLimit", "queues", "handSize"]
        .map(|name| queuing.field(name).must(queuing.int_at(name) > 0, "must be positive"));
    queues.must(queues.int() <= 10_000_000, "must not be greater than 10000000");
    let (deck, size) = (queues.int(), hand.int());
    if size > deck {
        hand.invalid(&format!("should not be greater than queues ({deck})"));
    } else if (deck as f64).log2() * size as f64 > HASH_BITS {
        hand.invalid(&format!(
            "required entropy bits of deckSize {deck} and handSize {size} should not be greater than {HASH_BITS}"
        ));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{check_creates, create, row};

    #[test]
    fn rules() {
        let level =
            json!({"spec": {"type": "Limited", "limited": {"limitResponse": {"type": "Queue", "queuing": {}}}}});
        assert_eq!(row(&RESOURCE, &create(&RESOURCE, level.clone())), "a|Limited|30|64|8|50|5m");
        #[rustfmt::skip]
        check_creates(&RESOURCE, level, &[
            ("/spec/type",                                   json!("Exempt"), &["spec.limited Forbidden", "spec.type Invalid"]),
            ("/spec/limited/limitResponse/type",             json!("Reject"), &["spec.limited.limitResponse.queuing Forbidden"]),
            ("/spec/limited/limitResponse/queuing/handSize", json!(10),       &[]),
            ("/spec/limited/limitResponse/queuing/handSize", json!(11),       &["spec.limited.limitResponse.queuing.handSize Invalid"]),
        ]);
    }
}
