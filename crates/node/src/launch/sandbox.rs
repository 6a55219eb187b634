//! Makes and unmakes what a pod's containers share. Every step can be repeated, so a crash between two does no harm.

use std::fs::{self, Permissions};
use std::net::IpAddr;
use std::os::unix::fs::PermissionsExt;

use keelson_runtime::{PidMode, SandboxConfig, SandboxMetadata, SandboxStatus};

use super::{etc, settings};
use crate::context::{Context, blocking};
use crate::pod::Pod;
use crate::volumes::remove_tree;

/// Makes a sandbox in place of the `old` ones, and returns its id and addresses.
pub async fn create(context: &Context, pod: &Pod, old: &[String]) -> Result<(String, Vec<IpAddr>), String> {
    let (meta, spec) = (&pod.metadata, &pod.spec);
    if !old.is_empty() || !pod.status.pod_ips.is_empty() {
        remove(context, &meta.uid, old).await?;
    }
    let sysctls = spec.security_context.sysctls.iter();
    let config = SandboxConfig {
        metadata: SandboxMetadata {
            namespace: meta.namespace.to_string(),
            name: meta.name.to_string(),
            uid: meta.uid.to_string(),
            attempt: 0,
        },
        hostname: etc::hostname(pod)?,
        host_network: spec.host_network,
        host_ipc: spec.host_ipc,
        pid: if spec.host_pid { PidMode::Host } else { PidMode::Container },
        sysctls: sysctls.map(|sysctl| (sysctl.name.replace('/', "."), sysctl.value.clone())).collect(),
        resources: settings::cgroup(&pod.needs.requests, &pod.needs.limits),
        ..SandboxConfig::default()
    };
    let sandbox = context.runtime.run_sandbox(config).await.map_err(describe)?;
    match connect(context, pod, &sandbox).await {
        Ok(addresses) => Ok((sandbox.id, addresses)),
        Err(cause) => {
            // The first cause is the one to report. What this leaves is swept up when the node next starts.
            let _ = remove(context, &meta.uid, &[sandbox.id]).await;
            Err(cause)
        }
    }
}

/// Gives a sandbox its address and the files that name it.
async fn connect(context: &Context, pod: &Pod, sandbox: &SandboxStatus) -> Result<Vec<IpAddr>, String> {
    let addresses = vec![match &sandbox.netns {
        Some(netns) => {
            context.network.attach(&pod.metadata.uid, netns, &pod.needs.host_ports).await.map_err(describe)?.ipv4.into()
        }
        None => context.config.address,
    }];
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let mut resolver = read("/etc/resolv.conf");
    // systemd-resolved answers on loopback, which a pod with a network of its own cannot reach.
    if !pod.spec.host_network && resolver.contains("nameserver 127.0.0.53") {
        resolver = fs::read_to_string("/run/systemd/resolve/resolv.conf").unwrap_or(resolver);
    }
    let host_names = if pod.spec.host_network { read("/etc/hosts") } else { String::new() };
    let dir = context.pod_dir(&pod.metadata.uid);
    let files = [
        (dir.hosts(), etc::hosts(pod, &addresses, &host_names)),
        (dir.resolv_conf(), etc::resolv_conf(pod, &resolver)),
    ];
    let write = move || {
        fs::create_dir_all(dir.root())?;
        for (path, text) in files {
            fs::write(&path, text)?;
            fs::set_permissions(&path, Permissions::from_mode(0o644))?;
        }
        Ok(())
    };
    blocking(write).await.map_err(|error| format!("cannot write the pod's hosts and resolv.conf: {error}"))?;
    Ok(addresses)
}

/// The addresses that a sandbox was given earlier.
pub fn addresses(context: &Context, sandbox: &SandboxStatus) -> Option<Vec<IpAddr>> {
    Some(vec![match sandbox.netns {
        Some(_) => context.network.addresses(&sandbox.metadata.uid)?.ipv4.into(),
        None => context.config.address,
    }])
}

/// Frees what a finished pod holds. Its logs stay, and so does the runtime's record of how its containers ended.
pub async fn release(context: &Context, uid: &str, sandboxes: &[String]) -> Result<(), String> {
    context.network.detach(uid).await.map_err(describe)?;
    for id in sandboxes {
        context.runtime.stop_sandbox(id).await.map_err(describe)?;
    }
    let volumes = context.pod_dir(uid).volumes();
    blocking(move || remove_tree(&volumes)).await.map_err(describe)
}

/// Removes every trace of a pod that the API no longer has.
pub async fn discard(context: &Context, uid: &str, sandboxes: &[String]) {
    let dir = context.pod_dir(uid);
    let result = async {
        remove(context, uid, sandboxes).await?;
        blocking(move || remove_tree(dir.root())).await.map_err(describe)
    };
    if let Err(cause) = result.await {
        tracing::warn!("cannot clean up after pod {uid}; the node tries again when it next starts: {cause}");
    }
}

async fn remove(context: &Context, uid: &str, sandboxes: &[String]) -> Result<(), String> {
    context.network.detach(uid).await.map_err(describe)?;
    for id in sandboxes {
        context.runtime.remove_sandbox(id).await.map_err(describe)?;
    }
    Ok(())
}

/// An error with all of its causes, for an event.
fn describe(error: impl std::error::Error) -> String {
    let causes = std::iter::successors(error.source(), |cause| cause.source());
    causes.fold(error.to_string(), |text, cause| format!("{text}: {cause}"))
}
