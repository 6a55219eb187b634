//! The first process of a PID namespace that a pod's containers share. It does nothing but reap orphans.
//!
//! A container with `CAP_SYS_PTRACE` can take it over, so it holds nothing: no file, mount or privilege, and few system calls.

use std::os::fd::{AsFd, BorrowedFd};

use rustix::event::EventfdFlags;
use rustix::fs::{Gid, Uid};
use rustix::mount::{self, MountFlags, MountPropagationFlags, UnmountFlags};
use rustix::process::{DumpableBehavior, Pid};
use rustix::thread::{SecureComputingMode, UnshareFlags};

use super::child::Child;
use super::launch::Report;
use super::protocol::{self, SandboxRecord};
use super::{namespaces, process, users};
use crate::cgroup::Cgroup;
use crate::error::{Context, Result, fail};
use crate::files;

/// Its cgroup, beside those of the containers.
const CGROUP: &str = "init";
/// The user and group of upstream's pause container.
const NOBODY: u32 = 65535;

/// Starts the process as a child of the shim, and waits until containers may see it.
pub fn start(pod: &SandboxRecord) -> Result<Pid> {
    let cgroup = pod.cgroup.child(CGROUP);
    cgroup.create()?;
    let (ours, theirs) = protocol::socket_pair()?;
    let unified = cgroup.unified().map(files::open_dir).transpose()?;
    let Some(pid) = process::fork(0, unified.as_ref().map(AsFd::as_fd))? else {
        process::finish(|| {
            let report = process::keep_only(theirs.as_fd());
            match become_init(pod, &cgroup, report.as_fd()) {
                Ok(()) => reap(),
                Err(error) => {
                    protocol::send(report.as_fd(), &Report::Failed { message: error.to_string() }, &[]).is_ok()
                }
            }
        })
    };
    drop(theirs);
    let mut child = Child::new((pid, ours));
    child.await_launch();
    match child.failure {
        None if child.pid != pid => Ok(child.pid),
        failure => fail!("cannot share the pod's process namespace: {}", failure.as_deref().unwrap_or("init died")),
    }
}

/// Returns in a sibling of the caller, which is the first in its PID namespace.
fn become_init(pod: &SandboxRecord, cgroup: &Cgroup, report: BorrowedFd) -> Result<()> {
    cgroup.enter_legacy()?;
    process::leave_keyring().context("cannot create a session keyring")?;
    if pod.config.user_namespace.is_some() {
        users::join()?;
    }
    if let Some(pid) = process::fork(libc::CLONE_PARENT | libc::CLONE_NEWPID, None)? {
        process::finish(|| protocol::send(report, &Report::Continues { pid: pid.as_raw_pid() }, &[]).is_ok());
    }
    enter_empty_root().context("cannot leave the host's root")?;
    drop_privileges().context("cannot drop privileges")
}

fn enter_empty_root() -> rustix::io::Result<()> {
    namespaces::unshare(UnshareFlags::NEWNS)?;
    mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    mount::mount("empty", "/proc", "tmpfs", MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV, None)?;
    rustix::process::chdir("/proc")?;
    rustix::process::pivot_root(".", ".")?;
    mount::unmount(".", UnmountFlags::DETACH)?;
    rustix::process::chdir("/")
}

fn drop_privileges() -> rustix::io::Result<()> {
    let (uid, gid) = (Uid::from_raw(NOBODY), Gid::from_raw(NOBODY));
    rustix::process::setsid()?;
    rustix::thread::set_thread_groups(&[])?;
    rustix::thread::set_thread_res_gid(gid, gid, gid)?;
    rustix::thread::set_thread_res_uid(uid, uid, uid)?;
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    rustix::thread::set_no_new_privs(true)
}

fn reap() -> ! {
    let _ = rustix::thread::set_name(c"pause");
    // The kernel then reaps for us, and drops every other signal that comes from inside the namespace.
    process::reset_signals();
    process::ignore(libc::SIGCHLD);
    process::close_from(0);
    // Strict mode leaves no system call but reading, writing and exiting. Under another filter it is refused.
    if let Ok(never) = rustix::event::eventfd(0, EventfdFlags::empty()) {
        let _ = rustix::thread::set_secure_computing_mode(SecureComputingMode::Strict);
        loop {
            let _ = rustix::io::read(&never, &mut [0; 8]);
        }
    }
    loop {
        rustix::event::pause();
    }
}
