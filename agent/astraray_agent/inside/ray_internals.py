"""Every use of Ray's private interfaces. When a new Ray breaks us, the repair belongs here."""

from __future__ import annotations

import functools
import os
import re
import shlex
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import ray
from ray._common import signature
from ray._private import services, worker
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray.experimental import internal_kv

from astraray_agent.inside.plan import Plan

RemoteFunction = ray.remote_function.RemoteFunction

_PREEMPTION = 2  # the reason for a drain that a busy node may not refuse
_NAMESPACE = b"astraray"
_NOTE = b"__ASTRARAY__"
_WORKER_START = Path(__file__).with_name("worker_start.py")
_IDLER = '/bin/sh -c "exec sleep 2147483647"'


class LeanNode:
    """A raylet and, on a head, a GCS server, with none of Ray's Python daemons.

    Those take most of a node's start time and memory, and the dashboard's is what reports usage to the outside. The
    raylet insists on two of them as children, and gets idlers.
    """

    def __init__(self, plan: Plan, gcs_port: int, runtime_env_port: int) -> None:
        self._runtime_env_agent: list[str] = []
        self._is_head = plan.head is None
        self._start_process = services.start_ray_process
        services.start_ray_process = self._start_lean_process
        Node.start_api_server = lambda *_, **__: None
        custom = {"TPU": 0, **plan.resources}  # left unsaid, TPUs are looked up at the cloud's metadata address
        parameters = RayParams(
            node_name=plan.claim,
            node_ip_address=plan.ip,
            gcs_address=plan.head,
            gcs_server_port=gcs_port if self._is_head else None,
            runtime_env_agent_port=runtime_env_port,
            node_manager_port=0,
            min_worker_port=0,
            max_worker_port=0,
            num_cpus=custom.pop("CPU"),
            num_gpus=custom.pop("GPU"),
            memory=custom.pop("memory"),
            resources=custom,
            object_store_memory=plan.object_store,
            temp_dir=str(plan.ray_folder),
            raylet_socket_name=f"{plan.scratch}/raylet",
            plasma_store_socket_name=f"{plan.scratch}/plasma",
            no_monitor=True,
            include_dashboard=False,
            include_log_monitor=False,
        )
        self._node = Node(parameters, head=self._is_head, shutdown_at_exit=False, spawn_reaper=False)
        self.address: str = self._node.gcs_address
        self.ids: dict[str, str] = {"node": self._node.node_id, "cluster": self._node.cluster_id.hex()}
        self.processes: dict[str, subprocess.Popen[bytes]] = {
            name: infos[0].process for name, infos in self._node.all_processes.items()
        }

    def is_registered(self, timeout: float) -> bool:
        """Ask the GCS server whether it takes this node for alive. Raise if it does not answer."""
        nodes = self._node.get_gcs_client().get_all_node_info(timeout=timeout)
        return any(id.hex() == self._node.node_id and node.state == node.ALIVE for id, node in nodes.items())

    def drain(self, grace: float) -> None:
        """Have the raylet refuse new work, and exit once it is idle."""
        deadline_ms = int((time.time() + grace) * 1000)
        self._node.get_gcs_client().drain_node(self._node.node_id, _PREEMPTION, "its claim ended", deadline_ms)

    def start_runtime_env_agent(self) -> subprocess.Popen[bytes]:
        """Run what the raylet would have, to serve `runtime_env_port`. It exits unless its parent is "the raylet"."""
        env = {**os.environ, "RAY_RAYLET_PID": str(os.getpid()), "RAY_NODE_ID": self._node.node_id}
        return subprocess.Popen(self._runtime_env_agent, env=env, stdin=subprocess.PIPE)

    def _start_lean_process(self, command: list[str], kind: str, **options: Any) -> Any:
        flags = dict(flag.split("=", 1) for flag in command if "=" in flag)
        if kind == "raylet":
            self._runtime_env_agent = shlex.split(flags["--runtime_env_agent_command"])
            changes = {"--dashboard_agent_command": _IDLER, "--runtime_env_agent_command": _IDLER}
            before_script = r"(?=\S*default_worker\.py)(?<= )"
            changes["--python_worker_command"] = re.sub(
                before_script,
                lambda _: f"{shlex.quote(str(_WORKER_START))} ",
                flags["--python_worker_command"],
                count=1,
            )
            if self._is_head:  # many apps never run a task
                changes["--num_prestart_python_workers"] = "0"
            command = [flag for flag in command if flag.partition("=")[0] not in changes]
            command += [f"{name}={value}" for name, value in changes.items()]
            if hasattr(ray._raylet, "persist_port"):  # such a raylet waits to hear the dashboard agent's ports
                for name in ("METRICS_AGENT", "METRICS_EXPORT", "DASHBOARD_AGENT_LISTEN"):
                    port_name = getattr(ray._raylet, f"{name}_PORT_NAME")
                    ray._raylet.persist_port(flags["--session_dir"], flags["--node_id"], port_name, -1)
        started = self._start_process(command, kind, **options)
        if kind == "gcs_server":  # Ray's client would be refused once, and sleep for a second
            _await_listener(started.process, flags["--node-ip-address"], int(flags["--gcs_server_port"]))
        return started


