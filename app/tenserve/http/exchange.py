"""One HTTP request and its reply, with the limits on what a caller may send."""

import asyncio
import io
import itertools
import time
from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Iterable,
    Iterator,
    Mapping,
    MutableMapping,
    Sequence,
)
from typing import Any, Protocol, TypeVar, get_origin, get_type_hints
from urllib.parse import parse_qs

import msgspec
from msgspec import Struct

from tenserve.errors import CallerGone, InvalidRequest, ServiceError, SlowSender, TooLarge
from tenserve.http.encoding import chosen_encoding, deflated, inflated
from tenserve.protocol.headers import credentials, is_local, request_id
from tenserve.serving.budget import Hold
from tenserve.serving.service import Service
from tenserve.wire.documents import read_json
from tenserve.wire.status import status_of
from tenserve.wire.writing import json_slices, write_json

T = TypeVar("T")
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
Header = tuple[bytes, bytes]

JSON: Header = (b"content-type", b"application/json")

SHORTCUT = "tenserve.shortcut"
"""An ASGI extension: the `Shortcut` of a request that has arrived whole."""

# A reply up to this size is handed to the connection at once. A larger one goes in such slices.
SLICE = 2**17
# A reply that is made in parts still gets a Content-Length if it ends within this size.
_MEASURED_BYTES = 2**20
_CLOSE: Header = (b"connection", b"close")
_QUICK_BODY = 2**17
# What Python spends on a number in a list, or on the list itself.
_ITEM_BYTES = 48


class Shortcut(Protocol):
    """A way past ASGI's messages, which cost as much as a small model's run. It may decline."""

    def take_body(self, scope: object) -> bytes | None: ...

    def send_whole(self, scope: object, status: int, headers: list[Header], body: bytes) -> bool:
        """Write a reply at once, and say so. The headers are not checked."""

    def hang_up(self) -> asyncio.Future[None]:
        """A future that is done once the connection is lost. All its requests share it."""


class Reply(Struct, frozen=True):
    """An HTTP response, whose body is whole or in parts."""

    body: bytes | Iterable[bytes | memoryview] | AsyncIterable[bytes]
    """Parts are made only as fast as the client reads. Asynchronous ones are each sent at once."""
    headers: Sequence[Header] = (JSON,)
    status: int = 200

    @classmethod
    def json(cls, document: Any, *, large: bool = False) -> "Reply":
        return cls(json_slices(document) if large else write_json(document))


