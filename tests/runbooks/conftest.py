from tests.fleet.conftest import daemons, etcd_endpoints, fleet, home, local, probe, shared, small_etcd, three_etcds

__all__ = ["daemons", "etcd_endpoints", "fleet", "home", "local", "probe", "shared", "small_etcd", "three_etcds"]
