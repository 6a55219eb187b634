//! IngressClass.

use keelson_primitives::{JsonExt, names};
use serde_json::Value;

use crate::defaults::Defaults;
use crate::{Column, Context, Field, Resource, Strategy};

pub const RESOURCE: Resource = Resource {
    namespaced: false,
    generation_tracks: &["spec"],
    columns: &[
        Column::NAME,
        Column::string("Controller", "The controller that serves the class.", "spec.controller"),
        Column::text("Parameters", "The object that configures it.", |class| {
            let Some(parameters) = class.opt_at("spec.parameters") else { return "<none>".to_owned() };
            let group = parameters.at("apiGroup").as_str().map(|group| format!(".{group}")).unwrap_or_default();
            format!("{}{group}/{}", parameters.str_at("kind"), parameters.str_at("name"))
        }),
        Column::AGE,
    ],
    ..Resource::new(super::V1, "IngressClass", "ingressclasses", &IngressClass)
};

struct IngressClass;

impl Strategy for IngressClass {
    fn default(&self, class: &mut Value) {
        class.within("spec.parameters", |parameters| _ = parameters.or_set("scope", "Cluster"));
    }

    fn validate(&self, class: Field, _: Context) {
        class.required("spec.controller").max_bytes(250).check(validate_controller);
        let parameters = class.optional("spec.parameters").check(validate_reference);
        let namespace = parameters.field("namespace");
        match parameters.field("scope").one_of(&["Cluster", "Namespace"]).str() {
            "Namespace" => _ = namespace.require_set("`parameters.scope` is set to 'Namespace'").dns_label(),
            "Cluster" => namespace.when(!namespace.is_null()).forbidden("`parameters.scope` is set to 'Cluster'"),
            _ => {}
        }
    }

    fn validate_update(&self, class: Field, old: &Value, context: Context) {
        self.validate(class.keeps("spec.controller", old), context);
    }
}

fn validate_controller(controller: Field) {
    match controller.str().split_once('/') {
        Some((domain, path)) if !domain.is_empty() && !path.is_empty() => {
            let is_path = path.chars().all(|c| c.is_ascii_alphanumeric() || "/-._~%!$&'()*+,;=:".contains(c));
            controller.text_format(domain, names::dns_subdomain).must(is_path, "Invalid path");
        }
        _ => controller.invalid("must be a domain-prefixed path (such as \"acme.io/foo\")"),
    }
}

/// Checks a reference to an object of any kind.
pub fn validate_reference(reference: Field) {
    reference.optional("apiGroup").dns_subdomain();
    reference.required("kind").format(names::path_segment);
    reference.required("name").format(names::path_segment);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{check_creates, check_updates, create, row};
    use serde_json::json;

    #[test]
    fn rules() {
        let parameters = json!({"apiGroup": "acme.io", "kind": "Tuning", "name": "t"});
        let class = json!({"spec": {"controller": "acme.io/proxy", "parameters": parameters}});
        #[rustfmt::skip]
        check_creates(&RESOURCE, class.clone(), &[
            ("/spec/controller",           json!("proxy"),     &["spec.controller Invalid"]),
            ("/spec/parameters/scope",     json!("Namespace"), &["spec.parameters.namespace Required"]),
            ("/spec/parameters/namespace", json!("n"),         &["spec.parameters.namespace Forbidden"]),
        ]);
        let stored = create(&RESOURCE, class);
        check_updates(&RESOURCE, &stored, "", &[("/spec/controller", json!("a.io/b"), &["spec.controller Invalid"])]);
        assert_eq!(row(&RESOURCE, &stored), "a|acme.io/proxy|Tuning.acme.io/t|5m");
    }
}
