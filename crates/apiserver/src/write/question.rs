//! A create whose object is answered and never stored: a review, or a request for a token.

use http::StatusCode;
use keelson_patch::managed;
use keelson_primitives::{FieldErrors, JsonExt, Status};
use keelson_schema::normalize;
use serde_json::Value;

use super::create::SERVER_OWNED;
use super::decode::Expected;
use super::options::WriteOptions;
use super::subject::{Subject, place};
use crate::call::Call;
use crate::wire::body::Response;
use crate::wire::encode::{self, builtin_type};

/// The steps that such a request shares with other creates.
pub struct Question<'a>(Subject<'a>);

impl<'a> Question<'a> {
    pub fn of_kind(call: &'a Call<'a>, api_version: &'a str, kind: &'a str) -> Result<Self, Status> {
        let mut subject = Subject::new(call, WriteOptions::parse(call, "CreateOptions", FieldErrors::new())?)?;
        subject.expected = Expected { api_version, kind, ty: builtin_type(api_version, kind)? };
        Ok(Self(subject))
    }

    /// The object in `body`, after mutating admission. Its uid stays, since it may be a precondition.
    pub async fn read(&self, body: &[u8], default: fn(&mut Value)) -> Result<Value, Status> {
        let mut object = self.0.decode(body)?;
        default(&mut object);
        place(self.0.call, &mut object)?;
        object.ensure_object("metadata").retain(|key, _| key == "uid" || !SERVER_OWNED.contains(&key.as_str()));
        managed::update(&self.0.manager(), None, &mut object);
        self.0.mutate(&mut object, None).await?;
        default(&mut object);
        Ok(object)
    }

    /// Runs validating admission.
    pub async fn admit(&self, object: &Value) -> Result<(), Status> {
        self.0.admit(object, None).await
    }

    /// Sends `object` back, in normal form.
    pub fn answer(&self, mut object: Value) -> Result<Response, Status> {
        let encoding = self.0.call.accepted.encoding;
        normalize(self.0.expected.ty, &mut object).map_err(Status::internal)?;
        Ok(encode::document(StatusCode::CREATED, encoding, encode::tree(encoding, &object)?))
    }
}
