//! The tree of pods' cgroups: one for all pods, in it one for each lower class of service, and one for each pod.
//!
//! Nothing is made until the first pod needs it. Every method that returns a `Result` blocks.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::root::{self, recorded_root};
use super::{Cgroup, systemd};
use crate::api::{Qos, Resources};
use crate::error::{Error, Result, fail};
use crate::files;
use crate::usage::Usage;

/// The child of the built-in runtime's root that holds all pods.
pub const PODS: &str = "pods";
const CLASSES: [Qos; 3] = [Qos::Guaranteed, Qos::Burstable, Qos::BestEffort];
const SLICE_TIMEOUT: Duration = Duration::from_secs(30);

/// Who makes the cgroups of a CRI runtime's containers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CgroupDriver {
    Cgroupfs,
    Systemd,
}

/// The limits on groups of pods.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct GroupLimits {
    pub all: Resources,
    pub burstable: Resources,
    pub best_effort: Resources,
}

impl GroupLimits {
    /// Guaranteed pods have no group but that of all pods.
    fn of(&self, qos: Qos) -> &Resources {
        match qos {
            Qos::Guaranteed => &self.all,
            Qos::Burstable => &self.burstable,
            Qos::BestEffort => &self.best_effort,
        }
    }
}

/// The cgroups of one data directory's pods. A pod is named by a key of the runtime's choice.
pub struct PodCgroups {
    state_dir: PathBuf,
    /// `None` for the built-in runtime.
    driver: Option<CgroupDriver>,
    groups: Mutex<Groups>,
}

#[derive(Default)]
struct Groups {
    wanted: GroupLimits,
    /// The cgroup of all pods, once this process has made and limited it and its classes.
    prepared: Option<Cgroup>,
}

impl PodCgroups {
    /// The tree below the built-in runtime's root.
    pub fn builtin(state_dir: &Path) -> Self {
        Self { state_dir: state_dir.to_owned(), driver: None, groups: Mutex::default() }
    }

    /// The tree in which a CRI runtime is told to put containers.
    pub fn external(state_dir: &Path, driver: CgroupDriver) -> Self {
        Self { driver: Some(driver), ..Self::builtin(state_dir) }
    }

    /// Removes what [`external`](Self::external) made for a directory with either driver, killing what runs in it.
    pub fn remove_external(state_dir: &Path) -> Result<()> {
        let trees = [CgroupDriver::Cgroupfs, CgroupDriver::Systemd].map(|driver| Self::external(state_dir, driver));
        trees.iter().try_for_each(|tree| tree.top().map_or(Ok(()), |top| tree.destroy(&top)))
    }

    /// Sets the limits on groups of pods: now if there are any pods, and otherwise with the first.
    pub fn limit_groups(&self, limits: GroupLimits) -> Result<()> {
        let mut groups = self.groups.lock();
        let before = std::mem::replace(&mut groups.wanted, limits);
        // After a failure nothing counts as prepared, so the next call or pod sets everything again.
        let prepared = groups.prepared.take();
        let Some(top) = self.top().ok().filter(Cgroup::exists) else { return Ok(()) };
        self.prepare(&top, &groups.wanted, Some(&before).filter(|_| prepared.as_ref() == Some(&top)))?;
        groups.prepared = Some(top);
        Ok(())
    }

    /// What all pods use together, if there have been any.
    pub fn total_usage(&self) -> Option<Usage> {
        self.top().ok()?.usage().ok()
    }

    /// Makes a pod's cgroup, which may exist already, and returns its [`parent`](Self::parent) name.
    pub fn create(&self, qos: Qos, key: &str, resources: &Resources) -> Result<String> {
        let top = self.top()?;
        let mut groups = self.groups.lock();
        if groups.prepared.as_ref() != Some(&top) || !top.exists() {
            self.prepare(&top, &groups.wanted, None)?;
            groups.prepared = Some(top.clone());
        }
        let pod = self.pod(&top, qos, key);
        offer_hugetlb(&pod, &groups.wanted);
        drop(groups);
        self.make(&pod)?;
        self.limit(&pod, resources)?;
        self.name(&pod)
    }

