//! The `RuntimeDefault` profile. It allows nothing that containerd's refuses.

use super::abi::Abi;
use super::profile::{Action, Comparison, Operator, Profile, Rule};

const FILES: &str = "access cachestat chdir chmod chown chown32 close close_range copy_file_range creat dup dup2 dup3 \
    faccessat faccessat2 fadvise64 fadvise64_64 fallocate fanotify_mark fchdir fchmod fchmodat fchmodat2 fchown \
    fchown32 fchownat fcntl fcntl64 fdatasync flock fstat fstat64 fstatat64 fstatfs fstatfs64 fsync ftruncate \
    ftruncate64 futimesat getcwd getdents getdents64 inotify_add_watch inotify_init inotify_init1 inotify_rm_watch \
    lchown lchown32 link linkat listmount lstat lstat64 mkdir mkdirat mknod mknodat name_to_handle_at newfstatat open \
    openat openat2 readlink readlinkat rename renameat renameat2 rmdir stat stat64 statfs statfs64 statmount statx \
    symlink symlinkat sync sync_file_range syncfs truncate truncate64 umask unlink unlinkat utime utimensat \
    utimensat_time64 utimes";
const ATTRIBUTES: &str = "fgetxattr flistxattr fremovexattr fsetxattr getxattr getxattrat lgetxattr listxattr \
    listxattrat llistxattr lremovexattr lsetxattr removexattr removexattrat setxattr setxattrat";
/// io_uring is left out: its operations pass no filter.
const INPUT_AND_OUTPUT: &str = "_llseek _newselect epoll_create epoll_create1 epoll_ctl epoll_ctl_old epoll_pwait \
    epoll_pwait2 epoll_wait epoll_wait_old eventfd eventfd2 io_cancel io_destroy io_getevents io_pgetevents \
    io_pgetevents_time64 io_setup io_submit ioctl lseek pipe pipe2 poll ppoll ppoll_time64 pread64 preadv preadv2 \
    pselect6 pselect6_time64 pwrite64 pwritev pwritev2 read readahead readv select sendfile sendfile64 splice tee \
    vmsplice write writev";
const SOCKETS: &str = "accept accept4 bind connect getpeername getsockname getsockopt listen recv recvfrom recvmmsg \
    recvmmsg_time64 recvmsg send sendmmsg sendmsg sendto setsockopt shutdown socketcall socketpair";
const MEMORY: &str = "brk madvise map_shadow_stack membarrier memfd_create memfd_secret mincore mlock mlock2 mlockall \
    mmap mmap2 mprotect mremap mseal msync munlock munlockall munmap pkey_alloc pkey_free pkey_mprotect \
    remap_file_pages";
const PROCESSES: &str = "execve execveat exit exit_group fork get_robust_list get_thread_area getpgid getpgrp getpid \
    getppid getrlimit getrusage getsid gettid pidfd_open prctl prlimit64 process_mrelease process_vm_readv \
    process_vm_writev ptrace restart_syscall rseq set_robust_list set_thread_area set_tid_address setpgid setrlimit \
    setsid ugetrlimit uretprobe vfork wait4 waitid waitpid";
const SCHEDULING: &str = "getcpu getpriority ioprio_get ioprio_set sched_get_priority_max sched_get_priority_min \
    sched_getaffinity sched_getattr sched_getparam sched_getscheduler sched_rr_get_interval \
    sched_rr_get_interval_time64 sched_setaffinity sched_setattr sched_setparam sched_setscheduler sched_yield \
    setpriority";
const CREDENTIALS: &str = "capget capset getegid getegid32 geteuid geteuid32 getgid getgid32 getgroups getgroups32 \
    getresgid getresgid32 getresuid getresuid32 getuid getuid32 landlock_add_rule landlock_create_ruleset \
    landlock_restrict_self lsm_get_self_attr lsm_list_modules lsm_set_self_attr seccomp setfsgid setfsgid32 setfsuid \
    setfsuid32 setgid setgid32 setgroups setgroups32 setregid setregid32 setresgid setresgid32 setresuid setresuid32 \
    setreuid setreuid32 setuid setuid32";
const SIGNALS: &str = "kill pause pidfd_send_signal rt_sigaction rt_sigpending rt_sigprocmask rt_sigqueueinfo \
    rt_sigreturn rt_sigsuspend rt_sigtimedwait rt_sigtimedwait_time64 rt_tgsigqueueinfo sigaltstack signalfd \
    signalfd4 sigprocmask sigreturn tgkill tkill";
const BETWEEN_PROCESSES: &str = "futex futex_requeue futex_time64 futex_wait futex_waitv futex_wake ipc mq_getsetattr \
    mq_notify mq_open mq_timedreceive mq_timedreceive_time64 mq_timedsend mq_timedsend_time64 mq_unlink msgctl msgget \
    msgrcv msgsnd semctl semget semop semtimedop semtimedop_time64 shmat shmctl shmdt shmget";
