//! Ways of sending writes, and of reading their failures, that several controllers share.

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use keelson_client::{Reply, Result};

/// Enough requests in flight for the server to commit them in large batches.
const IN_FLIGHT: usize = 64;

/// Sends requests a batch at a time, and returns their outcomes in order.
pub async fn send_all<F: Future<Output = Result<Reply>>>(requests: Vec<F>) -> Vec<Result<Reply>> {
    stream::iter(requests).buffered(IN_FLIGHT).collect().await
}

/// Sends `count` requests, by position, in batches of 1, 2, 4 and so on, and stops after a batch with a failure.
///
/// What refuses one, such as a quota, usually refuses all.
pub async fn slow_start<T, F>(count: usize, request: impl Fn(usize) -> F) -> Vec<Result<T>>
where
    F: Future<Output = Result<T>>,
{
    let mut outcomes = Vec::with_capacity(count);
    while outcomes.len() < count && outcomes.iter().all(Result::is_ok) {
        let batch = (outcomes.len() + 1).min(count - outcomes.len()).min(IN_FLIGHT);
        outcomes.extend(join_all((outcomes.len()..outcomes.len() + batch).map(&request)).await);
    }
    outcomes
}

/// The reply, or `None` if the object is gone.
pub fn unless_gone(outcome: Result<Reply>) -> Result<Option<Reply>> {
    match outcome {
        Err(error) if error.is_not_found() => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// The reply to a create, or `None` if the namespace is gone or going, where a retry cannot help.
pub fn unless_namespace_gone(outcome: Result<Reply>) -> Result<Option<Reply>> {
    match outcome {
        Err(error) if error.is_namespace_terminating() => Ok(None),
        outcome => unless_gone(outcome),
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use keelson_primitives::Status;

    use super::*;

    #[tokio::test]
    async fn slow_start_ends_with_the_batch_that_fails() {
        for (quota, count, sent) in [(0, 10, 1), (1, 10, 3), (3, 10, 7), (7, 10, 10), (500, 500, 500), (5, 0, 0)] {
            let used = Cell::new(0);
            let request = |_| async {
                if used.replace(used.get() + 1) < quota { Ok(()) } else { Err(Status::bad_request("quota").into()) }
            };
            assert_eq!(slow_start(count, request).await.len(), sent, "quota {quota}, count {count}");
        }
    }
}
