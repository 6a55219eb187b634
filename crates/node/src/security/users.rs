//! Gives each pod with `hostUsers: false` a range of the host's ids that no other pod has.
//!
//! The only record is a file in the pod's directory, so a range survives a restart and is freed with the pod.

use std::fs;
use std::io;
use std::ops::Range;
use std::path::Path;

use keelson_runtime::IdRange;
use parking_lot::Mutex;

use crate::context::{Context, blocking};
use crate::layout::{PodDir, pod_uids};
use crate::pod::Pod;

const FILE: &str = "first-id";
const IDS_PER_POD: u32 = 65_536;
/// All but the host's own ids, and the last block, which holds the id that means "nobody".
const DEFAULT_POOL: Range<u32> = IDS_PER_POD..u32::MAX - (IDS_PER_POD - 1);
/// As upstream, this name's entry in `/etc/subuid` and `/etc/subgid` replaces the default pool.
const POOL_OWNER: &str = "kubelet";

/// The pod's range, if it is to have a user namespace.
pub async fn user_namespace(context: &Context, pod: &Pod) -> Result<Option<IdRange>, String> {
    if pod.spec.host_users != Some(false) {
        return Ok(None);
    }
    let handler = crate::launch::runtime_class::handler(context, pod).await?;
    let runtime = context.runtime.info().await.map_err(|error| error.to_string())?;
    // A runtime that knows nothing of user namespaces would run the pod without one.
    if !runtime.handlers.iter().any(|known| known.name == handler && known.user_namespaces) {
        return Err(format!("the runtime's handler {handler:?} does not support user namespaces"));
    }
    let (pods_dir, uid) = (context.pods_dir.clone(), pod.metadata.uid.to_string());
    let first = blocking(move || {
        let [users, groups] = ["/etc/subuid", "/etc/subgid"].map(|path| fs::read_to_string(path).unwrap_or_default());
        claim(&pods_dir, &uid, pool(&users, &groups).map_err(io::Error::other)?)
    });
    let first = first.await.map_err(|error| format!("cannot give the pod a user namespace: {error}"))?;
    Ok(Some(IdRange { first, count: IDS_PER_POD }))
}

fn pool(subuid: &str, subgid: &str) -> Result<Range<u32>, String> {
    let [users, groups] = [subuid, subgid]
        .map(|file| Vec::from_iter(file.lines().filter_map(|line| line.strip_prefix(POOL_OWNER)?.strip_prefix(':'))));
    let parse = |entry: &str| {
        let (first, count) = entry.trim().split_once(':')?;
        let (first, count) = (first.parse::<u32>().ok()?, count.parse::<u32>().ok()?);
        let is_whole = [first, count].iter().all(|number| *number > 0 && number.is_multiple_of(IDS_PER_POD));
        is_whole.then(|| first..first.saturating_add(count).min(DEFAULT_POOL.end))
    };
    let pool = match (&users[..], &groups[..]) {
        ([], []) => Some(DEFAULT_POOL),
        ([users], [groups]) if users == groups => parse(users),
        _ => None,
    };
    pool.ok_or_else(|| {
        format!(
            "/etc/subuid and /etc/subgid must give {POOL_OWNER} one and the same range, in multiples of {IDS_PER_POD}"
        )
    })
}

/// The first id of the pod's range: the one that it has, or else the lowest free one.
fn claim(pods_dir: &Path, uid: &str, pool: Range<u32>) -> io::Result<u32> {
    static CLAIMING: Mutex<()> = Mutex::new(());
    let _alone = CLAIMING.lock();
    let recorded = |uid: &str| match fs::read_to_string(PodDir::new(pods_dir, uid).root().join(FILE)) {
        // A power cut can leave the file empty, and ends the processes that had the ids too.
        Ok(text) => Ok(text.parse::<u32>().ok()),
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => Ok(None),
        Err(error) => Err(error),
    };
    if let Some(first) = recorded(uid)? {
        return Ok(first);
    }
    let taken = pod_uids(pods_dir).iter().map(|uid| recorded(uid)).collect::<io::Result<Vec<_>>>()?;
    let first = pool.step_by(IDS_PER_POD as usize).find(|first| !taken.contains(&Some(*first)));
    let first = first.ok_or_else(|| io::Error::other("other pods have every range of ids"))?;
    let dir = PodDir::new(pods_dir, uid);
    fs::create_dir_all(dir.root())?;
    fs::write(dir.root().join(FILE), first.to_string())?;
    Ok(first)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_is_one_pods_until_its_directory_goes() {
        let pods = tempfile::tempdir().unwrap();
        let claim = |uid| claim(pods.path(), uid, 65_536..3 * 65_536).ok();
        assert_eq!(["a", "b", "a", "c"].map(claim), [Some(65_536), Some(131_072), Some(65_536), None]);
        fs::remove_dir_all(pods.path().join("a")).unwrap();
        assert_eq!(["c", "b"].map(claim), [Some(65_536), Some(131_072)]);
    }

    #[test]
    fn subordinate_ids_replace_the_default_pool() {
        let given = "other:100000:65536\nkubelet:131072:655360\n";
        assert_eq!(pool("other:100000:65536", ""), Ok(DEFAULT_POOL));
        assert_eq!(pool(given, given), Ok(131_072..786_432));
        assert!(pool(given, "").is_err());
        for bad in ["kubelet:0:65536", "kubelet:100000:65536", "kubelet:65536"] {
            assert!(pool(bad, bad).is_err(), "{bad}");
        }
    }
}
