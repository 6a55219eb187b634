//! A pod's user namespace. It owns the pod's other namespaces, which keep it alive; the shim stays the host's root.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::path::Path;

use rustix::fs::{Gid, Uid};
use rustix::process::{DumpableBehavior, Pid, PidfdFlags, WaitOptions};
use rustix::thread::{self, CapabilitiesSecureBits, LinkNameSpaceType, ThreadNameSpaceType, UnshareFlags};

use super::process;
use crate::api::IdRange;
use crate::error::{Context, Result, fail};
use crate::files;

/// Enters new namespaces, the IPC one among them, that belong to a new user namespace.
pub fn unshare(range: IdRange, namespaces: UnshareFlags) -> Result<()> {
    let (done, working) = io::pipe().context("cannot create a pipe")?;
    let flags = libc::CLONE_NEWUSER | namespaces.bits() as i32;
    let Some(holder) = process::fork(flags, None).context("cannot create a user namespace")? else {
        drop(working);
        process::finish(|| rustix::io::read(&done, &mut [0]).is_ok());
    };
    let entered = adopt(holder, range, namespaces);
    drop(working);
    let _ = rustix::process::waitpid(Some(holder), WaitOptions::empty());
    entered
}

fn adopt(holder: Pid, IdRange { first, count }: IdRange, namespaces: UnshareFlags) -> Result<()> {
    for map in ["uid_map", "gid_map"] {
        files::configure(Path::new(&format!("/proc/{}/{map}", holder.as_raw_pid())), &format!("0 {first} {count}"))?;
    }
    let namespaces = ThreadNameSpaceType::from_bits_retain(namespaces.bits());
    rustix::process::pidfd_open(holder, PidfdFlags::empty())
        .and_then(|holder| thread::move_into_thread_name_spaces(holder.as_fd(), namespaces))
        .context("cannot enter the pod's namespaces")
}

/// The user namespace of the pod whose IPC namespace the caller is in. It needs the host's `/proc`.
pub fn namespace() -> Result<OwnedFd> {
    const NS_GET_USERNS: u32 = 0xb701;
    let ipc = File::open("/proc/self/ns/ipc").context("cannot open the pod's IPC namespace")?;
    // SAFETY: the request takes no argument.
    match unsafe { libc::ioctl(ipc.as_raw_fd(), NS_GET_USERNS as _) } {
        -1 => Err(io::Error::last_os_error()).context("cannot open the pod's user namespace"),
        // SAFETY: the request returns a new descriptor.
        owner => Ok(unsafe { OwnedFd::from_raw_fd(owner) }),
    }
}

/// Makes the calling child the pod's root, for good.
pub fn join() -> Result<()> {
    enter(&namespace()?)
}

/// [`join`], for a caller that has left the host's `/proc` behind.
pub fn enter(namespace: &OwnedFd) -> Result<()> {
    thread::move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::User))
        .and_then(|()| thread::set_thread_groups(&[]))
        .and_then(|()| thread::set_thread_res_gid(Gid::ROOT, Gid::ROOT, Gid::ROOT))
        .and_then(|()| thread::set_thread_res_uid(Uid::ROOT, Uid::ROOT, Uid::ROOT))
        // A change of ids resets this.
        .and_then(|()| rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable))
        .context("cannot enter the pod's user namespace")
}

/// Does work in a child that is the pod's root, and waits for it.
pub fn as_root(work: &dyn Fn() -> Result<()>) -> Result<()> {
    let (mut failure, mut failing) = io::pipe().context("cannot create a pipe")?;
    let Some(child) = process::fork(0, None)? else {
        process::finish(|| join().and_then(|()| work()).map_err(|error| write!(failing, "{error}")).is_ok());
    };
    drop(failing);
    let mut message = String::new();
    let _ = failure.read_to_string(&mut message);
    match rustix::process::waitpid(Some(child), WaitOptions::empty()) {
        Ok(Some((_, status))) if status.exit_status() == Some(0) => Ok(()),
        _ if message.is_empty() => fail!("a process in the pod's user namespace died"),
        _ => fail!("{message}"),
    }
}

/// Gives the files that the caller makes from now on to the pod's root. It keeps its capabilities.
pub fn create_files_as_root(range: IdRange) -> Result<()> {
    thread::set_capabilities_secure_bits(CapabilitiesSecureBits::NO_SETUID_FIXUP)
        .context("cannot keep capabilities")?;
    // SAFETY: the calls touch no memory.
    unsafe { (libc::setfsgid(range.first), libc::setfsuid(range.first)) };
    Ok(())
}
