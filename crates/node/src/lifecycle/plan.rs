//! Decides what a pod needs next. State and time go in and actions come out; nothing here does any work.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};

use super::state::{Health, Instance, Operation, PodState, Sandbox, Setback, Slot, back_off};
use crate::pod::spec::{Container, RestartPolicy};
use crate::pod::status::{Phase, Waiting};
use crate::pod::{Pod, Role};

/// A run this long is not part of a crash loop.
const STABLE_RUN: SignedDuration = SignedDuration::from_mins(10);

/// Containers are named by their index in `Pod::containers`.
#[derive(Debug, PartialEq)]
pub enum Action {
    /// Replaces whatever sandbox the pod has with a new one.
    CreateSandbox,
    Start {
        index: usize,
        crashes: u32,
    },
    Stop {
        index: usize,
        kill_at: Timestamp,
        why: String,
    },
    /// Starts nothing from now on.
    End {
        kill_at: Timestamp,
        failure: Option<Waiting>,
    },
    /// Gives back the sandbox, the address and the volumes.
    Release,
}

#[derive(Debug, Default)]
pub struct Plan {
    pub actions: Vec<Action>,
    /// When to plan again even if nothing has happened.
    pub wake_at: Option<Timestamp>,
}

impl Plan {
    /// Whether `time` has come; if not, asks to be woken then.
    fn reached(&mut self, time: Timestamp, now: Timestamp) -> bool {
        if time > now {
            self.wake_at = Some(self.wake_at.map_or(time, |earlier| earlier.min(time)));
        }
        time <= now
    }
}

/// One container of the spec, with what has happened to it.
#[derive(Clone, Copy)]
pub struct Member<'a> {
    pub index: usize,
    pub role: Role,
    pub spec: &'a Container,
    pub slot: &'a Slot,
    pod: &'a Pod,
    state: &'a PodState,
}

pub fn members<'a>(pod: &'a Pod, state: &'a PodState) -> impl Iterator<Item = Member<'a>> + Clone {
    let pairs = pod.containers().zip(&state.slots).enumerate();
    pairs.map(move |(index, ((role, spec), slot))| Member { index, role, spec, slot, pod, state })
}

impl<'a> Member<'a> {
    fn policy(&self) -> RestartPolicy {
        match (self.role, self.spec.restart_policy.unwrap_or(self.pod.spec.restart_policy)) {
            (Role::Init, RestartPolicy::Always) => RestartPolicy::OnFailure,
            (Role::Ephemeral, _) => RestartPolicy::Never,
            (_, policy) => policy,
        }
    }

    /// Whether it has exited and is to run again.
    pub fn restarts(&self) -> bool {
        let (Some(instance), Some(exit)) = (&self.slot.current, self.slot.exit()) else { return false };
        let mut ruled = self.spec.restart_policy_rules.iter().map(|rule| &rule.exit_codes);
        let by_policy = match self.policy() {
            RestartPolicy::Always => true,
            RestartPolicy::OnFailure => exit.exit_code != 0 || matches!(instance.health, Health::Failed { .. }),
            RestartPolicy::Never => false,
        };
        let by_rule = ruled.any(|codes| codes.values.contains(&exit.exit_code) == (codes.operator == "In"));
        self.state.kill_at.is_none() && (by_policy || by_rule || instance.superseded)
    }

    /// Its exit code, if it has exited for good.
    fn final_exit(&self) -> Option<i32> {
        self.slot.exit().filter(|_| !self.restarts()).map(|exit| exit.exit_code)
    }

