//! Properties of every function at once.

use super::{overloads, parse_timestamp, re2};
use crate::function::Overload;
use crate::{Type, Value};

#[rustfmt::skip]
const TEXTS: [&str; 24] = [
    "", "é", "aé-", "%", "%.é", "%s%e%.255f%x", "%é", "(", r"\p{", "-2147483648:-2147483648", "1e2147483647",
    "-1e-2147483648", "-9999999999999999999999999999999999999999.9Ei", "0x.p", "::/0", "::", "1.2.3.4/32", "1.2.3.4",
    "18446744073709551615.0.0", "http://[::1%25é]:/%ff?%ff=é#é", "a://]%aé", "0000-01-01T0:00:00.é+24:60", "uri", "-.",
];

/// Values at the edges of each type, and whatever the libraries make of those strings.
fn awkward_values(overloads: &[Overload]) -> Vec<Value<'static>> {
    let times = ["0001-01-01T00:00:00Z", "9999-12-31T23:59:59.999999999Z"].map(|text| parse_timestamp(text).unwrap());
    let mut values: Vec<Value> = vec![Value::Null, true.into(), u64::MAX.into(), Value::Bytes([0xff].into())];
    values.extend([i64::MIN, -1, 0, 1, i64::MAX].map(Value::Int));
    values.extend([f64::NAN, f64::MIN, f64::INFINITY, 5e-324].map(Value::Double));
    values.extend([i64::MIN, i64::MAX].map(Value::Duration));
    values.extend(times.map(Value::Timestamp));
    let lists: Vec<Value> = values.iter().map(|value| vec![value.clone(); 4].into()).collect();
    values.extend(lists.iter().cloned().chain([lists.clone().into(), Vec::new().into(), Value::optional(None)]));
    values.extend(TEXTS.map(Value::from));
    for maker in overloads.iter().filter(|overload| matches!(overload.result, Type::Opaque(_))) {
        match maker.params[..] {
            [] => values.extend((maker.run)(&[])),
            [Type::String] => values.extend(TEXTS.into_iter().flat_map(|text| (maker.run)(&[text.into()]))),
            _ => {}
        }
    }
    values
}

fn call_with_all(overload: &Overload, values: &[Value<'static>], args: &mut Vec<Value<'static>>) {
    let Some(param) = overload.params.get(args.len()) else {
        let result = (overload.run)(args);
        (overload.cost)(args, result.as_ref().unwrap_or(&Value::Null));
        // With a list of the wrong items, the declared result type does not bind.
        let is_typed = result.as_ref().map_or(true, |value| value.is_a(&overload.result));
        assert!(is_typed || args[0].as_list().is_some(), "{}({args:?}) gave {result:?}", overload.name);
        return;
    };
    for value in values.iter().filter(|value| value.is_a(param)) {
        args.push(value.clone());
        call_with_all(overload, values, args);
        args.pop();
    }
}

#[test]
fn awkward_arguments_give_a_value_of_the_declared_type_or_an_error() {
    let overloads = overloads();
    let values = awkward_values(&overloads);
    for overload in &overloads {
        call_with_all(overload, &values, &mut Vec::new());
    }
}

#[test]
fn respelling_leaves_a_well_formed_pattern_or_names_the_fault() {
    let pieces = ["\\", "[", "]", "(", ")", "?", "{", "}", "-", "^", "é", "1", "x", "Q", ":"];
    for number in 0..pieces.len().pow(4) {
        let pattern: String = (0..4).map(|place| pieces[number / pieces.len().pow(place) % pieces.len()]).collect();
        let fault = re2::check(&pattern).err().unwrap_or_default();
        assert!(!fault.contains("unclosed") && !fault.contains("escape sequence,"), "{pattern}: {fault}");
    }
}
