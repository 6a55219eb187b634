//! Chooses a container's SELinux labels from the host's policy, and labels its volumes.

use std::collections::HashSet;
use std::fs;
use std::io;
use std::path::Path;

use parking_lot::Mutex;
use rustix::fs::{Mode, OFlags, XattrFlags};
use rustix::io::Errno;

use crate::api::{SeLinux, Security};
use crate::error::{Context, Result, fail};
use crate::files;

/// In a sandbox's directory: the level that keeps its containers from those of other pods.
const LEVEL_FILE: &str = "selinux-level";
const CATEGORIES: u32 = 1024;
/// Labelling one of these for a container would break the host.
const SYSTEM_DIRS: &str = "/ /bin /boot /dev /etc /home /lib /lib64 /opt /proc /root /run /sbin /sys /tmp /usr /var";

#[derive(Debug, PartialEq)]
pub struct Labels {
    pub process: String,
    pub files: String,
}

/// `None` for a privileged container, and on a host without SELinux, where options mean nothing, as upstream.
pub fn labels(security: &Security, sandbox_dir: &Path) -> Result<Option<Labels>> {
    if security.privileged || !Path::new("/sys/fs/selinux/enforce").exists() {
        return Ok(None);
    }
    let config = fs::read_to_string("/etc/selinux/config").unwrap_or_default();
    let policy = setting(&config, "SELINUXTYPE").unwrap_or("targeted");
    let path = format!("/etc/selinux/{policy}/contexts/lxc_contexts");
    let contexts = match fs::read_to_string(&path) {
        Err(_) if security.se_linux.is_none() => return Ok(None),
        read => read.context(format_args!("cannot read the SELinux policy's container labels in {path}"))?,
    };
    let mut options = security.se_linux.clone().unwrap_or_default();
    if options.level.is_empty() {
        options.level = pod_level(sandbox_dir)?;
    }
    compose(&contexts, &options).map(Some)
}

fn compose(contexts: &str, options: &SeLinux) -> Result<Labels> {
    let SeLinux { user, role, r#type, level } = options;
    let is_name = |part: &str, more: &str| part.chars().all(|c| c.is_ascii_alphanumeric() || more.contains(c));
    if ![user, role, r#type].iter().all(|part| is_name(part, "_.-")) || !is_name(level, ":,.-") {
        fail!("{user}:{role}:{}:{level} is not an SELinux label", r#type);
    }
    let label = |key: &str, given: [&str; 3]| {
        let Some(default) = setting(contexts, key) else {
            fail!("the SELinux policy has no {key} label for containers")
        };
        let parts =
            given.into_iter().zip(default.split(':')).map(|(own, base)| if own.is_empty() { base } else { own });
        Ok(parts.chain([level.as_str()]).collect::<Vec<_>>().join(":"))
    };
    Ok(Labels { process: label("process", [user, role, r#type])?, files: label("file", [user, "", ""])? })
}

fn setting<'a>(file: &'a str, key: &str) -> Option<&'a str> {
    let mut settings = file.lines().filter_map(|line| line.split_once('='));
    settings.find(|(name, _)| name.trim() == key).map(|(_, value)| value.trim().trim_matches('"'))
}

/// A pair of categories that no other sandbox has. It is random, since other runtimes draw from the same ones.
fn pod_level(sandbox_dir: &Path) -> Result<String> {
    static CHOOSING: Mutex<()> = Mutex::new(());
    let _alone = CHOOSING.lock();
    let level_of = |dir: &Path| fs::read_to_string(dir.join(LEVEL_FILE)).ok().filter(|level| !level.is_empty());
    if let Some(level) = level_of(sandbox_dir) {
        return Ok(level);
    }
    let sandboxes = files::subdirectories(&sandbox_dir.join(".."));
    let taken: HashSet<_> = sandboxes.iter().filter_map(|dir| level_of(dir)).collect();
    let category = || u32::from_str_radix(&files::random_id()[..4], 16).unwrap_or_default() % CATEGORIES;
    loop {
        let (first, second) = (category(), category());
        let level = format!("s0:c{first},c{second}");
        if first < second && !taken.contains(&level) {
            fs::write(sandbox_dir.join(LEVEL_FILE), &level).context("cannot record the pod's SELinux level")?;
            return Ok(level);
        }
    }
}

/// Labels a file, or a directory and all in it, without following links.
pub fn relabel(path: &Path, label: &str) -> Result<()> {
    if SYSTEM_DIRS.split(' ').any(|system| path == Path::new(system)) {
        fail!("{} belongs to the system, and cannot be given a container's SELinux label", path.display());
    }
    let opened = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).map_err(io::Error::from);
    opened
        .and_then(|file| relabel_open(&file.into(), label))
        .context(format_args!("cannot give {} the SELinux label {label}", path.display()))
}

/// Goes by descriptors, because the pod's other containers can swap a directory for a link meanwhile.
fn relabel_open(file: &fs::File, label: &str) -> io::Result<()> {
    let path = files::fd_path(file);
    match rustix::fs::setxattr(&path, "security.selinux", label.as_bytes(), XattrFlags::empty()) {
        Ok(()) | Err(Errno::NOTSUP | Errno::ROFS) => {}
        Err(error) => return Err(error.into()),
    }
    if file.metadata()?.is_dir() {
        for entry in fs::read_dir(&path)? {
            let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            match rustix::fs::openat(file, entry?.file_name(), flags, Mode::empty()) {
                Err(Errno::NOENT) => {}
                child => relabel_open(&child?.into(), label)?,
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const CONTEXTS: &str = "process = \"system_u:system_r:container_t:s0\"\nfile = \"system_u:object_r:file_t:s0\"\n";

    #[test]
    fn options_replace_parts_of_the_policys_labels() {
        let options = SeLinux { r#type: "spc_t".into(), level: "s0:c1,c2".into(), ..Default::default() };
        let Labels { process, files } = compose(CONTEXTS, &options).unwrap();
        assert_eq!([process, files], ["system_u:system_r:spc_t:s0:c1,c2", "system_u:object_r:file_t:s0:c1,c2"]);
        // A label becomes a mount option.
        assert!(compose(CONTEXTS, &SeLinux { level: "s0\",dev".into(), ..Default::default() }).is_err());
        assert!(compose("", &options).is_err());
    }

    #[test]
    fn each_pod_keeps_a_level_of_its_own() {
        let sandboxes = tempfile::tempdir().unwrap();
        let [first, again, second] = ["a", "a", "b"].map(|name| {
            fs::create_dir_all(sandboxes.path().join(name)).unwrap();
            pod_level(&sandboxes.path().join(name)).unwrap()
        });
        assert!(first == again && first != second, "{first} {again} {second}");
    }
}
