//! Starts a process in a container: its first one, or an exec.
//!
//! libcontainer builds the root and drops privileges. Its process builder is not used, as it manages cgroups from the
//! top of the hierarchy, and takes two more processes and an RCU grace period for each start.

use std::convert::Infallible;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use libcontainer::capabilities;
use libcontainer::oci_spec::runtime::{Capabilities, LinuxCapabilities};
use libcontainer::syscall::syscall::create_syscall;
use rustix::fs::{Mode, OFlags, Uid};
use rustix::process::{Pid, PidfdFlags};
use rustix::pty::OpenptFlags;
use rustix::thread::{ThreadNameSpaceType, UnshareFlags};
use serde::{Deserialize, Serialize};

use super::{namespaces, process, protocol, rootfs};
use crate::error::{Context, Result, fail};
use crate::files;
use crate::spec::{Process, Spec};

/// What a process tells the shim before it becomes the command, which closes the socket.
#[derive(Serialize, Deserialize)]
pub enum Report {
    /// The command will run in this other child of the shim.
    Continues {
        pid: i32,
    },
    /// Comes with the master of the command's terminal.
    Terminal,
    Failed {
        message: String,
    },
}

/// Standard input, output and error. Missing ones are `/dev/null`, as the shim's own are.
pub type Streams<'a> = [Option<BorrowedFd<'a>>; 3];

/// Starts a container. Returns its pid and the socket that its reports arrive on.
pub fn start(container_dir: &Path, spec: &Spec, streams: Streams) -> Result<(Pid, OwnedFd)> {
    let flags = libc::CLONE_NEWNS | if spec.own_pid_namespace { libc::CLONE_NEWPID } else { 0 };
    fork(spec, flags, streams, &|report| {
        if spec.own_cgroup_namespace {
            namespaces::unshare(UnshareFlags::NEWCGROUP).context("cannot create a cgroup namespace")?;
        }
        rootfs::enter(container_dir, &spec.filesystem, &spec.process.working_dir)?;
        run(&spec.process, &spec.process.args, spec.tty, report)
    })
}

/// Starts a command beside the container's first process, `init`.
pub fn exec(spec: &Spec, init: Pid, command: &[String], tty: bool, streams: Streams) -> Result<(Pid, OwnedFd)> {
    fork(spec, 0, streams, &|report| {
        let shared = ThreadNameSpaceType::MOUNT | ThreadNameSpaceType::PROCESS_ID | ThreadNameSpaceType::CONTROL_GROUP;
        rustix::process::pidfd_open(init, PidfdFlags::empty())
            .and_then(|init| rustix::thread::move_into_thread_name_spaces(init.as_fd(), shared))
            .context("cannot enter the container")?;
        // Only a child enters the pid namespace, so the container never sees a process that holds the host's root.
        let (announced, announcing) = io::pipe().context("cannot create a pipe")?;
        if let Some(pid) = process::fork(libc::CLONE_PARENT, None)? {
            process::finish(|| protocol::send(report, &Report::Continues { pid: pid.as_raw_pid() }, &[]).is_ok());
        }
        // The shim must learn this pid before it can see it exit.
        drop(announcing);
        let _ = rustix::io::read(&announced, &mut [0]);
        drop(announced);
        run(&spec.process, command, tty, report)
    })
}

/// Forks a child that runs `body` in the container's cgroup, holding no descriptor of the shim's.
fn fork(
    spec: &Spec,
    flags: i32,
    streams: Streams,
    body: &dyn Fn(BorrowedFd) -> Result<Infallible>,
) -> Result<(Pid, OwnedFd)> {
    let (ours, theirs) = protocol::socket_pair()?;
    let cgroup = spec.cgroup.unified().map(files::open_dir).transpose()?;
    if let Some(pid) = process::fork(flags, cgroup.as_ref().map(AsFd::as_fd))? {
        return Ok((pid, ours));
    }
    process::finish(|| {
        let connected = connect_streams(streams).context("cannot connect the standard streams");
        let report = process::keep_only(theirs.as_fd());
        let Err(error) = connected.and_then(|()| leave_shim(spec)).and_then(|()| body(report.as_fd()));
        let _ = protocol::send(report.as_fd(), &Report::Failed { message: error.to_string() }, &[]);
        false
    })
}

