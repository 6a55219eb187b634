//! Reads the three metrics APIs.

use std::collections::HashMap;

use jiff::SignedDuration;
use keelson_client::Client;
use keelson_primitives::{JsonExt, Quantity, Selector, time};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;

use super::pods::Sample;
use crate::kind_lookup;

/// By the name of the pod.
pub type Samples = HashMap<String, Sample>;

pub struct Sources<'a> {
    pub client: &'a Client,
    pub namespace: &'a str,
    /// Selects the target's pods.
    pub selector: &'a str,
}

impl Sources<'_> {
    /// Each pod's use of `resource`; or that of just one container, if that is not empty.
    pub async fn resource(&self, resource: &str, container: &str) -> Result<Samples, String> {
        let path = format!("pods?labelSelector={}", escape(self.selector));
        let items = self.items("resource", "metrics.k8s.io/v1beta1", &path).await?;
        let sample = |pod: &Value| {
            let containers = pod.items_at("containers").iter();
            let counted = containers.filter(|it| container.is_empty() || it.str_at("name") == container);
            let total =
                counted.map(|it| milli(&it["usage"][resource])).reduce(|a, b| Some(a?.saturating_add(b?)))??;
            let window: SignedDuration = pod.str_at("window").parse().ok()?;
            let since = time::parse(pod.str_at("timestamp"))?.checked_sub(window).ok()?;
            Some((pod.name().to_owned(), Sample { milli: total, since }))
        };
        Ok(items.iter().filter_map(sample).collect())
    }

    /// A custom metric of each pod.
    pub async fn pods(&self, metric: &Value) -> Result<Samples, String> {
        let items = self.custom("pods/*", metric, self.selector).await?;
        let sample = |item: &Value| {
            let sample = Sample { milli: milli(&item["value"])?, since: time::parse(item.str_at("timestamp"))? };
            Some((item.str_at("describedObject.name").to_owned(), sample))
        };
        Ok(items.iter().filter_map(sample).collect())
    }

    /// A custom metric of one object, in thousandths.
    pub async fn object(&self, metric: &Value, object: &Value) -> Result<i64, String> {
        let (api_version, kind) = (object.str_at("apiVersion"), object.str_at("kind"));
        // An autoscaler sees no namespace but its own, whichever it names.
        let subject = if kind == "Namespace" && !api_version.contains('/') {
            "metrics".to_owned()
        } else {
            let resource =
                kind_lookup::resource(self.client, api_version, kind).await.map_err(|it| it.to_string())??;
            format!("{}/{}", kind_lookup::qualified(&resource), escape(object.str_at("name")))
        };
        total(&self.custom(&subject, metric, "").await?)
    }

    /// The sum of an external metric's series, in thousandths.
    pub async fn external(&self, metric: &Value) -> Result<i64, String> {
        let path = format!("{}?labelSelector={}", escape(metric.str_at("name")), series(metric)?);
        total(&self.items("external", "external.metrics.k8s.io/v1beta1", &path).await?)
    }

    async fn custom(&self, subject: &str, metric: &Value, selector: &str) -> Result<Vec<Value>, String> {
        let version = kind_lookup::preferred_version(self.client, "custom.metrics.k8s.io").await;
        let version = version.map_err(|error| error.to_string())?;
        if version.is_empty() {
            return Err("no custom metrics API (custom.metrics.k8s.io) registered".to_owned());
        }
        let (name, selector) = (escape(metric.str_at("name")), escape(selector));
        let path = format!("{subject}/{name}?labelSelector={selector}&metricLabelSelector={}", series(metric)?);
        self.items("custom", &version, &path).await
    }

    async fn items(&self, api: &str, api_version: &str, path: &str) -> Result<Vec<Value>, String> {
        let reply = self.client.get(&format!("/apis/{api_version}/namespaces/{}/{path}", self.namespace)).await;
        let list = reply.and_then(|reply| reply.json::<Value>());
        match list
            .map_err(|error| format!("unable to fetch metrics from {api} metrics API: {error}"))?
            .items_at("items")
        {
            [] => Err(format!("no metrics returned from {api} metrics API")),
            items => Ok(items.to_vec()),
        }
    }
}

pub fn milli(quantity: &Value) -> Option<i64> {
    Quantity::from_json(quantity).map(Quantity::milli_value)
}

fn total(items: &[Value]) -> Result<i64, String> {
    let sum = items.iter().try_fold(0, |sum: i64, item| Some(sum.saturating_add(milli(&item["value"])?)));
    sum.ok_or_else(|| "a metric's value is not a quantity".to_owned())
}

/// The selector of a metric's series, for a query.
fn series(metric: &Value) -> Result<String, String> {
    match &metric["selector"] {
        Value::Null => Ok(String::new()),
        selector => Ok(escape(&Selector::from_json(selector).map_err(|error| error.to_string())?.to_string())),
    }
}

fn escape(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}
