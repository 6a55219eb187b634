//! Histograms, and Prometheus' text format.

use std::fmt::{Display, Write};

/// Counts of observations, by the first of some fixed bounds that they do not exceed.
#[derive(Clone)]
pub struct Histogram {
    bounds: &'static [f64],
    /// One more than there are bounds.
    counts: Vec<u64>,
    sum: f64,
}

impl Histogram {
    /// A histogram with these upper bounds, in ascending order.
    pub fn new(bounds: &'static [f64]) -> Self {
        Self { bounds, counts: vec![0; bounds.len() + 1], sum: 0.0 }
    }

    /// Counts one value.
    pub fn observe(&mut self, value: f64) {
        self.counts[self.bounds.partition_point(|bound| *bound < value)] += 1;
        self.sum += value;
    }

    /// Adds the observations of a histogram with the same bounds.
    pub fn absorb(&mut self, other: &Self) {
        self.counts.iter_mut().zip(&other.counts).for_each(|(own, other)| *own += other);
        self.sum += other.sum;
    }

    /// How many values it has counted.
    pub fn count(&self) -> u64 {
        self.counts.iter().sum()
    }
}

/// A response in the making. Samples belong to the family that was named last.
#[derive(Default)]
pub struct Page {
    text: String,
    family: &'static str,
}

impl Page {
    /// Begins a family. `kind` is `counter`, `gauge` or `histogram`.
    pub fn family(&mut self, name: &'static str, kind: &str, help: &str) {
        self.family = name;
        self.text += &format!("# HELP {name} {help}\n# TYPE {name} {kind}\n");
    }

    /// Writes one series of a counter or a gauge.
    pub fn sample(&mut self, labels: &[(&str, &str)], value: impl Display) {
        self.line("", labels, &value);
    }

    /// Writes nothing for a histogram with no observations.
    pub fn histogram(&mut self, labels: &[(&str, &str)], histogram: &Histogram) {
        if histogram.count() == 0 {
            return;
        }
        let mut total = 0;
        for (bound, count) in histogram.bounds.iter().chain([&f64::INFINITY]).zip(&histogram.counts) {
            total += count;
            self.line("_bucket", &[labels, &[("le", &spell(*bound))]].concat(), &total);
        }
        self.line("_sum", labels, &histogram.sum);
        self.line("_count", labels, &total);
    }

    /// Label values are our own names, which need no escaping.
    fn line(&mut self, suffix: &str, labels: &[(&str, &str)], value: &dyn Display) {
        self.text.extend([self.family, suffix]);
        for (i, (name, value)) in labels.iter().enumerate() {
            self.text.extend([if i == 0 { "{" } else { "," }, name, "=\"", value, "\""]);
        }
        writeln!(self.text, "{} {value}", if labels.is_empty() { "" } else { "}" }).ok();
    }
}

impl From<Page> for String {
    fn from(page: Page) -> Self {
        page.text
    }
}

/// A bound as Go prints it. Queries match `le` as a string.
fn spell(bound: f64) -> String {
    match format!("{bound:e}").split_once('e') {
        None => "+Inf".to_owned(),
        Some((digits, exponent)) if bound >= 1e6 => format!("{digits}e+{exponent:0>2}"),
        Some((digits, exponent)) if 0.0 < bound && bound < 1e-4 => format!("{digits}e-{:0>2}", &exponent[1..]),
        Some(_) => bound.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_add_up_and_include_their_bound() {
        let (mut histogram, mut page) = (Histogram::new(&[0.5, 1.05e6]), Page::default());
        [0.5, 1.0, 2e6].into_iter().for_each(|value| histogram.observe(value));
        page.family("size", "histogram", "Sizes.");
        page.histogram(&[], &histogram);
        let expected = [
            "# HELP size Sizes.",
            "# TYPE size histogram",
            r#"size_bucket{le="0.5"} 1"#,
            r#"size_bucket{le="1.05e+06"} 2"#,
            r#"size_bucket{le="+Inf"} 3"#,
            "size_sum 2000001.5",
            "size_count 3",
        ];
        assert_eq!(String::from(page).lines().collect::<Vec<_>>(), expected);
    }
}
