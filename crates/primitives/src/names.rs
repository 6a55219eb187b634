//! The formats of names, keys and label values.
//!
//! Each format has a function that lists what is wrong with a string, in the API's words, and allocates nothing
//! for a good one.

/// What is wrong with a name; empty if nothing is.
pub type Faults = Vec<String>;

/// The longest DNS label, label value or name part of a qualified name.
pub const LABEL_MAX: usize = 63;
/// The longest DNS subdomain.
pub const SUBDOMAIN_MAX: usize = 253;

const LABEL_RULE: &str = "a lowercase RFC 1123 label must consist of lower case alphanumeric characters or '-', and \
    must start and end with an alphanumeric character (e.g. 'my-name',  or '123-abc', regex used for validation is \
    '[a-z0-9]([-a-z0-9]*[a-z0-9])?')";
const SUBDOMAIN_RULE: &str = "a lowercase RFC 1123 subdomain must consist of lower case alphanumeric characters, '-' \
    or '.', and must start and end with an alphanumeric character (e.g. 'example.com', regex used for validation is \
    '[a-z0-9]([-a-z0-9]*[a-z0-9])?(\\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*')";
const LABEL_1035_RULE: &str = "a DNS-1035 label must consist of lower case alphanumeric characters or '-', start \
    with an alphabetic character, and end with an alphanumeric character (e.g. 'my-name',  or 'abc-123', regex used \
    for validation is '[a-z]([-a-z0-9]*[a-z0-9])?')";
const NAME_PART_RULE: &str = "must consist of alphanumeric characters, '-', '_' or '.', and must start and end with \
    an alphanumeric character (e.g. 'MyName',  or 'my.name',  or '123-abc', regex used for validation is \
    '([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9]')";
const LABEL_VALUE_RULE: &str = "a valid label must be an empty string or consist of alphanumeric characters, '-', '_' \
    or '.', and must start and end with an alphanumeric character (e.g. 'MyValue',  or 'my_value',  or '12345', regex \
    used for validation is '(([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9])?')";
const CONFIG_KEY_RULE: &str = "a valid config key must consist of alphanumeric characters, '-', '_' or '.' (e.g. \
    'key.name',  or 'KEY_NAME',  or 'key-name', regex used for validation is '[-._a-zA-Z0-9]+')";

fn is_lower_alphanumeric(byte: u8) -> bool {
    byte.is_ascii_lowercase() || byte.is_ascii_digit()
}

fn is_key_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_' | b'.')
}

fn has_label_shape(text: &str) -> bool {
    let inner = text.bytes().all(|byte| is_lower_alphanumeric(byte) || byte == b'-');
    inner && !text.is_empty() && !text.starts_with('-') && !text.ends_with('-')
}

fn has_name_part_shape(text: &str) -> bool {
    let edge = |c: char| c.is_ascii_alphanumeric();
    text.starts_with(edge) && text.ends_with(edge) && text.bytes().all(is_key_byte)
}

fn faults(text: &str, max_length: usize, well_formed: bool, rule: &str) -> Faults {
    let mut faults = Faults::new();
    if text.len() > max_length {
        faults.push(format!("must be no more than {max_length} characters"));
    }
    if !well_formed {
        faults.push(rule.to_owned());
    }
    faults
}

/// An RFC 1123 label: the name of a namespace, container or volume.
pub fn dns_label(text: &str) -> Faults {
    let well_formed = has_label_shape(text);
    let only_dots = !well_formed && text.split('.').all(has_label_shape);
    faults(text, LABEL_MAX, well_formed, if only_dots { "must not contain dots" } else { LABEL_RULE })
}

/// An RFC 1123 subdomain: the name of most objects.
pub fn dns_subdomain(text: &str) -> Faults {
    faults(text, SUBDOMAIN_MAX, text.split('.').all(has_label_shape), SUBDOMAIN_RULE)
}

/// An RFC 1123 subdomain whose labels may begin with an underscore, as in a DNS search path.
pub fn dns_subdomain_with_underscore(text: &str) -> Faults {
    let label = |label: &str| has_label_shape(&label.strip_prefix('_').unwrap_or(label).replace('_', "-"));
    let rule = "a lowercase RFC 1123 subdomain must consist of lower case alphanumeric characters, '_', '-' or '.', \
        and must start and end with an alphanumeric character";
    faults(text, SUBDOMAIN_MAX, text.split('.').all(label), rule)
}

/// An RFC 1035 label, which begins with a letter.
pub fn dns_1035_label(text: &str) -> Faults {
    let well_formed = has_label_shape(text) && text.starts_with(|c: char| c.is_ascii_lowercase());
    faults(text, LABEL_MAX, well_formed, LABEL_1035_RULE)
}

/// A name with an optional DNS prefix, such as `example.com/name`: the key of a label.
pub fn qualified_name(text: &str) -> Faults {
    let (mut all, name) = match text.split_once('/') {
        None => (Faults::new(), text),
        Some((_, name)) if name.contains('/') => {
            let prefix = "with an optional DNS subdomain prefix and '/' (e.g. 'example.com/MyName')";
            return vec![format!("a valid label key {NAME_PART_RULE} {prefix}")];
        }
        Some(("", name)) => (vec!["prefix part must be non-empty".to_owned()], name),
        Some((prefix, name)) => (dns_subdomain(prefix).iter().map(|why| format!("prefix part {why}")).collect(), name),
    };
    if name.is_empty() {
        all.push("name part must be non-empty".to_owned());
    }
    let name_faults = faults(name, LABEL_MAX, has_name_part_shape(name), NAME_PART_RULE);
    all.extend(name_faults.iter().map(|why| format!("name part {why}")));
    all
}

