//! The seats and queues of one priority level. No clock, no lock and no I/O.
//!
//! Each flow is dealt a hand of the queues and joins the shortest. A free seat goes to the queue that has been served
//! the fewest seat-seconds, where one that was idle counts as level with the last to be served.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use serde::Deserialize;

/// What a request is charged when it starts. Its real time replaces that when it ends.
const GUESSED_SECONDS: f64 = 0.003;
/// How far into a queue to look for a request whose flow has not used up its share.
const LOOK_AHEAD: usize = 64;

/// The queues of a level that has some.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Queuing {
    pub queues: u32,
    pub hand_size: u32,
    pub queue_length_limit: usize,
}

/// What a request needs.
#[derive(Clone, Copy, Debug)]
pub struct Need {
    /// The hash of its flow.
    pub flow: u64,
    pub seats: u32,
    /// It comes from this process, which bounds its own requests, so no queue is too long for it.
    pub is_local: bool,
}

impl Need {
    fn is_wide(self) -> bool {
        self.seats > 1
    }
}

/// Seats that are taken, until this is handed to [`QueueSet::finish`].
#[derive(Debug)]
pub struct Grant {
    pub need: Need,
    queue: Option<u32>,
}

/// Where a request waits.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    queue: u32,
    number: u64,
}

#[derive(Debug)]
pub enum Arrival {
    Runs(Grant),
    Waits(Place),
    /// The level has no seat, and no queues.
    NoSeat,
    QueueFull,
}

pub struct Waiting<T> {
    pub need: Need,
    pub caller: T,
    number: u64,
}

pub struct Queue<T> {
    pub waiting: VecDeque<Waiting<T>>,
    pub executing: Usage,
    /// Seat-seconds, on the scale of [`QueueSet::clock`].
    pub served: f64,
}

/// A count of requests and of their seats.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub requests: u32,
    pub seats: u32,
    /// The requests that take several seats.
    wide: u32,
}

impl Usage {
    pub fn add(&mut self, need: Need) {
        self.requests += 1;
        self.seats += need.seats;
        self.wide += u32::from(need.is_wide());
    }

    pub fn remove(&mut self, need: Need) {
        self.requests -= 1;
        self.seats -= need.seats;
        self.wide -= u32::from(need.is_wide());
    }
}

/// `T` stands for a caller who waits. After any change, call [`next`](Self::next) until it gives nothing.
pub struct QueueSet<T> {
    pub limit: u32,
    pub queuing: Option<Queuing>,
    /// How many requests of several seats one flow may run at once. More would only share the same processors.
    wide_per_flow: u32,
    /// Only those in use, since a level may have ten million.
    queues: BTreeMap<u32, Queue<T>>,
    flows: BTreeMap<u64, Usage>,
    executing: Usage,
    waiting: Usage,
    /// How much the queue that was served last had been served before.
    clock: f64,
    arrivals: u64,
}

impl<T> QueueSet<T> {
    pub fn new(wide_per_flow: u32) -> Self {
        let (queues, flows, executing, waiting) = Default::default();
        Self { limit: 0, queuing: None, wide_per_flow, queues, flows, executing, waiting, clock: 0.0, arrivals: 0 }
    }

    pub fn executing(&self) -> Usage {
        self.executing
    }

    pub fn waiting(&self) -> Usage {
        self.waiting
    }

    pub fn queues(&self) -> &BTreeMap<u32, Queue<T>> {
        &self.queues
    }

    /// How many requests are in the queue of `place`.
    pub fn length_at(&self, place: Place) -> usize {
        self.queues.get(&place.queue).map_or(0, |queue| queue.waiting.len())
    }

    /// `caller` is made only for a request that has to wait.
    pub fn arrive(&mut self, need: Need, caller: impl FnOnce() -> T) -> Arrival {
        let Some(queuing) = self.queuing else {
            return if self.fits(need) { Arrival::Runs(self.seat(need, None)) } else { Arrival::NoSeat };
        };
        let load = |index: &u32| self.queues.get(index).map_or((0, 0), |it| (it.waiting.len(), it.executing.seats));
        let index = hand(need.flow, queuing).min_by_key(load).unwrap_or_default();
        if self.waiting.requests == 0 && self.fits(need) && self.is_within_share(need) {
            return Arrival::Runs(self.seat(need, Some(index)));
        }
        if load(&index).0 >= queuing.queue_length_limit && !need.is_local {
            return Arrival::QueueFull;
        }
        self.arrivals += 1;
        self.waiting.add(need);
        let number = self.arrivals;
        self.open(index).waiting.push_back(Waiting { need, caller: caller(), number });
        Arrival::Waits(Place { queue: index, number })
    }

