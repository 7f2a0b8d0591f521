from tests.fleet.conftest import daemons, etcd_endpoints, home, shared

__all__ = ["daemons", "etcd_endpoints", "home", "shared"]
