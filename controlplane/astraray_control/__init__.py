"""The control plane: event-sourced state on etcd, schedulers, the resource server, the API and the gateway."""
