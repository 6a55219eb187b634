//! `GET /containerLogs/NAMESPACE/POD/CONTAINER`.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::Duration;

use futures_util::TryStreamExt;
use http::Response;
use jiff::{SignedDuration, Timestamp};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use tokio::io::unix::AsyncFd;
use tokio::sync::watch;

use super::log_file::{Reader, Selection};
use super::messages::{self, Body, Failure, Query};
use crate::context::{Context, blocking};
use crate::pod::status::ContainerStatus;
use crate::worker::Snapshot;

pub async fn serve(
    context: &Context,
    snapshots: watch::Receiver<Snapshot>,
    name: &str,
    query: &Query,
) -> Result<Response<Body>, Failure> {
    let Snapshot { pod, status, .. } = snapshots.borrow().clone();
    let unavailable =
        |why: &str| Failure::bad_request(format!("container {name:?} in pod {:?} {why}", pod.metadata.name));
    let container = status.container(name).ok_or_else(|| unavailable("is not available"))?;
    let attempt = match run_to_show(container, query.flag("previous")) {
        Some(attempt) => attempt,
        None if query.flag("previous") => {
            let message = format!("previous terminated container {name:?} in pod {:?} not found", pod.metadata.name);
            return Err(Failure::bad_request(message));
        }
        None => return Err(unavailable(&why_absent(container))),
    };
    let (path, selection) = (context.pod_dir(&pod.metadata.uid).log(name, attempt), selection(query)?);
    let file = path.clone();
    let reader = blocking(move || Reader::open(&file, selection)).await;
    let mut reader = reader.map_err(|error| unavailable(&format!("has no readable log: {error}")))?;
    let follower = (query.flag("follow") && attempt == container.restart_count).then(|| {
        let writes = path.parent().and_then(|folder| watch_writes(folder).ok());
        reader.follow(path);
        Follower { writes, snapshots, name: name.to_owned(), attempt }
    });
    Ok(messages::streamed_text(futures_util::stream::try_unfold((reader, follower), next_chunk).map_ok(Into::into)))
}

/// The attempt whose log is meant. While a container waits for a restart, its latest run is also its previous one.
fn run_to_show(container: &ContainerStatus, previous: bool) -> Option<u32> {
    if previous && !container.awaits_restart() {
        return container.last_state.terminated.as_ref().and(container.restart_count.checked_sub(1));
    }
    (!container.container_id.is_empty()).then_some(container.restart_count)
}

fn why_absent(container: &ContainerStatus) -> String {
    match container.state.waiting.as_ref().map(|waiting| &*waiting.reason) {
        Some("ErrImagePull") => "is waiting to start: image can't be pulled".to_owned(),
        Some("ImagePullBackOff") => "is waiting to start: trying and failing to pull image".to_owned(),
        Some(reason) => format!("is waiting to start: {reason}"),
        None => "is terminated".to_owned(),
    }
}

fn selection(query: &Query) -> Result<Selection, Failure> {
    let ago = |seconds| Timestamp::now().checked_sub(SignedDuration::from_secs(seconds)).unwrap_or(Timestamp::MIN);
    Ok(Selection {
        tail_lines: query.parse("tailLines")?,
        since: query.parse("sinceSeconds")?.map(ago).or(query.parse("sinceTime")?),
        limit_bytes: query.parse("limitBytes")?,
        timestamps: query.flag("timestamps"),
        stream: match query.all("stream").next() {
            None | Some("" | "All") => None,
            Some("Stdout") => Some("stdout"),
            Some("Stderr") => Some("stderr"),
            Some(other) => return Err(Failure::bad_request(format!("invalid stream: {other:?}"))),
        },
    })
}

type Progress = (Reader, Option<Follower>);

async fn next_chunk((mut reader, mut follower): Progress) -> io::Result<Option<(Vec<u8>, Progress)>> {
    loop {
        // A container's log is complete once it has exited, so the read after that is the last.
        follower.take_if(|follower| !follower.is_running());
        let text;
        (text, reader) = blocking(move || Ok((reader.read()?, reader))).await?;
        match (text, &mut follower) {
            (Some(text), _) => return Ok(Some((text, (reader, follower)))),
            (None, Some(follower)) if !reader.is_exhausted() => follower.wait().await,
            (None, _) => return Ok(None),
        }
    }
}

/// Knows when a running container's log may have grown.
struct Follower {
    /// `None` if the machine has run out of inotify instances.
    writes: Option<AsyncFd<OwnedFd>>,
    snapshots: watch::Receiver<Snapshot>,
    name: String,
    attempt: u32,
}

impl Follower {
    fn is_running(&mut self) -> bool {
        let same_run = |container: &ContainerStatus| container.restart_count == self.attempt && container.is_live();
        self.snapshots.has_changed().is_ok()
            && self.snapshots.borrow_and_update().status.container(&self.name).is_some_and(same_run)
    }

    async fn wait(&mut self) {
        let written = async {
            let Some(writes) = &self.writes else { return tokio::time::sleep(Duration::from_millis(250)).await };
            if let Ok(mut ready) = writes.readable().await {
                ready.clear_ready();
                while rustix::io::read(writes, &mut [0; 1024]).is_ok() {}
            }
        };
        tokio::select! {
            () = written => {}
            _ = self.snapshots.changed() => {}
        }
    }
}

/// The folder is watched rather than the file, so that rotation changes nothing.
fn watch_writes(folder: &Path) -> io::Result<AsyncFd<OwnedFd>> {
    let writes = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
    inotify::add_watch(&writes, folder, WatchFlags::MODIFY | WatchFlags::CREATE)?;
    // SAFETY: an `OwnedFd` stays open, and stays the same descriptor, until it is dropped.
    Ok(unsafe { AsyncFd::register(writes) }?)
}
