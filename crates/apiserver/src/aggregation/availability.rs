//! The `Available` condition of an APIService: what it should say, and how it is stored.

use keelson_primitives::JsonExt;
use serde_json::{Value, json};

pub const SLICES: &str = "endpointslices.discovery.k8s.io";
pub const SERVICE_LABEL: &str = "kubernetes.io/service-name";
const AVAILABLE: &str = "Available";

/// Whether requests are passed on to an extension.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Standing {
    Available,
    Unavailable { reason: String },
}

impl Standing {
    pub fn of(api_service: &Value) -> Self {
        let condition = api_service.items_at("status.conditions").iter().find(|it| it["type"] == AVAILABLE);
        match condition.map(|it| (it.str_at("status"), it.str_at("reason"))) {
            // An APIService that has just been given a Service still says `Local`.
            None | Some((_, "Local")) => Self::Unavailable { reason: "not checked yet".to_owned() },
            Some(("True", _)) => Self::Available,
            Some((_, reason)) => Self::Unavailable { reason: reason.to_owned() },
        }
    }
}

/// The outcome of a check. Reasons and messages are upstream's, since people search for them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    Local,
    Passed,
    /// Only a change to the Service or its endpoints can help.
    Unreachable {
        reason: &'static str,
        message: String,
    },
    FailedDiscoveryCheck(String),
}

impl Verdict {
    /// `api_service` with this as its condition, or `None` if it has that already.
    pub fn applied_to(&self, api_service: &Value, now: impl Into<Value>) -> Option<Value> {
        let (status, reason, message) = match self {
            Self::Local => ("True", "Local", "Local APIServices are always available"),
            Self::Passed => ("True", "Passed", "all checks passed"),
            Self::Unreachable { reason, message } => ("False", *reason, message.as_str()),
            Self::FailedDiscoveryCheck(message) => ("False", "FailedDiscoveryCheck", message.as_str()),
        };
        let mut wanted = json!({"type": AVAILABLE, "status": status, "reason": reason, "message": message});
        wanted.set_at("lastTransitionTime", now);
        let mut updated = api_service.clone();
        let conditions = updated.ensure_array("status.conditions");
        match conditions.iter_mut().find(|it| it["type"] == AVAILABLE) {
            Some(stored) => {
                if stored["status"] == status {
                    wanted.copy_from(stored, "lastTransitionTime");
                }
                *stored = wanted;
            }
            None => conditions.push(wanted),
        }
        (updated != *api_service).then_some(updated)
    }
}

/// What stands behind the name of a Service.
#[derive(Default)]
pub struct Backends {
    pub service: Option<Value>,
    pub slices: Vec<Value>,
    /// Nothing mirrors hand-written Endpoints where no controllers run.
    pub endpoints: Option<Value>,
}

impl Backends {
    /// Why there is no use in calling the Service, if that is so.
    pub fn obstacle(&self, (namespace, name, port): (&str, &str, u16)) -> Option<Verdict> {
        let subject = format!("service/{name} in {namespace:?}");
        let unreachable = |reason, message| Some(Verdict::Unreachable { reason, message });
        let Some(service) = &self.service else {
            return unreachable("ServiceNotFound", format!("{subject} is not present"));
        };
        if service.str_at("spec.type") == "ExternalName" {
            return None;
        }
        let Some(port) = service.items_at("spec.ports").iter().find(|it| it["port"] == port) else {
            return unreachable("ServicePortError", format!("{subject} is not listening on port {port}"));
        };
        if self.slices.is_empty() && self.endpoints.is_none() {
            return unreachable("EndpointsNotFound", format!("cannot find endpointslices for {subject}"));
        }
        let port = port.str_at("name");
        let has_port = |it: &&Value| it.items_at("ports").iter().any(|it| it.str_at("name") == port && it.has("port"));
        let mut in_slices = self.slices.iter().filter(has_port).flat_map(|slice| slice.items_at("endpoints"));
        let subsets = self
            .endpoints
            .iter()
            .filter(|_| self.slices.is_empty())
            .flat_map(|endpoints| endpoints.items_at("subsets"));
        if in_slices.any(|endpoint| *endpoint.at("conditions.ready") != false)
            || subsets.filter(has_port).any(|subset| !subset.items_at("addresses").is_empty())
        {
            return None;
        }
        let message = format!("endpointslices for {subject} have no addresses with port name {port:?}");
        unreachable("MissingEndpoints", message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_missing_link_is_named() {
        let service = |port: u16| Some(json!({"spec": {"ports": [{"name": "tls", "port": port}]}}));
        let slice = |port: &str, ready: Value| {
            vec![json!({"ports": [{"name": port, "port": 1}], "endpoints": [{"conditions": {"ready": ready}}]})]
        };
        let written = |list: &str| Some(json!({"subsets": [{"ports": [{"name": "tls", "port": 1}], list: [{}]}]}));
        let external = Some(json!({"spec": {"type": "ExternalName"}}));
        #[rustfmt::skip]
        let cases = [
            (None,         vec![],                      None,                         "ServiceNotFound"),
            (service(80),  vec![],                      None,                         "ServicePortError"),
            (service(443), vec![],                      None,                         "EndpointsNotFound"),
            (service(443), slice("tls", json!(false)),  None,                         "MissingEndpoints"),
            (service(443), slice("web", json!(true)),   None,                         "MissingEndpoints"),
            (service(443), vec![],                      written("notReadyAddresses"), "MissingEndpoints"),
            (service(443), slice("tls", Value::Null),   None,                         ""),
            (service(443), vec![],                      written("addresses"),         ""),
            (external,     vec![],                      None,                         ""),
        ];
        for (index, (service, slices, endpoints, expected)) in cases.into_iter().enumerate() {
            let reason = match (Backends { service, slices, endpoints }).obstacle(("n", "s", 443)) {
                Some(Verdict::Unreachable { reason, .. }) => reason,
                _ => "",
            };
            assert_eq!(reason, expected, "case {index}");
        }
    }

    #[test]
    fn the_time_moves_only_with_the_status_and_other_conditions_stay() {
        let start = json!({"status": {"conditions": [{"type": "Other"}]}});
        let failed = |message: &str| Verdict::FailedDiscoveryCheck(message.to_owned());
        let first = failed("a").applied_to(&start, "1").unwrap();
        assert_eq!(failed("a").applied_to(&first, "2"), None);
        for (verdict, time) in [(failed("b"), "1"), (Verdict::Passed, "2")] {
            let conditions = verdict.applied_to(&first, "2").unwrap()["status"]["conditions"].take();
            assert_eq!([&conditions[0]["type"], &conditions[1]["lastTransitionTime"]], ["Other", time]);
        }
    }
}
