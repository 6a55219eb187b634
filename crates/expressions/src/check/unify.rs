//! When one type may stand for another.

use crate::Type;

/// What an empty list or `optional.none()` holds: it becomes whatever it is used with.
pub(super) const FREE: Type = Type::Param(u32::MAX);

/// The most general of two types, if either may be used as the other.
pub(super) fn join(a: &Type, b: &Type) -> Option<Type> {
    Some(match (a, b) {
        (Type::Param(_) | Type::Error, other) | (other, Type::Param(_) | Type::Error) => other.clone(),
        (Type::Dyn, _) | (_, Type::Dyn) => Type::Dyn,
        (Type::Null, other) | (other, Type::Null) if is_nullable(other) => other.clone(),
        (Type::List(a), Type::List(b)) => Type::list(join(a, b)?),
        (Type::Optional(a), Type::Optional(b)) => Type::optional(join(a, b)?),
        (Type::Map(key_a, a), Type::Map(key_b, b)) => Type::map(join(key_a, key_b)?, join(a, b)?),
        _ if a == b => a.clone(),
        _ => return None,
    })
}

fn is_nullable(ty: &Type) -> bool {
    matches!(ty, Type::Object(_) | Type::Opaque(_) | Type::Optional(_) | Type::Duration | Type::Timestamp)
}

/// Whether two items may share a literal. Here `dyn` is a type like any other.
pub(super) fn is_same(a: &Type, b: &Type) -> bool {
    match (a, b) {
        (Type::Param(_) | Type::Error, _) | (_, Type::Param(_) | Type::Error) => true,
        (Type::List(a), Type::List(b)) | (Type::Optional(a), Type::Optional(b)) => is_same(a, b),
        (Type::Map(key_a, a), Type::Map(key_b, b)) => is_same(key_a, key_b) && is_same(a, b),
        _ => a == b,
    }
}

/// The result of an overload for these arguments, if it takes them.
pub(super) fn apply<'t>(params: &[Type], result: &Type, args: impl ExactSizeIterator<Item = &'t Type>) -> Option<Type> {
    let mut bound = Vec::new();
    let fits = params.len() == args.len() && params.iter().zip(args).all(|(param, arg)| bind(param, arg, &mut bound));
    let lookup = |id| bound.iter().find(|(param, _)| *param == id).map_or(FREE, |(_, ty)| ty.clone());
    fits.then(|| substitute(result, &lookup))
}

fn bind(param: &Type, arg: &Type, bound: &mut Vec<(u32, Type)>) -> bool {
    match (param, arg) {
        (Type::Param(id), _) => match bound.iter_mut().find(|(param, _)| param == id) {
            Some((_, known)) => join(known, arg).map(|joined| *known = joined).is_some(),
            None => {
                bound.push((*id, arg.clone()));
                true
            }
        },
        (Type::List(param), Type::List(arg)) | (Type::Optional(param), Type::Optional(arg)) => bind(param, arg, bound),
        (Type::Map(key, value), Type::Map(key_arg, arg)) => bind(key, key_arg, bound) && bind(value, arg, bound),
        _ => join(param, arg).is_some(),
    }
}

pub(super) fn substitute(ty: &Type, lookup: &impl Fn(u32) -> Type) -> Type {
    match ty {
        Type::Param(id) => lookup(*id),
        Type::List(item) => Type::list(substitute(item, lookup)),
        Type::Optional(value) => Type::optional(substitute(value, lookup)),
        Type::Map(key, value) => Type::map(substitute(key, lookup), substitute(value, lookup)),
        other => other.clone(),
    }
}

/// How many types this one is made of.
pub(super) fn parts(ty: &Type) -> usize {
    match ty {
        Type::List(inner) | Type::Optional(inner) => 1 + parts(inner),
        Type::Map(key, value) => 1 + parts(key) + parts(value),
        _ => 1,
    }
}
