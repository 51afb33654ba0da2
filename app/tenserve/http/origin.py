"""Where an HTTP request came from: which web page, and whether straight from this machine."""

from collections.abc import Mapping
from urllib.parse import urlsplit

from tenserve.errors import AccessDenied
from tenserve.serving.access import ip_address, is_loopback
from tenserve.settings import Settings

_PROXY_HEADERS = {b"forwarded", b"x-forwarded-for", b"x-real-ip"}


def allowed_origins(settings: Settings) -> list[str]:
    return [origin.rstrip("/").lower() for origin in settings.cors_origins]


def check_origin(headers: Mapping[bytes, bytes], settings: Settings) -> None:
    """Refuse a page that is not ours or listed. CORS alone would not: forms are sent unasked."""
    origin, allowed = headers[b"origin"].decode("latin-1").lower(), allowed_origins(settings)
    if origin in allowed or "*" in allowed:
        return
    host = headers.get(b"host", b"").decode("latin-1").lower()
    is_rebound = is_loopback(settings.host) and not settings.api_key and _is_public_name(host)
    if origin.partition("://")[2] != host or is_rebound:
        raise AccessDenied(f"pages from {origin!r:.200} need to be listed in --cors-origins")


def is_local(peer: str, headers: Mapping[bytes, bytes]) -> bool:
    """Whether a request came straight from this machine, and not through a proxy on it."""
    address = ip_address(peer)
    return (
        (address is None or address.is_loopback)
        and not _is_public_name(headers.get(b"host", b"").decode("latin-1"))
        and _PROXY_HEADERS.isdisjoint(headers)
    )


def _is_public_name(host: str) -> bool:
    """Whether a stranger could have pointed this Host at 127.0.0.1."""
    try:
        name = urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return True
    return "." in name and not ip_address(name) and not name.endswith(".localhost")
