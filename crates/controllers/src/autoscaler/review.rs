//! One pass over one autoscaler: reads the scale and the metrics, scales, and says what it did.

use jiff::Timestamp;
use keelson_client::{Api, ListOptions, Resource};
use keelson_primitives::{JsonExt, Labels, Selector};
use keelson_reconcile::ObjectRef;
use serde_json::{Value, json};

use super::pace::{History, Why};
use super::proposal::{Assessor, Proposal};
use super::replicas::Sizer;
use super::sources::Sources;
use super::view::{Autoscaler, Status};
use super::{Autoscalers, Memory};
use crate::condition::{Condition, Truth};
use crate::kind_lookup;

const ABLE: &str = "AbleToScale";
const ACTIVE: &str = "ScalingActive";
const LIMITED: &str = "ScalingLimited";

/// Returns the autoscaler's new status.
pub async fn run(controller: &Autoscalers, autoscaler: &Autoscaler) -> Status {
    let mut review = Review { controller, autoscaler, status: autoscaler.status.clone(), now: Timestamp::now() };
    review.status.observed_generation = Some(autoscaler.metadata.generation).filter(|generation| *generation > 0);
    if let Err(Fault { condition, reason, message }) = review.scale().await {
        review.warn(&reason, &message);
        review.set(condition, Truth::False, &reason, message);
    }
    review.status
}

struct Review<'a> {
    controller: &'a Autoscalers,
    autoscaler: &'a Autoscaler,
    status: Status,
    now: Timestamp,
}

/// Ends a review, and makes a condition false.
struct Fault {
    condition: &'static str,
    reason: String,
    message: String,
}

fn fault(condition: &'static str, reason: &str, message: impl ToString) -> Fault {
    Fault { condition, reason: reason.to_owned(), message: message.to_string() }
}

