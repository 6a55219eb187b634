//! Pulls from a real registry, on loopback in the test's network namespace.

mod distrust;

use std::fs;
use std::process::Stdio;

use keelson_runtime::*;
use oci_client::client::{Client, ClientConfig, ClientProtocol};
use oci_client::secrets;

pub use self::distrust::*;
use crate::archives::*;
use crate::fixture::*;

const ADDRESS: &str = "127.0.0.1:5000";
/// The user `user` with the password `secret`.
const HTPASSWD: &str = "user:$2b$04$0gpMeUoUQEFQQqjsXwrg4OldBb/lOIPK/qxehxakza2RMwFshGSIy";

pub async fn images_are_pulled(node: &mut Node) {
    raise_loopback();
    let dir = node.scratch.path();
    let settings = serde_json::json!({
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": dir.join("registry")}},
        "http": {"addr": ADDRESS},
        "auth": {"htpasswd": {"realm": "test", "path": dir.join("htpasswd")}},
    });
    fs::write(dir.join("htpasswd"), HTPASSWD).unwrap();
    fs::write(dir.join("registry.yaml"), settings.to_string()).unwrap();
    let mut serve = tokio::process::Command::new("docker-registry");
    serve.arg("serve").arg(dir.join("registry.yaml")).kill_on_drop(true);
    let Ok(_server) = serve.stdout(fs::File::create(dir.join("access.log")).unwrap()).stderr(Stdio::null()).spawn()
    else {
        return crate::skip("docker-registry is not installed");
    };
    eventually(|| std::net::TcpStream::connect(ADDRESS).is_ok()).await;

    let layers = ["first", "second", "third", "fourth"].map(|name| Tar::new().file(name, name).bytes());
    let (image, name) = (MultiPlatform::new(&layers), format!("{ADDRESS}/team/app:1"));
    push(&image, &name).await;
    let auth = |password: &str| Some(RegistryAuth::Basic { username: "user".into(), password: password.into() });
    assert_fails(node.runtime.pull_image(&name, None).await, "pull access denied");
    assert_fails(node.runtime.pull_image(&name, auth("wrong")).await, "pull access denied");
    assert_fails(
        node.runtime.pull_image(&format!("{ADDRESS}/team/app:2"), auth("secret")).await,
        "not found: manifest unknown",
    );
    assert_fails(
        node.runtime.pull_image("127.0.0.1:5001/app", None).await,
        "cannot reach the registry: Connection refused",
    );

    let pulls = futures_util::future::try_join_all([(); 4].map(|()| node.runtime.pull_image(&name, auth("secret"))));
    let pulled = pulls.await.unwrap().remove(0);
    let pinned = format!("{ADDRESS}/team/app@{}", digest(&image.index));
    assert_eq!((&pulled.id, &pulled.digests), (&digest(&image.blobs[1]), &vec![pinned.clone()]));
    assert_eq!(node.output(node.config_in(&name, &["cat /first", "cat /fourth"])).await, ["first", "fourth"]);
    assert_eq!(node.runtime.containers(None).await.unwrap()[0].image_ref, pinned);
    assert_eq!(node.runtime.pull_image(&pinned, auth("secret")).await, Ok(pulled));
    let fetch = format!("GET /v2/team/app/blobs/{}", digest(&image.blobs[2]));
    assert_eq!(fs::read_to_string(dir.join("access.log")).unwrap().matches(&fetch).count(), 1);

    // The registry serves whatever its disk holds.
    let (other, name) = (MultiPlatform::new(&[Tar::new().file("other", "").bytes()]), format!("{ADDRESS}/team/app:3"));
    push(&other, &name).await;
    let hex = digest(&other.blobs[2]).split_off(7);
    let mut damaged = other.blobs[2].clone();
    damaged[4] ^= 1;
    fs::write(dir.join(format!("registry/docker/registry/v2/blobs/sha256/{}/{hex}/data", &hex[..2])), damaged).unwrap();
    assert_fails(node.runtime.pull_image(&name, auth("secret")).await, "digest");
    assert_eq!((node.runtime.image(&name).await, node.stored("layers"), node.stored("staging")), (Ok(None), 4, 0));
}

async fn push(image: &MultiPlatform, name: &str) {
    let (http_proxy, no_proxy) = (Some("http://localhost".into()), Some("127.0.0.1".into()));
    let client =
        Client::new(ClientConfig { protocol: ClientProtocol::Http, http_proxy, no_proxy, ..Default::default() });
    let name: oci_client::Reference = name.parse().unwrap();
    client.store_auth_if_needed(ADDRESS, &secrets::RegistryAuth::Basic("user".into(), "secret".into())).await;
    for blob in &image.blobs {
        client.push_blob(&name, blob.clone(), &digest(blob)).await.unwrap();
    }
    for manifest in &image.manifests {
        let by_digest = name.clone_with_digest(digest(manifest));
        client.push_manifest_raw(&by_digest, manifest.clone(), MANIFEST.parse().unwrap()).await.unwrap();
    }
    client.push_manifest_raw(&name, image.index.clone(), INDEX.parse().unwrap()).await.unwrap();
}

fn raise_loopback() {
    let socket = std::net::UdpSocket::bind("0.0.0.0:0").unwrap();
    // SAFETY: the request is plain data, for which zeros are valid, and it outlives the call that reads it.
    let result = unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        request.ifr_name[..2].copy_from_slice(&[b'l' as _, b'o' as _]);
        request.ifr_ifru.ifru_flags = libc::IFF_UP as _;
        libc::ioctl(std::os::fd::AsRawFd::as_raw_fd(&socket), libc::SIOCSIFFLAGS as _, &request)
    };
    assert_eq!(result, 0);
}
