//! Functions that make and open optional values. `or` and `orValue` are lazy, so the evaluator has them.

use jiff::civil::date;

use super::arguments::Arguments;
use super::cost::stored;
use crate::function::Overload;
use crate::{Error, Type, Value, work};

pub fn overloads() -> Vec<Overload> {
    let item = || Type::Param(0);
    let optional = || Type::optional(item());
    vec![
        Overload::global("optional.of", [item()], optional(), |args| Ok(Value::optional(Some(args[0].clone())))),
        Overload::global("optional.ofNonZeroValue", [item()], optional(), |args| {
            Ok(Value::optional(args.first().filter(|value| !is_zero(value)).cloned()))
        }),
        Overload::global("optional.none", [], optional(), |_| Ok(Value::optional(None))),
        Overload::member("hasValue", [optional()], Type::Bool, |args| Ok(open(&args[0])?.is_some().into())),
        Overload::member("value", [optional()], item(), |args| {
            open(&args[0])?.cloned().ok_or_else(|| Error::new("optional.none() dereference"))
        }),
        Overload::member("first", [Type::list(item())], optional(), |args| {
            Ok(Value::optional(args.list(0)?.iter().next().transpose()?))
        }),
        Overload::member("last", [Type::list(item())], optional(), |args| {
            let list = args.list(0)?;
            Ok(Value::optional(list.len().checked_sub(1).map(|last| list.get(last)).transpose()?))
        }),
        Overload::global("optional.unwrap", [Type::list(optional())], Type::list(item()), unwrap),
        Overload::member("unwrapOpt", [Type::list(optional())], Type::list(item()), unwrap),
    ]
}

fn open<'v, 'a>(value: &'v Value<'a>) -> Result<Option<&'v Value<'a>>, Error> {
    match value {
        Value::Optional(inner) => Ok(inner.as_deref()),
        _ => Err(Error::new(format!("a value of type {} is not optional", value.type_name()))),
    }
}

fn unwrap<'a>(args: &[Value<'a>]) -> Result<Value<'a>, Error> {
    let mut present = Vec::new();
    for item in args.list(0)?.iter() {
        work::spend(work::VISIT)?;
        present.extend(open(&item?)?.cloned());
    }
    stored(present)
}

fn is_zero(value: &Value<'_>) -> bool {
    match value {
        Value::Null | Value::Bool(false) | Value::Int(0) | Value::Uint(0) | Value::Duration(0) => true,
        Value::Double(number) => *number == 0.0,
        Value::String(text) => text.is_empty(),
        Value::Bytes(_) | Value::List(_) | Value::Map(_) => value.size() == 0,
        Value::Timestamp(time) => *time == date(1, 1, 1).at(0, 0, 0, 0),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use crate::library::testing::{fail, hold};

    #[test]
    fn optionals_are_made_and_opened() {
        hold(&[
            "optional.of(0).value() == 0 && !optional.none().hasValue()",
            "[dyn(0), dyn(''), dyn([]), dyn({}), dyn(false), dyn(null), dyn(timestamp('0001-01-01T00:00:00Z'))]\
                .all(zero, !optional.ofNonZeroValue(zero).hasValue())",
            "optional.ofNonZeroValue(timestamp(0)).hasValue()",
            "[1, 2].first().value() == 1 && [1, 2].last().value() == 2 && ![].last().hasValue()",
            "optional.unwrap([optional.of(1), optional.none()]) == [1] && [optional.of(2)].unwrapOpt() == [2]",
        ]);
        fail(&[("optional.none().value()", "optional.none() dereference"), ("dyn([1]).unwrapOpt()", "not optional")]);
    }
}
