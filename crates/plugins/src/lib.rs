//! gRPC to the programs that extend Kubernetes.
//!
//! Messages are written by hand with only the fields that Keelson uses; protobuf skips the others.

/// Declares the methods of a service as constants.
macro_rules! methods {
    ($service:literal; $($constant:ident = $name:ident($request:ty) -> $answer:ty;)*) => {
        $(pub const $constant: $crate::Method<$request, $answer> =
            $crate::Method::new(concat!("/", $service, "/", stringify!($name)));)*
    };
}

mod channel;
pub mod cri;
pub mod jwt_signer;

pub use channel::{Channel, Method};
pub use tonic::{Code, Status, Streaming};
