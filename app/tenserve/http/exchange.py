"""One request and its reply, with the limits on what a caller may send."""

import asyncio
import itertools
import re
import secrets
import time
import zlib
from collections.abc import Awaitable, Callable, MutableMapping, Sequence
from typing import Any, NamedTuple

from tenserve.errors import (
    CallerGone,
    InvalidRequest,
    Overloaded,
    SlowSender,
    TooLarge,
    UnsupportedEncoding,
)
from tenserve.settings import Settings

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
Header = tuple[bytes, bytes]

JSON: Header = (b"content-type", b"application/json")
WINDOW_BITS = {b"gzip": zlib.MAX_WBITS | 16, b"deflate": zlib.MAX_WBITS}

BODY_ARRIVED = "tenserve.body_arrived"
"""An ASGI extension by which a server says that reading the body will not wait."""

_SLICE = 2**20
_REQUEST_ID = re.compile(rb"[\w.:/+=@-]{1,128}")


class Reply(NamedTuple):
    body: bytes
    headers: Sequence[Header] = (JSON,)
    status: int = 200


class Intake:
    """What all requests share: the budget of bytes, and the source of ids."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.pending_bytes = 0
        self._id_form = secrets.token_hex(4).encode() + b"-%x"
        self._ids = itertools.count(1)

    def request_id(self, given: bytes | None) -> bytes:
        return given if given and _REQUEST_ID.fullmatch(given) else self._id_form % next(self._ids)


class Exchange:
    __slots__ = (
        *("_held", "_intake", "_send", "headers", "id"),
        *("receive", "scope", "started", "status"),
    )

    def __init__(self, intake: Intake, scope: Message, receive: Receive, send: Send) -> None:
        self._intake, self._send, self._held = intake, send, 0
        self.scope, self.receive = scope, receive
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.id = intake.request_id(self.headers.get(b"x-request-id"))
        self.started = time.monotonic()
        self.status = 0
        """That of the reply, once it has begun."""

    def hold(self, size: int) -> None:
        """Count memory against the server's budget until the exchange ends."""
        intake = self._intake
        others = intake.pending_bytes - self._held
        if others and intake.pending_bytes + size > intake.settings.max_pending_bytes:
            raise Overloaded("the server is overloaded: too many bytes are in progress")
        self._held += size
        intake.pending_bytes += size

    def release(self) -> None:
        self._intake.pending_bytes -= self._held
        self._held = 0

    async def read_body(self) -> bytes:
        """The whole body, inflated."""
        declared = self.headers.get(b"content-length", b"")
        if declared.isdigit():
            self._check_size(int(declared), "is")
        if BODY_ARRIVED in (self.scope.get("extensions") or ()):
            chunks = await self._receive_all()
        else:
            try:
                async with asyncio.timeout(limit := self._intake.settings.read_timeout):
                    chunks = await self._receive_all()
            except TimeoutError:
                raise SlowSender(f"the body did not arrive in {limit:g} s") from None
        encoding = self.headers.get(b"content-encoding")
        if encoding and (encoding := encoding.lower()) != b"identity":
            chunks = await self._inflate(b"".join(chunks), encoding)
        return b"".join(chunks)

    async def caller_gone(self) -> None:
        """Wait for a hang-up, once the body has been read."""
        while (await self.receive())["type"] != "http.disconnect":
            pass

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            message["headers"] = [*message.get("headers", ()), (b"x-request-id", self.id)]
        await self._send(message)

    async def reply(self, reply: Reply) -> None:
        body, headers, status = reply
        length = (b"content-length", b"%d" % len(body))
        await self.send(
            {"type": "http.response.start", "status": status, "headers": (*headers, length)}
        )
        if len(body) > _SLICE:
            # In slices, so that a slow reader's bytes stay counted until it has taken them.
            self._held += len(body)
            self._intake.pending_bytes += len(body)
            for start in range(0, len(body), _SLICE):
                part = body[start : start + _SLICE]
                await self._send({"type": "http.response.body", "body": part, "more_body": True})
            body = b""
        await self._send({"type": "http.response.body", "body": body})

    async def _receive_all(self) -> list[bytes]:
        chunks, size = [], 0
        while (message := await self.receive())["type"] != "http.disconnect":
            chunks.append(chunk := message.get("body", b""))
            size += len(chunk)
            self._check_size(size, "is at least")
            self.hold(len(chunk))
            if not message.get("more_body"):
                return chunks
        raise CallerGone("the caller hung up")

    def _check_size(self, size: int, verb: str) -> None:
        limit = self._intake.settings.max_body_size
        if size > limit:
            raise TooLarge(f"the body {verb} {size} bytes; the limit is {limit.human_readable()}")

    async def _inflate(self, data: bytes, encoding: bytes) -> list[bytes]:
        if encoding not in WINDOW_BITS:
            name = encoding[:40].decode("latin-1")
            raise UnsupportedEncoding(f"Content-Encoding must be gzip or deflate, not {name!r}")
        inflater = zlib.decompressobj(WINDOW_BITS[encoding])
        chunks, size = [], 0
        try:
            for start in range(0, len(data), _SLICE):
                rest = data[start : start + _SLICE]
                while chunk := inflater.decompress(rest, _SLICE):
                    rest = inflater.unconsumed_tail
                    chunks.append(chunk)
                    size += len(chunk)
                    self._check_size(size, "inflates to at least")
                    self.hold(len(chunk))
                    await asyncio.sleep(0)
                if inflater.unused_data:
                    raise zlib.error("more follows its end")
            if not inflater.eof:
                raise zlib.error("it is cut short")
        except zlib.error as error:
            raise InvalidRequest(f"the body is not valid {encoding.decode()}: {error}") from None
        return chunks