/// The value of a label.
pub fn label_value(text: &str) -> Faults {
    faults(text, LABEL_MAX, text.is_empty() || has_name_part_shape(text), LABEL_VALUE_RULE)
}

/// A key of a ConfigMap or Secret, which becomes a file name.
pub fn config_key(text: &str) -> Faults {
    let mut all = faults(text, SUBDOMAIN_MAX, !text.is_empty() && text.bytes().all(is_key_byte), CONFIG_KEY_RULE);
    match text {
        "." | ".." => all.push(format!("must not be '{text}'")),
        _ if text.starts_with("..") => all.push("must not start with '..'".to_owned()),
        _ => {}
    }
    all
}

/// The name of a container's port: an IANA service name.
pub fn port_name(text: &str) -> Faults {
    let charset = !text.is_empty() && text.bytes().all(|byte| is_lower_alphanumeric(byte) || byte == b'-');
    let mut all = faults(text, 15, charset, "must contain only alpha-numeric characters (a-z, 0-9), and hyphens (-)");
    let rules = [
        (!text.bytes().any(|byte| byte.is_ascii_lowercase()), "must contain at least one letter (a-z)"),
        (text.contains("--"), "must not contain consecutive hyphens"),
        (text.starts_with('-') || text.ends_with('-'), "must not begin or end with a hyphen"),
    ];
    all.extend(rules.iter().filter(|(broken, _)| *broken).map(|(_, rule)| (*rule).to_owned()));
    all
}

/// The name of an environment variable.
pub fn env_var_name(text: &str) -> Faults {
    let well_formed = !text.is_empty() && text.bytes().all(|byte| matches!(byte, b' '..=b'~') && byte != b'=');
    let rule = "a valid environment variable name must consist only of printable ASCII characters other than '='";
    faults(text, usize::MAX, well_formed, rule)
}

/// The name of an HTTP header.
pub fn http_header_name(text: &str) -> Faults {
    let well_formed = !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
    faults(text, usize::MAX, well_formed, "a valid HTTP header must consist of alphanumeric characters or '-'")
}

/// Anything that can be one segment of a URL's path: the least that an object's name must be.
pub fn path_segment(text: &str) -> Faults {
    if matches!(text, "." | "..") {
        return vec![format!("may not be '{text}'")];
    }
    ['/', '%'].iter().filter(|&&c| text.contains(c)).map(|c| format!("may not contain '{c}'")).collect()
}

/// Whether [`dns_label`] finds no fault.
pub fn is_dns_label(text: &str) -> bool {
    dns_label(text).is_empty()
}

/// Whether [`dns_subdomain`] finds no fault.
pub fn is_dns_subdomain(text: &str) -> bool {
    dns_subdomain(text).is_empty()
}

/// Whether [`qualified_name`] finds no fault.
pub fn is_qualified_name(text: &str) -> bool {
    qualified_name(text).is_empty()
}

/// Whether [`label_value`] finds no fault.
pub fn is_label_value(text: &str) -> bool {
    label_value(text).is_empty()
}

/// Without vowels and the digits that resemble them, generated names spell no words.
const SAFE_ALPHABET: &[u8] = b"bcdfghjklmnpqrstvwxz2456789";
const SUFFIX_LENGTH: usize = 5;

/// Five random characters for the end of a generated name.
pub fn random_suffix() -> String {
    (0..SUFFIX_LENGTH).map(|_| char::from(SAFE_ALPHABET[fastrand::usize(..SAFE_ALPHABET.len())])).collect()
}

/// A name for `metadata.generateName`, cut so that it fits a DNS label.
pub fn generate(prefix: &str) -> String {
    prefix[..prefix.floor_char_boundary(LABEL_MAX - SUFFIX_LENGTH)].to_owned() + &random_suffix()
}

/// Maps each byte into the alphabet of generated names, as a `pod-template-hash` is written.
pub fn safe_encode(text: &str) -> String {
    text.bytes().map(|byte| char::from(SAFE_ALPHABET[usize::from(byte) % SAFE_ALPHABET.len()])).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_format_accepts_and_refuses() {
        type Case = (fn(&str) -> Faults, &'static [&'static str], &'static [&'static str]);
        #[rustfmt::skip]
        let cases: [Case; 8] = [
            (dns_label,      &["a", "1-a"],               &["", "a.b", "-a", "A"]),
            (dns_subdomain,  &["a.b-c"],                  &["", "a..b", "a.", "a_b"]),
            (dns_1035_label, &["a1"],                     &["1a"]),
            (qualified_name, &["A_b", "a.io/B.c"],        &["", "/a", "a/", "a/b/c", "A/b", "_a"]),
            (label_value,    &["", "v1.2_x"],             &["a b", "a-"]),
            (config_key,     &[".env", "a..b"],           &["", ".", "..a", "a/b"]),
            (port_name,      &["http", "h2c-1"],          &["", "80", "a--b", "much-too-long-a-name"]),
            (path_segment,   &["system:node", "A b"],     &["..", "a/b", "a%"]),
        ];
        for (format, good, bad) in cases {
            good.iter().for_each(|text| assert_eq!(format(text), Faults::new(), "{text}"));
            bad.iter().for_each(|text| assert_ne!(format(text), Faults::new(), "{text}"));
        }
    }

    #[test]
    fn generated_names_fit_a_label() {
        assert!(is_dns_label(&generate(&"a".repeat(100))));
        assert_eq!(generate("web-").len(), 9);
    }
}
