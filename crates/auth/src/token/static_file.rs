//! The file of `--token-auth-file`: on each line `token,user,uid`, and optionally `"group,group"`.

use std::collections::HashMap;

use super::{Hash, hash};
use crate::{Identity, UserInfo};

/// A line cannot be read. The message never quotes it.
#[derive(Debug, thiserror::Error, PartialEq, Eq)]
#[error("line {line} {fault}")]
pub struct TokenFileError {
    line: usize,
    fault: &'static str,
}

/// Users by the hash of their token, so that the time of a look-up says nothing about any token.
#[derive(Clone, Default)]
pub struct StaticTokens(HashMap<Hash, UserInfo>);

impl StaticTokens {
    /// Reads the text of the file.
    pub fn parse(text: &str) -> Result<Self, TokenFileError> {
        let mut users = HashMap::new();
        for (index, line) in text.trim_start_matches('\u{feff}').lines().enumerate() {
            if line.trim().is_empty() {
                continue;
            }
            let error = |fault| TokenFileError { line: index + 1, fault };
            let fields = fields(line).ok_or(error("has a stray or unclosed quote"))?;
            let (token, name, uid, groups) = match &fields[..] {
                [token, name, uid] => (token, name, uid, ""),
                [token, name, uid, groups] => (token, name, uid, groups.as_str()),
                [_] | [_, _] => return Err(error("must have at least 3 columns (token, user name, user uid)")),
                _ => return Err(error("has more than 4 columns; put the groups in one pair of double quotes")),
            };
            if token.is_empty() || name.is_empty() {
                return Err(error("has an empty token or user name"));
            }
            let groups = groups.split(',').filter(|group| !group.is_empty()).map(str::to_owned).collect();
            let identity = Identity { name: name.clone(), uid: uid.clone(), groups, ..Identity::default() };
            if users.insert(hash(token), UserInfo::authenticated(identity)).is_some() {
                return Err(error("repeats the token of an earlier line"));
            }
        }
        Ok(Self(users))
    }

    /// The user behind `token`.
    pub fn user(&self, token: &str) -> Option<&UserInfo> {
        if self.0.is_empty() { None } else { self.0.get(&hash(token)) }
    }
}

/// The fields of a line of CSV.
fn fields(line: &str) -> Option<Vec<String>> {
    let mut is_quoted = false;
    let is_separator = |character: char| {
        is_quoted ^= character == '"';
        character == ',' && !is_quoted
    };
    let unquote = |field: &str| match field.strip_prefix('"') {
        None => (!field.contains('"')).then(|| field.to_owned()),
        Some(rest) => {
            let inner = rest.strip_suffix('"').filter(|inner| !inner.replace("\"\"", "").contains('"'))?;
            Some(inner.replace("\"\"", "\""))
        }
    };
    line.split(is_separator).map(unquote).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_line_is_a_user() {
        let tokens = StaticTokens::parse("\u{feff}one,ada,1,\"ops,dev\"\r\n\r\ntwo,\"b\"\"ob\",2\r\n").unwrap();
        assert_eq!(tokens.user("one").unwrap().groups, ["ops", "dev", "system:authenticated"]);
        assert_eq!(tokens.user("two").unwrap().name, "b\"ob");
        assert_eq!(tokens.user("three"), None);
    }

    #[test]
    fn a_bad_line_is_named_and_not_quoted() {
        for line in ["hush,ada", "hush,ada,1,ops,dev", "hush,ada,1,\"ops", "hush,,1", ",hush,1", "hush0,ada,1"] {
            let message = StaticTokens::parse(&format!("hush0,bob,2\n{line}")).err().unwrap().to_string();
            assert!(message.starts_with("line 2 ") && !message.contains("hush"), "{line}: {message}");
        }
    }
}
