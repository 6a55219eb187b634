//! Decides what a DaemonSet wants on one node, apart from all others.

use std::sync::Arc;
use std::time::Duration;

use compact_str::CompactString;
use jiff::Timestamp;
use keelson_client::Result;
use keelson_primitives::JsonExt;
use keelson_reconcile::views::{NodeView, PodPhase, PodView};
use keelson_rules::{PodNeeds, TaintEffect};

use super::pod::{self, GENERATION_LABEL};
use super::view::{DaemonSet, Replacement};
use crate::availability::Availability;
use crate::history::{History, REVISION_LABEL};

/// Whether a daemon belongs on a node.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Welcome {
    #[default]
    Never,
    /// A taint keeps new pods off, but not those that are there.
    Stay,
    Run,
}

/// What one node adds to a set's counts.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Standing {
    pub desired: bool,
    pub scheduled: bool,
    pub misscheduled: bool,
    pub ready: bool,
    pub available: bool,
    pub updated: bool,
    /// Whether the node uses up some of `maxUnavailable` or `maxSurge`.
    pub disrupted: bool,
}

/// What to do on one node.
#[derive(Debug, Default)]
pub struct Verdict {
    pub standing: Standing,
    pub create: bool,
    pub delete: Vec<Arc<PodView>>,
    /// To be deleted when the node's back-off allows.
    pub failed: Vec<Arc<PodView>>,
    /// An available pod to be replaced when the budget allows.
    pub outdated: Option<Arc<PodView>>,
    /// How long until a pod becomes available.
    pub wait: Option<Duration>,
}

/// What is needed of a set and its history to judge nodes.
pub struct Rules {
    needs: PodNeeds,
    only_node: CompactString,
    replacement: Replacement,
    min_ready_seconds: i32,
    /// The hash of each revision, and whether it records the present template.
    hashes: Vec<(CompactString, bool)>,
    generation: Option<CompactString>,
}

impl Rules {
    pub fn new(set: &DaemonSet, history: &History) -> Result<Self> {
        let pod = pod::prototype(set, "")?;
        let revisions = [&history.latest].into_iter().chain(&history.earlier);
        Ok(Self {
            needs: serde_json::from_str(&pod.at("spec").to_string())?,
            only_node: pod.str_at("spec.nodeName").into(),
            replacement: set.replacement(),
            min_ready_seconds: set.spec.min_ready_seconds,
            hashes: revisions.map(|it| (pod::hash_of(it).into(), it.records(&set.spec.template))).collect(),
            generation: set.template_generation().map(Into::into),
        })
    }

    pub fn welcome(&self, node: &NodeView) -> Welcome {
        let name = &node.meta.name;
        let repelled = |effect| self.needs.untolerated(&node.spec.taints, &[effect]).next().is_some();
        let named = self.only_node.is_empty() || self.only_node == name;
        if !named || !self.needs.matches_node(name, &node.meta.labels) || repelled(TaintEffect::NoExecute) {
            Welcome::Never
        } else if repelled(TaintEffect::NoSchedule) {
            Welcome::Stay
        } else {
            Welcome::Run
        }
    }

    /// The generation decides for a pod whose revision was deleted, or was hashed by another implementation.
    fn is_updated(&self, pod: &PodView) -> bool {
        let labels = &pod.meta.labels;
        match self.hashes.iter().find(|(hash, _)| labels.get(REVISION_LABEL) == Some(hash)) {
            Some((_, updated)) => *updated,
            None => self.generation.is_some() && labels.get(GENERATION_LABEL) == self.generation.as_deref(),
        }
    }

    /// Judges the set's `pods` on a node, which is `None` if it does not exist.
    pub fn judge(&self, node: Option<&NodeView>, mut pods: Vec<Arc<PodView>>, now: Timestamp) -> Verdict {
        pods.retain(|pod| !(pod.is_finished() && pod.meta.is_terminating()));
        pods.sort_by_key(|pod| (pod.node_name.is_empty(), pod.meta.created, pod.meta.name.clone()));
        let staying = pods.iter().filter(|pod| !pod.meta.is_terminating()).cloned();
        let Some(node) = node else {
            // The pod garbage collector takes those that were bound.
            return Verdict { delete: staying.filter(|pod| pod.node_name.is_empty()).collect(), ..Verdict::default() };
        };
        let (welcome, availability) =
            (self.welcome(node), Availability { min_ready_seconds: self.min_ready_seconds, now });
        let counted = pods.first().filter(|_| welcome == Welcome::Run);
        let standing = Standing {
            desired: welcome == Welcome::Run,
            scheduled: counted.is_some(),
            misscheduled: counted.is_none() && !pods.is_empty(),
            ready: counted.is_some_and(|pod| pod.is_ready()),
            available: counted.is_some_and(|pod| availability.holds(pod)),
            updated: counted.is_some_and(|pod| self.is_updated(pod)),
            disrupted: false,
        };
        if welcome == Welcome::Never {
            return Verdict { standing, delete: staying.collect(), ..Verdict::default() };
        }
        let wait = pods.iter().filter_map(|pod| availability.wait(pod)).min();
        let mut verdict = Verdict { standing, wait, ..Verdict::default() };
        let mut running = Vec::new();
        for pod in staying {
            match pod.phase {
                PodPhase::Failed => verdict.failed.push(pod),
                PodPhase::Succeeded => verdict.delete.push(pod),
                _ => running.push(pod),
            }
        }
        if self.replacement == Replacement::Surge {
            self.keep_two(running, availability, &mut verdict);
        } else {
            verdict.create = standing.desired && pods.is_empty();
            self.keep_one(running, availability, &mut verdict);
        }
        verdict
    }

    fn keep_one(&self, running: Vec<Arc<PodView>>, availability: Availability, verdict: &mut Verdict) {
        let mut running = running.into_iter();
        let oldest = running.next();
        verdict.delete.extend(running);
        let available = oldest.as_ref().is_some_and(|pod| availability.holds(pod));
        verdict.standing.disrupted = verdict.standing.desired && !available;
        match oldest.filter(|pod| self.replacement == Replacement::DeleteFirst && !self.is_updated(pod)) {
            Some(old) if available => verdict.outdated = Some(old),
            old => verdict.delete.extend(old),
        }
    }

    /// Keeps an old pod beside a new one for as long as only the old one serves.
    fn keep_two(&self, running: Vec<Arc<PodView>>, availability: Availability, verdict: &mut Verdict) {
        let (new, old): (Vec<_>, Vec<_>) = running.into_iter().partition(|pod| self.is_updated(pod));
        verdict.delete.extend(new.iter().skip(1).chain(old.iter().skip(1)).cloned());
        match (new.first(), old.first()) {
            (Some(new), Some(old)) => {
                verdict.standing.disrupted = !availability.holds(new);
                verdict.delete.extend((availability.holds(new) || !old.is_ready()).then(|| old.clone()));
            }
            (Some(_), None) => {}
            (None, _) if !verdict.standing.desired => {}
            // The new pod that failed holds the node's place in the budget through its back-off.
            (None, old) if !verdict.failed.is_empty() => verdict.standing.disrupted = old.is_some(),
            (None, Some(old)) if availability.holds(old) => verdict.outdated = Some(old.clone()),
            (None, _) => verdict.create = true,
        }
    }
}
