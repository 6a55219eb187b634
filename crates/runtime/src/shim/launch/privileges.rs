//! Gives a process its container's user, capabilities and security labels.

use std::io;
use std::path::Path;

use rustix::fs::{Gid, Uid};
use rustix::io::Errno;
use rustix::process::DumpableBehavior;
use rustix::thread::{self, CapabilitySet, CapabilitySets};

use crate::error::{Context, Result};
use crate::files;
use crate::spec::{Process, capability_bits};

/// Names the labels that the command will run under; children inherit them. It must be done through the host's
/// `/proc`, since a container can cover its own.
pub fn label_next_exec(spec: &Process) -> Result<()> {
    const SHARED: &str = "/proc/thread-self/attr/exec";
    if let Some(profile) = &spec.app_armor {
        let request = format!("exec {profile}");
        match files::set(Path::new("/proc/thread-self/attr/apparmor/exec"), &request) {
            Err(error) if error.raw_os_error() == Some(libc::ENOENT) => files::set(SHARED.as_ref(), &request),
            set => set,
        }
        .context(format_args!("cannot apply the AppArmor profile {profile}"))?;
    }
    if let Some(label) = &spec.se_linux {
        files::set(SHARED.as_ref(), label).context(format_args!("cannot apply the SELinux label {label}"))?;
    }
    Ok(())
}

pub fn drop_all(spec: &Process) -> Result<()> {
    let kept = CapabilitySet::from_bits_retain(capability_bits(&spec.capabilities));
    limit_bounding_set(kept).context("cannot drop capabilities")?;
    set_ids(spec).context("cannot set the user and groups")?;
    // The filter goes in last, so that it need not allow these steps, and without no-new-privileges that takes
    // CAP_SYS_ADMIN. `execve` computes the sets afresh from the bounding one, which does not have it.
    let mut held = kept;
    if spec.no_new_privileges {
        thread::set_no_new_privs(true).context("cannot forbid new privileges")?;
    } else if spec.seccomp.is_some() {
        held |= CapabilitySet::SYS_ADMIN;
    }
    hold_only(held)
}

/// Gives up what installing the filter took, so that `execve` cannot reach the host's libraries through
/// `/proc/self/map_files`. A profile that forbids this step would not start a container under runc at all.
pub fn drop_after_filter(spec: &Process) -> Result<()> {
    match &spec.seccomp {
        Some(filter) if !spec.no_new_privileges && filter.always_allows("capset") => {
            hold_only(CapabilitySet::from_bits_retain(capability_bits(&spec.capabilities)))
        }
        _ => Ok(()),
    }
}

fn hold_only(held: CapabilitySet) -> Result<()> {
    // Emptying the inheritable set empties the ambient one.
    let sets = CapabilitySets { effective: held, permitted: held, inheritable: CapabilitySet::empty() };
    thread::set_capabilities(None, sets).context("cannot drop capabilities")
}

fn limit_bounding_set(kept: CapabilitySet) -> io::Result<()> {
    let all = (0..u64::BITS).map(|number| CapabilitySet::from_bits_retain(1 << number));
    for capability in all.filter(|capability| !kept.contains(*capability)) {
        match thread::remove_capability_from_bounding_set(capability) {
            // Past the last that this kernel has.
            Err(Errno::INVAL) => break,
            removed => removed?,
        }
    }
    Ok(())
}

fn set_ids(spec: &Process) -> rustix::io::Result<()> {
    let (uid, gid) = (Uid::from_raw(spec.user.uid), Gid::from_raw(spec.user.gid));
    thread::set_keep_capabilities(true)?;
    thread::set_thread_groups(&spec.user.groups.iter().copied().map(Gid::from_raw).collect::<Vec<_>>())?;
    thread::set_thread_res_gid(gid, gid, gid)?;
    thread::set_thread_res_uid(uid, uid, uid)?;
    // A change of ids resets this.
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)
}
