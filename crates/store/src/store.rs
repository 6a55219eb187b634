//! The store's handle: opening, collections, commits and closing.

use std::path::Path;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use parking_lot::{Mutex, RwLock};
use tokio::sync::{oneshot, watch};

use crate::backend::{Backend, Loaded, Volatile};
use crate::dispatch::{Audience, Audiences};
use crate::sqlite::Sqlite;
use crate::state::{State, TableId};
use crate::writer::{Message, Writer};
use crate::{Collection, CommitError, Encryption, Layout, Object, Op, OpenError, Revision};

/// What the writer and all handles share. Locks are taken in the order of the fields.
pub(crate) struct Shared {
    /// Held from the check of a group to its publication, so that no layout changes in between.
    pub writing: Mutex<()>,
    /// Held throughout a publication. Readers do not need it, and so do not wait for a fan-out.
    pub audiences: Mutex<Audiences>,
    pub state: RwLock<State>,
    /// The revision up to which observers and watchers have been told.
    pub dispatched: watch::Sender<Revision>,
}

struct WriterHandle {
    inbox: mpsc::Sender<Message>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl WriterHandle {
    fn stop(&self) {
        self.inbox.send(Message::Stop).ok();
        let writer = self.thread.lock().take();
        // An observer may hold the last handle, and a thread cannot wait for itself.
        if let Some(writer) = writer.filter(|writer| writer.thread().id() != thread::current().id()) {
            writer.join().ok();
        }
    }
}

impl Drop for WriterHandle {
    fn drop(&mut self) {
        self.stop();
    }
}

/// All of a cluster's objects. Cheap to clone; dropping the last clone closes it.
#[derive(Clone)]
pub struct Store {
    pub(crate) shared: Arc<Shared>,
    writer: Arc<WriterHandle>,
}

impl Store {
    /// Reads `dir/state.db`, creating it on first use. The caller holds the directory's [`DirLock`](crate::DirLock).
    pub fn open(dir: impl AsRef<Path>) -> Result<Self, OpenError> {
        Self::open_with(dir, Encryption::default())
    }

    /// As [`open`](Self::open), with keys. What is stored in another way than they would write it is rewritten first.
    pub fn open_with(dir: impl AsRef<Path>, encryption: Encryption) -> Result<Self, OpenError> {
        let (backend, loaded) = Sqlite::open(dir.as_ref(), encryption)?;
        Ok(Self::start(Box::new(backend), loaded))
    }

    /// An empty store that keeps nothing on disk.
    pub fn in_memory() -> Self {
        Self::start(Box::new(Volatile), Loaded::empty())
    }

    pub(crate) fn start(backend: Box<dyn Backend>, loaded: Loaded) -> Self {
        let shared = Arc::new(Shared {
            writing: Mutex::default(),
            audiences: Mutex::default(),
            dispatched: watch::Sender::new(loaded.revision),
            state: RwLock::new(State::new(loaded)),
        });
        let (inbox, requests) = mpsc::channel();
        let writer = Writer { shared: shared.clone(), backend };
        // Observers may parse objects that nest a thousand levels deep.
        let thread = thread::Builder::new().name("store".into()).stack_size(16 << 20);
        let thread = thread.spawn(move || writer.run(&requests)).expect("cannot start the store's thread");
        Self { shared, writer: Arc::new(WriterHandle { inbox, thread: Mutex::new(Some(thread)) }) }
    }

    /// The collection under `layout`'s prefix; the first call reads its objects' headers. If a later call changes the
    /// selectable fields, they are read again, and the collection's history and watches end.
    pub fn collection(&self, layout: Layout) -> Collection {
        let find = |state: &State| state.tables.iter().position(|table| table.layout.prefix == layout.prefix);
        let known = {
            let state = self.shared.state.read();
            find(&state).map(|table| self.handle(&state, table))
        };
        if let Some(known) = &known
            && *known.layout == layout
        {
            return known.clone();
        }

        // Nothing can be in flight for a new collection, so that need not wait for the disk.
        let writing = known.is_some().then(|| self.shared.writing.lock());
        let mut audiences = self.shared.audiences.lock();
        let mut state = self.shared.state.write();
        let table = match (find(&state), &writing) {
            (None, _) => {
                let table = state.add_table(layout, |table| !audiences.tables[table].is_empty());
                audiences.tables.resize_with(state.tables.len(), Audience::default);
                table
            }
            (Some(table), Some(_)) => {
                audiences.tables[table].close_watchers();
                state.change_layout(table, layout);
                table
            }
            (Some(_), None) => {
                drop((state, audiences));
                return self.collection(layout);
            }
        };
        self.handle(&state, table)
    }

    fn handle(&self, state: &State, table: TableId) -> Collection {
        let layout = state.tables[table].layout.clone();
        Collection { shared: self.shared.clone(), table, layout }
    }

    /// Makes all of `ops` durable, or none, each change at a revision of its own. Yields for each the object as stored
    /// or, for a deletion, its last version bearing the deletion's revision.
    ///
    /// The request is queued by this call, not by the first poll, and goes ahead even if the future is dropped.
    pub fn commit(&self, ops: Vec<Op>) -> impl Future<Output = Result<Vec<Arc<Object>>, CommitError>> + Send + use<> {
        let (reply, outcome) = oneshot::channel();
        let state = self.shared.state.read();
        let unchanged: Option<Vec<_>> = ops.iter().map(|op| op.unchanged(&state)).collect();
        drop(state);
        match unchanged {
            Some(objects) => drop(reply.send(Ok(objects))),
            None => drop(self.writer.inbox.send(Message::Commit(ops, reply))),
        }
        async { outcome.await.unwrap_or(Err(CommitError::Closed)) }
    }

    /// [`commit`](Self::commit) for a single operation.
    pub fn commit_one(&self, op: Op) -> impl Future<Output = Result<Arc<Object>, CommitError>> + Send + use<> {
        let outcome = self.commit(vec![op]);
        async { Ok(outcome.await?.swap_remove(0)) }
    }

    /// Changes keys. On success nothing on disk needs the old ones; after an error, keep both. Objects keep their
    /// revisions, and writes wait meanwhile.
    pub async fn reencrypt(&self, encryption: Encryption) -> Result<(), CommitError> {
        let (reply, outcome) = oneshot::channel();
        self.writer.inbox.send(Message::Reencrypt(encryption, reply)).ok();
        outcome.await.map_err(|_| CommitError::Closed)?.map_err(CommitError::Storage)
    }

    /// Waits for the writer to get through what has queued. False if it has stopped.
    pub async fn ping(&self) -> bool {
        let (reply, outcome) = oneshot::channel();
        self.writer.inbox.send(Message::Commit(Vec::new(), reply)).is_ok() && matches!(outcome.await, Ok(Ok(_)))
    }

    /// The latest revision. It never moves back, across restarts too.
    pub fn revision(&self) -> Revision {
        self.shared.state.read().revision
    }

    /// Waits until the store has reached `revision`, which may be never: the caller sets a time limit.
    pub async fn wait_for(&self, revision: Revision) {
        self.shared.dispatched.subscribe().wait_for(|reached| *reached >= revision).await.ok();
    }

    /// Finishes the queued commits, ends all watches and closes the database. Reads go on working. This blocks.
    pub fn close(&self) {
        self.writer.stop();
    }
}
