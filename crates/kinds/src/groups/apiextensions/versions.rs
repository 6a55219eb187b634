//! The rules for a definition's versions: their schemas, subresources, columns and selectable fields.

use keelson_primitives::{JsonExt, names};
use serde_json::Value;

use super::schema;
use crate::Field;
use crate::validation::Seen;

const MAX_SELECTABLE_FIELDS: usize = 8;
const WARNING_MAX_BYTES: usize = 256;
const COLUMN_TYPES: &[&str] = &["boolean", "date", "integer", "number", "string"];
const COLUMN_FORMATS: &[&str] = &["byte", "date", "date-time", "double", "float", "int32", "int64", "password"];

pub fn validate(spec: Field) {
    let versions = spec.field("versions");
    let mut seen = Seen::new();
    for version in versions.items() {
        let name = version.field("name").format(names::dns_1035_label).str();
        versions.when(!seen.insert(name)).invalid_value(name, "must contain unique version names");
        version.field("schema.openAPIV3Schema").require_set("");
        version
            .optional("deprecationWarning")
            .check(|warning| validate_warning(warning, version.bool_at("deprecated")));
    }
    versions.index(0).field("name").unless_empty().rooted_at("spec.version").format(names::dns_1035_label);
    let stored: Vec<_> = versions.items().filter(|it| it.bool_at("storage")).map(|it| it.str_at("name")).collect();
    let rule = "must have exactly one version marked as storage version";
    versions.when(stored.len() != 1).invalid_value(&stored.join(","), rule);

    for (validation, users) in parts(versions, "schema", "spec.validation") {
        let has_status = users.iter().any(|version| version.has("subresources.status"));
        validation.optional("openAPIV3Schema").check(|root| schema::validate(root, has_status));
    }
    for (subresources, _) in parts(versions, "subresources", "spec.subresources") {
        subresources.optional("scale").check(validate_scale);
    }
    for (columns, _) in parts(versions, "additionalPrinterColumns", "spec.additionalPrinterColumns") {
        columns.items().for_each(validate_column);
    }
    for (fields, users) in parts(versions, "selectableFields", "spec.selectableFields") {
        // Upstream looks for the schema only beside the fields, so both must be shared or neither.
        let is_beside = is_shared(versions, "schema") == is_shared(versions, "selectableFields");
        match users[0].opt_at("schema.openAPIV3Schema").filter(|_| is_beside) {
            Some(root) => validate_selectable_fields(fields, root),
            None => {
                fields.invalid_value("", "may only be set with a schema; both must differ between versions, or neither")
            }
        }
    }
}

fn is_shared(versions: Field, name: &str) -> bool {
    versions.items_at("").windows(2).all(|pair| pair[0].at(name) == pair[1].at(name))
}

/// The field `name` of each version that has it, with the versions that it applies to. If all versions agree there
/// is just one, whose faults are reported at `shared_path`.
fn parts<'a>(versions: Field<'a>, name: &'static str, shared_path: &'static str) -> Vec<(Field<'a>, &'a [Value])> {
    if is_shared(versions, name) {
        let all = versions.value.items_at("");
        return versions.index(0).child(name).map(|part| (part.rooted_at(shared_path), all)).into_iter().collect();
    }
    versions.items().filter_map(|version| Some((version.child(name)?, std::slice::from_ref(version.value)))).collect()
}

fn validate_warning(warning: Field, is_deprecated: bool) {
    let is_printable = |c: char| c == ' ' || !(c.is_control() || c.is_whitespace());
    warning
        .must(is_deprecated, "can only be set for deprecated versions")
        .must(warning.len() <= WARNING_MAX_BYTES, "must be <= 256 characters long")
        .must(!warning.is_empty(), "must not be an empty string")
        .must(warning.str().chars().all(is_printable), "must only contain printable UTF-8 characters");
}

fn validate_scale(scale: Field) {
    let under = |path: Field, roots: &[&str], name: &str| {
        let is_under = roots.iter().any(|root| path.str().starts_with(root));
        path.must(is_under, &format!("should be a json path under {name}"));
    };
    under(scale.required("specReplicasPath"), &[".spec."], ".spec");
    under(scale.required("statusReplicasPath"), &[".status."], ".status");
    under(scale.field("labelSelectorPath").unless_empty(), &[".spec.", ".status."], "either .spec or .status");
}

fn validate_column(column: Field) {
    column.required("name");
    for (field, allowed) in [(column.required("type"), COLUMN_TYPES), (column.optional("format"), COLUMN_FORMATS)] {
        field.when(!allowed.contains(&field.str())).invalid(&format!("must be one of {}", allowed.join(",")));
    }
    let path = column.field("jsonPath").renamed("JSONPath").require("");
    path.must(path.str().starts_with('.'), "must be a simple json path starting with .");
}

fn validate_selectable_fields(fields: Field, root: &Value) {
    let mut seen = Seen::new();
    let mut count = 0;
    for path in fields.items().map(|field| field.required("jsonPath")).filter(|path| path.is_live()) {
        match keelson_custom::resolve_path(root, path.str(), false) {
            Err(fault) => path.invalid(&format!("is an invalid path: {fault}")),
            Ok((target, _)) => {
                path.must(path.str().split('.').nth(1) != Some("metadata"), "must not point to fields in metadata");
                let is_scalar = matches!(target.str_at("type"), "string" | "boolean" | "integer");
                path.must(is_scalar, "must point to a field of type string, boolean or integer");
                count += usize::from(path.passes(|path| _ = path.unique(&mut seen)));
            }
        }
    }
    fields.when(count > MAX_SELECTABLE_FIELDS).too_many(MAX_SELECTABLE_FIELDS);
}
