//! A pod's shim: the parent of its containers, which keeps their logs and exit codes.

use std::fs::File;
use std::io::ErrorKind;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use rustix::event::{PollFd, PollFlags};
use rustix::net::SocketFlags;
use rustix::process::{Pid, Signal, WaitOptions};

use super::launch::{self, Report};
use super::log::{self, Flow, Output};
use super::protocol::{self, Progress, Reply, Request, SandboxRecord};
use super::{namespaces, process, refuse};
use crate::api::Exit;
use crate::cgroup::Cgroup;
use crate::error::{Context, Result, fail};
use crate::files;
use crate::spec::{SPEC_FILE, Spec};

/// Sets the sandbox up, tells `watcher`, and serves until it is shut down.
pub fn run(sandbox_dir: &Path, watcher: OwnedFd) -> bool {
    match Shim::new(sandbox_dir) {
        Ok(mut shim) => {
            // If Keelson died meanwhile, nobody knows of this sandbox.
            shim.watch(watcher);
            shim.ending = shim.watchers.is_empty();
            shim.serve()
        }
        Err(error) => {
            refuse(&watcher, &error);
            false
        }
    }
}

struct Shim {
    listener: OwnedFd,
    signals: OwnedFd,
    /// Connections whose request has not arrived.
    callers: Vec<OwnedFd>,
    watchers: Vec<OwnedFd>,
    containers: Vec<Container>,
    execs: Vec<Exec>,
    /// Whether to exit as soon as no container runs.
    ending: bool,
}

/// A child, from its fork to its exit.
struct Child {
    pid: Pid,
    /// Open until the command runs or fails to.
    reports: Option<OwnedFd>,
    terminal: Option<OwnedFd>,
    failure: Option<String>,
}

struct Container {
    id: String,
    child: Child,
    cgroup: Cgroup,
    own_pid_namespace: bool,
    log: File,
    outputs: Vec<Output>,
    /// Held so that the container's input does not end.
    _stdin: Option<OwnedFd>,
    started_at: Option<Timestamp>,
    /// Callers who wait for the start.
    starters: Vec<OwnedFd>,
}

struct Exec {
    child: Child,
    caller: Option<OwnedFd>,
}

impl Shim {
    fn new(dir: &Path) -> Result<Self> {
        // Standard input was the spawner's socket, and standard output is /dev/null.
        rustix::stdio::dup2_stdin(rustix::stdio::stdout()).context("cannot close standard input")?;
        rustix::process::setsid().context("cannot start a session")?;
        let _ = rustix::thread::set_name(c"keelson-shim");
        process::reset_signals();
        process::ignore(libc::SIGPIPE);
        let signals = process::signal_descriptor(&[libc::SIGCHLD, libc::SIGTERM, libc::SIGINT, libc::SIGHUP])?;
        // Orphans of a container that shares the host's pids come to us.
        rustix::process::set_child_subreaper(Some(rustix::process::getpid())).context("cannot become a subreaper")?;

        let Some(record) = files::read_json::<SandboxRecord>(&dir.join(SandboxRecord::FILE))? else {
            fail!("the sandbox has been removed");
        };
        std::env::set_current_dir(dir).context("cannot enter the sandbox's directory")?;
        namespaces::enter(&record.config, dir)?;
        let listener = protocol::listen(dir).context("cannot listen for requests")?;
        let (callers, watchers, containers, execs) = Default::default();
        Ok(Self { listener, signals, callers, watchers, containers, execs, ending: false })
    }

    /// Every descriptor is read without blocking, and a pod has few, so each round tries them all.
    fn serve(&mut self) -> bool {
        while !(self.ending && self.containers.is_empty()) {
            self.wait();
            self.copy_output();
            self.follow_launches();
            while let Some(signal) = process::next_signal(&self.signals) {
                match signal {
                    libc::SIGCHLD => self.reap(),
                    // The machine is going down, and signals the containers itself; a stray signal must not end them.
                    libc::SIGTERM => self.ending = true,
                    _ => {}
                }
            }
            self.kill_abandoned_execs();
            while let Ok(caller) = rustix::net::accept_with(&self.listener, SocketFlags::CLOEXEC) {
                self.callers.push(caller);
            }
            for caller in std::mem::take(&mut self.callers) {
                self.answer(caller);
            }
        }
        true
    }

    fn wait(&self) {
        let children = self.containers.iter().map(|c| &c.child).chain(self.execs.iter().map(|exec| &exec.child));
        let sockets = [&self.listener, &self.signals].into_iter().chain(&self.callers);
        let sockets = sockets.chain(children.flat_map(|child| &child.reports));
        let sockets = sockets.chain(self.execs.iter().flat_map(|exec| &exec.caller)).map(AsFd::as_fd);
        let all = sockets.chain(self.containers.iter().flat_map(|c| &c.outputs).map(AsFd::as_fd));
        let mut polled: Vec<_> = all.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        let _ = rustix::event::poll(&mut polled, None);
    }

