//! Graceful shutdown, with the test as the system bus and logind.

use std::io::{BufRead, BufReader, IoSlice, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::Command;
use std::time::Duration;

use keelson_e2e::{Process, find_condition, has_condition};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};

use super::*;

const PATIENCE: Option<Duration> = Some(Duration::from_secs(90));

struct Logind(BufReader<UnixStream>);

impl Logind {
    /// Takes the node through its greeting, up to its first request for a lock.
    fn accept(listener: &UnixListener) -> Self {
        listener.set_nonblocking(true).unwrap();
        let (socket, _) = until("the node to connect", || listener.accept().ok());
        socket.set_read_timeout(PATIENCE).unwrap();
        let mut bus = Self(BufReader::new(socket));
        for answer in ["OK 0\r\n", "AGREE_UNIX_FD\r\n", ""] {
            bus.0.read_line(&mut String::new()).unwrap();
            bus.0.get_mut().write_all(answer.as_bytes()).unwrap();
        }
        let an_hour = [&b"\x01t\0\0\0\0\0\0"[..], &3_600_000_000_u64.to_le_bytes()].concat();
        for (call, body) in [("Hello", &[][..]), ("PrepareForShutdown", &[]), ("InhibitDelayMaxUSec", &an_hour)] {
            let reply = bus.reply_to(call, body);
            bus.0.get_mut().write_all(&reply).unwrap();
        }
        bus
    }

    /// Reads a call, which must mention `word`.
    fn reply_to(&mut self, word: &str, body: &[u8]) -> Vec<u8> {
        let mut head = [0; 16];
        self.0.read_exact(&mut head).unwrap();
        let number = |at: usize| u32::from_le_bytes(head[at..at + 4].try_into().unwrap()) as usize;
        let mut rest = vec![0; number(12).next_multiple_of(8) + number(4)];
        self.0.read_exact(&mut rest).unwrap();
        assert!(String::from_utf8_lossy(&rest).contains(word), "{word} in {rest:?}");
        message(2, &[b"\x05\x01u\0", &head[8..12]].concat(), body)
    }

    /// Returns a socket that ends when the node lets go of the lock.
    fn grant_lock(&mut self) -> UnixStream {
        let (reply, (ours, theirs)) = (self.reply_to("delay", &[0; 4]), UnixStream::pair().unwrap());
        let (mut space, lock) = ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [theirs.as_fd()]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&lock));
        sendmsg(self.0.get_ref(), &[IoSlice::new(&reply)], &mut control, SendFlags::empty()).unwrap();
        ours.set_read_timeout(PATIENCE).unwrap();
        ours
    }

    fn announce(&mut self, shutting_down: bool) {
        let signal = message(4, b"\x03\x01s\0\x12\0\0\0PrepareForShutdown\0", &[shutting_down.into(), 0, 0, 0]);
        self.0.get_mut().write_all(&signal).unwrap();
    }
}

fn message(kind: u8, field: &[u8], body: &[u8]) -> Vec<u8> {
    let numbers = [body.len(), 1, field.len()].map(|number| (number as u32).to_le_bytes());
    let mut message = [&[b'l', kind, 0, 1], numbers.as_flattened(), field].concat();
    message.resize(message.len().next_multiple_of(8), 0);
    [&message, body].concat()
}

#[test]
fn a_shutdown_waits_for_pods_in_order_of_priority() {
    let Some(cluster) = cluster_with_root() else { return };
    let socket = cluster.folder().join("bus");
    let listener = UnixListener::bind(&socket).unwrap();
    let mut up = Command::new(env!("CARGO_BIN_EXE_keelson"));
    up.env("DBUS_SYSTEM_BUS_ADDRESS", format!("unix:path={}", socket.display()));
    up.arg("--data-dir").arg(cluster.data_dir()).args(["up", "--node-name", "n1"]);
    let mut server =
        Process::spawn(up.args(["--shutdown-grace-period=60s", "--shutdown-grace-period-critical-pods=30s"]));
    server.line_after("export KUBECONFIG=");
    let (api, mut logind) = (Api::open(&cluster.kubeconfig()), Logind::accept(&listener));
    let mut lock = logind.grant_lock();

    until("the default service account", || api.find("/api/v1/namespaces/default/serviceaccounts/default"));
    let noting = |name: &str, class: &str| {
        let main = sharing("main", &format!("await-signal 15 ; add-line /shared/order {name}"), json!({}));
        let volume = json!({"name": "shared", "hostPath": {"path": cluster.folder()}});
        pod(name, json!({"nodeName": "n1", "priorityClassName": class, "containers": [main], "volumes": [volume]}))
    };
    let paths = [noting("critical", "system-node-critical"), noting("plain", "")].map(|pod| start_pod(&api, &pod));
    paths.iter().for_each(|path| drop(await_log(&api, path, "main", "waiting")));
    logind.announce(true);
    assert_eq!(lock.read(&mut [0]).unwrap(), 0);
    assert_eq!(std::fs::read_to_string(cluster.folder().join("order")).unwrap(), "plain\ncritical\n");
    let failed = |path: &str| api.wait_for(path, |pod| pod.str_at("status.phase") == "Failed");
    for pod in paths.map(|path| failed(&path)) {
        assert_eq!(pod.str_at("status.reason"), "Terminated");
        assert_eq!(find_condition(&pod, "DisruptionTarget").unwrap()["reason"], "TerminationByKubelet");
    }
    api.wait_for("/api/v1/nodes/n1", |node| !has_condition(node, "Ready"));
    api.create(PODS, &noting("late", ""));
    assert_eq!(failed(&format!("{PODS}/late")).str_at("status.reason"), "NodeShutdown");

    logind.announce(false);
    logind.grant_lock();
    api.wait_for_condition("/api/v1/nodes/n1", "Ready");
}
