//! gRPC to the programs that extend Kubernetes.
