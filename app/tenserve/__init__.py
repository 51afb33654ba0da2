"""Serve ONNX and RTen models over HTTP."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tenserve.client import AsyncClient, Client
    from tenserve.errors import (
        AccessDenied,
        DeadlineExceeded,
        InvalidRequest,
        NotFound,
        ServiceError,
        Unavailable,
    )
    from tenserve.http.app import create_app
    from tenserve.settings import Settings

__all__ = [
    "AccessDenied",
    "AsyncClient",
    "Client",
    "DeadlineExceeded",
    "InvalidRequest",
    "NotFound",
    "ServiceError",
    "Settings",
    "Unavailable",
    "create_app",
]

_HOMES = {
    "AsyncClient": "client",
    "Client": "client",
    "Settings": "settings",
    "create_app": "http.app",
}


def __getattr__(name: str) -> Any:
    """Import a name when it is first used, so that a client does not pay for the server."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES.get(name, 'errors')}"), name)
