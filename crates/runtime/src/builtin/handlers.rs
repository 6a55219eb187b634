//! Which outside OCI runtime a RuntimeClass handler names.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::BuiltinSettings;
use crate::api::{Handler, SandboxConfig};
use crate::error::{Result, fail};

/// Handlers that need no setting. Any other name could have whoever writes a RuntimeClass run any program as root.
const WELL_KNOWN: [&str; 4] = ["crun", "runc", "runsc", "youki"];
/// Searched after `PATH`, which a service manager or sudo may have cut short.
const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin";

/// The program that is to run a pod's containers, or `None` if its shim is to.
pub fn resolve(settings: &BuiltinSettings, config: &SandboxConfig) -> Result<Option<PathBuf>> {
    let name = &config.handler;
    if name.is_empty() {
        return Ok(None);
    }
    let Some(program) = program_of(settings, name) else {
        fail!("no runtime for {name:?} is configured; name its program with --runtime-handler {name}=PROGRAM");
    };
    let Some(path) = locate(program) else {
        fail!("no runtime for {name:?} is configured: {} is not installed", program.display());
    };
    if config.user_namespace.is_some() {
        fail!("the runtime handler {name:?} does not support user namespaces");
    }
    Ok(Some(path))
}

/// The default handler, and those whose programs are installed.
pub fn available(settings: &BuiltinSettings) -> Vec<Handler> {
    let user_namespaces = crate::spec::has_user_namespaces();
    let default = Handler { name: String::new(), recursive_read_only: true, user_namespaces };
    let names: BTreeSet<&str> = settings.handlers.keys().map(String::as_str).chain(WELL_KNOWN).collect();
    let installed = names.into_iter().filter(|name| program_of(settings, name).and_then(locate).is_some());
    let outside =
        installed.map(|name| Handler { name: name.into(), recursive_read_only: true, user_namespaces: false });
    [default].into_iter().chain(outside).collect()
}

fn program_of<'a>(settings: &'a BuiltinSettings, name: &'a str) -> Option<&'a Path> {
    settings.handlers.get(name).map(PathBuf::as_path).or(WELL_KNOWN.contains(&name).then_some(Path::new(name)))
}

fn locate(program: &Path) -> Option<PathBuf> {
    let is_program = |path: &PathBuf| path.metadata().is_ok_and(|file| file.is_file() && file.mode() & 0o111 != 0);
    if program.components().count() > 1 {
        return std::path::absolute(program).ok().filter(is_program);
    }
    let path = std::env::var_os("PATH").unwrap_or_default();
    let dirs = std::env::split_paths(&path).chain(std::env::split_paths(SYSTEM_PATH));
    dirs.filter(|dir| dir.is_absolute()).map(|dir| dir.join(program)).find(is_program)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::IdRange;

    #[test]
    fn a_handler_runs_only_what_the_operator_named() {
        let program = std::env::current_exe().unwrap();
        let handlers = [("own".into(), program.clone()), ("gone".into(), "/absent/runtime".into())].into();
        let settings = BuiltinSettings { handlers, ..Default::default() };
        let resolve = |handler: &str, user_namespace| {
            resolve(&settings, &SandboxConfig { handler: handler.into(), user_namespace, ..Default::default() })
        };
        assert_eq!((resolve("", None), resolve("own", None)), (Ok(None), Ok(Some(program))));
        for (handler, users, phrase) in [
            ("sh", None, "no runtime for \"sh\" is configured"),
            ("gone", None, "/absent/runtime is not installed"),
            ("own", Some(IdRange { first: 65536, count: 65536 }), "does not support user namespaces"),
        ] {
            assert!(resolve(handler, users).unwrap_err().to_string().contains(phrase), "{handler}");
        }
        let names: Vec<_> = available(&settings).into_iter().map(|handler| handler.name).collect();
        assert!(names[0].is_empty() && names.contains(&"own".into()) && !names.contains(&"gone".into()));
    }
}
