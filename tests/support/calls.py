"""Ways to call a running server, and to read what it has counted."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from tests.support.server import PATIENCE, wait_until


def predict(server, model, inputs, headers=None, **rest):
    """`json.dumps`, unlike httpx, writes NaN."""
    body = json.dumps({"inputs": inputs, **rest}, default=lambda array: array.tolist())
    return server.http.post(f"/v2/models/{model}/predict", content=body, headers=headers)


def at_once(function, arguments):
    with ThreadPoolExecutor(len(arguments)) as pool:
        return list(pool.map(function, arguments))


def statistics(server, model):
    return server.http.get(f"/v2/models/{model}/stats").json()["model_stats"][-1]


def connect(server):
    host, port = server.address.split(":")
    return socket.create_connection((host, int(port)), PATIENCE)


@contextmanager
def pending(server, model, inputs, **rest):
    """A request whose caller waits until the block ends, or closes the socket."""
    body = json.dumps({"inputs": inputs, **rest}).encode()
    head = f"POST /v2/models/{model}/predict HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n"
    with connect(server) as caller:
        caller.sendall(f"{head}content-length: {len(body)}\r\n\r\n".encode() + body)
        yield caller


def read_reply(caller):
    """The status and the JSON, from a connection that the server then closes."""
    with caller.makefile("rb") as stream:
        head, _, body = stream.read().partition(b"\r\n\r\n")
    return int(head.split()[1]), json.loads(body)


def metrics(server, *samples):
    """The total of each sample, from one scrape, so that all hold at the same moment."""
    lines = server.http.get("/metrics").text.splitlines()
    return tuple(
        sum(float(line.rpartition(" ")[2]) for line in lines if line.startswith(sample))
        for sample in samples
    )


def metric(server, sample):
    return metrics(server, sample)[0]


def wait_for_requests(server, *, running, queued):
    """Wait until exactly this many requests run and are queued, and no other is in flight."""
    gauges = "tenserve_runs_in_progress", "tenserve_queue_depth", "tenserve_requests_in_flight"
    wait_until(
        lambda: metrics(server, *gauges) == (running, queued, running + queued),
        f"{running} running, {queued} queued",
    )
