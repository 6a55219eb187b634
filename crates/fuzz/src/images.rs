//! Image archives and the layers in them.
//!
//! Checksums and digests would stop nearly every input at the door, so the targets compute them.

use std::fs;
use std::path::Path;

use aws_lc_rs::digest::{SHA256, digest};
use keelson_runtime::ImageStore;
use tar::{Builder, EntryType, Header};

use crate::{Target, texts};

/// How far below the scratch directory the store is, and so how often an input may say `..`.
const DEPTH: usize = 6;

/// Each line is an entry: the tar type flag, a path, and a link's target or a file's contents.
pub const LAYER: Target = Target {
    name: "image-layer",
    seeds: || {
        texts(&[
            "5 etc \n0 etc/passwd root\n1 etc/copy etc/passwd\n0 etc/.wh.group \n0 var/.wh..wh..opq \n6 fifo ",
            "2 up ../..\n0 up/file text\n2 root /\n5 root/dir \n1 hard up/file",
            "x attributes 16 path=renamed\n0 a b\nL long a/b/c\n0 short text\n3 dev/null ",
        ])
    },
    check: |input| {
        let text = String::from_utf8_lossy(input);
        if text.matches("..").count() > DEPTH {
            return;
        }
        import(|scratch| {
            let layer = layer(&text, scratch);
            let config = format!(r#"{{"rootfs":{{"type":"layers","diff_ids":["sha256:{}"]}}}}"#, sha256(&layer));
            let manifest = r#"[{"Config":"config","RepoTags":["a:1"],"Layers":["layer"]}]"#;
            archive(&[("manifest.json", manifest.as_bytes()), ("config", config.as_bytes()), ("layer", &layer)])
        });
    },
};

/// The lines are an OCI index, manifest and configuration. `NEXT` stands for the digest of the following one.
pub const DOCUMENTS: Target = Target {
    name: "image-documents",
    seeds: || {
        texts(&[
            r#"{"schemaVersion":2,"manifests":[{"digest":"NEXT","size":1,"annotations":{"io.containerd.image.name":"a:1"}}]}
{"schemaVersion":2,"config":{"mediaType":"application/vnd.oci.image.config.v1+json","digest":"NEXT","size":1},"layers":[]}
{"os":"linux","config":{"User":"a:b","Env":["A=b"],"Cmd":null},"rootfs":{"type":"layers","diff_ids":[]}}"#,
        ])
    },
    check: |input| {
        let (mut members, mut next) = (Vec::new(), String::new());
        for line in String::from_utf8_lossy(input).lines().rev() {
            let document = line.replace("NEXT", &format!("sha256:{next}"));
            next = sha256(document.as_bytes());
            members.push((format!("blobs/sha256/{next}"), document));
        }
        let index = members.last().map(|(_, document)| ("index.json", document.as_bytes()));
        let blobs = members.iter().map(|(name, document)| (name.as_str(), document.as_bytes()));
        import(|_| archive(&blobs.chain(index).collect::<Vec<_>>()));
    },
};

/// Whatever becomes of the import, the store still opens, and nothing has appeared outside it.
fn import(make_archive: impl FnOnce(&Path) -> Vec<u8>) {
    // An import syncs, which on a disk would take nearly all the time.
    let scratch = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).expect("a scratch directory");
    let data_dir = (0..DEPTH).fold(scratch.path().to_owned(), |dir, _| dir.join("d"));
    let (store, file) = (ImageStore::open(&data_dir).expect("a new store"), data_dir.join("archive"));
    fs::write(&file, make_archive(scratch.path())).expect("room for the archive");
    let imported = store.import(&file);
    assert_eq!(store.list().expect("a readable store").is_empty(), imported.is_err());
    for dir in data_dir.ancestors().skip(1).take(DEPTH) {
        assert_eq!(fs::read_dir(dir).expect("a parent of the store").count(), 1, "in {}", dir.display());
    }
}

/// Absolute paths are moved below `scratch`, where an escape can be seen and does no harm.
fn layer(entries: &str, scratch: &Path) -> Vec<u8> {
    let mut builder = Builder::new(Vec::new());
    for line in entries.lines() {
        let mut words = line.splitn(3, ' ').map(|word| match word.starts_with('/') {
            true => format!("{}{word}", scratch.display()),
            false => word.replace("=/", &format!("={}/", scratch.display())),
        });
        let [kind, path, rest] = [(); 3].map(|()| words.next().unwrap_or_default());
        let kind = EntryType::new(kind.bytes().next().unwrap_or_default());
        let (link, contents) = match kind {
            EntryType::Link | EntryType::Symlink => (rest, String::new()),
            EntryType::Regular | EntryType::XHeader => (String::new(), rest + "\n"),
            _ => (String::new(), rest),
        };
        append(&mut builder, kind, &path, &link, contents.as_bytes());
    }
    builder.into_inner().expect("a write to memory")
}

fn archive(members: &[(&str, &[u8])]) -> Vec<u8> {
    let mut builder = Builder::new(Vec::new());
    members.iter().for_each(|(name, contents)| append(&mut builder, EntryType::Regular, name, "", contents));
    builder.into_inner().expect("a write to memory")
}

/// Writes the names as they are, since the builder would refuse the interesting ones.
fn append(builder: &mut Builder<Vec<u8>>, kind: EntryType, path: &str, link: &str, contents: &[u8]) {
    let mut header = Header::new_gnu();
    let fields = header.as_old_mut();
    for (field, text) in [(&mut fields.name, path), (&mut fields.linkname, link)] {
        field.iter_mut().zip(text.bytes()).for_each(|(slot, byte)| *slot = byte);
    }
    header.set_entry_type(kind);
    header.set_size(contents.len() as u64);
    header.set_mode(0o755);
    header.set_uid(0);
    header.set_gid(0);
    header.set_cksum();
    builder.append(&header, contents).expect("a write to memory");
}

fn sha256(bytes: &[u8]) -> String {
    digest(&SHA256, bytes).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}
