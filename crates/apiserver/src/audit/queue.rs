//! Carries events to a backend in order, through a queue that is bounded in events and in bytes.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};
use tokio::time::{Instant, sleep_until, timeout, timeout_at};
use tokio_util::sync::CancellationToken;

const MAX_QUEUED_BYTES: u32 = 32 << 20;
/// How long a request waits for a blocking backend before that counts as down.
const PATIENCE: Duration = Duration::from_secs(3);
/// How long a request waits for a strict backend that is down, in case it is back.
const PATIENCE_WHILE_DOWN: Duration = Duration::from_millis(250);
/// Within what a stopping process allows its components.
const FLUSH_DEADLINE: Duration = Duration::from_millis(1800);
const ATTEMPTS: i32 = 5;
const BACKOFF_FACTOR: f64 = 1.5;

/// Whether requests wait for their events to be stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// They do not.
    Batch,
    /// They do, unless the backend is down.
    Blocking,
    /// They do, and fail if their first event is not stored.
    BlockingStrict,
}

/// A limit on batches sent.
#[derive(Clone, Copy, Debug)]
pub struct Throttle {
    /// The least average time between two.
    pub interval: Duration,
    pub burst: u32,
}

/// How events reach one backend.
#[derive(Clone, Copy, Debug)]
pub struct Delivery {
    pub mode: Mode,
    /// Events beyond this many are dropped. At least 1.
    pub max_queued: usize,
    pub max_batch_events: usize,
    /// A batch is closed before the event that would take it past this.
    pub max_batch_bytes: usize,
    /// How long a batch waits to fill, in batch mode.
    pub max_wait: Duration,
    /// In batch mode.
    pub throttle: Option<Throttle>,
    /// A longer event loses its objects.
    pub max_event_bytes: usize,
}

/// Why a batch was not stored.
pub struct Failure {
    pub cause: String,
    /// The pause before the first new attempt, if one might work.
    pub retry_after: Option<Duration>,
}

pub trait Backend: Send + 'static {
    const NAME: &str;

    fn store(&mut self, events: &[Bytes]) -> impl Future<Output = Result<(), Failure>> + Send;
}

struct Entry {
    /// Empty for the mark that a flush leaves.
    event: Bytes,
    stored: Option<oneshot::Sender<bool>>,
    _room: Option<OwnedSemaphorePermit>,
}

#[derive(Default)]
struct Health {
    is_down: AtomicBool,
    /// Since this was last logged.
    lost: AtomicU64,
    /// Ends all waiting for fuller batches and better times.
    stopping: CancellationToken,
}

pub struct Queue {
    delivery: Delivery,
    entries: mpsc::Sender<Entry>,
    room: Arc<Semaphore>,
    health: Arc<Health>,
}

fn weight(event: &Bytes) -> u32 {
    u32::try_from(event.len()).unwrap_or(u32::MAX).min(MAX_QUEUED_BYTES)
}

impl Queue {
    pub fn start(backend: impl Backend, mut delivery: Delivery) -> Self {
        if delivery.mode != Mode::Batch {
            (delivery.max_wait, delivery.throttle) = (Duration::ZERO, None);
        }
        let (entries, inbox) = mpsc::channel(delivery.max_queued.clamp(1, Semaphore::MAX_PERMITS));
        let health = Arc::<Health>::default();
        tokio::spawn(Courier { backend, delivery, inbox, held_over: None, health: health.clone() }.run());
        Self { delivery, entries, room: Arc::new(Semaphore::new(MAX_QUEUED_BYTES as usize)), health }
    }

    pub fn fits(&self, event_bytes: usize) -> bool {
        event_bytes <= self.delivery.max_event_bytes
    }

    /// Queues `event` if there is room.
    pub fn offer(&self, event: Bytes) {
        let room = self.room.clone().try_acquire_many_owned(weight(&event)).ok();
        if room.is_none() || self.entries.try_send(Entry { event, stored: None, _room: room }).is_err() {
            self.health.lost.fetch_add(1, Relaxed);
        }
    }

