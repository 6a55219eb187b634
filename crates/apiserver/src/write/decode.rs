//! Reads request bodies into trees.

use keelson_custom::Schema;
use keelson_primitives::{JsonExt, Status};
use keelson_schema::json::{self, Decoded};
use keelson_schema::{Error, Report, Type, normalize, protobuf, yaml};
use serde_json::Value;

use super::empty_lists;
use super::options::FieldValidation;
use crate::call::Call;
use crate::custom::Custom;
use crate::wire::media::{self, Encoding};

const MANAGED_FIELDS: &str = "metadata.managedFields";

/// The kind of object that a body must hold.
#[derive(Clone, Copy)]
pub struct Expected<'a> {
    pub api_version: &'a str,
    pub kind: &'a str,
    pub ty: Type<'a>,
}

/// Parses a body of any encoding. A protobuf envelope that names no type holds the one given.
pub fn parse(encoding: Encoding, body: &[u8], api_version: &str, kind: &str) -> Result<Decoded, Error> {
    match encoding {
        Encoding::Json | Encoding::PrettyJson => json::decode_typed(body),
        Encoding::Yaml => yaml::decode(body),
        Encoding::Protobuf => {
            Ok(Decoded { value: protobuf::decode_or(body, api_version, kind)?, duplicates: Vec::new() })
        }
    }
}

impl Expected<'_> {
    /// The body of a create or update, in normal form.
    pub fn decode(&self, call: &Call<'_>, body: &[u8], validation: FieldValidation) -> Result<Value, Status> {
        let encoding = Encoding::of_body(call.headers)?;
        let is_custom = self.schema(call).is_some();
        if is_custom && encoding == Encoding::Protobuf {
            return Err(media::unsupported_media_type("application/json, application/yaml"));
        }
        let parsed = match encoding {
            Encoding::Json if is_custom => json::decode(body),
            _ => parse(encoding, body, self.api_version, self.kind),
        };
        let Decoded { mut value, duplicates } = parsed.map_err(|error| self.malformed(&error.to_string()))?;
        let source = (encoding == Encoding::Json).then_some(body);
        self.conform(call, &mut value, source, &duplicates, validation).map_err(|fault| self.malformed(&fault))?;
        Ok(value)
    }

    /// The schema, if this is a custom kind.
    fn schema<'a>(&self, call: &'a Call<'_>) -> Option<&'a Schema> {
        call.served.custom.as_ref().filter(|_| self.api_version == call.served.api_version).map(Custom::schema)
    }

    /// Brings `object` into normal form, which for a custom kind is to prune it.
    pub fn normalize(&self, call: &Call<'_>, object: &mut Value) -> Result<Report, Error> {
        match self.schema(call) {
            Some(schema) => schema.normalize(object),
            None => normalize(self.ty, object),
        }
    }

    /// Brings an object that admission has changed back into normal form and into the URL's namespace.
    pub fn restore(&self, call: &Call<'_>, object: &mut Value) -> Result<(), Status> {
        self.normalize(call, object).map_err(Status::internal)?;
        super::subject::place(call, object)
    }

    pub fn malformed(&self, fault: &str) -> Status {
        let Self { api_version, kind, .. } = self;
        Status::bad_request(format!("the object in version {api_version:?} cannot be handled as a {kind}: {fault}"))
    }

    /// Brings `object` into normal form, but for its [`empty_lists`]. What that drops is reported as `validation` asks, in the order of
    /// `source` if the object was read from that JSON.
    pub fn conform(
        &self,
        call: &Call<'_>,
        object: &mut Value,
        source: Option<&[u8]>,
        duplicates: &[String],
        validation: FieldValidation,
    ) -> Result<(), String> {
        self.check_type(call, object)?;
        // An empty list clears the managed fields, where an absent one keeps them.
        let clears_managers = object.at(MANAGED_FIELDS).as_array().is_some_and(Vec::is_empty);
        let sent_empty = if self.schema(call).is_some() { Vec::new() } else { empty_lists::find(object) };
        let report = self.normalize(call, object).map_err(|error| error.to_string())?;
        // Upstream finds the unknown fields of a custom object only after decoding it, and sorts them.
        let source = source.filter(|_| self.schema(call).is_none());
        let dropped =
            source.map_or_else(|| report.strict_errors(duplicates), |json| report.strict_errors_in(json, duplicates));
        empty_lists::restore(object, &sent_empty);
        if clears_managers {
            object.ensure_array(MANAGED_FIELDS);
        }
        report_dropped(call, dropped, validation)
    }

    /// As [`conform`](Self::conform), for the result of an apply. A custom object is then pruned without a word.
    pub fn conform_applied(
        &self,
        call: &Call<'_>,
        object: &mut Value,
        duplicates: &[String],
        validation: FieldValidation,
    ) -> Result<(), String> {
        let Some(schema) = self.schema(call) else { return self.conform(call, object, None, duplicates, validation) };
        self.check_type(call, object)?;
        schema.normalize_applied(object).map_err(|error| error.to_string())?;
        report_dropped(call, Report { unknown: Vec::new() }.strict_errors(duplicates), validation)
    }

    fn check_type(&self, call: &Call<'_>, object: &mut Value) -> Result<(), String> {
        if !object.is_object() {
            return Err("it is not an object".into());
        }
        let is_custom = self.schema(call).is_some();
        for (key, expected) in [("apiVersion", self.api_version), ("kind", self.kind)] {
            match object.at(key) {
                given if given == expected => {}
                // A custom object must name its type, and another kind is for validation to report.
                given if is_custom && key == "kind" => {
                    given.as_str().filter(|kind| !kind.is_empty()).ok_or("Object 'Kind' is missing")?;
                }
                given if is_custom => {
                    let expected = format!("does not match the expected API version ({expected})");
                    return Err(format!("the API version in the data ({}) {expected}", given.str_at("")));
                }
                given if given.is_null() || given == "" => object.set_at(key, expected),
                given => return Err(format!("its {key} is {given}, which does not match the expected {expected:?}")),
            }
        }
        Ok(())
    }
}

fn report_dropped(call: &Call<'_>, dropped: Vec<String>, validation: FieldValidation) -> Result<(), String> {
    match validation {
        FieldValidation::Strict if !dropped.is_empty() => {
            return Err(format!("strict decoding error: {}", dropped.join(", ")));
        }
        FieldValidation::Warn => call.warn(dropped),
        FieldValidation::Strict | FieldValidation::Ignore => {}
    }
    Ok(())
}