class Exchange:
    """An HTTP request as handlers see it, and as the service's `Caller`."""

    def __init__(self, service: Service, scope: Message, receive: Receive, send: Send) -> None:
        self._service, self.scope, self._receive, self._send = service, scope, receive, send
        self.arrived = time.monotonic()
        self.hold = Hold(service.budget)
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.id = request_id(self.headers)
        self.template = ""
        """The route's path, with the names of its parameters."""
        self.path_parameters: Mapping[str, str] = {}
        self.model_version: str | None = None
        self.status = 0
        """The reply's HTTP status, once its first byte has been sent."""
        self._hang_up: asyncio.Task[None] | None = None
        self._shortcut: Shortcut | None = (scope.get("extensions") or {}).get(SHORTCUT)

    @property
    def model_address(self) -> tuple[str, str | None]:
        """The name and the version of the model in the path."""
        return self.path_parameters["name"], self.path_parameters.get("version")

    @property
    def media_type(self) -> str:
        """The body's content type, without its parameters."""
        given = self.headers.get(b"content-type", b"")
        return given.partition(b";")[0].strip().lower().decode("latin-1")

    @property
    def operation(self) -> str:
        return f"{self.scope['method']} {self.template}"

    def span_attributes(self, error: ServiceError | None) -> dict[str, str | int]:
        return {
            "http.request.method": self.scope["method"],
            "http.route": self.template,
            "http.response.status_code": self.status or (status_of(error).http if error else 200),
            "url.path": self.scope["path"][:300],
            "url.scheme": self.scope.get("scheme", "http"),
            "tenserve.request.id": self.id.decode(),
        }

    def credentials(self) -> Iterator[bytes]:
        return credentials(self.headers)

    def is_local(self) -> bool:
        return is_local((self.scope.get("client") or ("",))[0], self.headers)

    def hang_up(self) -> asyncio.Future[None]:
        """A future for the caller's hang-up. Read the body first: what is left is discarded."""
        if self._shortcut:
            return self._shortcut.hang_up()
        if self._hang_up is None:
            self._hang_up = asyncio.create_task(self._until_disconnect())
        return self._hang_up

    def close(self) -> None:
        self.hold.close()
        if self._hang_up:
            self._hang_up.cancel()

    def query(self, message: type[T]) -> T:
        """The query string as a message. Only a field that is a list may be repeated."""
        given = parse_qs(self.scope.get("query_string", b"").decode(errors="replace"))
        lists = {name for name, hint in get_type_hints(message).items() if get_origin(hint) is list}
        fields = {name: texts if name in lists else texts[-1] for name, texts in given.items()}
        try:
            return msgspec.convert(fields, message, strict=False)
        except msgspec.ValidationError as error:
            raise InvalidRequest(f"the query has the wrong form: {str(error)[:300]}") from None

    async def read_message(self, message: type[T], *, optional: bool = False) -> T:
        """The JSON body of a request that has no model yet. An `optional` one may be empty."""
        body = await self.read_body()
        if optional and (not body or body.isspace()):
            body = b"{}"
        return await self.parse_message(body, message)

    async def parse_message(self, body: bytes, message: type[T]) -> T:
        depth = self._service.settings.max_json_depth
        if len(body) <= _QUICK_BODY:
            return read_json(body, message, depth)
        # Its strings are copied out of it.
        self.hold.reserve(len(body))
        reserve = self.hold.reserve_decoded

        def parse() -> T:
            reserve(_ITEM_BYTES * (body.count(b",") + body.count(b"[")))
            return read_json(body, message, depth, reserve)

        return await self._service.compute(parse)

    async def read_body(self) -> bytes:
        """The whole body, inflated."""
        if self._shortcut and (body := self._shortcut.take_body(self.scope)) is not None:
            self._make_room(0, body, "is")
        else:
            if (declared := self.headers.get(b"content-length", b"")).isdigit():
                self._check_size(int(declared), "is")
            try:
                async with asyncio.timeout(limit := self._service.settings.read_timeout):
                    body = await self._receive_all()
            except TimeoutError:
                raise SlowSender(f"the body did not arrive in {limit:g} s") from None
        encoding = self.headers.get(b"content-encoding")
        if encoding and (encoding := encoding.lower()) != b"identity":
            return await self._inflate(body, encoding)
        return body

    def compressed(self, reply: Reply) -> Reply:
        """The reply in the encoding that the client asks for, if any."""
        offer = self.headers.get(b"accept-encoding")
        if not offer or not (encoding := chosen_encoding(offer)):
            return reply
        assert not isinstance(reply.body, AsyncIterable), "a stream's parts must not wait"
        headers = [header for header in reply.headers if header[0] != b"content-length"]
        body = deflated(_in_slices(reply.body), encoding)
        return Reply(body, (*headers, (b"content-encoding", encoding)), reply.status)

    async def reply(self, reply: Reply) -> None:
        body, headers, status = reply.body, [*reply.headers], reply.status
        self._add_headers(headers, status)
        if isinstance(body, bytes) and len(body) <= SLICE:
            headers.append((b"content-length", b"%d" % len(body)))
            # CORS adds its headers to ASGI's messages, and uvicorn closes at one of them.
            is_plain = b"origin" not in self.headers and _CLOSE not in headers
            if (
                is_plain
                and self._shortcut
                and self._shortcut.send_whole(self.scope, status, headers, body)
            ):
                self.status = status
                return
            await self._start(status, headers)
            await self._send({"type": "http.response.body", "body": body})
        elif isinstance(body, AsyncIterable):
            await self._start(status, headers)
            await self._stream(body)
        else:
            await self._reply_in_slices(body, headers, status)

    async def _reply_in_slices(
        self, body: bytes | Iterable[bytes | memoryview], headers: list[Header], status: int
    ) -> None:
        slices = _in_slices(body)
        first: list[bytes] = []
        length = len(body) if isinstance(body, bytes) else None
        if length is None and all(name != b"content-length" for name, _ in headers):
            first = list(itertools.islice(slices, _MEASURED_BYTES // SLICE))
            length = sum(map(len, first)) if len(first) < _MEASURED_BYTES // SLICE else None
        if length is not None:
            headers.append((b"content-length", b"%d" % length))
        self.hold.count(length or sum(map(len, first)))
        await self._start(status, headers)
        await self._stream(_taking_turns(itertools.chain(first, slices)))

    async def _stream(self, parts: AsyncIterable[bytes]) -> None:
        """Send a body in parts, each once the client has taken the one before."""
        hang_up = self.hang_up()
        async for part in parts:
            if hang_up.done():
                raise CallerGone("the caller hung up")
            await self._send({"type": "http.response.body", "body": part, "more_body": True})
        await self._send({"type": "http.response.body", "body": b""})

    def _add_headers(self, headers: list[Header], status: int) -> None:
        headers.append((b"x-request-id", self.id))
        if self.model_version:
            headers.append((b"x-model-version", self.model_version.encode()))
        if self._service.stopping or status == 408:
            headers.append(_CLOSE)

    def _start(self, status: int, headers: list[Header]) -> Awaitable[None]:
        self.status = status
        return self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def _until_disconnect(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass

    async def _receive_all(self) -> bytes:
        body = io.BytesIO()
        while (message := await self._receive())["type"] != "http.disconnect":
            chunk: bytes = message.get("body", b"")
            self._make_room(body.tell(), chunk, "is at least")
            is_last = not message.get("more_body")
            if is_last and not body.tell():
                return chunk
            body.write(chunk)
            if is_last:
                return body.getvalue()
        raise CallerGone("the caller hung up")

    async def _inflate(self, data: bytes, encoding: bytes) -> bytes:
        body = io.BytesIO()
        async for chunk in _taking_turns(inflated(data, encoding)):
            self._make_room(body.tell(), chunk, "inflates to at least")
            body.write(chunk)
        self.hold.release(len(data))
        return body.getvalue()

    def _make_room(self, size: int, chunk: bytes, verb: str) -> None:
        self._check_size(size + len(chunk), verb)
        self.hold.reserve(len(chunk))

    def _check_size(self, size: int, verb: str) -> None:
        limit = self._service.settings.max_body_size
        if size > limit:
            raise TooLarge(f"the body {verb} {size} bytes; the limit is {limit.human_readable()}")


def _in_slices(body: bytes | Iterable[bytes | memoryview]) -> Iterator[bytes]:
    """The same bytes in parts of `SLICE`, but for the last."""
    pending = bytearray()
    for part in [body] if isinstance(body, bytes) else body:
        for start in range(0, len(part), SLICE):
            pending += memoryview(part)[start : start + SLICE]
            if len(pending) >= SLICE:
                yield bytes(pending[:SLICE])
                del pending[:SLICE]
    if pending:
        yield bytes(pending)


async def _taking_turns(parts: Iterable[bytes]) -> AsyncIterator[bytes]:
    """Parts that are made on the event loop, with a turn for other requests after each."""
    for part in parts:
        yield part
        await asyncio.sleep(0)
