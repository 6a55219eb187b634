//! The layout of Keelson's nftables table, and the changes that take it from one state to the next.
//!
//! No chain belongs to one Service. A verdict map sends a new connection to a *picker*, a chain shared by all
//! frontends with that many endpoints, which draws a number and looks the endpoint up in a second map. So a
//! connection costs two hash lookups however many Services there are, and most changes touch only map elements.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use keelson_rules::Protocol;

use crate::Config;
use crate::forwarding::{Backends, Frontend, protocol_number};
use crate::nft::{Column, Field, Hook, TableId, Transaction, Value, Values, Verdict};
use crate::pod_link::NAME_PREFIX;

pub const TABLE: TableId = TableId { family: libc::NFPROTO_IPV4 as u8, name: "keelson" };

/// The bit of the packet mark that asks for masquerade. Other software leaves this one to Kubernetes.
const MASQUERADE_MARK: u32 = 0x4000;
const LOOPBACK_RANGE: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(127, 0, 0, 0), 8);

const FRONTENDS: &str = "frontends";
const REFUSE: &str = "refuse";
/// Pairs of an endpoint's address with itself. A pod that reaches itself through a Service must see another source.
const HAIRPINS: &str = "hairpins";

/// The two forms of frontend, each with a pair of maps of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Keyed {
    ByAddress,
    ByPort,
}

impl Keyed {
    fn of(frontend: &Frontend) -> Self {
        if frontend.address.is_some() { Self::ByAddress } else { Self::ByPort }
    }

    fn verdict_map(self) -> &'static str {
        match self {
            Self::ByAddress => "services",
            Self::ByPort => "node-ports",
        }
    }

    fn endpoint_map(self) -> &'static str {
        match self {
            Self::ByAddress => "service-endpoints",
            Self::ByPort => "node-port-endpoints",
        }
    }

    /// Drops the address from the parts of a key, if this form has none.
    fn key<T>(self, parts: &[T]) -> &[T] {
        &parts[usize::from(self == Self::ByPort)..]
    }
}

/// A chain that picks one of so many endpoints.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Picker {
    keyed: Keyed,
    endpoints: usize,
    masquerade: bool,
}

impl Picker {
    fn of(frontend: &Frontend, backends: &Backends) -> Option<Self> {
        let Backends { endpoints, masquerade } = backends;
        (!endpoints.is_empty()).then(|| Self {
            keyed: Keyed::of(frontend),
            endpoints: endpoints.len(),
            masquerade: *masquerade,
        })
    }

    fn name(&self) -> String {
        let suffix = if self.masquerade { "-masquerade" } else { "" };
        format!("{}-pick-{}{suffix}", self.keyed.verdict_map(), self.endpoints)
    }

    fn add(&self, transaction: &mut Transaction) {
        let name = self.name();
        let key = [Field::Destination, Field::Protocol, Field::DestinationPort, Field::Random(self.endpoints as u32)];
        transaction.add_chain(&name, None);
        if self.masquerade {
            transaction.add_rule(&name, |rule| rule.set_mark(MASQUERADE_MARK, true));
        }
        transaction.add_rule(&name, |rule| rule.translate_from(self.keyed.key(&key), self.keyed.endpoint_map()));
    }
}

/// Adds the table with everything that does not depend on Services.
pub fn add_table(transaction: &mut Transaction, config: &Config) {
    transaction.add_table(&config.data_dir.to_string_lossy());
    transaction.add_set(HAIRPINS, &[Column::Address, Column::Address], Values::None);
    for keyed in [Keyed::ByAddress, Keyed::ByPort] {
        let key = [Column::Address, Column::Protocol, Column::Port, Column::Number];
        let endpoint = Values::Data(&[Column::Address, Column::Port]);
        transaction.add_set(keyed.verdict_map(), keyed.key(&key[..3]), Values::Verdicts);
        transaction.add_set(keyed.endpoint_map(), keyed.key(&key), endpoint);
    }
    add_filters(transaction, config);
    add_destination_nat(transaction, config);
    add_source_nat(transaction, config);
}

fn add_filters(t: &mut Transaction, config: &Config) {
    const INVALID: u32 = 1;
    let hook = |point, priority| Some(Hook { kind: "filter", point, priority });
    let pod_link = NAME_PREFIX.as_bytes();

    let chain = "check-source";
    t.add_chain(chain, hook(libc::NF_INET_PRE_ROUTING, libc::NF_IP_PRI_RAW));
    t.add_rule(chain, |r| r.is(Field::InputName, pod_link).is(Field::ReturnLink, &[0; 4]).then(&Verdict::Drop));

    // Packets that connection tracking cannot place are not translated. Passed on, they would draw a reset
    // that ends a healthy connection, or show a pod's address to the outside.
    let chain = "drop-untranslated";
    t.add_chain(chain, hook(libc::NF_INET_FORWARD, libc::NF_IP_PRI_FILTER));
    t.add_rule(chain, |r| {
        r.has_bits(Field::ConnectionState, INVALID).is(Field::InputName, pod_link).then(&Verdict::Drop)
    });
    t.add_rule(chain, |r| r.within(Field::Destination, config.service_range).then(&Verdict::Drop));
}

