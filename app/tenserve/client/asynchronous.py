"""The client for asyncio, which defines every call."""

import base64
import json
import warnings
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Self, TypeAlias
from urllib.parse import quote

import httpx
import numpy as np
from numpy.typing import ArrayLike

from tenserve.client.connection import Connection, warn_of_truncation
from tenserve.errors import InvalidRequest, ServiceError
from tenserve.wire.binary import read_binary, write_binary
from tenserve.wire.datatypes import Array, datatype_of, dtype_of
from tenserve.wire.messages import HEADER_LENGTH

Classifiable: TypeAlias = str | bytes | PathLike[str]


class AsyncClient(Connection[httpx.AsyncClient]):
    """`Client` for asyncio, with the same arguments and calls."""

    _http_class = httpx.AsyncClient

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._http.aclose()

    # `Client` borrows the calls below, so they use only what any `Connection` has.

    async def infer(
        self: Connection[Any],
        model: str,
        inputs: Mapping[str, ArrayLike],
        *,
        outputs: Sequence[str] | None = None,
        version: int | str | None = None,
        priority: int = 0,
        timeout: float | None = None,
    ) -> dict[str, Array]:
        """Run a model on arrays of the types that it takes, and return its outputs by name.

        `priority` 1 is the most urgent. After `timeout` seconds the server gives the request up.
        """
        if isinstance(outputs, str):
            raise InvalidRequest(f"outputs must be a list of names, such as [{outputs!r}]")
        arrays = {name: np.asarray(value) for name, value in inputs.items()}
        blobs = [write_binary(array) for array in arrays.values()]
        header = {
            "inputs": [
                {
                    "name": name,
                    "datatype": datatype_of(array.dtype),
                    "shape": array.shape,
                    "parameters": {"binary_data_size": len(blob)},
                }
                for (name, array), blob in zip(arrays.items(), blobs, strict=True)
            ],
            "outputs": [{"name": name} for name in outputs or ()],
            "parameters": {
                "binary_data_output": True,
                "priority": priority,
                "timeout": 0 if timeout is None else max(round(timeout * 1e6), 1),
            },
        }
        text = json.dumps(header).encode()
        response = await self._send(
            "POST",
            f"{_path(model, version)}/infer",
            content=b"".join([text, *blobs]),
            headers={HEADER_LENGTH: str(len(text)), "content-type": "application/octet-stream"},
        )
        return _read_outputs(response)

    async def embed(
        self: Connection[Any],
        model: str,
        texts: str | Iterable[str],
        *,
        dimensions: int | None = None,
        prompt_name: str | None = None,
        truncate: bool | None = None,
    ) -> Array:
        """A float32 matrix with a row for each of any number of texts, or one text's vector."""
        listed = [texts] if isinstance(texts, str) else list(texts)
        options = {"dimensions": dimensions, "prompt_name": prompt_name, "truncate": truncate}
        document = {"model": model, "encoding_format": "base64", **options}
        items = await self._post_each("/v1/embeddings", document, "input", listed, "data")
        vectors = [np.frombuffer(base64.b64decode(item["embedding"]), "<f4") for item in items]
        matrix = np.stack(vectors) if vectors else np.empty((0, dimensions or 0), np.float32)
        return matrix.reshape(-1) if isinstance(texts, str) else matrix

    async def rerank(
        self: Connection[Any],
        model: str,
        query: str,
        documents: Iterable[str],
        *,
        top_n: int | None = None,
        truncate: bool | None = None,
    ) -> list[dict[str, Any]]:
        """Each document's `index` and `relevance_score`, best first."""
        if isinstance(documents, str):
            raise InvalidRequest("documents must be a list of texts")
        document = {"model": model, "query": query, "documents": list(documents)}
        reply = await self._post("/v2/rerank", document | {"top_n": top_n, "truncate": truncate})
        warn_of_truncation(reply.get("truncated"))
        return list(reply["results"])

    async def classify(
        self: Connection[Any],
        model: str,
        inputs: Classifiable | Iterable[Classifiable | Sequence[str]],
        *,
        top_k: int | None = None,
        truncate: bool | None = None,
        version: int | str | None = None,
    ) -> list[Any]:
        """Labels with scores, or entities: a list for each input, or just one input's list.

        An input is a text, a pair of texts, or an image file as `bytes` or a `Path`.
        """
        listed = [inputs] if isinstance(inputs, str | bytes | PathLike) else inputs
        path, options = f"{_path(model, version)}/classify", {"top_k": top_k, "truncate": truncate}
        items = list(map(_classifiable, listed))
        results = await self._post_each(path, options, "inputs", items, "results")
        return results if listed is inputs else list(results[0])

    async def predict(
        self: Connection[Any],
        model: str,
        records: Iterable[Any] | PathLike[str],
        *,
        version: int | str | None = None,
    ) -> list[dict[str, Any]]:
        """The outputs for each record: a dict, a row, or a line of a CSV file's `Path`."""
        path = f"{_path(model, version)}/predict"
        if isinstance(records, PathLike):
            content, headers = Path(records).read_bytes(), {"content-type": "text/csv"}
            reply = (await self._send("POST", path, content=content, headers=headers)).json()
        elif isinstance(records, str | bytes | Mapping) or hasattr(records, "columns"):
            raise InvalidRequest(
                "records must be a list, such as a data frame's to_dict('records'), or a Path"
            )
        else:
            reply = await self._post(path, {"instances": list(records)})
        if "warning" in reply:
            warnings.warn(reply["warning"], stacklevel=2)
        return list(reply["predictions"])

    async def is_ready(
        self: Connection[Any], model: str | None = None, *, version: int | str | None = None
    ) -> bool:
        """Whether the server, or one of its models, is ready. False if it cannot be reached."""
        try:
            await self._send(
                "GET", f"{'/v2/health' if model is None else _path(model, version)}/ready"
            )
        except ServiceError:
            return False
        return True

    async def metadata(
        self: Connection[Any], model: str, *, version: int | str | None = None
    ) -> dict[str, Any]:
        """A model's inputs, outputs and batching verdict, and what its file says of itself."""
        return dict((await self._send("GET", _path(model, version))).json())

    async def index(self: Connection[Any]) -> list[dict[str, str]]:
        """Every model in the repository, with its version and state."""
        return list((await self._send("POST", "/v2/repository/index")).json())

    async def load(self: Connection[Any], model: str) -> None:
        """Load or reload a model, and wait until it is ready."""
        await self._send("POST", f"/v2/repository/models/{quote(model, safe='')}/load")

    async def unload(self: Connection[Any], model: str) -> None:
        """Stop serving a model, and free its memory."""
        await self._send("POST", f"/v2/repository/models/{quote(model, safe='')}/unload")


def _classifiable(item: Classifiable | Sequence[str]) -> Any:
    if isinstance(item, PathLike):
        item = Path(item).read_bytes()
    return base64.b64encode(item).decode() if isinstance(item, bytes) else item


def _path(model: str, version: int | str | None) -> str:
    path = f"/v2/models/{quote(model, safe='')}"
    return path if version is None else f"{path}/versions/{quote(str(version), safe='')}"


def _read_outputs(response: httpx.Response) -> dict[str, Array]:
    body = memoryview(response.content)
    end = int(response.headers.get(HEADER_LENGTH, len(body)))
    outputs = {}
    for tensor in json.loads(bytes(body[:end]))["outputs"]:
        name, dtype = tensor["name"], dtype_of(tensor["datatype"])
        if dtype is None:
            raise ServiceError(f"output {name!r} has the unknown datatype {tensor['datatype']!r}")
        start, end = end, end + tensor["parameters"]["binary_data_size"]
        # A copy is aligned and writable, as callers expect.
        outputs[name] = read_binary(name, body[start:end], dtype, tuple(tensor["shape"])).copy()
    return outputs
