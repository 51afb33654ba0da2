"""A client of `/v1/completions` that costs little, since it shares the server's cores."""

import json
import time
from collections.abc import Iterator
from contextlib import closing
from http.client import HTTPConnection
from typing import Any

from benchmarks.serving.processes import HOST, Running


class Refused(Exception):
    """The server answered with an error, in its status or within the stream."""


def stream(server: Running, model: str, prompt: list[int], **options: Any) -> Iterator[float]:
    """The time at which each event arrives. Closing this hangs up."""
    asked = {"model": model, "prompt": prompt, "stream": True, "temperature": 0, "ignore_eos": True}
    with closing(HTTPConnection(HOST, server.port, timeout=300)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(asked | options))
        with connection.getresponse() as reply:
            for line in reply:
                if reply.status != 200 or line.startswith(b'data: {"error"'):
                    raise Refused(line.decode())
                if line.startswith(b"data: {"):
                    yield time.perf_counter()