def _await_listener(process: subprocess.Popen[bytes], ip: str, port: int) -> None:
    while process.poll() is None:
        try:
            return socket.create_connection((ip, port), timeout=5).close()
        except ConnectionRefusedError:
            time.sleep(0.01)
    raise RuntimeError(f"the GCS server exited with status {process.returncode}")


class _JobWithoutPaths(ray.job_config.JobConfig):  # type: ignore[misc]
    """Ray would put the host's working directory on the path of every node, though each has its own copy."""

    def _serialize(self) -> Any:
        self._py_driver_sys_path.clear()
        return super()._serialize()


def join(plan: Plan, address: str) -> None:
    ray.init(
        address,
        job_config=_JobWithoutPaths(),
        log_to_driver=False,
        logging_level="warning",
        _node_ip_address=plan.ip,
        _temp_dir=str(plan.ray_folder),
    )


def context() -> Any:
    """Return what `ray.init` would, in a process that has already joined."""
    return worker.RayContext({**worker._global_node.address_info, "node_id": ray.get_runtime_context().get_node_id()})


def intercept(
    *,
    before_task: Callable[[str, Mapping[str, Any]], None],
    before_actor: Callable[[str, Mapping[str, Any]], None],
    before_group: Callable[[Sequence[Mapping[str, float]], str | None], None],
    submitted: Callable[[Any], None],
) -> None:
    """See this process's submissions: a name and options before each, and what a task's `.remote()` returns after."""
    function_class, actor_class, handle_class = RemoteFunction, ray.actor.ActorClass, ray.actor.ActorHandle
    groups: Any = sys.modules["ray.util.placement_group"]  # the attribute of that name is the function
    submit_task, create_actor = function_class._remote, actor_class._remote
    call_actor, validate_group = handle_class._actor_method_call, groups.validate_placement_group

    @functools.wraps(submit_task)
    def on_task(self: Any, *args: Any, **options: Any) -> Any:
        before_task(self._function_name, options)
        submitted(result := submit_task(self, *args, **_with_arguments(options)))
        return result

    @functools.wraps(create_actor)
    def on_actor(self: Any, *args: Any, **options: Any) -> Any:
        before_actor(self.__ray_metadata__.class_name, options)
        return create_actor(self, *args, **options)

    @functools.wraps(call_actor)
    def on_actor_call(*args: Any, **options: Any) -> Any:
        submitted(result := call_actor(*args, **_with_arguments(options)))
        return result

    def on_group(bundles: Any, strategy: str | None = "PACK", *args: Any, **options: Any) -> Any:
        result = validate_group(bundles, strategy, *args, **options)
        before_group(bundles, strategy)
        return result

    function_class._remote, actor_class._remote = on_task, on_actor
    handle_class._actor_method_call, groups.validate_placement_group = on_actor_call, on_group


class _Always(dict[str, Any]):
    def __bool__(self) -> bool:
        return True


def _with_arguments(options: dict[str, Any]) -> dict[str, Any]:
    """Ray would skip the arguments of a function that takes none, and with them `carry`'s note."""
    return {**options, "kwargs": _Always()} if "kwargs" in options and not options["kwargs"] else options


def carry(write: Callable[[], bytes], read: Callable[[bytes], None]) -> None:
    """Have each task that this process submits take a note along, and read the note of each task that it runs.

    Ray sends arguments as a flat list of names and values, and each entry costs. So where the first name is only the
    placeholder of a positional argument, the note stands in for it.
    """
    flatten, recover = signature.flatten_args, signature.recover_args

    def flatten_with_note(*args: Any, **options: Any) -> list[Any]:
        flat: list[Any] = flatten(*args, **options)
        if flat and flat[0] is signature.DUMMY_TYPE:
            return [_NOTE + b"*" + write(), *flat[1:]]
        return [_NOTE + b"-" + write(), b"", *flat]

    def recover_with_note(flat: list[Any]) -> Any:
        if not (flat and isinstance(flat[0], bytes) and flat[0].startswith(_NOTE)):
            return recover(flat)
        read(flat[0][len(_NOTE) + 1 :])
        return recover([signature.DUMMY_TYPE, *flat[1:]] if flat[0].startswith(_NOTE + b"*") else flat[2:])

    signature.flatten_args, signature.recover_args = flatten_with_note, recover_with_note


def undecorate(remote: Any) -> tuple[Any, dict[str, Any]]:
    """Return the function or class under a `@ray.remote`, and the options that it was given."""
    if isinstance(remote, RemoteFunction):
        return remote._function, dict(remote._default_options)
    return remote.__ray_metadata__.modified_class.__ray_actor_class__, dict(remote._default_options)


def is_rays_own_exit(exit: SystemExit) -> bool:
    """Tell Ray's way of ending a worker process from the app's `sys.exit`."""
    return hasattr(exit, "is_ray_terminate")


def raise_flag(name: str) -> None:
    """Set a flag that the whole cluster can see."""
    internal_kv._internal_kv_put(name, b"1", namespace=_NAMESPACE)


def lower_flag(name: str) -> None:
    internal_kv._internal_kv_del(name, namespace=_NAMESPACE)


def flag_is_up(name: str) -> bool:
    return bool(internal_kv._internal_kv_exists(name, namespace=_NAMESPACE))
