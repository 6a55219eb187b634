//! Which Go packages the catalog covers, and which of their types are encoded by hand.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use super::{go, proto};

/// Packages outside `k8s.io/api`: import path below `k8s.io/`, and id in the table.
const OTHER_PACKAGES: [(&str, &str); 10] = [
    ("apiextensions-apiserver/pkg/apis/apiextensions/v1", "apiextensions/v1"),
    ("apimachinery/pkg/api/resource", "resource"),
    ("apimachinery/pkg/apis/meta/v1", "meta/v1"),
    ("apimachinery/pkg/runtime", "runtime"),
    ("apimachinery/pkg/types", "types"),
    ("apimachinery/pkg/util/intstr", "intstr"),
    ("kube-aggregator/pkg/apis/apiregistration/v1", "apiregistration/v1"),
    ("metrics/pkg/apis/custom_metrics/v1beta2", "custom_metrics/v1beta2"),
    ("metrics/pkg/apis/external_metrics/v1beta1", "external_metrics/v1beta1"),
    ("metrics/pkg/apis/metrics/v1beta1", "metrics/v1beta1"),
];

/// Versions that are no longer served, though their declarations do not say so.
const UNSERVED: [&str; 2] = ["node/v1alpha1", "rbac/v1alpha1"];

/// One Go package.
pub struct Source {
    pub id: String,
    pub import_path: String,
    pub go: go::Package,
    pub messages: BTreeMap<String, Vec<u32>>,
}

impl Source {
    /// The API version, or `""` for a package of helper types.
    pub fn version(&self) -> &str {
        self.id.split_once('/').map_or("", |(_, version)| version)
    }

    pub fn group(&self) -> &str {
        self.go.constant("GroupName").unwrap_or_default()
    }

    pub fn model_prefix(&self) -> String {
        let declared = self.go.markers.values("k8s:openapi-model-package").next().map(str::to_owned);
        declared.unwrap_or_else(|| self.import_path.replacen("k8s.io", "io.k8s", 1).replace('/', "."))
    }

    /// The table's structure and facts for a type whose Go codec is written by hand.
    pub fn special_encoding(&self, name: &str) -> Option<&'static str> {
        Some(match (self.id.as_str(), name) {
            ("resource", "Quantity") => "quantity",
            ("intstr", "IntOrString") => "int-or-string",
            ("runtime", "RawExtension") => "raw\tmap=atomic",
            ("meta/v1", "Time") => "time",
            ("meta/v1", "MicroTime") => "micro-time",
            ("meta/v1", "Duration") => "duration",
            ("meta/v1", "FieldsV1") | ("apiextensions/v1", "JSON") => "raw",
            ("apiextensions/v1", "JSONSchemaPropsOrBool") => "schema-or-bool JSONSchemaProps",
            ("apiextensions/v1", "JSONSchemaPropsOrArray") => "schema-or-schemas JSONSchemaProps",
            ("apiextensions/v1", "JSONSchemaPropsOrStringArray") => "schema-or-strings JSONSchemaProps",
            _ => return None,
        })
    }
}

/// Reads every package from the checkouts in `root`, sorted by id.
pub fn read(root: &Path) -> Result<Vec<Source>> {
    let mut packages: Vec<_> = OTHER_PACKAGES.iter().map(|(path, id)| (path.to_string(), id.to_string())).collect();
    for group in folders(&root.join("api"))? {
        for version in folders(&root.join("api").join(&group))? {
            let id = format!("{group}/{version}");
            if root.join("api").join(&id).join("register.go").exists() && !UNSERVED.contains(&id.as_str()) {
                packages.push((format!("api/{id}"), id));
            }
        }
    }
    packages.sort_by(|a, b| a.1.cmp(&b.1));
    let read_one = |(path, id): (String, String)| {
        let directory = root.join(&path);
        let messages = proto::numbers(&fs::read_to_string(directory.join("generated.proto")).unwrap_or_default());
        Ok(Source { id, import_path: format!("k8s.io/{path}"), go: go::Package::read(&directory)?, messages })
    };
    let mut sources = packages.into_iter().map(read_one).collect::<Result<Vec<_>>>()?;
    resolve_constants(&mut sources);
    Ok(sources)
}

/// Gives each borrowed constant its value, and drops those that are no strings.
fn resolve_constants(sources: &mut [Source]) {
    let mut values = BTreeMap::new();
    for source in sources.iter() {
        let literals = source.go.constants.iter().filter(|constant| constant.borrowed_from.is_none());
        values.extend(
            literals.map(|constant| (format!("{}.{}", source.import_path, constant.name), constant.value.clone())),
        );
    }
    for source in sources {
        source.go.constants.retain_mut(|constant| match constant.borrowed_from.take() {
            Some(other) => values.get(&other).map(|value| constant.value.clone_from(value)).is_some(),
            None => true,
        });
    }
}

fn folders(directory: &Path) -> Result<Vec<String>> {
    let entries = fs::read_dir(directory).with_context(|| format!("cannot read {}", directory.display()))?;
    let folders = entries.flatten().filter(|entry| entry.path().is_dir());
    Ok(folders.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect())
}
