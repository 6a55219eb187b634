//! Decides what a pod needs next. State and time go in and actions come out; nothing here does any work.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};

use super::state::{Health, Instance, Operation, PodState, Sandbox, Setback, Slot};
use crate::pod::spec::{Container, RestartPolicy, RestartRule};
use crate::pod::status::{Phase, Waiting};
use crate::pod::{Pod, Role};

/// A run this long is not part of a crash loop.
const STABLE_RUN: SignedDuration = SignedDuration::from_mins(10);
/// Restarting all containers has no back-off, so this keeps a loop of such restarts from spinning.
const ROUND_PAUSE: Duration = Duration::from_secs(1);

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
    /// Runs the pre-stop hook of a sidecar that has to stay up for now.
    Warn {
        index: usize,
        kill_at: Timestamp,
    },
    /// Applies the pod's allocation to its cgroups.
    Resize,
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
    round: u32,
}

pub fn members<'a>(pod: &'a Pod, state: &'a PodState) -> impl Iterator<Item = Member<'a>> + Clone {
    let (pairs, round) = (pod.containers().zip(&state.slots).enumerate(), round(pod, state));
    pairs.map(move |(index, ((role, spec), slot))| Member { index, role, spec, slot, pod, state, round })
}

/// How often a rule has restarted all the containers. Each run records its round, so this outlasts the node's process.
pub fn round(pod: &Pod, state: &PodState) -> u32 {
    let rounds = pod.containers().zip(&state.slots).filter_map(|((_, spec), slot)| {
        let ended_round = matching_rule(spec, slot).is_some_and(RestartRule::restarts_all);
        Some(slot.current.as_ref()?.memo.round.saturating_add(ended_round.into()))
    });
    rounds.max().unwrap_or(0)
}

/// Whether a round has ended, and no container has started in the next.
pub fn is_restarting_all(pod: &Pod, state: &PodState) -> bool {
    let mut have_run =
        members(pod, state).filter(|member| member.is_sized() && member.slot.current.is_some()).peekable();
    state.kill_at.is_none() && have_run.peek().is_some() && have_run.all(|member| member.is_of_past_round())
}

