//! The functions of Kubernetes' base environment, one file for each library.
//!
//! Costs are upstream's. They decide which rules the API accepts, so they are part of it.

mod arguments;
mod authorizer;
mod conversions;
mod cost;
mod formats;
mod interpolation;
mod json_patch;
mod list_extensions;
mod lists;
mod network;
mod numbers;
mod optionals;
mod patterns;
mod quantity;
pub mod re2;
mod sets;
mod standard;
mod strings;
#[cfg(test)]
mod testing;
#[cfg(test)]
mod tests;
mod time;
mod url;
pub mod url_syntax;
mod versions;

pub use authorizer::{
    AUTHORIZER, Answers, Authorizer, Decision, Principal, Question, RESOURCE_CHECK, Resource, Target, authorizer,
    request_resource,
};
pub use formats::{is_base64, is_date, is_date_time, is_uuid};
pub(crate) use interpolation::check_format;
pub(crate) use json_patch::is_for_mutations;
pub(crate) use time::{format_duration, format_timestamp, parse_duration, parse_timestamp};

use crate::function::Overload;

/// Every overload that is not an operator. Where several fit a call at run time, the first is taken.
pub(crate) fn overloads() -> Vec<Overload> {
    let libraries = [
        standard::overloads,
        conversions::overloads,
        time::overloads,
        optionals::overloads,
        strings::overloads,
        interpolation::overloads,
        patterns::overloads,
        lists::overloads,
        list_extensions::overloads,
        sets::overloads,
        url::overloads,
        quantity::overloads,
        network::overloads,
        versions::overloads,
        formats::overloads,
        json_patch::overloads,
        authorizer::overloads,
    ];
    libraries.into_iter().flat_map(|library| library()).collect()
}
