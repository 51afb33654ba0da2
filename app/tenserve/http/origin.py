"""Which web pages may call the server."""

from collections.abc import Mapping

from tenserve.errors import AccessDenied
from tenserve.protocol.headers import is_public_name
from tenserve.serving.access import is_loopback
from tenserve.settings import Settings


def allowed_origins(settings: Settings) -> list[str]:
    return [origin.rstrip("/").lower() for origin in settings.cors_origins]


def check_origin(headers: Mapping[bytes, bytes], settings: Settings) -> None:
    """Refuse a page that is not ours or listed. CORS alone would not: forms are sent unasked."""
    origin, allowed = headers[b"origin"].decode("latin-1").lower(), allowed_origins(settings)
    if origin in allowed or "*" in allowed:
        return
    host = headers.get(b"host", b"").decode("latin-1").lower()
    is_rebound = is_loopback(settings.host) and not settings.api_key and is_public_name(host)
    if origin.partition("://")[2] != host or is_rebound:
        raise AccessDenied(f"pages from {origin!r:.200} need to be listed in --cors-origins")