    /// Its latest run, if that was in the present sandbox.
    fn in_sandbox(&self) -> Option<&'a Instance> {
        let here = |instance: &&Instance| matches!(&self.state.sandbox, Sandbox::Ready(id) if *id == instance.sandbox);
        self.slot.current.as_ref().filter(here)
    }

    /// Whether an init container or sidecar has done what the next container waits for.
    pub fn has_initialized(&self) -> bool {
        match self.role {
            Role::Init => self.slot.exit().is_some_and(|exit| exit.exit_code == 0),
            _ => self.slot.running().is_some_and(|instance| instance.health.has_started()),
        }
    }

    /// How many short runs in a row came before its latest one, or none if that one lasted.
    pub fn crashes(&self) -> u32 {
        let (Some(instance), Some(exit)) = (&self.slot.current, self.slot.exit()) else { return 0 };
        let ran = instance.started_at.zip(exit.finished_at).map(|(start, end)| end.duration_since(start));
        let fresh_start = ran.is_some_and(|ran| ran > STABLE_RUN) || instance.memo.image != self.spec.image;
        if fresh_start || instance.superseded { 0 } else { instance.memo.crashes }
    }

    /// Why it last failed to start, unless that was with another image.
    pub fn setback(&self) -> Option<&'a Setback> {
        self.slot.setback.as_ref().filter(|setback| setback.image == self.spec.image)
    }

    /// When its crash back-off ends, if it has one.
    pub fn backs_off_until(&self) -> Option<Timestamp> {
        let finished = self.slot.exit()?.finished_at?;
        (self.restarts() && self.crashes() > 0).then(|| after(finished, back_off(self.crashes())))
    }
}

/// The phase that the pod ends in, once no container that counts will run again.
pub fn outcome(pod: &Pod, state: &PodState) -> Option<Phase> {
    let with_role = |role| members(pod, state).filter(move |member| member.role == role);
    if state.failure.is_some() || with_role(Role::Init).any(|init| init.final_exit().is_some_and(|code| code != 0)) {
        return Some(Phase::Failed);
    }
    if with_role(Role::Main).all(|main| main.final_exit() == Some(0)) {
        return Some(Phase::Succeeded);
    }
    let over = state.kill_at.is_some() || with_role(Role::Main).all(|main| main.final_exit().is_some());
    over.then_some(Phase::Failed)
}

pub fn plan(pod: &Pod, state: &PodState, now: Timestamp) -> Plan {
    let mut plan = Plan::default();
    if let Some(end) = ending(pod, state, now, &mut plan) {
        plan.actions.push(end);
    } else if let Some(kill_at) = state.kill_at {
        wind_down(pod, state, kill_at, now, &mut plan);
    } else if pod.unsupported.is_empty() {
        match state.sandbox {
            Sandbox::Ready(_) => run(pod, state, now, &mut plan),
            Sandbox::Absent => {
                let idle = state.slots.iter().all(|slot| slot.operation.is_none());
                if state.volumes_ready && idle && plan.reached(state.sandbox_retry_at.unwrap_or(now), now) {
                    plan.actions.push(Action::CreateSandbox);
                }
            }
            Sandbox::Creating | Sandbox::Releasing | Sandbox::Released => {}
        }
    }
    plan
}

/// Begins the pod's end, or brings it forward.
fn ending(pod: &Pod, state: &PodState, now: Timestamp, plan: &mut Plan) -> Option<Action> {
    let kill_at = after(now, pod.grace_period());
    if let Some(planned) = state.kill_at {
        // A second delete can shorten the grace period.
        return (kill_at < planned).then_some(Action::End { kill_at, failure: None });
    }
    if pod.is_deleted() || pod.status.phase.is_terminal() || outcome(pod, state).is_some() {
        return Some(Action::End { kill_at, failure: None });
    }
    let allowed = Duration::from_secs(pod.spec.active_deadline_seconds?.unsigned_abs());
    plan.reached(after(state.start_time, allowed), now).then(|| {
        let failure = Waiting::new("DeadlineExceeded", "Pod was active on the node longer than the specified deadline");
        Action::End { kill_at, failure: Some(failure) }
    })
}

