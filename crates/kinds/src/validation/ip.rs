//! IP addresses and ranges.
//!
//! Fields that predate strict parsing (*legacy* ones) take any spelling of an IPv6 address and, without the
//! `StrictIPCIDRValidation` gate, ambiguous forms too. Newer fields take only the canonical spelling.

use std::borrow::Cow;
use std::net::IpAddr;

use ipnet::IpNet;

use super::{Field, Ratchet};
use crate::Context;

const NOT_AN_ADDRESS: &str = "must be a valid IP address, (e.g. 10.9.8.7 or 2001:db8::ffff)";
const NOT_A_RANGE: &str = "must be a valid CIDR value, (e.g. 10.9.8.0/24 or 2001:db8::/64)";

/// Reads an address as Go once did: leading zeros are decimal, and an IPv4-mapped address is IPv4.
pub fn parse(text: &str) -> Option<IpAddr> {
    without_leading_zeros(text).parse::<IpAddr>().ok().map(|address| address.to_canonical())
}

/// Reads a range as [`parse`] reads an address.
pub fn parse_range(text: &str) -> Option<IpNet> {
    let (address, length) = text.split_once('/').filter(|(_, length)| !length.starts_with('+'))?;
    IpNet::new(without_leading_zeros(address).parse().ok()?, length.parse().ok()?).ok()
}

fn without_leading_zeros(text: &str) -> Cow<'_, str> {
    let padded = |part: &str| part.len() > 1 && part.starts_with('0');
    if text.contains(':') || !text.split('.').any(padded) {
        return text.into();
    }
    let octets = text.split('.').map(|part| part.parse::<u8>().map_or(part.to_owned(), |octet| octet.to_string()));
    octets.collect::<Vec<_>>().join(".").into()
}

/// Why different programs would read this well-formed address differently.
fn ambiguity(text: &str) -> Option<&'static str> {
    match text.parse::<IpAddr>() {
        Err(_) => Some("must not have leading 0s"),
        Ok(address) => (address.to_canonical() != address).then_some("must not be an IPv4-mapped IPv6 address"),
    }
}

fn range_ambiguity(text: &str, range: IpNet) -> Option<&'static str> {
    let (address, length) = text.split_once('/')?;
    let padded = (length.len() > 1 && length.starts_with('0')).then_some("must not have leading 0s in prefix length");
    let host_bits = (range.trunc() != range).then_some("must not have bits set beyond the prefix length");
    ambiguity(address).or(padded).or(host_bits)
}

fn is_strict(context: Context) -> bool {
    context.gates.enabled("StrictIPCIDRValidation")
}