impl Review<'_> {
    async fn scale(&mut self) -> Result<(), Fault> {
        let spec = &self.autoscaler.spec;
        let (api, mut scale) = self.read_scale().await.map_err(|why| {
            fault(
                ABLE,
                "FailedGetScale",
                format!("the HPA controller was unable to get the target's current scale: {why}"),
            )
        })?;
        self.set(
            ABLE,
            Truth::True,
            "SucceededGetScale",
            "the HPA controller was able to get the target's current scale",
        );
        let current = scale.int_at("spec.replicas");
        self.status.current_replicas = current;
        self.remember(|_| ());

        let (desired, why) = if current == 0 && spec.min_replicas != 0 {
            let message = "scaling is disabled since the replica count of the target is zero";
            self.set(ACTIVE, Truth::False, "ScalingDisabled", message);
            (0, String::new())
        } else if current > spec.max_replicas {
            (spec.max_replicas, "Current number of replicas above Spec.MaxReplicas".to_owned())
        } else if current < spec.min_replicas {
            (spec.min_replicas, "Current number of replicas below Spec.MinReplicas".to_owned())
        } else {
            self.follow_metrics(&scale).await?
        };
        if desired != current {
            scale.set_at("spec.replicas", desired);
            api.replace(spec.scale_target_ref.str_at("name"), &scale).await.map_err(|why| {
                fault(
                    ABLE,
                    "FailedUpdateScale",
                    format!("the HPA controller was unable to update the target scale: {why}"),
                )
            })?;
            let message = format!("the HPA controller was able to update the target scale to {desired}");
            self.set(ABLE, Truth::True, "SucceededRescale", message);
            let message = format!("New size: {desired}; reason: {why}");
            self.controller.recorder.normal(ObjectRef::of(self.autoscaler), "SuccessfulRescale", message);
            self.remember(|memory| memory.history.record_change(desired - current, self.now));
            self.status.last_scale_time = Timestamp::from_second(self.now.as_second()).ok();
        }
        self.status.desired_replicas = desired;
        Ok(())
    }

    async fn read_scale(&self) -> Result<(Api, Value), String> {
        let (client, target) = (&self.controller.client, &self.autoscaler.spec.scale_target_ref);
        let resource = kind_lookup::scalable(client, target.str_at("apiVersion"), target.str_at("kind")).await;
        let resource = resource.map_err(|error| error.to_string())??;
        let api = client.api(&resource, &self.autoscaler.metadata.namespace).subresource("scale");
        let scale = api.get(target.str_at("name")).await.and_then(|reply| reply.json());
        Ok((api, scale.map_err(|error| error.to_string())?))
    }

    /// The size to go to now, and why.
    async fn follow_metrics(&mut self, scale: &Value) -> Result<(i64, String), Fault> {
        let (spec, current) = (&self.autoscaler.spec, self.status.current_replicas);
        let Proposal { replicas, subject, .. } = self.largest_proposal(scale).await?;
        let message = format!("the HPA was able to successfully calculate a replica count from {subject}");
        self.set(ACTIVE, Truth::True, "ValidMetricFound", message);

        let paced = self.remember(|memory| memory.history.pace(spec, current, replicas, self.now));
        let ready: Why = ("ReadyForNewScale", "recommended size matches current size");
        let (reason, message) = paced.stabilized.unwrap_or(ready);
        self.set(ABLE, Truth::True, reason, message);
        match paced.limited {
            Some((reason, message)) => self.set(LIMITED, Truth::True, reason, message),
            None => self.set(
                LIMITED,
                Truth::False,
                "DesiredWithinRange",
                "the desired count is within the acceptable range",
            ),
        }
        let why =
            if replicas > current { format!("{subject} above target") } else { "All metrics below target".into() };
        Ok((paced.replicas, why))
    }

    /// A metric that cannot be read does not keep the others from scaling up, but it might object to scaling down.
    async fn largest_proposal(&mut self, scale: &Value) -> Result<Proposal, Fault> {
        let (Autoscaler { metadata, spec, .. }, selector) = (self.autoscaler, scale.str_at("status.selector"));
        let pods = self.pods(selector).await?;
        let assessor = Assessor {
            sources: Sources { client: &self.controller.client, namespace: &metadata.namespace, selector },
            pods: pods.items_at("items"),
            sizer: Sizer::new(self.status.current_replicas, spec.behavior.as_ref()),
            running: scale.int_at("status.replicas"),
            now: self.now,
        };
        let (mut proposals, mut faults, mut statuses) = (Vec::new(), Vec::new(), Vec::new());
        for metric in &spec.metrics {
            match assessor.propose(metric).await {
                Ok(proposal) => {
                    statuses.push(proposal.status.clone());
                    proposals.push(proposal);
                }
                Err(why) => {
                    // Statuses pair with metrics by position.
                    statuses.push(json!({"type": ""}));
                    let message = format!("the HPA was unable to compute the replica count: {why}");
                    faults.push(fault(ACTIVE, &format!("FailedGet{}Metric", metric.str_at("type")), message));
                }
            }
        }
        self.status.current_metrics = Some(statuses);
        let largest = proposals.into_iter().max_by_key(|proposal| proposal.replicas);
        let largest = largest.filter(|largest| faults.is_empty() || largest.replicas >= assessor.sizer.current);
        let mut faults = faults.into_iter();
        let outcome = largest.ok_or_else(|| faults.next().unwrap_or(fault(ACTIVE, "NoMetrics", "there is no metric")));
        faults.for_each(|fault| self.warn(&fault.reason, &fault.message));
        outcome
    }

    /// Lists the target's pods, none of which another autoscaler may have.
    async fn pods(&self, selector: &str) -> Result<Value, Fault> {
        let namespace = &self.autoscaler.metadata.namespace;
        if selector.is_empty() {
            return Err(fault(ACTIVE, "InvalidSelector", "the HPA target's scale is missing a selector"));
        }
        let parsed = Selector::parse(selector).map_err(|why| fault(ACTIVE, "InvalidSelector", why))?;
        self.remember(|memory| memory.selector = Some(parsed));
        let options = ListOptions { label_selector: selector.to_owned(), ..ListOptions::default() };
        let list = self.controller.client.api(&Resource::PODS, namespace).list(&options).await;
        let list: Value = list.and_then(|reply| reply.json()).map_err(|why| fault(ACTIVE, "FailedGetPods", why))?;

        let labels: Vec<_> =
            list.items_at("items").iter().map(|pod| Labels::from_json(pod.at("metadata.labels"))).collect();
        let (mut rivals, memories) =
            (self.controller.autoscalers.in_namespace(namespace), self.controller.memories.lock());
        rivals.retain(|other| {
            let selector = memories.get(&other.metadata.uid).and_then(|memory| memory.selector.as_ref());
            selector.is_some_and(|selector| labels.iter().any(|labels| selector.matches(labels)))
        });
        if rivals.len() > 1 {
            let mut names: Vec<_> = rivals.iter().map(|rival| rival.metadata.key().to_string()).collect();
            names.sort();
            let message = format!("pods by selector {selector} are controlled by multiple HPAs: [{}]", names.join(" "));
            return Err(fault(ACTIVE, "AmbiguousSelector", message));
        }
        Ok(list)
    }

    fn remember<T>(&self, work: impl FnOnce(&mut Memory) -> T) -> T {
        let new = || Memory { history: History::new(self.status.current_replicas, self.now), selector: None };
        work(self.controller.memories.lock().entry(self.autoscaler.metadata.uid.clone()).or_insert_with(new))
    }

    fn set(&mut self, condition: &str, truth: Truth, reason: &str, message: impl Into<String>) {
        self.status.conditions.set(Condition::new(condition, truth, reason, message, self.now));
    }

    fn warn(&self, reason: &str, message: &str) {
        self.controller.recorder.warning(ObjectRef::of(self.autoscaler), reason, message);
    }
}
