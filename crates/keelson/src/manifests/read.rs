//! Reads the objects in manifest files and folders.

use std::path::{Path, PathBuf};
use std::{fmt, fs, io};

use anyhow::{Context, Result, bail, ensure};
use keelson_primitives::JsonExt;
use serde_json::Value;

/// One object, and the file that it came from.
#[derive(Clone, Debug, PartialEq)]
pub struct Manifest {
    pub file: PathBuf,
    pub object: Value,
}

impl Manifest {
    pub fn api_version(&self) -> &str {
        self.object.str_at("apiVersion")
    }

    /// Whether this is the CRD or the APIService that serves `other`.
    pub fn defines(&self, other: &Self) -> bool {
        let (spec, Some((group, version))) = (&self.object["spec"], other.api_version().split_once('/')) else {
            return false;
        };
        let is_served = |it: &Value| it["name"] == version && it["served"] == true;
        match self.kind() {
            _ if spec["group"] != group => false,
            "CustomResourceDefinition" => {
                spec["names"]["kind"] == other.kind() && spec.items_at("versions").iter().any(is_served)
            }
            "APIService" => spec["version"] == version,
            _ => false,
        }
    }

    pub fn kind(&self) -> &str {
        self.object.str_at("kind")
    }

    pub fn name(&self) -> &str {
        self.object.name()
    }

    pub fn namespace(&self) -> &str {
        Some(self.object.namespace()).filter(|name| !name.is_empty()).unwrap_or("default")
    }
}

impl fmt::Display for Manifest {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} {:?} in {}", self.kind(), self.name(), self.file.display())
    }
}

/// Every object under `paths`, with those that others depend on first.
pub fn read(paths: &[PathBuf]) -> Result<Vec<Manifest>> {
    let mut manifests = Vec::new();
    for path in paths {
        let unreadable = |path: &Path| format!("cannot read {}, given to --apply", path.display());
        for file in files(path).with_context(|| unreadable(path))? {
            let bytes = fs::read(&file).with_context(|| unreadable(&file))?;
            let objects = objects(&bytes).with_context(|| format!("mend the manifest {}", file.display()))?;
            manifests.extend(objects.into_iter().map(|object| Manifest { file: file.clone(), object }));
        }
    }
    manifests.sort_by_key(|manifest| !matches!(manifest.kind(), "Namespace" | "CustomResourceDefinition"));
    Ok(manifests)
}

/// Like `kubectl apply -f`, a folder gives its own YAML and JSON files. Hidden ones are editors' drafts.
fn files(path: &Path) -> io::Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let mut files = fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    files.retain(|file| {
        let hidden = file.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
        let known = |suffix: &str| file.extension().is_some_and(|own| own.eq_ignore_ascii_case(suffix));
        !hidden && ["yaml", "yml", "json"].into_iter().any(known) && !file.is_dir()
    });
    files.sort();
    Ok(files)
}

fn objects(bytes: &[u8]) -> Result<Vec<Value>> {
    let mut objects = Vec::new();
    for (index, document) in keelson_schema::yaml::decode_all(bytes)?.into_iter().enumerate() {
        let place = || format!("document {}", index + 1);
        if let Some(field) = document.duplicates.first() {
            bail!("{} sets {field} twice", place());
        }
        collect(document.value, &mut objects).with_context(place)?;
    }
    Ok(objects)
}

fn collect(mut value: Value, objects: &mut Vec<Value>) -> Result<()> {
    ensure!(value.is_object(), "it is not a Kubernetes object, which has an apiVersion, a kind and metadata");
    if value.str_at("kind").ends_with("List")
        && let Some(items) = value.get_mut("items")
    {
        return items.as_array_mut().into_iter().flatten().try_for_each(|item| collect(item.take(), objects));
    }
    for field in ["apiVersion", "kind", "metadata.name"] {
        ensure!(!value.str_at(field).is_empty(), "{field} must be set to a string");
    }
    // What `kubectl get -o yaml` adds describes one stored object, and would tie the manifest to it.
    if let Some(metadata) = value["metadata"].as_object_mut() {
        metadata.retain(|key, _| !matches!(key.as_str(), "managedFields" | "resourceVersion" | "uid"));
    }
    objects.push(value);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const MAP: &str = "apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: a\n";

    #[test]
    fn a_folder_gives_its_manifests_with_namespaces_first() {
        let folder = tempfile::tempdir().unwrap();
        let list =
            r#"{"kind": "List", "items": [{"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "b"}}]}"#;
        let padded = format!("---\n# nothing\n---\n{MAP}---\n");
        for (name, content) in [("a.yaml", padded.as_str()), ("b.json", list), (".#a.yaml", "["), ("notes.txt", "[")] {
            fs::write(folder.path().join(name), content).unwrap();
        }
        let manifests = read(&[folder.path().to_owned()]).unwrap();
        assert_eq!(manifests.iter().map(Manifest::name).collect::<Vec<_>>(), ["b", "a"]);
    }

    #[test]
    fn text_reads_the_same_however_it_was_saved() {
        let utf16: Vec<u8> = format!("\u{feff}{MAP}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [format!("\u{feff}{MAP}").into_bytes(), MAP.replace('\n', "\r\n").into_bytes(), utf16] {
            assert_eq!(objects(&bytes).unwrap(), objects(MAP.as_bytes()).unwrap());
        }
    }

    #[test]
    fn faults_name_their_place() {
        let cases = [
            (format!("{MAP}---\nkind: Pod"), "document 2: apiVersion must be set"),
            (MAP.replace("name: a", "name: 5"), "metadata.name must be set to a string"),
            (MAP.replace("metadata:\n  name: a", "metadata: a"), "metadata.name must be set"),
            (format!("{MAP}  name: b"), "sets metadata.name twice"),
            ("just words".into(), "not a Kubernetes object"),
            (format!("{MAP}data: [\n"), "line"),
        ];
        for (text, complaint) in cases {
            let message = format!("{:#}", objects(text.as_bytes()).unwrap_err());
            assert!(message.contains(complaint), "{message}");
        }
    }
}
