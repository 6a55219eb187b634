//! A child of the shim, from its fork to its exit.

use std::collections::HashSet;
use std::io::ErrorKind;
use std::os::fd::{AsFd, OwnedFd};

use rustix::event::{PollFd, PollFlags};
use rustix::process::{Pid, Signal};

use super::launch::Report;
use super::{process, protocol};
use crate::cgroup::Cgroup;

pub struct Child {
    pub pid: Pid,
    /// Open until the command runs or fails to.
    pub reports: Option<OwnedFd>,
    pub terminal: Option<OwnedFd>,
    pub failure: Option<String>,
}

impl Child {
    pub fn new((pid, reports): (Pid, OwnedFd)) -> Self {
        Self { pid, reports: Some(reports), terminal: None, failure: None }
    }

    /// Reads the child's reports, and returns true once: when it has become the command.
    pub fn has_just_launched(&mut self) -> bool {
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

    /// Blocks until the child has launched or failed to.
    pub fn await_launch(&mut self) {
        while let Some(reports) = &self.reports {
            let _ = rustix::event::poll(&mut [PollFd::new(reports, PollFlags::IN)], None);
            self.has_just_launched();
        }
    }

    /// Kills a launched command with all that it started in `cgroup`: its session, and the descendants of that.
    pub fn kill_family(&self, cgroup: &Cgroup) {
        // A stopped process neither forks nor orphans its children, so the search soon finds nothing new.
        const MAX_ROUNDS: usize = 64;
        let _ = rustix::process::kill_process_group(self.pid, Signal::STOP);
        let mut family = HashSet::new();
        for _ in 0..MAX_ROUNDS {
            let known = family.len();
            for member in members(cgroup) {
                let is_kin = |(parent, session)| session == self.pid || family.contains(&parent);
                if !family.contains(&member) && parent_and_session(member).is_some_and(is_kin) {
                    process::signal(member, libc::SIGSTOP);
                    family.insert(member);
                }
            }
            if family.len() == known {
                break;
            }
        }
        let _ = rustix::process::kill_process_group(self.pid, Signal::KILL);
        family.into_iter().chain([self.pid]).for_each(|member| process::signal(member, libc::SIGKILL));
    }
}

fn members(cgroup: &Cgroup) -> Vec<Pid> {
    let listed = cgroup.0.first().and_then(|dir| std::fs::read_to_string(dir.path.join("cgroup.procs")).ok());
    listed.unwrap_or_default().lines().filter_map(parse_pid).collect()
}

fn parent_and_session(pid: Pid) -> Option<(Pid, Pid)> {
    let stat = std::fs::read(format!("/proc/{}/stat", pid.as_raw_pid())).ok()?;
    // The process chooses its name, which comes before these fields and may hold anything.
    let stat = String::from_utf8_lossy(&stat);
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    Some((parse_pid(fields.nth(1)?)?, parse_pid(fields.nth(1)?)?))
}

pub fn parse_pid(text: &str) -> Option<Pid> {
    Pid::from_raw(text.trim().parse().ok().filter(|pid| *pid > 0)?)
}
