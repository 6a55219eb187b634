//! Reads one `+k8s:` tag, such as `alpha(since: "1.36")=+k8s:ifEnabled(Gate)=+k8s:minimum=0`.

use keelson_primitives::names::{self, Faults};

/// One rule, and when and where it applies.
#[derive(Clone, Copy)]
pub struct Tag {
    pub rule: Rule,
    /// The rule is marked alpha: it repeats a hand-written one, whose verdict counts.
    pub is_shadow: bool,
    /// A feature gate, and the state it must be in.
    pub gate: Option<(&'static str, bool)>,
    /// The value that the discriminator beside the field must have.
    pub case: Option<&'static str>,
    pub target: Target,
}

/// What a rule is about.
#[derive(Clone, Copy, PartialEq)]
pub enum Target {
    Itself,
    Subfield(&'static str),
    EachKey,
    /// The item of a list in which a member has a value.
    Item(&'static str, &'static str),
}

#[derive(Clone, Copy)]
pub enum Rule {
    Optional,
    Required,
    Forbidden,
    Immutable,
    /// May be set and cleared, but not changed.
    NoModify,
    Minimum(i64),
    Maximum(i64),
    MaxItems(usize),
    MaxBytes(usize),
    MaxLength(usize),
    Format(fn(&str) -> Faults),
    Enum,
    Unique,
    ListKey(&'static str),
    /// A hand-written rule decides which items are duplicates.
    CustomUnique,
    Discriminator,
    ExactlyOne,
    AtMostOne,
    /// States nothing about a value.
    Remark,
}

impl Tag {
    /// `None` if the tag is not understood.
    pub fn parse(text: &'static str) -> Option<Self> {
        let mut tag = Self { rule: Rule::Remark, is_shadow: false, gate: None, case: None, target: Target::Itself };
        let mut parts = text.rsplit("=+k8s:");
        tag.rule = Rule::parse(parts.next()?)?;
        for wrapper in parts {
            let (name, argument) = wrapper.trim_end_matches(')').split_once('(').unwrap_or((wrapper, ""));
            let argument = argument.trim_matches('"');
            match name {
                "alpha" => tag.is_shadow = true,
                "ifEnabled" | "ifDisabled" => tag.gate = Some((argument, name == "ifEnabled")),
                "eachKey" => tag.target = Target::EachKey,
                "member" => tag.case = Some(argument),
                "subfield" => tag.target = Target::Subfield(argument),
                "item" => tag.target = argument.split_once(": \"").map(|(key, value)| Target::Item(key, value))?,
                _ => return None,
            }
        }
        Some(tag)
    }
}

impl Rule {
    fn parse(text: &'static str) -> Option<Self> {
        let (name, value) = text.split_once('=').unwrap_or((text, ""));
        Some(match (name, value.trim_matches('"')) {
            ("optional", _) => Self::Optional,
            ("required", _) => Self::Required,
            ("forbidden", _) => Self::Forbidden,
            ("immutable", _) => Self::Immutable,
            ("update", "NoModify") => Self::NoModify,
            ("minimum", limit) => Self::Minimum(limit.parse().ok()?),
            ("maximum", limit) => Self::Maximum(limit.parse().ok()?),
            ("maxItems", limit) => Self::MaxItems(limit.parse().ok()?),
            ("maxBytes", limit) => Self::MaxBytes(limit.parse().ok()?),
            ("maxLength", limit) => Self::MaxLength(limit.parse().ok()?),
            ("format", format) => Self::Format(named_format(format)?),
            ("enum", _) => Self::Enum,
            ("listType" | "unique", "set" | "map") => Self::Unique,
            ("listMapKey", key) => Self::ListKey(key),
            ("customUnique", _) => Self::CustomUnique,
            ("discriminator", _) => Self::Discriminator,
            ("unionMember", _) => Self::ExactlyOne,
            ("zeroOrOneOfMember", _) => Self::AtMostOne,
            ("listType", "atomic") | ("isSubresource" | "supportsSubresource", _) => Self::Remark,
            _ => return None,
        })
    }
}

fn named_format(name: &str) -> Option<fn(&str) -> Faults> {
    Some(match name.strip_prefix("k8s-")? {
        "short-name" => names::dns_label,
        "long-name" => names::dns_subdomain,
        "long-name-caseless" => |text| names::dns_subdomain(&text.to_lowercase()),
        "label-key" => names::qualified_name,
        "path-segment-name" => names::path_segment,
        "resource-pool-name" => |text| text.split('/').flat_map(names::dns_subdomain).collect(),
        "resource-fully-qualified-name" => qualified_identifier,
        "extended-resource-name" => |text| {
            let is_extended = crate::groups::core::resource_list::is_extended(text);
            unless(is_extended, "must be a name with a domain other than kubernetes.io")
        },
        "uuid" => |text| {
            let is_digit = |byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f' | b'-');
            let is_uuid = text.split('-').map(str::len).eq([8, 4, 4, 4, 12]) && text.bytes().all(is_digit);
            unless(is_uuid, "must be a lowercase UUID in 8-4-4-4-12 format")
        },
        _ => return None,
    })
}

fn qualified_identifier(text: &str) -> Faults {
    // Upstream lets a name with a second slash through unchecked.
    if text.matches('/').count() > 1 {
        return Faults::new();
    }
    let (domain, name) = text.split_once('/').unwrap_or_default();
    let is_identifier = name.starts_with(|first: char| !first.is_ascii_digit())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    let fits = domain.len() <= 63 && name.len() <= 32;
    let is_valid = is_identifier && fits && names::is_dns_subdomain(&domain.to_lowercase());
    unless(is_valid, "a fully qualified name must be a domain and a name separated by a slash")
}

fn unless(is_valid: bool, fault: &str) -> Faults {
    if is_valid { Faults::new() } else { vec![fault.to_owned()] }
}
