//! Starts the spawner, from which shims are forked, when the first pod needs it.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;

use rustix::fs::{CWD, MemfdFlags, SealFlags};
use rustix::mount::OpenTreeFlags;
use tokio::process::{Child, Command};
use tokio::sync::Mutex;

use super::connection::Connection;
use crate::cgroup::{self, Cgroup};
use crate::error::{Context, Result};
use crate::files::{blocking, fd_path};
use crate::shim::protocol::{self, Spawn};

const EXECUTABLE: &str = "/proc/self/exe";

/// The spawner, if it has been started. It exits when this is dropped.
#[derive(Default)]
pub struct LazySpawner(Mutex<Option<(Child, Arc<Spawner>)>>);

pub struct Spawner {
    requests: Connection,
    /// The cgroup that holds the shims and the pods.
    root: Cgroup,
}

impl LazySpawner {
    /// The running spawner; one that has died is replaced.
    pub async fn get(&self, state_dir: &Path) -> Result<Arc<Spawner>> {
        let mut current = self.0.lock().await;
        if let Some((process, spawner)) = &mut *current
            && matches!(process.try_wait(), Ok(None))
        {
            return Ok(spawner.clone());
        }
        let (ours, theirs) = protocol::socket_pair()?;
        let state_dir = state_dir.to_owned();
        let (process, root) = blocking(move || {
            let process = start(theirs).context("cannot start the container shim")?;
            let root = cgroup::establish_root(&state_dir, process.id().unwrap_or_default())?;
            Ok((process, root))
        })
        .await?;
        let spawner = Arc::new(Spawner { requests: Connection::new(ours)?, root });
        *current = Some((process, spawner.clone()));
        Ok(spawner)
    }
}

impl Spawner {
    /// Forks a shim for a sandbox, and returns the connection that watches it.
    pub async fn spawn(&self, sandbox_dir: PathBuf) -> Result<Connection> {
        let (ours, theirs) = protocol::socket_pair()?;
        let spawn = Spawn { sandbox_dir, shim_cgroup: self.root.child(cgroup::SHIMS) };
        self.requests.send(&spawn, &[theirs.as_fd()]).await?;
        Connection::new(ours)
    }
}

fn start(socket: OwnedFd) -> io::Result<Child> {
    // A container can be made to run /proc/self/exe, and must not be able to write to Keelson through it.
    let executable = read_only_executable().or_else(|_| sealed_executable())?;
    let mut command = Command::new(fd_path(&executable));
    command.arg0(crate::shim::PROGRAM).current_dir("/").process_group(0);
    command.env_clear().envs(std::env::var_os("LD_LIBRARY_PATH").map(|path| ("LD_LIBRARY_PATH", path)));
    command.stdin(socket).stdout(Stdio::null()).stderr(Stdio::null()).spawn()
}

/// The executable on a read-only mount. Once the descriptor closes, the mount is in no namespace, so nobody can make
/// it writable again. Unlike a copy, it shares its pages with Keelson.
fn read_only_executable() -> io::Result<OwnedFd> {
    let mount =
        rustix::mount::open_tree(CWD, EXECUTABLE, OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC)?;
    make_read_only(&mount)?;
    Ok(mount)
}

/// Makes a detached mount read-only, with a call that Linux has had since 5.12.
pub fn make_read_only(mount: &OwnedFd) -> io::Result<()> {
    const READ_ONLY: u64 = 1;
    // The kernel's `struct mount_attr`: what to set, what to clear, propagation and a user namespace.
    let attributes = [READ_ONLY, 0, 0, 0];
    let (mount, size) = (mount.as_raw_fd(), size_of_val(&attributes));
    // SAFETY: the path ends in NUL, and the kernel reads `size` bytes of `attributes`.
    match unsafe { libc::syscall(libc::SYS_mount_setattr, mount, c"".as_ptr(), libc::AT_EMPTY_PATH, &attributes, size) }
    {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}

/// A copy in memory, for an executable that cannot be mounted, such as one from another mount namespace.
fn sealed_executable() -> io::Result<OwnedFd> {
    let mut copy = File::from(rustix::fs::memfd_create("keelson", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
    io::copy(&mut File::open(EXECUTABLE)?, &mut copy)?;
    rustix::fs::fcntl_add_seals(&copy, SealFlags::WRITE | SealFlags::GROW | SealFlags::SHRINK | SealFlags::SEAL)?;
    Ok(copy.into())
}