    /// Seats the request whose turn it is, if there is room for it. Narrower ones do not overtake it.
    pub fn next(&mut self) -> Option<(T, Grant)> {
        if self.waiting.requests == 0 {
            return None;
        }
        let candidates = self.queues.iter().filter_map(|(index, queue)| {
            let first = queue.waiting.iter().take(LOOK_AHEAD).find(|waiting| self.is_within_share(waiting.need))?;
            Some((queue.served, Place { queue: *index, number: first.number }, first.need))
        });
        let (_, place, need) = candidates.min_by(|a, b| a.0.total_cmp(&b.0).then(a.1.number.cmp(&b.1.number)))?;
        let grant = self.fits(need).then(|| self.seat(need, Some(place.queue)))?;
        Some((self.leave(place)?.caller, grant))
    }

    /// Takes a request out of its queue. `None` if it no longer waits.
    pub fn leave(&mut self, place: Place) -> Option<Waiting<T>> {
        let queue = &mut self.queues.get_mut(&place.queue)?.waiting;
        let left = queue.remove(queue.binary_search_by_key(&place.number, |waiting| waiting.number).ok()?)?;
        self.waiting.remove(left.need);
        self.close_if_idle(place.queue);
        Some(left)
    }

    pub fn finish(&mut self, Grant { need, queue: index }: Grant, took: Duration) {
        self.executing.remove(need);
        let Some(index) = index else { return };
        if let Some(held) = self.flows.get_mut(&need.flow) {
            held.remove(need);
            if held.requests == 0 {
                self.flows.remove(&need.flow);
            }
        }
        if let Some(queue) = self.queues.get_mut(&index) {
            queue.executing.remove(need);
            queue.served += f64::from(need.seats) * (took.as_secs_f64() - GUESSED_SECONDS);
        }
        self.close_if_idle(index);
    }

    /// As upstream, a request that is wider than the whole level runs alone.
    fn fits(&self, need: Need) -> bool {
        self.executing.requests == 0 || self.executing.seats + need.seats <= self.limit
    }

    /// One flow never gets the last eighth of the seats, so that another need not wait for its slow requests to end.
    fn is_within_share(&self, need: Need) -> bool {
        self.flows.get(&need.flow).is_none_or(|held| {
            held.seats + need.seats <= self.limit - self.limit / 8
                && (!need.is_wide() || held.wide < self.wide_per_flow)
        })
    }

    fn seat(&mut self, need: Need, index: Option<u32>) -> Grant {
        self.executing.add(need);
        if let Some(index) = index {
            self.flows.entry(need.flow).or_default().add(need);
            let queue = self.open(index);
            let before = queue.served;
            queue.executing.add(need);
            queue.served += f64::from(need.seats) * GUESSED_SECONDS;
            self.clock = self.clock.max(before);
        }
        Grant { need, queue: index }
    }

    /// A queue saves up no credit while nothing waits in it.
    fn open(&mut self, index: u32) -> &mut Queue<T> {
        let new = || Queue { waiting: VecDeque::new(), executing: Usage::default(), served: 0.0 };
        let queue = self.queues.entry(index).or_insert_with(new);
        if queue.waiting.is_empty() {
            queue.served = queue.served.max(self.clock);
        }
        queue
    }

    fn close_if_idle(&mut self, index: u32) {
        if self.queues.get(&index).is_some_and(|queue| queue.waiting.is_empty() && queue.executing.requests == 0) {
            self.queues.remove(&index);
        }
    }
}

