//! The command line.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand, ValueEnum};
use ipnet::{IpNet, Ipv4Net};
use keelson_primitives::FeatureGates;

use crate::api_flags::ApiFlags;
use crate::config_file;
use crate::node_options::NodeOptions;
use crate::tool::Tool;

/// What `--disable` calls the serving of metrics.k8s.io.
pub const METRICS_SERVER: &str = "metrics-server";
const DEFAULT_SERVICE_RANGE: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(10, 96, 0, 0), 16);
const ADDRESS_TYPES: [&str; 5] = ["InternalIP", "ExternalIP", "Hostname", "InternalDNS", "ExternalDNS"];

/// Kubernetes in one small binary
#[derive(Parser)]
#[command(name = "keelson", version)]
pub struct Cli {
    /// Where all state is kept [default: /var/lib/keelson, or the XDG state directory without root]
    #[arg(long, global = true, value_name = "DIR")]
    pub data_dir: Option<PathBuf>,

    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Runs a cluster in the foreground, creating it on first use
    Up(Box<UpOptions>),
    /// Shows what runs and what is wrong
    Status,
    /// Manages the node's images, whether or not it is running
    #[command(subcommand)]
    Image(ImageAction),
    /// Prints a short-lived kubeconfig for a user
    Kubeconfig(crate::kubeconfig::KubeconfigOptions),
    /// Revokes certificates, and replaces the key that signs tokens
    #[command(subcommand)]
    Certs(crate::certs::CertsAction),
    /// Manages the encryption of Secrets
    #[command(subcommand)]
    Secrets(crate::secrets::SecretsAction),
    /// Removes a stopped cluster: its pods, mounts, cgroups, links, rules and data
    Reset {
        /// Confirms that all of it may go
        #[arg(long)]
        yes: bool,
    },
    /// Small programs for pods that run the built-in image
    #[command(subcommand, hide = true)]
    Tool(Tool),
}

#[derive(Subcommand)]
pub enum ImageAction {
    /// Loads a docker-archive or an OCI archive
    Import {
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
    },
    /// Lists the images
    List,
    /// Removes images by name or id
    Remove {
        #[arg(required = true, value_name = "IMAGE")]
        references: Vec<String>,
    },
}

#[derive(Args)]
pub struct UpOptions {
    /// Applies a manifest file or folder at start, and again when it changes
    #[arg(long, value_name = "PATH")]
    pub apply: Vec<PathBuf>,

    /// Where the API server listens
    #[arg(long, value_name = "ADDR:PORT", default_value = "127.0.0.1:6443")]
    pub listen: SocketAddr,

    /// The address by which others reach the API server; needed when --listen is a wildcard
    #[arg(long, value_name = "ADDR")]
    pub advertise_address: Option<IpAddr>,

    /// What to run [default: all; without root, all but the node]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    pub components: Vec<Component>,

    /// Runs the controllers, the scheduler or the node against another API server
    #[arg(long, value_name = "FILE", conflicts_with_all = ["listen", "advertise_address"])]
    pub kubeconfig: Option<PathBuf>,

    /// The container runtime: builtin, or unix://SOCKET for one that speaks CRI
    #[arg(long, value_name = "RUNTIME", default_value = "builtin", value_parser = parse_runtime)]
    pub runtime: RuntimeChoice,

    /// The name of this node [default: the host name]
    #[arg(long, value_name = "NAME")]
    pub node_name: Option<String>,

    /// Where cluster IPs come from: one range, or one of each IP family with the default first [default: 10.96.0.0/16]
    #[arg(long, value_name = "CIDR", value_delimiter = ',')]
    pub service_range: Vec<IpNet>,

    /// Where pod addresses come from; this node takes the first free /24
    #[arg(long, value_name = "CIDR", default_value = "10.244.0.0/16")]
    pub pod_range: Ipv4Net,

