"""Starts Ray for plain `python app.py`, so that nothing contacts an outside address. AstraRay does not need this."""

import os

import ray
from ray._private import node, ray_constants


def start_ray() -> None:
    # Otherwise each Ray process learns its own address by routing towards a public resolver.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    ray_constants.ENABLE_RAY_CLUSTER = False
    # Even with the dashboard and usage statistics off, this server asks which cloud it is on and sends a report.
    node.Node.start_api_server = lambda *_, **__: None
    # Unless told how many TPUs there are, Ray asks the cloud's metadata address.
    ray.init("local", resources={"TPU": 0}, include_dashboard=False, logging_level="warning")
