"""Tells a Ray cluster that a node is gone, with the call by which a raylet signs off. Ray's Python has no such call."""

import logging
from pathlib import Path

import grpc

log = logging.getLogger(__name__)
_METHOD = "/ray.rpc.NodeInfoGcsService/UnregisterNode"
_OPTIONS = [("grpc.enable_http_proxy", 0)]
_UNEXPECTED_TERMINATION = b"\x12\x02\x08\x02"  # node_death_info { reason: 2 }


async def unregister(address: str, cluster_id: str, node_id: str, keys: Path, tls: bool) -> None:
    """If this fails, Ray's own health check comes to the same verdict a few seconds later."""
    node = bytes.fromhex(node_id)
    request = b"\x0a" + bytes([len(node)]) + node + _UNEXPECTED_TERMINATION
    metadata = (("authorization", f"Bearer {(keys / 'token').read_text()}"), ("ray_cluster_id", cluster_id))
    if tls:
        files = [(keys / name).read_bytes() for name in ("ca.pem", "key.pem", "cert.pem")]
        channel = grpc.aio.secure_channel(address, grpc.ssl_channel_credentials(*files), _OPTIONS)
    else:
        channel = grpc.aio.insecure_channel(address, _OPTIONS)
    async with channel:
        call: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(_METHOD)
        try:
            await call(request, metadata=metadata, timeout=2)
        except grpc.aio.AioRpcError as failure:
            log.warning("Ray did not hear that a worker is lost: %s", failure.details())
