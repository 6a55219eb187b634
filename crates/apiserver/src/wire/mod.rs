//! The HTTP side of a request: its path, query, media types and bodies.

pub mod body;
pub mod encode;
pub mod media;
pub mod query;
pub mod target;
pub mod upgrade;
pub mod websocket;
