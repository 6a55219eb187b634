//! A registry on loopback. It hands out tokens, and wants a password for the repositories below `private/`.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;

use aws_lc_rs::digest::{SHA256, digest};
use keelson_pki::Authority;
use serde_json::json;
use tokio_rustls::rustls::{ServerConfig, ServerConnection, StreamOwned};

/// `user:right`, as basic authentication has it.
const ACCOUNT: &str = "dXNlcjpyaWdodA==";

pub struct Registry {
    pub host: String,
    tls: Option<Arc<ServerConfig>>,
    /// By their path below `/v2/`.
    files: Mutex<HashMap<String, Vec<u8>>>,
    /// Stops each layer half way, until the client leaves.
    pub stalls: AtomicBool,
}

impl Registry {
    /// With an authority, it speaks only HTTPS.
    pub fn start(authority: Option<&Authority>) -> Arc<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let identity = authority.map(|authority| authority.issue_server("registry", vec!["127.0.0.1".into()]).unwrap());
        let tls = identity.map(|identity| {
            let mut config = ServerConfig::clone(&keelson_pki::server_config(&identity).unwrap());
            config.alpn_protocols.clear();
            Arc::new(config)
        });
        let host = listener.local_addr().unwrap().to_string();
        let registry = Arc::new(Self { host, tls, files: Mutex::default(), stalls: AtomicBool::new(false) });
        let shared = registry.clone();
        thread::spawn(move || {
            for connection in listener.incoming().flatten() {
                let registry = shared.clone();
                thread::spawn(move || registry.serve(connection));
            }
        });
        registry
    }

    /// Adds an image whose `/data/name` holds the name of its repository, and returns its full name.
    pub fn push(&self, repository: &str) -> String {
        let mut tar = tar::Builder::new(Vec::new());
        let mut header = tar::Header::new_gnu();
        header.set_mode(0o644);
        header.set_size(repository.len() as u64);
        tar.append_data(&mut header, "data/name", repository.as_bytes()).unwrap();
        let mut files = self.files.lock().unwrap();
        let mut store = |blob: Vec<u8>| {
            let name = digest(&SHA256, &blob)
                .as_ref()
                .iter()
                .fold("sha256:".to_owned(), |name, byte| format!("{name}{byte:02x}"));
            let descriptor = json!({"digest": name, "size": blob.len()});
            files.insert(format!("{repository}/blobs/{name}"), blob);
            descriptor
        };
        let layer = store(tar.into_inner().unwrap());
        let config = store(json!({"rootfs": {"diff_ids": [layer["digest"]]}}).to_string().into());
        let manifest = json!({"schemaVersion": 2, "config": config, "layers": [layer]});
        files.insert(format!("{repository}/manifests/1"), manifest.to_string().into());
        format!("{}/{repository}:1", self.host)
    }

    fn serve(&self, connection: TcpStream) -> io::Result<()> {
        let mut first = [0];
        connection.peek(&mut first)?;
        match (&self.tls, first[0].is_ascii_uppercase()) {
            (None, true) => self.answer(connection),
            (Some(tls), false) => {
                self.answer(StreamOwned::new(ServerConnection::new(tls.clone()).unwrap(), connection))
            }
            _ => Ok(()),
        }
    }

    fn answer(&self, mut stream: impl Read + Write) -> io::Result<()> {
        let head: Vec<_> =
            BufReader::new(&mut stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
        let target = head.first().and_then(|line| line.split(' ').nth(1)).unwrap_or_default();
        let path = target.split('?').next().unwrap_or_default();
        let shown = head
            .iter()
            .find_map(|line| line.strip_prefix("authorization: "))
            .map(|value| value.split_once(' ').unwrap());
        let token = |token: &str| (200, json!({"token": token}).to_string().into_bytes());
        let (code, body) = match (path.strip_prefix("/v2/"), shown) {
            (None, None) => token("guest"),
            (None, Some(("Basic", ACCOUNT))) => token("member"),
            (Some(file), Some(("Bearer", token))) if token == "member" || !file.starts_with("private/") => {
                self.files.lock().unwrap().get(file).map_or((404, Vec::new()), |body| (200, body.clone()))
            }
            _ => (401, Vec::new()),
        };
        let scheme = if self.tls.is_some() { "https" } else { "http" };
        let challenge = format!("WWW-Authenticate: Bearer realm=\"{scheme}://{}/token\",service=\"test\"", self.host);
        write!(
            stream,
            "HTTP/1.1 {code} -\r\n{challenge}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n",
            body.len()
        )?;
        if self.stalls.load(Ordering::SeqCst) && body.starts_with(b"data/") {
            stream.write_all(&body[..body.len() / 2])?;
            return io::copy(&mut stream, &mut io::sink()).map(drop);
        }
        stream.write_all(&body).and_then(|()| stream.flush())
    }
}
