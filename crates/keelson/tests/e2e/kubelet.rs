//! Upstream's kubelet, with containerd, as a node of our control plane.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::process::Command;

use keelson_e2e::{Process, becomes, fetch, skip, until};
use keelson_pki::ClusterPki;
use keelson_primitives::JsonExt;
use keelson_primitives::names::random_suffix;
use serde_json::json;

use crate::containerd::{BUSYBOX, Containerd};
use crate::fixtures::*;

const NODE_ADDRESS: &str = "192.0.2.1";
/// The kubelet overwrites these machine-wide settings unless it finds these values.
const SYSCTLS: [(&str, &str); 6] = [
    ("vm/overcommit_memory", "1"),
    ("vm/panic_on_oom", "0"),
    ("kernel/panic", "10"),
    ("kernel/panic_on_oops", "1"),
    ("kernel/keys/root_maxkeys", "1000000"),
    ("kernel/keys/root_maxbytes", "25000000"),
];

/// Keeps a kubelet in the calling thread's mount namespace from changing the machine.
struct Enclosure {
    /// The name of a new cgroup that stands in for the root of each hierarchy.
    name: String,
    /// Its parents, which no path leads to any more.
    parents: Vec<File>,
}

impl Enclosure {
    fn new(folder: &Path) -> Self {
        run_line("mount -t tmpfs tmpfs /var/log");
        run_line("mount --bind /proc/sys/net /proc/sys/net");
        run_line("mount --make-rprivate /proc");
        run_line("mount --rbind /proc/sys /proc/sys");
        run_line("mount -o remount,bind,ro /proc/sys");
        for (name, value) in SYSCTLS {
            let file = folder.join(name.replace('/', "."));
            fs::write(&file, value).unwrap();
            bind(&file, &Path::new("/proc/sys").join(name));
        }

        let mut this = Self { name: format!("kubelet-{}", random_suffix()), parents: Vec::new() };
        let aside = folder.join("cgroup");
        fs::create_dir(&aside).unwrap();
        for membership in fs::read_to_string("/proc/self/cgroup").unwrap().lines() {
            let [_, controllers, own] = Vec::from_iter(membership.splitn(3, ':'))[..] else { continue };
            let hierarchy = if controllers.is_empty() { "unified" } else { controllers.trim_start_matches("name=") };
            let Ok(mount_point) = Path::new("/sys/fs/cgroup").join(hierarchy).canonicalize() else { continue };
            let parent = mount_point.join(own.trim_start_matches('/'));
            let child = parent.join(&this.name);
            fs::create_dir(&child).unwrap();
            this.parents.push(File::open(&parent).unwrap());
            for file in ["cpuset.cpus", "cpuset.mems"].into_iter().filter(|_| controllers.contains("cpuset")) {
                fs::write(child.join(file), fs::read(parent.join(file)).unwrap()).unwrap();
            }
            // runc would find a mount that is only covered.
            bind(&child, &aside);
            unmount(&mount_point);
            bind(&aside, &mount_point);
            unmount(&aside);
        }
        this
    }
}

impl Drop for Enclosure {
    fn drop(&mut self) {
        for parent in &self.parents {
            let cgroup = PathBuf::from(format!("/proc/self/fd/{}/{}", parent.as_raw_fd(), self.name));
            // A cgroup is busy until the kernel has ended its last process.
            until("the kubelet's cgroups to go", || remove_cgroup(&cgroup).ok());
        }
    }
}

fn bind(source: &Path, target: &Path) {
    Process::spawn(Command::new("mount").arg("--bind").args([source, target])).finish().succeeded();
}

fn unmount(target: &Path) {
    Process::spawn(Command::new("umount").arg("--lazy").arg(target)).finish().succeeded();
}

fn remove_cgroup(cgroup: &Path) -> std::io::Result<()> {
    let mut children = fs::read_dir(cgroup)?.flatten().map(|entry| entry.path()).filter(|path| path.is_dir());
    children.try_for_each(|child| remove_cgroup(&child))?;
    fs::remove_dir(cgroup)
}

