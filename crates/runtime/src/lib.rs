//! Images and containers.
