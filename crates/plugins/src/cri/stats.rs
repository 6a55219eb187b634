//! What containers use.

use std::collections::BTreeMap;

use prost::Message;

use super::UInt64Value;

#[derive(Clone, PartialEq, Message)]
pub struct ListStatsRequest {
    #[prost(message, tag = "1")]
    pub filter: Option<StatsFilter>,
}

#[derive(Clone, PartialEq, Message)]
pub struct StatsFilter {
    #[prost(btree_map = "string, string", tag = "3")]
    pub label_selector: BTreeMap<String, String>,
}

#[derive(Clone, PartialEq, Message)]
pub struct ListContainerStatsResponse {
    #[prost(message, repeated, tag = "1")]
    pub stats: Vec<ContainerStats>,
}

#[derive(Clone, PartialEq, Message)]
pub struct ContainerStats {
    #[prost(message, tag = "1")]
    pub attributes: Option<Attributes>,
    #[prost(message, tag = "2")]
    pub cpu: Option<CpuUsage>,
    #[prost(message, tag = "3")]
    pub memory: Option<MemoryUsage>,
    #[prost(message, tag = "4")]
    pub writable_layer: Option<FilesystemUsage>,
    #[prost(message, tag = "6")]
    pub io: Option<IoUsage>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Attributes {
    #[prost(string, tag = "1")]
    pub id: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct CpuUsage {
    #[prost(message, tag = "2")]
    pub usage_core_nano_seconds: Option<UInt64Value>,
    #[prost(message, tag = "4")]
    pub psi: Option<PsiStats>,
}

#[derive(Clone, PartialEq, Message)]
pub struct MemoryUsage {
    #[prost(message, tag = "2")]
    pub working_set_bytes: Option<UInt64Value>,
    #[prost(message, tag = "4")]
    pub usage_bytes: Option<UInt64Value>,
    #[prost(message, tag = "5")]
    pub rss_bytes: Option<UInt64Value>,
    #[prost(message, tag = "6")]
    pub page_faults: Option<UInt64Value>,
    #[prost(message, tag = "7")]
    pub major_page_faults: Option<UInt64Value>,
    #[prost(message, tag = "8")]
    pub psi: Option<PsiStats>,
}

#[derive(Clone, PartialEq, Message)]
pub struct IoUsage {
    #[prost(message, tag = "2")]
    pub psi: Option<PsiStats>,
}

#[derive(Clone, PartialEq, Message)]
pub struct PsiStats {
    #[prost(message, tag = "1")]
    pub full: Option<PsiData>,
    #[prost(message, tag = "2")]
    pub some: Option<PsiData>,
}

#[derive(Clone, PartialEq, Message)]
pub struct PsiData {
    #[prost(uint64, tag = "1")]
    pub total: u64,
    #[prost(double, tag = "2")]
    pub avg10: f64,
    #[prost(double, tag = "3")]
    pub avg60: f64,
    #[prost(double, tag = "4")]
    pub avg300: f64,
}

#[derive(Clone, PartialEq, Message)]
pub struct FilesystemUsage {
    #[prost(message, tag = "2")]
    pub fs_id: Option<FilesystemIdentifier>,
    #[prost(message, tag = "3")]
    pub used_bytes: Option<UInt64Value>,
    #[prost(message, tag = "4")]
    pub inodes_used: Option<UInt64Value>,
}

#[derive(Clone, PartialEq, Message)]
pub struct FilesystemIdentifier {
    #[prost(string, tag = "1")]
    pub mountpoint: String,
}
