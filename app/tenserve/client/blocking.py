"""The client that blocks. It runs the asynchronous client's calls without an event loop."""

from collections.abc import Callable, Coroutine
from functools import wraps
from types import TracebackType
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import httpx

from tenserve.client.asynchronous import AsyncClient
from tenserve.client.connection import Connection

P = ParamSpec("P")
T = TypeVar("T")


def _blocking(
    call: Callable[Concatenate[AsyncClient, P], Coroutine[Any, Any, T]],
) -> "Callable[Concatenate[Client, P], T]":
    @wraps(call)
    def method(self: Any, /, *arguments: P.args, **options: P.kwargs) -> T:
        try:
            call(self, *arguments, **options).send(None)
        except StopIteration as finished:
            result: T = finished.value
            return result
        raise AssertionError("a blocking call was suspended")

    return method


class Client(Connection[httpx.Client]):
    """Safe to share between threads. Every failure is a `ServiceError`.

    Args:
        url: The server's address.
        api_key: The API key, or the admin key.
        timeout: Seconds to wait for the server, or None to wait for ever.
        options: Passed to `httpx.Client`, such as `verify`.
    """

    _http_class = httpx.Client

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

    infer = _blocking(AsyncClient.infer)
    embed = _blocking(AsyncClient.embed)
    rerank = _blocking(AsyncClient.rerank)
    classify = _blocking(AsyncClient.classify)
    predict = _blocking(AsyncClient.predict)
    is_ready = _blocking(AsyncClient.is_ready)
    metadata = _blocking(AsyncClient.metadata)
    index = _blocking(AsyncClient.index)
    load = _blocking(AsyncClient.load)
    unload = _blocking(AsyncClient.unload)