const TIME: &str = "adjtimex alarm clock_adjtime clock_adjtime64 clock_getres clock_getres_time64 clock_gettime \
    clock_gettime64 clock_nanosleep clock_nanosleep_time64 getitimer gettimeofday nanosleep setitimer time \
    timer_create timer_delete timer_getoverrun timer_gettime timer_gettime64 timer_settime timer_settime64 \
    timerfd_create timerfd_gettime timerfd_gettime64 timerfd_settime timerfd_settime64 times";
const MACHINE: &str = "arch_prctl arm_fadvise64_64 arm_sync_file_range breakpoint cacheflush getrandom modify_ldt \
    set_tls sync_file_range2 sysinfo uname";

const BY_CAPABILITY: [(&str, &str); 14] = [
    ("CAP_BPF", "bpf"),
    ("CAP_DAC_READ_SEARCH", "open_by_handle_at"),
    ("CAP_PERFMON", "perf_event_open"),
    ("CAP_SYSLOG", "syslog"),
    (
        "CAP_SYS_ADMIN",
        "bpf clone clone3 fanotify_init fsconfig fsmount fsopen fspick lookup_dcookie mount mount_setattr move_mount \
         open_tree perf_event_open quotactl quotactl_fd setdomainname sethostname setns syslog umount umount2 unshare",
    ),
    ("CAP_SYS_BOOT", "reboot"),
    ("CAP_SYS_CHROOT", "chroot"),
    ("CAP_SYS_MODULE", "delete_module finit_module init_module"),
    ("CAP_SYS_NICE", "get_mempolicy mbind set_mempolicy set_mempolicy_home_node"),
    ("CAP_SYS_PACCT", "acct"),
    ("CAP_SYS_PTRACE", "kcmp pidfd_getfd process_madvise"),
    ("CAP_SYS_RAWIO", "ioperm iopl"),
    ("CAP_SYS_TIME", "clock_settime clock_settime64 settimeofday stime"),
    ("CAP_SYS_TTY_CONFIG", "vhangup"),
];

/// The address families above `AF_ALG` but for `AF_VSOCK`. They are listed because a test for "greater" would pass
/// either of the two with a bit set above the 32 that the kernel reads.
const LATER_FAMILIES: [u64; 6] = [39, 41, 42, 43, 44, 45];
/// Linux and 32-bit Linux, each also with a 2.6 version number, and the query.
const PERSONALITIES: [u64; 5] = [0, 8, 0x2_0000, 0x2_0008, 0xffff_ffff];
const NEW_NAMESPACES: i32 = libc::CLONE_NEWCGROUP
    | libc::CLONE_NEWIPC
    | libc::CLONE_NEWNET
    | libc::CLONE_NEWNS
    | libc::CLONE_NEWPID
    | libc::CLONE_NEWUSER
    | libc::CLONE_NEWUTS;

pub fn profile(abis: &[Abi], capabilities: &[String]) -> Profile {
    let holds = |capability: &str| capabilities.iter().any(|held| held == capability);
    let allow_if =
        |call, op, value| Rule::new(call, Action::Allow, vec![Comparison { index: 0, value, value_two: 0, op }]);
    #[rustfmt::skip]
    let always = [
        FILES, ATTRIBUTES, INPUT_AND_OUTPUT, SOCKETS, MEMORY, PROCESSES, SCHEDULING, CREDENTIALS, SIGNALS,
        BETWEEN_PROCESSES, TIME, MACHINE,
    ];
    let earned = BY_CAPABILITY.into_iter().filter(|(capability, _)| holds(capability)).map(|(_, calls)| calls);
    let mut syscalls: Vec<_> =
        always.into_iter().chain(earned).map(|calls| Rule::new(calls, Action::Allow, Vec::new())).collect();
    syscalls.push(allow_if("socket", Operator::Less, libc::AF_ALG as u64));
    syscalls.extend(LATER_FAMILIES.map(|family| allow_if("socket", Operator::Equal, family)));
    syscalls.extend(PERSONALITIES.map(|persona| allow_if("personality", Operator::Equal, persona)));
    if !holds("CAP_SYS_ADMIN") {
        syscalls.push(allow_if("clone", Operator::MaskedEqual, NEW_NAMESPACES as u64));
        // Its flags are in memory, which a filter cannot read. On ENOSYS the C library falls back to `clone`.
        syscalls.push(Rule { errno_ret: Some(libc::ENOSYS as u16), ..Rule::new("clone3", Action::Errno, Vec::new()) });
    }
    Profile {
        default_action: Action::Errno,
        default_errno_ret: None,
        architectures: abis.iter().map(|abi| abi.name().to_owned()).collect(),
        arch_map: Vec::new(),
        flags: Vec::new(),
        listener_path: String::new(),
        listener_metadata: String::new(),
        syscalls,
    }
}
