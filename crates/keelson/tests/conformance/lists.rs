//! Lists that come in pages.

use std::thread::sleep;
use std::time::Duration;

use keelson_e2e::Scene;
use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use crate::fixtures::{IMAGE, api_server, names, template};

const COUNT: usize = 400;

fn name(number: usize) -> String {
    format!("template-{number:04}")
}

fn fill(scene: &Scene) {
    for number in 0..COUNT {
        let object = json!({"metadata": {"name": name(number)}, "template": template(IMAGE)});
        scene.create(&scene.core("podtemplates"), &object);
    }
}

/// Moves the store on, without changing which templates there are.
fn touch(scene: &Scene, mark: usize) {
    let change = json!({"metadata": {"labels": {"touched": mark.to_string()}}});
    scene.api.patch(&scene.core(&format!("podtemplates/{}", name(0))), &change);
}

fn page_path(scene: &Scene, limit: usize, token: &str) -> String {
    scene.core(&format!("podtemplates?limit={limit}&continue={token}"))
}

/// Checks a page that follows `seen` templates, and returns how many have been seen after it.
#[track_caller]
fn check_page(page: &Value, seen: usize, limit: usize) -> usize {
    let found: Vec<_> = page.items_at("items").iter().map(Value::name).collect();
    assert!((1..=limit).contains(&found.len()), "{} items for a limit of {limit}", found.len());
    let end = seen + found.len();
    assert_eq!(found, Vec::from_iter((seen..end).map(name)));
    assert_eq!(page.i64_at("metadata.remainingItemCount"), (end < COUNT).then_some((COUNT - end) as i64));
    assert_eq!(page.str_at("metadata.continue").is_empty(), end == COUNT);
    end
}

/// Follows `token` to the end, with writes in between. All pages must be of one version, which is returned.
fn read_on(scene: &Scene, mut token: String, mut seen: usize) -> String {
    let mut version = None;
    for limit in [17, 1, 40, 64].into_iter().cycle() {
        let page = scene.api.get(&page_path(scene, limit, &token));
        seen = check_page(&page, seen, limit);
        let found = page.str_at("metadata.resourceVersion");
        assert_eq!(version.get_or_insert_with(|| found.to_owned()), found);
        if seen == COUNT {
            break;
        }
        token = page.str_at("metadata.continue").to_owned();
        touch(scene, seen);
    }
    version.unwrap_or_default()
}

/// Covers: should return chunks of results for list calls
#[test]
fn pages_add_up_to_one_version_of_the_list() {
    let scene = api_server();
    fill(&scene);
    read_on(&scene, String::new(), 0);
    assert_eq!(names(&scene.api, &scene.core("podtemplates")), Vec::from_iter((0..COUNT).map(name)));
}

/// Keelson forgets old versions when it restarts. Another cluster is given time to compact, which takes five to ten
/// minutes.
///
/// Covers: should support continue listing from the last key if the original version has been compacted away
#[test]
fn an_expired_list_goes_on_from_its_last_key() {
    const LIMIT: usize = 40;
    const PAUSE: Duration = Duration::from_secs(10);
    const MOST_PAUSES: usize = 120;
    let mut scene = api_server();
    fill(&scene);
    let first = scene.api.get(&page_path(&scene, LIMIT, ""));
    let seen = check_page(&first, 0, LIMIT);
    touch(&scene, 0);
    scene.restart_if_own();

    let second = page_path(&scene, LIMIT, first.str_at("metadata.continue"));
    let refusal = (1..=MOST_PAUSES).find_map(|attempt| {
        let answer = scene.api.call("GET", &second).send();
        if answer.code != 200 {
            return Some(answer);
        }
        sleep(PAUSE);
        touch(&scene, COUNT + attempt);
        None
    });
    let refusal = refusal.expect("the token to expire");
    refusal.refused(410, "too old");
    let status = refusal.json();
    assert_eq!(status["reason"], "Expired");
    let version = read_on(&scene, status.str_at("metadata.continue").to_owned(), seen);
    assert_ne!(version, first.str_at("metadata.resourceVersion"));
}
