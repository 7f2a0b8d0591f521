"""OpenTelemetry's standard variables, as far as they concern traces."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

from astraray.errors import InvalidInput

_SAMPLERS = ("always_on", "always_off", "traceidratio")


@dataclass(frozen=True)
class Settings:
    url: str
    grpc: bool
    headers: Mapping[str, str] = field(repr=False)
    timeout: float
    gzip: bool
    ca_file: str | None
    certificate_file: str | None
    key_file: str | None
    resource: Mapping[str, str]
    ratio: float
    """The share of traces that are sampled, unless the caller has decided and `follows_caller`."""
    follows_caller: bool


def read_settings(env: Mapping[str, str]) -> Settings | None:
    """Return None if no endpoint is set. There is no default one."""

    def plain(name: str, default: str = "") -> str:
        return env.get(f"OTEL_{name}", "").strip() or default

    def otlp(name: str, default: str = "") -> str:
        return plain(f"EXPORTER_OTLP_TRACES_{name}") or plain(f"EXPORTER_OTLP_{name}", default)

    url, protocol = otlp("ENDPOINT"), otlp("PROTOCOL", "http/protobuf").lower()
    if not url or plain("SDK_DISABLED").lower() == "true" or "otlp" not in plain("TRACES_EXPORTER", "otlp").lower():
        return None
    if protocol not in ("grpc", "http/protobuf"):
        raise InvalidInput(f"OTEL_EXPORTER_OTLP_PROTOCOL is http/protobuf or grpc, not {protocol[:40]!r}")
    if protocol == "grpc" and "://" not in url:
        url = f"{'http' if otlp('INSECURE').lower() == 'true' else 'https'}://{url}"
    if protocol != "grpc" and not plain("EXPORTER_OTLP_TRACES_ENDPOINT"):
        url = f"{url.rstrip('/')}/v1/traces"
    if not _is_url(url):
        raise InvalidInput("OTEL_EXPORTER_OTLP_ENDPOINT is a URL such as http://127.0.0.1:4318")
    sampler = plain("TRACES_SAMPLER", "parentbased_always_on").lower()
    if (rule := sampler.removeprefix("parentbased_")) not in _SAMPLERS:
        raise InvalidInput(f"OTEL_TRACES_SAMPLER is one of {', '.join(_SAMPLERS)}, with or without parentbased_")
    ratio = float(rule == "always_on")
    if rule == "traceidratio":
        ratio = _number("OTEL_TRACES_SAMPLER_ARG", plain("TRACES_SAMPLER_ARG", "1"), 1)
    resource = {"service.name": "astraray", **_pairs(plain("RESOURCE_ATTRIBUTES"))}
    return Settings(
        url=url,
        grpc=protocol == "grpc",
        headers={name.lower(): value for name, value in _pairs(otlp("HEADERS")).items()},
        timeout=_number("OTEL_EXPORTER_OTLP_TIMEOUT", otlp("TIMEOUT", "10000"), 600_000) / 1000 or 10,
        gzip=otlp("COMPRESSION").lower() == "gzip",
        ca_file=otlp("CERTIFICATE") or None,
        certificate_file=otlp("CLIENT_CERTIFICATE") or None,
        key_file=otlp("CLIENT_KEY") or None,
        resource=resource | {"service.name": plain("SERVICE_NAME", resource["service.name"])},
        ratio=ratio,
        follows_caller=rule != sampler,
    )


def _is_url(text: str) -> bool:
    try:
        parts = urlsplit(text)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def _number(name: str, text: str, most: float) -> float:
    try:
        if 0 <= (number := float(text)) <= most:
            return number
    except ValueError:
        pass
    raise InvalidInput(f"{name} is a number from 0 to {most:,}, not {text[:40]!r}")


def _pairs(text: str) -> dict[str, str]:
    pairs = (entry.partition("=") for entry in text.split(","))
    return {unquote(name.strip()): unquote(value.strip()) for name, equals, value in pairs if equals}
