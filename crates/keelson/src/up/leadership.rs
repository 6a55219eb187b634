//! Makes sure that only one process at a time runs the controllers, and only one the scheduler.

use keelson_client::Client;
use keelson_reconcile::{Caches, Term, lead, lead_unopposed};
use tokio_util::sync::CancellationToken;

use super::Tasks;

/// How this process comes to be the one that acts.
pub enum Leadership {
    /// It holds the embedded store's lock. Its components start at once, share these caches and write no Lease.
    Locked(Caches),
    /// It competes for upstream's Leases, with this client.
    Elected(Client),
}

impl Leadership {
    /// Runs a component for each term in which this process leads. `run` must end when its token is cancelled.
    pub fn spawn<F: Future<Output = ()> + Send + 'static>(
        &self,
        tasks: &mut Tasks,
        lease: &'static str,
        run: impl Fn(Caches, CancellationToken) -> F + Send + 'static,
    ) {
        let stop = tasks.stop.clone();
        match self {
            Self::Locked(caches) => {
                let caches = caches.clone();
                let term: Term = Box::new(move |stop| Box::pin(run(caches.clone(), stop)));
                tasks.spawn(lease, lead_unopposed(lease, term, stop));
            }
            Self::Elected(client) => {
                // Caches from before the term could lack the last leader's writes. A standby holds none.
                let reader = client.clone();
                let term: Term = Box::new(move |end| Box::pin(run(Caches::new(reader.clone(), end.clone()), end)));
                let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
                let identity = format!("{host}_{}", uuid::Uuid::new_v4());
                tasks.spawn(lease, lead(client.clone(), lease, identity, term, stop));
            }
        }
    }
}