fn wind_down(pod: &Pod, state: &PodState, kill_at: Timestamp, now: Timestamp, plan: &mut Plan) {
    let active = |member: &Member| member.slot.running().is_some() || member.slot.operation.is_some();
    for member in members(pod, state).filter(|member| member.slot.running().is_some()) {
        let due = match member.slot.operation {
            None => true,
            Some(Operation::Stopping { kill_at: planned }) => kill_at < planned,
            Some(Operation::Starting) => false,
        };
        // A sidecar outlives the other containers, and the sidecars that started after it.
        let mut others = members(pod, state).filter(active);
        let needed = member.role == Role::Sidecar
            && others.any(|other| other.role != Role::Sidecar || other.index > member.index);
        if due && (!needed || plan.reached(kill_at, now)) {
            let why = format!("Stopping container {}", member.spec.name);
            plan.actions.push(Action::Stop { index: member.index, kill_at, why });
        }
    }
    let settled = matches!(state.sandbox, Sandbox::Absent | Sandbox::Ready(_));
    if settled && !members(pod, state).any(|member| active(&member)) {
        plan.actions.push(Action::Release);
    }
}

fn run(pod: &Pod, state: &PodState, now: Timestamp, plan: &mut Plan) {
    // Whatever has had its turn in this sandbox proves that those before it initialized, though they may be down now.
    let turns = members(pod, state).filter(|member| member.role != Role::Ephemeral && member.in_sandbox().is_some());
    let furthest = turns.last().map(|member| member.index);
    let mut held = false;
    for member in members(pod, state) {
        let passed = Some(member.index) < furthest;
        if member.slot.operation.is_none() {
            if let Some(instance) = member.slot.running() {
                plan.actions.extend(stop_if_unfit(&member, instance, now));
            } else if !held || member.role == Role::Ephemeral {
                start_if_due(&member, passed, now, plan);
            }
        }
        held |= match member.role {
            Role::Init | Role::Sidecar => !(passed || member.in_sandbox().is_some() && member.has_initialized()),
            // Workloads rely on a post-start hook holding back the containers after it.
            Role::Main if member.spec.lifecycle.post_start.is_some() => {
                let starting = member.slot.operation == Some(Operation::Starting)
                    || matches!(plan.actions.last(), Some(Action::Start { index, .. }) if *index == member.index);
                starting || member.slot.running().is_some_and(|instance| instance.health == Health::Hooked)
            }
            Role::Main | Role::Ephemeral => false,
        };
    }
}

fn stop_if_unfit(member: &Member, instance: &Instance, now: Timestamp) -> Option<Action> {
    let (why, grace_seconds) = match &instance.health {
        Health::Failed { why, grace_seconds } => (why.clone(), *grace_seconds),
        _ if instance.memo.image != member.spec.image && member.role != Role::Init => {
            (format!("Container {} definition changed, will be restarted", member.spec.name), None)
        }
        _ => return None,
    };
    let grace = grace_seconds.map_or(member.pod.grace_period(), Duration::from_secs);
    Some(Action::Stop { index: member.index, kill_at: after(now, grace), why })
}

fn start_if_due(member: &Member, passed: bool, now: Timestamp, plan: &mut Plan) {
    let wanted = match &member.slot.current {
        None => member.role != Role::Init || !passed,
        Some(_) if member.role == Role::Init => !passed && (member.restarts() || member.in_sandbox().is_none()),
        Some(_) => member.restarts(),
    };
    if !wanted || !member.spec.unsupported.is_empty() {
        return;
    }
    let not_before = member.setback().map(|setback| setback.retry_at).max(member.backs_off_until());
    if plan.reached(not_before.unwrap_or(now), now) {
        let crashes = if member.restarts() { member.crashes() + 1 } else { 0 };
        plan.actions.push(Action::Start { index: member.index, crashes });
    }
}

/// Adds without overflow, since a spec may hold any number of seconds.
pub fn after(time: Timestamp, wait: Duration) -> Timestamp {
    time.checked_add(wait).unwrap_or(Timestamp::MAX)
}
