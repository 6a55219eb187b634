//! The image that holds the running executable, so that a cluster can run something without a registry.

use std::collections::BTreeSet;
use std::ffi::{CStr, OsStr, c_int, c_void};
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use parking_lot::Mutex;
use rustix::fs::{AtFlags, CWD};
use serde_json::json;

use super::digest::Digest;
use super::layer::confine;
use super::manifest::{Config, architecture};
use super::reference::Reference;
use super::store::ImageStore;
use crate::error::{Context, Result};

/// The name of the image whose entrypoint, `/keelson`, is the running executable.
pub const BUILTIN_IMAGE: &str = "localhost/keelson:builtin";

const EXECUTABLE: &str = "/proc/self/exe";

/// Stores the image, unless it is this executable's already. Returns whether it did.
pub fn assemble(store: &ImageStore) -> Result<bool> {
    static CONFIG: OnceLock<Result<Config>> = OnceLock::new();
    // The replicas of a Deployment all ask at once.
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());

    let config = CONFIG.get_or_init(config).as_ref().map_err(Clone::clone)?;
    let _turn = ONE_AT_A_TIME.lock();
    let id = Digest::of(&config.bytes);
    if store.list()?.iter().any(|image| image.id == id.as_str() && image.tags.iter().any(|tag| tag == BUILTIN_IMAGE)) {
        return Ok(false);
    }
    let addition = store.begin()?;
    if !addition.has_layer(&config.layers[0]) {
        addition.add_layer(&config.layers[0], &mut |root| fill(root).context("cannot assemble the built-in image"))?;
    }
    addition.commit(config, &[Reference::parse(BUILTIN_IMAGE)?])?;
    Ok(true)
}

/// Hashing the files would take longer than starting a pod, so their identities stand in for their contents.
fn config() -> Result<Config> {
    let libraries = libraries();
    let mut identity = String::new();
    for path in libraries.iter().map(PathBuf::as_path).chain([Path::new(EXECUTABLE)]) {
        let file = path.metadata().context(format_args!("cannot read {}", path.display()))?;
        identity += &format!("{path:?} {} {} {} {}\n", file.ino(), file.size(), file.mtime(), file.mtime_nsec());
    }
    // The image has no ld.so.cache to find libraries by.
    let directories: BTreeSet<_> = libraries.iter().filter_map(|path| path.parent()?.to_str()).collect();
    let search_path = format!("LD_LIBRARY_PATH={}", Vec::from_iter(directories).join(":"));
    let config = json!({
        "architecture": architecture().0,
        "os": "linux",
        "config": {"Entrypoint": ["/keelson"], "Cmd": ["--version"], "Env": [search_path]},
        "rootfs": {"type": "layers", "diff_ids": [Digest::of(identity.as_bytes())]},
    });
    Config::parse(config.to_string().into_bytes())
}

fn fill(root: &Path) -> io::Result<u64> {
    let set_mode = |path: &Path, mode| fs::set_permissions(path, Permissions::from_mode(mode));
    let copy = |from: &Path, to: &Path| fs::copy(from, to).and_then(|size| set_mode(to, 0o755).map(|()| size));

    // A link costs nothing and shares the page cache. Writes in a container go to a copy in its own layer.
    let (executable, target) = (fs::metadata(EXECUTABLE)?, root.join("keelson"));
    let anyone_may_run = executable.mode() & 0o6005 == 0o005;
    if !anyone_may_run || rustix::fs::linkat(CWD, EXECUTABLE, CWD, &target, AtFlags::SYMLINK_FOLLOW).is_err() {
        copy(EXECUTABLE.as_ref(), &target)?;
    }
    let mut size = executable.size();
    for library in libraries() {
        let target = root.join(confine(&library)?);
        fs::create_dir_all(target.parent().unwrap_or(root))?;
        target.ancestors().skip(1).take_while(|dir| *dir != root).try_for_each(|dir| set_mode(dir, 0o755))?;
        size += copy(&library, &target)?;
    }
    fs::create_dir_all(root.join("tmp"))?;
    set_mode(&root.join("tmp"), 0o1777)?;
    Ok(size)
}

/// The dynamic loader and the libraries that it has loaded, by the paths that it knows them by.
fn libraries() -> BTreeSet<PathBuf> {
    unsafe extern "C" fn collect(object: *mut libc::dl_phdr_info, _: usize, paths: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid record, and `paths` is the set lent below.
        let (name, paths) = unsafe { ((*object).dlpi_name, &mut *paths.cast::<BTreeSet<PathBuf>>()) };
        if !name.is_null() {
            // SAFETY: a name that is present ends in NUL.
            let path = Path::new(OsStr::from_bytes(unsafe { CStr::from_ptr(name) }.to_bytes()));
            // The executable and the vDSO have no absolute name.
            if path.is_absolute() && path != Path::new(EXECUTABLE) {
                paths.insert(path.to_owned());
            }
        }
        0
    }
    let mut paths = BTreeSet::new();
    // SAFETY: the callback runs only during this call, while `paths` is borrowed for it.
    unsafe { libc::dl_iterate_phdr(Some(collect), (&raw mut paths).cast()) };
    paths
}
