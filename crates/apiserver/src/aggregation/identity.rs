//! The headers that tell an extension who is asking.

use http::{HeaderMap, HeaderName, HeaderValue};
use keelson_auth::UserInfo;
use keelson_primitives::Status;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

const ESCAPED_IN_KEYS: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');

/// Names `user` in `headers`, which must hold no identity yet.
pub fn state(user: &UserInfo, with_uid: bool, headers: &mut HeaderMap) -> Result<(), Status> {
    let mut add = |name: &str, text: &str| {
        // HTTP drops the spaces around a value, which would make "admin " into "admin".
        let value = HeaderValue::from_bytes(text.as_bytes()).ok().filter(|_| text.trim_ascii() == text);
        let added = HeaderName::try_from(name).ok().zip(value).and_then(|(name, it)| headers.try_append(name, it).ok());
        added
            .map(drop)
            .ok_or_else(|| Status::bad_request(format!("the user's identity does not fit in the header {name}")))
    };
    add("x-remote-user", &user.name)?;
    if with_uid && !user.uid.is_empty() {
        add("x-remote-uid", &user.uid)?;
    }
    user.groups.iter().try_for_each(|group| add("x-remote-group", group))?;
    for (key, values) in &user.extra {
        let name = format!("x-remote-extra-{}", utf8_percent_encode(key, ESCAPED_IN_KEYS));
        values.iter().try_for_each(|value| add(&name, value))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_that_http_would_alter_is_refused() {
        for (name, fits) in [("zoë", true), ("a b", true), ("admin ", false), ("\tadmin", false), ("a\nb", false)] {
            assert_eq!(state(&UserInfo::named(name), true, &mut HeaderMap::new()).is_ok(), fits, "{name:?}");
        }
    }
}
