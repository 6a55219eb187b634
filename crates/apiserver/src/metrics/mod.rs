//! `/metrics`, under upstream's names and labels.
//!
//! A request costs one lookup and a few additions. Every label comes from a fixed table, never from the request, so
//! a client cannot make the number of series grow. All that describes the state is read when it is scraped.

mod labels;
mod process;
mod requests;

use std::collections::BTreeMap;

use keelson_metrics::Page;
use keelson_primitives::{JsonExt, Stage};

use crate::server::Shared;
use crate::{ApiServer, health, paths};
pub use requests::{Measurement, Requests, WatchEvents};

pub const MEDIA_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

impl ApiServer {
    /// Has `write` add the metrics of another part of this process to each answer of `/metrics`.
    pub fn add_metrics(&self, write: fn(&mut Page)) {
        self.0.other_metrics.lock().push(write);
    }
}

/// The answer to `/metrics`.
pub fn all(server: &Shared) -> String {
    let mut page = Page::default();
    server.requests.write(&mut page);
    server.flow.write_metrics(&mut page);
    server.webhooks.metrics.write(&mut page);
    server.policies.write_metrics(&mut page);
    server.static_admission.write_metrics(&mut page);
    write_storage(server, &mut page);
    write_build(server, &mut page);
    process::write(&mut page);
    server.other_metrics.lock().iter().for_each(|write| write(&mut page));
    page.into()
}

/// The answer to `/metrics/slis`.
pub async fn health_checks(server: &Shared) -> String {
    let mut page = Page::default();
    page.family("kubernetes_healthcheck", "gauge", "Whether a health check passes.");
    for probe in health::PROBES {
        for check in health::checks(probe) {
            let passes = health::passes(server, check).await;
            page.sample(&[("name", check), ("type", probe)], u8::from(passes));
        }
    }
    page.into()
}

fn write_storage(server: &Shared, page: &mut Page) {
    let custom = server.registry.custom();
    let stored = server
        .registry
        .all()
        .iter()
        .chain(&custom)
        .filter(|it| it.is_stored_version() && it.resource.verbs.contains(&"watch"));
    let stored: BTreeMap<_, _> = stored.map(|served| (served.name.as_str(), served)).collect();
    page.family("apiserver_storage_objects", "gauge", "Stored objects, by resource with its group.");
    stored.iter().for_each(|(name, served)| page.sample(&[("resource", name)], served.collection.count()));
    page.family("apiserver_resource_objects", "gauge", "Stored objects, by group and resource.");
    for served in stored.values() {
        page.sample(
            &[("group", &served.resource.group), ("resource", &served.resource.plural)],
            served.collection.count(),
        );
    }
    page.family("apiserver_resource_size_estimate_bytes", "gauge", "The size of the stored objects as JSON.");
    for served in stored.values() {
        page.sample(
            &[("group", &served.resource.group), ("resource", &served.resource.plural)],
            served.collection.size(),
        );
    }
}

fn write_build(server: &Shared, page: &mut Page) {
    let version = paths::version(server);
    #[rustfmt::skip]
    let labels = [
        ("build_date", "buildDate"), ("compiler", "compiler"), ("git_commit", "gitCommit"),
        ("git_tree_state", "gitTreeState"), ("git_version", "gitVersion"), ("go_version", "goVersion"),
        ("major", "major"), ("minor", "minor"), ("platform", "platform"),
    ];
    page.family("kubernetes_build_info", "gauge", "Always 1; the labels describe the build.");
    page.sample(&labels.map(|(label, field)| (label, version.str_at(field))), 1);

    page.family("kubernetes_feature_enabled", "gauge", "Whether a feature gate is on.");
    for (name, stage, enabled) in server.config.feature_gates.iter() {
        let stage = match stage {
            Stage::Alpha => "ALPHA",
            Stage::Beta => "BETA",
            Stage::Stable => "",
            Stage::Deprecated => "DEPRECATED",
        };
        page.sample(&[("name", name), ("stage", stage)], u8::from(enabled));
    }
}
