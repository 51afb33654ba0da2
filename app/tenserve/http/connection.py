"""uvicorn's HTTP connection, with what it leaves to a proxy: limits, and tolerance of clients."""

import asyncio
import logging
import math
import re
import time
from collections.abc import Callable
from typing import ClassVar, cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tenserve.http.exchange import BODY_ARRIVED
from tenserve.wire.writing import write_json

_log = logging.getLogger(__name__)

_ARRIVED: dict[str, dict[object, object]] = {BODY_ARRIVED: {}}
_MAX_HEAD_BYTES = 2**16
_SHED_WARNING_SECONDS = 60
_H2C_OFFER = re.compile(rb"\r\nupgrade: *h2c(?=\r\n)", re.IGNORECASE)


class _Corked:
    """Holds a reply's head until its body follows: a write costs as much as a small model's run."""

    __slots__ = ("_head", "_holds", "_write", "close", "is_closing", "writes")

    def __init__(
        self, transport: asyncio.Transport, close: Callable[[], None], *, holds: bool
    ) -> None:
        self._write, self.close, self._holds = transport.write, close, holds
        self.is_closing = transport.is_closing
        self._head = b""
        self.writes = 0

    def write(self, data: bytes) -> None:
        # A stream's head is not held, since its first part may be long in coming.
        if self._holds and data.startswith(b"HTTP/1.1 200") and b"content-length" in data:
            self._head = data
        else:
            self._write(self._head + data)
            self._head = b""
        self._holds = False
        self.writes += 1


class Connection(HttpToolsProtocol):
    max_connections: ClassVar[int]
    _last_shed_warning: ClassVar[float] = -math.inf

    _head_bytes = 0
    """At least the bytes of the head that is arriving."""
    _refusal: str | None = None
    _last_heard = 0.0
    _progress: object = None
    _progress_time = 0.0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._last_heard = time.monotonic()
        if len(self.connections) > self.max_connections:
            self._shed_idlest()

    def data_received(self, data: bytes) -> None:
        self._last_heard = time.monotonic()
        scope, was_between_requests = self.scope, self.cycle is None or not self.cycle.more_body
        if was_between_requests and data.startswith(b"POST "):
            data = _without_upgrade(data)
        self._head_bytes += len(data)
        super().data_received(data)
        if self.cycle is not None and not self.cycle.more_body:
            self.cycle.scope["extensions"] = _ARRIVED
        if self.scope is None or "path" in self.scope:
            self._head_bytes = 0
        elif self.scope is not scope and not was_between_requests:
            # Most of these bytes were the body of the request before.
            self._head_bytes = min(len(data), _MAX_HEAD_BYTES)
        elif self._head_bytes > _MAX_HEAD_BYTES and self.scope is scope and not self._refusal:
            self._refuse_head()
            self.send_400_response("")

    def on_headers_complete(self) -> None:
        if self._head_bytes > _MAX_HEAD_BYTES:
            size = len(self.url) + sum(len(name) + len(value) + 4 for name, value in self.headers)
            if size > _MAX_HEAD_BYTES:
                raise self._refuse_head()
        super().on_headers_complete()
        corked = _Corked(self.transport, self._close_gently, holds=self.scope["method"] != "HEAD")
        self.cycle.transport = cast(asyncio.Transport, corked)

    def _refuse_head(self) -> ValueError:
        self._refusal = f"the headers pass the limit of {_MAX_HEAD_BYTES} bytes"
        _log.warning(self._refusal)
        return ValueError(self._refusal)

    def _close_gently(self) -> None:
        """Closing on a client that is still sending would reset it before it read its refusal."""
        if not self.cycle.more_body or not self.cycle.response_complete:
            self.transport.close()
        elif self.transport.can_write_eof():
            self.transport.write_eof()

    def send_400_response(self, msg: str) -> None:
        body = write_json({"error": self._refusal or msg})
        self.transport.write(
            b"HTTP/1.1 400 Bad Request\r\ncontent-type: application/json\r\n"
            b"content-length: %d\r\nconnection: close\r\n\r\n%b" % (len(body), body)
        )
        self.transport.close()

    def drop_if_stalled(self, now: float, limit: float) -> None:
        """Drop a peer that neither finishes its head nor reads its reply."""
        unsent = self.transport.get_write_buffer_size()
        excused = not unsent and (self._is_working or self.timeout_keep_alive_task is not None)
        progress = (self.cycle, unsent, self.cycle and cast(_Corked, self.cycle.transport).writes)
        if excused or progress != self._progress:
            self._progress, self._progress_time = progress, now
        elif now - self._progress_time > limit:
            self.transport.abort()

    @property
    def _is_working(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _shed_idlest(self) -> None:
        """Close the longest silent connections, so that a new caller or a probe gets in."""
        others = [other for other in self.connections if isinstance(other, Connection)]
        others.sort(key=lambda other: (other._is_answering, other._last_heard))
        shed = [other for other in others[: len(others) // 16 + 1] if not other._is_answering]
        for other in shed:
            self.connections.discard(other)
            other.transport.abort()
        if self._last_heard > Connection._last_shed_warning + _SHED_WARNING_SECONDS:
            Connection._last_shed_warning = self._last_heard
            _log.warning(
                "closing idle connections: the limit on open files leaves room for only %d",
                self.max_connections,
            )

    @property
    def _is_answering(self) -> bool:
        return self._is_working and not self.cycle.more_body


def _without_upgrade(data: bytes) -> bytes:
    """Java's client offers HTTP/2 by default, and the parser drops the body of such a request."""
    offer = _H2C_OFFER.search(data, 0, data.find(b"\r\n\r\n") + 2)
    return data[: offer.start()] + data[offer.end() :] if offer else data
