//! URLs as Go's `net/url` reads them. Unlike a browser, it neither repairs nor completes one.

use std::net::Ipv6Addr;

use super::arguments::excerpt;

/// What a host may have, besides letters and digits, without escapes.
const HOST_MARKS: &[u8] = b"-_.~!$&'()*+,;=:[]<>\"";
const USER_MARKS: &[u8] = b"-._:~!$&'()*+,;=%@";
/// What is left alone when a path is escaped, and what else an escaped path may have.
const PATH_MARKS: &[u8] = b"-_.~$&+,/:;=@";
const TOLERATED_MARKS: &[u8] = b"!'()*[]%";

/// Two URLs are equal if Go writes them alike.
#[derive(Debug, Default, PartialEq)]
pub struct Url {
    /// In lower case.
    pub scheme: String,
    /// What follows a scheme that no slash does, as in `mailto:someone`.
    opaque: String,
    pub user: Option<Vec<u8>>,
    /// Unescaped, and with its port. It is absent without a `//`.
    pub host: Option<String>,
    pub escaped_path: String,
    pub query: Option<String>,
    pub fragment: String,
}

impl Url {
    /// Checks that a URL is absolute or an absolute path, as `ParseRequestURI` does. A `#` is nothing special to it.
    pub fn check(text: &str) -> Result<(), String> {
        Url::read(text, true).map(drop).map_err(|fault| describe(text, &fault))
    }

    /// Reads a URL that passes [`Url::check`].
    pub fn parse(text: &str) -> Result<Url, String> {
        Url::check(text)?;
        Url::parse_reference(text)
    }

    /// Reads a URL that may also be relative or empty, as Go's `url.Parse` does.
    pub fn parse_reference(text: &str) -> Result<Url, String> {
        let (rest, fragment) = text.split_once('#').unwrap_or((text, ""));
        let url = Url::read(rest, false).and_then(|url| Ok(Url { fragment: escaped(fragment, b"?")?, ..url }));
        url.map_err(|fault| describe(text, &fault))
    }

    fn read(text: &str, is_request: bool) -> Result<Url, String> {
        match text {
            "" if is_request => return Err("empty url".into()),
            "*" => return Ok(Url { escaped_path: text.into(), ..Url::default() }),
            _ if text.starts_with(':') => return Err("missing protocol scheme".into()),
            _ if text.contains(|c: char| c.is_ascii_control()) => {
                return Err("net/url: invalid control character in URL".into());
            }
            _ => {}
        }
        let (scheme, rest) = text.split_once(':').filter(|(scheme, _)| is_scheme(scheme)).unwrap_or(("", text));
        let (mut path, query) = rest.split_once('?').map_or((rest, None), |(path, query)| (path, Some(query.into())));
        let mut url = Url { scheme: scheme.to_ascii_lowercase(), query, ..Url::default() };
        if !path.starts_with('/') {
            if !scheme.is_empty() {
                return Ok(Url { opaque: path.into(), ..url });
            } else if is_request {
                return Err("invalid URI for request".into());
            } else if path.split('/').next().is_some_and(|segment| segment.contains(':')) {
                return Err("first path segment in URL cannot contain colon".into());
            }
        }
        let may_have_host = !scheme.is_empty() || !is_request && !path.starts_with("///");
        if let Some(rest) = path.strip_prefix("//").filter(|_| may_have_host) {
            let authority;
            (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
            let (user, host) = authority.rsplit_once('@').map_or((None, authority), |(user, host)| (Some(user), host));
            url.host = Some(read_host(host)?);
            if user.is_some_and(|user| !user.bytes().all(|byte| is_plain(byte, USER_MARKS))) {
                return Err("net/url: invalid userinfo".into());
            }
            url.user = user.map(|user| unescape(user, |_| true)).transpose()?;
        }
        Ok(Url { escaped_path: escaped(path, b"")?, ..url })
    }

    /// The host without brackets, and the port.
    pub fn hostname_and_port(&self) -> (&str, &str) {
        let host = self.host.as_deref().unwrap_or("");
        let (name, port) = host.rsplit_once(':').filter(|(_, port)| is_port(port)).unwrap_or((host, ""));
        (name.strip_prefix('[').and_then(|name| name.strip_suffix(']')).unwrap_or(name), port)
    }

    /// The unescaped pairs of the query. Malformed ones are left out.
    pub fn query_pairs(&self) -> impl Iterator<Item = (String, String)> {
        let decode = |text: &str| unescape(&text.replace('+', " "), |_| true).ok().map(|bytes| lossy(&bytes));
        let pairs = self.query.as_deref().unwrap_or("").split('&');
        pairs.filter(|pair| !pair.is_empty() && !pair.contains(';')).filter_map(move |pair| {
            let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
            decode(key).zip(decode(value))
        })
    }
}

fn describe(text: &str, fault: &str) -> String {
    format!("parse {}: {fault}", excerpt(text))
}

fn lossy(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

fn is_plain(byte: u8, marks: &[u8]) -> bool {
    byte.is_ascii_alphanumeric() || marks.contains(&byte)
}

fn is_scheme(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphabetic()) && text.bytes().all(|byte| is_plain(byte, b"+-."))
}

fn is_port(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_digit())
}

