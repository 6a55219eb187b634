//! IP addresses and CIDR ranges.

use std::net::IpAddr;

use ipnet::IpNet;

use super::arguments::{Arguments, excerpt, same};
use super::cost::{one_pass, two_passes};
use crate::function::{Estimate, Operand, Overload, Range, Run, TRAVERSAL};
use crate::{Error, Opaque, Type, Value};

const IP: Type = Type::Opaque("net.IP");
const CIDR: Type = Type::Opaque("net.CIDR");
const ADDRESS_BYTES: Range = Range::new(4, 16);

impl Opaque for IpAddr {
    fn type_name(&self) -> &'static str {
        "net.IP"
    }

    fn equals(&self, other: &dyn Opaque) -> bool {
        same(self, other)
    }

    fn size(&self) -> u64 {
        if self.is_ipv4() { ADDRESS_BYTES.min } else { ADDRESS_BYTES.max }
    }
}

impl Opaque for IpNet {
    fn type_name(&self) -> &'static str {
        "net.CIDR"
    }

    fn equals(&self, other: &dyn Opaque) -> bool {
        same(self, other)
    }

    fn size(&self) -> u64 {
        self.prefix_len().div_ceil(8).into()
    }
}

pub fn overloads() -> Vec<Overload> {
    let parser = |name, result, run: Run| Overload::global(name, [Type::String], result, run).reads_text();
    let test = |name, run: Run| Overload::member(name, [IP], Type::Bool, run);
    let mut overloads = vec![
        parser("ip", IP, |args| ip(args, 0).map(Value::opaque)),
        parser("isIP", Type::Bool, |args| Ok(ip(args, 0).is_ok().into())),
        parser("ip.isCanonical", Type::Bool, |args| Ok((ip(args, 0)?.to_string() == args.str(0)?).into()))
            .estimate(|operands| Estimate::of(operands[0].size.scaled(2.0 * TRAVERSAL)))
            .cost(|args, _| two_passes(&args[0])),
        Overload::global("string", [IP], Type::String, |args| Ok(ip(args, 0)?.to_string().into())),
        Overload::member("family", [IP], Type::Int, |args| Ok(Value::Int(if ip(args, 0)?.is_ipv4() { 4 } else { 6 }))),
        test("isUnspecified", |args| Ok(ip(args, 0)?.is_unspecified().into())),
        test("isLoopback", |args| Ok(ip(args, 0)?.is_loopback().into())),
        test("isLinkLocalMulticast", |args| Ok(is_link_local_multicast(ip(args, 0)?).into())),
        test("isLinkLocalUnicast", |args| Ok(is_link_local_unicast(ip(args, 0)?).into())),
        test("isGlobalUnicast", |args| Ok(is_global_unicast(ip(args, 0)?).into())),
        parser("cidr", CIDR, |args| cidr(args, 0).map(Value::opaque)),
        parser("isCIDR", Type::Bool, |args| Ok(cidr(args, 0).is_ok().into())),
        Overload::global("string", [CIDR], Type::String, |args| Ok(cidr(args, 0)?.to_string().into())),
        Overload::member("ip", [CIDR], IP, |args| Ok(Value::opaque(cidr(args, 0)?.addr()))),
        Overload::member("masked", [CIDR], CIDR, |args| Ok(Value::opaque(cidr(args, 0)?.trunc()))),
        Overload::member("prefixLength", [CIDR], Type::Int, |args| Ok(Value::Int(cidr(args, 0)?.prefix_len().into()))),
    ];
    let contains_ip = |other| {
        Overload::member("containsIP", [CIDR, other], Type::Bool, |args| {
            Ok(cidr(args, 0)?.contains(&ip(args, 1)?).into())
        })
    };
    let contains_cidr = |other| {
        Overload::member("containsCIDR", [CIDR, other], Type::Bool, |args| {
            Ok(cidr(args, 0)?.contains(&cidr(args, 1)?).into())
        })
        .cost(|args, _| comparison(args) + one_pass(&args[0]) + 1)
    };
    overloads.extend([
        contains_ip(IP).cost(|args, _| comparison(args)).estimate(|_| Estimate::of(estimate_comparison(None))),
        contains_ip(Type::String)
            .cost(|args, _| comparison(args))
            .estimate(|operands| Estimate::of(estimate_comparison(operands.get(1)))),
        contains_cidr(CIDR).estimate(|_| Estimate::of(estimate_comparison(None) + estimate_masking())),
        contains_cidr(Type::String)
            .estimate(|operands| Estimate::of(estimate_comparison(operands.get(1)) + estimate_masking())),
    ]);
    overloads
}