/// Distinct queues, picked by the digits of `hash`.
fn hand(mut hash: u64, queuing: Queuing) -> impl Iterator<Item = u32> {
    // Validation allows no hand that needs more than 60 bits, and so none of more than 15 queues.
    let mut sorted = [0; 16];
    (0..queuing.hand_size.min(queuing.queues).min(16)).map(move |dealt| {
        let remaining = u64::from(queuing.queues - dealt);
        let (mut card, mut at) = ((hash % remaining) as u32, 0);
        hash /= remaining;
        while at < dealt as usize && sorted[at] <= card {
            (card, at) = (card + 1, at + 1);
        }
        sorted.copy_within(at..dealt as usize, at + 1);
        sorted[at] = card;
        card
    })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    const MILLISECOND: Duration = Duration::from_millis(1);

    /// Each caller is known by its flow.
    fn level(limit: u32, queues: u32, hand_size: u32, queue_length_limit: usize) -> QueueSet<u64> {
        QueueSet { limit, queuing: Some(Queuing { queues, hand_size, queue_length_limit }), ..QueueSet::new(2) }
    }

    fn send(level: &mut QueueSet<u64>, flow: u64, seats: u32) -> Option<Grant> {
        match level.arrive(Need { flow, seats, is_local: false }, || flow) {
            Arrival::Runs(grant) => Some(grant),
            _ => level.next().map(|(_, grant)| grant),
        }
    }

    #[test]
    fn every_hand_can_be_dealt_and_none_has_a_queue_twice() {
        let queuing = Queuing { queues: 6, hand_size: 3, queue_length_limit: 1 };
        let hands: BTreeSet<Vec<_>> = (0..6 * 5 * 4).map(|hash| hand(hash, queuing).collect()).collect();
        assert_eq!(hands.len(), 6 * 5 * 4);
        assert!(hands.iter().all(|hand| BTreeSet::from_iter(hand.iter().filter(|card| **card < 6)).len() == 3));
    }

    #[test]
    fn a_flood_fills_only_its_own_hand_and_is_overtaken() {
        let mut level = level(1, 64, 4, 5);
        let running = send(&mut level, 0, 1).unwrap();
        (0..100).for_each(|_| assert!(send(&mut level, 0, 1).is_none()));
        assert_eq!(level.waiting().requests, 4 * 5);
        assert!(matches!(level.arrive(Need { flow: 0, seats: 1, is_local: true }, || 0), Arrival::Waits(_)));
        assert!(send(&mut level, 40, 1).is_none());
        level.finish(running, MILLISECOND);
        let mut serve = || {
            let (flow, grant) = level.next().unwrap();
            level.finish(grant, MILLISECOND);
            flow
        };
        assert!((0..4).any(|_| serve() == 40));
    }

    #[test]
    fn busy_flows_get_equal_time_however_long_their_requests_are() {
        let (mut level, mut time) = (level(1, 2, 1, 500), [Duration::ZERO; 2]);
        let mut running = send(&mut level, 0, 1).unwrap();
        (0..1000).for_each(|i| _ = send(&mut level, i % 2, 1));
        for _ in 0..400 {
            let flow = running.need.flow as usize;
            let took = [MILLISECOND, MILLISECOND * 20][flow];
            time[flow] += took;
            level.finish(running, took);
            running = level.next().unwrap().1;
        }
        assert!(time[0].abs_diff(time[1]) <= MILLISECOND * 21, "{time:?}");
    }

    #[test]
    fn one_flow_leaves_room_for_others() {
        for (seats, most) in [(1, 14), (2, 2)] {
            let mut level = level(16, 64, 4, 50);
            assert_eq!((0..50).filter_map(|_| send(&mut level, 0, seats)).count(), most);
            assert!(send(&mut level, 40, seats).is_some());
        }
    }

    #[test]
    fn a_level_without_queues_refuses_but_lets_a_wide_request_run_alone() {
        let mut level = QueueSet { limit: 2, ..QueueSet::new(2) };
        let wide = send(&mut level, 0, 5).unwrap();
        assert!(matches!(level.arrive(Need { flow: 1, seats: 1, is_local: false }, || 1), Arrival::NoSeat));
        level.finish(wide, MILLISECOND);
        assert_eq!((0..5).filter_map(|_| send(&mut level, 0, 1)).count(), 2);
    }

    #[test]
    fn whatever_happens_the_limit_holds_and_every_request_ends() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut level, mut running, mut places) = (level(8, 8, 2, 4), Vec::new(), Vec::new());
            for step in 0.. {
                match if step < 300 { random.u8(..20) } else { 19 } {
                    0 => level.limit = random.u32(..12),
                    1 => {
                        let queuing = Queuing { queues: random.u32(2..9), hand_size: 2, queue_length_limit: 3 };
                        level.queuing = random.bool().then_some(queuing);
                    }
                    2..4 => _ = random.choice(&places).map(|place| level.leave(*place)),
                    4..13 => match level
                        .arrive(Need { flow: random.u64(..5) * 11, seats: random.u32(1..4), is_local: false }, || 0)
                    {
                        Arrival::Runs(grant) => running.push(grant),
                        Arrival::Waits(place) => places.push(place),
                        Arrival::NoSeat | Arrival::QueueFull => {}
                    },
                    _ if running.is_empty() && step >= 300 => break,
                    _ if running.is_empty() => {}
                    _ => {
                        level.finish(running.swap_remove(random.usize(..running.len())), MILLISECOND * random.u32(..9))
                    }
                }
                while let Some((_, grant)) = level.next() {
                    running.push(grant);
                    assert!(running.len() == 1 || level.executing().seats <= level.limit, "seed {seed}");
                }
                assert_eq!(level.executing().seats, running.iter().map(|it| it.need.seats).sum::<u32>(), "seed {seed}");
                assert!(level.waiting().requests == 0 || !running.is_empty(), "seed {seed}: stuck");
            }
            assert!(level.queues.is_empty() && level.flows.is_empty(), "seed {seed}");
        }
    }
}
