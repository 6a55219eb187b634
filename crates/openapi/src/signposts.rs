//! The paths above the group versions: `/api`, `/apis`, `/apis/GROUP` and `/version`.

use serde_json::{Map, Value, json};

use crate::capitalized;
use crate::models::Models;
use crate::paths::{group_tag, media_types, meta, responses};

/// The paths that do not depend on which groups are served.
pub(crate) const FIXED: [&str; 3] = ["api", "apis", "version"];

const VERSION_MODEL: &str = "io.k8s.apimachinery.pkg.version.Info";
const REQUIRED_IN_VERSION: [&str; 9] =
    ["major", "minor", "gitVersion", "gitCommit", "gitTreeState", "buildDate", "goVersion", "compiler", "platform"];
const OPTIONAL_IN_VERSION: [&str; 4] =
    ["emulationMajor", "emulationMinor", "minCompatibilityMajor", "minCompatibilityMinor"];

/// The `paths` of the document for `path`, which has one operation.
pub(crate) fn paths(models: &mut Models<'_>, path: &str) -> Map<String, Value> {
    let mut answer = |kind| responses(&[200], media_types(false), &models.schema(meta(kind)));
    let (tag, id, responses) = match path {
        "api" => ("core".to_owned(), "getCoreAPIVersions".to_owned(), answer("APIVersions")),
        "apis" => ("apis".to_owned(), "getAPIVersions".to_owned(), answer("APIGroupList")),
        "version" => {
            let schema = models.define(VERSION_MODEL, version_model());
            ("version".to_owned(), "getCodeVersion".to_owned(), responses(&[200], vec!["application/json"], &schema))
        }
        _ => {
            let tag = group_tag(path.trim_start_matches("apis/"));
            let id = format!("get{}APIGroup", capitalized(&tag));
            (tag, id, answer("APIGroup"))
        }
    };
    let item = json!({ "get": { "tags": [tag], "operationId": id, "responses": responses } });
    Map::from_iter([(format!("/{path}/"), item)])
}

fn version_model() -> Value {
    let required = REQUIRED_IN_VERSION.map(|name| (name, json!({ "type": "string", "default": "" })));
    let optional = OPTIONAL_IN_VERSION.map(|name| (name, json!({ "type": "string" })));
    let properties: Value = required.into_iter().chain(optional).collect();
    let description = "The release of the server, and how it was built.";
    json!({ "type": "object", "description": description, "required": REQUIRED_IN_VERSION, "properties": properties })
}