fn read_host(host: &str) -> Result<String, String> {
    let (name, port) = match host.rfind('[') {
        Some(0) => host.split_at(host.rfind(']').ok_or("missing ']' in host")? + 1),
        Some(_) => return Err("invalid IP-literal".into()),
        None => host.split_at(host.rfind(':').unwrap_or(host.len())),
    };
    if !port.is_empty() && !port.strip_prefix(':').is_some_and(is_port) {
        return Err(format!("invalid port {} after host", excerpt(port)));
    }
    if let Some(c) = name.chars().find(|&c| c.is_ascii() && c != '%' && !is_plain(c as u8, HOST_MARKS)) {
        return Err(format!("invalid character {:?} in host name", c.to_string()));
    }
    let Some(literal) = name.strip_prefix('[').and_then(|name| name.strip_suffix(']')) else {
        return Ok(lossy(&unescape(name, |byte| !byte.is_ascii() || byte == b'%')?) + port);
    };
    let (address, zone) = literal.split_at(literal.find("%25").unwrap_or(literal.len()));
    let zone = lossy(&unescape(zone, |byte| is_plain(byte, HOST_MARKS) || b"% ".contains(&byte))?);
    if address.parse::<Ipv6Addr>().is_err() || zone == "%" {
        return Err("invalid IP-literal".into());
    }
    Ok(format!("[{address}{zone}]{port}"))
}

/// Decodes each `%XX`, which must stand for a byte that `may_be_escaped`.
fn unescape(text: &str, may_be_escaped: fn(u8) -> bool) -> Result<Vec<u8>, String> {
    let (mut bytes, mut rest) = (Vec::with_capacity(text.len()), text);
    while let Some(at) = rest.find('%') {
        let (escape, after) = rest[at..].split_at(rest[at..].ceil_char_boundary(3));
        let digits = escape.get(1..3).filter(|digits| !digits.starts_with('+'));
        let byte = digits.and_then(|digits| u8::from_str_radix(digits, 16).ok()).filter(|&byte| may_be_escaped(byte));
        bytes.extend(rest[..at].bytes());
        bytes.push(byte.ok_or_else(|| format!("invalid URL escape {escape:?}"))?);
        rest = after;
    }
    bytes.extend(rest.bytes());
    Ok(bytes)
}

/// A path or fragment as it was written if that is a valid encoding, and otherwise encoded anew.
fn escaped(text: &str, more_marks: &[u8]) -> Result<String, String> {
    let decoded = unescape(text, |_| true)?;
    let is_kept = |byte: u8| is_plain(byte, PATH_MARKS) || more_marks.contains(&byte);
    if text.bytes().all(|byte| is_kept(byte) || TOLERATED_MARKS.contains(&byte)) {
        return Ok(text.to_owned());
    }
    let mut out = String::new();
    for byte in decoded {
        if is_kept(byte) { out.push(byte.into()) } else { out += &format!("%{byte:02X}") }
    }
    Ok(out)
}