impl Field<'_> {
    /// The string must be an address, in a legacy field. Returns it if it is.
    pub fn legacy_ip(self, context: Context) -> Option<IpAddr> {
        let address = parse(self.str());
        let fault = address.map_or(Some(NOT_AN_ADDRESS), |_| ambiguity(self.str()).filter(|_| is_strict(context)));
        fault.inspect(|fault| self.ratcheted(Ratchet::AmbiguousAddress).invalid(fault)).map_or(address, |_| None)
    }

    /// The string must be an address in canonical form. Returns it if it is.
    pub fn canonical_ip(self) -> Option<IpAddr> {
        let faults = canonical_ip_faults(self.str());
        faults.iter().for_each(|fault| self.invalid(fault));
        parse(self.str()).filter(|_| faults.is_empty())
    }

    /// `text`, which belongs to this legacy field, must be a range. Returns it if it is.
    pub fn legacy_range(self, text: &str, context: Context) -> Option<IpNet> {
        let range = parse_range(text);
        let fault =
            range.map_or(Some(NOT_A_RANGE), |range| range_ambiguity(text, range).filter(|_| is_strict(context)));
        fault
            .inspect(|fault| self.ratcheted(Ratchet::AmbiguousAddress).invalid_value(text, fault))
            .map_or(range, |_| None)
    }

    /// The string must be a range in canonical form.
    pub fn canonical_range(self) {
        let Some(range) = parse_range(self.str()) else { return self.invalid(NOT_A_RANGE) };
        match range_ambiguity(self.str(), range) {
            Some(fault) => self.invalid(fault),
            None if range.to_string() != self.str() => {
                self.invalid(&format!("must be in canonical form (\"{range}\")"))
            }
            None => {}
        }
    }

    /// This list, whose items are `texts`, must have at most one `what` (`IP` or `CIDR`) of each family.
    pub fn dual_stack<'t>(self, texts: impl Iterator<Item = &'t str> + Clone, what: &str) {
        let is_readable = |text| if what == "CIDR" { parse_range(text).is_some() } else { parse(text).is_some() };
        let is_unreadable = self.len() > 1 && !texts.clone().all(is_readable);
        self.when(is_unreadable).internal("failed to check for dual stack");
        if is_unreadable || !one_per_family(texts) {
            self.invalid(&format!("may specify no more than one {what} for each IP family"));
        }
    }

    /// Warns if the string is an address in any but its canonical form.
    pub fn warn_of_ip(self) {
        let text = self.str();
        match parse(text).map(|address| address.to_string()).filter(|canonical| canonical != text) {
            Some(canonical) if ambiguity(text).is_some() => {
                self.warn(&format!("non-standard IP address {text:?} is invalid: use {canonical:?}"));
            }
            Some(canonical) => {
                self.warn(&format!("IPv6 address {text:?} should be in RFC 5952 canonical format ({canonical:?})"));
            }
            None => {}
        }
    }

    /// Warns if the string is a range in any but its canonical form.
    pub fn warn_of_range(self) {
        let text = self.str().trim();
        let Some(range) = parse_range(text).filter(|range| range.trunc().to_string() != text) else { return };
        let (canonical, single) = (range.trunc(), IpNet::from(range.addr()));
        self.warn(&if canonical != range {
            format!("CIDR value {text:?} is ambiguous in this context (should be \"{canonical}\" or \"{single}\"?)")
        } else if range_ambiguity(text, range).is_some() {
            format!("non-standard CIDR value {text:?} is invalid: use \"{canonical}\"")
        } else {
            format!("IPv6 CIDR value {text:?} should be in RFC 5952 canonical format (\"{canonical}\")")
        });
    }

    /// The address, which this field holds, must be one that traffic from other machines can be sent to.
    pub fn routable(self, address: IpAddr) {
        let (link_local, link_local_multicast) = match address {
            IpAddr::V4(v4) => (v4.is_link_local(), v4.octets()[..3] == [224, 0, 0]),
            IpAddr::V6(v6) => (v6.is_unicast_link_local(), v6.segments()[0] & 0xff0f == 0xff02),
        };
        self.must(!address.is_unspecified(), "may not be unspecified (0.0.0.0, ::)")
            .must(!address.is_loopback(), "may not be in the loopback range (127.0.0.0/8, ::1/128)")
            .must(!link_local, "may not be in the link-local range (169.254.0.0/16, fe80::/10)")
            .must(!link_local_multicast, "may not be in the link-local multicast range (224.0.0.0/24, ff02::/10)");
    }
}

/// What keeps a string from being an address in canonical form.
pub fn canonical_ip_faults(text: &str) -> Vec<String> {
    match parse(text) {
        None => vec![NOT_AN_ADDRESS.to_owned()],
        Some(address) if address.to_string() == text => Vec::new(),
        Some(address) => {
            vec![ambiguity(text).map_or_else(|| format!("must be in canonical form (\"{address}\")"), Into::into)]
        }
    }
}

/// Whether there is at most one address or range, or one of each family. Malformed ones belong to no family.
pub fn one_per_family<'a>(texts: impl Iterator<Item = &'a str>) -> bool {
    let mut families = texts.map(|text| parse(text.split('/').next().unwrap_or(text)).map(|address| address.is_ipv4()));
    match (families.next(), families.next(), families.next()) {
        (_, None, _) => true,
        (Some(Some(first)), Some(Some(second)), None) => first != second,
        _ => false,
    }
}
