"""What a route declares, and the match of a path against a table of them."""

import re
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from tenserve.errors import ServiceError
from tenserve.http.exchange import Exchange
from tenserve.serving.access import Permission
from tenserve.serving.model import ServedModel
from tenserve.serving.service import Service
from tenserve.wire.messages import Error

Handler = Callable[[Service, Exchange], Awaitable[Any]]
"""Returns a `Reply`, a document to write as JSON, or None if it has replied by itself."""

_MODEL_PATHS = ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")
_REMEMBERED_PATHS = 1024
_LONGEST_REMEMBERED_PATH = 256


def plain_error(error: ServiceError) -> Error:
    return {"error": str(error)}


@dataclass(frozen=True)
class Route:
    """One line of the table that routing, access and the OpenAPI document all read."""

    method: str
    path: str
    """`M` at its start stands for a model, with or without a version."""
    permission: Permission
    handler: Handler
    """Its docstring is the route's summary, and its return type the reply's unless `reply` is."""
    tag: str | None = None
    """The route's heading in the document, or None to leave it out."""
    query: type | None = None
    body: Any = None
    reply: Any = None
    request_media: Sequence[str] = ()
    """The media types that it takes besides JSON."""
    reply_media: Sequence[str] = ()
    error: Callable[[ServiceError], Any] = plain_error
    """Makes the body of its error replies."""
    example: Callable[[ServedModel], Any] | None = None
    """Makes a body that a model would accept, or gives None."""
    serves: Callable[[ServedModel], bool] | None = None
    """For a task's route, which models it is for. It is documented while one of them is served."""

    @property
    def templates(self) -> list[str]:
        if self.path.startswith("M"):
            return [model + self.path[1:] for model in _MODEL_PATHS]
        return [self.path]


class Match(NamedTuple):
    route: Route
    template: str
    parameters: Mapping[str, str]


class Router:
    def __init__(self, routes: Sequence[Route]) -> None:
        self._patterns = [
            (_pattern(path), path, route) for route in routes for path in route.templates
        ]
        self._remembered = lru_cache(_REMEMBERED_PATHS)(self._find)

    def match(self, method: str, path: str) -> Match | None:
        """The first route for a path and a method or, failing that, for the path alone."""
        find = self._remembered if len(path) <= _LONGEST_REMEMBERED_PATH else self._find
        return find(method, path)

    def _find(self, method: str, path: str) -> Match | None:
        matches = list(self._matches(path))
        exact = (match for match in matches if match.route.method == method)
        return next(exact, matches[0] if matches else None)

    def _matches(self, path: str) -> Iterator[Match]:
        for pattern, template, route in self._patterns:
            if found := pattern.fullmatch(path):
                yield Match(route, template, found.groupdict())


def _pattern(template: str) -> re.Pattern[str]:
    return re.compile(re.sub(r"\\{(\w+)\\}", r"(?P<\1>[^/]+)", re.escape(template)))