fn connect_streams([input, output, error]: Streams) -> rustix::io::Result<()> {
    input.map(rustix::stdio::dup2_stdin).transpose()?;
    output.map(rustix::stdio::dup2_stdout).transpose()?;
    error.map(rustix::stdio::dup2_stderr).transpose().map(drop)
}

fn leave_shim(spec: &Spec) -> Result<()> {
    match files::set("/proc/self/oom_score_adj".as_ref(), &spec.process.oom_score_adj.to_string()) {
        // Without CAP_SYS_RESOURCE the score cannot go below the node's own.
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {}
        set => set.context("cannot set the out-of-memory score")?,
    }
    process::leave_keyring().context("cannot create a session keyring")?;
    spec.cgroup.enter_legacy()
}

/// Becomes the command.
fn run(spec: &Process, args: &[String], tty: bool, report: BorrowedFd) -> Result<Infallible> {
    let Some(program) = args.first() else { fail!("no command specified") };
    rustix::process::setsid().context("cannot start a session")?;
    if tty {
        open_terminal(spec.user.uid, report).context("cannot open a terminal")?;
    }
    // A path through /proc/self/fd must not lead to anything of the host's.
    process::close_from(4);
    let working_dir = &spec.working_dir;
    std::env::set_current_dir(working_dir)
        .and_then(|()| std::env::current_dir())
        .context(format_args!("cannot enter the working directory {working_dir:?}"))?;
    drop_privileges(spec)?;
    process::reset_signals();

    let term = (tty && !spec.env.iter().any(|(name, _)| name == "TERM")).then(|| "TERM=xterm".to_owned());
    let env: Vec<_> = spec.env.iter().map(|(name, value)| format!("{name}={value}")).chain(term).collect();
    let error = process::execute(&find_program(program, spec)?, args, &env);
    // Tools match these phrases in lower case.
    fail!("exec: {program:?}: {}", error.to_string().to_lowercase());
}

fn find_program(program: &str, spec: &Process) -> Result<PathBuf> {
    if program.contains('/') {
        return Ok(program.into());
    }
    let search_path = spec.env.iter().find(|(name, _)| name == "PATH").map_or("", |(_, value)| value);
    let is_program = |path: &PathBuf| path.metadata().is_ok_and(|file| file.is_file() && file.mode() & 0o111 != 0);
    match std::env::split_paths(search_path).map(|dir| dir.join(program)).find(is_program) {
        Some(path) => Ok(path),
        None => fail!("exec: {program:?}: executable file not found in $PATH"),
    }
}

/// Takes a terminal from the container's own devpts, so that it has a name there.
fn open_terminal(uid: u32, report: BorrowedFd) -> io::Result<()> {
    let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let master = rustix::fs::open("/dev/pts/ptmx", flags, Mode::empty())?;
    rustix::pty::unlockpt(&master)?;
    let terminal =
        rustix::pty::ioctl_tiocgptpeer(&master, OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?;
    rustix::fs::fchown(&terminal, Some(Uid::from_raw(uid)), None)?;
    rustix::process::ioctl_tiocsctty(&terminal)?;
    connect_streams([Some(terminal.as_fd()); 3])?;
    protocol::send(report, &Report::Terminal, &[master.as_fd()])
}

fn drop_privileges(spec: &Process) -> Result<()> {
    let system = create_syscall();
    let groups: Vec<_> = spec.user.groups.iter().map(|gid| (*gid).into()).collect();
    system.set_groups(&groups).context("cannot set the groups")?;
    system.set_id(spec.user.uid.into(), spec.user.gid.into()).context("cannot set the user")?;

    let kept: Capabilities = serde_json::from_value(spec.capabilities.clone().into()).context("unknown capability")?;
    let mut sets = LinuxCapabilities::default();
    sets.set_bounding(Some(kept.clone())).set_effective(Some(kept.clone())).set_permitted(Some(kept));
    sets.set_inheritable(Some(Capabilities::new())).set_ambient(Some(Capabilities::new()));
    capabilities::drop_privileges(&sets, &*system).context("cannot drop capabilities")?;
    if spec.no_new_privileges {
        rustix::thread::set_no_new_privs(true).context("cannot forbid new privileges")?;
    }
    Ok(())
}
