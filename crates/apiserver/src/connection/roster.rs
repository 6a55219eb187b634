//! Who holds which connections, and whose are closed when there are too many.
//!
//! A newcomer is never refused. Room is made at the cost of whoever holds the most, so that filling the server locks
//! nobody else out.

use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, Ipv6Addr};

/// All addresses together may hold this many times what one may.
const STRANGER_ADDRESSES: usize = 4;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Holder {
    /// Nobody has authenticated on the connection.
    Stranger(IpAddr),
    /// Empty for a trusted certificate that has not been used yet.
    User(String),
}

impl Holder {
    /// One host commonly has a whole IPv6 /64.
    pub fn stranger(address: IpAddr) -> Self {
        Self::Stranger(match address.to_canonical() {
            IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
            address => address,
        })
    }

    fn is_stranger(&self) -> bool {
        matches!(self, Self::Stranger(_))
    }
}

/// `T` is the means to close a connection.
pub struct Roster<T> {
    max_connections: usize,
    max_per_stranger: usize,
    holders: HashMap<u64, Holder>,
    /// Oldest first.
    held: HashMap<Holder, BTreeMap<u64, T>>,
    strangers: usize,
    arrivals: u64,
}

impl<T> Roster<T> {
    pub fn new(max_connections: usize, max_per_stranger: usize) -> Self {
        let (holders, held) = Default::default();
        Self { max_connections, max_per_stranger, holders, held, strangers: 0, arrivals: 0 }
    }

    /// Returns the new connection's number, and another connection if that has to be closed for it.
    pub fn add(&mut self, holder: Holder, closer: T) -> (u64, Option<T>) {
        let largest = |among: fn(&Holder) -> bool| {
            self.held.iter().filter(|(holder, _)| among(holder)).map(|(_, held)| held).max_by_key(|held| held.len())
        };
        let loser = match self.held.get(&holder) {
            Some(own) if holder.is_stranger() && own.len() >= self.max_per_stranger => Some(own),
            _ if self.strangers >= self.max_per_stranger.saturating_mul(STRANGER_ADDRESSES) => {
                largest(Holder::is_stranger)
            }
            _ if self.holders.len() >= self.max_connections => largest(|_| true),
            _ => None,
        };
        let oldest = loser.and_then(|held| held.keys().next().copied());
        let closed = oldest.and_then(|number| self.remove(number));
        self.arrivals += 1;
        self.insert(self.arrivals, holder, closer);
        (self.arrivals, closed)
    }

    pub fn transfer(&mut self, number: u64, holder: Holder) {
        if let Some(closer) = self.remove(number) {
            self.insert(number, holder, closer);
        }
    }

    pub fn remove(&mut self, number: u64) -> Option<T> {
        let holder = self.holders.remove(&number)?;
        self.strangers -= usize::from(holder.is_stranger());
        let held = self.held.get_mut(&holder)?;
        let closer = held.remove(&number);
        if held.is_empty() {
            self.held.remove(&holder);
        }
        closer
    }

    fn insert(&mut self, number: u64, holder: Holder, closer: T) {
        self.strangers += usize::from(holder.is_stranger());
        self.holders.insert(number, holder.clone());
        self.held.entry(holder).or_default().insert(number, closer);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stranger(address: &str) -> Holder {
        Holder::stranger(address.parse().unwrap())
    }

    #[test]
    fn a_stranger_displaces_its_own_oldest_connection() {
        let mut roster = Roster::new(100, 2);
        let (known, _) = roster.add(stranger("2001:db8::1"), "known");
        roster.transfer(known, Holder::User("ann".into()));
        let arrivals = [("192.0.2.1", "other"), ("2001:db8::1", "a"), ("2001:db8::2", "b"), ("2001:db8::3", "c")];
        assert_eq!(
            arrivals.map(|(address, name)| roster.add(stranger(address), name).1),
            [None, None, None, Some("a")]
        );
    }

    #[test]
    fn strangers_from_many_addresses_displace_no_user() {
        let mut roster = Roster::new(100, 1);
        (0..10).for_each(|_| _ = roster.add(Holder::User("ann".into()), "user"));
        let closed = (0..10).filter_map(|host| roster.add(stranger(&format!("192.0.2.{host}")), "stranger").1);
        assert_eq!(closed.collect::<Vec<_>>(), ["stranger"; 10 - STRANGER_ADDRESSES]);
    }

    #[test]
    fn a_full_server_takes_from_whoever_holds_most() {
        let mut roster = Roster::new(3, 9);
        for (user, name) in [("ann", "ann's"), ("bob", "bob's first"), ("bob", "bob's second")] {
            roster.add(Holder::User(user.into()), name);
        }
        assert_eq!(roster.add(stranger("192.0.2.1"), "new").1, Some("bob's first"));
    }
}
