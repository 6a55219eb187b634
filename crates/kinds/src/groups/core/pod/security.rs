//! The rules for security contexts, and for what each operating system can do.

use keelson_primitives::{FeatureGates, JsonExt};
use serde_json::Value;

use super::all_containers;
use crate::Field;
use crate::validation::{Ratchet, Seen};

const PROFILE_TYPES: &[&str] = &["Localhost", "RuntimeDefault", "Unconfined"];

/// The fields of either security context that only Linux has.
#[rustfmt::skip]
const LINUX_ONLY: &[&str] = &[
    "allowPrivilegeEscalation", "appArmorProfile", "capabilities", "fsGroup", "fsGroupChangePolicy", "privileged",
    "procMount", "readOnlyRootFilesystem", "runAsGroup", "runAsUser", "seLinuxChangePolicy", "seLinuxOptions",
    "seccompProfile", "supplementalGroups", "supplementalGroupsPolicy", "sysctls",
];

/// Checks the pod's security context, and the settings that span its containers.
pub fn validate_pod(spec: Field, gates: &FeatureGates) {
    let context = spec.field("securityContext");
    validate_shared(context);
    context.each("supplementalGroups").chain([context.optional("fsGroup")]).for_each(validate_id);
    context.optional("fsGroupChangePolicy").one_of(&["Always", "OnRootMismatch"]);
    context.optional("supplementalGroupsPolicy").one_of(&["Merge", "Strict"]);
    let by_mount = gates.enabled("SELinuxMount");
    context.optional("seLinuxChangePolicy").ratcheted(Ratchet::SeLinuxChangePolicy).one_of(if by_mount {
        &["MountOption", "Recursive"]
    } else {
        &["Recursive"]
    });
    validate_sysctls(context.optional("sysctls"), &spec);
    if spec.bool_at("shareProcessNamespace") && spec.bool_at("hostPID") {
        spec.reported_at(context)
            .field("shareProcessNamespace")
            .invalid("ShareProcessNamespace and HostPID cannot both be enabled");
    }
    validate_host_process(spec);
    spec.optional("os").check(|os| validate_os(os, spec));
}

/// Checks a container's security context.
pub fn validate_container(context: Field, spec: &Value) {
    validate_shared(context);
    let proc_mount = context.optional("procMount").one_of(&["Default", "Unmasked"]);
    proc_mount.must(
        proc_mount.str() != "Unmasked" || spec.at("hostUsers") == false,
        "`hostUsers` must be false to use `Unmasked`",
    );
    if context.at("allowPrivilegeEscalation") == false {
        let admin = context.strings_at("capabilities.add").any(|capability| capability == "CAP_SYS_ADMIN");
        context
            .must(
                !context.bool_at("privileged"),
                "cannot set `allowPrivilegeEscalation` to false and `privileged` to true",
            )
            .must(!admin, "cannot set `allowPrivilegeEscalation` to false and `capabilities.Add` CAP_SYS_ADMIN");
    }
}

/// Checks the id of a user or group.
pub fn validate_id(id: Field) {
    id.range(0..=i32::MAX.into());
}

/// Checks the fields that both sorts of security context have.
fn validate_shared(context: Field) {
    validate_id(context.optional("runAsUser"));
    validate_id(context.optional("runAsGroup"));
    if let Some(seccomp) = context.child("seccompProfile") {
        validate_profile(seccomp, "seccomp").descending_path();
    }
    if let Some(app_armor) = context.child("appArmorProfile") {
        let name = validate_profile(app_armor, "AppArmor").require("must be set when AppArmor type is Localhost");
        name.must(name.str().trim() == name.str(), "must not be padded with whitespace").max_bytes(4095);
    }
    context.optional("windowsOptions").check(validate_windows_options);
}

/// Returns the name of the profile on the node, muted unless there should be one and is.
fn validate_profile<'a>(profile: Field<'a>, what: &str) -> Field<'a> {
    let field = if what == "seccomp" { "seccompProfile" } else { "appArmorProfile" };
    let kind =
        profile.field("type").require(&format!("type is required when {field} is set")).one_of(PROFILE_TYPES).str();
    let name = profile.field("localhostProfile");
    match (kind == "Localhost", name.is_null()) {
        (true, true) => name.missing(&format!("must be set when {what} type is Localhost")),
        (false, false) if what == "seccomp" || PROFILE_TYPES.contains(&kind) => {
            name.invalid(&format!("can only be set when {what} type is Localhost"));
        }
        _ => {}
    }
    name.when(kind == "Localhost" && !name.is_null())
}

