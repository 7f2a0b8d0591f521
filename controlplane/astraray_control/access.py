"""Who may make which gRPC call. A method that no rule names is refused."""

import contextlib
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from astraray import tls
from astraray.channels import SERVER_OPTIONS, abort
from astraray.credentials import token_hash
from astraray.errors import AstraRayError, InvalidInput, PermissionDenied, Unauthenticated
from astraray_control.model.fleet import Token
from astraray_control.model.stores import World

Context = grpc.aio.ServicerContext[Any, Any]
_HEALTH = "/grpc.health.v1.Health/"
_REFLECTION = "/grpc.reflection.v1alpha.ServerReflection/"


class Caller(NamedTuple):
    name: str
    role: str
    apps: tuple[str, ...] = ()
    """If any, it may deal with these only."""

    def sees(self, app: str) -> bool:
        return not self.apps or app in self.apps

    def check(self, app: str) -> None:
        if not self.sees(app):
            wanted = f"not for {app[:60]!r}" if app else "so name one of them"
            raise PermissionDenied(f"this token is only for {', '.join(self.apps)}, {wanted}")


class filtered(tuple[str, ...]):
    """The roles of a method whose handler itself keeps a token to its apps, with `Caller.sees` or `Caller.check`."""


ADMINS = ("admin",)
DEPLOYERS = (*ADMINS, "deployer")
CALLERS = (*DEPLOYERS, "caller")


caller: ContextVar[Caller] = ContextVar("caller")


def bearer(authorization: str | bytes | None) -> str:
    scheme, _, token = str(authorization or "").partition(" ")
    if scheme.lower() != "bearer" or not token.strip():
        raise Unauthenticated("send the header `Authorization: Bearer TOKEN`")
    return token.strip()


def bearer_of(context: Context) -> str:
    return bearer(dict(tuple(context.invocation_metadata() or ())).get("authorization"))


def by_token(world: World, token: str) -> Caller:
    hashed = token_hash(token)
    for known in world.root[Token].values():
        if known.sha256 == hashed:
            return Caller(known.name, known.role)
    raise Unauthenticated("the fleet does not know this token")


def by_identity(identity: str) -> Caller:
    """`identity` is the first name in a certificate that TLS has verified."""
    if node := tls.node_named(identity):
        return Caller(node, "node")
    return Caller(identity, {tls.SERVER: "server", tls.RELAY: "relay"}.get(identity, "gateway"))


def by_certificate(context: Context) -> Caller:
    return by_identity(next(iter(context.peer_identities() or [b""])).decode())


class Guard(grpc.aio.ServerInterceptor):
    """Checks each call against the rules, and turns our errors into statuses."""

    def __init__(self, identify: Callable[[Context], Caller], rules: Mapping[str, Collection[str]]) -> None:
        self._identify = identify
        self._rules = rules

    async def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        handler = await continuation(details)
        if handler is None or details.method.startswith(_HEALTH):
            return handler
        shape = "_".join("stream" if on else "unary" for on in (handler.request_streaming, handler.response_streaming))
        behave = getattr(handler, shape)

        async def answer(request: Any, context: Context) -> Any:
            async with self._guarding(details.method, context):
                return await behave(request, context)

        async def stream(request: Any, context: Context) -> None:
            async with (
                self._guarding(details.method, context),
                contextlib.aclosing(behave(request, context)) as replies,
            ):
                async for reply in replies:
                    await context.write(reply)

        return handler._replace(**{shape: stream if inspect.isasyncgenfunction(behave) else answer})

    @contextlib.asynccontextmanager
    async def _guarding(self, method: str, context: Context) -> AsyncIterator[None]:
        try:
            who = self._identify(context)
            if not method.startswith(_REFLECTION) and who.role not in self._rules.get(method.rpartition("/")[2], ()):
                raise PermissionDenied(f"the role {who.role!r} may not call {method}")
            caller.set(who)
            yield
        except AstraRayError as error:
            await abort(context, error)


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
    pair = identity.key.read_bytes(), identity.certificate.read_bytes()
    try:
        server.add_secure_port(
            address, grpc.ssl_server_credentials([pair], identity.ca.read_bytes() if mutual else None, mutual)
        )
    except RuntimeError:
        raise InvalidInput(f"cannot listen on {address}; is the port in use?") from None
    return server
