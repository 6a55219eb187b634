//! How many replicas would bring one metric to its target.

use super::pods::Standing;
use super::view::{Behavior, Rules};

const DEFAULT_TOLERANCE: f64 = 0.1;

/// The present size, and how far a metric may stray from its target before that changes.
#[derive(Clone, Copy)]
pub struct Sizer {
    pub current: i64,
    below: f64,
    above: f64,
}

/// What the average over pods should be.
#[derive(Clone, Copy)]
pub enum Goal {
    PercentOfRequests(i64),
    MilliPerPod(i64),
}

/// A pod's standing, and its request if the goal is a percentage.
pub type Member = (Standing, i64);

/// The outcome for a metric that each pod has.
#[derive(Debug, PartialEq, Eq)]
pub struct Average {
    pub replicas: i64,
    pub milli_per_pod: i64,
    /// The average in the goal's unit.
    pub level: i64,
}

impl Sizer {
    pub fn new(current: i64, behavior: Option<&Behavior>) -> Self {
        let tolerance = |rules: Option<&Rules>| {
            rules.and_then(|rules| rules.tolerance).map_or(DEFAULT_TOLERANCE, |it| it.milli_value() as f64 / 1000.0)
        };
        let (below, above) = (tolerance(behavior.map(|it| &it.scale_down)), tolerance(behavior.map(|it| &it.scale_up)));
        Self { current, below, above }
    }

    fn tolerates(self, ratio: f64) -> bool {
        (1.0 - self.below..=1.0 + self.above).contains(&ratio)
    }

    /// For a metric that each pod has. Pods without a figure are assumed to speak against the change.
    pub fn average(self, members: &[Member], goal: Goal) -> Result<Average, String> {
        let figure = |&(standing, request): &Member| match standing {
            Standing::Measured(milli) => Some((milli, request)),
            _ => None,
        };
        let mut figures: Vec<_> = members.iter().filter_map(figure).collect();
        let measured = figures.len();
        if measured == 0 {
            return Err("did not receive metrics for targeted pods (pods might be unready)".to_owned());
        }
        let (milli_per_pod, level) = (Goal::MilliPerPod(1).level(&figures)?, goal.level(&figures)?);
        let ratio = goal.ratio(level);
        figures.extend(members.iter().filter_map(|&(standing, request)| match standing {
            Standing::Unmeasured | Standing::Unready if ratio > 1.0 => Some((0, request)),
            Standing::Unmeasured if ratio < 1.0 => Some((goal.busy(request), request)),
            _ => None,
        }));
        let cautious = goal.ratio(goal.level(&figures)?);
        let wanted = (cautious * figures.len() as f64).ceil() as i64;
        let contradicts = (cautious > 1.0) != (ratio > 1.0) || (cautious > 1.0) != (wanted > self.current);
        let stays = self.tolerates(cautious) || (figures.len() > measured && contradicts);
        Ok(Average { replicas: if stays { self.current } else { wanted }, milli_per_pod, level })
    }

    /// For a metric of something else, which falls as ready pods are added.
    pub fn value(self, milli: i64, target_milli: i64, ready_pods: usize) -> i64 {
        match milli as f64 / target_milli as f64 {
            ratio if self.current == 0 => ratio.ceil() as i64,
            ratio if self.tolerates(ratio) => self.current,
            ratio => (ratio * ready_pods as f64).ceil() as i64,
        }
    }

    /// For a metric of something else, of which each pod should take a share.
    pub fn share(self, milli: i64, target_milli: i64, running: i64) -> i64 {
        let shares = milli as f64 / target_milli as f64;
        if self.tolerates(shares / running as f64) { running } else { shares.ceil() as i64 }
    }
}

impl Goal {
    fn level(self, figures: &[(i64, i64)]) -> Result<i64, String> {
        let used: i128 = figures.iter().map(|figure| i128::from(figure.0)).sum();
        let level = match self {
            Self::PercentOfRequests(_) => (used * 100).checked_div(figures.iter().map(|it| i128::from(it.1)).sum()),
            Self::MilliPerPod(_) => used.checked_div(figures.len() as i128),
        };
        let level = level.ok_or("the pods request none of the resource")?;
        Ok(level.try_into().unwrap_or(i64::MAX))
    }

    fn ratio(self, level: i64) -> f64 {
        let (Self::PercentOfRequests(target) | Self::MilliPerPod(target)) = self;
        level as f64 / target as f64
    }

    /// What a fully used pod would show.
    fn busy(self, request: i64) -> i64 {
        match self {
            Self::PercentOfRequests(percent) => request.saturating_mul(percent.max(100)) / 100,
            Self::MilliPerPod(milli) => milli,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Standing::{Measured, Unmeasured, Unready};
    use super::*;

    #[test]
    fn an_average_is_brought_to_its_goal() {
        #[rustfmt::skip]
        let cases = [
            ("twice the goal doubles",            vec![Measured(1000), Measured(1000)],                     4),
            ("half of it halves",                 vec![Measured(250), Measured(250)],                       1),
            ("near it nothing changes",           vec![Measured(540), Measured(540)],                       2),
            ("starting pods count as idle",       vec![Measured(900), Unready],                             2),
            ("but not against a large excess",    vec![Measured(2000), Unready],                            4),
            ("nor at all when scaling down",      vec![Measured(100), Measured(100), Unready],              1),
            ("unmeasured pods count as busy",     vec![Measured(0), Measured(0), Measured(0), Unmeasured],  2),
            ("which never turns down into up",    vec![Measured(400), Unmeasured],                          2),
        ];
        for (rule, pods, expected) in cases {
            let members: Vec<_> = pods.iter().map(|standing| (*standing, 1000)).collect();
            let average = Sizer::new(pods.len() as i64, None).average(&members, Goal::PercentOfRequests(50));
            assert_eq!(average.unwrap().replicas, expected, "{rule}");
        }
        assert!(Sizer::new(1, None).average(&[(Unready, 1)], Goal::MilliPerPod(1)).is_err());
        assert!(Sizer::new(1, None).average(&[(Measured(1), 0)], Goal::PercentOfRequests(1)).is_err());
    }

    #[test]
    fn outside_metrics_scale_by_ratio_or_by_share() {
        let (three, none) = (Sizer::new(3, None), Sizer::new(0, None));
        assert_eq!([three.value(200, 100, 2), three.value(105, 100, 2), none.value(250, 100, 0)], [4, 3, 3]);
        assert_eq!([three.share(1000, 100, 3), three.share(310, 100, 3), none.share(0, 100, 0)], [10, 3, 0]);
    }
}