    /// Turns off a controller or an add-on
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = [&keelson_controllers::NAMES[..], &keelson_addons::NAMES, &[METRICS_SERVER]].concat())]
    pub disable: Vec<String>,

    /// Feature gates, under upstream's names
    #[arg(long, value_name = "GATE=BOOL,...", value_parser = parse_gates, default_value = "", hide_default_value = true)]
    pub feature_gates: FeatureGates,

    /// A KubeSchedulerConfiguration: scheduler names, plugins, weights and arguments
    #[arg(long, value_name = "FILE")]
    pub scheduler_config: Option<PathBuf>,

    /// The least severe messages to log: error, warn, info, debug or trace
    #[arg(long, value_name = "LEVEL", default_value = "warn")]
    pub log_level: tracing::Level,

    /// A YAML file whose keys are these flags; a flag on the command line wins
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,

    /// Who signs the certificates of other nodes' kubelet APIs [default: they are not verified]
    #[arg(long, value_name = "FILE", conflicts_with = "kubeconfig")]
    pub kubelet_certificate_authority: Option<PathBuf>,

    /// Which of another node's addresses the API server tries first
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = ADDRESS_TYPES, conflicts_with = "kubeconfig")]
    pub kubelet_preferred_address_types: Vec<String>,

    #[command(flatten)]
    pub api: ApiFlags,

    #[command(flatten)]
    pub signing: crate::signing_flags::SigningFlags,

    #[command(flatten)]
    pub token_secrets: crate::api_flags::authentication::TokenSecretFlags,

    #[command(flatten)]
    pub node: Option<NodeOptions>,
}

impl UpOptions {
    pub fn service_ranges(&self) -> Vec<IpNet> {
        match &self.service_range[..] {
            [] => vec![DEFAULT_SERVICE_RANGE.into()],
            given => given.iter().map(IpNet::trunc).collect(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Component {
    Api,
    Controllers,
    Scheduler,
    Node,
}

#[derive(Clone)]
pub enum RuntimeChoice {
    Builtin,
    /// The path of a socket.
    Cri(PathBuf),
}

fn parse_runtime(text: &str) -> Result<RuntimeChoice, &'static str> {
    match text.strip_prefix("unix://") {
        Some(socket) if socket.starts_with('/') => Ok(RuntimeChoice::Cri(socket.into())),
        None if text == "builtin" => Ok(RuntimeChoice::Builtin),
        _ => Err("write builtin, or a socket such as unix:///run/containerd/containerd.sock"),
    }
}

fn parse_gates(text: &str) -> Result<FeatureGates, String> {
    FeatureGates::parse(text).map_err(|error| error.to_string())
}

impl Cli {
    /// Reads the process's arguments and the configuration file that they name. Exits on `--help` or a bad flag.
    pub fn read() -> Result<Self> {
        let given = Self::grammar().get_matches();
        let matches = match given.subcommand_matches("up").and_then(|up| Some((up, up.get_one::<PathBuf>("config")?))) {
            Some((up, file)) => config_file::merge(Self::grammar(), std::env::args_os().collect(), up, file)?,
            None => given,
        };
        Ok(Self::from_arg_matches(&matches)?)
    }

    /// With `--kubeconfig` there is no API server to act on its flags.
    fn grammar() -> clap::Command {
        let api = ApiFlags::augment_args(clap::Command::new("api"));
        let flags = api.get_arguments().map(|flag| flag.get_id().clone());
        Self::command().mut_subcommand("up", |up| up.mut_arg("kubeconfig", |it| it.conflicts_with_all(flags)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_flags_of_the_api_server_are_refused_without_one() {
        let parse = |flags: &str| Cli::grammar().try_get_matches_from(format!("keelson up {flags}").split(' '));
        assert!(parse("--kubeconfig k").is_ok() && parse("--audit-policy-file p").is_ok());
        assert!(parse("--kubeconfig k --audit-policy-file p").unwrap_err().to_string().contains("--audit-policy-file"));
    }
}
