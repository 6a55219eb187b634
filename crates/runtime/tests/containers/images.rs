//! Importing and removing images, and what their layers add up to.

use std::fs;

use keelson_runtime::*;
use serde_json::json;
use tar::EntryType;

use crate::archives::*;
use crate::fixture::*;

/// Imports beside the running runtime, as the command line does.
fn import(node: &Node, archive: &[u8]) -> Result<Vec<Image>> {
    let path = node.scratch.path().join("archive");
    fs::write(&path, archive).unwrap();
    ImageStore::open(&node.data_dir)?.import(&path)
}

fn simple(name: &str, layer: Tar) -> Vec<u8> {
    let layers = [layer.bytes()];
    docker_archive(name, &config(json!({}), &layers), &layers)
}

/// A few blocks that stand for a file of 4 GiB.
fn sparse_bomb() -> Vec<u8> {
    let layer = Tar::new().entry("", EntryType::GNUSparse, b"", |header| {
        *header = tar::Header::new_gnu();
        header.set_path("hollow").unwrap();
        header.set_entry_type(EntryType::GNUSparse);
        header.set_size(0);
        let gnu = header.as_gnu_mut().unwrap();
        gnu.set_real_size(4 << 30);
        gnu.sparse[0].set_offset(4 << 30);
        gnu.sparse[0].set_length(0);
    });
    simple("bad", layer)
}

pub async fn layers_stack(node: &mut Node) {
    let base = ["etc/passwd", "gone", "opaque/old", "merged/old", "remade/old"];
    let base = base.iter().fold(Tar::new(), |tar, path| tar.file(path, "base")).bytes();
    let top = Tar::new()
        .file(".wh.gone", "")
        .file("opaque/new", "")
        .file("opaque/.wh..wh..opq", "")
        .file("merged/new", "")
        .file("remade/new", "")
        .file(".wh.remade", "")
        .file("accounts", "app:x:999:998::/home/app:/bin/sh\n")
        .link(EntryType::Symlink, "etc/passwd", "../accounts")
        .xattr("user.note", b"kept\nwhole")
        .entry("./owned", EntryType::Regular, b"", |header| {
            header.set_uid(12);
            header.set_gid(34);
            header.set_mode(0o4755);
        })
        .link(EntryType::Link, "same", "owned")
        .bytes();
    let layers = [top.clone(), base, top];
    import(node, &docker_archive("stack", &config(json!({"User": "app"}), &layers), &layers)).unwrap();

    let steps =
        ["stat /gone", "ls /opaque", "ls /merged", "ls /remade", "stat /same", "note /owned", "status Gid", "env HOME"];
    let expected = [
        "stat /gone: NotFound",
        "new",
        "new old",
        "new",
        "104755 12:34 2 1000",
        r"kept\nwhole",
        "998 998 998 998",
        "/home/app",
    ];
    assert_eq!(node.output(node.config_in("stack", &steps)).await, expected);

    let deep: Vec<_> = (0..127).map(|number| Tar::new().file(&format!("{number}"), "here").bytes()).collect();
    import(node, &docker_archive("deep", &config(json!({}), &deep), &deep)).unwrap();
    assert_eq!(node.output(node.config_in("deep", &["cat /0", "cat /126"])).await, ["here", "here"]);
}

pub async fn every_archive_format_imports(node: &mut Node) {
    let layers = ["first", "second"].map(|name| Tar::new().file(name, name).bytes());
    let config = config(json!({}), &layers);
    let archives = [
        MultiPlatform::new(&layers).archive("example.com/app:0"),
        gzip(&docker_archive("example.com/app:1", &config, &layers)),
        zstd(&docker_archive("example.com/app:2", &config, &layers.each_ref().map(|layer| gzip(layer)))),
    ];
    for (number, archive) in archives.iter().enumerate() {
        let name = format!("example.com/app:{number}");
        let images = import(node, archive).unwrap();
        assert_eq!((&images[0].id, &images[0].tags), (&digest(&config), &vec![name.clone()]));
        assert_eq!(node.runtime.image(&digest(&config)).await.unwrap().as_ref(), images.first());
        node.runtime.remove_image(&name).await.unwrap();
        assert_eq!((node.runtime.image(&name).await, node.stored("layers")), (Ok(None), 0));
    }
}

pub async fn bad_archives_leave_nothing(node: &mut Node) {
    let layers = [Tar::new().file("file", "honest").bytes()];
    let swapped = docker_archive("bad", &config(json!({}), &layers), &[Tar::new().file("file", "forged").bytes()]);
    let whole = simple("bad", Tar::new().file("file", [7; 4096]));
    for (archive, phrase) in [
        (swapped, "should have digest"),
        (simple("bad", Tar::new().file("../outside", "")), "leaves the root"),
        (simple("bad", Tar::new().link(EntryType::Link, "link", "../size")), "leaves the root"),
        (simple("bad", Tar::new().entry("disk", EntryType::Block, b"", |_| {})), "device"),
        (simple("bad", Tar::new().file("dir/.wh...", "")), "names no file"),
        (simple("bad", Tar::new().link(EntryType::Link, "link", "/etc/passwd")), "not a file in the image"),
        (sparse_bomb(), "decompression bomb"),
        (simple("Bad", Tar::new()), "lowercase"),
        (whole[..2048].to_vec(), "cannot import"),
        (b"not an archive".into(), "not a docker-archive"),
    ] {
        assert_fails(import(node, &archive), phrase);
        assert_eq!(["layers", "configs", "staging", "trash"].map(|dir| node.stored(dir)), [0; 4], "{phrase}");
    }

    // Links lead to the layer's root, as they would in a container, and not to the host's.
    let outside = tempfile::tempdir_in("/tmp").unwrap();
    let target = outside.path().to_str().unwrap();
    let layer = Tar::new()
        .file(&format!("{target}/first"), "")
        .link(EntryType::Symlink, "link", target)
        .file("link/second", "");
    import(node, &simple("linked", layer)).unwrap();
    assert_eq!(fs::read_dir(&outside).unwrap().count(), 0);
    assert_eq!(node.output(node.config_in("linked", &["ls /link"])).await, ["first second"]);

    import(node, &simple("devious", Tar::new().link(EntryType::Symlink, "dev", target))).unwrap();
    let id = node.runtime.create_container(&node.sandbox().await.id, node.config_in("devious", &[])).await.unwrap();
    assert_fails(node.runtime.start_container(&id).await, "/dev in the image is not a directory");
}

