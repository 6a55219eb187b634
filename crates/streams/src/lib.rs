//! Exec and attach over WebSocket and SPDY.
