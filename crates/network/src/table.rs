//! Keeps the kernel's copy of Keelson's table in step with what is wanted.

use std::collections::BTreeMap;
use std::io;

use keelson_rules::Protocol;

use crate::forwarding::{Backends, Before, Forwarding, Frontend, Owner};
use crate::netlink::{Reply, Socket};
use crate::nft::{self, TableId, Transaction};
use crate::ruleset::{self, Delta, Ruleset, TABLE};
use crate::{Config, conntrack, firewall};

/// The frontends that one owner wants; none, to withdraw.
pub type Claims = (Owner, Vec<(Frontend, Backends)>);

/// What the kernel holds.
enum Installed {
    /// An earlier run's table. It keeps Services answering until we know all that must replace it.
    Inherited,
    /// Exactly what is wanted.
    Current(Ruleset),
    /// Anything: the last change failed.
    Unknown,
}

pub struct Table {
    config: Config,
    socket: Socket,
    wanted: Forwarding,
    installed: Installed,
}

impl Table {
    /// Adopts the table that an earlier run left, or installs one. Either way, pod links may then come up.
    pub fn open(config: &Config, host_ports: Vec<Claims>) -> io::Result<Self> {
        let socket = Socket::netfilter(0)?;
        let inherited = nft::table_comment(&socket, TABLE)?.is_some();
        let installed = if inherited { Installed::Inherited } else { Installed::Unknown };
        let mut table = Self { config: config.clone(), socket, wanted: Forwarding::default(), installed };
        table.update(host_ports)?;
        table.admit_pods();
        Ok(table)
    }

    /// Changes some owners' frontends in one transaction.
    pub fn update(&mut self, claims: Vec<Claims>) -> io::Result<()> {
        let before = self.record(claims);
        match &mut self.installed {
            Installed::Inherited => return Ok(()),
            Installed::Unknown => self.install()?,
            Installed::Current(ruleset) => {
                let changes = before.iter().map(|(frontend, old)| (*frontend, old.as_ref(), self.wanted.get(frontend)));
                let delta = ruleset.update(changes);
                if delta == Delta::default() {
                    return Ok(());
                }
                let mut transaction = Transaction::new(TABLE);
                delta.write(&mut transaction);
                if let Err(error) = transaction.commit(&self.socket) {
                    tracing::debug!(%error, "the nftables table is not as it was left; replacing it");
                    self.install()?;
                }
            }
        }
        let changed = before.iter().filter(|(frontend, old)| old.as_ref() != self.wanted.get(frontend));
        self.forget_stale_flows(changed.map(|(frontend, _)| *frontend));
        Ok(())
    }

    /// Like `update`, but replaces whatever the kernel holds.
    pub fn replace(&mut self, claims: Vec<Claims>) -> io::Result<()> {
        let before = self.record(claims);
        self.install()?;
        self.forget_stale_flows(self.wanted.frontends().chain(before.into_keys()));
        Ok(())
    }

    /// Lets pods through other tables. That is a courtesy, so failure stops nothing.
    pub fn admit_pods(&self) {
        if let Err(error) = firewall::admit_pods(&self.socket) {
            tracing::warn!(%error, "cannot amend a firewall that drops forwarded packets; allow links named keel* in it");
        }
    }

    /// A socket that receives the changes that other programs make to any table.
    pub fn watch_others(&self) -> io::Result<Socket> {
        let socket = Socket::netfilter(1 << (libc::NFNLGRP_NFTABLES - 1))?;
        socket.ignore_changes_by(&self.socket)?;
        Ok(socket)
    }

    /// Whether a notification concerns this table.
    pub fn is_subject_of(notification: &Reply) -> bool {
        TableId::of(notification).is_some_and(|(table, _)| table == TABLE)
    }

    fn record(&mut self, claims: Vec<Claims>) -> Before {
        let mut before = Before::new();
        claims.into_iter().for_each(|(owner, frontends)| self.wanted.set(owner, frontends, &mut before));
        before
    }

    fn install(&mut self) -> io::Result<()> {
        self.installed = Installed::Unknown;
        let mut ruleset = Ruleset::empty(self.config.local_pods());
        let mut transaction = Transaction::new(TABLE);
        transaction.delete_table();
        ruleset::add_table(&mut transaction, &self.config);
        let everything = self.wanted.frontends().map(|frontend| (frontend, None, self.wanted.get(&frontend)));
        ruleset.update(everything).write(&mut transaction);
        transaction.commit(&self.socket)?;
        self.installed = Installed::Current(ruleset);
        Ok(())
    }

    fn forget_stale_flows(&self, frontends: impl Iterator<Item = Frontend>) {
        let endpoints = |frontend| self.wanted.get(&frontend).map_or(&[][..], |backends| &backends.endpoints);
        let udp = frontends.filter(|frontend| frontend.protocol == Protocol::Udp);
        let frontends: BTreeMap<_, _> = udp.map(|frontend| (frontend, endpoints(frontend))).collect();
        if !frontends.is_empty()
            && let Err(error) = conntrack::forget_stale_flows(&self.socket, &frontends)
        {
            tracing::warn!(%error, "cannot end UDP flows to removed endpoints; load the nf_conntrack_netlink module");
        }
    }
}
