//! Seeded round trips for every type of the catalog, and damaged input for every decoder.

use fastrand::Rng;
use keelson_schema::{Catalog, Shape, Type, json, normalize, protobuf, yaml};
use serde_json::{Value, json};

/// Pieces of strings that YAML could mistake for something else.
const FRAGMENTS: [&str; 28] = [
    "a", "é", " ", "\n", "\t", "\r", ":", "#", "-", "?", "'", "\"", "\\", "0", "7", ".", "e", "_", "no", "~", "<<",
    "[", "---", "|", "\u{85}", "\u{2028}", "\u{FEFF}", "\0",
];

fn text(rng: &mut Rng) -> String {
    let text: String = (0..rng.usize(..5)).map(|_| FRAGMENTS[rng.usize(..FRAGMENTS.len())]).collect();
    text.repeat(if rng.u8(..20) == 0 { 60 } else { 1 })
}

fn one_of<const N: usize>(rng: &mut Rng, choices: [Value; N]) -> Value {
    rng.choice(choices).unwrap()
}

/// Valid JSON for `ty`, not in normal form. Optional members grow rarer with depth.
fn arbitrary(rng: &mut Rng, ty: Type<'_>, depth: u32) -> Value {
    let time = |rng: &mut Rng| {
        let (year, zone) = (rng.u16(2..9999), rng.choice(["Z", "+05:30", "-08:00"]).unwrap());
        format!("{year:04}-02-28T23:59:{:02}.{:06}{zone}", rng.u8(..60), rng.u32(..1_000_000))
    };
    match ty.shape() {
        _ if depth > 0 && rng.u8(..12) == 0 => Value::Null,
        Shape::Struct => {
            let fields: Vec<_> = ty.fields().filter(|_| rng.u32(..=depth * depth / 8) == 0).collect();
            fields.into_iter().map(|field| (field.name(), arbitrary(rng, field.ty(), depth + 1))).collect()
        }
        Shape::List(item) => (0..rng.u8(..3)).map(|_| arbitrary(rng, item, depth + 1)).collect(),
        Shape::Map(value) => (0..rng.u8(..3)).map(|_| (text(rng), arbitrary(rng, value, depth + 1))).collect(),
        Shape::String => text(rng).into(),
        Shape::Bool => rng.bool().into(),
        Shape::IntOrString if rng.bool() => text(rng).into(),
        Shape::Int32 | Shape::IntOrString => (rng.i32(..) >> rng.u8(..32)).into(),
        Shape::Int64 => (rng.i64(..) >> rng.u8(..64)).into(),
        Shape::Float => (f64::from(rng.i16(..)) / 4.0).into(),
        Shape::Bytes => (0..rng.u8(..6)).map(|_| rng.u8(..)).collect(),
        Shape::Quantity => format!("{}{}", rng.i16(..), rng.choice(["", "m", "Ki", "e3", ".5G"]).unwrap()).into(),
        Shape::Time | Shape::MicroTime => time(rng).into(),
        Shape::Duration => format!("{}ns", rng.i64(..) >> rng.u8(..64)).into(),
        Shape::Any => match ty.name() {
            "JSONSchemaPropsOrBool" => one_of(rng, [json!(true), json!(false), json!({"type": "string"})]),
            "JSONSchemaPropsOrArray" => one_of(rng, [json!({}), json!([{"minimum": 1.0}, {}]), json!([])]),
            "JSONSchemaPropsOrStringArray" => one_of(rng, [json!({"title": "t"}), json!(["a", ""]), json!([])]),
            _ => one_of(rng, [json!({"f:a": {}, "b": [1.5, null, ""]}), json!({}), json!(0)]),
        },
    }
}

/// A random object of a kind, in normal form.
fn object(rng: &mut Rng, ty: Type<'_>) -> Value {
    let (group, version) = ty.group_version().unwrap();
    let mut object = arbitrary(rng, ty, 0);
    object["apiVersion"] = format!("{group}/{version}").trim_start_matches('/').into();
    object["kind"] = ty.name().into();
    normalize(ty, &mut object).unwrap();
    object
}

#[test]
fn normal_form_is_a_fixed_point_that_text_preserves() {
    let mut rng = Rng::with_seed(1);
    for ty in Catalog::builtin().named_types() {
        let mut value = arbitrary(&mut rng, ty, 2);
        assert_eq!(normalize(ty, &mut value).unwrap().unknown, [""; 0], "{ty:?}");
        let mut again = value.clone();
        normalize(ty, &mut again).unwrap();
        assert_eq!(again, value, "{ty:?}");
        assert_eq!(json::parse(value.to_string().as_bytes()).unwrap(), value, "{ty:?}");
        assert_eq!(yaml::decode(yaml::encode(&value).as_bytes()).unwrap().value, value, "{ty:?}");
    }
}

#[test]
fn every_kind_survives_protobuf() {
    /// Protobuf has no room for the kind of a nested object, nor for a list that is empty but not null.
    fn drop_unsendable(ty: Type<'_>, value: &mut Value, nested: bool) {
        match (ty.shape(), value) {
            (Shape::Struct, Value::Object(members)) => members.retain(|name, member| {
                drop_unsendable(ty.field(name).unwrap().ty(), member, true);
                !(nested && ty.is_kind() && matches!(name.as_str(), "apiVersion" | "kind"))
            }),
            (Shape::List(_), value) if ty.name().is_empty() && *value == json!([]) => *value = Value::Null,
            (Shape::List(item), Value::Array(items)) => {
                items.iter_mut().for_each(|one| drop_unsendable(item, one, true))
            }
            _ => {}
        }
    }
    let mut rng = Rng::with_seed(2);
    let kinds = Catalog::builtin().named_types().filter(|ty| ty.is_kind() && protobuf::supports(*ty));
    for ty in kinds.flat_map(|ty| [ty; 6]) {
        let mut object = object(&mut rng, ty);
        let bytes = protobuf::encode(ty, &object).unwrap();
        drop_unsendable(ty, &mut object, false);
        assert_eq!(protobuf::decode(&bytes).unwrap(), object, "{ty:?}");
    }
}

#[test]
fn damaged_input_is_refused_or_decodes_to_normal_form() {
    let mut rng = Rng::with_seed(3);
    let mut refused = 0;
    for name in ["core.v1.Service", "core.v1.Event", "apiextensions.v1.CustomResourceDefinition"].repeat(150) {
        let ty = crate::ty(name);
        let object = object(&mut rng, ty);
        let mut damage = |mut bytes: Vec<u8>| {
            let (from, to) = (rng.usize(..bytes.len()), rng.usize(..bytes.len()));
            bytes[to] = if rng.bool() { bytes[from] } else { rng.u8(..) };
            bytes
        };
        let results = [
            json::parse(&damage(object.to_string().into_bytes())),
            yaml::decode(&damage(yaml::encode(&object).into_bytes())).map(|decoded| decoded.value),
            protobuf::decode(&damage(protobuf::encode(ty, &object).unwrap())),
        ];
        for result in results {
            match result.and_then(|mut value| normalize(ty, &mut value).map(|_| value)) {
                Ok(value) => assert!(protobuf::encode(ty, &value).is_ok(), "{value}"),
                Err(_) => refused += 1,
            }
        }
    }
    assert!(refused > 200, "only {refused} were refused");
}
