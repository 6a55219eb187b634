//! Finds a container's user and groups in its image.

use crate::api::{Security, User};
use crate::error::{Result, fail};

/// The ids to run as and the home directory, given the image's `USER[:GROUP]`, `/etc/passwd` and `/etc/group`.
pub fn resolve(image_user: &str, security: &Security, passwd: &str, group: &str) -> Result<(User, String)> {
    let (user, primary) = match security.run_as_user {
        Some(uid) => (&*uid.to_string(), ""),
        None => image_user.split_once(':').unwrap_or((image_user, "")),
    };
    let number = if user.is_empty() { Some(0) } else { id(user) };
    let account = records(passwd).find(|fields| number.map_or(fields[0] == user, |uid| id(fields[2]) == Some(uid)));
    let field = |index: usize| account.as_ref().and_then(|fields| fields.get(index).copied());
    let Some(uid) = number.or_else(|| id(field(2)?)) else {
        fail!("unable to find user {user}: no matching entries in passwd file");
    };
    let gid = match (security.run_as_group, primary) {
        (Some(gid), _) => gid,
        (None, "") => field(3).and_then(id).unwrap_or(0),
        (None, name) => match id(name).or_else(|| id(records(group).find(|fields| fields[0] == name)?[2])) {
            Some(gid) => gid,
            None => fail!("unable to find group {name}: no matching entries in group file"),
        },
    };

    // Listing the primary group keeps a set-gid program from shedding it.
    let mut groups = [&[gid], &security.supplemental_groups[..]].concat();
    if let Some(name) = field(0).filter(|_| !security.strict_groups) {
        let is_member = |fields: &Vec<&str>| fields.get(3).is_some_and(|members| members.split(',').any(|m| m == name));
        groups.extend(records(group).filter(is_member).filter_map(|fields| id(fields[2])));
    }
    groups.sort_unstable();
    groups.dedup();
    // To the kernel, the largest id means "leave unchanged", which here is root.
    if uid > i32::MAX as u32 || groups.iter().any(|gid| *gid > i32::MAX as u32) {
        fail!("user and group ids must be at most {}", i32::MAX);
    }
    Ok((User { uid, gid, groups }, field(5).filter(|home| !home.is_empty()).unwrap_or("/").to_owned()))
}

/// A number that is too large becomes the largest id, so that it is refused rather than taken for a name.
fn id(text: &str) -> Option<u32> {
    let digits = text.strip_prefix('+').unwrap_or(text);
    (!digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit())).then(|| digits.parse().unwrap_or(u32::MAX))
}

/// The lines that have at least a name, a password and an id.
fn records(file: &str) -> impl Iterator<Item = Vec<&str>> {
    let lines = file.lines().map(str::trim).filter(|line| !line.starts_with('#'));
    lines.map(|line| line.split(':').collect::<Vec<_>>()).filter(|fields| fields.len() >= 3)
}

#[cfg(test)]
mod tests {
    use super::*;

    const PASSWD: &str = "root:x:0:0::/root:/bin/sh\nbroken\napp:x:999:998::/data:/bin/false\n";
    const GROUP: &str = "root:x:0:\napp:x:998:\nstaff:x:50:other,app\n";

    #[test]
    fn users_are_found_by_name_or_number() {
        let plain = Security::default;
        #[rustfmt::skip]
        let cases = [
            ("",          plain(), "0 0 [0] /root"),
            ("app",       plain(), "999 998 [50, 998] /data"),
            ("999:staff", plain(), "999 50 [50] /data"),
            ("1234",      plain(), "1234 0 [0] /"),
            ("app:staff", Security { run_as_user: Some(7), ..plain() }, "7 0 [0] /"),
            ("app",       Security { run_as_group: Some(7), supplemental_groups: vec![9], ..plain() }, "999 7 [7, 9, 50] /data"),
            ("app",       Security { strict_groups: true, ..plain() }, "999 998 [998] /data"),
        ];
        for (image_user, security, expected) in cases {
            let (User { uid, gid, groups }, home) = resolve(image_user, &security, PASSWD, GROUP).unwrap();
            assert_eq!(format!("{uid} {gid} {groups:?} {home}"), expected, "{image_user}");
        }
    }

    #[test]
    fn unknown_names_and_huge_ids_are_refused() {
        for user in ["ghost", "app:ghosts", "4294967295", "4294967296", "0:4294967295"] {
            assert!(resolve(user, &Security::default(), PASSWD, GROUP).is_err(), "{user}");
        }
    }
}
