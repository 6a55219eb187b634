//! The counters of a network namespace's links.

use serde::Serialize;

#[derive(Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Link {
    pub name: String,
    pub rx_bytes: u64,
    pub rx_errors: u64,
    pub tx_bytes: u64,
    pub tx_errors: u64,
    #[serde(skip)]
    pub packets: [u64; 2],
    #[serde(skip)]
    pub dropped: [u64; 2],
}

/// The links of the namespace that process `pid` is in, without loopback and the host's ends of pod links.
pub fn links(pid: u32) -> Vec<Link> {
    parse(&std::fs::read_to_string(format!("/proc/{pid}/net/dev")).unwrap_or_default())
}

fn parse(table: &str) -> Vec<Link> {
    let link = |line: &str| {
        let (name, counters) = line.trim_start().rsplit_once(':')?;
        let counters: Vec<u64> = counters.split_whitespace().map_while(|word| word.parse().ok()).collect();
        let &[rx_bytes, received, rx_errors, rx_dropped, _, _, _, _, tx_bytes, sent, tx_errors, tx_dropped, ..] =
            &counters[..]
        else {
            return None;
        };
        let (packets, dropped) = ([received, sent], [rx_dropped, tx_dropped]);
        Some(Link { name: name.to_owned(), rx_bytes, rx_errors, tx_bytes, tx_errors, packets, dropped })
    };
    let is_shown = |link: &Link| link.name != "lo" && !["keel", "veth"].iter().any(|it| link.name.starts_with(it));
    table.lines().filter_map(link).filter(is_shown).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_outward_links_are_read() {
        let row = "1 2 3 4 0 0 0 0 5 6 7 8 0 0 0 0";
        let table =
            format!("Inter-| Receive\n face |bytes\n    lo: {row}\n  eth0:{row}\nkeel0af40002: {row}\nshort: 1\n");
        let eth0 = Link {
            name: "eth0".into(),
            rx_bytes: 1,
            rx_errors: 3,
            tx_bytes: 5,
            tx_errors: 7,
            packets: [2, 6],
            dropped: [4, 8],
        };
        assert_eq!(parse(&table), [eth0]);
    }
}
