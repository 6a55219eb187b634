//! The API server: HTTP in, one request pipeline, discovery.