fn add_destination_nat(t: &mut Transaction, config: &Config) {
    t.add_chain(REFUSE, None);
    t.add_rule(REFUSE, |r| r.is(Field::Protocol, &[protocol_number(Protocol::Tcp)]).reject_with_reset());
    t.add_rule(REFUSE, |r| r.reject_as_unreachable());

    let key = [Field::Destination, Field::Protocol, Field::DestinationPort];
    t.add_chain(FRONTENDS, None);
    t.add_rule(FRONTENDS, |r| r.verdict_from(&key, Keyed::ByAddress.verdict_map()));
    t.add_rule(FRONTENDS, |r| r.within(Field::Destination, config.service_range).then(&Verdict::Goto(REFUSE.into())));
    // Serving node ports on loopback takes `route_localnet`, which would open the host's loopback-only
    // listeners to pods whenever this table is missing.
    t.add_rule(FRONTENDS, |r| {
        r.outside(Field::Destination, LOOPBACK_RANGE)
            .is(Field::DestinationType, &u32::from(libc::RTN_LOCAL).to_ne_bytes())
            .verdict_from(Keyed::ByPort.key(&key), Keyed::ByPort.verdict_map())
    });

    for (chain, point) in [("arriving", libc::NF_INET_PRE_ROUTING), ("from-host", libc::NF_INET_LOCAL_OUT)] {
        t.add_chain(chain, Some(Hook { kind: "nat", point, priority: libc::NF_IP_PRI_NAT_DST }));
        t.add_rule(chain, |r| r.then(&Verdict::Jump(FRONTENDS.into())));
    }
}

fn add_source_nat(t: &mut Transaction, config: &Config) {
    let chain = "leaving";
    t.add_chain(
        chain,
        Some(Hook { kind: "nat", point: libc::NF_INET_POST_ROUTING, priority: libc::NF_IP_PRI_NAT_SRC }),
    );
    t.add_rule(chain, |r| r.has_bits(Field::Mark, MASQUERADE_MARK).set_mark(MASQUERADE_MARK, false).masquerade());
    t.add_rule(chain, |r| r.member(&[Field::Source, Field::Destination], HAIRPINS).masquerade());
    t.add_rule(chain, |r| r.within(Field::Destination, config.cluster_range).then(&Verdict::Return));
    t.add_rule(chain, |r| r.within(Field::Source, config.pod_range).masquerade());
}

/// Counts the users of things that are shared, to tell when each must be added and may be deleted.
struct Shared<K> {
    users: BTreeMap<K, usize>,
    /// Whether each key that was touched since the last `settle` was in use then.
    touched: BTreeMap<K, bool>,
}

impl<K: Copy + Ord> Shared<K> {
    fn new() -> Self {
        Self { users: BTreeMap::new(), touched: BTreeMap::new() }
    }

    fn count(&mut self, key: K, change: isize) {
        let users = self.users.entry(key).or_default();
        self.touched.entry(key).or_insert(*users > 0);
        *users = users.saturating_add_signed(change);
    }

    /// The keys that have come into use, and those that have gone out of it.
    fn settle(&mut self) -> (Vec<K>, Vec<K>) {
        let (mut added, mut removed) = (Vec::new(), Vec::new());
        for (key, was_used) in std::mem::take(&mut self.touched) {
            if self.users.get(&key) == Some(&0) {
                self.users.remove(&key);
                removed.extend(was_used.then_some(key));
            } else if !was_used {
                added.push(key);
            }
        }
        (added, removed)
    }
}

type Elements = BTreeMap<&'static str, Vec<(Vec<u8>, Value)>>;

/// A difference between two states of the table.
#[derive(Debug, Default, PartialEq)]
pub struct Delta {
    new_pickers: Vec<Picker>,
    deleted: Elements,
    added: Elements,
    unused_pickers: Vec<Picker>,
}

impl Delta {
    /// Writes the changes in an order that never refers to a missing chain or repeats a key.
    pub fn write(&self, transaction: &mut Transaction) {
        self.new_pickers.iter().for_each(|picker| picker.add(transaction));
        self.deleted.iter().for_each(|(set, elements)| transaction.delete_elements(set, elements));
        self.added.iter().for_each(|(set, elements)| transaction.add_elements(set, elements));
        self.unused_pickers.iter().for_each(|picker| transaction.delete_chain(&picker.name()));
    }

    fn change(&mut self, set: &'static str, key: &[[u8; 4]], old: Option<Value>, new: Option<Value>) {
        if old == new {
            return;
        }
        if old.is_some() {
            self.deleted.entry(set).or_default().push((key.concat(), Value::None));
        }
        if let Some(value) = new {
            self.added.entry(set).or_default().push((key.concat(), value));
        }
    }

