"""The peer of `bench-placement`: a real kube-apiserver and kube-scheduler on a real etcd, with no kubelet.

It gets its best case. Its rate limit is lifted, the pods exist before it starts, and the clock runs only from its
first binding to its last. Of the shares of nodes that it may score, the faster one counts.
"""

import asyncio
import contextlib
import json
import secrets
import ssl
import tempfile
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import aiohttp

from astraray import folders, tls
from astraray.certificates import Authority, new_key
from astraray.runtimes.conda import fetch_program
from astraray_agent.processes import ProcessTree
from astraray_ops.local_layout import HOST, free_ports

_PODS = "/api/v1/namespaces/default/pods"


async def binding_rate(nodes: int, cpus: int, pods: int, scored_percent: int) -> float:
    """Return pods bound per second. With 0, it chooses by itself how many nodes to score."""
    with tempfile.TemporaryDirectory(prefix="astraray-bench-") as scratch:
        async with contextlib.AsyncExitStack() as stack:
            folder, port, token = Path(scratch), free_ports(), secrets.token_hex(16)
            identity = Authority.create("benchmark CA", new_key()).issue(tls.Identity.at(folder), ["kube", HOST])

            async def start(package: str, program: str, flags: dict[str, object]) -> None:
                path = await asyncio.to_thread(fetch_program, package, program, folders.cache())
                command = [str(path), *(f"--{name}={value}" for name, value in flags.items())]
                tree = await ProcessTree.start(
                    command, env={}, cwd=folder, log=folder / "log", ledger=folder / "ledger"
                )
                stack.push_async_callback(tree.stop)

            await start("etcd", "etcd", _etcd_flags(port))
            (folder / "tokens").write_text(f"{token},bench,bench,system:masters\n")
            await start("kubernetes-server", "kube-apiserver", _api_flags(port, identity))
            session = aiohttp.ClientSession(
                f"https://{HOST}:{port + 2}",
                headers={"Authorization": f"Bearer {token}"},
                connector=aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=identity.ca), limit=16),
                timeout=aiohttp.ClientTimeout(total=600),
            )
            await stack.enter_async_context(session)
            await _await_ready(session)
            await _create(session, "/api/v1/nodes", (_node(number, cpus) for number in range(nodes)))
            await _create(session, _PODS, map(_pod, range(pods)))
            _configure_scheduler(folder, f"https://{HOST}:{port + 2}", token, identity.ca, scored_percent)
            await start("kubernetes-server", "kube-scheduler", {"config": "scheduler.json", "secure-port": 0})
            return await _watch_bindings(session, pods)


async def _watch_bindings(session: aiohttp.ClientSession, pods: int) -> float:
    """The API server hangs up on a watch that lags. The next one starts with all that is bound so far."""
    first = None
    query = {"watch": "1", "resourceVersion": "0", "fieldSelector": "spec.nodeName!="}
    async with asyncio.timeout(600):
        while True:
            async with session.get(_PODS, params=query, raise_for_status=True) as watch:
                bound = 0
                async for chunk in watch.content.iter_any():
                    bound += chunk.count(b"\n")
                    first = first or (bound, time.monotonic())
                    if bound >= pods:
                        return (bound - first[0]) / (time.monotonic() - first[1])


def _etcd_flags(port: int) -> dict[str, object]:
    clients, peers = f"http://{HOST}:{port}", f"http://{HOST}:{port + 1}"
    flags: dict[str, object] = dict.fromkeys(("listen-client-urls", "advertise-client-urls"), clients)
    flags |= dict.fromkeys(("listen-peer-urls", "initial-advertise-peer-urls"), peers)
    return flags | {"initial-cluster": f"default={peers}", "data-dir": "etcd"}


def _api_flags(port: int, identity: tls.Identity) -> dict[str, object]:
    return {
        "etcd-servers": f"http://{HOST}:{port}",
        "secure-port": port + 2,
        **dict.fromkeys(("bind-address", "advertise-address"), HOST),
        "endpoint-reconciler-type": "none",
        "tls-cert-file": identity.certificate,
        **dict.fromkeys(("tls-private-key-file", "service-account-signing-key-file"), identity.key),
        "service-account-key-file": identity.certificate,
        "service-account-issuer": f"https://{HOST}",
        "service-cluster-ip-range": "10.0.0.0/24",
        "token-auth-file": "tokens",
        "authorization-mode": "RBAC",
        "disable-admission-plugins": "ServiceAccount,TaintNodesByCondition",
    }


def _configure_scheduler(folder: Path, server: str, token: str, ca: Path, scored_percent: int) -> None:
    access = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "bench",
        "contexts": [{"name": "bench", "context": {"cluster": "bench", "user": "bench"}}],
        "users": [{"name": "bench", "user": {"token": token}}],
        "clusters": [{"name": "bench", "cluster": {"server": server, "certificate-authority": str(ca)}}],
    }
    settings = {
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        "percentageOfNodesToScore": scored_percent,
        "leaderElection": {"leaderElect": False},
        "clientConnection": {"kubeconfig": "access.json", "qps": 100_000, "burst": 100_000},
    }
    (folder / "access.json").write_text(json.dumps(access))
    (folder / "scheduler.json").write_text(json.dumps(settings))


async def _await_ready(session: aiohttp.ClientSession) -> None:
    async with asyncio.timeout(120):
        for path in ("/readyz", "/api/v1/namespaces/default"):
            while True:
                with contextlib.suppress(aiohttp.ClientError):
                    async with session.get(path) as reply:
                        if reply.ok:
                            break
                await asyncio.sleep(0.2)


async def _create(session: aiohttp.ClientSession, path: str, objects: Iterable[dict[str, Any]]) -> None:
    async def post(own: Sequence[dict[str, Any]]) -> None:
        for body in own:
            async with session.post(path, json=body, raise_for_status=True) as reply:
                await reply.read()

    every = list(objects)
    await asyncio.gather(*(post(every[start::16]) for start in range(16)))


def _node(number: int, cpus: int) -> dict[str, Any]:
    size = {"cpu": str(cpus), "memory": f"{4 * cpus}Gi", "pods": "110"}
    status = {"capacity": size, "allocatable": size, "conditions": [{"type": "Ready", "status": "True"}]}
    return {"metadata": {"name": f"node-{number}"}, "status": status}


def _pod(number: int) -> dict[str, Any]:
    container = {"name": "app", "image": "none", "resources": {"requests": {"cpu": "1", "memory": "1Gi"}}}
    return {"metadata": {"name": f"pod-{number}"}, "spec": {"containers": [container]}}
