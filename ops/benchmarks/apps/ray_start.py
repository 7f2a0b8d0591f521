"""`ray start` for a node of a cluster that spans machines, without asking the route to a public resolver.

Ray skips that look-up only when clusters are switched off, and a worker then refuses to start. So they stay off for
every process but this one, which is told its address.
"""

import os

from ray._private import ray_constants, services
from ray.scripts import scripts

if __name__ == "__main__":
    ray_constants.ENABLE_RAY_CLUSTER = True
    services.node_ip_address_from_perspective = lambda *_: os.environ["PEER_ADDRESS"]
    scripts.main()
