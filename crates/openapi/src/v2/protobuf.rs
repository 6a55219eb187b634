//! Encodes the v2 document as gnostic's `openapi.v2.Document`, the only form that client-go asks for.

use keelson_schema::protobuf::Writer;
use serde_json::Value;

/// How a JSON value becomes a protobuf field. A JSON list repeats the field.
#[derive(Clone, Copy)]
enum Form {
    /// A string, an integer or a boolean.
    Scalar,
    Double,
    SchemaOrBoolean,
    /// An `Any`, which holds the value as YAML.
    Any,
    /// A message with these members, and its `x-` keys in the field with this number.
    Message(&'static [Member], Option<u32>),
    Schema,
    Parameter,
    /// A message whose one field, of this number, holds the value.
    Boxed(u32, &'static Form),
    /// A JSON object as a message whose one field, of this number, repeats pairs of a name and a value.
    Named(u32, &'static Form),
}

use Form::{Any, Boxed, Double, Message, Named, Parameter, Scalar, Schema, SchemaOrBoolean};

/// A JSON key, its field number and its form.
type Member = (&'static str, u32, Form);

#[rustfmt::skip]
mod messages {
    use super::*;

    pub const DOCUMENT: &[Member] = &[
        ("swagger", 1, Scalar),
        ("info", 2, Message(&[("title", 1, Scalar), ("version", 2, Scalar)], None)),
        ("paths", 8, Named(2, &PATH_ITEM)),
        ("definitions", 9, Named(1, &Schema)),
        ("securityDefinitions", 13, Named(1, &Boxed(2, &API_KEY))),
    ];
    const API_KEY: Form = Message(&[("type", 1, Scalar), ("name", 2, Scalar), ("in", 3, Scalar), ("description", 4, Scalar)], None);
    const PATH_ITEM: Form = Message(&[
        ("get", 2, OPERATION), ("put", 3, OPERATION), ("post", 4, OPERATION), ("delete", 5, OPERATION),
        ("patch", 8, OPERATION), ("parameters", 9, Parameter),
    ], None);
    const OPERATION: Form = Message(&[
        ("tags", 1, Scalar), ("operationId", 5, Scalar), ("produces", 6, Scalar), ("consumes", 7, Scalar),
        ("parameters", 8, Parameter), ("responses", 9, Named(1, &Boxed(1, &RESPONSE))),
    ], Some(13));
    const RESPONSE: Form = Message(&[("description", 1, Scalar), ("schema", 2, Boxed(1, &Schema))], None);
    pub const SCHEMA: Form = Message(&[
        ("$ref", 1, Scalar), ("format", 2, Scalar), ("title", 3, Scalar), ("description", 4, Scalar),
        ("multipleOf", 6, Double), ("maximum", 7, Double), ("exclusiveMaximum", 8, Scalar), ("minimum", 9, Double),
        ("exclusiveMinimum", 10, Scalar), ("maxLength", 11, Scalar), ("minLength", 12, Scalar), ("pattern", 13, Scalar),
        ("maxItems", 14, Scalar), ("minItems", 15, Scalar), ("uniqueItems", 16, Scalar), ("maxProperties", 17, Scalar),
        ("minProperties", 18, Scalar), ("required", 19, Scalar),
        ("enum", 20, Any), ("additionalProperties", 21, SchemaOrBoolean), ("type", 22, Boxed(1, &Scalar)),
        ("items", 23, Boxed(1, &Schema)), ("properties", 25, Named(1, &Schema)),
    ], Some(31));
    pub const IN_BODY: Form = Boxed(1, &Boxed(1, &Message(&[
        ("name", 2, Scalar), ("in", 3, Scalar), ("required", 4, Scalar), ("schema", 5, Schema),
    ], None)));
    pub const IN_QUERY: Form = Boxed(1, &Boxed(2, &Boxed(3, &Message(&[
        ("in", 2, Scalar), ("description", 3, Scalar), ("name", 4, Scalar), ("type", 6, Scalar),
        ("uniqueItems", 20, Scalar),
    ], None))));
    pub const IN_PATH: Form = Boxed(1, &Boxed(2, &Boxed(4, &Message(&[
        ("required", 1, Scalar), ("in", 2, Scalar), ("name", 4, Scalar), ("type", 5, Scalar),
        ("uniqueItems", 19, Scalar),
    ], None))));
}

pub(crate) fn encode(document: &Value) -> Vec<u8> {
    let mut writer = Writer::default();
    write_members(&mut writer, messages::DOCUMENT, document);
    writer.0
}

fn write_members(writer: &mut Writer, members: &[Member], object: &Value) {
    for &(key, number, form) in members {
        match &object[key] {
            Value::Null => {}
            Value::Array(items) => items.iter().for_each(|item| write(writer, number, form, item)),
            value => write(writer, number, form, value),
        }
    }
}

fn write(writer: &mut Writer, number: u32, form: Form, value: &Value) {
    let entries = || value.as_object().into_iter().flatten();
    match form {
        Scalar => match value.as_str() {
            Some(text) => writer.bytes(number, text.as_bytes()),
            None => writer.int(number, value.as_i64().unwrap_or((value == true).into())),
        },
        Double => writer.double(number, value.as_f64().unwrap_or_default()),
        SchemaOrBoolean if value.is_boolean() => write(writer, number, Boxed(2, &Scalar), value),
        SchemaOrBoolean => write(writer, number, Boxed(1, &Schema), value),
        Schema => write(writer, number, messages::SCHEMA, value),
        Parameter if value["in"] == "body" => write(writer, number, messages::IN_BODY, value),
        Parameter if value["in"] == "path" => write(writer, number, messages::IN_PATH, value),
        Parameter => write(writer, number, messages::IN_QUERY, value),
        // JSON is YAML too.
        Any => nest(writer, number, |writer| writer.bytes(2, value.to_string().as_bytes())),
        Boxed(inner, form) => nest(writer, number, |writer| write(writer, inner, *form, value)),
        Named(inner, form) => nest(writer, number, |writer| {
            entries().for_each(|(name, value)| write_pair(writer, inner, name, *form, value));
        }),
        Message(members, extensions) => nest(writer, number, |writer| {
            write_members(writer, members, value);
            if let Some(extensions) = extensions {
                let pairs = entries().filter(|(name, _)| name.starts_with("x-"));
                pairs.for_each(|(name, value)| write_pair(writer, extensions, name, Any, value));
            }
        }),
    }
}

fn write_pair(writer: &mut Writer, number: u32, name: &str, form: Form, value: &Value) {
    nest(writer, number, |writer| {
        writer.bytes(1, name.as_bytes());
        write(writer, 2, form, value);
    });
}

fn nest(writer: &mut Writer, number: u32, contents: impl FnOnce(&mut Writer)) {
    let field = writer.open(number);
    contents(writer);
    writer.close(field);
}
