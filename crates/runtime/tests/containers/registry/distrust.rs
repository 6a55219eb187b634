//! Pulls from registries that misbehave, which the test plays on loopback.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::Arc;

use parking_lot::Mutex;

use super::*;

/// Serves bodies by path to the bearer of the token at `/token`. It claims to have every blob of a repository `vain`.
#[derive(Clone)]
struct Played {
    host: String,
    bodies: Arc<Mutex<HashMap<String, Vec<u8>>>>,
    requests: Arc<Mutex<Vec<String>>>,
}

impl Played {
    fn start() -> Self {
        raise_loopback();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let host = listener.local_addr().unwrap().to_string();
        let registry = Self { host, bodies: Arc::default(), requests: Arc::default() };
        registry.put("/token", br#"{"token":"good"}"#);
        let server = registry.clone();
        std::thread::spawn(move || listener.incoming().flatten().for_each(|client| _ = server.answer(client)));
        registry
    }

    fn answer(&self, mut client: std::net::TcpStream) -> std::io::Result<()> {
        let mut reader = BufReader::new(&client);
        // Anything else is an attempt at TLS.
        if !matches!(reader.fill_buf()?.first(), Some(b'G' | b'H')) {
            return Ok(());
        }
        let head: Vec<_> = reader.lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
        let words: Vec<_> = head[0].split([' ', '?']).collect();
        let (method, path) = (words[0], words[1]);
        self.requests.lock().push(format!("{method} {path}"));
        let (status, body) = match self.bodies.lock().get(path) {
            _ if path != "/token" && !head.iter().any(|line| line.ends_with("Bearer good")) => (401, vec![]),
            _ if method == "HEAD" && path.starts_with("/v2/vain/") => (200, vec![]),
            Some(body) => (200, if method == "GET" { body.clone() } else { vec![] }),
            None => (404, vec![]),
        };
        let challenge = format!("WWW-Authenticate: Bearer service=\"a,b\",realm=\"http://{}/token\"", self.host);
        write!(client, "HTTP/1.1 {status} -\r\n{challenge}\r\nConnection: close\r\n\r\n")?;
        client.write_all(&body)
    }

    fn put(&self, path: &str, body: &[u8]) {
        self.bodies.lock().insert(path.into(), body.into());
    }

    /// Offers a manifest and these blobs, and returns the image's name.
    fn offer(&self, repository: &str, manifest: &[u8], blobs: &[Vec<u8>]) -> String {
        self.put(&format!("/v2/{repository}/manifests/latest"), manifest);
        blobs.iter().for_each(|blob| self.put(&format!("/v2/{repository}/blobs/{}", digest(blob)), blob));
        format!("{}/{repository}", self.host)
    }
}

pub async fn documents_are_bounded(node: &mut Node) {
    let (registry, huge) = (Played::start(), vec![b' '; 17 << 20]);
    let name = registry.offer("app", &huge, &[]);
    assert_fails(node.runtime.pull_image(&name, None).await, "the manifest is larger than 16 MiB");
    let manifest = serde_json::json!({"config": {"digest": digest(&huge), "size": 2}}).to_string();
    registry.offer("app", manifest.as_bytes(), std::slice::from_ref(&huge));
    assert_fails(node.runtime.pull_image(&name, None).await, "the configuration is larger than 16 MiB");
    for (reply, phrase) in [(&huge[..], "the token is larger than 1 MiB"), (br#"{"token":"\n"}"#, "token is invalid")] {
        registry.put("/token", reply);
        assert_fails(node.runtime.pull_image(&name, None).await, phrase);
    }
}

pub async fn naming_a_layer_does_not_grant_it(node: &mut Node) {
    let (home, other) = (Played::start(), Played::start());
    let image = MultiPlatform::new(&[Tar::new().file("private", "").bytes()]);
    let (manifest, whole, no_layer) = (&image.manifests[1], &image.blobs[..], &image.blobs[..2]);
    node.runtime.pull_image(&home.offer("private", manifest, whole), None).await.unwrap();
    for name in [home.offer("copy", manifest, no_layer), other.offer("vain", manifest, no_layer)] {
        assert_fails(node.runtime.pull_image(&name, None).await, "not found");
    }

    // A blob that the repository does have is no proof of another's contents.
    let decoy = gzip(&Tar::new().file("decoy", "").bytes());
    let mut forged: serde_json::Value = serde_json::from_slice(manifest).unwrap();
    forged["layers"][0] = serde_json::json!({"digest": digest(&decoy), "size": decoy.len()});
    let name = home.offer("forged", forged.to_string().as_bytes(), &[image.blobs[1].clone(), decoy]);
    assert_fails(node.runtime.pull_image(&name, None).await, "should have digest");

    for registry in [&home, &other] {
        node.runtime.pull_image(&registry.offer("honest", manifest, whole), None).await.unwrap();
    }
    let fetch = format!("GET /v2/honest/blobs/{}", digest(&image.blobs[2]));
    assert_eq!([home, other].map(|registry| registry.requests.lock().contains(&fetch)), [false, true]);
    assert_eq!(node.stored("layers"), 1);
}
