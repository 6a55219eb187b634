//! Namespaces of the test's own, and a record of what is in them.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, Write};
use std::os::fd::AsRawFd;

use rustix::mount::{MountPropagationFlags, mount_change};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketType, netlink};
use rustix::thread::{UnshareFlags, unshare_unsafe};

/// Says that this test cannot run here. In CI, where everything must run, that is a failure.
pub fn skip(reason: &str) {
    let thread = std::thread::current();
    let test = thread.name().unwrap_or("a test");
    assert!(std::env::var_os("CI").is_none(), "{test} {reason}, and CI may not skip it");
    // The test runner would swallow `eprintln!`.
    let _ = writeln!(io::stderr(), "SKIPPED: {test} {reason}");
}

/// Moves the calling thread, and so whatever it starts, into new network and mount namespaces with only loopback.
/// Without root it does nothing and returns false.
pub fn isolate() -> bool {
    if !rustix::process::geteuid().is_root() {
        return false;
    }
    // SAFETY: only unsharing the descriptor table can invalidate what other threads hold, and that is not asked for.
    unsafe { unshare_unsafe(UnshareFlags::FS | UnshareFlags::NEWNS | UnshareFlags::NEWNET) }.expect("new namespaces");
    // First cut the ties to the machine's mounts, then look like a machine under systemd.
    for propagation in [MountPropagationFlags::PRIVATE, MountPropagationFlags::SHARED] {
        mount_change("/", propagation | MountPropagationFlags::REC).expect("mounts of our own");
    }
    bring_loopback_up();
    true
}

fn bring_loopback_up() {
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None).expect("a socket");
    let mut ifr_name = [0; libc::IFNAMSIZ];
    ifr_name[..2].copy_from_slice(&b"lo".map(|letter| letter as libc::c_char));
    let request = libc::ifreq { ifr_name, ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_flags: libc::IFF_UP as _ } };
    // SAFETY: SIOCSIFFLAGS reads one `ifreq`, which outlives the call.
    let result = unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &raw const request) };
    assert_eq!(result, 0, "cannot bring lo up: {}", io::Error::last_os_error());
}

/// Gives loopback a further address, in the namespace that [`isolate`] made.
pub(crate) fn add_address(address: std::net::Ipv4Addr) {
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None).expect("a socket");
    let mut ifr_name = [0; libc::IFNAMSIZ];
    ifr_name[..4].copy_from_slice(&b"lo:1".map(|letter| letter as libc::c_char));
    let mut ifru_addr = libc::sockaddr { sa_family: libc::AF_INET as _, sa_data: [0; 14] };
    ifru_addr.sa_data[2..6].copy_from_slice(&address.octets().map(|octet| octet as libc::c_char));
    let request = libc::ifreq { ifr_name, ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_addr } };
    // SAFETY: SIOCSIFADDR reads one `ifreq`, which outlives the call.
    let result = unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFADDR as _, &raw const request) };
    assert_eq!(result, 0, "cannot add {address}: {}", io::Error::last_os_error());
}

/// What the calling thread's namespaces hold, read without the code under test.
#[derive(Debug, PartialEq, Eq)]
pub struct Footprint {
    /// The command lines of other processes in the mount namespace.
    pub processes: BTreeSet<String>,
    pub mounts: BTreeSet<String>,
    pub links: BTreeSet<String>,
    /// IPv4 addresses and routes.
    pub routes: String,
    pub has_firewall_tables: bool,
}

impl Footprint {
    pub fn take() -> Self {
        let own = |name: &str| fs::read_to_string(format!("/proc/thread-self/{name}")).expect("/proc");
        let column = |text: String, index: usize| {
            text.lines().filter_map(|line| Some(line.split_whitespace().nth(index)?.to_owned())).collect()
        };
        let namespace = fs::read_link("/proc/thread-self/ns/mnt").expect("/proc");
        let others = fs::read_dir("/proc").expect("/proc").flatten().filter(|entry| {
            let pid = entry.file_name().to_string_lossy().parse::<u32>();
            pid.is_ok_and(|pid| pid != std::process::id())
                && fs::read_link(entry.path().join("ns/mnt")).is_ok_and(|theirs| theirs == namespace)
        });
        Self {
            processes: others.filter_map(|entry| fs::read_to_string(entry.path().join("cmdline")).ok()).collect(),
            mounts: column(own("mountinfo"), 4),
            links: column(own("net/dev"), 0),
            routes: own("net/fib_trie")
                .lines()
                .filter(|line| line.contains("|--"))
                .map(str::trim)
                .collect::<BTreeSet<_>>()
                .into_iter()
                .collect(),
            has_firewall_tables: has_firewall_tables(),
        }
    }
}

/// Asks nf_tables for its tables, and sees whether the answer starts with one.
fn has_firewall_tables() -> bool {
    let message_type = |verb: libc::c_int| ((libc::NFNL_SUBSYS_NFTABLES << 8 | verb) as u16).to_ne_bytes();
    let mut request = [0; 20];
    request[..4].copy_from_slice(&20u32.to_ne_bytes());
    request[4..6].copy_from_slice(&message_type(libc::NFT_MSG_GETTABLE));
    request[6..8].copy_from_slice(&((libc::NLM_F_REQUEST | libc::NLM_F_DUMP) as u16).to_ne_bytes());
    let socket =
        rustix::net::socket(AddressFamily::NETLINK, SocketType::RAW, Some(netlink::NETFILTER)).expect("netlink");
    rustix::net::send(&socket, &request, SendFlags::empty()).expect("netlink");
    let mut answer = [0; 4096];
    rustix::net::recv(&socket, &mut answer[..], RecvFlags::empty()).expect("netlink");
    answer[4..6] == message_type(libc::NFT_MSG_NEWTABLE)
}