fn comparison(args: &[Value<'_>]) -> u64 {
    two_passes(&args[0]) + if args[1].as_str().is_some() { one_pass(&args[1]) } else { 0 }
}

fn estimate_comparison(text: Option<&Operand<'_>>) -> Range {
    ADDRESS_BYTES.scaled(2.0 * TRAVERSAL) + text.map_or(Range::exactly(0), |text| text.size.scaled(TRAVERSAL))
}

fn estimate_masking() -> Range {
    ADDRESS_BYTES.scaled(TRAVERSAL) + Range::exactly(1)
}

/// An argument that is an address or the text of one.
fn ip(args: &[Value<'_>], index: usize) -> Result<IpAddr, Error> {
    let Some(text) = args[index].as_str() else { return args.opaque(index).copied() };
    let (address, zone) = text.split_once('%').unwrap_or((text, ""));
    let fault = match address.parse::<IpAddr>() {
        Ok(ip) if address == text => return unmapped(ip, text),
        Ok(IpAddr::V6(_)) if !zone.is_empty() => format!("IP address {} with zone value is not allowed", excerpt(text)),
        _ => format!("IP Address {} parse error during conversion from string: unable to parse IP", excerpt(text)),
    };
    Err(Error::new(fault))
}

/// Programs disagree on what an IPv4 address within an IPv6 one means.
fn unmapped(ip: IpAddr, text: &str) -> Result<IpAddr, Error> {
    if ip.to_canonical() == ip {
        return Ok(ip);
    }
    Err(Error::new(format!("IPv4-mapped IPv6 address {} is not allowed", excerpt(text))))
}

/// An argument that is a range or the text of one. Bits past the prefix are kept.
fn cidr(args: &[Value<'_>], index: usize) -> Result<IpNet, Error> {
    let Some(text) = args[index].as_str() else { return args.opaque(index).copied() };
    let fault = |why: &str| {
        Error::new(format!("network address parse error during conversion from string: {}: {why}", excerpt(text)))
    };
    let (address, bits) = text.rsplit_once('/').ok_or_else(|| fault("no '/'"))?;
    let address = unmapped(address.parse().map_err(|_| fault("unable to parse IP"))?, text)?;
    let length = bits.parse::<u64>().ok().filter(|length| length.to_string() == bits);
    let length = u8::try_from(length.ok_or_else(|| fault("bad bits after slash"))?).unwrap_or(u8::MAX);
    IpNet::new(address, length).map_err(|_| fault("prefix length out of range"))
}

fn is_link_local_multicast(ip: IpAddr) -> bool {
    match ip {
        IpAddr::V4(ip) => matches!(ip.octets(), [224, 0, 0, _]),
        IpAddr::V6(ip) => ip.segments()[0] & 0xff0f == 0xff02,
    }
}

fn is_link_local_unicast(ip: IpAddr) -> bool {
    match ip {
        IpAddr::V4(ip) => ip.is_link_local(),
        IpAddr::V6(ip) => ip.is_unicast_link_local(),
    }
}

/// Private addresses are global too, as in Go.
fn is_global_unicast(ip: IpAddr) -> bool {
    let is_broadcast = matches!(ip, IpAddr::V4(ip) if ip.is_broadcast());
    !(ip.is_unspecified() || ip.is_loopback() || ip.is_multicast() || is_link_local_unicast(ip) || is_broadcast)
}

#[cfg(test)]
mod tests {
    use crate::library::testing::{cost, fail, hold};

    #[test]
    fn addresses_are_read_strictly_and_classified() {
        hold(&[
            "ip('1.2.3.4').family() == 4 && ip('::1').family() == 6 && ip('::A') == ip('0::a')",
            "!['1.2.3', '1.2.3.04', '::ffff:1.2.3.4', '::ffff:102:304', 'fe80::1%eth0', '::1%', ''].exists(s, isIP(s))",
            "ip.isCanonical('2001:db8::abcd') && !ip.isCanonical('2001:DB8::ABCD') && !ip.isCanonical('1::0:1')",
            "string(ip('::1.2.3.4')) == '::102:304'",
            "ip('::').isUnspecified() && ip('127.1.2.3').isLoopback() && ip('169.254.0.1').isLinkLocalUnicast()",
            "ip('224.0.0.1').isLinkLocalMulticast() && ip('ff12::1').isLinkLocalMulticast()",
            "ip('fc00::1').isGlobalUnicast() && !ip('255.255.255.255').isGlobalUnicast()",
        ]);
        fail(&[
            ("ip('1.2.3')", "IP Address \"1.2.3\" parse error during conversion from string"),
            ("ip('fe80::1%eth0')", "with zone value is not allowed"),
            ("ip('::ffff:1.2.3.4')", "IPv4-mapped IPv6 address \"::ffff:1.2.3.4\" is not allowed"),
        ]);
    }

    #[test]
    fn ranges_keep_their_host_bits() {
        hold(&[
            "string(cidr('1.2.3.4/8')) == '1.2.3.4/8' && cidr('1.2.3.4/8').ip() == ip('1.2.3.4')",
            "cidr('1.2.3.4/8').masked() == cidr('1.0.0.0/8') && cidr('1.2.3.4/8') != cidr('1.0.0.0/8')",
            "cidr('1.2.3.4/8').containsIP('1.0.0.1') && !cidr('::/0').containsIP(ip('1.2.3.4'))",
            "cidr('1.0.0.0/8').containsCIDR('1.2.0.0/16') && !cidr('1.0.0.0/16').containsCIDR(cidr('1.0.0.0/8'))",
            "cidr('::1/128').prefixLength() == 128",
            "!['1.2.3.4', '1.2.3.4/33', '1.2.3.4/08', '1.2.3.4/+8', '01.2.3.4/8', '::ffff:1.2.3.4/8'].exists(s, isCIDR(s))",
        ]);
        fail(&[("cidr('::/999')", "prefix length out of range")]);
        cost(&[
            ("cidr('192.168.0.0/24').containsIP('192.168.0.1')", 8, 5),
            ("cidr('192.168.0.0/24').containsCIDR(cidr('192.168.0.0/25'))", 11, 7),
        ]);
    }
}
