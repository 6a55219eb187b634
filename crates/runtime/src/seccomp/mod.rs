//! System call filters: the default profile and local ones, compiled for the kernel.

mod abi;
mod agent;
mod compile;
mod default;
mod profile;
#[cfg(test)]
mod tests;

use std::io;
use std::os::fd::{FromRawFd, OwnedFd};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use abi::Abi;
pub use agent::Agent;
use compile::Instruction;
use profile::{Action, Flag, Profile};

use crate::api::Seccomp;
use crate::error::{Context, Error, Result, fail};

/// A profile and its program.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Filter {
    /// Serialises as an OCI configuration's `linux.seccomp`.
    pub profile: Profile,
    program: Vec<Instruction>,
    /// How an agent is told which container this is.
    container_dir: PathBuf,
}

impl Filter {
    /// The filter for a container with these capabilities, if it is to have one.
    pub fn new(choice: &Seccomp, capabilities: &[String], container_dir: PathBuf) -> Result<Option<Self>> {
        let abis = Abi::OF_MACHINE;
        let filter = match choice {
            Seccomp::Unconfined => return Ok(None),
            Seccomp::RuntimeDefault => Self::of(default::profile(abis, capabilities), abis, capabilities)?,
            Seccomp::Localhost(path) => {
                let step = format!("cannot load seccomp profile {path:?}");
                Self::parse(&std::fs::read(path).context(&step)?, capabilities).context(&step)?
            }
        };
        Ok(Some(Self { container_dir, ..filter }))
    }

    pub fn parse(profile: &[u8], capabilities: &[String]) -> Result<Self> {
        let profile = serde_json::from_slice(profile).map_err(|error| Error::Failed(error.to_string()))?;
        Self::of(profile, Abi::OF_MACHINE, capabilities)
    }

    pub fn instructions(&self) -> Vec<(u16, u8, u8, u32)> {
        self.program.iter().map(|&Instruction(operation, yes, no, operand)| (operation, yes, no, operand)).collect()
    }

    /// Whether a call goes through whatever its arguments.
    pub fn always_allows(&self, call: &str) -> bool {
        let rules = || self.profile.syscalls.iter().filter(|rule| rule.names.iter().any(|name| name == call));
        rules().all(|rule| rule.action >= Action::Log)
            && (self.profile.default_action >= Action::Log || rules().any(|rule| rule.args.is_empty()))
    }

    fn of(mut profile: Profile, abis: &[Abi], capabilities: &[String]) -> Result<Self> {
        let Some(native) = abis.first() else { fail!("seccomp profiles are supported on x86-64 and arm64 only") };
        profile.narrow(native.name(), capabilities);
        if let Some(unknown) = profile.architectures.iter().find(|name| !name.starts_with("SCMP_ARCH_")) {
            fail!("{unknown:?} is not an architecture");
        }
        let mut notified = profile.syscalls.iter().filter(|rule| rule.action == Action::Notify);
        if profile.default_action == Action::Notify || notified.any(|rule| rule.names.iter().any(|n| n == "sendmsg")) {
            fail!("SCMP_ACT_NOTIFY cannot be the default action, nor that of sendmsg, which reaches the agent");
        }
        if profile.notifies() && profile.listener_path.is_empty() {
            fail!("SCMP_ACT_NOTIFY needs a listenerPath");
        }
        Ok(Self { program: compile::compile(&profile, abis)?, profile, container_dir: PathBuf::new() })
    }

    /// Puts the calling thread under the filter, which takes `CAP_SYS_ADMIN` or no new privileges.
    /// Returns the descriptor that notifications arrive on, if there are any.
    pub fn install(&self) -> Result<Option<OwnedFd>> {
        let notifies = self.profile.notifies();
        let flag = |flag: &Flag| match flag {
            Flag::Log => libc::SECCOMP_FILTER_FLAG_LOG,
            Flag::AllowSpeculation => libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW,
            Flag::WaitKillable if notifies => libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV,
            // The process has one thread, and nothing waits without notifications.
            Flag::AllThreads | Flag::WaitKillable => 0,
        };
        let listener = if notifies { libc::SECCOMP_FILTER_FLAG_NEW_LISTENER } else { 0 };
        let flags = self.profile.flags.iter().map(flag).fold(listener, |flags, flag| flags | flag);
        let program =
            libc::sock_fprog { len: self.program.len() as u16, filter: self.program.as_ptr().cast_mut().cast() };
        // SAFETY: an instruction has the kernel's layout, and the kernel only reads them, during the call.
        match unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &raw const program) } {
            -1 => Err(io::Error::last_os_error()).context("cannot install the seccomp filter"),
            // SAFETY: asked for a listener, the call returns a new descriptor.
            listener => Ok(notifies.then(|| unsafe { OwnedFd::from_raw_fd(listener as i32) })),
        }
    }
}
