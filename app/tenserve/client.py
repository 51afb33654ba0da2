"""Clients for tensors, texts, images and records: one that blocks, and one for asyncio."""

import base64
import json
import warnings
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import wraps
from os import PathLike
from pathlib import Path
from types import TracebackType
from typing import Any, Concatenate, ParamSpec, Self, TypeAlias, TypeVar
from urllib.parse import quote

import httpx
import numpy as np
from numpy.typing import ArrayLike

from tenserve.errors import DeadlineExceeded, InvalidRequest, ServiceError, Unavailable
from tenserve.wire.binary import read_binary, write_binary
from tenserve.wire.datatypes import Array, datatype_of, dtype_of
from tenserve.wire.messages import HEADER_LENGTH
from tenserve.wire.status import ERROR_BY_STATUS

P = ParamSpec("P")
T = TypeVar("T")
Classifiable: TypeAlias = str | bytes | PathLike[str]

# Longer lists go in several requests, each of which ends well within the client's timeout.
_INPUTS_PER_REQUEST = 256
_CHARACTERS_PER_REQUEST = 2**22


class _Calls:
    """Every call, written once as a coroutine that waits only for `_request`."""

    def __init__(self, http: httpx.Client | httpx.AsyncClient, api_key: str | None) -> None:
        self._url = http.base_url
        if api_key:
            http.headers["authorization"] = f"Bearer {api_key}"

    async def infer(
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
        response = await self._send(
            "POST",
            f"{_path(model, version)}/infer",
            content=b"".join([text, *blobs]),
            headers={HEADER_LENGTH: str(len(text)), "content-type": "application/octet-stream"},
        )
        return _read_outputs(response)

    async def embed(
        self,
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
        self,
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
        _warn_of_cuts(reply.get("truncated"))
        return list(reply["results"])

    async def classify(
        self,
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
        self,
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

    async def is_ready(self, model: str | None = None, *, version: int | str | None = None) -> bool:
        """Whether the server, or one of its models, is ready. False if it cannot be reached."""
        try:
            await self._send(
                "GET", f"{'/v2/health' if model is None else _path(model, version)}/ready"
            )
        except ServiceError:
            return False
        return True

    async def metadata(self, model: str, *, version: int | str | None = None) -> dict[str, Any]:
        """A model's inputs, outputs and batching verdict, and what its file says of itself."""
        return dict((await self._send("GET", _path(model, version))).json())

    async def index(self) -> list[dict[str, str]]:
        """Every model in the repository, with its version and state."""
        return list((await self._send("POST", "/v2/repository/index")).json())

    async def load(self, model: str) -> None:
        """Load or reload a model, and wait until it is ready."""
        await self._send("POST", f"/v2/repository/models/{quote(model, safe='')}/load")

    async def unload(self, model: str) -> None:
        """Stop serving a model, and free its memory."""
        await self._send("POST", f"/v2/repository/models/{quote(model, safe='')}/unload")

    async def _post_each(
        self, path: str, document: dict[str, Any], key: str, inputs: list[Any], answers_key: str
    ) -> list[Any]:
        """The answers to `inputs`, which go under `key` in as many requests as they need."""
        answers: list[Any] = []
        truncated: list[int] = []
        for part in _parts(inputs):
            try:
                reply = await self._post(path, document | {key: part})
            except InvalidRequest as error:
                if answers:
                    error.add_note(f"Here, inputs count from number {len(answers)} of the list.")
                raise
            truncated += [len(answers) + index for index in reply.get("truncated", ())]
            answers += reply[answers_key]
        _warn_of_cuts(truncated)
        return answers

    async def _post(self, path: str, document: Mapping[str, Any]) -> Any:
        given = {key: value for key, value in document.items() if value is not None}
        content, headers = json.dumps(given, default=_plain), {"content-type": "application/json"}
        return (await self._send("POST", path, content=content, headers=headers)).json()

    async def _send(self, method: str, path: str, **content: Any) -> httpx.Response:
        try:
            response = await self._request(method, path, **content)
        except httpx.TimeoutException as error:
            raise DeadlineExceeded(f"{self._url} did not answer in time") from error
        except httpx.RequestError as error:
            raise Unavailable(f"cannot reach {self._url}: {error}") from error
        if response.status_code == 200:
            return response
        raise ERROR_BY_STATUS.get(response.status_code, ServiceError)(_message(response))

    async def _request(self, method: str, path: str, **content: Any) -> httpx.Response:
        raise NotImplementedError


class AsyncClient(_Calls):
    """`Client` for asyncio, with the same arguments and calls."""

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        *,
        api_key: str | None = None,
        timeout: float | None = 120,
        **options: Any,
    ) -> None:
        self._http = httpx.AsyncClient(base_url=_with_scheme(url), timeout=timeout, **options)
        super().__init__(self._http, api_key)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._http.aclose()

    async def _request(self, method: str, path: str, **content: Any) -> httpx.Response:
        return await self._http.request(method, path, **content)


class _BlockingCalls(_Calls):
    """Its coroutines never suspend, so they need no event loop."""

    def __init__(self, http: httpx.Client, api_key: str | None) -> None:
        super().__init__(http, api_key)
        self._http = http

    async def _request(self, method: str, path: str, **content: Any) -> httpx.Response:
        return self._http.request(method, path, **content)


def _blocking(
    call: Callable[Concatenate[_Calls, P], Coroutine[Any, Any, T]],
) -> "Callable[Concatenate[Client, P], T]":
    @wraps(call)
    def method(self: "Client", /, *arguments: P.args, **options: P.kwargs) -> T:
        try:
            call(self._calls, *arguments, **options).send(None)
        except StopIteration as finished:
            result: T = finished.value
            return result
        raise AssertionError("a blocking call was suspended")

    return method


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
        self._http = httpx.Client(base_url=_with_scheme(url), timeout=timeout, **options)
        self._calls = _BlockingCalls(self._http, api_key)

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

    infer = _blocking(_Calls.infer)
    embed = _blocking(_Calls.embed)
    rerank = _blocking(_Calls.rerank)
    classify = _blocking(_Calls.classify)
    predict = _blocking(_Calls.predict)
    is_ready = _blocking(_Calls.is_ready)
    metadata = _blocking(_Calls.metadata)
    index = _blocking(_Calls.index)
    load = _blocking(_Calls.load)
    unload = _blocking(_Calls.unload)


def _with_scheme(url: str) -> str:
    return url if "://" in url else f"http://{url}"


def _message(response: httpx.Response) -> str:
    """The cause of a failure, in the server's own form, OpenAI's or Cohere's."""
    with suppress(ValueError):
        match response.json():
            case {"error": str(text)} | {"error": {"message": str(text)}} | {"message": str(text)}:
                return text
    return f"status {response.status_code}: {response.text[:200]}"


def _parts(inputs: list[Any]) -> Iterator[list[Any]]:
    part: list[Any] = []
    characters = 0
    for item in inputs:
        part.append(item)
        characters += len(str(item))
        if len(part) == _INPUTS_PER_REQUEST or characters > _CHARACTERS_PER_REQUEST:
            yield part
            part, characters = [], 0
    if part:
        yield part


def _classifiable(item: Classifiable | Sequence[str]) -> Any:
    if isinstance(item, PathLike):
        item = Path(item).read_bytes()
    return base64.b64encode(item).decode() if isinstance(item, bytes) else item


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    raise InvalidRequest(f"{value!r:.60} has no JSON form")


def _warn_of_cuts(indices: list[int] | None) -> None:
    if indices:
        warnings.warn(f"inputs {indices!s:.200} were cut at the model's limit", stacklevel=2)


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
