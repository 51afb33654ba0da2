"""Who may do what. A route needs the API key unless it is listed here as open."""

import hashlib
import hmac
import ipaddress
import re
from urllib.parse import urlsplit

from pydantic import SecretStr

from tenserve.errors import AccessDenied, BadKey
from tenserve.http.exchange import Exchange
from tenserve.settings import Settings

OPEN_PATHS = re.compile(
    r"/v2/health/(live|ready)|/v2/models/[^/]+(/versions/[^/]+)?/ready"
    r"|/|/console/[^/]+|/docs|/openapi\.json"
)
_ADMIN_PATHS = re.compile(r"/v2/repository/models/.*", re.DOTALL)


class Access:
    def __init__(self, settings: Settings) -> None:
        self._api_key = _digest(settings.api_key)
        self._admin_key = _digest(settings.admin_key)
        self._origins = {origin.rstrip("/").lower() for origin in settings.cors_origins}
        self._on_loopback = is_loopback(settings.host)

    def check(self, exchange: Exchange, path: str) -> None:
        if b"origin" in exchange.headers:
            self._check_origin(exchange)
        if _ADMIN_PATHS.fullmatch(path):
            self.check_admin(exchange, "loading or unloading a model")
        elif self._api_key and not OPEN_PATHS.fullmatch(path):
            self._check_api_key(exchange)

    def check_admin(self, exchange: Exchange, action: str) -> None:
        if self._admin_key:
            if _presents(exchange, self._admin_key):
                return
            kind = AccessDenied if _presents(exchange, self._api_key) else BadKey
            raise kind(f"{action} needs the admin key, as 'Authorization: Bearer KEY'")
        if self._api_key:
            self._check_api_key(exchange)
        if not self._is_local(exchange):
            raise AccessDenied(f"{action} is closed off loopback, unless --admin-key is set")

    def _check_api_key(self, exchange: Exchange) -> None:
        if not _presents(exchange, self._api_key) and not _presents(exchange, self._admin_key):
            raise BadKey("this needs a valid API key, as 'Authorization: Bearer KEY'")

    def _check_origin(self, exchange: Exchange) -> None:
        """Browsers send a form to any address without asking, so CORS alone would not do."""
        origin = exchange.headers[b"origin"].decode("latin-1").lower()
        if origin in self._origins or "*" in self._origins:
            return
        host = exchange.headers.get(b"host", b"").decode("latin-1").lower()
        rebound = self._on_loopback and not self._api_key and _is_public_name(host)
        if origin.partition("://")[2] != host or rebound:
            raise AccessDenied(f"pages from {origin!r:.200} need to be listed in --cors-origins")

    def _is_local(self, exchange: Exchange) -> bool:
        """Whether this came straight from this machine, and not through a proxy on it."""
        headers = exchange.headers
        peer = _address((exchange.scope.get("client") or ("",))[0])
        return (
            self._on_loopback
            and (peer is None or peer.is_loopback)
            and not _is_public_name(headers.get(b"host", b"").decode("latin-1"))
            and not headers.keys() & {b"forwarded", b"x-forwarded-for", b"x-real-ip"}
        )


def is_loopback(host: str) -> bool:
    address = _address(host)
    return address.is_loopback if address else host == "localhost"


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def _is_public_name(host: str) -> bool:
    """Whether a stranger could have pointed this Host at 127.0.0.1."""
    try:
        name = urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return True
    return "." in name and not _address(name) and not name.endswith(".localhost")


def _digest(key: SecretStr | None) -> bytes | None:
    """Digests are compared, so that not even a key's length shows in the time taken."""
    return None if key is None else hashlib.sha256(key.get_secret_value().encode()).digest()


def _presents(exchange: Exchange, digest: bytes | None) -> bool:
    scheme, _, token = exchange.headers.get(b"authorization", b"").partition(b" ")
    keys = token.strip() if scheme.lower() == b"bearer" else b"", exchange.headers.get(b"x-api-key")
    return digest is not None and any(
        hmac.compare_digest(hashlib.sha256(key).digest(), digest) for key in keys if key
    )
