//! How a history follows a template.

use serde::Deserialize;

use super::*;
use crate::source::Sourced;
use crate::stateful_set::StatefulSet;

fn set(image: &str) -> Sourced<StatefulSet> {
    let template = json!({"metadata": {"labels": {"app": "db"}}, "spec": {"containers": [{"image": image}]}});
    serde_json::from_str(&json!({"metadata": {"name": "db"}, "spec": {"template": template}}).to_string()).unwrap()
}

fn revision(image: &str, number: i64) -> Arc<Revision> {
    let (history, _) = plan::plan(&set(image), Vec::new(), &|_| None);
    Arc::new(Revision { number, ..(*history.latest).clone() })
}

#[test]
fn the_template_becomes_the_latest_revision() {
    #[rustfmt::skip]
    let cases = [
        ("the first is number 1",        vec![],                                   1, Some(Write::Create)),
        ("a change follows the highest", vec![revision("b", 7), revision("c", 2)], 8, Some(Write::Create)),
        ("a settled history stays",      vec![revision("a", 2), revision("b", 1)], 2, None),
        ("a rollback renumbers",         vec![revision("a", 1), revision("b", 2)], 3, Some(Write::Renumber)),
        ("of twins, the later serves",   vec![revision("a", 2), revision("a", 1)], 2, None),
    ];
    for (rule, owned, number, expected) in cases {
        let (history, write) = plan::plan(&set("a"), owned, &|_| None);
        assert_eq!((history.latest, write), (revision("a", number), expected), "{rule}");
    }
}

#[test]
fn a_taken_name_is_a_collision_unless_the_template_is_the_same() {
    let name = revision("a", 1).meta.name.clone();
    let taken_by = |image| plan::plan(&set("a"), Vec::new(), &|wanted| (wanted == name).then(|| revision(image, 1)));
    let (history, write) = taken_by("b");
    assert_eq!((history.collisions, write), (1, Some(Write::Create)));
    assert_ne!(history.latest.meta.name, name);
    let (history, write) = taken_by("a");
    assert_eq!((history.collisions, write, &history.latest.meta.name), (0, None, &name));
}

#[test]
fn data_is_the_patch_that_kubectl_computes() {
    let object = revision("a", 1).to_json(&BTreeMap::new()).unwrap();
    let patch = r#"{"spec":{"template":{"$patch":"replace","metadata":{"labels":{"app":"db"}},"spec":{"containers":[{"image":"a"}]}}}}"#;
    assert_eq!(object["data"].to_string(), patch);
    assert_eq!(Revision::deserialize(object).unwrap(), *revision("a", 1));
    for foreign in [json!(null), json!([1]), json!({"spec": {"template": "text"}})] {
        assert_eq!(Revision::deserialize(json!({"data": foreign})).unwrap().template, None);
    }
}

#[test]
fn the_oldest_unused_revisions_are_surplus() {
    let owned = ["e", "d", "c", "b", "a"].into_iter().zip(1..).map(|(image, number)| revision(image, number));
    let (history, _) = plan::plan(&set("a"), owned.collect(), &|_| None);
    for (limit, expected) in [(0, &[2, 3, 4][..]), (2, &[2]), (3, &[]), (-1, &[])] {
        let surplus = history.surplus(limit, &|revision| revision.number == 1);
        assert_eq!(surplus.iter().map(|revision| revision.number).collect::<Vec<_>>(), expected, "limit {limit}");
    }
}
