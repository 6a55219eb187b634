//! Pod links, routes and Services, programmed over netlink with no helper programs.
//!
//! Everything lives in the kernel, so pods stay connected and Services keep answering while Keelson is not running.

mod config;
mod conntrack;
mod error;
mod firewall;
mod forwarding;
mod host;
mod leases;
mod netlink;
mod network;
mod nft;
mod pod_link;
mod routing;
mod ruleset;
mod services;
mod table;

pub use config::Config;
pub use error::Error;
pub use host::reset;
pub use network::{Network, PodAddresses};