    fn copy_output(&mut self) {
        for Container { outputs, log, .. } in &mut self.containers {
            outputs.extract_if(.., |output| output.copy(log) == Flow::Ended).for_each(|output| output.finish(log));
        }
    }

    fn answer(&mut self, caller: OwnedFd) {
        let (request, streams) = match protocol::receive(caller.as_fd()) {
            Ok(Some(request)) => request,
            Ok(None) => return,
            Err(error) if error.kind() == ErrorKind::WouldBlock => return self.callers.push(caller),
            Err(error) => {
                return refuse(
                    &caller,
                    &format_args!("the pod's shim is too old for this; recreate the pod ({error})"),
                );
            }
        };
        match request {
            Request::Watch => self.watch(caller),
            Request::Start { container } => self.start(container, caller),
            Request::Signal { container, signal } => {
                self.container(&container).inspect(|container| process::signal(container.child.pid, signal));
                tell(&caller, &Reply::Done, None);
            }
            Request::Exec { container, command, tty } => match self.exec(&container, &command, tty, &streams) {
                Ok(child) => self.execs.push(Exec { child, caller: Some(caller) }),
                Err(error) => refuse(&caller, &error),
            },
            Request::Shutdown => {
                self.ending = true;
                self.containers.iter().for_each(|container| process::signal(container.child.pid, libc::SIGKILL));
            }
        }
    }

    fn watch(&mut self, watcher: OwnedFd) {
        let ready = Reply::Ready { version: protocol::VERSION, pid: rustix::process::getpid().as_raw_pid() };
        if tell(&watcher, &ready, None) {
            self.watchers.retain(|earlier| !has_closed(earlier));
            self.watchers.push(watcher);
        }
    }

    fn container(&self, id: &str) -> Option<&Container> {
        self.containers.iter().find(|container| container.id == id)
    }

    /// A repeated request joins the first, since the Keelson that made that one may have died.
    fn start(&mut self, id: String, caller: OwnedFd) {
        let running = self.containers.iter_mut().find(|container| container.id == id);
        let progress = match running {
            Some(Container { started_at: None, starters, .. }) => return starters.push(caller),
            Some(container) => Progress { started_at: container.started_at, exit: None },
            None => Progress::load(&container_dir(&id)),
        };
        if progress.started_at.is_some() || progress.exit.is_some() {
            tell(&caller, &Reply::Progress { container: id, progress }, None);
            return;
        }
        match self.launch(&id) {
            Ok(container) => self.containers.push(Container { starters: vec![caller], ..container }),
            Err(error) => self.publish(&id, start_error(error.to_string()), vec![caller]),
        }
    }

    fn launch(&self, id: &str) -> Result<Container> {
        let spec = read_spec(id)?;
        let log = log::open(&spec.log_path)?;
        let pipe = |wanted: bool| (wanted && !spec.tty).then(super::container_pipe).transpose().map(Option::unzip);
        let ((input, stdin), (stdout, output), (stderr, error)) = (pipe(spec.stdin)?, pipe(true)?, pipe(true)?);
        let streams = [&input, &output, &error].map(|stream| stream.as_ref().map(AsFd::as_fd));
        let child = Child::new(launch::start(&container_dir(id), &spec, streams)?);
        let outputs = [(stdout, "stdout"), (stderr, "stderr")].into_iter();
        Ok(Container {
            id: id.to_owned(),
            child,
            cgroup: spec.cgroup,
            own_pid_namespace: spec.own_pid_namespace,
            log,
            outputs: outputs.filter_map(|(pipe, stream)| Some(Output::new(pipe?, stream))).collect(),
            _stdin: stdin,
            started_at: None,
            starters: Vec::new(),
        })
    }

    fn exec(&self, id: &str, command: &[String], tty: bool, streams: &[OwnedFd]) -> Result<Child> {
        let Some(container) = self.container(id).filter(|container| container.started_at.is_some()) else {
            fail!("container is not running");
        };
        let streams = [0, 1, 2].map(|number| streams.get(number).map(AsFd::as_fd));
        launch::exec(&read_spec(id)?, container.child.pid, command, tty, streams).map(Child::new)
    }

