"""A small client: numpy arrays in and out, over binary tensors."""

import json
from collections.abc import Mapping, Sequence
from types import TracebackType
from typing import Any, Self
from urllib.parse import quote

import httpx
import numpy as np
from numpy.typing import ArrayLike

from tenserve.errors import DeadlineExceeded, InvalidRequest, ServiceError, Unavailable
from tenserve.wire.binary import read_binary, write_binary
from tenserve.wire.datatypes import Array, datatype_of, dtype_of
from tenserve.wire.messages import HEADER_LENGTH
from tenserve.wire.status import ERROR_BY_STATUS


class Client:
    """Safe to share between threads. Every failure is a `ServiceError`.

    Args:
        url: The server's address.
        api_key: The API key, or the admin key.
        timeout: Seconds to wait for the server, or None to wait for ever.
        options: Passed to `httpx.Client`, such as `verify`.
    """

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        *,
        api_key: str | None = None,
        timeout: float | None = 120,
        **options: Any,
    ) -> None:
        base_url = url if "://" in url else f"http://{url}"
        self._http = httpx.Client(base_url=base_url, timeout=timeout, **options)
        if api_key:
            self._http.headers["authorization"] = f"Bearer {api_key}"

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def infer(
        self,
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
        response = self._send(
            "POST",
            f"{_path(model, version)}/infer",
            content=b"".join([text, *blobs]),
            headers={HEADER_LENGTH: str(len(text)), "content-type": "application/octet-stream"},
        )
        return _read_outputs(response)

    def is_ready(self, model: str | None = None, *, version: int | str | None = None) -> bool:
        """Whether the server, or one of its models, is ready. False if it cannot be reached."""
        try:
            self._send("GET", f"{'/v2/health' if model is None else _path(model, version)}/ready")
        except ServiceError:
            return False
        return True

    def metadata(self, model: str, *, version: int | str | None = None) -> dict[str, Any]:
        """A model's inputs, outputs and batching verdict, and what its file says of itself."""
        return dict(self._send("GET", _path(model, version)).json())

    def index(self) -> list[dict[str, str]]:
        """Every model in the repository, with its version and state."""
        return list(self._send("POST", "/v2/repository/index").json())

    def load(self, model: str) -> None:
        """Load or reload a model, and wait until it is ready."""
        self._send("POST", f"/v2/repository/models/{quote(model, safe='')}/load")

    def unload(self, model: str) -> None:
        self._send("POST", f"/v2/repository/models/{quote(model, safe='')}/unload")

    def _send(self, method: str, path: str, **content: Any) -> httpx.Response:
        try:
            response = self._http.request(method, path, **content)
        except httpx.TimeoutException as error:
            raise DeadlineExceeded(f"{self._http.base_url} did not answer in time") from error
        except httpx.RequestError as error:
            raise Unavailable(f"cannot reach {self._http.base_url}: {error}") from error
        if response.status_code == 200:
            return response
        try:
            message = response.json()["error"]
        except (ValueError, LookupError, TypeError):
            message = f"status {response.status_code}: {response.text[:200]}"
        raise ERROR_BY_STATUS.get(response.status_code, ServiceError)(message)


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
