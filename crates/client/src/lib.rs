//! A Kubernetes API client, in process or over HTTP/2.
