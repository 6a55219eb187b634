//! The `flowcontrol.apiserver.k8s.io` group.

mod flow_schema;
mod priority_level;

use serde_json::{Value, json};

use crate::validation::Seen;
use crate::{Field, Resource};

const V1: (&str, &str) = ("flowcontrol.apiserver.k8s.io", "v1");
const EXEMPT: &str = "exempt";
const CATCH_ALL: &str = "catch-all";

pub const RESOURCES: &[Resource] = &[flow_schema::RESOURCE, priority_level::RESOURCE];

/// The FlowSchemas and PriorityLevelConfigurations that every cluster has, each with its `kind`.
pub fn mandatory_flow_control() -> Vec<Value> {
    let object = |kind, name, spec: Option<Value>| {
        let metadata = json!({"name": name, "annotations": {"apf.kubernetes.io/autoupdate-spec": "true"}});
        json!({"kind": kind, "metadata": metadata, "spec": spec})
    };
    let pair = |name| {
        [
            object(priority_level::RESOURCE.kind, name, priority_level::fixed_spec(name)),
            object(flow_schema::RESOURCE.kind, name, flow_schema::fixed_spec(name)),
        ]
    };
    [EXEMPT, CATCH_ALL].into_iter().flat_map(pair).collect()
}

fn validate_conditions(object: Field) {
    let mut types = Seen::new();
    object.each("status.conditions").for_each(|condition| _ = condition.field("type").unique(&mut types).require(""));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{check_updates, create};

    #[test]
    fn mandatory_objects_are_valid_and_fixed() {
        let [exempt_level, exempt, catch_all_level, catch_all] = mandatory_flow_control().try_into().unwrap();
        let (schemas, levels) = (&flow_schema::RESOURCE, &priority_level::RESOURCE);
        #[rustfmt::skip]
        let cases = [
            (schemas, exempt,          "/spec/matchingPrecedence",      &["spec Invalid"][..]),
            (schemas, catch_all,       "/spec/matchingPrecedence",      &["spec Invalid"]),
            (levels,  catch_all_level, "/spec/limited/lendablePercent", &["spec Invalid"]),
            (levels,  exempt_level,    "/spec/exempt/lendablePercent",  &[]),
        ];
        for (resource, object, pointer, faults) in cases {
            check_updates(resource, &create(resource, object), "", &[(pointer, json!(50), faults)]);
        }
    }
}
