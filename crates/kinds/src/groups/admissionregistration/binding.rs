//! MutatingAdmissionPolicyBinding and ValidatingAdmissionPolicyBinding.

use keelson_primitives::{JsonExt, names};
use serde_json::Value;

use super::Phase;
use super::matching::{default_matching, validate_match_resources};
use crate::defaults::Defaults;
use crate::validation::Seen;
use crate::validation::selector::validate_label_selector;
use crate::{Column, Context, Field, Strategy, table};

pub const COLUMNS: &[Column] = &[
    Column::NAME,
    Column::string("PolicyName", "The policy that is bound.", "spec.policyName"),
    Column::text("ParamRef", "The parameters that the policy is given.", |binding| {
        let params = binding.at("spec.paramRef");
        match (params.str_at("name"), params.opt_at("selector")) {
            ("", None) => "<unset>".to_owned(),
            ("", Some(selector)) => table::selector(selector),
            (name, _) => format!("{}/{name}", table::or(params.str_at("namespace"), "*")),
        }
    }),
    Column::AGE,
];

pub struct Binding(pub(super) Phase);

impl Strategy for Binding {
    fn default(&self, binding: &mut Value) {
        binding.within("spec.matchResources", default_matching);
    }

    fn validate(&self, binding: Field, _: Context) {
        let spec = binding.field("spec");
        spec.required("policyName").dns_subdomain();
        spec.optional("paramRef").check(validate_param_ref);
        validate_match_resources(spec.optional("matchResources"), self.0);
        spec.field("validationActions").when(self.0 == Phase::Validating).check(validate_actions);
    }
}

fn validate_param_ref(params: Field) {
    let name = params.optional("name").format(names::path_segment);
    let selector = params.optional("selector").check(validate_label_selector);
    match (params.has("name"), params.has("selector")) {
        (false, false) => params.missing("one of name or selector must be specified"),
        (true, true) => [name, selector].iter().for_each(|it| it.forbidden("name and selector are mutually exclusive")),
        _ => {}
    }
    params.required("parameterNotFoundAction").one_of(&["Deny", "Allow"]);
}

fn validate_actions(actions: Field) {
    let mut seen = Seen::new();
    for action in actions.require("at least one validation action is required").items() {
        action.one_of(&["Audit", "Deny", "Warn"]).unique(&mut seen);
    }
    actions.must(!(seen.contains("Deny") && seen.contains("Warn")), "must not contain both Deny and Warn");
}
