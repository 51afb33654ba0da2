"""uvicorn's HTTP connection, with what it leaves to a proxy: limits, and tolerance of clients."""

import asyncio
import logging
import math
import re
import time
from collections.abc import Callable
from typing import Any, ClassVar, cast

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from tenserve.http.exchange import SHORTCUT, Header
from tenserve.wire.writing import write_json

_log = logging.getLogger(__name__)

_MAX_HEAD_BYTES = 2**16
_SHED_WARNING_SECONDS = 60
_H2C_OFFER = re.compile(rb"\r\nupgrade: *h2c(?=\r\n)", re.IGNORECASE)


class _Watched:
    """A reply's transport, whose writes are counted and whose closing is gentle."""

    __slots__ = ("_write", "close", "is_closing", "writes")

    def __init__(self, transport: asyncio.Transport, close: Callable[[], None]) -> None:
        self._write, self.close, self.is_closing = transport.write, close, transport.is_closing
        self.writes = 0

    def write(self, data: bytes) -> None:
        self.writes += 1
        self._write(data)


class Connection(HttpToolsProtocol):
    """One client's connection. It is also the `Shortcut` of its requests."""

    max_connections: ClassVar[int]
    _last_shed_warning: ClassVar[float] = -math.inf

    _head_bytes = 0
    """An upper bound on the size of the request head that is arriving."""
    _refusal: str | None = None
    _last_heard = _answered_at = 0.0
    _progress: object = None
    _progress_time = 0.0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._last_heard = time.monotonic()
        self._watched = _Watched(transport, self._close_gently)
        self._extensions: Any = {SHORTCUT: self}
        self._lost: asyncio.Future[None] = self.loop.create_future()
        if len(self.connections) > self.max_connections:
            self._shed_idlest()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._lost.set_result(None)

    def data_received(self, data: bytes) -> None:
        self._last_heard = time.monotonic()
        scope, was_between_requests = self.scope, self.cycle is None or not self.cycle.more_body
        if was_between_requests and data.startswith(b"POST "):
            data = _without_upgrade(data)
        self._head_bytes += len(data)
        super().data_received(data)
        if self.cycle is not None and not self.cycle.more_body and not self.pipeline:
            self.cycle.scope["extensions"] = self._extensions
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
        self.cycle.transport = cast(asyncio.Transport, self._watched)

    def on_response_complete(self) -> None:
        """Go on to the next request. `drop_if_stalled` replaces uvicorn's timer for each reply."""
        self._answered_at = time.monotonic()
        if self.pipeline:
            super().on_response_complete()
        else:
            self.flow.resume_reading()

    def take_body(self, scope: object) -> bytes | None:
        cycle = self.cycle
        if cycle.scope is not scope:
            return None
        body, cycle.body = bytes(cycle.body), bytearray()
        return body

    def send_whole(self, scope: object, status: int, headers: list[Header], body: bytes) -> bool:
        cycle = self.cycle
        is_plain = cycle.scope is scope and cycle.keep_alive and cycle.scope["method"] != "HEAD"
        if not is_plain or cycle.disconnected or self.flow.write_paused:
            return False
        head = b"".join([b"%b: %b\r\n" % header for header in (*cycle.default_headers, *headers)])
        self.transport.write(b"%b%b\r\n%b" % (STATUS_LINE[status], head, body))
        cycle.response_started = cycle.response_complete = True
        cycle.message_event.set()
        self.on_response_complete()
        return True

    def hang_up(self) -> asyncio.Future[None]:
        # A large body pauses reading, and a socket that is not read never shows its end.
        self.flow.resume_reading()
        return self._lost

    def _refuse_head(self) -> ValueError:
        self._refusal = f"the headers pass the limit of {_MAX_HEAD_BYTES} bytes"
        _log.warning(self._refusal)
        return ValueError(self._refusal)

    def _close_gently(self) -> None:
        """Close, or half-close if the client is still sending, so that it can read its refusal."""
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
        """Drop a peer that idles, or neither finishes its head nor reads its reply."""
        unsent = self.transport.get_write_buffer_size()
        is_idle = not self._is_working and self._last_heard <= self._answered_at
        if is_idle and not unsent and now - self._answered_at > self.timeout_keep_alive:
            self.transport.close()
            return
        excused = not unsent and (self._is_working or is_idle)
        progress = (self.cycle, unsent, self._watched.writes)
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
    """A request without its offer of HTTP/2, as Java makes. The parser would drop its body."""
    offer = _H2C_OFFER.search(data, 0, data.find(b"\r\n\r\n") + 2)
    return data[: offer.start()] + data[offer.end() :] if offer else data
