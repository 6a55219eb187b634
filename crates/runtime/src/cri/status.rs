//! Reads what a runtime reports in CRI's messages.

use jiff::Timestamp;
use keelson_plugins::cri;

use super::config;
use crate::api::*;

const RUNTIME_READY: &str = "RuntimeReady";
const NETWORK_READY: &str = "NetworkReady";

pub fn runtime(version: String, status: cri::StatusResponse) -> RuntimeInfo {
    let runtime_fault = fault(&status, RUNTIME_READY).map(|fault| format!("container runtime not ready: {fault}"));
    let not_ready = runtime_fault.or_else(|| network_fault(&status));
    let handler = |handler: cri::RuntimeHandler| {
        let features = handler.features.unwrap_or_default();
        Handler {
            name: handler.name,
            recursive_read_only: features.recursive_read_only_mounts,
            user_namespaces: features.user_namespaces,
        }
    };
    let mut handlers: Vec<_> = status.runtime_handlers.into_iter().map(handler).collect();
    // Their order may change from call to call, which must not look like news.
    handlers.sort_by(|a, b| a.name.cmp(&b.name));
    let strict_groups = status.features.is_some_and(|features| features.supplemental_groups_policy);
    RuntimeInfo { version, not_ready, owns_network: true, strict_groups, handlers }
}

pub fn network_fault(status: &cri::StatusResponse) -> Option<String> {
    fault(status, NETWORK_READY).map(|fault| {
        format!(
            "container runtime network not ready: {fault}; install CNI plugins, and a network configuration where the \
             runtime looks for one (usually /etc/cni/net.d)"
        )
    })
}

fn fault(status: &cri::StatusResponse, kind: &str) -> Option<String> {
    match status.status.iter().flat_map(|status| &status.conditions).find(|condition| condition.kind == kind) {
        Some(condition) if condition.status => None,
        Some(condition) => Some(format!("{kind}=false reason:{} message:{}", condition.reason, condition.message)),
        None => Some(format!("{kind} is not reported")),
    }
}

pub fn sandbox(status: cri::PodSandboxStatus) -> SandboxStatus {
    let ready = status.state() == cri::PodSandboxState::Ready;
    let cri::PodSandboxMetadata { name, uid, namespace, attempt } = status.metadata.unwrap_or_default();
    // Some runtimes report an address of the host's for a pod on its network, and it need not be the node's.
    let network = status.network.filter(|_| !is_on_host_network(&status.annotations)).unwrap_or_default();
    let addresses = [network.ip].into_iter().chain(network.additional_ips.into_iter().map(|more| more.ip));
    SandboxStatus {
        id: status.id,
        metadata: SandboxMetadata { namespace, name, uid, attempt },
        ready,
        created_at: time(status.created_at).unwrap_or_default(),
        netns: None,
        addresses: addresses.filter_map(|address| address.parse().ok()).collect(),
        annotations: status.annotations,
    }
}

pub fn is_on_host_network(annotations: &std::collections::BTreeMap<String, String>) -> bool {
    config::saved_sandbox(annotations).is_some_and(|it| config::namespaces(&it).network() == cri::NamespaceMode::Node)
}

pub fn container(mut status: cri::ContainerStatus) -> ContainerStatus {
    let created_at = time(status.created_at).unwrap_or_default();
    let state = match status.state() {
        cri::ContainerState::Created => ContainerState::Created,
        cri::ContainerState::Running => ContainerState::Running,
        cri::ContainerState::Unknown => lost("the runtime does not know the container's state"),
        cri::ContainerState::Exited => ContainerState::Exited(Exit {
            code: status.exit_code,
            reason: match (&*status.reason, status.exit_code) {
                ("", 0) => "Completed".into(),
                ("", _) => "Error".into(),
                _ => status.reason,
            },
            message: status.message,
            finished_at: time(status.finished_at).unwrap_or(created_at),
        }),
    };
    let id = |number: i64| u32::try_from(number).unwrap_or(u32::MAX);
    let user = status.user.and_then(|user| user.linux).map_or(User::UNKNOWN, |user| User {
        uid: id(user.uid),
        gid: id(user.gid),
        groups: user.supplemental_groups.into_iter().map(id).collect(),
    });
    let metadata = status.metadata.unwrap_or_default();
    ContainerStatus {
        id: status.id,
        sandbox: status.labels.remove(config::SANDBOX_ID).unwrap_or_default(),
        pod_uid: status.labels.remove(config::POD_UID).unwrap_or_default(),
        name: metadata.name,
        attempt: metadata.attempt,
        state,
        created_at,
        started_at: time(status.started_at),
        image: status.image.unwrap_or_default().image,
        image_ref: status.image_ref,
        user,
        log_path: status.log_path.into(),
        annotations: status.annotations,
    }
}

/// The state of a container whose end nobody saw.
pub fn lost(message: &str) -> ContainerState {
    ContainerState::Exited(Exit {
        code: 137,
        reason: "ContainerStatusUnknown".into(),
        message: message.into(),
        finished_at: Timestamp::now(),
    })
}

pub fn image(image: cri::Image) -> Image {
    Image {
        id: image.id,
        tags: image.repo_tags,
        digests: image.repo_digests,
        size_bytes: image.size,
        user: image.uid.map_or(image.username, |uid| uid.value.to_string()),
    }
}

fn time(nanos: i64) -> Option<Timestamp> {
    Timestamp::from_nanosecond(nanos.into()).ok().filter(|_| nanos > 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn readiness_needs_both_conditions() {
        let reason = |conditions: &[(&str, bool)]| {
            let condition = |(kind, status): &(&str, bool)| cri::RuntimeCondition {
                kind: (*kind).into(),
                status: *status,
                ..cri::RuntimeCondition::default()
            };
            let status = Some(cri::RuntimeStatus { conditions: conditions.iter().map(condition).collect() });
            runtime(String::new(), cri::StatusResponse { status, ..cri::StatusResponse::default() }).not_ready
        };
        assert_eq!(reason(&[(RUNTIME_READY, true), (NETWORK_READY, true), ("Other", false)]), None);
        assert!(reason(&[(RUNTIME_READY, true), (NETWORK_READY, false)]).unwrap().contains("install CNI plugins"));
        assert!(reason(&[]).unwrap().contains("RuntimeReady is not reported"));
    }

    #[test]
    fn what_a_runtime_leaves_out_is_not_invented() {
        let state = cri::ContainerState::Exited.into();
        let seen = container(cri::ContainerStatus { state, exit_code: 3, ..cri::ContainerStatus::default() });
        assert_eq!((seen.user, seen.started_at), (User::UNKNOWN, None));
        assert!(matches!(seen.state, ContainerState::Exited(exit) if exit.reason == "Error"));
    }
}