    fn follow_launches(&mut self) {
        for index in 0..self.containers.len() {
            let container = &mut self.containers[index];
            if container.child.has_just_launched() {
                container.outputs.extend(container.child.terminal.take().map(|master| Output::new(master, "stdout")));
                container.started_at = Some(Timestamp::now());
                let progress = Progress { started_at: container.started_at, exit: None };
                let (id, starters) = (container.id.clone(), std::mem::take(&mut container.starters));
                self.publish(&id, progress, starters);
            }
        }
        for exec in &mut self.execs {
            if exec.child.has_just_launched() {
                let terminal = exec.child.terminal.take();
                match &exec.caller {
                    Some(caller) => _ = tell(caller, &Reply::Launched, terminal.as_ref().map(AsFd::as_fd)),
                    None => exec.child.kill_group(),
                }
            }
        }
    }

    fn kill_abandoned_execs(&mut self) {
        for exec in &mut self.execs {
            if exec.caller.take_if(|caller| has_closed(caller)).is_some() {
                exec.child.kill_group();
            }
        }
    }

    fn reap(&mut self) {
        while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
            // What a child said before it exited decides what its exit means.
            self.follow_launches();
            let code = status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal)).unwrap_or(255);
            if let Some(index) = self.containers.iter().position(|container| container.child.pid == pid) {
                let mut container = self.containers.swap_remove(index);
                let progress = container.finish(code);
                self.publish(&container.id, progress, container.starters);
            } else if let Some(index) = self.execs.iter().position(|exec| exec.child.pid == pid) {
                let Exec { child, caller } = self.execs.swap_remove(index);
                let reply = child.failure.map_or(Reply::Exited { code }, |message| Reply::Failed { message });
                caller.inspect(|caller| _ = tell(caller, &reply, None));
            }
        }
    }

    /// The disk comes first, so that a Keelson that misses the message finds the file.
    fn publish(&mut self, id: &str, progress: Progress, callers: Vec<OwnedFd>) {
        // With the disk full, whoever is watching now still hears.
        let _ = progress.save(&container_dir(id));
        let reply = Reply::Progress { container: id.to_owned(), progress };
        self.watchers.retain(|watcher| tell(watcher, &reply, None));
        for caller in callers {
            tell(&caller, &reply, None);
        }
    }
}

impl Child {
    fn new((pid, reports): (Pid, OwnedFd)) -> Self {
        Self { pid, reports: Some(reports), terminal: None, failure: None }
    }

    /// Reads the child's reports, and returns true once: when it has become the command.
    fn has_just_launched(&mut self) -> bool {
        while let Some(reports) = &self.reports {
            match protocol::receive(reports.as_fd()) {
                Ok(Some((Report::Continues { pid }, _))) => self.pid = Pid::from_raw(pid).unwrap_or(self.pid),
                Ok(Some((Report::Terminal, mut master))) => self.terminal = master.pop(),
                Ok(Some((Report::Failed { message }, _))) => self.failure = Some(message),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Ok(None) | Err(_) => {
                    self.reports = None;
                    return self.failure.is_none();
                }
            }
        }
        false
    }

    /// Before the launch the child leads no group; it is killed when it has one.
    fn kill_group(&self) {
        let _ = rustix::process::kill_process_group(self.pid, Signal::KILL);
    }
}

impl Container {
    fn finish(&mut self, code: i32) -> Progress {
        // In a pid namespace the kernel has killed the rest already.
        if !self.own_pid_namespace {
            self.cgroup.kill();
        }
        self.outputs.drain(..).for_each(|output| output.finish(&self.log));
        if let Some(message) = self.child.failure.take() {
            return start_error(message);
        }
        let reason = match code {
            0 => "Completed",
            _ if self.cgroup.ran_out_of_memory() => "OOMKilled",
            _ => "Error",
        };
        let exit = Exit { code, reason: reason.into(), message: String::new(), finished_at: Timestamp::now() };
        Progress { started_at: self.started_at, exit: Some(exit) }
    }
}

/// The sandbox's directory is the working directory, so it is found even after the data directory has moved.
fn container_dir(id: &str) -> PathBuf {
    std::env::current_dir().unwrap_or_default().join(id)
}

fn read_spec(id: &str) -> Result<Spec> {
    files::read_json(&container_dir(id).join(SPEC_FILE))?.ok_or(crate::Error::NotFound(format!("container {id}")))
}

fn start_error(message: String) -> Progress {
    let exit = Exit { code: 128, reason: "StartError".into(), message, finished_at: Timestamp::now() };
    Progress { started_at: None, exit: Some(exit) }
}

/// Returns whether the peer is still there.
fn tell(peer: &OwnedFd, reply: &Reply, descriptor: Option<BorrowedFd>) -> bool {
    protocol::send(peer.as_fd(), reply, descriptor.as_slice()).is_ok()
}

/// For a peer that has nothing more to say.
fn has_closed(peer: &OwnedFd) -> bool {
    !protocol::receive::<Request>(peer.as_fd()).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
}