    /// Queues `event` and waits as the mode says. `false` if the request must not go on.
    pub async fn send(&self, event: Bytes) -> bool {
        let patience = match (self.delivery.mode, self.health.is_down.load(Relaxed)) {
            (Mode::Batch, _) | (Mode::Blocking, true) => {
                self.offer(event);
                return true;
            }
            (Mode::BlockingStrict, true) => PATIENCE_WHILE_DOWN,
            (_, false) => PATIENCE,
        };
        let mut is_queued = false;
        let storing = async {
            let room = self.room.clone().acquire_many_owned(weight(&event)).await.ok();
            let (stored, outcome) = oneshot::channel();
            is_queued = self.entries.send(Entry { event, stored: Some(stored), _room: room }).await.is_ok();
            outcome.await == Ok(true)
        };
        let outcome = timeout(patience, storing).await;
        self.health.is_down.fetch_or(outcome.is_err(), Relaxed);
        self.health.lost.fetch_add(u64::from(!is_queued), Relaxed);
        outcome == Ok(true) || self.delivery.mode == Mode::Blocking
    }

    pub async fn flush(&self) {
        self.health.stopping.cancel();
        let (stored, outcome) = oneshot::channel();
        let draining = async {
            _ = self.entries.send(Entry { event: Bytes::new(), stored: Some(stored), _room: None }).await;
            outcome.await
        };
        if timeout(FLUSH_DEADLINE, draining).await.is_err() {
            tracing::warn!("stopping with audit events that a backend has not taken");
        }
    }
}

/// The task that empties a queue.
struct Courier<B> {
    backend: B,
    delivery: Delivery,
    inbox: mpsc::Receiver<Entry>,
    /// What did not fit in the last batch.
    held_over: Option<Entry>,
    health: Arc<Health>,
}

impl<B: Backend> Courier<B> {
    async fn run(mut self) {
        // When the throttle will have its whole burst again.
        let mut rested_at = Instant::now();
        while let Some(mut batch) = self.next_batch().await {
            if let Some(Throttle { interval, burst }) = self.delivery.throttle {
                rested_at = rested_at.max(Instant::now()) + interval;
                let pause = rested_at.duration_since(Instant::now()).saturating_sub(interval.saturating_mul(burst));
                self.pause(pause).await;
            }
            self.deliver(&mut batch).await;
            let lost = self.health.lost.swap(0, Relaxed);
            if lost > 0 {
                tracing::warn!("{lost} events did not fit in the queue of the audit {}, and are lost", B::NAME);
            }
        }
    }

    async fn next_batch(&mut self) -> Option<Vec<Entry>> {
        let first = match self.held_over.take() {
            Some(entry) => entry,
            None => self.inbox.recv().await?,
        };
        let (deadline, mut bytes) = (Instant::now() + self.delivery.max_wait, first.event.len());
        let mut batch = vec![first];
        while batch.len() < self.delivery.max_batch_events {
            let mut next = self.inbox.try_recv().ok();
            if next.is_none() && !self.delivery.max_wait.is_zero() {
                let waiting = self.health.stopping.run_until_cancelled(timeout_at(deadline, self.inbox.recv()));
                next = waiting.await.and_then(Result::ok).flatten();
            }
            let Some(entry) = next else { break };
            bytes += entry.event.len();
            if bytes > self.delivery.max_batch_bytes {
                self.held_over = Some(entry);
                break;
            }
            batch.push(entry);
        }
        Some(batch)
    }

