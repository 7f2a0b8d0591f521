"""Who may make which gRPC call. A method that no rule names is refused.

A rule is the roles that may call a method. A token that is only for some apps passes it if the request's field `app`
names one of them, or if the rule is `filtered`.
"""

import asyncio
import contextlib
import inspect
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from astraray import tls
from astraray.channels import SERVER_OPTIONS, abort
from astraray.errors import AstraRayError, InvalidInput, Overloaded, PermissionDenied, Unauthenticated
from astraray.grants import Grant, Revocations, revoked

Context = grpc.aio.ServicerContext[Any, Any]
Rules = Mapping[str, Collection[str]]
ADMINS = ("admin",)
DEPLOYERS = (*ADMINS, "deployer")
CALLERS = (*DEPLOYERS, "caller")
MOST_STREAMS = 10_000
"""That one token or member may have open to one server."""
_HEALTH = "/grpc.health.v1.Health/"
_REFLECTION = "/grpc.reflection.v1alpha.ServerReflection/"


class filtered(tuple[str, ...]):
    """The roles of a method whose handler itself keeps a token to its apps, with `Caller.sees` or `Caller.check`."""


class Caller(NamedTuple):
    name: str
    role: str
    apps: tuple[str, ...] = ()
    """If any, it may deal with these only."""
    grant: Grant = Grant()
    expires: float = 0

    def sees(self, app: str) -> bool:
        return not self.apps or app in self.apps

    def check(self, app: str) -> None:
        if not self.sees(app):
            wanted = f"not for {app[:60]!r}" if app else "not for the whole fleet"
            raise PermissionDenied(f"this token is only for {', '.join(self.apps)}, {wanted}")


caller: ContextVar[Caller] = ContextVar("caller")


def bearer(authorization: str | bytes | None) -> str:
    scheme, _, token = str(authorization or "").partition(" ")
    if scheme.lower() != "bearer" or not token.strip():
        raise Unauthenticated("send the header `Authorization: Bearer TOKEN`")
    return token.strip()


def bearer_of(context: Context) -> str:
    return bearer(dict(tuple(context.invocation_metadata() or ())).get("authorization"))


@contextlib.asynccontextmanager
async def while_good(who: Caller, revocations: Revocations) -> AsyncIterator[None]:
    """Interrupt a stream when its caller's credential is revoked or expires."""
    if who.grant.subject and revocations.count(who.grant) >= MOST_STREAMS:
        raise Overloaded(f"{who.name} has {MOST_STREAMS:,} streams open to this server, which is the limit")
    limit = asyncio.timeout(who.expires - time.time() if who.expires else None)
    try:
        async with limit:
            with revocations.admitting(who.grant, lambda: None if limit.expired() else limit.reschedule(0)):
                yield
    except TimeoutError:
        if not limit.expired():
            raise
        expired = 0 < who.expires <= time.time() + 1
        raise (Unauthenticated(f"the token {who.name} has expired") if expired else revoked(who.grant)) from None


class Guard(grpc.aio.ServerInterceptor):
    """Checks each call against the rules, and turns our errors into statuses."""

    def __init__(
        self, identify: Callable[[Context], Caller], rules: Rules, revocations: Revocations | None = None
    ) -> None:
        self._identify = identify
        self._rules = rules
        self._revocations = revocations or Revocations()

    async def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        handler = await continuation(details)
        if handler is None or details.method.startswith(_HEALTH):
            return handler
        shape = "_".join("stream" if on else "unary" for on in (handler.request_streaming, handler.response_streaming))
        behave = getattr(handler, shape)

        async def relay(request: Any, context: Context) -> None:
            async with contextlib.aclosing(behave(request, context)) as replies:
                async for reply in replies:
                    await context.write(reply)

        work = relay if inspect.isasyncgenfunction(behave) else behave

        async def guarded(request: Any, context: Context) -> Any:
            try:
                who = self._admit(details.method, request, context)
                if shape == "unary_unary":
                    return await work(request, context)
                async with while_good(who, self._revocations):
                    return await work(request, context)
            except AstraRayError as error:
                await abort(context, error)

        return handler._replace(**{shape: guarded})

    def _admit(self, method: str, request: Any, context: Context) -> Caller:
        who = self._identify(context)
        if not method.startswith(_REFLECTION):
            roles = self._rules.get(method.rpartition("/")[2], ())
            if who.role not in roles:
                raise PermissionDenied(f"the role {who.role!r} may not call {method}")
            if who.apps and not isinstance(roles, filtered):
                who.check(getattr(request, "app", ""))
        caller.set(who)
        return who


class _Shown:
    """The certificate that a gRPC server shows in its next handshake."""

    def __init__(self, client_ca: bytes | None) -> None:
        self._client_ca = client_ca
        self._fresh: grpc.ServerCertificateConfiguration | None = None

    def load_cert_chain(self, certfile: Path, keyfile: Path) -> None:
        pair = keyfile.read_bytes(), certfile.read_bytes()
        self._fresh = grpc.ssl_server_certificate_configuration([pair], self._client_ca)

    def take(self) -> Any:
        """gRPC asks before each handshake, and None tells it that nothing has changed."""
        fresh, self._fresh = self._fresh, None
        return fresh


async def guarded_server(
    guard: Guard, address: str, identity: tls.Identity, services: list[str], *, mutual: bool = False, limit: int = 2**22
) -> grpc.aio.Server:
    """Return a TLS server with health and reflection, bound but not started."""
    options = {**SERVER_OPTIONS, "grpc.max_receive_message_length": limit}
    server = grpc.aio.server(interceptors=[guard], options=list(options.items()))
    checks = health.aio.HealthServicer()
    for service in services:
        await checks.set(service, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    reflection.enable_server_reflection([*services, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    identity.lend(shown := _Shown(identity.ca.read_bytes() if mutual else None))
    credentials = grpc.dynamic_ssl_server_credentials(shown.take(), shown.take, mutual)
    server.credentials = credentials  # type: ignore[attr-defined]  # gRPC calls back into them, yet holds no reference
    try:
        server.add_secure_port(address, credentials)
    except RuntimeError:
        raise InvalidInput(f"cannot listen on {address}; is the port in use?") from None
    return server
