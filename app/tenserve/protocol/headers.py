"""What a request's headers say of its caller. gRPC's metadata has the same names."""

import itertools
import re
import secrets
from collections.abc import Iterator, Mapping
from urllib.parse import urlsplit

from tenserve.serving.access import ip_address

Headers = Mapping[bytes, bytes]

_PROXY_HEADERS = {b"forwarded", b"x-forwarded-for", b"x-real-ip"}
_REQUEST_ID = re.compile(rb"[\w.:/+=@-]{1,128}")
_ID_FORM = secrets.token_hex(4).encode() + b"-%x"
_ids = itertools.count(1)


def request_id(headers: Headers) -> bytes:
    """The caller's own id for the request if it is well formed, and otherwise a new one."""
    given = headers.get(b"x-request-id")
    return given if given and _REQUEST_ID.fullmatch(given) else _ID_FORM % next(_ids)


def credentials(headers: Headers) -> Iterator[bytes]:
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    bearer = token.strip() if scheme.lower() == b"bearer" else None
    return filter(None, (bearer, headers.get(b"x-api-key")))


def is_local(peer: str, headers: Headers) -> bool:
    """Whether a request came straight from this machine, and not through a proxy on it."""
    address = ip_address(peer)
    return (
        (address is None or address.is_loopback)
        and not is_public_name(headers.get(b"host", b"").decode("latin-1"))
        and _PROXY_HEADERS.isdisjoint(headers)
    )


def is_public_name(host: str) -> bool:
    """Whether a Host header holds a DNS name that a stranger could rebind to 127.0.0.1."""
    try:
        name = urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return True
    return "." in name and not ip_address(name) and not name.endswith(".localhost")