fn validate_sysctls(sysctls: Field, spec: &Value) {
    let mut seen = Seen::new();
    for sysctl in sysctls.items() {
        let name = sysctl.required("name");
        let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
        let is_segment =
            |s: &str| s.starts_with(plain) && s.ends_with(plain) && s.chars().all(|c| plain(c) || c == '-' || c == '_');
        if name.len() > 253 || !name.str().split(['.', '/']).all(is_segment) {
            name.invalid("must have at most 253 characters and be lower case words joined by '.' or '/'");
            continue;
        }
        name.unique(&mut seen);
        let dotted = name.str().replace('/', ".");
        let of_ipc =
            ["kernel.shm", "kernel.msg", "kernel.sem", "fs.mqueue."].iter().any(|prefix| dotted.starts_with(prefix));
        name.ratcheted(Ratchet::HostNamespaceSysctl)
            .must(
                !(dotted.starts_with("net.") && spec.bool_at("hostNetwork")),
                "may not be specified when 'hostNetwork' is true",
            )
            .must(!(of_ipc && spec.bool_at("hostIPC")), "may not be specified when 'hostIPC' is true");
    }
}

fn validate_windows_options(options: Field) {
    options.optional("gmsaCredentialSpecName").dns_subdomain();
    let credentials = options.optional("gmsaCredentialSpec");
    credentials.must((1..=64 * 1024).contains(&credentials.len()), "must not be empty, nor larger than 64 KiB");
    let name = options.optional("runAsUserName");
    let (domain, user) = name.str().split_once('\\').unwrap_or(("", name.str()));
    name.must(!name.str().contains(char::is_control), "runAsUserName cannot contain control characters")
        .must(
            domain.len() < 256 && !domain.starts_with('.') && !domain.contains(|c| "/:*?\"<>|".contains(c)),
            "runAsUserName's Domain doesn't match the NetBios nor the DNS format",
        )
        .must((1..=104).contains(&user.len()), "runAsUserName's User must have 1 to 104 characters")
        .must(
            user.is_empty() || user.contains(|c| c != '.' && c != ' '),
            "runAsUserName's User cannot contain only periods or spaces",
        )
        .must(
            !user.contains(|c| "\"/\\:;|=,+*?<>@[]".contains(c)),
            "runAsUserName's User cannot contain the following characters: \"/\\:;|=,+*?<>@[]",
        );
}

/// On Windows, either every container of a pod is a process of the host or none is.
fn validate_host_process(spec: Field) {
    const PATH: &str = "securityContext.windowsOptions.hostProcess";
    let of_pod = spec.at(PATH).as_bool();
    let (mut on_host, mut isolated) = (false, false);
    for container in all_containers(spec) {
        let own = container.optional(PATH);
        own.must(
            of_pod.is_none() || of_pod == own.as_bool(),
            "pod hostProcess value must be identical if both are specified",
        );
        *(if own.as_bool().or(of_pod) == Some(true) { &mut on_host } else { &mut isolated }) = true;
    }
    if on_host {
        spec.when(isolated).invalid_value(
            "",
            "If pod contains any hostProcess containers then all containers must be HostProcess containers",
        );
        spec.field("hostNetwork")
            .must(spec.bool_at("hostNetwork"), "hostNetwork must be true if pod contains any hostProcess containers");
    }
}

fn validate_os(os: Field, spec: Field) {
    let contexts = all_containers(spec).chain([spec]).filter_map(|holder| holder.child("securityContext"));
    match os.required("name").reported_at(os).one_of(&["linux", "windows"]).str() {
        "linux" => contexts
            .for_each(|c| c.optional("windowsOptions").forbidden("windows options cannot be set for a linux pod")),
        "windows" => {
            let of_contexts = contexts.flat_map(|context| LINUX_ONLY.iter().map(move |name| context.optional(name)));
            let of_spec = ["hostUsers", "hostPID", "hostIPC", "shareProcessNamespace"].map(|name| spec.optional(name));
            of_contexts.chain(of_spec).for_each(|field| field.forbidden("cannot be set for a windows pod"));
        }
        _ => {}
    }
}
