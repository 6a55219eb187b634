//! `url`, `isURL` and the parts of a URL.

use std::collections::BTreeMap;

use super::arguments::{Arguments, same};
use super::cost::stored;
use super::url_syntax::Url;
use crate::function::{Overload, Run};
use crate::{Error, Opaque, Type, Value, work};

const URL: Type = Type::Opaque("kubernetes.URL");

impl Opaque for Url {
    fn type_name(&self) -> &'static str {
        "kubernetes.URL"
    }

    fn equals(&self, other: &dyn Opaque) -> bool {
        same(self, other)
    }
}

pub fn overloads() -> Vec<Overload> {
    let getter = |name, run: Run| Overload::member(name, [URL], Type::String, run);
    vec![
        Overload::global("url", [Type::String], URL, |args| {
            let url = Url::parse(args.str(0)?).map(Value::opaque);
            url.map_err(|fault| Error::new(format!("URL parse error during conversion from string: {fault}")))
        })
        .rewrites_text(),
        Overload::global("isURL", [Type::String], Type::Bool, |args| {
            let text = args.str(0)?;
            work::spend(text.len())?;
            Ok(Url::check(text).is_ok().into())
        }),
        getter("getScheme", |args| part(args, |url| &url.scheme)),
        getter("getHost", |args| part(args, |url| url.host.as_deref().unwrap_or(""))),
        getter("getHostname", |args| part(args, |url| url.hostname_and_port().0)),
        getter("getPort", |args| part(args, |url| url.hostname_and_port().1)),
        getter("getEscapedPath", |args| part(args, |url| &url.escaped_path)),
        Overload::member("getQuery", [URL], Type::map(Type::String, Type::list(Type::String)), query),
    ]
}

fn part(args: &[Value<'_>], pick: fn(&Url) -> &str) -> Result<Value<'static>, Error> {
    stored(pick(args.opaque(0)?).to_owned())
}

fn query<'a>(args: &[Value<'a>]) -> Result<Value<'a>, Error> {
    let mut values: BTreeMap<String, Vec<Value<'a>>> = BTreeMap::new();
    let url = args.opaque::<Url>(0)?;
    work::spend(url.query.as_ref().map_or(0, String::len))?;
    for (key, value) in url.query_pairs() {
        work::spend(8 * work::STORE)?;
        values.entry(key).or_default().push(value.into());
    }
    Value::map(values.into_iter().map(|(key, values)| (key.into(), values.into())))
}

#[cfg(test)]
mod tests {
    use crate::library::testing::{cost, fail, hold};

    #[test]
    fn urls_have_the_parts_that_go_finds() {
        hold(&[
            "[url('HTTPS://me:pw@Example.com:80/a?b#c')].all(u, [u.getScheme(), u.getHost(), u.getHostname(), \
                u.getPort(), u.getEscapedPath()] == ['https', 'Example.com:80', 'Example.com', '80', '/a'])",
            "url('http://[::1]/').getHost() == '[::1]' && url('http://[::1]/').getPort() == ''",
            "url('http://[fe80::1%25en0]:80/').getHostname() == 'fe80::1%en0'",
            "url('//a/b').getHost() == 'a' && url('///a').getHost() == '' && url('*').getEscapedPath() == '*'",
            "url('/a b/%2f[é]!*#x').getEscapedPath() == '/a%20b//%5B%C3%A9%5D%21%2A'",
            "url('/a/%2f[]!*').getEscapedPath() == '/a/%2f[]!*'",
            "url('/?a=1&a=2+3&b&c=%zz&d;e=1&=4&&').getQuery() == {'': ['4'], 'a': ['1', '2 3'], 'b': ['']}",
            "url('mailto:a@b?x=1').getQuery() == {'x': ['1']} && url('/').getQuery() == {}",
            "url('HTTP://a') == url('http://a') && url('http://a/') != url('http://a')",
            "isURL('/a') && isURL('a:b') && !isURL('a') && !isURL('../a') && !isURL('')",
        ]);
        cost(&[("url('https://example.com/').getHost()", 3, 3)]);
    }

    #[test]
    fn malformed_urls_are_refused() {
        fail(&[
            ("url('x')", "URL parse error during conversion from string: parse \"x\": invalid URI for request"),
            ("url('http://a b/')", "invalid character \" \" in host name"),
            ("url('http://a#f')", "invalid character \"#\" in host name"),
            ("url('http://a:b/')", "invalid port \":b\" after host"),
            ("url('http://%41/')", "invalid URL escape \"%41\""),
            ("url('/%aé')", "invalid URL escape"),
            ("url('/%')", "invalid URL escape"),
            ("url('http://[1.2.3.4]/')", "invalid IP-literal"),
            ("url('http://[::1/')", "missing ']' in host"),
            ("url('http://é@a/')", "invalid userinfo"),
            (r"url('/\n')", "invalid control character"),
            ("url(':a')", "missing protocol scheme"),
        ]);
    }
}
