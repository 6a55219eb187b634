//! Seccomp profiles, as the kernel enforces them.

use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use std::os::unix::net::UnixListener;

use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use serde_json::{Value, json};

use super::*;

fn call(number: libc::c_long, argument: i32) -> String {
    format!("call {number} {argument}")
}

fn with_profile(node: &Node, profile: &Value, steps: &[&str]) -> ContainerConfig {
    let path = node.scratch.path().join("profile.json");
    fs::write(&path, profile.to_string()).unwrap();
    let mut config = node.config(steps);
    config.security.seccomp = Seccomp::Localhost(path);
    config
}

pub async fn the_default_filter_applies(node: &mut Node) {
    let sandbox = node.sandbox().await;
    let (unshare, clone3) = (call(libc::SYS_unshare, 0), call(libc::SYS_clone3, 0));
    // The capability that installs the filter must be gone, for root and for others.
    for (uid, no_new_privileges, capabilities) in
        [(0, false, "00000000a80425fb"), (0, true, "00000000a80425fb"), (1000, false, "0000000000000000")]
    {
        let table = [
            ("status Seccomp", "2"),
            ("status NoNewPrivs", if no_new_privileges { "1" } else { "0" }),
            ("status CapPrm", capabilities),
            (&*unshare, "!PermissionDenied"),
            (&*clone3, "!Unsupported"),
        ];
        let security = Security {
            run_as_user: Some(uid),
            no_new_privileges,
            seccomp: Seccomp::RuntimeDefault,
            ..Default::default()
        };
        let config = |steps: &[&str]| ContainerConfig { security: security.clone(), ..node.config(steps) };
        assert_eq!(node.output_in(&sandbox, config(&steps(&table))).await, expected(&table));
        let id = node.start_waiting(&sandbox, config(&[])).await;
        assert_eq!(node.exec(&id, &steps(&table)).await, expected(&table), "an exec is filtered alike");
    }
    if cfg!(target_arch = "x86_64") {
        let through_x32 = call(0x4000_0000 | libc::SYS_unshare, 0);
        let mut config = node.config(&[&through_x32]);
        config.security.seccomp = Seccomp::RuntimeDefault;
        assert_eq!(node.output_in(&sandbox, config).await, [format!("{through_x32}: PermissionDenied")]);
    }
    for (privileged, mode) in [(false, "2"), (true, "0")] {
        let mut config = node.config(&["status Seccomp", &unshare]);
        let add_capabilities = vec!["SYS_ADMIN".into()];
        config.security =
            Security { privileged, add_capabilities, seccomp: Seccomp::RuntimeDefault, ..config.security };
        assert_eq!(node.output_in(&sandbox, config).await, [mode]);
    }
}

pub async fn local_filters_apply(node: &mut Node) {
    let sandbox = node.sandbox().await;
    let rule = |action: &str, value: i32| json!({"names": ["getsid"], "action": action, "errnoRet": 2, "args": [{"index": 0, "op": "SCMP_CMP_EQ", "value": value}]});
    let actions = ["ERRNO", "TRACE", "LOG", "KILL", "KILL_PROCESS", "TRAP"];
    let mut rules = Vec::from_iter(
        actions.iter().zip([2, 3, 1, 4, 5, 6]).map(|(name, pid)| rule(&format!("SCMP_ACT_{name}"), pid)),
    );
    // The steps of a launch come before the filter, which need not allow them.
    rules.push(json!({"names": ["capset", "prctl", "setgroups", "setresuid"], "action": "SCMP_ACT_KILL"}));
    let profile =
        json!({"defaultAction": "SCMP_ACT_ALLOW", "flags": ["SECCOMP_FILTER_FLAG_SPEC_ALLOW"], "syscalls": rules});
    let [logged, refused, traced] = [1, 2, 3].map(|pid| call(libc::SYS_getsid, pid));
    let table = [(&*logged, ""), (&*refused, "!NotFound"), (&*traced, "!Unsupported")];
    assert_eq!(node.output_in(&sandbox, with_profile(node, &profile, &steps(&table))).await, expected(&table));
    for fatal in [4, 5, 6] {
        let id = node.start(&sandbox, with_profile(node, &profile, &[&call(libc::SYS_getsid, fatal)])).await;
        assert_eq!(node.exit(&id).await.code, 128 + libc::SIGSYS, "{fatal}");
    }

    let config = with_profile(node, &json!({"defaultAction": "nothing"}), &[]);
    assert_fails(node.runtime.create_container(&sandbox.id, config.clone()).await, "profile.json\": unknown variant");
    fs::remove_file(node.scratch.path().join("profile.json")).unwrap();
    assert_fails(node.runtime.create_container(&sandbox.id, config).await, "profile.json\": No such file");
}

pub async fn an_agent_gets_the_notifications(node: &mut Node) {
    let dir = tempfile::tempdir().unwrap();
    let agent = UnixListener::bind(dir.path().join("agent")).unwrap();
    let profile = json!({
        "defaultAction": "SCMP_ACT_ALLOW",
        "listenerPath": dir.path().join("agent"),
        "listenerMetadata": "hello",
        "syscalls": [{"names": ["getsid"], "action": "SCMP_ACT_NOTIFY"}],
    });
    let id = node.start_waiting(&node.sandbox().await, with_profile(node, &profile, &[])).await;
    let (mut message, mut space) = ([0; 4096], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let connection = agent.accept().unwrap().0;
    let received =
        rustix::net::recvmsg(connection, &mut [IoSliceMut::new(&mut message)], &mut control, RecvFlags::empty());
    let message: Value = serde_json::from_slice(&message[..received.unwrap().bytes]).unwrap();
    assert_eq!([&message["metadata"], &message["state"]["id"]], ["hello", &id]);
    let Some(RecvAncillaryMessage::ScmRights(mut listeners)) = control.drain().next() else { panic!("no descriptor") };
    let listener = listeners.next().unwrap();
    let kind = fs::read_link(format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&listener))).unwrap();
    assert_eq!(kind, Path::new("anon_inode:seccomp notify"));
    assert_eq!(fs::read_dir(format!("/proc/{}/fd", message["pid"])).unwrap().count(), 3, "the container keeps none");
}
