//! What kubectl makes of a custom kind's published schema.

use keelson_e2e::until;
use serde_json::{Value, json};

use super::Kubectl;
use crate::definitions::{Defined, anything, object_of};
use crate::fixtures::with;

impl Kubectl {
    /// Explains a field of the kind, once that is published.
    #[track_caller]
    fn explain(&self, defined: &Defined, field: &str) -> String {
        let (subject, version) = (format!("{}{field}", defined.plural), format!("--api-version={}/v1", defined.group));
        until("an explanation", || {
            let output = self.command(&["explain", &subject, &version]).output().expect("kubectl");
            output.status.success().then(|| String::from_utf8_lossy(&output.stdout).into_owned())
        })
    }

    #[track_caller]
    fn assert_accepts(&self, defined: &Defined, spec: Value) {
        for verb in ["create", "apply"] {
            self.submit(verb, &defined.object("v1", verb, json!({"spec": spec})));
            assert_eq!(self.scene.api.get(&defined.path("v1", &format!("/{verb}")))["spec"], spec);
        }
    }

    #[track_caller]
    fn assert_refuses(&self, defined: &Defined, spec: Value, phrase: &str) {
        let object = defined.object("v1", "refused", json!({"spec": spec}));
        std::fs::write(self.folder.path().join("refused.json"), object.to_string()).expect("a file");
        for verb in ["create", "apply"] {
            let output = self.command(&[verb, "--filename=refused.json"]).output().expect("kubectl");
            let errors = String::from_utf8_lossy(&output.stderr);
            assert!(!output.status.success() && errors.contains(phrase), "{verb}: {errors}");
        }
    }
}

/// Covers: works for CRD with validation schema
#[test]
fn a_schema_is_explained_and_enforced() {
    let Some(kubectl) = Kubectl::find() else { return };
    let part = json!({"type": "object", "required": ["name"], "properties": {
        "name": {"type": "string", "description": "What the part is called."},
        "finish": {"type": "string", "enum": ["matt", "gloss"]},
    }});
    let spec = object_of(json!({"parts": {"type": "array", "description": "What it is made of.", "items": part}}));
    let schema = with(object_of(json!({"spec": spec})), &json!({"description": "A thing to test."}));
    let widgets = Defined::widgets(&kubectl.scene, schema);
    for (field, text) in [
        ("", "A thing to test."),
        (".metadata", "creationTimestamp"),
        (".spec", "made of."),
        (".spec.parts", "called."),
    ] {
        assert!(kubectl.explain(&widgets, field).contains(text), "{field}");
    }
    kubectl.assert_accepts(&widgets, json!({"parts": [{"name": "lid", "finish": "matt"}]}));
    kubectl.assert_refuses(&widgets, json!({"odd": 1}), r#"unknown field "spec.odd""#);
    kubectl.assert_refuses(&widgets, json!({"parts": [{}]}), "spec.parts[0].name: Required value");
    kubectl.assert_refuses(&widgets, json!({"parts": [{"name": "lid", "finish": "odd"}]}), "Unsupported value");
}

/// Covers: works for CRD without validation schema
/// Covers: works for CRD preserving unknown fields at the schema root
#[test]
fn a_kind_without_a_schema_takes_any_field() {
    let Some(kubectl) = Kubectl::find() else { return };
    let widgets = Defined::widgets(&kubectl.scene, anything());
    let explanation = kubectl.explain(&widgets, "");
    assert!(explanation.contains("Widget") && explanation.contains("DESCRIPTION:"), "{explanation}");
    kubectl.assert_accepts(&widgets, json!({"odd": [{"odder": 1}]}));
}

/// Covers: works for CRD preserving unknown fields in an embedded object
#[test]
fn a_nested_object_can_take_any_field() {
    let Some(kubectl) = Kubectl::find() else { return };
    let spec = with(anything(), &json!({"description": "Keeps unknown fields."}));
    let widgets = Defined::widgets(&kubectl.scene, object_of(json!({"spec": spec})));
    assert!(kubectl.explain(&widgets, "").contains("Keeps unknown fields."));
    kubectl.assert_accepts(&widgets, json!({"odd": [{"odder": 1}]}));
}
