//! A pod's host name, `/etc/hosts` and `/etc/resolv.conf`.

use std::fmt::Write;
use std::net::IpAddr;

use crate::pod::Pod;

const CLUSTER_DOMAIN: &str = "cluster.local";
const MAX_LABEL_BYTES: usize = 63;
const MAX_HOSTNAME_BYTES: usize = 64;
/// Resolvers read no more than these.
const MAX_NAMESERVERS: usize = 3;
const MAX_SEARCHES: usize = 32;

/// The short host name, and the full one if the pod has a subdomain.
fn names(pod: &Pod) -> (&str, Option<String>) {
    let spec = &pod.spec;
    if let Some(name) = &spec.hostname_override {
        return (name, None);
    }
    let name = if spec.hostname.is_empty() { pod.metadata.name.as_str() } else { &spec.hostname };
    let short = name.get(..MAX_LABEL_BYTES).unwrap_or(name).trim_end_matches(['-', '.']);
    let full = || format!("{short}.{}.{}.svc.{CLUSTER_DOMAIN}", spec.subdomain, pod.metadata.namespace);
    (short, (!spec.subdomain.is_empty()).then(full))
}

pub fn hostname(pod: &Pod) -> Result<String, String> {
    match names(pod) {
        (_, Some(full)) if pod.spec.set_hostname_as_fqdn && full.len() > MAX_HOSTNAME_BYTES => Err(format!(
            "FQDN {full} is too long ({MAX_HOSTNAME_BYTES} characters is the max, {} characters requested)",
            full.len()
        )),
        (_, Some(full)) if pod.spec.set_hostname_as_fqdn => Ok(full),
        (short, _) => Ok(short.to_owned()),
    }
}

/// `host_file` is the machine's own, which a pod on the host's network gets a copy of.
pub fn hosts(pod: &Pod, addresses: &[IpAddr], host_file: &str) -> String {
    let mut text = if pod.spec.host_network {
        format!("# Kubernetes-managed hosts file (host network).\n{host_file}")
    } else {
        let (short, full) = names(pod);
        let names = full.map_or(short.to_owned(), |full| format!("{full}\t{short}"));
        let own: String = addresses.iter().map(|address| format!("{address}\t{names}\n")).collect();
        format!(
            "# Kubernetes-managed hosts file.\n127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n\
             fe00::0\tip6-localnet\nfe00::0\tip6-mcastprefix\nfe00::1\tip6-allnodes\nfe00::2\tip6-allrouters\n{own}"
        )
    };
    if !pod.spec.host_aliases.is_empty() {
        text.push_str("\n# Entries added by HostAliases.\n");
    }
    for alias in &pod.spec.host_aliases {
        let _ = writeln!(text, "{}\t{}", alias.ip, alias.hostnames.join("\t"));
    }
    text
}

/// With no cluster DNS, every policy but `None` starts from the machine's own settings in `host_file`.
pub fn resolv_conf(pod: &Pod, host_file: &str) -> String {
    let inherited = if pod.spec.dns_policy == "None" { "" } else { host_file };
    let words = |keyword: &'static str| {
        let lines = inherited.lines().map(str::split_whitespace);
        lines.filter_map(move |mut words| (words.next() == Some(keyword)).then_some(words))
    };
    let config = &pod.spec.dns_config;
    let nameservers = distinct(words("nameserver").filter_map(|mut words| words.next()), &config.nameservers);
    let searches =
        distinct(words("search").next_back().into_iter().flatten().filter(|name| *name != "."), &config.searches);
    let replaced = |option: &&str| config.options.iter().any(|own| option.split(':').next() == Some(&own.name));
    let own_options = config.options.iter().map(|option| match &*option.value {
        "" => option.name.clone(),
        value => format!("{}:{value}", option.name),
    });
    let own_options: Vec<_> = own_options.collect();
    let options = distinct(words("options").flatten().filter(|option| !replaced(option)), &own_options);

    let line = |keyword, words: &[&str]| {
        if words.is_empty() { String::new() } else { format!("{keyword} {}\n", words.join(" ")) }
    };
    let mut text = line("search", &searches[..searches.len().min(MAX_SEARCHES)]);
    text.extend(nameservers.iter().take(MAX_NAMESERVERS).map(|server| line("nameserver", &[server])));
    text + &line("options", &options)
}

fn distinct<'a>(inherited: impl Iterator<Item = &'a str>, own: &'a [String]) -> Vec<&'a str> {
    let mut words = Vec::new();
    for word in inherited.chain(own.iter().map(String::as_str)) {
        if !words.contains(&word) {
            words.push(word);
        }
    }
    words
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_subdomain_gives_a_full_name() {
        let aliases = json!([{"ip": "10.9.9.9", "hostnames": ["a", "b"]}]);
        let mut pod = Pod::example(json!({"hostname": "db", "subdomain": "set", "hostAliases": aliases}));
        let hosts = hosts(&pod, &[[10, 0, 0, 2].into()], "");
        assert!(hosts.contains("\n10.0.0.2\tdb.set.ns.svc.cluster.local\tdb\n"), "{hosts}");
        assert!(hosts.ends_with("\n10.9.9.9\ta\tb\n"), "{hosts}");
        assert_eq!(hostname(&pod).unwrap(), "db");
        pod.spec.set_hostname_as_fqdn = true;
        assert_eq!(hostname(&pod).unwrap(), "db.set.ns.svc.cluster.local");
        pod.spec.subdomain = "s".repeat(60);
        assert!(hostname(&pod).unwrap_err().contains("too long"));
    }

    #[test]
    fn a_long_pod_name_is_cut_to_a_label() {
        let mut pod = Pod::example(json!({}));
        pod.metadata.name = format!("{}-tail", "n".repeat(62)).into();
        assert_eq!(hostname(&pod).unwrap(), "n".repeat(62));
    }

    #[test]
    fn dns_settings_extend_or_replace_the_hosts() {
        let host = "# note\nnameserver 192.0.2.1\nsearch old\nsearch lan\noptions ndots:1 edns0\n";
        let config = json!({"nameservers": ["192.0.2.2"], "searches": ["lan", "x"], "options": [{"name": "ndots", "value": "2"}]});
        let with = |policy| resolv_conf(&Pod::example(json!({"dnsPolicy": policy, "dnsConfig": config})), host);
        assert_eq!(
            with("Default"),
            "search lan x\nnameserver 192.0.2.1\nnameserver 192.0.2.2\noptions edns0 ndots:2\n"
        );
        assert_eq!(with("None"), "search lan x\nnameserver 192.0.2.2\noptions ndots:2\n");
    }
}
