//! Debian's containerd with runc and a CNI bridge, in the calling thread's namespaces.

use std::fs;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;

use aws_lc_rs::digest::{SHA256, digest};
use keelson_e2e::{Cluster, Process, until};
use serde_json::json;
use tempfile::TempDir;

/// Has every applet of BusyBox in `/bin`, and sleeps unless told otherwise. It serves as the sandbox image too.
pub const BUSYBOX: &str = "localhost/busybox:test";

/// Must outlive the cluster, whose reset needs it: declare its variable first.
pub struct Containerd {
    daemon: Option<Process>,
    folder: TempDir,
}

impl Containerd {
    /// Starts it with [`BUSYBOX`] and no network.
    pub fn start(cluster: &Cluster) -> Self {
        assert!(cluster.is_isolated(), "containerd needs root");
        // Shims and CNI plugins have fixed paths below these.
        for path in ["/run", "/var/lib"] {
            run(Command::new("mount").args(["-t", "tmpfs", "tmpfs", path]));
        }
        let mut this = Self { daemon: None, folder: tempfile::tempdir().unwrap() };
        let folder = this.folder.path().display();
        let config = format!(
            r#"version = 2
            root = "{folder}/root"
            disabled_plugins = ["io.containerd.internal.v1.opt"]
            [plugins."io.containerd.grpc.v1.cri"]
            sandbox_image = "{BUSYBOX}"
            restrict_oom_score_adj = true
            cni = {{bin_dir = "/usr/lib/cni", conf_dir = "{folder}/cni"}}"#
        );
        fs::write(this.path("config.toml"), config).unwrap();
        fs::create_dir(this.path("cni")).unwrap();
        this.resume();
        fs::write(this.path("image.tar"), busybox_archive()).unwrap();
        this.ctr(&["images", "import", this.path("image.tar").to_str().unwrap()]);
        this
    }

    pub fn socket(&self) -> &Path {
        Path::new("/run/containerd/containerd.sock")
    }

    /// The socket as `--runtime` takes it.
    pub fn url(&self) -> String {
        format!("unix://{}", self.socket().display())
    }

    /// Gives pods addresses from `subnet` on a bridge, and host ports.
    pub fn configure_network(&self, subnet: &str) {
        let ipam = json!({"type": "host-local", "subnet": subnet});
        let plugins = json!([
            {"type": "bridge", "bridge": "cni0", "isDefaultGateway": true, "hairpinMode": true, "ipam": ipam},
            {"type": "portmap", "capabilities": {"portMappings": true}},
        ]);
        let config = json!({"cniVersion": "1.0.0", "name": "test", "plugins": plugins});
        fs::write(self.path("cni/test.conflist"), config.to_string()).unwrap();
    }

    /// Kills the daemon. Containers keep running.
    pub fn kill(&mut self) {
        self.daemon = None;
    }

    pub fn resume(&mut self) {
        self.daemon = Some(Process::spawn(
            Command::new("containerd").args(["--log-level=warn", "--config"]).arg(self.path("config.toml")),
        ));
        until("containerd to listen", || UnixStream::connect(self.socket()).ok());
    }

    /// Runs `ctr` on Kubernetes' containers and images.
    #[track_caller]
    pub fn ctr(&self, arguments: &[&str]) -> String {
        run(Command::new("ctr").args(["--namespace", "k8s.io"]).args(arguments))
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }
}

impl Drop for Containerd {
    /// Ends what a failed test, or another client, has left running.
    fn drop(&mut self) {
        if self.daemon.is_none() {
            self.resume();
        }
        let ctr = |arguments: &[&str]| Command::new("ctr").args(["--namespace", "k8s.io"]).args(arguments).output();
        let tasks = ctr(&["tasks", "list", "--quiet"]).map(|output| output.stdout).unwrap_or_default();
        for task in String::from_utf8_lossy(&tasks).lines() {
            let _ = ctr(&["tasks", "delete", "--force", task]);
        }
    }
}

/// [`BUSYBOX`], as `docker save` would write it.
pub fn busybox_archive() -> Vec<u8> {
    let mut layer = tar::Builder::new(Vec::new());
    append(&mut layer, "bin/busybox", &fs::read("/bin/busybox").expect("busybox-static"));
    for applet in run(Command::new("/bin/busybox").arg("--list")).lines().filter(|name| *name != "busybox") {
        let mut header = header(0);
        header.set_entry_type(tar::EntryType::Symlink);
        layer.append_link(&mut header, format!("bin/{applet}"), "busybox").unwrap();
    }
    let layer = layer.into_inner().unwrap();
    let hash: String = digest(&SHA256, &layer).as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
    let config = json!({
        "architecture": if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" },
        "os": "linux",
        "config": {"Env": ["PATH=/bin"], "Cmd": ["sleep", "2147483647"]},
        "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{hash}")]},
    });
    let manifest = json!([{"Config": "config.json", "RepoTags": [BUSYBOX], "Layers": ["layer.tar"]}]);
    let mut archive = tar::Builder::new(Vec::new());
    append(&mut archive, "layer.tar", &layer);
    append(&mut archive, "config.json", config.to_string().as_bytes());
    append(&mut archive, "manifest.json", manifest.to_string().as_bytes());
    archive.into_inner().unwrap()
}

fn header(size: usize) -> tar::Header {
    let mut header = tar::Header::new_gnu();
    header.set_size(size as u64);
    header.set_mode(0o755);
    header.set_uid(0);
    header.set_gid(0);
    header
}

fn append(archive: &mut tar::Builder<Vec<u8>>, path: &str, data: &[u8]) {
    archive.append_data(&mut header(data.len()), path, data).unwrap();
}

#[track_caller]
fn run(command: &mut Command) -> String {
    Process::spawn(command).finish().succeeded()
}
