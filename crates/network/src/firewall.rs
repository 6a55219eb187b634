//! Living beside a firewall whose policy is to drop forwarded packets, as Docker's and ufw's is.
//!
//! An accept in our table cannot override a drop in another, so that table gets two tagged rules for pod links.
//! They go last in its chain, where they outrank the policy but none of the administrator's rules.

use std::io;

use crate::netlink::Socket;
use crate::nft::{Field, ForwardChain, Transaction, Verdict};
use crate::pod_link::NAME_PREFIX;

const TAG: &str = "keelson pod links";

/// Adds the accepts to every chain that needs and lacks them.
pub fn admit_pods(socket: &Socket) -> io::Result<()> {
    for chain in ForwardChain::all(socket)? {
        if chain.drops_by_default && chain.rules_commented(socket, TAG)?.is_empty() {
            let mut transaction = Transaction::new(chain.table());
            for link in [Field::InputName, Field::OutputName] {
                transaction.add_commented_rule(&chain.name, TAG, |rule| {
                    rule.is(link, NAME_PREFIX.as_bytes()).then(&Verdict::Accept)
                });
            }
            transaction.commit(socket)?;
        }
    }
    Ok(())
}

/// Removes the accepts.
pub fn restore(socket: &Socket) -> io::Result<()> {
    for chain in ForwardChain::all(socket)? {
        let mut transaction = Transaction::new(chain.table());
        for handle in chain.rules_commented(socket, TAG)? {
            transaction.delete_rule(&chain.name, handle);
        }
        transaction.commit(socket)?;
    }
    Ok(())
}
