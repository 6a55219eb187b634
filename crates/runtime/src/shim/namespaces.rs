//! Makes what a pod's containers share. The shim enters the namespaces itself, so it stands in for a pause container.

use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use rustix::mount::MountFlags;
use rustix::net::{AddressFamily, SocketType};
use rustix::thread::UnshareFlags;

use super::users;
use crate::api::{PidMode, SandboxConfig};
use crate::error::{Context, Result, fail};
use crate::files::{self, configure};
use crate::spec::SHM_DIR;

pub fn enter(config: &SandboxConfig, sandbox_dir: &Path) -> Result<()> {
    create(config)?;
    if !config.host_network {
        let hostname = &config.hostname;
        rustix::system::sethostname(hostname.as_bytes())
            .context(format_args!("cannot set the hostname {hostname:?}"))?;
        raise_loopback().context("cannot bring up the loopback interface")?;
    }
    if !config.host_ipc {
        let (shm, flags) = (sandbox_dir.join(SHM_DIR), MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC);
        files::make_private_dir(&shm)?;
        rustix::mount::mount("shm", &shm, "tmpfs", flags, c"mode=1777,size=65536k").context("cannot mount /dev/shm")?;
    }
    std::fs::write(sandbox_dir.join("hostname"), format!("{}\n", config.hostname))
        .context("cannot write /etc/hostname")?;
    if config.user_namespace.is_some() { users::as_root(&|| set_sysctls(config)) } else { set_sysctls(config) }
}

fn create(config: &SandboxConfig) -> Result<()> {
    let network = UnshareFlags::NEWNET | UnshareFlags::NEWUTS;
    if let Some(range) = config.user_namespace {
        if config.host_network || config.host_ipc || config.pid == PidMode::Host {
            fail!("a pod with a user namespace cannot share the host's network, IPC or PID namespace");
        }
        return users::unshare(range, network | UnshareFlags::NEWIPC);
    }
    if !config.host_network {
        unshare(network).context("cannot create a network namespace")?;
    }
    if !config.host_ipc {
        unshare(UnshareFlags::NEWIPC).context("cannot create an IPC namespace")?;
    }
    Ok(())
}

fn set_sysctls(config: &SandboxConfig) -> Result<()> {
    // As under containerd: the network is the pod's own, so any user may bind low ports and ping.
    if !config.host_network {
        let last_group = config.user_namespace.map_or(i32::MAX as u32, |range| range.count.saturating_sub(1));
        // If Keelson itself is in a user namespace the range can be too wide; a pod that needs these names them.
        let _ = files::set(&sysctl_path("net.ipv4.ip_unprivileged_port_start"), "0");
        let _ = files::set(&sysctl_path("net.ipv4.ping_group_range"), &format!("0 {last_group}"));
    }
    config.sysctls.iter().try_for_each(|(name, value)| configure(&sysctl_path(name), value))
}

pub fn unshare(namespaces: UnshareFlags) -> rustix::io::Result<()> {
    // SAFETY: only unsharing the descriptor table is unsound, and callers ask for namespaces.
    unsafe { rustix::thread::unshare_unsafe(namespaces) }
}

/// Refuses a parameter that would change the host.
pub fn check_sysctls(config: &SandboxConfig) -> Result<()> {
    for name in config.sysctls.keys() {
        let path = sysctl_path(name);
        let text = path.to_string_lossy();
        let under = |prefixes: &[&str]| prefixes.iter().any(|prefix| text["/proc/sys/".len()..].starts_with(prefix));
        let network = under(&["net/", "kernel/domainname"]) && !config.host_network;
        let ipc = under(&["kernel/shm", "kernel/msg", "kernel/sem", "fs/mqueue/"]) && !config.host_ipc;
        if text.contains("..") || !(network || ipc) {
            fail!("the sysctl {name:?} does not belong to a namespace that the pod has to itself");
        }
    }
    Ok(())
}

/// The first separator says which is in use; the other one is then part of a name, as in `eth0.100`.
fn sysctl_path(name: &str) -> PathBuf {
    let dotted = name.chars().find(|c| matches!(c, '.' | '/')) == Some('.');
    let swap = |c| match c {
        '.' if dotted => '/',
        '/' if dotted => '.',
        other => other,
    };
    format!("/proc/sys/{}", name.chars().map(swap).collect::<String>()).into()
}

fn raise_loopback() -> io::Result<()> {
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    // SAFETY: the request is plain data, for which zeros are valid, and it outlives the call that reads it.
    let result = unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        request.ifr_name[..2].copy_from_slice(&[b'l' as _, b'o' as _]);
        request.ifr_ifru.ifru_flags = libc::IFF_UP as _;
        libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &request)
    };
    if result == -1 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_pods_own_parameters_may_be_set() {
        for (name, host_network, allowed) in [
            ("net.core.somaxconn", false, true),
            ("net/ipv4/conf/eth0.1/rp_filter", false, true),
            ("kernel.shm_rmid_forced", true, true),
            ("net.core.somaxconn", true, false),
            ("vm.swappiness", false, false),
            ("net/../vm/swappiness", false, false),
            ("net.//.vm.swappiness", false, false),
        ] {
            let config =
                SandboxConfig { host_network, sysctls: [(name.into(), "1".into())].into(), ..Default::default() };
            assert_eq!(check_sysctls(&config).is_ok(), allowed, "{name}");
        }
    }
}
