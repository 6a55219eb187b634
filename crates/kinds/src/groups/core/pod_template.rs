//! PodTemplate.

use keelson_primitives::JsonExt;
use serde_json::Value;

use super::pod;
use crate::defaults::Defaults;
use crate::{Column, Context, Field, Resource, Strategy, table};

pub const RESOURCE: Resource = Resource {
    returns_deleted_object: true,
    generation_tracks: &["template"],
    columns: &[
        Column::NAME,
        Column::text("Containers", "Their names.", |holder| table::containers(holder.at("template.spec"), "name")),
        Column::text("Images", "Their images.", |holder| table::containers(holder.at("template.spec"), "image")),
        Column::text("Pod Labels", "The labels of its pods.", |holder| {
            table::labels(holder.at("template.metadata.labels"))
        }),
    ],
    ..Resource::new(super::V1, "PodTemplate", "podtemplates", &PodTemplate)
};

struct PodTemplate;

impl Strategy for PodTemplate {
    fn default(&self, holder: &mut Value) {
        holder.within("template", pod::default_template);
    }

    fn prepare_create(&self, holder: &mut Value, context: Context) {
        self.prepare_update(holder, &Value::Null, context);
    }

    fn prepare_update(&self, holder: &mut Value, old: &Value, context: Context) {
        pod::drop_gated_template_fields(holder, old, "template", context);
    }

    fn validate(&self, holder: Field, context: Context) {
        pod::validate_template(holder.field("template"), context);
    }

    fn warn(&self, holder: Field, old: &Value) {
        pod::warn_of_template(holder.field("template").if_changed(old.at("template")));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{check_creates, create, row};
    use serde_json::json;

    #[test]
    fn rules() {
        let holder = json!({"template": {"spec": {"containers": [{"name": "c", "image": "nginx"}]}}});
        check_creates(&RESOURCE, holder.clone(), &[("/template", json!(null), &["template.spec.containers Required"])]);
        assert_eq!(row(&RESOURCE, &create(&RESOURCE, holder)), "a|c|nginx|<none>");
    }
}
