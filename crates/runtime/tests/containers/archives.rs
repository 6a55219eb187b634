//! Builds layers, images and archives in memory.

use std::io::Write;

use serde_json::{Value, json};
use tar::{EntryType, Header};

pub const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
pub const INDEX: &str = "application/vnd.oci.image.index.v1+json";

pub struct Tar(tar::Builder<Vec<u8>>);

impl Tar {
    pub fn new() -> Self {
        Self(tar::Builder::new(Vec::new()))
    }

    pub fn file(self, path: &str, contents: impl AsRef<[u8]>) -> Self {
        self.entry(path, EntryType::Regular, contents.as_ref(), |_| {})
    }

    pub fn link(self, kind: EntryType, path: &str, target: &str) -> Self {
        self.entry(path, kind, b"", |header| header.set_link_name_literal(target).unwrap())
    }

    /// Gives the next entry an extended attribute.
    pub fn xattr(mut self, name: &str, value: &[u8]) -> Self {
        self.0.append_pax_extensions([(&*format!("SCHILY.xattr.{name}"), value)]).unwrap();
        self
    }

    pub fn entry(mut self, path: &str, kind: EntryType, contents: &[u8], change: impl FnOnce(&mut Header)) -> Self {
        let mut header = Header::new_ustar();
        header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
        header.set_entry_type(kind);
        header.set_mode(0o644);
        header.set_mtime(1000);
        header.set_size(contents.len() as u64);
        change(&mut header);
        header.set_cksum();
        self.0.append(&header, contents).unwrap();
        self
    }

    pub fn bytes(self) -> Vec<u8> {
        self.0.into_inner().unwrap()
    }
}

pub fn digest(bytes: &[u8]) -> String {
    let hash = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, bytes);
    hash.as_ref().iter().fold("sha256:".to_owned(), |digest, byte| format!("{digest}{byte:02x}"))
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

pub fn zstd(bytes: &[u8]) -> Vec<u8> {
    zstd::encode_all(bytes, 1).unwrap()
}

pub fn config(run: Value, layers: &[Vec<u8>]) -> Vec<u8> {
    let diff_ids: Vec<_> = layers.iter().map(|layer| digest(layer)).collect();
    json!({"os": "linux", "config": run, "rootfs": {"type": "layers", "diff_ids": diff_ids}}).to_string().into()
}

pub fn docker_archive(name: &str, config: &[u8], layers: &[Vec<u8>]) -> Vec<u8> {
    let members: Vec<_> = (0..layers.len()).map(|number| format!("{number}/layer.tar")).collect();
    let manifest = json!([{"Config": "config.json", "RepoTags": [name], "Layers": members}]);
    let tar = members.iter().zip(layers).fold(Tar::new(), |tar, (member, layer)| tar.file(member, layer));
    tar.file("config.json", config).file("manifest.json", manifest.to_string()).bytes()
}

/// An image for two platforms, of which only this machine's has any content. Its layers alternate gzip and zstd.
pub struct MultiPlatform {
    pub blobs: Vec<Vec<u8>>,
    pub manifests: [Vec<u8>; 2],
    pub index: Vec<u8>,
}

impl MultiPlatform {
    pub fn new(layers: &[Vec<u8>]) -> Self {
        let compressed = layers.iter().zip([gzip, zstd].iter().cycle()).map(|(layer, compress)| compress(layer));
        let mut blobs = vec![config(json!({}), &[]), config(json!({}), layers)];
        blobs.extend(compressed);
        let manifests = [(&blobs[0], &[][..]), (&blobs[1], &blobs[2..])].map(|(config, layers)| {
            let config = descriptor("application/vnd.oci.image.config.v1+json", config);
            let layers: Vec<_> =
                layers.iter().map(|l| descriptor("application/vnd.oci.image.layer.v1.tar+gzip", l)).collect();
            json!({"schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": layers})
                .to_string()
                .into_bytes()
        });
        let ours = std::env::consts::ARCH.replace("x86_64", "amd64").replace("aarch64", "arm64");
        let mut entries = manifests.each_ref().map(|manifest| descriptor(MANIFEST, manifest));
        entries[0]["platform"] = json!({"os": "linux", "architecture": "mips"});
        entries[1]["platform"] = json!({"os": "linux", "architecture": ours});
        let index = json!({"schemaVersion": 2, "mediaType": INDEX, "manifests": entries}).to_string().into();
        Self { blobs, manifests, index }
    }

    pub fn archive(&self, name: &str) -> Vec<u8> {
        let mut entry = descriptor(INDEX, &self.index);
        entry["annotations"] = json!({"org.opencontainers.image.ref.name": name});
        let blobs = self.blobs.iter().chain(&self.manifests).chain([&self.index]);
        let tar =
            blobs.fold(Tar::new(), |tar, blob| tar.file(&format!("blobs/{}", digest(blob).replace(':', "/")), blob));
        tar.file("index.json", json!({"schemaVersion": 2, "manifests": [entry]}).to_string()).bytes()
    }
}

fn descriptor(media_type: &str, content: &[u8]) -> Value {
    json!({"mediaType": media_type, "digest": digest(content), "size": content.len()})
}
