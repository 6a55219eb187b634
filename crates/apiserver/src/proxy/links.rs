//! Rewrites a backend's links, so that a browser that follows them stays behind the proxy.

use memchr::{memchr, memmem};

/// The HTML attributes that hold one URL.
const URL_ATTRIBUTES: [&str; 12] = [
    "action",
    "background",
    "cite",
    "codebase",
    "data",
    "formaction",
    "href",
    "icon",
    "longdesc",
    "manifest",
    "poster",
    "src",
];

/// How a backend's URLs map to the client's.
pub struct Links<'a> {
    /// The path up to and including `/proxy`.
    pub prefix: &'a str,
    /// What the backend was told that it is called.
    pub host: &'a str,
}

impl Links<'_> {
    /// `None` for a URL that is right as it is: a relative one, or one of another host.
    pub fn rewrite(&self, url: &str) -> Option<String> {
        let path = match ["http://", "https://", "//"].iter().find_map(|scheme| url.strip_prefix(scheme)) {
            Some(rest) => rest.strip_prefix(self.host).map(|path| if path.is_empty() { "/" } else { path })?,
            None => url,
        };
        (path.starts_with('/') && !path.starts_with(self.prefix)).then(|| format!("{}{path}", self.prefix))
    }

    /// The page with the URLs in its tags rewritten, and every other byte as it was.
    pub fn rewrite_html(&self, mut page: &[u8]) -> Vec<u8> {
        let mut out = Vec::with_capacity(page.len());
        while let Some(at) = memchr(b'<', page) {
            copy(&mut page, at + 1, &mut out);
            let tag = copy_while(&mut page, |byte| byte.is_ascii_alphanumeric(), &mut out);
            if !tag.is_empty() {
                self.rewrite_attributes(&mut page, &mut out);
            }
            let opaque_until = match tag.to_ascii_lowercase().as_slice() {
                b"script" => "</script",
                b"" if page.starts_with(b"!--") => "-->",
                _ => continue,
            };
            let end = memmem::find(page, opaque_until.as_bytes()).unwrap_or(page.len());
            copy(&mut page, end, &mut out);
        }
        out.extend_from_slice(page);
        out
    }

    fn rewrite_attributes(&self, page: &mut &[u8], out: &mut Vec<u8>) {
        loop {
            let before = copy_while(page, |byte| !b"=>".contains(&byte), out).trim_ascii_end();
            if copy(page, 1, out) != b"=" {
                return;
            }
            let name = before.rsplit(u8::is_ascii_whitespace).next().unwrap_or_default();
            copy_while(page, |byte| byte.is_ascii_whitespace(), out);
            let quote = page.first().copied().filter(|byte| b"\"'".contains(byte));
            copy(page, quote.is_some().into(), out);
            let start = out.len();
            let goes_on = |byte: u8| quote.map_or(byte != b'>' && !byte.is_ascii_whitespace(), |quote| byte != quote);
            let value = copy_while(page, goes_on, out);
            if URL_ATTRIBUTES.iter().any(|known| known.as_bytes().eq_ignore_ascii_case(name))
                && let Some(url) = str::from_utf8(value).ok().and_then(|url| self.rewrite(url))
            {
                out.truncate(start);
                out.extend_from_slice(url.as_bytes());
            }
            copy(page, quote.is_some().into(), out);
        }
    }
}

/// Moves up to `count` bytes from `page` to `out`, and returns them.
fn copy<'a>(page: &mut &'a [u8], count: usize, out: &mut Vec<u8>) -> &'a [u8] {
    let (moved, rest) = page.split_at(count.min(page.len()));
    *page = rest;
    out.extend_from_slice(moved);
    moved
}

fn copy_while<'a>(page: &mut &'a [u8], goes_on: impl Fn(u8) -> bool, out: &mut Vec<u8>) -> &'a [u8] {
    let count = page.iter().take_while(|byte| goes_on(**byte)).count();
    copy(page, count, out)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_links_to_the_backend_change() {
        let links = Links { prefix: "/p", host: "10.0.0.1:80" };
        #[rustfmt::skip]
        let cases = [
            (r#"<a href="/x">href="/x"</a>"#,          Some(r#"<a href="/p/x">href="/x"</a>"#)),
            ("<IMG alt='a>b' hidden SRC = /x?q=1>",    Some("<IMG alt='a>b' hidden SRC = /p/x?q=1>")),
            ("<a href='http://10.0.0.1:80/x'>",        Some("<a href='/p/x'>")),
            ("<a href='http://10.0.0.1:8080/x'>",      None),
            ("<a href=x title=/x><a href=//other/x>",  None),
            ("<script>'<a href=/x>'</script>",         None),
            ("<!-- <a href=/x> --> 1 < 2 <a href='",   None),
        ];
        for (page, expected) in cases {
            assert_eq!(String::from_utf8(links.rewrite_html(page.as_bytes())).unwrap(), expected.unwrap_or(page));
        }
    }
}