    /// Where a pod's cgroup is, or will be.
    pub(crate) fn locate(&self, qos: Qos, key: &str) -> Result<Cgroup> {
        Ok(self.pod(&self.top()?, qos, key))
    }

    /// The path of a pod's cgroup from the top of the hierarchies, which CRI calls the cgroup parent.
    pub fn parent(&self, qos: Qos, key: &str) -> Result<String> {
        self.name(&self.locate(qos, key)?)
    }

    /// Changes a pod's limits.
    pub fn update(&self, key: &str, resources: &Resources) -> Result<()> {
        self.limit(&self.find(key)?, resources)
    }

    /// What a pod uses.
    pub fn usage(&self, key: &str) -> Result<Usage> {
        self.find(key)?.usage()
    }

    /// What a container uses, if its runtime put its id in the name of its cgroup.
    pub fn container_usage(&self, key: &str, id: &str) -> Option<Usage> {
        let pod = self.find(key).ok()?;
        let children = files::subdirectories(pod.memory()?);
        // A container's monitor may have a cgroup too, with a longer name.
        let names = children.iter().map(|child| files::file_name(child)).filter(|name| name.contains(id));
        pod.child(names.min_by_key(|name| name.len())?).usage().ok()
    }

    /// One of the processes in a pod's containers.
    pub fn any_process(&self, key: &str) -> Option<u32> {
        fn search(dir: &Path) -> Option<u32> {
            let members = std::fs::read_to_string(dir.join("cgroup.procs")).unwrap_or_default();
            let own = members.lines().find_map(|pid| pid.parse().ok());
            own.or_else(|| files::subdirectories(dir).iter().find_map(|child| search(child)))
        }
        // A monitor is in the host's namespaces.
        let children = files::subdirectories(self.find(key).ok()?.memory()?);
        children.iter().filter(|child| !files::file_name(child).contains("conmon")).find_map(|child| search(child))
    }

    /// Removes a pod's cgroup, killing what is left in it. It may be gone already.
    pub fn remove(&self, key: &str) -> Result<()> {
        let top = self.top()?;
        CLASSES.iter().try_for_each(|qos| self.destroy(&self.pod(&top, *qos, key)))
    }

    fn find(&self, key: &str) -> Result<Cgroup> {
        let top = self.top()?;
        let found = CLASSES.iter().map(|qos| self.pod(&top, *qos, key)).find(Cgroup::exists);
        found.ok_or_else(|| Error::NotFound(format!("the cgroup of pod {key}")))
    }

    fn top(&self) -> Result<Cgroup> {
        let name = || root::root_name(&self.state_dir);
        match self.driver {
            None => match recorded_root(&self.state_dir) {
                Some(root) => Ok(root.child(PODS)),
                None => fail!("{} has no record of its cgroups", self.state_dir.display()),
            },
            Some(CgroupDriver::Cgroupfs) => Ok(root::shared_base()?.child(&name()?)),
            Some(CgroupDriver::Systemd) => {
                Ok(root::hierarchies()?.child(&format!("{}.slice", name()?.replace('-', "_"))))
            }
        }
    }

    fn class(&self, top: &Cgroup, qos: Qos) -> Cgroup {
        match qos {
            Qos::Guaranteed => top.clone(),
            Qos::Burstable => self.child(top, "burstable"),
            Qos::BestEffort => self.child(top, "besteffort"),
        }
    }

    /// Outside tools recognise a pod's cgroup by the kubelet's name for it, `podUID`.
    fn pod(&self, top: &Cgroup, qos: Qos, key: &str) -> Cgroup {
        let prefix = if self.driver.is_some() { "pod" } else { "pod-" };
        self.child(&self.class(top, qos), &format!("{prefix}{key}"))
    }

    /// A slice's name is the path to it, joined by dashes.
    fn child(&self, parent: &Cgroup, name: &str) -> Cgroup {
        match self.slice(parent).and_then(|unit| unit.strip_suffix(".slice")) {
            Some(stem) => parent.child(&format!("{stem}-{}.slice", name.replace('-', "_"))),
            None => parent.child(name),
        }
    }

