//! The rules for a container's environment, and for references to the pod's own fields and resources.

use keelson_primitives::{JsonExt, names};

use crate::Field;
use crate::validation::metadata::validate_name_prefix;

/// The fields of a pod that a variable can hold.
const FIELDS_FOR_VARIABLES: &[&str] = &[
    "metadata.name",
    "metadata.namespace",
    "metadata.uid",
    "spec.nodeName",
    "spec.serviceAccountName",
    "status.hostIP",
    "status.hostIPs",
    "status.podIP",
    "status.podIPs",
];
/// The fields of a pod that a file can hold.
pub const FIELDS_FOR_FILES: &[&str] =
    &["metadata.annotations", "metadata.labels", "metadata.name", "metadata.namespace", "metadata.uid"];
/// Fields that are known, though neither can hold them.
const OTHER_FIELDS: &[&str] = &["spec.restartPolicy", "spec.schedulerName", "status.phase"];

const RESOURCES: &[&str] = &[
    "limits.cpu",
    "limits.ephemeral-storage",
    "limits.memory",
    "requests.cpu",
    "requests.ephemeral-storage",
    "requests.memory",
];
const BYTE_DIVISORS: &[&str] = &["1", "1k", "1M", "1G", "1T", "1P", "1E", "1Ki", "1Mi", "1Gi", "1Ti", "1Pi", "1Ei"];

/// Checks `env` and `envFrom`.
pub fn validate(container: Field) {
    for variable in container.each("env") {
        variable.required("name").format(names::env_var_name);
        variable.optional("valueFrom").check(|source| validate_source(source, variable.has("value")));
    }
    let imports = container.optional("envFrom");
    for import in imports.items() {
        import.optional("prefix").format(names::env_var_name);
        let sources = ["configMapRef", "secretRef"].map(|name| import.optional(name));
        for source in sources {
            source.required("name").check(|name| validate_name_prefix(name, names::dns_subdomain));
        }
        match sources.map(Field::is_live) {
            [false, false] => imports.invalid_value("", "must specify one of: `configMapRef` or `secretRef`"),
            [true, true] => imports.invalid_value("", "may not have more than one field specified at a time"),
            _ => {}
        }
    }
}

fn validate_source(source: Field, has_value: bool) {
    source.optional("fieldRef").check(|reference| validate_field_reference(reference, FIELDS_FOR_VARIABLES));
    source.optional("resourceFieldRef").check(|reference| validate_resource_reference(reference, false));
    for reference in ["configMapKeyRef", "secretKeyRef"].into_iter().filter_map(|name| source.child(name)) {
        reference.field("name").dns_subdomain();
        reference.required("key").format(names::config_key);
    }
    source.optional("fileKeyRef").check(|reference| {
        reference.required("key").format(names::env_var_name);
        reference.required("volumeName").dns_label();
        reference.required("path").no_backsteps();
    });
    let rule = match source.len() {
        0 => "must specify one of: `fieldRef`, `resourceFieldRef`, `configMapKeyRef`, `secretKeyRef` or `fileKeyRef`",
        _ if has_value => "may not be specified when `value` is not empty",
        1 => return,
        _ => "may not have more than one field specified at a time",
    };
    source.invalid_value("", rule);
}

/// Checks a reference to one of the `supported` fields of the pod, or to one label or annotation.
pub fn validate_field_reference(reference: Field, supported: &[&str]) {
    let path = reference.required("fieldPath");
    let subscript = path.str().strip_suffix("']").and_then(|path| path.split_once("['"));
    let known =
        |path| [FIELDS_FOR_VARIABLES, FIELDS_FOR_FILES, OTHER_FIELDS].iter().any(|fields| fields.contains(&path));
    match (reference.str_at("apiVersion"), subscript) {
        ("v1", Some(("metadata.labels", key))) => _ = reference.text_format(key, names::qualified_name),
        ("v1", Some(("metadata.annotations", key))) => {
            reference.text_format(key, |key| names::qualified_name(&key.to_lowercase()));
        }
        ("v1", None) if path.str() == "spec.host" && supported.contains(&"spec.nodeName") => {}
        ("v1", None) if known(path.str()) => _ = path.one_of(supported),
        ("v1", _) => path.invalid(&format!("error converting fieldPath: field label not supported: {}", path.str())),
        (version, _) => path.invalid(&format!("error converting fieldPath: unsupported pod version: {version}")),
    }
}

/// Checks a reference to a container's resources. A volume belongs to no container, so it must name one.
pub fn validate_resource_reference(reference: Field, in_volume: bool) {
    let name = reference.str_at("resource");
    let huge_pages = name.starts_with("limits.hugepages-") || name.starts_with("requests.hugepages-");
    if in_volume && !reference.has("containerName") {
        reference.required("containerName");
    } else {
        reference.required("resource").when(!huge_pages).one_of(RESOURCES);
    }
    let divisor = reference.field("divisor");
    let allowed = if name.ends_with(".cpu") { &["1m", "1"] } else { BYTE_DIVISORS };
    if (huge_pages || RESOURCES.contains(&name)) && !divisor.quantity().is_zero() && !allowed.contains(&divisor.str()) {
        divisor
            .invalid(&format!("only divisor's values {} are supported with the {name} resource", allowed.join(", ")));
    }
}