/// The first rule that covers how a container exited.
fn matching_rule<'a>(spec: &'a Container, slot: &Slot) -> Option<&'a RestartRule> {
    let code = slot.exit()?.exit_code;
    let covers = |rule: &&RestartRule| rule.exit_codes.values.contains(&code) == (rule.exit_codes.operator == "In");
    spec.restart_policy_rules.iter().find(covers)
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
        let by_policy = match self.policy() {
            RestartPolicy::Always => true,
            RestartPolicy::OnFailure => exit.exit_code != 0 || matches!(instance.health, Health::Failed { .. }),
            RestartPolicy::Never => false,
        };
        let by_rule = matching_rule(self.spec, self.slot).is_some() || self.is_of_past_round();
        self.state.kill_at.is_none() && (by_policy || by_rule || instance.superseded)
    }

    /// Whether it has resources of its own, as all but ephemeral containers do.
    pub fn is_sized(&self) -> bool {
        self.role != Role::Ephemeral
    }

    /// Whether its latest run came before a restart of all containers, which spares ephemeral ones.
    pub fn is_of_past_round(&self) -> bool {
        self.role != Role::Ephemeral && self.slot.current.as_ref().is_some_and(|run| run.memo.round < self.round)
    }

    /// Whether it runs with other resources than it has been allocated.
    pub fn is_resized(&self) -> bool {
        self.is_sized() && self.slot.running().is_some_and(|run| run.memo.resources != self.spec.resources)
    }

    /// Why its run has to give way to a new one, if its spec has changed in a way that needs that.
    pub fn outdated(&self) -> Option<&'static str> {
        let run = self.slot.running().filter(|_| self.role != Role::Init)?;
        let differs = |name: &str| {
            ["requests", "limits"].iter().any(|list| run.memo.resources[list][name] != self.spec.resources[list][name])
        };
        let mut restarting = self.spec.resize_policy.iter().filter(|it| it.restart_policy == "RestartContainer");
        if run.memo.image != self.spec.image {
            Some("definition changed, will be restarted")
        } else {
            restarting.any(|policy| differs(&policy.resource_name)).then_some("resize requires restart")
        }
    }

    /// Its exit code, if it has exited for good.
    fn final_exit(&self) -> Option<i32> {
        self.slot.exit().filter(|_| !self.restarts()).map(|exit| exit.exit_code)
    }

    /// Its latest run, if that was in the present sandbox and round.
    fn in_sandbox(&self) -> Option<&'a Instance> {
        let here = |instance: &&Instance| matches!(&self.state.sandbox, Sandbox::Ready(id) if *id == instance.sandbox);
        self.slot.current.as_ref().filter(here).filter(|_| !self.is_of_past_round())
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
        if fresh_start || instance.superseded || self.is_of_past_round() { 0 } else { instance.memo.crashes }
    }

    /// Why it last failed to start, unless that was with another image.
    pub fn setback(&self) -> Option<&'a Setback> {
        self.slot.setback.as_ref().filter(|setback| setback.image == self.spec.image)
    }

    /// When its crash back-off ends, if it has one.
    pub fn backs_off_until(&self) -> Option<Timestamp> {
        let finished = self.slot.exit()?.finished_at?;
        (self.restarts() && self.crashes() > 0).then(|| after(finished, self.back_off()))
    }

    pub fn back_off(&self) -> Duration {
        self.state.crash_back_off.after(self.crashes())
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
        } else if due
            && member.spec.lifecycle.pre_stop.is_some()
            && member.slot.running().is_some_and(|run| !run.warned)
        {
            plan.actions.push(Action::Warn { index: member.index, kill_at });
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
    let mut held = resize(pod, state, now, plan) | awaits_next_round(pod, state, now, plan);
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

/// Plans a resize, and says whether starts must wait for it: a container cannot have more than its pod.
fn resize(pod: &Pod, state: &PodState, now: Timestamp, plan: &mut Plan) -> bool {
    let resize = &state.resize;
    if !resize.due && !members(pod, state).any(|member| member.is_resized()) {
        return false;
    }
    // Those that restart for it go first, so that the pod can shrink.
    let leaving = members(pod, state).any(|member| member.is_resized() && member.outdated().is_some());
    let retry_at = resize.failure.as_ref().map_or(now, |(_, time)| *time);
    if !resize.under_way && !leaving && plan.reached(retry_at, now) {
        plan.actions.push(Action::Resize);
    }
    resize.failure.is_none()
}

/// Whether a restart of all containers has yet to clear the way.
fn awaits_next_round(pod: &Pod, state: &PodState, now: Timestamp, plan: &mut Plan) -> bool {
    if !is_restarting_all(pod, state) {
        return false;
    }
    let slots = members(pod, state).filter(Member::is_sized).map(|member| member.slot);
    let last_exit = slots.clone().filter_map(|slot| slot.exit()?.finished_at).max().filter(|_| round(pod, state) > 1);
    slots.clone().any(|slot| slot.running().is_some() || slot.operation.is_some())
        || last_exit.is_some_and(|time| !plan.reached(after(time, ROUND_PAUSE), now))
}

fn stop_if_unfit(member: &Member, instance: &Instance, now: Timestamp) -> Option<Action> {
    let (why, grace_seconds) = match &instance.health {
        _ if member.is_of_past_round() => (format!("Stopping container {} to restart all", member.spec.name), Some(0)),
        Health::Failed { why, grace_seconds } => (why.clone(), *grace_seconds),
        _ => (format!("Container {} {}", member.spec.name, member.outdated()?), None),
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
        let crashes = if member.restarts() && !member.is_of_past_round() { member.crashes() + 1 } else { 0 };
        plan.actions.push(Action::Start { index: member.index, crashes });
    }
}

/// Adds without overflow, since a spec may hold any number of seconds.
pub fn after(time: Timestamp, wait: Duration) -> Timestamp {
    time.checked_add(wait).unwrap_or(Timestamp::MAX)
}
