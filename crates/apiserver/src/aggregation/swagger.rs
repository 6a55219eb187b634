//! The part of an extension's OpenAPI v2 document that describes one group version, and how it joins ours.

use std::collections::{BTreeMap, BTreeSet};

use keelson_primitives::JsonExt;
use serde_json::{Map, Value};

const DEFINITION: &str = "#/definitions/";
const PARAMETER: &str = "#/parameters/";

/// It refers to nothing outside itself.
pub struct Swagger {
    paths: Value,
    definitions: Map<String, Value>,
}

impl Swagger {
    /// Takes the paths below `root` and the definitions that they need. A reference to nothing is refused, since it
    /// would make the whole merged document unreadable to clients.
    pub fn extract(mut document: Value, root: &str) -> Result<Self, String> {
        let mut paths = std::mem::take(document.ensure_object("paths"));
        paths.retain(|path, _| format!("{path}/").starts_with(&format!("/{root}/")));
        let mut paths = Value::from(paths);
        each_reference(&mut paths, &mut |holder, target| {
            if let Some(parameter) = target.strip_prefix(PARAMETER).and_then(|name| document["parameters"].get(name)) {
                *holder = parameter.clone();
            }
        });
        let (mut definitions, mut needed) = (Map::new(), Vec::new());
        each_reference(&mut paths, &mut |_, target| needed.push(target.to_owned()));
        while let Some(target) = needed.pop() {
            let name = target.strip_prefix(DEFINITION).unwrap_or_default();
            if !definitions.contains_key(name) {
                let found = document.ensure_object("definitions").remove(name).filter(Value::is_object);
                let mut definition = found.ok_or_else(|| format!("it refers to {target:?}, which it lacks"))?;
                each_reference(&mut definition, &mut |_, target| needed.push(target.to_owned()));
                definitions.insert(name.to_owned(), definition);
            }
        }
        Ok(Self { paths, definitions })
    }

    /// Kubernetes' own types are shared, whichever release the extension has them from. Any other definition whose
    /// name is taken by a different one gets a number.
    pub fn add_to(&self, document: &mut Value) {
        let known = document.ensure_object("definitions");
        let (mut renamed, mut shared) = (BTreeMap::new(), BTreeSet::new());
        for (name, definition) in &self.definitions {
            match known.get(name) {
                None => {}
                Some(same) if same == definition || name.starts_with("io.k8s.") => _ = shared.insert(name),
                Some(_) => {
                    let is_free = |it: &String| !known.contains_key(it) && !self.definitions.contains_key(it);
                    renamed.extend((2..).map(|n| format!("{name}_v{n}")).find(is_free).map(|it| (name.as_str(), it)));
                }
            }
        }
        let relinked = |original: &Value| {
            let mut copy = original.clone();
            each_reference(&mut copy, &mut |holder, target| {
                if let Some(name) = target.strip_prefix(DEFINITION).and_then(|name| renamed.get(name)) {
                    holder["$ref"] = format!("{DEFINITION}{name}").into();
                }
            });
            copy
        };
        for (name, definition) in self.definitions.iter().filter(|(name, _)| !shared.contains(name)) {
            known.insert(renamed.get(name.as_str()).unwrap_or(name).clone(), relinked(definition));
        }
        let paths = self.paths.as_object().into_iter().flatten();
        document.ensure_object("paths").extend(paths.map(|(path, item)| (path.clone(), relinked(item))));
    }
}

/// Calls `visit` with each object that has a `$ref`, and its target.
fn each_reference(tree: &mut Value, visit: &mut impl FnMut(&mut Value, &str)) {
    if let Some(target) = tree.get("$ref").and_then(Value::as_str).map(str::to_owned) {
        return visit(tree, &target);
    }
    match tree {
        Value::Object(members) => members.values_mut().for_each(|member| each_reference(member, visit)),
        Value::Array(items) => items.iter_mut().for_each(|item| each_reference(item, visit)),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_the_group_version_joins_and_clashes_are_renamed() {
        let link = |name: &str| json!({"$ref": format!("{DEFINITION}{name}")});
        let cat = json!({"properties": {"metadata": link("io.k8s.Meta")}});
        let mut theirs = json!({
            "paths": {"/apis/a.io/v1/cats": {"parameters": [{"$ref": "#/parameters/body"}]}, "/apis/a.io/v10/": {}},
            "parameters": {"body": {"in": "body", "schema": link("Cat")}},
            "definitions": {"Cat": cat, "io.k8s.Meta": {"title": "theirs"}, "Unused": {}},
        });
        let mut ours = json!({"definitions": {"Cat": {}, "io.k8s.Meta": {}}});
        Swagger::extract(theirs.clone(), "apis/a.io/v1").unwrap().add_to(&mut ours);
        let paths = json!({"/apis/a.io/v1/cats": {"parameters": [{"in": "body", "schema": link("Cat_v2")}]}});
        assert_eq!(ours, json!({"paths": paths, "definitions": {"Cat": {}, "Cat_v2": cat, "io.k8s.Meta": {}}}));

        theirs.remove_at("definitions.Cat");
        assert!(Swagger::extract(theirs, "apis/a.io/v1").err().unwrap().contains("Cat"));
    }
}
