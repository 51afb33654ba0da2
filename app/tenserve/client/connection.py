"""What both clients do with HTTP: send a request, and raise a failure as a `ServiceError`."""

import json
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from typing import Any, Generic, TypeVar
from uuid import UUID

import httpx
import numpy as np

from tenserve.errors import DeadlineExceeded, InvalidRequest, ServiceError, Unavailable
from tenserve.wire.status import ERROR_BY_STATUS

Http = TypeVar("Http", httpx.Client, httpx.AsyncClient)

# Longer lists go in several requests, each of which ends well within the client's timeout.
_INPUTS_PER_REQUEST = 256
_CHARACTERS_PER_REQUEST = 2**22


class Connection(Generic[Http]):
    """The base of both clients. Its coroutines suspend only if httpx's client is asynchronous."""

    _http_class: type[Http]

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        *,
        api_key: str | None = None,
        timeout: float | None = 120,
        **options: Any,
    ) -> None:
        base_url = url if "://" in url else f"http://{url}"
        self._http: Http = self._http_class(base_url=base_url, timeout=timeout, **options)
        if api_key:
            self._http.headers["authorization"] = f"Bearer {api_key}"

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
        warn_of_truncation(truncated)
        return answers

    async def _post(self, path: str, document: Mapping[str, Any]) -> Any:
        given = {key: value for key, value in document.items() if value is not None}
        content, headers = (
            json.dumps(given, default=_jsonable),
            {"content-type": "application/json"},
        )
        return (await self._send("POST", path, content=content, headers=headers)).json()

    async def _send(self, method: str, path: str, **content: Any) -> httpx.Response:
        try:
            sent = self._http.request(method, path, **content)
            response = sent if isinstance(sent, httpx.Response) else await sent
        except httpx.TimeoutException as error:
            raise DeadlineExceeded(f"{self._http.base_url} did not answer in time") from error
        except httpx.RequestError as error:
            raise Unavailable(f"cannot reach {self._http.base_url}: {error}") from error
        if response.status_code == 200:
            return response
        raise ERROR_BY_STATUS.get(response.status_code, ServiceError)(_message(response))


def warn_of_truncation(indices: list[int] | None) -> None:
    if indices:
        warnings.warn(f"inputs {indices!s:.200} were cut at the model's limit", stacklevel=2)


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


def _jsonable(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    # Rows from a database or a data frame hold these, often in columns that the model ignores.
    if isinstance(value, date | time | timedelta | Decimal | UUID):
        return str(value)
    raise InvalidRequest(f"{value!r:.60} has no JSON form")
