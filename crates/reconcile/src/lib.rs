//! Shared caches, work queues and event recording.