pub async fn layers_stay_while_in_use(node: &mut Node) {
    import(node, &simple("app", Tar::new().file("version", "1"))).unwrap();
    let id = node.start_waiting(&node.sandbox().await, node.config_in("app", &[])).await;
    import(node, &simple("app", Tar::new().file("version", "2"))).unwrap();
    assert_eq!(node.runtime.images().await.unwrap().len(), 1);
    assert_eq!((node.exec(&id, &["cat /version"]).await, node.stored("layers")), (vec!["1".into()], 2));
    node.runtime.remove_container(&id).await.unwrap();
    assert_eq!(node.stored("layers"), 1);
    assert_eq!(node.output(node.config_in("app", &["cat /version"])).await, ["2"]);
}

pub async fn layers_build_on_lower_ones(node: &mut Node) {
    let outside = tempfile::tempdir_in("/tmp").unwrap();
    let base = Tar::new()
        .entry("scratch", EntryType::Directory, b"", |header| header.set_mode(0o1777))
        .file("real/old", "old")
        .file("real/gone", "")
        .link(EntryType::Symlink, "alias", "/real")
        .link(EntryType::Symlink, "replaced", "real")
        .link(EntryType::Symlink, "host", outside.path().to_str().unwrap())
        .bytes();
    // Version 2, effective, and CAP_NET_BIND_SERVICE permitted.
    let capability = [0x0200_0001u32, 1 << 10, 0, 0, 0].map(u32::to_le_bytes).concat();
    let top = Tar::new()
        .file("scratch/file", "")
        .file("alias/new", "new")
        .file("alias/.wh.gone", "")
        .link(EntryType::Link, "hard", "alias/old")
        .link(EntryType::Symlink, "own", "real")
        .file("own/third", "")
        .entry("replaced", EntryType::Directory, b"", |header| header.set_mode(0o755))
        .file("replaced/only", "")
        .file("host/file", "")
        .xattr("security.capability", &capability)
        .file("capable", "")
        .bytes();
    let layers = [base, top.clone()];
    import(node, &docker_archive("fitted", &config(json!({}), &layers), &layers)).unwrap();
    let steps = ["ls /real", "ls /alias", "cat /hard", "ls /replaced", "stat /scratch"];
    let output = node.output(node.config_in("fitted", &steps)).await;
    assert_eq!(output[..4], ["new old third", "new old third", "old", "only"]);
    assert!(output[4].starts_with("41777 "), "{}", output[4]);
    assert_eq!(fs::read_dir(&outside).unwrap().count(), 0);
    for layer in fs::read_dir(node.data_dir.join("images/layers")).unwrap() {
        let (file, mut value) = (layer.unwrap().path().join("root/capable"), [0; 20]);
        assert!(
            !file.exists()
                || rustix::fs::getxattr(file, "security.capability", &mut value[..]).is_ok() && value[..] == capability
        );
    }

    // The same layer means something else on another base.
    let layers = [Tar::new().file("alias/old", "other").bytes(), top];
    import(node, &docker_archive("other", &config(json!({}), &layers), &layers)).unwrap();
    assert_eq!(node.output(node.config_in("other", &["cat /hard", "ls /alias"])).await, ["other", "new old"]);
    for name in ["fitted", "other"] {
        node.runtime.remove_image(name).await.unwrap();
    }
    for container in node.runtime.containers(None).await.unwrap() {
        node.runtime.remove_container(&container.id).await.unwrap();
    }
    assert_eq!(node.stored("layers"), 0);
}

pub async fn an_image_serves_as_a_volume(node: &mut Node) {
    let layers = [
        Tar::new().file("data/kept", "1").file("data/gone", "").file("opaque/old", "").bytes(),
        Tar::new()
            .file("data/.wh.gone", "")
            .file("opaque/.wh..wh..opq", "")
            .file("opaque/new", "")
            .link(EntryType::Symlink, "up", "/../data")
            .bytes(),
    ];
    let id = import(node, &docker_archive("files", &config(json!({}), &layers), &layers)).unwrap().remove(0).id;
    let showing = |sub_path: &str, steps| {
        let image = Some(ImageSource { id: id.clone(), sub_path: sub_path.into() });
        ContainerConfig {
            mounts: vec![Mount { image, container_path: "/volume".into(), ..Mount::default() }],
            ..node.config(steps)
        }
    };
    assert_eq!(node.output(showing("", &["ls /volume/data", "ls /volume/opaque"])).await, ["kept", "new"]);
    let sandbox = node.sandbox().await;
    assert_fails(
        node.runtime.create_container(&sandbox.id, showing("absent", &[])).await,
        "does not exist in the image",
    );

    let container = node.start_waiting(&sandbox, showing("up", &[])).await;
    node.runtime.remove_image("files").await.unwrap();
    assert_eq!(node.exec(&container, &["cat /volume/kept"]).await, ["1"]);
}
