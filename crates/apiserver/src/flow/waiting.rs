//! Lets a request that waits for another server give its seat back, so that a slow webhook cannot fill a level.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::time::Duration;

/// A healthy server answers sooner, and its callers stay within their level's limit.
const PATIENCE: Duration = Duration::from_millis(50);

tokio::task_local! {
    static HAS_LEFT: Cell<bool>;
}

/// Awaits `wait`. If that takes long, the current request goes on without a seat, so the caller must bound how many wait.
pub async fn unseated<F: Future>(wait: F) -> F::Output {
    let mut wait = pin!(wait);
    if let Ok(output) = tokio::time::timeout(PATIENCE, wait.as_mut()).await {
        return output;
    }
    _ = HAS_LEFT.try_with(|has_left| has_left.set(true));
    wait.await
}

/// Does `work`, and empties `seat` when the work gives it back.
pub fn seated<S, F: Future>(seat: &mut Option<S>, mut work: Pin<&mut F>) -> impl Future<Output = F::Output> {
    let watched = poll_fn(move |context| {
        let progress = work.as_mut().poll(context);
        if HAS_LEFT.with(Cell::get) {
            *seat = None;
        }
        progress
    });
    HAS_LEFT.scope(Cell::new(false), watched)
}

#[cfg(test)]
mod tests {
    use tokio::sync::oneshot;

    use super::*;

    #[tokio::test]
    async fn only_a_long_wait_gives_the_seat_back() {
        let (seat, freed) = oneshot::channel::<()>();
        let mut seat = Some(seat);
        seated(&mut seat, pin!(unseated(async {}))).await;
        assert!(seat.is_some());
        // This wait ends only once the seat has been dropped.
        seated(&mut seat, pin!(unseated(freed))).await.unwrap_err();
        assert!(seat.is_none());
    }
}
