//! Selectors of very many terms, arranged so that testing an object costs no more than the object's own labels.
//!
//! A watch's filter runs on the store's one writing thread, so its cost must not be the client's to choose.

use std::collections::{HashMap, HashSet};

use keelson_primitives::{FieldSelector, Operator, Selector};
use keelson_store::{Filter, Object};

/// Up to this many values, trying each is quicker.
const MAX_PLAIN_VALUES: usize = 32;

/// All that a selector says of one key.
#[derive(Default)]
struct Rule {
    is_required: bool,
    is_forbidden: bool,
    allowed: Option<HashSet<String>>,
    denied: HashSet<String>,
    above: Option<i64>,
    below: Option<i64>,
}

impl Rule {
    fn add<'a>(&mut self, operator: Operator, mut values: impl Iterator<Item = &'a str>) {
        self.is_required |= !matches!(operator, Operator::NotEquals | Operator::NotIn | Operator::DoesNotExist);
        match operator {
            Operator::Equals | Operator::In => {
                let still = values.filter(|value| self.allowed.as_ref().is_none_or(|allowed| allowed.contains(*value)));
                self.allowed = Some(still.map(str::to_owned).collect());
            }
            Operator::NotEquals | Operator::NotIn => self.denied.extend(values.map(str::to_owned)),
            Operator::Exists => {}
            Operator::DoesNotExist => self.is_forbidden = true,
            Operator::GreaterThan => self.above = values.filter_map(|it| it.parse().ok()).chain(self.above).max(),
            Operator::LessThan => {
                self.below = values.next().and_then(|it| it.parse().ok()).into_iter().chain(self.below).min()
            }
        }
    }

    fn accepts(&self, value: &str) -> bool {
        !self.is_forbidden
            && self.allowed.as_ref().is_none_or(|allowed| allowed.contains(value))
            && !self.denied.contains(value)
            && self.above.is_none_or(|bound| value.parse().is_ok_and(|number: i64| number > bound))
            && self.below.is_none_or(|bound| value.parse().is_ok_and(|number: i64| number < bound))
    }
}

struct LabelRules {
    by_key: HashMap<String, Rule>,
    required: usize,
}

impl LabelRules {
    fn new(selector: &Selector) -> Self {
        let mut by_key = HashMap::<_, Rule>::new();
        for term in selector.requirements() {
            by_key
                .entry(term.key.to_string())
                .or_default()
                .add(term.operator, term.values.iter().map(|it| it.as_str()));
        }
        Self { required: by_key.values().filter(|rule| rule.is_required).count(), by_key }
    }

    fn accept<'a>(&self, labels: impl Iterator<Item = (&'a str, &'a str)>) -> bool {
        let mut ruled = labels.filter_map(|(key, value)| Some((self.by_key.get(key)?, value)));
        let met =
            ruled.try_fold(0, |met, (rule, value)| rule.accepts(value).then_some(met + usize::from(rule.is_required)));
        met == Some(self.required)
    }
}

/// Leaves in `fields` only the first exact value of each field, which indexes look for.
fn field_rules(fields: &mut FieldSelector) -> HashMap<String, Rule> {
    let mut rules = HashMap::<_, Rule>::new();
    fields.requirements.retain(|term| {
        let rule = rules.entry(term.field.clone()).or_default();
        let is_first_exact = !term.negated && !rule.is_required;
        rule.add(if term.negated { Operator::NotEquals } else { Operator::Equals }, [term.value.as_str()].into_iter());
        is_first_exact
    });
    rules
}

/// Rearranges a filter whose selectors are wide. It selects the same objects afterwards.
pub fn arrange(filter: &mut Filter) {
    let width = |labels: &Selector| labels.requirements().iter().map(|term| term.values.len().max(1)).sum::<usize>();
    let labels =
        filter.labels.take_if(|labels| width(labels) > MAX_PLAIN_VALUES).map(|labels| LabelRules::new(&labels));
    let fields = filter.fields.as_mut().filter(|fields| fields.requirements.len() > MAX_PLAIN_VALUES).map(field_rules);
    if labels.is_none() && fields.is_none() {
        return;
    }
    let also = filter.also.take();
    filter.also = Some(std::sync::Arc::new(move |object: &Object| {
        also.as_ref().is_none_or(|also| also(object))
            && labels.as_ref().is_none_or(|rules| rules.accept(object.labels().iter()))
            && fields.iter().flatten().all(|(field, rule)| rule.accepts(object.field(field).unwrap_or_default()))
    }));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rules_select_what_the_selector_does() {
        let forms = ["K=V", "K!=V", "K in (V,2)", "K notin (V,2)", "K", "!K", "K>1", "K>2", "K<2", "K<3"];
        let mut random = fastrand::Rng::with_seed(1);
        let mut pick = |choices: &[&'static str]| choices[random.usize(..choices.len())];
        for terms in (1..5).cycle().take(5000) {
            let mut term = |_| pick(&forms).replace('K', pick(&["a", "b"])).replace('V', pick(&["1", "3", "x"]));
            let selector = Selector::parse(&Vec::from_iter((0..terms).map(&mut term)).join(",")).unwrap();
            let labels = ["a", "b"].map(|key| (key, pick(&["", "1", "2", "3", "x"])));
            let labels = labels.into_iter().filter(|(_, value)| !value.is_empty());
            let expected = selector.matches(&serde_json::Value::from_iter(labels.clone()));
            assert_eq!(LabelRules::new(&selector).accept(labels.clone()), expected, "{selector} {labels:?}");
        }
    }
}
