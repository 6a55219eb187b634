//! Converts objects between the versions of a definition.

use keelson_primitives::{JsonExt, Status};
use keelson_schema::Type;
use parking_lot::Mutex;
use serde_json::Value;

use super::Definition;

impl Definition {
    /// Converts objects, none of which is in `api_version` yet, with at most one call to the webhook.
    pub(super) async fn convert(&self, mut objects: Vec<Value>, api_version: &str) -> Result<Vec<Value>, Status> {
        let index_of = |api_version: &str| {
            self.find(api_version).ok_or_else(|| {
                Status::internal(format!("request to convert CR from an invalid group/version: {api_version}"))
            })
        };
        let schema = self.schema(index_of(api_version)?);
        objects.iter().try_for_each(|object| index_of(object.str_at("apiVersion")).map(drop))?;
        if let Some(webhook) = &self.webhook {
            objects = Box::pin(webhook.convert(objects, api_version)).await?;
        }
        for object in &mut objects {
            object.set_at("apiVersion", api_version);
            // Only the version that an object is written or stored in gives it defaults.
            schema.normalize(object).map_err(Status::internal)?;
        }
        Ok(objects)
    }

    /// `object`, which is in any version, in `api_version`.
    pub async fn convert_one(&self, object: Value, api_version: &str) -> Result<Value, Status> {
        if object.str_at("apiVersion") == api_version {
            return Ok(object);
        }
        Ok(self.convert(vec![object], api_version).await?.pop().unwrap_or_default())
    }
}

/// The conversions that the tracking of managed fields asks for.
///
/// That code cannot wait for a webhook. So it runs on stand-ins while its questions are noted, and runs again once they
/// are answered.
#[derive(Default)]
pub struct Rehearsal(Mutex<Vec<Question>>);

struct Question {
    object: Value,
    api_version: String,
    answer: Option<Value>,
}

impl Rehearsal {
    /// `object` in `api_version` and its type there, or a stand-in. `None` if there is no such version.
    pub fn ask<'a>(&self, definition: &'a Definition, object: &Value, api_version: &str) -> Option<(Type<'a>, Value)> {
        let schema = definition.schema(definition.find(api_version)?);
        let mut converted = object.clone();
        if object.str_at("apiVersion") == api_version {
            return Some((schema.ty(), converted));
        }
        // An object that does not exist yet has nothing to convert.
        if definition.webhook.is_some() && object.has("metadata") {
            let mut questions = self.0.lock();
            match questions.iter().find(|known| known.api_version == api_version && known.object == *object) {
                Some(Question { answer: Some(answer), .. }) => return Some((schema.ty(), answer.clone())),
                Some(_) => {}
                None => {
                    questions.push(Question { object: object.clone(), api_version: api_version.into(), answer: None })
                }
            }
        }
        converted.set_at("apiVersion", api_version);
        _ = schema.normalize(&mut converted);
        Some((schema.ty(), converted))
    }

    /// Has the open questions answered, and says whether there were any.
    pub async fn answer(&self, definition: &Definition) -> Result<bool, Status> {
        let (mut questions, mut any) = (std::mem::take(&mut *self.0.lock()), false);
        for question in questions.iter_mut().filter(|question| question.answer.is_none()) {
            question.answer = Some(definition.convert_one(question.object.clone(), &question.api_version).await?);
            any = true;
        }
        *self.0.lock() = questions;
        Ok(any)
    }
}
