"""How a claim becomes a Ray node's resources and environment. Nothing here does I/O."""

import ipaddress
import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from astraray_agent.inside.plan import PLAN_VARIABLE, Plan

LOOPBACK = "127.0.0.1"  # the one address for which Ray does not listen on all interfaces
_MIN_OBJECT_STORE = 80 * 2**20  # Ray refuses less than 75 MiB
_OBJECT_STORE_SHARE = 0.3

_INHERITED = frozenset(
    {
        *("LANG", "LANGUAGE", "TZ", "TZDIR", "USER", "LOGNAME"),
        *("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "CUDA_HOME", "CUDA_PATH", "CUDA_DEVICE_ORDER", "ROCM_PATH"),
        *("NVIDIA_VISIBLE_DEVICES", "NVIDIA_DRIVER_CAPABILITIES"),
        *("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"),
        *("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "all_proxy", "no_proxy"),
    }
)

# Ray's settings travel as variables, because a version that does not know one then ignores it.
_DEFAULTS = {
    "PYTHONUNBUFFERED": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    # Ray gives up on a killed worker after 3 s, and on a silent one after 13 s. That is later than the fleet does, and
    # than TCP's first retransmission after a partition as long as the grace period.
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "300",
    "RAY_health_check_timeout_ms": "1000",
    "RAY_health_check_failure_threshold": "10",
    "RAY_gcs_rpc_server_reconnect_timeout_s": "20",
    # These two monitors see the whole machine, so they would fail our tasks for what the neighbours use.
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_local_fs_capacity_threshold": "1",
    "RAY_OBJECT_STORE_ALLOW_SLOW_STORAGE": "1",
    "RAY_ENABLE_MAC_LARGE_OBJECT_STORE": "1",
    # Nested tasks need more processes than there are CPUs. By default the spare ones, and the models that they have
    # loaded, are dropped after a second.
    "RAY_idle_worker_killing_time_threshold_ms": "60000",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",  # the default of later versions, about which earlier ones warn
    # These feed only the dashboard, which does not run.
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_event_stats": "0",
    "RAY_ROTATION_MAX_BYTES": str(16 * 2**20),
    "RAY_ROTATION_BACKUP_COUNT": "1",
}

_FIXED = {
    "PYTHONNOUSERSITE": "1",
    "SPT_NOENV": "1",  # or a process that sets its title wipes the mark by which a sweep knows it
    "RAY_AUTH_MODE": "token",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled://",
    # Otherwise Ray learns its address by routing towards a public resolver. Only `ray start` takes the name literally.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_preload_python_modules": "astraray_agent.inside.preload",
}


@dataclass(frozen=True)
class RaySpec:
    prefix: Path
    """The runtime."""
    code: Path
    """The working directory of the host, tasks and actors, and first on their path."""
    folder: Path
    """This claim's private folder. Logs stay in it: `ray.log`, `host.log`, and `ray/session_latest/logs/`."""
    ledger: Path
    claim: str
    address: str
    """This node's IP address."""
    cpus: float
    memory: int
    gpu_ids: tuple[str, ...]
    """As `CUDA_VISIBLE_DEVICES` names them."""
    resources: Mapping[str, float]
    secret: bytes = field(repr=False)
    """The same for all members of one cluster."""
    alone: bool
    """The version has no worker groups, so the cluster never spans machines."""
    head: str | None
    """For a worker, its head's Ray address."""
    shapes: Sequence[Mapping[str, float]]
    """The declared Ray resources of the head and of each worker group."""
    env: Mapping[str, str] = field(repr=False)

    @property
    def spans_machines(self) -> bool:
        return not self.alone and not ipaddress.ip_address(self.address).is_loopback


def plan(spec: RaySpec, scratch: Path) -> Plan:
    own = {**spec.resources, "CPU": spec.cpus, "GPU": len(spec.gpu_ids), "memory": spec.memory}
    return Plan(
        claim=spec.claim,
        ip=spec.address if spec.spans_machines else LOOPBACK,
        head=spec.head,
        resources=_whole(own),
        object_store=max(_MIN_OBJECT_STORE, int(spec.memory * _OBJECT_STORE_SHARE)),
        shapes=[_whole(shape) for shape in spec.shapes],
        code=str(spec.code.absolute()),
        folder=str(spec.folder.absolute()),
        scratch=str(scratch),
    )


def environment(spec: RaySpec, scratch: Path, agents: Mapping[str, str]) -> dict[str, str]:
    """Return the environment of Ray and the host, given the agent's own, of which little is passed on."""
    env = {name: value for name, value in agents.items() if name in _INHERITED or name.startswith("LC_")}
    env |= _DEFAULTS
    env |= {"HOME": str(spec.folder.absolute() / "home"), "TMPDIR": str(scratch / "tmp")}
    env |= {name: value for name, value in spec.env.items() if name not in ("RAY_ADDRESS", "RAY_AUTH_TOKEN")}
    env |= _FIXED
    env |= {
        "PATH": _search_path(spec.prefix.absolute() / "bin", env.get("PATH") or agents.get("PATH", os.defpath)),
        "PYTHONPATH": _search_path(scratch / "lib", env.get("PYTHONPATH")),
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, spec.gpu_ids)),
        "RAY_AUTH_TOKEN_PATH": str(scratch / "token"),
        "RAY_USE_TLS": str(int(spec.spans_machines)),
        PLAN_VARIABLE: json.dumps(vars(plan(spec, scratch))),
    }
    if spec.spans_machines:
        env |= {
            "RAY_TLS_CA_CERT": str(scratch / "ca.pem"),
            "RAY_TLS_SERVER_CERT": str(scratch / "cert.pem"),
            "RAY_TLS_SERVER_KEY": str(scratch / "key.pem"),
        }
    return env


def _whole(resources: Mapping[str, float]) -> dict[str, int]:
    """Tasks may ask Ray for fractions, but a node must offer whole numbers."""
    return {name: math.ceil(amount) for name, amount in resources.items()}


def _search_path(first: Path, rest: str | None) -> str:
    return f"{first}{os.pathsep}{rest}" if rest else str(first)
