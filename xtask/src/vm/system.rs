//! A small Debian system, unpacked from this machine's apt sources and kept in the user's cache.
//!
//! Coming from the same sources, it has the C library that this machine's binaries were linked with.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};

use crate::programs::output;

const PACKAGES: [&str; 7] = ["coreutils", "dash", "dbus", "kmod", "libgcc-s1", "systemd", "usr-is-merged"];
/// What some of the tests run.
const PROGRAMS: [&str; 5] = ["apparmor", "busybox-static", "containerd", "containernetworking-plugins", "runc"];
const KERNEL: &str = "linux-image-cloud-amd64";

pub struct System {
    cache: PathBuf,
    root: PathBuf,
}

impl System {
    /// Finds the system in the cache, or makes it.
    pub fn prepare() -> Result<Self> {
        let home = || Some(PathBuf::from(env::var_os("HOME")?).join(".cache"));
        let caches = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).or_else(home);
        let cache = caches.context("neither XDG_CACHE_HOME nor HOME is set")?.join("keelson-vm");
        let mut recipe = DefaultHasher::new();
        (include_str!("system.rs"), fs::read("/etc/os-release")?).hash(&mut recipe);
        let root = cache.join(format!("{:016x}", recipe.finish()));
        if !root.exists() {
            eprintln!("Unpacking Debian into {}", root.display());
            fs::create_dir_all(&cache)?;
            let scratch = tempfile::tempdir_in(&cache)?;
            let packages = download(scratch.path()).context("cannot fetch Debian's packages; try `apt-get update`")?;
            unpack(&packages, &scratch.path().join("root"))?;
            fs::rename(scratch.path().join("root"), &root)?;
        }
        Ok(Self { cache, root })
    }

    /// A folder on the same file system as the root.
    pub fn cache(&self) -> &Path {
        &self.cache
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn kernel(&self) -> PathBuf {
        self.root.join("vmlinuz")
    }
}

fn download(folder: &Path) -> Result<Vec<PathBuf>> {
    fs::create_dir(folder.join("partial"))?;
    let apt = |verb: &str| {
        let mut apt = Command::new("apt-get");
        // With no record of what is installed, apt fetches every dependency.
        apt.args(["-qq", "-oDir::State::status=/dev/null", "-oDir::Cache::pkgcache=", "-oDebug::NoLocking=1"]);
        apt.arg("-oAPT::Sandbox::User=root").arg(format!("-oDir::Cache::archives={}", folder.display()));
        apt.current_dir(folder).arg(verb);
        apt
    };
    output(apt("install").args(["--download-only", "--no-install-recommends"]).args(PACKAGES).args(PROGRAMS))?;
    // The kernel comes alone, since all that it depends on serves to make an initial RAM disk.
    let dependencies = output(Command::new("apt-cache").args(["depends", KERNEL]))?;
    let image = dependencies.split_whitespace().find(|word| word.starts_with("linux-image-") && *word != KERNEL);
    output(apt("download").arg(image.context("apt knows no cloud kernel")?))?;
    let files = fs::read_dir(folder)?.flatten().map(|entry| entry.path());
    Ok(files.filter(|file| file.extension().is_some_and(|extension| extension == "deb")).collect())
}

/// Runs none of the packages' scripts, so it needs no root.
fn unpack(packages: &[PathBuf], root: &Path) -> Result<()> {
    for merged in ["bin", "lib", "lib64", "sbin"] {
        fs::create_dir_all(root.join("usr").join(merged))?;
        symlink(Path::new("usr").join(merged), root.join(merged))?;
    }
    for package in packages {
        let archive = package.with_extension("tar");
        output(Command::new("dpkg-deb").arg("--fsys-tarfile").arg(package).stdout(fs::File::create(&archive)?))?;
        let mut tar = Command::new("tar");
        tar.args(["--keep-directory-symlink", "--exclude=./usr/share/locale", "--exclude=./usr/share/doc", "-xf"]);
        output(tar.arg(&archive).arg("-C").arg(root))?;
    }
    let version = fs::read_dir(root.join("lib/modules"))?.next().context("the kernel has no modules")??.file_name();
    output(Command::new("depmod").arg("-b").arg(root).arg(&version))?;
    Ok(fs::rename(root.join(format!("boot/vmlinuz-{}", version.display())), root.join("vmlinuz"))?)
}