    async fn deliver(&mut self, batch: &mut [Entry]) {
        let events: Vec<_> = batch.iter().map(|entry| entry.event.clone()).filter(|event| !event.is_empty()).collect();
        for attempt in 1..=ATTEMPTS {
            let outcome = if events.is_empty() { Ok(()) } else { self.backend.store(&events).await };
            let was_down = self.health.is_down.swap(outcome.is_err(), Relaxed);
            // Requests wait for the first attempt only.
            for stored in batch.iter_mut().filter_map(|entry| entry.stored.take()) {
                _ = stored.send(outcome.is_ok());
            }
            let Err(Failure { cause, retry_after }) = outcome else { return };
            if !was_down {
                tracing::warn!("the audit {} is failing, and events may be lost: {cause}", B::NAME);
            }
            // A pause would make a strict backend refuse requests for longer than it is down.
            let may_retry = attempt < ATTEMPTS && self.delivery.mode != Mode::BlockingStrict;
            match retry_after.filter(|_| may_retry && !self.health.stopping.is_cancelled()) {
                Some(pause) => self.pause(pause.mul_f64(BACKOFF_FACTOR.powi(attempt - 1))).await,
                None => return,
            }
        }
    }

    async fn pause(&mut self, pause: Duration) {
        if !pause.is_zero() {
            self.health.stopping.run_until_cancelled(sleep_until(Instant::now() + pause)).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use parking_lot::Mutex;

    use super::*;

    /// Keeps the sizes of the batches that it stores.
    #[derive(Clone, Default)]
    struct Fake {
        fails: Arc<AtomicBool>,
        hangs: bool,
        batches: Arc<Mutex<Vec<usize>>>,
    }

    impl Backend for Fake {
        const NAME: &str = "fake";

        async fn store(&mut self, events: &[Bytes]) -> Result<(), Failure> {
            if self.hangs {
                std::future::pending::<()>().await;
            } else if self.fails.load(Relaxed) {
                return Err(Failure { cause: String::new(), retry_after: Some(Duration::from_secs(10)) });
            }
            self.batches.lock().push(events.len());
            Ok(())
        }
    }

    fn start(backend: &Fake, mode: Mode) -> Queue {
        let (max_wait, max_event_bytes) = (Duration::from_secs(30), usize::MAX);
        let (max_queued, max_batch_events, max_batch_bytes) = (100, 4, 10);
        let delivery =
            Delivery { mode, max_queued, max_batch_events, max_batch_bytes, max_wait, throttle: None, max_event_bytes };
        Queue::start(backend.clone(), delivery)
    }

    #[tokio::test(start_paused = true)]
    async fn a_batch_goes_when_it_is_full_or_old_or_flushed() {
        let backend = Fake::default();
        let queue = start(&backend, Mode::Batch);
        ["a", "b", "c", "d", "123456", "123456"].into_iter().for_each(|event| queue.offer(event.into()));
        tokio::time::sleep(Duration::from_secs(29)).await;
        assert_eq!(*backend.batches.lock(), [4, 1]);
        tokio::time::sleep(Duration::from_secs(2)).await;
        queue.offer("e".into());
        queue.flush().await;
        assert_eq!(*backend.batches.lock(), [4, 1, 1, 1]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_hung_backend_holds_up_one_request_and_bounded_memory() {
        let (queue, started) = (start(&Fake { hangs: true, ..Fake::default() }, Mode::Blocking), Instant::now());
        let event = Bytes::from(vec![b' '; 1 << 20]);
        for _ in 0..40 {
            assert!(queue.send(event.clone()).await);
        }
        assert_eq!((started.elapsed(), queue.health.lost.load(Relaxed)), (PATIENCE, 8));
    }

    #[tokio::test(start_paused = true)]
    async fn a_failure_is_retried_unless_it_refused_the_request() {
        for (mode, goes_on, stored) in [(Mode::Blocking, true, 2), (Mode::BlockingStrict, false, 1)] {
            let backend = Fake { fails: Arc::new(true.into()), ..Fake::default() };
            let queue = start(&backend, mode);
            assert_eq!(queue.send("a".into()).await, goes_on);
            backend.fails.store(false, Relaxed);
            assert!(queue.send("b".into()).await);
            queue.flush().await;
            assert_eq!(backend.batches.lock().iter().sum::<usize>(), stored, "{mode:?}");
        }
    }
}
