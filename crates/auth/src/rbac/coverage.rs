//! Whether some rules grant everything that others do, so that nobody hands out more than they hold.
//!
//! A rule stands for the product of its lists, which can be vast. So each list is split into the classes of values that
//! the same held rules match, and each class is followed up once.

use std::collections::{BTreeMap, BTreeSet};

use super::Rule;

const MAX_GAPS: usize = 100;

/// One list of a wanted rule.
struct Axis<'a> {
    label: &'static str,
    values: &'a [String],
    matches: fn(&Rule, &str) -> bool,
}

/// Describes the parts of `wanted` that `held` lacks.
pub fn gaps(held: &[&Rule], wanted: &[Rule]) -> Vec<String> {
    let mut found = BTreeSet::new();
    let unnamed: Vec<_> = held.iter().copied().filter(|rule| rule.resource_names.is_empty()).collect();
    for rule in wanted {
        let verbs = || Axis { label: "Verbs", values: &rule.verbs, matches: Rule::has_verb };
        let paths = Axis { label: "NonResourceURLs", values: &rule.paths, matches: Rule::has_path };
        search(held, &[paths, verbs()], &mut Vec::new(), &mut found);

        let groups = Axis { label: "APIGroups", values: &rule.api_groups, matches: Rule::has_group };
        let resources = Axis { label: "Resources", values: &rule.resources, matches: has_resource };
        let names = Axis { label: "ResourceNames", values: &rule.resource_names, matches: Rule::has_name };
        if names.values.is_empty() {
            search(&unnamed, &[groups, resources, verbs()], &mut Vec::new(), &mut found);
        } else {
            search(held, &[groups, resources, names, verbs()], &mut Vec::new(), &mut found);
        }
    }
    found.into_iter().collect()
}

fn has_resource(rule: &Rule, wanted: &str) -> bool {
    rule.has_resource(wanted, "")
        || wanted.split_once('/').is_some_and(|(parent, child)| !child.is_empty() && rule.has_resource(parent, child))
}

/// `held` are the rules that match all that is `chosen` so far.
fn search<'a>(
    held: &[&Rule],
    axes: &[Axis<'a>],
    chosen: &mut Vec<(&'static str, Vec<&'a str>)>,
    found: &mut BTreeSet<String>,
) {
    if found.len() >= MAX_GAPS {
        return;
    }
    let Some((axis, rest)) = axes.split_first() else {
        if held.is_empty() {
            found.insert(describe(chosen));
        }
        return;
    };
    let mut classes: BTreeMap<Vec<usize>, Vec<&str>> = BTreeMap::new();
    for value in axis.values {
        let matching = (0..held.len()).filter(|&index| (axis.matches)(held[index], value));
        classes.entry(matching.collect()).or_default().push(value);
    }
    for (matching, values) in classes {
        chosen.push((axis.label, values));
        search(&matching.into_iter().map(|index| held[index]).collect::<Vec<_>>(), rest, chosen, found);
        chosen.pop();
    }
}

fn describe(chosen: &[(&str, Vec<&str>)]) -> String {
    let list = |(label, values): &(&str, Vec<&str>)| {
        let quoted: Vec<_> = values.iter().take(MAX_GAPS).map(|value| format!("{value:?}")).collect();
        format!("{label}:[{}]", quoted.join(" "))
    };
    format!("{{{}}}", chosen.iter().map(list).collect::<Vec<_>>().join(", "))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Verbs, resources and names in the core group.
    fn rule(verbs: &str, resources: &str, names: &str) -> Rule {
        let [verbs, resources, resource_names] =
            [verbs, resources, names].map(|list| list.split_whitespace().map(str::to_owned).collect());
        Rule { verbs, api_groups: vec![String::new()], resources, resource_names, paths: Vec::new() }
    }

    fn path(path: &str) -> Rule {
        Rule { verbs: vec!["get".into()], paths: vec![path.into()], ..Rule::default() }
    }

    #[test]
    fn every_combination_must_be_held() {
        let held = [
            rule("get", "pods secrets", ""),
            rule("list", "pods", ""),
            rule("*", "configmaps", "a b"),
            rule("get", "*/scale", ""),
            path("/api/*"),
        ];
        let held: Vec<_> = held.iter().collect();
        #[rustfmt::skip]
        let cases = [
            ("rules add up",                rule("get list", "pods", "x"),       true),
            ("but do not multiply",         rule("list", "secrets", ""),         false),
            ("a wildcard needs a wildcard", rule("*", "pods", ""),               false),
            ("some of the names",           rule("*", "configmaps", "a"),        true),
            ("names are not all",           rule("get", "configmaps", ""),       false),
            ("a subresource of anything",   rule("get", "jobs/scale */scale", ""), true),
            ("another subresource",         rule("get", "pods/log", ""),         false),
            ("below a prefix",              path("/api/v1/*"),                   true),
            ("above it",                    path("/*"),                          false),
        ];
        for (case, wanted, covered) in cases {
            assert_eq!(gaps(&held, &[wanted]).is_empty(), covered, "{case}");
        }
        let gap = r#"{APIGroups:[""], Resources:["secrets"], Verbs:["list"]}"#;
        assert_eq!(gaps(&held, &[rule("get list", "pods secrets", "")]), [gap]);
    }

    #[test]
    fn a_vast_product_is_not_spelled_out() {
        let many: String = (0..5000).map(|n| format!("w{n} ")).collect();
        let wanted = [rule(&many, &many, &many)];
        assert!(gaps(&[&rule("*", "*", "")], &wanted).is_empty());
        assert_eq!(gaps(&[&rule("*", "w1", "")], &wanted).len(), 1);
    }
}