#[test]
#[ignore = "needs kubelet and containerd"]
fn upstreams_kubelet_runs_pods_for_our_control_plane() {
    let Some(mut cluster) = cluster_with_root() else { return };
    if !Path::new("/sys/fs/cgroup/memory/tasks").exists() {
        return skip("needs cgroup v1 to enclose a kubelet");
    }
    let api = cluster.up(&["--components", "api,controllers,scheduler"]);
    let folder = cluster.folder();
    let _enclosure = Enclosure::new(folder);
    let containerd = Containerd::start(&cluster);
    containerd.configure_network("10.244.0.0/24");
    run_line(&format!("ip address add {NODE_ADDRESS}/32 dev lo"));

    let authority = ClusterPki::open(&cluster.data_dir().join("pki")).unwrap().authority;
    let kubeconfig = kubeconfig(folder, &authority, "system:node:upstream", Some("system:nodes"));
    let config = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": containerd.url(),
        "authentication": {"x509": {"clientCAFile": cluster.data_dir().join("pki/ca.crt")}},
        "volumePluginDir": "/var/lib/kubelet/flex",
        "resolvConf": "",
        "makeIPTablesUtilChains": false,
        "failSwapOn": false,
        "oomScoreAdj": 0,
        "imageGCHighThresholdPercent": 100,
        "evictionHard": {"memory.available": "1Mi"},
    });
    fs::write(folder.join("kubelet.json"), config.to_string()).unwrap();
    let mut command = Command::new("kubelet");
    command.arg("--config").arg(folder.join("kubelet.json")).arg("--kubeconfig").arg(kubeconfig);
    let kubelet = Process::spawn(command.args(["--hostname-override", "upstream", "--node-ip", NODE_ADDRESS]));

    api.create(CONFIG_MAPS, &json!({"metadata": {"name": "site"}, "data": {"index.html": "from a ConfigMap"}}));
    let container = json!({
        "name": "web",
        "image": BUSYBOX,
        "command": ["sh", "-c", "echo serving; exec httpd -f -p 8080 -h /site"],
        "volumeMounts": [{"name": "site", "mountPath": "/site"}],
        "readinessProbe": {"httpGet": {"port": 8080}, "periodSeconds": 1},
    });
    let volume = json!({"name": "site", "configMap": {"name": "site"}});
    let spec = json!({"containers": [container], "volumes": [volume], "terminationGracePeriodSeconds": 1});
    until("the default service account", || api.find("/api/v1/namespaces/default/serviceaccounts/default"));
    let path = start_pod(&api, &pod("web", spec));

    let address = format!("{}:8080", api.get(&path).str_at("status.podIP"));
    assert_eq!(fetch(address.parse().unwrap()).unwrap(), "from a ConfigMap");
    assert_eq!(api.call("GET", &format!("{path}/log")).send().text(), "serving\n");
    let token = api.exec(&path, &["cat", "/var/run/secrets/kubernetes.io/serviceaccount/token"], b"").stdout;
    let review = json!({"spec": {"token": String::from_utf8(token).unwrap()}});
    let review = api.create("/apis/authentication.k8s.io/v1/tokenreviews", &review);
    assert_eq!(review.str_at("status.user.username"), "system:serviceaccount:default:default");
    assert_eq!(api.exec(&path, &["sh", "-c", "exit 7"], b"").exit_code, 7);
    assert_eq!(api.exec(&path, &["cat"], b"there and back").stdout, b"there and back");
    assert!(crate::streams::fetch_through_tunnel(&api, &path, 8080).ends_with("from a ConfigMap"));
    becomes(|| api.call("GET", "/api/v1/nodes/upstream/proxy/healthz").send().text(), "ok");
    until("the node's lease", || api.find("/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/upstream"));

    api.delete(&path);
    api.wait_until_gone(&path);
    assert!(!kubelet.output().contains("is forbidden"));
}
