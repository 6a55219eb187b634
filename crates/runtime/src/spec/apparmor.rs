//! Chooses a container's AppArmor profile, and loads the default one when it is first needed.

use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use parking_lot::Mutex;

use crate::api::{AppArmor, Security};
use crate::error::{Context, Result, fail};

const DEFAULT_NAME: &str = "keelson-default";
const DEFAULT_PROFILE: &str = include_str!("keelson-default.apparmor");
const PARSER: &str = "/sbin/apparmor_parser";
const LOADED_PROFILES: &str = "/sys/kernel/security/apparmor/profiles";
/// Where the parser has it, this keeps a rule's meaning from changing with the kernel.
const FEATURE_SET: &str = "/etc/apparmor.d/abi/3.0";

/// The name of a loaded profile, or `None` to run unconfined.
pub fn profile(security: &Security) -> Result<Option<String>> {
    let name = choose(security, is_enabled())?;
    match name {
        Some(DEFAULT_NAME) => load_default()?,
        Some(name) if !is_loaded(name)? => fail!("apparmor profile not found {name}"),
        _ => {}
    }
    Ok(name.map(str::to_owned))
}

fn choose(security: &Security, enabled: bool) -> Result<Option<&str>> {
    Ok(match &security.app_armor {
        AppArmor::Unconfined => None,
        AppArmor::Unset if !enabled => None,
        _ if !enabled => fail!("apparmor is not supported: it needs to be enabled in the kernel, and {PARSER}"),
        AppArmor::Unset | AppArmor::RuntimeDefault => (!security.privileged).then_some(DEFAULT_NAME),
        AppArmor::Localhost(name) => Some(name),
    })
}

fn is_enabled() -> bool {
    fs::read("/sys/module/apparmor/parameters/enabled").is_ok_and(|answer| answer.starts_with(b"Y"))
        && Path::new(PARSER).exists()
        && fs::File::open(LOADED_PROFILES).is_ok()
}

fn is_loaded(name: &str) -> Result<bool> {
    let loaded = fs::read_to_string(LOADED_PROFILES).context("cannot list the AppArmor profiles")?;
    Ok(loaded.lines().any(|line| line.rsplit_once(" (").is_some_and(|(listed, _mode)| listed == name)))
}

fn load_default() -> Result<()> {
    static LOADING: Mutex<()> = Mutex::new(());
    let _alone = LOADING.lock();
    if is_loaded(DEFAULT_NAME)? {
        return Ok(());
    }
    let features = if Path::new(FEATURE_SET).exists() { "abi <abi/3.0>,\n" } else { "" };
    let parse = || {
        let mut command = Command::new(PARSER);
        command.args(["--replace", "--skip-cache"]).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped());
        let mut parser = command.spawn()?;
        parser.stdin.take().map(|mut input| write!(input, "{features}{DEFAULT_PROFILE}")).transpose()?;
        parser.wait_with_output()
    };
    let output = parse().context(format_args!("cannot run {PARSER}"))?;
    if !output.status.success() {
        fail!("cannot load the default AppArmor profile: {}", String::from_utf8_lossy(&output.stderr).trim());
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_profile_that_was_asked_for_is_never_dropped() {
        let local = || AppArmor::Localhost("mine".into());
        #[rustfmt::skip]
        let cases = [
            (AppArmor::Unset,          false, true,  Some(Some(DEFAULT_NAME))),
            (AppArmor::Unset,          true,  true,  Some(None)),
            (AppArmor::Unset,          false, false, Some(None)),
            (AppArmor::Unconfined,     false, true,  Some(None)),
            (AppArmor::RuntimeDefault, false, false, None),
            (local(),                  true,  true,  Some(Some("mine"))),
            (local(),                  false, false, None),
        ];
        for (app_armor, privileged, enabled, expected) in cases {
            let security = Security { app_armor, privileged, ..Default::default() };
            assert_eq!(choose(&security, enabled).ok(), expected, "{security:?} {enabled}");
        }
    }
}
