//! The spec of a Job, which a CronJob holds too: its counts, and its policies for failure and success.

use keelson_primitives::JsonExt;
use keelson_rules::Indexes;
use serde_json::Value;

use crate::defaults::Defaults;
use crate::groups::core::pod;
use crate::validation::Seen;
use crate::{Context, Field};

/// The status lists indexes, and these two limits keep it small enough to store.
const MANY_INDEXES: i64 = 100_000;
const MAX_OPEN_INDEXES: i64 = 10_000;
const MAX_RULES: usize = 20;

const COUNTS: [&str; 7] = [
    "parallelism",
    "completions",
    "activeDeadlineSeconds",
    "backoffLimit",
    "ttlSecondsAfterFinished",
    "backoffLimitPerIndex",
    "maxFailedIndexes",
];
const NEEDS_INDEXES: &str = "requires indexed completion mode";

/// Whether each pod has an index of its own.
pub fn is_indexed(spec: &Value) -> bool {
    spec.str_at("completionMode") == "Indexed"
}

/// Fills in the defaults that apply in a CronJob too.
pub fn default(spec: &mut Value) {
    spec.within("template", pod::default_template).each("podFailurePolicy.rules", |rule| {
        rule.each("onPodConditions", |pattern| _ = pattern.or_set_text("status", "True"));
    });
}

/// Checks everything but the selector.
pub fn validate(spec: Field, context: Context) {
    for count in COUNTS {
        spec.optional(count).non_negative();
    }
    spec.optional("managedBy").max_bytes(63).domain_prefixed_path();
    validate_indexing(spec);
    let failure_policy = spec.optional("podFailurePolicy");
    let rules = failure_policy.field("rules");
    rules.max_items(MAX_RULES).items().for_each(|rule| validate_failure_rule(rule, &spec));
    let success_policy = spec.optional("successPolicy").must(is_indexed(&spec), NEEDS_INDEXES);
    let rules = success_policy.when(is_indexed(&spec)).field("rules");
    let rules = rules.require("at least one rules must be specified when the successPolicy is specified");
    rules.max_items(MAX_RULES).items().for_each(|rule| validate_success_rule(rule, spec.int_at("completions")));
    let replacements: &[&str] = if failure_policy.is_null() { &["Failed", "TerminatingOrFailed"] } else { &["Failed"] };
    spec.optional("podReplacementPolicy").one_of(replacements);

    pod::validate_template(spec.field("template"), context);
    let restart = spec.field("template.spec.restartPolicy");
    match restart.str() {
        // The pod's default, so most likely it was left out.
        "Always" => restart.missing(r#"valid values: "OnFailure", "Never""#),
        "OnFailure" if !failure_policy.is_null() => {
            restart.invalid(r#"only "Never" is supported when podFailurePolicy is specified"#);
        }
        _ => _ = restart.one_of(&["OnFailure", "Never"]),
    }
}

/// Warns of what is allowed but unwise.
pub fn warn(spec: Field, old: &Value) {
    let is_huge = spec.int_at("completions") > MANY_INDEXES && spec.int_at("parallelism") > MAX_OPEN_INDEXES;
    spec.when(is_indexed(&spec) && is_huge).if_changed(old).warn(
        "In Indexed Jobs with a number of completions higher than 10^5 and a parallelism higher than 10^4, \
         Kubernetes might not be able to track completedIndexes when a big number of indexes fail",
    );
    pod::warn_of_template(spec.field("template").if_changed(old.at("template")));
}

fn at_most(count: Field, max: i64, circumstance: &str) {
    count.when(count.int() > max).invalid(&format!("must be less than or equal to {max}{circumstance}"));
}

fn validate_indexing(spec: Field) {
    let (per_index, max_failed) = (spec.optional("backoffLimitPerIndex"), spec.optional("maxFailedIndexes"));
    spec.field("backoffLimitPerIndex").when(!max_failed.is_null()).require_set("when maxFailedIndexes is specified");
    match spec.optional("completionMode").one_of(&["NonIndexed", "Indexed"]).as_str() {
        Some("Indexed") => {}
        None | Some("NonIndexed") => return [per_index, max_failed].iter().for_each(|it| it.invalid(NEEDS_INDEXES)),
        Some(_) => return,
    }
    let completions = spec.field("completions").require_set("when completion mode is Indexed");
    let parallelism = spec.optional("parallelism");
    at_most(parallelism, MANY_INDEXES, " when completion mode is Indexed");
    at_most(max_failed, MANY_INDEXES, "");
    let fits = completions.is_null() || max_failed.int() <= completions.int();
    max_failed.must(fits, "must be less than or equal to completions");
    if completions.int() > MANY_INDEXES && !per_index.is_null() {
        spec.field("maxFailedIndexes").require_set("must be specified when completions is above 100000");
        for count in [parallelism, max_failed] {
            at_most(
                count,
                MAX_OPEN_INDEXES,
                " when completions are above 100000 and used with backoff limit per index",
            );
        }
    }
}

fn validate_failure_rule(rule: Field, spec: &Value) {
    let action = rule.required("action").one_of(&["Count", "FailIndex", "FailJob", "Ignore"]);
    let has_indexes = spec.has("backoffLimitPerIndex");
    action.must(action.str() != "FailIndex" || has_indexes, "requires the backoffLimitPerIndex to be set");
    let exit_codes = rule.optional("onExitCodes").check(|codes| validate_exit_codes(codes, spec.at("template.spec")));
    let patterns = rule.field("onPodConditions");
    for pattern in patterns.max_items(MAX_RULES).items() {
        pattern.field("type").qualified_name();
        pattern.required("status").one_of(&["False", "True", "Unknown"]);
    }
    match (exit_codes.is_null(), patterns.is_empty()) {
        (false, false) => rule.invalid("specifying both OnExitCodes and OnPodConditions is not supported"),
        (true, true) => rule.invalid("specifying one of OnExitCodes and OnPodConditions is required"),
        _ => {}
    }
}

fn validate_exit_codes(codes: Field, pod: &Value) {
    let operator = codes.required("operator").one_of(&["In", "NotIn"]).str();
    let name = codes.optional("containerName");
    let mut containers = pod.items_at("containers").iter().chain(pod.items_at("initContainers"));
    name.must(
        containers.any(|container| container.str_at("name") == name.str()),
        "must be one of the container or initContainer names in the pod template",
    );
    let values = codes.field("values");
    values.must(!values.is_empty(), "at least one value is required");
    values.must(values.items().map(Field::int).is_sorted(), "must be ordered");
    let mut seen = Seen::new();
    for value in values.max_items(255).items() {
        value.must(operator != "In" || value.int() != 0, "must not be 0 for the In operator");
        value.when(!seen.insert(value.int())).duplicate();
    }
}

fn validate_success_rule(rule: Field, completions: i64) {
    let (count, indexes) = (rule.optional("succeededCount").non_negative(), rule.optional("succeededIndexes"));
    rule.when(count.is_null() && indexes.is_null())
        .missing("at least one of succeededCount or succeededIndexes must be specified");
    at_most(count, completions, " (the number of specified completions)");
    indexes.max_bytes(64 * 1024).check(|indexes| {
        let parsed = Indexes::parse(indexes.str(), completions)
            .inspect_err(|fault| indexes.invalid(&format!("error parsing succeededIndexes: {fault}")));
        let listed = parsed.unwrap_or_default().count();
        at_most(count, listed, " (the number of indexes in the specified succeededIndexes field)");
    });
}
