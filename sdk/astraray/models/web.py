"""Models that are one file at an https address."""

import base64
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from http.client import HTTPException, HTTPResponse, InvalidURL
from typing import Any
from urllib import request
from urllib.error import HTTPError
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from astraray import tls
from astraray.artifacts.shards import SHARD_SIZE
from astraray.errors import Unavailable
from astraray.models import Item, Listing, Source
from astraray.models.addresses import WEB, Address
from astraray.models.failures import failure
from astraray.models.layout import is_safe

_TIMEOUT = 60
# These differ each time that an address is signed, by S3, GCS, CloudFront or Azure, and say nothing of the content.
_SIGNING = re.compile(
    r"x-(amz|goog)-.*|signature|expires|policy|(awsaccesskey|googleaccess|key-pair-)id|token"
    r"|sig|s[eprtv]|spr|srt|ss|sk[estv]|sk[ot]id",
    re.IGNORECASE,
)


def open_web(address: Address) -> Source:
    @cache
    def listing() -> Listing:
        # A GET, because an address is signed for one method.
        with _get(address, {}) as reply:
            size, tag = reply.length, reply.headers.get("ETag", "")
            modified = reply.headers.get("Last-Modified", "")
        validator = tag if tag and not tag.startswith("W/") else modified
        parts = urlsplit(address.target)
        query = sorted(pair for pair in parse_qsl(parts.query) if not _SIGNING.fullmatch(pair[0]))
        place = address.pin(parts.hostname, parts.port, parts.path, query)
        version = address.model.sha256 or (validator and f"{validator} {size}")
        name = unquote(parts.path).rpartition("/")[2]
        read = partial(_read, address, validator, size)
        return Listing([Item(name if is_safe(name) else address.name, size, place, version, read)], one_file=True)

    if address.model.sha256:
        return Source(address.pin(), listing)
    [item] = listing().items
    return Source(item.version and address.pin(item.place, item.version), listing)


def _read(address: Address, validator: str, size: int | None, offset: int) -> Iterator[bytes]:
    if offset and offset == size:
        return
    with _get(address, {"Range": f"bytes={offset}-"} if offset else {}) as reply:
        if validator and validator not in (reply.headers.get("ETag"), reply.headers.get("Last-Modified")):
            raise address.refusal("the file changed while it was being fetched: try again")
        # A server that knows no ranges starts again.
        unwanted = 0 if reply.status == 206 else offset
        while data := reply.read(SHARD_SIZE):
            yield data[unwanted:]
            unwanted = max(unwanted - len(data), 0)
        if reply.length:
            raise Unavailable(address.describe("the connection was closed before the end of the file"))


def _check(address: Address, url: str) -> None:
    parts = urlsplit(url)
    if parts.scheme not in WEB or not parts.hostname:
        raise address.refusal("that is not an https address")
    if parts.scheme == "http" and not tls.is_loopback(parts.hostname):
        if parts.username or address.model.token_env:
            raise address.refusal("a credential is never sent over plain http; use https")
        if not address.model.sha256:
            raise address.refusal("anyone on the way could change a file sent over plain http; use https or set sha256")


class _Redirects(request.HTTPRedirectHandler):
    def __init__(self, address: Address) -> None:
        self._address = address

    def redirect_request(self, req: request.Request, *rest: Any) -> request.Request | None:
        _check(self._address, rest[-1])
        onward = super().redirect_request(req, *rest)
        secret = req.unredirected_hdrs.get("Authorization")
        if onward and secret and urlsplit(onward.full_url)[:2] == urlsplit(req.full_url)[:2]:
            onward.add_unredirected_header("Authorization", secret)
        return onward


@contextmanager
def _get(address: Address, headers: dict[str, str]) -> Iterator[HTTPResponse]:
    try:
        _check(address, address.target)
        parts = urlsplit(address.target)
        bare = parts._replace(netloc=parts.netloc.rpartition("@")[2], path=quote(parts.path, safe="%/:@!$&'()*+,;="))
        question = request.Request(bare.geturl(), headers={"User-Agent": "astraray", **headers})
        if address.token:
            question.add_unredirected_header("Authorization", f"Bearer {address.token}")
        elif parts.username:
            pair = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
            question.add_unredirected_header("Authorization", f"Basic {base64.b64encode(pair.encode()).decode()}")
        with request.build_opener(_Redirects(address)).open(question, timeout=_TIMEOUT) as reply:
            yield reply
    except HTTPError as error:
        error.close()
        raise failure(address, error.code, "", "check the address and token_env") from None
    except OSError as error:
        raise failure(address, None, str(getattr(error, "reason", error))) from None
    # The text of these quotes parts of the address.
    except (InvalidURL, ValueError):
        raise address.refusal("that is not a valid address") from None
    except HTTPException as error:
        raise failure(address, None, type(error).__name__) from None
