//! What each of an autoscaler's metrics asks for.

use jiff::Timestamp;
use keelson_primitives::{JsonExt, Quantity};
use serde_json::{Value, json};

use super::pods;
use super::replicas::{Average, Goal, Sizer};
use super::sources::{Samples, Sources, milli};

/// What all metrics of one pass are judged against.
pub struct Assessor<'a> {
    pub sources: Sources<'a>,
    pub pods: &'a [Value],
    pub sizer: Sizer,
    /// The replicas in the target's status.
    pub running: i64,
    pub now: Timestamp,
}

pub struct Proposal {
    pub replicas: i64,
    /// Names the metric in events and conditions.
    pub subject: String,
    /// Its entry in `status.currentMetrics`.
    pub status: Value,
}

impl Assessor<'_> {
    pub async fn propose(&self, metric: &Value) -> Result<Proposal, String> {
        let kind = metric.str_at("type");
        let (field, (replicas, subject, current)) = match kind {
            "Resource" => ("resource", self.resource(&metric["resource"]).await?),
            "ContainerResource" => ("containerResource", self.resource(&metric["containerResource"]).await?),
            "Pods" => ("pods", self.custom(&metric["pods"]).await?),
            "Object" => ("object", self.outside(&metric["object"]).await?),
            "External" => ("external", self.outside(&metric["external"]).await?),
            _ => return Err(format!("unknown metric source type {kind:?}")),
        };
        let mut source = metric[field].clone();
        source.remove_at("target");
        source.set_at("current", current);
        Ok(Proposal { replicas, subject, status: json!({"type": kind, field: source}) })
    }

    async fn resource(&self, source: &Value) -> Result<(i64, String, Value), String> {
        let (name, container) = (source.str_at("name"), source.str_at("container"));
        let goal = match (milli(source.at("target.averageValue")), source.i64_at("target.averageUtilization")) {
            (Some(milli), _) => Goal::MilliPerPod(milli),
            (None, Some(percent)) => Goal::PercentOfRequests(percent),
            _ => return Err("neither an average utilization target nor an average value target was set".to_owned()),
        };
        let samples = self.sources.resource(name, container).await;
        let average = samples.and_then(|samples| self.average(&samples, goal, name, container));
        let Average { replicas, milli_per_pod, level } =
            average.map_err(|why| format!("failed to get {name} utilization: {why}"))?;
        let mut subject = format!("{name} {}resource", if container.is_empty() { "" } else { "container " });
        let mut current = json!({"averageValue": Quantity::from_milli(milli_per_pod)});
        if let Goal::PercentOfRequests(_) = goal {
            subject += " utilization (percentage of request)";
            current.set_at("averageUtilization", level.min(i32::MAX.into()));
        }
        Ok((replicas, subject, current))
    }

    async fn custom(&self, source: &Value) -> Result<(i64, String, Value), String> {
        let goal = milli(source.at("target.averageValue")).ok_or("no average value target was set")?;
        let average = self.average(&self.sources.pods(&source["metric"]).await?, Goal::MilliPerPod(goal), "", "")?;
        let current = json!({"averageValue": Quantity::from_milli(average.milli_per_pod)});
        Ok((average.replicas, format!("pods metric {}", source.str_at("metric.name")), current))
    }

    fn average(&self, samples: &Samples, goal: Goal, resource: &str, container: &str) -> Result<Average, String> {
        let mut members = Vec::new();
        for pod in self.pods {
            let sample = samples.get(pod.name()).copied();
            match (pods::standing(pod, sample, resource == "cpu", self.now), goal) {
                (None, _) => {}
                (Some(standing), Goal::MilliPerPod(_)) => members.push((standing, 0)),
                (Some(standing), _) => members.push((standing, pods::request(pod, resource, container)?)),
            }
        }
        self.sizer.average(&members, goal)
    }

    /// A metric of an object, or an external one.
    async fn outside(&self, source: &Value) -> Result<(i64, String, Value), String> {
        let (metric, object) = (&source["metric"], &source["describedObject"]);
        let (owner, value) = match object {
            Value::Null => ("external", self.sources.external(metric).await?),
            _ => (object.str_at("kind"), self.sources.object(metric, object).await?),
        };
        let subject = format!("{owner} metric {}", metric.str_at("name"));
        let share = milli(source.at("target.averageValue"));
        let whole = milli(source.at("target.value"));
        match (share, whole.filter(|_| source.str_at("target.type") != "AverageValue" || share.is_none())) {
            (_, Some(target)) => {
                let ready = self.pods.iter().filter(|pod| pods::is_ready(pod)).count();
                Ok((self.sizer.value(value, target, ready), subject, json!({"value": Quantity::from_milli(value)})))
            }
            (Some(target), None) => {
                let each = Quantity::from_milli((value as f64 / self.running.max(1) as f64).ceil() as i64);
                Ok((self.sizer.share(value, target, self.running), subject, json!({"averageValue": each})))
            }
            (None, None) => Err("neither a value target nor an average value target was set".to_owned()),
        }
    }
}
