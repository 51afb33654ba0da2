"""Requests that are costly to decode, to hold or to read."""

import asyncio
import json
from collections import Counter
from pathlib import Path

import onnx.parser

from benchmarks.serving.processes import HOST

MIB = 2**20
BUDGET = 512 * MIB
RUN_LIMIT = 512 * MIB
FLAGS = ("--max-pending-bytes", BUDGET, "--max-run-memory", RUN_LIMIT)

_MODELS = {
    "total": "g (int64[n] x) => (int64 y) { y = ReduceSum<keepdims = 0>(x) }",
    "texts": "g (string[n] x) => (int64[1] y) { y = Shape(x) }",
    "items": "g (seq(float[m]) x) => (int64 y) { y = SequenceLength(x) }",
    "outer": "g (float[n, 1] a, float[1, m] b) => (float[n, m] y) { y = Mul(a, b) }",
}
_BODY_BYTES = 60 * MIB
_SLOW_READ_SECONDS = 3


def write_models(folder: Path) -> Path:
    for name, graph in _MODELS.items():
        model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> {graph}')
        (folder / f"{name}.onnx").write_bytes(model.SerializeToString())
    return folder


class CostlyRequests:
    def __init__(self, port: int) -> None:
        self._port = port
        self.statuses = Counter()
        self._bodies = {
            model: b'{"inputs": {"x": [%b%b]}}'
            % ((item + b",") * (_BODY_BYTES // (len(item) + 1)), item)
            for model, item in {"total": b"1", "texts": b'"ab"', "items": b"[1]"}.items()
        }

    async def send_all(self) -> None:
        """Each kind in turn, and the slow readers beside the large bodies."""
        await asyncio.gather(
            *(self._post("total", self._bodies["total"]) for _ in range(8)),
            *(self._read_slowly(3500) for _ in range(24)),
        )
        await asyncio.gather(*(self._post(name, self._bodies[name]) for name in ("texts", "items")))
        await self._post("total", self._bodies["total"])
        await self._read_slowly(7500)

    async def _read_slowly(self, side: int) -> None:
        inputs = {"a": [[0.1]] * side, "b": [[0.3] * side]}
        await self._post("outer", json.dumps({"inputs": inputs}).encode(), _SLOW_READ_SECONDS)

    async def _post(self, model: str, body: bytes, linger: float = 0) -> None:
        reader, writer = await asyncio.open_connection(HOST, self._port)
        head = f"POST /v2/models/{model}/predict HTTP/1.1\r\ncontent-length: {len(body)}\r\n\r\n"
        writer.write(head.encode())
        for start in range(0, len(body), MIB):
            writer.write(body[start : start + MIB])
            await writer.drain()
        self.statuses[int((await reader.readline()).split()[1])] += 1
        await asyncio.sleep(linger)
        writer.transport.abort()