    fn slice<'a>(&self, cgroup: &'a Cgroup) -> Option<&'a str> {
        cgroup.memory().filter(|_| self.driver == Some(CgroupDriver::Systemd)).map(files::file_name)
    }

    /// The built-in runtime needs no name, and is spared reading the mount table.
    fn name(&self, cgroup: &Cgroup) -> Result<String> {
        if self.driver.is_none() {
            return Ok(String::new());
        }
        let Some(path) = cgroup.path_below(&root::hierarchies()?) else { fail!("no memory cgroup is mounted") };
        Ok(format!("/{}", path.display()))
    }

    /// Makes and limits the groups, but for those whose limits are what they were `before`.
    fn prepare(&self, top: &Cgroup, limits: &GroupLimits, before: Option<&GroupLimits>) -> Result<()> {
        for qos in CLASSES.into_iter().filter(|qos| before.is_none_or(|before| before.of(*qos) != limits.of(*qos))) {
            let (group, resources) = (self.class(top, qos), limits.of(qos));
            if qos == Qos::Guaranteed {
                match self.driver {
                    // A cgroup's memory is protected no more than its parent's.
                    None => top.parent().limit(&Resources { unified: resources.unified.clone(), ..Default::default() }),
                    Some(CgroupDriver::Cgroupfs) => top.parent().create_all().and_then(|()| top.parent().delegate()),
                    Some(CgroupDriver::Systemd) => Ok(()),
                }?;
            }
            offer_hugetlb(&group, limits);
            self.make(&group)?;
            self.limit(&group, resources)?;
        }
        Ok(())
    }

    fn make(&self, cgroup: &Cgroup) -> Result<()> {
        let Some(unit) = self.slice(cgroup) else { return cgroup.create().and_then(|()| cgroup.delegate()) };
        if !cgroup.exists() {
            systemd::start_slice(unit)?;
        }
        let deadline = Instant::now() + SLICE_TIMEOUT;
        while !cgroup.exists() {
            if Instant::now() > deadline {
                fail!("systemd did not start {unit} with a memory cgroup");
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        // On version 1 systemd leaves some hierarchies alone.
        cgroup.create_all()
    }

    fn limit(&self, cgroup: &Cgroup, resources: &Resources) -> Result<()> {
        if let Some(unit) = self.slice(cgroup) {
            systemd::limit_slice(unit, resources, cgroup.is_v2())?;
        }
        cgroup.limit(resources)
    }

    fn destroy(&self, cgroup: &Cgroup) -> Result<()> {
        if let Some(unit) = self.slice(cgroup).filter(|_| cgroup.exists()) {
            systemd::stop_slice(unit)?;
        }
        cgroup.destroy()
    }
}

/// systemd does not know the `hugetlb` controller, so on a machine that has huge pages it is passed down to a cgroup
/// from the top, as runc does. Where that is not allowed they go without a limit.
fn offer_hugetlb(cgroup: &Cgroup, limits: &GroupLimits) {
    let has_pages = limits.all.hugepage_limits.values().any(|bytes| *bytes > 0);
    let Some(dir) = cgroup.unified().filter(|_| has_pages && cgroup.is_v2()) else { return };
    let ancestors: Vec<_> = dir.ancestors().skip(1).collect();
    ancestors.iter().rev().for_each(|dir| _ = files::set(&dir.join("cgroup.subtree_control"), "+hugetlb"));
}

#[cfg(test)]
mod tests {
    use super::super::Directory;
    use super::*;

    #[test]
    fn each_driver_has_its_names() {
        let at = |path: &str| Cgroup(vec![Directory { path: path.into(), controllers: Vec::new() }]);
        let (dir, qos) = (Path::new(""), Qos::Burstable);
        let slices = PodCgroups::external(dir, CgroupDriver::Systemd).pod(&at("/k.slice"), qos, "a-b");
        assert_eq!(slices, at("/k.slice/k-burstable.slice/k-burstable-poda_b.slice"));
        let plain = PodCgroups::external(dir, CgroupDriver::Cgroupfs).pod(&at("/k"), Qos::Guaranteed, "a-b");
        assert_eq!(plain, at("/k/poda-b"));
        assert_eq!(PodCgroups::builtin(dir).pod(&at("/k/pods"), qos, "1").root(), at("/k"));
        assert_eq!(at("/k/pod-1").root(), at("/k"));
    }
}
