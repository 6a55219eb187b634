//! Runs each HTTP/2 stream as a task, and ends one that its client does not read while leaving the others.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Poll, ready};
use std::time::Duration;

use tokio::time::{Sleep, sleep};

use super::outbox::{STALL_SECONDS, Unsent};

/// A stall is found within two of these, which is before its whole connection would be closed.
const CHECK_INTERVAL: Duration = Duration::from_secs(STALL_SECONDS / 2 - 1);

tokio::task_local! {
    static UNSENT: Arc<Unsent>;
}

/// The count for the stream whose task this is. `None` for HTTP/1.1.
pub fn current() -> Option<Arc<Unsent>> {
    UNSENT.try_with(Arc::clone).ok()
}

#[derive(Clone)]
pub struct Executor;

impl<F: Future<Output = ()> + Send + 'static> hyper::rt::Executor<F> for Executor {
    fn execute(&self, stream: F) {
        let (unsent, stream) = (Arc::<Unsent>::default(), Box::pin(stream));
        tokio::spawn(UNSENT.scope(unsent.clone(), until_stalled(stream, unsent)));
    }
}

/// Only `stream` adds to `unsent`, so looking after each of its polls misses nothing.
async fn until_stalled(stream: impl Future<Output = ()>, unsent: Arc<Unsent>) {
    let (mut stream, mut check) = (pin!(stream), None::<(u64, Pin<Box<Sleep>>)>);
    poll_fn(|context| {
        if stream.as_mut().poll(context).is_ready() {
            return Poll::Ready(());
        }
        loop {
            if let Some((mark, alarm)) = &mut check {
                ready!(alarm.as_mut().poll(context));
                if unsent.mark() == Some(*mark) {
                    return Poll::Ready(());
                }
            }
            check = unsent.mark().map(|mark| (mark, Box::pin(sleep(CHECK_INTERVAL))));
            if check.is_none() {
                return Poll::Pending;
            }
        }
    })
    .await;
}
