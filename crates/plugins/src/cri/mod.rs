//! The Container Runtime Interface, version 1. Times are nanoseconds since the epoch.

mod container;
mod image;
mod sandbox;
mod security;
mod stats;
mod status;
mod streams;

use prost::Message;

pub use container::*;
pub use image::*;
pub use sandbox::*;
pub use security::*;
pub use stats::*;
pub use status::*;
pub use streams::*;

methods! {
    "runtime.v1.RuntimeService";
    VERSION = Version(()) -> VersionResponse;
    STATUS = Status(()) -> StatusResponse;
    RUNTIME_CONFIG = RuntimeConfig(()) -> RuntimeConfigResponse;
    UPDATE_RUNTIME_CONFIG = UpdateRuntimeConfig(UpdateRuntimeConfigRequest) -> ();
    RUN_POD_SANDBOX = RunPodSandbox(RunPodSandboxRequest) -> Id;
    STOP_POD_SANDBOX = StopPodSandbox(Id) -> ();
    REMOVE_POD_SANDBOX = RemovePodSandbox(Id) -> ();
    POD_SANDBOX_STATUS = PodSandboxStatus(Id) -> PodSandboxStatusResponse;
    LIST_POD_SANDBOX = ListPodSandbox(ListPodSandboxRequest) -> ListPodSandboxResponse;
    UPDATE_POD_SANDBOX_RESOURCES = UpdatePodSandboxResources(UpdatePodSandboxResourcesRequest) -> ();
    CREATE_CONTAINER = CreateContainer(CreateContainerRequest) -> Id;
    START_CONTAINER = StartContainer(Id) -> ();
    STOP_CONTAINER = StopContainer(StopContainerRequest) -> ();
    REMOVE_CONTAINER = RemoveContainer(Id) -> ();
    CONTAINER_STATUS = ContainerStatus(Id) -> ContainerStatusResponse;
    LIST_CONTAINERS = ListContainers(ListContainersRequest) -> ListContainersResponse;
    UPDATE_CONTAINER_RESOURCES = UpdateContainerResources(UpdateContainerResourcesRequest) -> ();
    REOPEN_CONTAINER_LOG = ReopenContainerLog(Id) -> ();
    GET_CONTAINER_EVENTS = GetContainerEvents(()) -> Id;
    EXEC_SYNC = ExecSync(ExecSyncRequest) -> ExecSyncResponse;
    EXEC = Exec(ExecRequest) -> StreamUrl;
    ATTACH = Attach(AttachRequest) -> StreamUrl;
    PORT_FORWARD = PortForward(Id) -> StreamUrl;
    LIST_CONTAINER_STATS = ListContainerStats(ListStatsRequest) -> ListContainerStatsResponse;
}

methods! {
    "runtime.v1.ImageService";
    LIST_IMAGES = ListImages(()) -> ListImagesResponse;
    IMAGE_STATUS = ImageStatus(ImageRequest) -> ImageStatusResponse;
    PULL_IMAGE = PullImage(PullImageRequest) -> PullImageResponse;
    REMOVE_IMAGE = RemoveImage(ImageRequest) -> ();
    IMAGE_FS_INFO = ImageFsInfo(()) -> ImageFsInfoResponse;
}

/// Any message of which only the first field, the id of a sandbox or a container, is used.
#[derive(Clone, PartialEq, Message)]
pub struct Id {
    #[prost(string, tag = "1")]
    pub id: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct Int64Value {
    #[prost(int64, tag = "1")]
    pub value: i64,
}

#[derive(Clone, PartialEq, Message)]
pub struct UInt64Value {
    #[prost(uint64, tag = "1")]
    pub value: u64,
}
