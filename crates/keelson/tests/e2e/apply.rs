//! `keelson up --apply`.

use std::fs;

use keelson_e2e::{becomes, fetch, until};

use crate::fixtures::*;

const SETTINGS: &str = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: settings}\ndata: {colour: red}\n";

#[test]
fn the_readme_example_answers_at_the_printed_url() {
    let Some(mut cluster) = cluster_with_root() else { return };
    cluster.up(&["--apply", concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/hello.yaml")]);
    let address = cluster.server().line_after("Service default/hello is at http://");
    assert!(fetch(address.parse().unwrap()).unwrap().starts_with("Hello from Keelson\npod: hello-"));
    until("a healthy status", || cluster.run(&["status"]).output.contains("2 of 2 ready").then_some(()));
    assert!(cluster.run(&["image", "list"]).succeeded().contains("localhost/keelson:builtin"));
}

#[test]
fn a_definition_and_its_objects_come_from_one_folder() {
    let mut cluster = cluster();
    let file = cluster.folder().join("widgets.yaml");
    let save = |field: &str| {
        let text = format!(
            "apiVersion: example.com/v1\nkind: Widget\nmetadata: {{name: a}}\n{field}: 1\n---\n\
             apiVersion: apiextensions.k8s.io/v1\nkind: CustomResourceDefinition\n\
             metadata: {{name: widgets.example.com}}\n\
             spec: {{group: example.com, scope: Cluster, names: {{kind: Widget, plural: widgets}}, versions: [{{\
             name: v1, served: true, storage: true, schema: {{openAPIV3Schema: \
             {{type: object, required: [{field}], properties: {{{field}: {{type: integer}}}}}}}}}}]}}\n"
        );
        fs::write(file.with_extension("draft"), text).unwrap();
        fs::rename(file.with_extension("draft"), &file).unwrap();
    };
    save("size");
    let api = cluster.up(&["--components", "api", "--apply", file.to_str().unwrap()]);
    let read = |field: &str| api.find("/apis/example.com/v1/widgets/a").unwrap_or_default()[field].clone();
    becomes(|| read("size"), 1);
    // The old schema would refuse the new object.
    save("weight");
    becomes(|| read("weight"), 1);
}

#[test]
fn edits_are_applied_and_a_bad_one_changes_nothing() {
    let mut cluster = cluster();
    let folder = cluster.folder().join("manifests");
    fs::create_dir(&folder).unwrap();
    let save = |text: &str| {
        fs::write(folder.join(".draft"), text).unwrap();
        fs::rename(folder.join(".draft"), folder.join("settings.yaml")).unwrap();
    };
    save(SETTINGS);
    let api = cluster.up(&["--components", "api", "--apply", folder.to_str().unwrap()]);
    let colour = || api.find(&format!("{CONFIG_MAPS}/settings")).unwrap_or_default()["data"]["colour"].clone();
    becomes(colour, "red");

    save(&SETTINGS.replace("red}", "[green"));
    assert!(cluster.server().line_after("keelson: ").contains("settings.yaml"));
    assert_eq!(colour(), "red");
    save(&SETTINGS.replace("red", "blue"));
    becomes(colour, "blue");
}

#[test]
fn a_bad_manifest_stops_the_start_with_one_message() {
    let mut cluster = cluster();
    let file = cluster.folder().join("bad.yaml");
    let up =
        || cluster.run(&["up", "--components", "api", "--listen", "127.0.0.1:0", "--apply", file.to_str().unwrap()]);
    up().refused(&["cannot read", "bad.yaml"]);
    let cases = [
        ("{colour: red}", "{colour: red", "line"),
        ("ConfigMap", "ConfigMop", "no kind ConfigMop"),
        ("\ndata:", "\ndada:", "dada"),
        ("red", "5", "colour"),
        ("settings", "Not_Valid", "metadata.name: Invalid value"),
    ];
    for (from, to, complaint) in cases {
        fs::write(&file, format!("{}---\n{}", SETTINGS.replace("settings", "good"), SETTINGS.replace(from, to)))
            .unwrap();
        up().refused(&["bad.yaml", complaint]);
    }
    assert_eq!(cluster.up(&API_ONLY).find(&format!("{CONFIG_MAPS}/good")), None, "nothing is half applied");
}