    fn change_frontend(&mut self, frontend: &Frontend, old: Option<&Backends>, new: Option<&Backends>) {
        let keyed = Keyed::of(frontend);
        let address = frontend.address.unwrap_or(Ipv4Addr::UNSPECIFIED).octets();
        let (protocol, port) = ([protocol_number(frontend.protocol), 0, 0, 0], port_field(frontend.port));
        let verdict = |backends| {
            Value::Verdict(Verdict::Goto(Picker::of(frontend, backends).map_or(REFUSE.into(), |picker| picker.name())))
        };
        self.change(keyed.verdict_map(), keyed.key(&[address, protocol, port]), old.map(verdict), new.map(verdict));

        for index in 0.. {
            let [old, new] = [old, new].map(|backends| {
                let endpoint = backends?.endpoints.get(index)?;
                Some(Value::Data([endpoint.ip().octets(), port_field(endpoint.port())].concat()))
            });
            if old.is_none() && new.is_none() {
                break;
            }
            let key = [address, protocol, port, (index as u32).to_ne_bytes()];
            self.change(keyed.endpoint_map(), keyed.key(&key), old, new);
        }
    }
}

fn port_field(port: u16) -> [u8; 4] {
    (u32::from(port) << 16).to_be_bytes()
}

/// What an installed table shares between frontends.
pub struct Ruleset {
    pod_range: Ipv4Net,
    pickers: Shared<Picker>,
    hairpins: Shared<Ipv4Addr>,
}

impl Ruleset {
    /// The state that `add_table` leaves.
    pub fn empty(pod_range: Ipv4Net) -> Self {
        Self { pod_range, pickers: Shared::new(), hairpins: Shared::new() }
    }

    /// Moves each frontend from its old backends to its new ones, and returns what the kernel must change.
    pub fn update<'a>(
        &mut self,
        changes: impl Iterator<Item = (Frontend, Option<&'a Backends>, Option<&'a Backends>)>,
    ) -> Delta {
        let mut delta = Delta::default();
        for (frontend, old, new) in changes {
            delta.change_frontend(&frontend, old, new);
            self.count(&frontend, old, -1);
            self.count(&frontend, new, 1);
        }
        (delta.new_pickers, delta.unused_pickers) = self.pickers.settle();
        let (added, removed) = self.hairpins.settle();
        added.iter().for_each(|address| delta.change(HAIRPINS, &[address.octets(); 2], None, Some(Value::None)));
        removed.iter().for_each(|address| delta.change(HAIRPINS, &[address.octets(); 2], Some(Value::None), None));
        delta
    }

    fn count(&mut self, frontend: &Frontend, backends: Option<&Backends>, change: isize) {
        let Some(backends) = backends else { return };
        if let Some(picker) = Picker::of(frontend, backends) {
            self.pickers.count(picker, change);
        }
        for endpoint in backends.endpoints.iter().filter(|endpoint| self.pod_range.contains(endpoint.ip())) {
            self.hairpins.count(*endpoint.ip(), change);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::SocketAddrV4;

    use super::*;

    fn summary(delta: &Delta) -> String {
        let chains =
            |sign, pickers: &[Picker]| pickers.iter().map(|p| format!("{sign}{}", p.name())).collect::<Vec<_>>();
        let sets =
            |sign, sets: &Elements| sets.iter().map(|(set, list)| format!("{sign}{} {set}", list.len())).collect();
        let steps = [chains('+', &delta.new_pickers), sets('-', &delta.deleted), sets('+', &delta.added)];
        [steps.concat(), chains('-', &delta.unused_pickers)].concat().join(", ")
    }

    #[test]
    fn only_what_differs_is_changed() {
        #[rustfmt::skip]
        let steps: [(&str, u16, Option<&[u8]>, &str); 7] = [
            ("no endpoint needs no picker", 80, Some(&[]),     "+1 services"),
            ("a first endpoint",            80, Some(&[2]),    "+services-pick-1, -1 services, +1 hairpins, +1 service-endpoints, +1 services"),
            ("no change",                   80, Some(&[2]),    ""),
            ("picker and hairpin shared",   81, Some(&[2]),    "+1 service-endpoints, +1 services"),
            ("a replaced endpoint",         81, Some(&[3]),    "-1 service-endpoints, +1 hairpins, +1 service-endpoints"),
            ("a picker in use stays",       81, Some(&[3, 4]), "+services-pick-2, -1 services, +1 hairpins, +1 service-endpoints, +1 services"),
            ("the last user tidies up",     80, None,          "-1 hairpins, -1 service-endpoints, -1 services, -services-pick-1"),
        ];
        let mut ruleset = Ruleset::empty("10.244.0.0/24".parse().unwrap());
        let mut installed = BTreeMap::new();
        for (rule, port, hosts, expected) in steps {
            let frontend = Frontend { address: Some(Ipv4Addr::new(10, 96, 0, 9)), protocol: Protocol::Tcp, port };
            let endpoint = |host: &u8| SocketAddrV4::new(Ipv4Addr::new(10, 244, 0, *host), 80);
            let new =
                hosts.map(|hosts| Backends { endpoints: hosts.iter().map(endpoint).collect(), masquerade: false });
            let old = installed.insert(port, new.clone()).flatten();
            let delta = ruleset.update([(frontend, old.as_ref(), new.as_ref())].into_iter());
            assert_eq!(summary(&delta), expected, "{rule}");
        }
    }
}
