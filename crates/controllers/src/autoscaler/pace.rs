//! Slows changes of size down: stabilization windows, rate policies, and the autoscaler's bounds.

use jiff::{SignedDuration, Timestamp};

use super::view::{Rules, Selection, Spec, Unit};

const DEFAULT_DOWN_WINDOW_SECONDS: i64 = 300;
/// The API allows no longer window or period.
const MEMORY: SignedDuration = SignedDuration::from_hours(1);

/// The reason and message of a condition.
pub type Why = (&'static str, &'static str);

const STABILIZED_UP: Why = ("ScaleUpStabilized", "a recent recommendation was lower, and is applied instead");
const STABILIZED_DOWN: Why = ("ScaleDownStabilized", "a recent recommendation was higher, and is applied instead");
const TOO_MANY: Why = ("TooManyReplicas", "the desired replica count is more than the maximum replica count");
const TOO_FEW: Why = ("TooFewReplicas", "the desired replica count is less than the minimum replica count");
const UP_LIMIT: Why = ("ScaleUpLimit", "the desired replica count is increasing faster than the maximum scale rate");
const DOWN_LIMIT: Why =
    ("ScaleDownLimit", "the desired replica count is decreasing faster than the maximum scale rate");

/// What one autoscaler recommended and did lately.
pub struct History {
    recommendations: Vec<(Timestamp, i64)>,
    /// Replicas added, or removed if negative.
    changes: Vec<(Timestamp, i64)>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Paced {
    pub replicas: i64,
    pub stabilized: Option<Why>,
    pub limited: Option<Why>,
}

impl History {
    /// The present size counts as a recommendation, so that a restart of the controller scales nothing down early.
    pub fn new(current: i64, now: Timestamp) -> Self {
        Self { recommendations: vec![(now, current)], changes: Vec::new() }
    }

    pub fn record_change(&mut self, change: i64, now: Timestamp) {
        self.changes.retain(|(at, _)| now.duration_since(*at) < MEMORY);
        self.changes.push((now, change));
    }

    /// Records the recommendation `wanted`, and says how much of it to follow.
    pub fn pace(&mut self, spec: &Spec, current: i64, wanted: i64, now: Timestamp) -> Paced {
        let (up, down) = spec.behavior.as_ref().map(|it| (&it.scale_up, &it.scale_down)).unzip();
        let window = |rules: Option<&Rules>| rules.and_then(|rules| rules.stabilization_window_seconds);
        let recent = |seconds| within(&self.recommendations, seconds, now).chain([wanted]);
        let floor = recent(window(up).unwrap_or(0)).min().unwrap_or(wanted);
        let ceiling = recent(window(down).unwrap_or(DEFAULT_DOWN_WINDOW_SECONDS)).max().unwrap_or(wanted);
        let steady = if spec.behavior.is_some() { current.clamp(floor, ceiling) } else { ceiling };
        self.recommendations.retain(|(at, _)| now.duration_since(*at) < MEMORY);
        self.recommendations.push((now, wanted));

        let most = up.map_or((2 * current).max(4), |rules| self.reach(rules, current, 1, now));
        let fewest = down.map_or(0, |rules| self.reach(rules, current, -1, now));
        let most = if most < spec.max_replicas { (most, UP_LIMIT) } else { (spec.max_replicas, TOO_MANY) };
        let fewest = if fewest > spec.min_replicas { (fewest, DOWN_LIMIT) } else { (spec.min_replicas, TOO_FEW) };
        let bound = (steady > most.0).then_some(most).or((steady < fewest.0).then_some(fewest));
        let direction = if wanted >= current && spec.behavior.is_some() { STABILIZED_UP } else { STABILIZED_DOWN };
        Paced {
            replicas: bound.map_or(steady, |(replicas, _)| replicas),
            stabilized: (steady != wanted).then_some(direction),
            limited: bound.map(|(_, why)| why),
        }
    }

    /// The furthest size that `rules` allow now, upwards if `sign` is 1 and downwards if it is -1.
    fn reach(&self, rules: &Rules, current: i64, sign: i64, now: Timestamp) -> i64 {
        let steps = rules.policies.iter().map(|policy| {
            let start = current - within(&self.changes, policy.period_seconds, now).sum::<i64>();
            let step = match policy.r#type {
                Unit::Pods => policy.value,
                Unit::Percent => (start * policy.value + 99) / 100,
            };
            sign * (start - current) + step
        });
        let step = match rules.select_policy {
            Selection::Max => steps.max(),
            Selection::Min => steps.min(),
            Selection::Disabled => None,
        };
        current + sign * step.unwrap_or(0).max(0)
    }
}

fn within(entries: &[(Timestamp, i64)], seconds: i64, now: Timestamp) -> impl Iterator<Item = i64> {
    let window = SignedDuration::from_secs(seconds);
    entries.iter().filter(move |(at, _)| now.duration_since(*at) < window).map(|(_, value)| *value)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::testing::at;

    /// The sizes that follow from recommendations made at these times.
    fn sizes(behavior: Value, mut current: i64, steps: &[(i64, i64)]) -> Vec<i64> {
        let spec = serde_json::from_value(json!({"minReplicas": 1, "maxReplicas": 50, "behavior": behavior})).unwrap();
        let mut history = History::new(current, at(0));
        let step = |&(time, wanted): &(i64, i64)| {
            let replicas = history.pace(&spec, current, wanted, at(time)).replicas;
            history.record_change(replicas - current, at(time));
            current = replicas;
            replicas
        };
        steps.iter().map(step).collect()
    }

    #[test]
    fn by_default_growth_doubles_and_shrinking_waits_five_minutes() {
        assert_eq!(sizes(Value::Null, 1, &[(0, 99), (15, 99), (30, 0), (314, 0), (330, 0)]), [4, 8, 16, 32, 1]);
    }

    #[test]
    fn policies_bound_the_change_in_each_period() {
        let policies = json!([
            {"type": "Pods", "value": 4, "periodSeconds": 60}, {"type": "Percent", "value": 25, "periodSeconds": 60}]);
        let both = |select| {
            let rules = json!({"policies": policies, "selectPolicy": select, "stabilizationWindowSeconds": 0});
            json!({"scaleUp": rules, "scaleDown": rules})
        };
        assert_eq!(sizes(both("Max"), 30, &[(1, 99), (30, 99), (61, 99), (121, 99)]), [38, 38, 48, 50]);
        assert_eq!(sizes(both("Max"), 30, &[(1, 1), (30, 1), (61, 1)]), [22, 22, 16]);
        assert_eq!(sizes(both("Min"), 30, &[(1, 1), (61, 99)]), [26, 30]);
        assert_eq!(sizes(both("Disabled"), 30, &[(1, 1), (61, 99)]), [30, 30]);
    }

    #[test]
    fn a_window_for_scaling_up_follows_the_lowest_recommendation() {
        let policies = json!([{"type": "Pods", "value": 99, "periodSeconds": 15}]);
        let behavior = json!({"scaleUp": {"policies": policies, "stabilizationWindowSeconds": 60}});
        assert_eq!(sizes(behavior, 2, &[(10, 5), (40, 9), (65, 9), (75, 9)]), [2, 2, 5, 9]);
    }
}
