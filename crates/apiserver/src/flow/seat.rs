//! A request's hold on its level, from the queue to the last byte of its answer.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http_body::{Frame, SizeHint};
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout};

use super::levels::{Levels, Refusal, Schema};
use super::queues::{Grant, Place};
use super::turns::Pace;
use crate::wire::body::Body;

/// Seats, which are given back when this is dropped.
pub struct Seat {
    levels: Arc<Mutex<Levels>>,
    schema: Arc<Schema>,
    grant: Option<Grant>,
    since: Instant,
}

impl Seat {
    pub fn new(levels: &Arc<Mutex<Levels>>, schema: &Arc<Schema>, grant: Grant, since: Instant) -> Self {
        Self { levels: levels.clone(), schema: schema.clone(), grant: Some(grant), since }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let (Some(grant), now) = (self.grant.take(), Instant::now()) else { return };
        self.levels.lock().finish(&self.schema, grant, now - self.since, now);
    }
}

/// A place in a queue, which is given up when this is dropped.
pub struct Ticket<'a> {
    pub levels: &'a Arc<Mutex<Levels>>,
    pub schema: &'a Arc<Schema>,
    /// `None` once the wait is over.
    pub place: Option<Place>,
    pub seated: oneshot::Receiver<Grant>,
}

impl Ticket<'_> {
    /// `None` if no seat came in time.
    pub async fn wait(mut self, patience: Duration) -> Option<Seat> {
        let Ok(Ok(grant)) = timeout(patience, &mut self.seated).await else {
            return self.leave(Refusal::TimeOut);
        };
        self.place = None;
        Some(Seat::new(self.levels, self.schema, grant, Instant::now()))
    }

    /// Returns the seat if one came at the last moment.
    fn leave(&mut self, why: Refusal) -> Option<Seat> {
        let (place, now) = (self.place.take()?, Instant::now());
        self.levels.lock().leave(self.schema, place, why, now);
        Some(Seat::new(self.levels, self.schema, self.seated.try_recv().ok()?, now))
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        self.leave(Refusal::Cancelled);
    }
}

/// A long answer, which keeps its seat and takes turns while it is produced.
pub struct SeatedBody<S> {
    pub body: Body,
    pub hold: Option<(S, Option<Pace>)>,
    /// A watch lets go once it has caught up, that is, when it first has nothing to send.
    pub is_watch: bool,
}

impl<S: Unpin> http_body::Body for SeatedBody<S> {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let Self { body, hold, is_watch } = self.get_mut();
        let polled = match hold {
            Some((_, Some(pace))) => {
                let polled = ready!(pace.poll(context, |context| Pin::new(body).poll_frame(context)));
                if let Poll::Ready(Some(Ok(frame))) = &polled {
                    pace.charge_bytes(frame.data_ref().map_or(0, |data| data.len() as u64));
                }
                polled
            }
            _ => Pin::new(body).poll_frame(context),
        };
        if *is_watch && polled.is_pending() {
            *hold = None;
        }
        polled
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
