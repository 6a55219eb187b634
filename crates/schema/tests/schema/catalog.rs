//! The generated table, and catalogs built at run time.

use keelson_schema::{Builder, Catalog, Fact, FieldSpec, Layout, ListType, Shape, apply_defaults, normalize};
use serde_json::json;

use crate::ty;

#[test]
fn kinds_are_found_only_where_they_are_served() {
    #[rustfmt::skip]
    let cases = [
        ("a core kind",               "v1",                        "Pod",             true),
        ("a kind behind a gate",      "scheduling.k8s.io/v1alpha2", "Workload",       true),
        ("options in any group",      "apps/v1",                   "DeleteOptions",   true),
        ("a kind of another server",  "metrics.k8s.io/v1beta1",    "PodMetrics",      true),
        ("a struct that is no kind",  "v1",                        "PodSpec",         false),
        ("a removed version",         "batch/v1beta1",             "CronJob",         false),
        ("removed from a live group", "networking.k8s.io/v1beta1", "Ingress",         false),
        ("the wrong case",            "v1",                        "pod",             false),
    ];
    for (rule, api_version, kind, found) in cases {
        assert_eq!(Catalog::builtin().kind_of(api_version, kind).is_some(), found, "{rule}");
    }
}

#[test]
fn the_table_is_consistent() {
    for ty in Catalog::builtin().named_types() {
        let (group, version) = ty.group_version().unwrap();
        assert!(version.is_empty() || Catalog::builtin().named(group, version, ty.name()) == Some(ty), "{ty:?}");
        let numbers: Vec<_> = ty.declared_fields().filter_map(|field| field.number()).collect();
        assert!(numbers.is_sorted_by(|a, b| a < b), "{ty:?} repeats a number");
        assert!(ty.fields().map(|field| field.name()).is_sorted_by(|a, b| a < b), "{ty:?} repeats a name");
        for field in ty.fields() {
            let is_undeclared = field.ty().shape() == Shape::Any && field.ty().name().is_empty();
            assert!(!is_undeclared, "{ty:?}.{field:?} refers to no type");
            assert_eq!(field.default().is_some(), field.fact(Fact::Default).is_some(), "{ty:?}.{field:?}");
            if let Shape::List(item) = field.ty().shape() {
                assert!(field.ty().list_keys().all(|key| item.field(key).is_some()), "{ty:?}.{field:?}");
            }
        }
    }
}

#[test]
fn fields_say_how_they_merge() {
    let ports = ty("core.v1.Container").field("ports").unwrap();
    assert!(ports.has_patch_strategy("merge") && !ports.has_patch_strategy("retainKeys"));
    assert_eq!(ports.patch_merge_key(), Some("containerPort"));
    assert_eq!(ports.ty().list_type(), ListType::Map);
    assert_eq!(ports.ty().list_keys().collect::<Vec<_>>(), ["containerPort", "protocol"]);
    assert_eq!(ty("meta.v1.ObjectMeta").field("finalizers").unwrap().ty().list_type(), ListType::Set);

    let is_atomic = |owner, field| ty(owner).field(field).unwrap().is_atomic();
    assert!(is_atomic("core.v1.Container", "args") && is_atomic("core.v1.PodSpec", "nodeSelector"));
    assert!(is_atomic("apps.v1.DeploymentSpec", "selector"));
    assert!(!is_atomic("meta.v1.ObjectMeta", "labels") && !is_atomic("core.v1.Pod", "spec"));
    assert!(!is_atomic("core.v1.PersistentVolumeSpec", "claimRef"), "the field overrules its type");
}

#[test]
fn validation_facts_are_kept() {
    let address_type = ty("discovery.v1.AddressType");
    assert_eq!(address_type.enum_values().collect::<Vec<_>>(), ["FQDN", "IPv4", "IPv6"]);
    assert!(address_type.tags().any(|tag| tag.ends_with("+k8s:enum")));
    let replicas = ty("core.v1.ReplicationControllerSpec").field("replicas").unwrap();
    assert!(replicas.tags().any(|tag| tag == r#"alpha(since: "1.36")=+k8s:minimum=0"#));
    let gates: Vec<_> = ty("core.v1.PodSpec").field("resources").unwrap().feature_gates().collect();
    assert_eq!(gates, ["PodLevelResources"]);
    assert_eq!(ty("networking.v1beta1.IPAddress").fact(Fact::Removed), Some("1.37"));
}

#[test]
fn a_built_catalog_prunes_and_defaults() {
    let field = |name, ty, facts| FieldSpec { name, ty, required: false, facts };
    let mut builder = Builder::default();
    let count = builder.add(Layout::Int64, &[]);
    let open = builder.add(Layout::Struct(&[]), &[(Fact::PreserveUnknown, "")]);
    let item = builder.add(Layout::Struct(&[field("size", count, &[(Fact::Default, "3")])]), &[]);
    let items = builder.add(Layout::List(item), &[(Fact::ListType, "map"), (Fact::ListKey, "size")]);
    let metadata = Builder::builtin(ty("meta.v1.ObjectMeta")).unwrap();
    let fields = [field("metadata", metadata, &[]), field("open", open, &[]), field("parts", items, &[])];
    let root = builder.add(Layout::Struct(&fields), &[]);
    let catalog = builder.finish();

    let mut object = json!({"metadata": {"name": "a", "nme": 1}, "open": {"x": 1}, "parts": [{}, {"size": 0}], "y": 2});
    assert_eq!(normalize(catalog.get(root), &mut object).unwrap().unknown, ["metadata.nme", "y"]);
    apply_defaults(catalog.get(root), &mut object);
    assert_eq!(object, json!({"metadata": {"name": "a"}, "open": {"x": 1}, "parts": [{"size": 3}, {"size": 0}]}));
    assert_eq!(catalog.get(items).list_keys().collect::<Vec<_>>(), ["size"]);
}
