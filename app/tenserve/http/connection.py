"""uvicorn's HTTP connection, with what it leaves to a proxy: limits, and tolerance of clients."""

import asyncio
import logging
import re
from collections.abc import Callable
from typing import cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tenserve.http.exchange import BODY_ARRIVED
from tenserve.wire.writing import write_json

_log = logging.getLogger(__name__)

_ARRIVED: dict[str, dict[object, object]] = {BODY_ARRIVED: {}}
_MAX_HEAD_BYTES = 2**16
_H2C_OFFER = re.compile(rb"\r\nupgrade: *h2c(?=\r\n)", re.IGNORECASE)


class _Corked:
    """Holds a reply's head until its body follows: a write costs as much as a small model's run."""

    __slots__ = ("_head", "_write", "close", "is_closing")

    def __init__(self, transport: asyncio.Transport, close: Callable[[], None]) -> None:
        self._write, self.close = transport.write, close
        self.is_closing = transport.is_closing
        self._head: bytes | None = None

    def write(self, data: bytes) -> None:
        if self._head is None and data.startswith(b"HTTP/1.1 200"):
            self._head = data
        else:
            self._write(self._head + data if self._head else data)
            self._head = self._head and b""


class Connection(HttpToolsProtocol):
    _head_bytes = 0
    _progress: object = None
    _progress_time = 0.0

    def data_received(self, data: bytes) -> None:
        scope = self.scope
        if data.startswith(b"POST ") and (self.cycle is None or not self.cycle.more_body):
            data = _without_upgrade(data)
        super().data_received(data)
        if self.cycle is not None and not self.cycle.more_body:
            self.cycle.scope["extensions"] = _ARRIVED
        if self.scope is not None and "path" not in self.scope:
            self._head_bytes = self._head_bytes + len(data) if self.scope is scope else 0
            if self._head_bytes > _MAX_HEAD_BYTES:
                message = f"the headers pass the limit of {_MAX_HEAD_BYTES} bytes"
                _log.warning(message)
                self.send_400_response(message)

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        if self.scope["method"] == "POST":
            close = self.transport.close if self.cycle.keep_alive else self._close_gently
            self.cycle.transport = cast(asyncio.Transport, _Corked(self.transport, close))

    def _close_gently(self) -> None:
        """Closing on a client that is still sending would reset it before it read its refusal."""
        if not self.cycle.more_body:
            self.transport.close()
        elif self.transport.can_write_eof():
            self.transport.write_eof()

    def send_400_response(self, msg: str) -> None:
        body = write_json({"error": msg})
        self.transport.write(
            b"HTTP/1.1 400 Bad Request\r\ncontent-type: application/json\r\n"
            b"content-length: %d\r\nconnection: close\r\n\r\n%b" % (len(body), body)
        )
        self.transport.close()

    def drop_if_stalled(self, now: float, limit: float) -> None:
        """Drop a peer that neither finishes its head nor reads its reply."""
        unsent = self.transport.get_write_buffer_size()
        working = self.cycle is not None and not self.cycle.response_complete
        excused = not unsent and (working or self.timeout_keep_alive_task is not None)
        progress = (self.cycle, unsent, self.cycle and self.cycle.expected_content_length)
        if excused or progress != self._progress:
            self._progress, self._progress_time = progress, now
        elif now - self._progress_time > limit:
            self.transport.abort()


def _without_upgrade(data: bytes) -> bytes:
    """Java's client offers HTTP/2 by default, and the parser drops the body of such a request."""
    offer = _H2C_OFFER.search(data, 0, data.find(b"\r\n\r\n") + 2)
    return data[: offer.start()] + data[offer.end() :] if offer else data
