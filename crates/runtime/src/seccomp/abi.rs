//! The ways a process can call this machine's kernel. Each numbers the system calls differently.

/// Set in the number of every x32 call, which the kernel otherwise reports as x86-64.
pub const X32_BIT: u32 = 0x4000_0000;
/// Calls with numbers of their own on x32, in order from 512.
const X32_OWN: &str = "rt_sigaction rt_sigreturn ioctl readv writev recvfrom sendmsg recvmsg execve ptrace \
    rt_sigpending rt_sigtimedwait rt_sigqueueinfo sigaltstack timer_create mq_notify kexec_load waitid \
    set_robust_list get_robust_list vmsplice move_pages preadv pwritev rt_tgsigqueueinfo recvmmsg sendmmsg \
    process_vm_readv process_vm_writev setsockopt getsockopt io_setup io_submit execveat preadv2 pwritev2";
/// In order from 0xf0001.
const ARM_PRIVATE: &str = "breakpoint cacheflush usr26 usr32 set_tls get_tls";
/// What the first argument of `socketcall` selects, from 1.
const SOCKET_CALLS: &str = "socket bind connect listen accept getsockname getpeername socketpair send recv sendto \
    recvfrom shutdown setsockopt getsockopt sendmsg recvmsg accept4 recvmmsg sendmmsg";
/// The same for `ipc`.
const IPC_CALLS: &str = "semop semget semctl semtimedop - - - - - - msgsnd msgrcv msgget msgctl - - - - - - \
    shmat shmdt shmget shmctl";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Abi {
    X86_64,
    X86,
    X32,
    Aarch64,
    Arm,
}

impl Abi {
    /// The native one comes first.
    pub const OF_MACHINE: &[Self] = if cfg!(target_arch = "x86_64") {
        &[Self::X86_64, Self::X86, Self::X32]
    } else if cfg!(all(target_arch = "aarch64", target_endian = "little")) {
        &[Self::Aarch64, Self::Arm]
    } else {
        &[]
    };

    /// As a profile spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::X86_64 => "SCMP_ARCH_X86_64",
            Self::X86 => "SCMP_ARCH_X86",
            Self::X32 => "SCMP_ARCH_X32",
            Self::Aarch64 => "SCMP_ARCH_AARCH64",
            Self::Arm => "SCMP_ARCH_ARM",
        }
    }

    /// The kernel's `AUDIT_ARCH_*`.
    pub fn audit_arch(self) -> u32 {
        match self {
            Self::X86_64 | Self::X32 => 0xc000_003e,
            Self::X86 => 0x4000_0003,
            Self::Aarch64 => 0xc000_00b7,
            Self::Arm => 0x4000_0028,
        }
    }

    pub fn has_wide_arguments(self) -> bool {
        matches!(self, Self::X86_64 | Self::Aarch64)
    }

    /// The number of its first call.
    pub fn base(self) -> u32 {
        if self == Self::X32 { X32_BIT } else { 0 }
    }

    pub fn number(self, call: &str) -> Option<u32> {
        let number = match (self, call) {
            (Self::X86_64, _) => call.parse::<syscalls::x86_64::Sysno>().ok()?.id(),
            (Self::X86, _) => call.parse::<syscalls::x86::Sysno>().ok()?.id(),
            (Self::X32, _) => {
                let own = position(X32_OWN, call).map(|index| 512 + index);
                return Some(X32_BIT | own.or_else(|| Self::X86_64.number(call))?);
            }
            (Self::Aarch64, "newfstatat") => syscalls::aarch64::Sysno::fstatat.id(),
            (Self::Aarch64, _) => call.parse::<syscalls::aarch64::Sysno>().ok()?.id(),
            (Self::Arm, "sync_file_range2") => syscalls::arm::Sysno::arm_sync_file_range.id(),
            (Self::Arm, _) => match call.parse::<syscalls::arm::Sysno>() {
                Ok(known) => known.id(),
                Err(()) => return Some(0xf_0001 + position(ARM_PRIVATE, call)?),
            },
        };
        number.try_into().ok()
    }

    /// A second way to make the call: the number of another, and the first argument that selects this one.
    pub fn multiplexed(self, call: &str) -> Option<(u32, u32)> {
        if self != Self::X86 {
            return None;
        }
        let through = |multiplexer, calls| Some((1 + position(calls, call)?, self.number(multiplexer)?));
        through("socketcall", SOCKET_CALLS).or_else(|| through("ipc", IPC_CALLS)).map(|(selector, via)| (via, selector))
    }
}

fn position(names: &str, name: &str) -> Option<u32> {
    names.split(' ').position(|listed| listed == name).map(|index| index as u32)
}
