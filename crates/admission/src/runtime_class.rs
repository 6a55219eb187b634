//! Gives a pod the overhead and the scheduling rules of its runtime class.

use async_trait::async_trait;
use keelson_primitives::{JsonExt, Status};
use keelson_rules::resource_list;
use serde_json::Value;

use crate::{Mutation, Operation, Plugin, Request};

const OVERHEAD_DIFFERS: &str = "pod rejected: Pod's Overhead doesn't match RuntimeClass's defined Overhead";

pub struct RuntimeClass;

#[async_trait]
impl Plugin for RuntimeClass {
    fn handles(&self, request: &Request<'_>) -> bool {
        request.is(Operation::Create, "pods")
    }

    async fn mutate(&self, request: &Request<'_>, pod: &mut Value) -> Result<Mutation, Status> {
        let Some(class) = class_of(request, pod)? else { return Ok(Mutation::Unchanged) };
        if class.has("overhead") {
            if pod.has("spec.overhead") && !has_overhead_of(pod, &class) {
                return Err(request.forbid(pod, OVERHEAD_DIFFERS));
            }
            pod.set_at("spec.overhead", class.at("overhead.podFixed").clone());
        }
        if class.has("scheduling") {
            confine(pod, class.at("scheduling")).map_err(|why| request.forbid(pod, why))?;
        }
        Ok(Mutation::Changed)
    }

    async fn validate(&self, request: &Request<'_>, pod: &Value) -> Result<(), Status> {
        let why = match class_of(request, pod)?.filter(|class| class.has("overhead")) {
            Some(class) if !has_overhead_of(pod, &class) => OVERHEAD_DIFFERS,
            None if pod.has("spec.overhead") => {
                "pod rejected: Pod Overhead set without corresponding RuntimeClass defined Overhead"
            }
            _ => return Ok(()),
        };
        Err(request.forbid(pod, why))
    }
}

fn class_of(request: &Request<'_>, pod: &Value) -> Result<Option<Value>, Status> {
    let Some(name) = pod.at("spec.runtimeClassName").as_str() else { return Ok(None) };
    match request.cluster.get("runtimeclasses.node.k8s.io", "", name) {
        None => Err(request.forbid(pod, format_args!("pod rejected: RuntimeClass {name:?} not found"))),
        class => Ok(class),
    }
}

fn has_overhead_of(pod: &Value, class: &Value) -> bool {
    resource_list(pod.at("spec.overhead")) == resource_list(class.at("overhead.podFixed"))
}

/// Adds the class's node selector and tolerations to the pod's own.
fn confine(pod: &mut Value, scheduling: &Value) -> Result<(), String> {
    for (key, wanted) in scheduling.entries_at("nodeSelector") {
        let own = pod.ensure_object("spec.nodeSelector").entry(key).or_insert_with(|| wanted.clone());
        if own != wanted {
            let (wanted, own) = (wanted.str_at(""), own.str_at(""));
            return Err(format!(
                "conflict: runtimeClass.scheduling.nodeSelector[{key}] = {wanted}; pod.spec.nodeSelector[{key}] = {own}"
            ));
        }
    }
    let all = [pod.items_at("spec.tolerations"), scheduling.items_at("tolerations")].concat();
    let mut needed: Vec<Value> = Vec::new();
    for (i, toleration) in all.iter().enumerate() {
        let later = all[i..].iter().filter(|other| *other != toleration);
        if !needed.iter().chain(later).any(|other| covers(other, toleration)) {
            needed.push(toleration.clone());
        }
    }
    pod.set_at("spec.tolerations", needed);
    Ok(())
}

/// Whether `wide` makes `narrow` redundant.
fn covers(wide: &Value, narrow: &Value) -> bool {
    let same = |field| wide.str_at(field) == narrow.str_at(field);
    let seconds = |toleration: &Value| toleration.i64_at("tolerationSeconds").unwrap_or(i64::MAX);
    let values = match wide.str_at("operator") {
        "Exists" => same("key") || !wide.has("key"),
        "Equal" | "" => same("key") && same("value") && narrow.str_at("operator") == "Equal",
        _ => false,
    };
    let lasts = wide.str_at("effect") != "NoExecute" || seconds(wide) >= seconds(narrow);
    wide == narrow || (values && lasts && (same("effect") || !wide.has("effect")))
}
