"""Who may do what, whichever protocol they come by."""

import enum
import hashlib
import hmac
import ipaddress

from pydantic import SecretStr

from tenserve.errors import AccessDenied, BadKey
from tenserve.serving.calls import Caller
from tenserve.settings import Settings


class Permission(enum.Enum):
    OPEN = "Anyone."
    API = "Holders of either key, or anyone if no API key is set."
    ADMIN = "Holders of the admin key or, if none is set, API callers on this machine."


class Access:
    """Checks a caller's key, or its address, against a permission."""

    def __init__(self, settings: Settings) -> None:
        self._api_key = _digest(settings.api_key)
        self._admin_key = _digest(settings.admin_key)
        self._on_loopback = is_loopback(settings.host)

    def require(self, caller: Caller, permission: Permission, action: str = "this") -> None:
        """Raise `AccessDenied` unless the caller has the permission that `action` needs."""
        if permission is Permission.ADMIN:
            self._require_admin(caller, action)
        elif self._api_key and permission is Permission.API:
            self._require_api_key(caller)

    def _require_admin(self, caller: Caller, action: str) -> None:
        if self._admin_key:
            if _presents(caller, self._admin_key):
                return
            kind = AccessDenied if _presents(caller, self._api_key) else BadKey
            raise kind(f"{action} needs the admin key, as 'Authorization: Bearer KEY'")
        if self._api_key:
            self._require_api_key(caller)
        if not (self._on_loopback and caller.is_local()):
            raise AccessDenied(f"{action} is closed off loopback, unless --admin-key is set")

    def _require_api_key(self, caller: Caller) -> None:
        if not _presents(caller, self._api_key) and not _presents(caller, self._admin_key):
            raise BadKey("this needs a valid API key, as 'Authorization: Bearer KEY'")


def is_loopback(host: str) -> bool:
    address = ip_address(host)
    return address.is_loopback if address else host == "localhost"


def ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def _digest(key: SecretStr | None) -> bytes | None:
    """A key's SHA-256. Comparing digests keeps even the key's length out of the time taken."""
    return None if key is None else hashlib.sha256(key.get_secret_value().encode()).digest()


def _presents(caller: Caller, digest: bytes | None) -> bool:
    return digest is not None and any(
        hmac.compare_digest(hashlib.sha256(key).digest(), digest) for key in caller.credentials()
    )
