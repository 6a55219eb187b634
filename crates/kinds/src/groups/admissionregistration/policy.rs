//! MutatingAdmissionPolicy and ValidatingAdmissionPolicy.

use keelson_primitives::{JsonExt, names};
use serde_json::Value;

use super::matching::{default_matching, validate_match_conditions, validate_match_resources};
use super::{FAILURE_POLICIES, Phase, REINVOCATION_POLICIES};
use crate::defaults::Defaults;
use crate::validation::Seen;
use crate::validation::environments::{Compiler, Purpose};
use crate::validation::expression::{
    is_blank, is_identifier, report, require_expression, validate_expression, validate_message,
};
use crate::validation::metadata::{keep_for_status, validate_conditions, validate_kind_name};
use crate::{Column, Context, Field, Strategy};

const MAX_AUDIT_ANNOTATIONS: usize = 20;
const AUDIT_EXPRESSION_MAX_BYTES: usize = 5 * 1024;
const RESERVED_WORDS: &str = "as break const continue else false for function if import in let loop namespace null package return true var void while";
/// Each type of patch, the field that holds it, and what its expression gives.
const PATCHES: [(&str, &str, Purpose); 2] = [
    ("ApplyConfiguration", "applyConfiguration", Purpose::ApplyConfiguration),
    ("JSONPatch", "jsonPatch", Purpose::JsonPatch),
];

const PARAM_KIND: Column = Column::text("ParamKind", "The kind of the policy's parameters.", |policy| {
    let kind = |kind: &Value| format!("{}/{}", kind.str_at("apiVersion"), kind.str_at("kind"));
    policy.opt_at("spec.paramKind").map_or_else(|| "<unset>".to_owned(), kind)
});
pub const MUTATING_COLUMNS: &[Column] = &[
    Column::NAME,
    Column::count("Mutations", "The number of mutations.", |policy| policy.items_at("spec.mutations").len() as i64),
    PARAM_KIND,
    Column::AGE,
];
pub const VALIDATING_COLUMNS: &[Column] = &[
    Column::NAME,
    Column::count("Validations", "The number of validations.", |policy| {
        policy.items_at("spec.validations").len() as i64
    }),
    PARAM_KIND,
    Column::AGE,
];

pub struct Policy(pub(super) Phase);

impl Strategy for Policy {
    fn default(&self, policy: &mut Value) {
        policy.or_set("spec.failurePolicy", "Fail").within("spec.matchConstraints", default_matching);
    }

    fn prepare_update(&self, policy: &mut Value, old: &Value, context: Context) {
        if context.subresource == "status" {
            keep_for_status(policy, old);
        }
    }

    fn validate(&self, policy: Field, _: Context) {
        let spec = policy.field("spec");
        spec.field("failurePolicy").one_of(FAILURE_POLICIES);
        spec.optional("paramKind").check(validate_param_kind);
        let constraints = spec.field("matchConstraints").require_set("");
        validate_match_resources(constraints, self.0);
        constraints.required("resourceRules");
        let mut compiler = Compiler::new(spec.has("paramKind"));
        validate_match_conditions(spec.optional("matchConditions"), &compiler);
        spec.each("variables").for_each(|variable| validate_variable(variable, &mut compiler));
        if self.0 == Phase::Mutating {
            spec.field("mutations")
                .require("mutations must contain at least one item")
                .items()
                .for_each(|mutation| validate_mutation(mutation, &compiler));
            spec.required("reinvocationPolicy").one_of(REINVOCATION_POLICIES);
        } else if spec.has("validations") || spec.has("auditAnnotations") {
            spec.each("validations").for_each(|validation| validate_validation(validation, &compiler));
            validate_audit_annotations(spec.optional("auditAnnotations"), policy.name(), &compiler);
        } else {
            for list in ["validations", "auditAnnotations"] {
                spec.field(list).missing("validations or auditAnnotations must contain at least one item");
            }
        }
    }

    fn validate_subresource(&self, policy: Field, _: &Value, _: Context) {
        for warning in policy.each("status.typeChecking.expressionWarnings") {
            warning.required("warning");
            let place = warning.field("fieldRef");
            place.when(is_blank(place)).missing("");
        }
        policy.optional("status.conditions").check(validate_conditions);
    }

    fn reset_fields(&self, subresource: &str) -> Option<&'static [&'static str]> {
        (subresource == "status").then_some(&["spec", "metadata"])
    }
}

fn validate_param_kind(params: Field) {
    let api_version = params.required("apiVersion");
    let (group, version) = api_version.str().split_once('/').unwrap_or(("", api_version.str()));
    api_version.when(!group.is_empty()).text_format(group, names::dns_subdomain);
    api_version.text_format(version, names::dns_1035_label);
    params.required("kind").check(validate_kind_name);
}

fn validate_variable(variable: Field, compiler: &mut Compiler) {
    let name = variable.field("name");
    if is_blank(name) {
        name.missing("name is not specified");
    } else {
        let is_reserved = RESERVED_WORDS.split(' ').any(|word| word == name.str());
        name.must(is_identifier(name.str()) && !is_reserved, "name is not a valid CEL identifier");
    }
    let expression = variable.field("expression");
    if is_blank(expression) {
        expression.missing("expression is not specified");
    } else {
        report(expression, compiler.define(name.str(), expression.str()));
    }
}

fn validate_validation(validation: Field, compiler: &Compiler) {
    require_expression(validation.field("expression"), "expression is not specified", compiler, Purpose::Validation);
    let message = validation.optional("messageExpression");
    message.must(!is_blank(message), "must be non-empty if specified");
    validate_expression(message.when(!is_blank(message)), compiler, Purpose::Message);
    validate_message(validation.field("message"));
    validation.optional("reason").one_of(&["Forbidden", "Invalid", "RequestEntityTooLarge"]);
}

fn validate_audit_annotations(annotations: Field, policy_name: &str, compiler: &Compiler) {
    annotations.must(annotations.len() <= MAX_AUDIT_ANNOTATIONS, "must not have more than 20 auditAnnotations");
    let mut keys = Seen::new();
    for annotation in annotations.items() {
        let key = annotation.field("key").unique(&mut keys);
        key.text_format(&format!("{policy_name}/{}", key.str()), names::qualified_name);
        let value = annotation.field("valueExpression");
        if value.str().trim().len() > AUDIT_EXPRESSION_MAX_BYTES {
            value.missing(&format!("must not exceed {AUDIT_EXPRESSION_MAX_BYTES} bytes in length"));
        } else {
            require_expression(value, "valueExpression is not specified", compiler, Purpose::AuditAnnotation);
        }
    }
}

fn validate_mutation(mutation: Field, compiler: &Compiler) {
    let chosen = mutation.required("patchType");
    if !chosen.passes(|chosen| _ = chosen.one_of(&PATCHES.map(|(name, ..)| name))) {
        return;
    }
    let rule = format!("be specified when patchType is {}", chosen.str());
    for (name, holder, purpose) in PATCHES {
        if name == chosen.str() {
            let patch = mutation.field(holder).require_set(&format!("must {rule}"));
            require_expression(patch.field("expression"), "", compiler, purpose);
        } else {
            mutation.optional(holder).invalid(&format!("must not {rule}"));
        }
    }
}
