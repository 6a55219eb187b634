//! The `apiregistration.k8s.io` group: APIService.

use keelson_primitives::{JsonExt, names, time};
use serde_json::{Value, json};

use crate::validation::metadata::keep_for_status;
use crate::validation::webhook::default_service;
use crate::{Column, Context, Field, Resource, Strategy, Subresource, table};

pub const RESOURCES: &[Resource] = &[Resource {
    namespaced: false,
    categories: &["api-extensions"],
    subresources: &[Subresource::STATUS],
    allow_unconditional_update: false,
    name_format: names::path_segment,
    qualified_finalizers: false,
    columns: &[
        Column::NAME,
        Column::text("Service", "The Service that hosts this API.", |api| match api.opt_at("spec.service") {
            Some(service) => format!("{}/{}", service.str_at("namespace"), service.str_at("name")),
            None => "Local".to_owned(),
        }),
        Column::text("Available", "Whether the API can be reached.", |api| {
            let available = table::condition(api, "Available");
            match (available.str_at("status"), available.str_at("reason")) {
                (status @ "True", _) | (status, "") => table::or(status, "Unknown"),
                (status, reason) => format!("{status} ({reason})"),
            }
        }),
        Column::AGE,
    ],
    ..Resource::new(("apiregistration.k8s.io", "v1"), "APIService", "apiservices", &ApiService)
}];

struct ApiService;

impl Strategy for ApiService {
    fn default(&self, api: &mut Value) {
        default_service(api.ensure("spec"));
    }

    fn prepare_create(&self, api: &mut Value, _: Context) {
        if !api.has("spec.service") {
            let available = json!({
                "type": "Available", "status": "True", "lastTransitionTime": time::now(),
                "reason": "Local", "message": "Local APIServices are always available",
            });
            api.set_at("status.conditions", json!([available]));
        }
    }

    fn prepare_update(&self, api: &mut Value, old: &Value, context: Context) {
        if context.subresource == "status" {
            keep_for_status(api, old);
        }
    }

    fn validate(&self, api: Field, _: Context) {
        let spec = api.field("spec");
        let name = format!("{}.{}", spec.str_at("version"), spec.str_at("group"));
        for given in [api.optional("metadata.name"), api.optional("metadata.generateName")] {
            given.must(given.str() == name, &format!("must be `spec.version+\".\"+spec.group`: {name:?}"));
        }
        let is_core = spec.field("version").format(names::dns_1035_label).str() == "v1";
        let group = spec.field("group");
        group.when(!is_core).require("only v1 may have an empty group and it better be legacy kube");
        group.unless_empty().dns_subdomain();
        for (priority, max) in [(spec.field("groupPriorityMinimum"), 20_000), (spec.field("versionPriority"), 1000)] {
            priority.must((1..=max).contains(&priority.int()), &format!("must be positive and less than {max}"));
        }
        let insecure = spec.optional("insecureSkipTLSVerify");
        if let Some(service) = spec.child("service") {
            service.required("namespace");
            service.required("name");
            service.field("port").port();
            insecure.must(!spec.has("caBundle"), "may not be true if caBundle is present");
        } else {
            spec.optional("caBundle").invalid_value("<value omitted>", "local APIServices may not have a caBundle");
            insecure.invalid("local APIServices may not have insecureSkipTLSVerify");
        }
    }

    fn validate_subresource(&self, api: Field, _: &Value, _: Context) {
        for condition in api.each("status.conditions") {
            condition.field("status").one_of(&["True", "False", "Unknown"]);
        }
    }

    fn reset_fields(&self, subresource: &str) -> Option<&'static [&'static str]> {
        (subresource == "status").then_some(&["spec", "metadata"])
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{check_creates, check_updates, create, row, update, with};

    fn remote() -> Value {
        json!({"metadata": {"name": "v1.a.io"}, "spec": {
            "group": "a.io", "version": "v1", "groupPriorityMinimum": 1, "versionPriority": 1,
            "service": {"namespace": "n", "name": "s"}, "caBundle": "YQ==",
        }})
    }

    #[test]
    fn rules() {
        #[rustfmt::skip]
        check_creates(&RESOURCES[0], remote(), &[
            ("/spec/version",               json!("v2"),  &["metadata.name Invalid"]),
            ("/spec/versionPriority",       json!(1001),  &["spec.versionPriority Invalid"]),
            ("/spec/service/name",          json!(null),  &["spec.service.name Required"]),
            ("/spec/service",               json!(null),  &["spec.caBundle Invalid"]),
            ("/spec/insecureSkipTLSVerify", json!(true),  &["spec.insecureSkipTLSVerify Invalid"]),
        ]);
        let stored = create(&RESOURCES[0], remote());
        let odd = json!([{"type": "Available", "status": "Maybe"}]);
        let faults = ["status.conditions[0].status NotSupported"];
        check_updates(&RESOURCES[0], &stored, "status", &[("/status/conditions", odd, &faults)]);
        assert_eq!(update(&RESOURCES[0], &stored, "status", "/metadata/labels/a", json!("b")), stored);
    }

    #[test]
    fn only_a_local_one_is_available() {
        let local = with(&with(&remote(), "/spec/service", Value::Null), "/spec/caBundle", Value::Null);
        assert_eq!(row(&RESOURCES[0], &create(&RESOURCES[0], local)), "v1.a.io|Local|True|5m");
        assert_eq!(row(&RESOURCES[0], &create(&RESOURCES[0], remote())), "v1.a.io|n/s|Unknown|5m");
    }
}
