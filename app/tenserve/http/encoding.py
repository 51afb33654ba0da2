"""gzip and deflate, a slice at a time."""

import zlib
from collections.abc import Iterable, Iterator

from tenserve.errors import InvalidRequest, UnsupportedEncoding

_WINDOW_BITS = {b"gzip": zlib.MAX_WBITS | 16, b"deflate": zlib.MAX_WBITS}
_SLICE = 2**18


def inflated(data: bytes, encoding: bytes) -> Iterator[bytes]:
    """A compressed body in slices of bounded size, however much it grows."""
    if encoding not in _WINDOW_BITS:
        name = encoding[:40].decode("latin-1")
        raise UnsupportedEncoding(f"Content-Encoding must be gzip or deflate, not {name!r}")
    inflater = zlib.decompressobj(_WINDOW_BITS[encoding])
    try:
        for start in range(0, len(data), _SLICE):
            rest = data[start : start + _SLICE]
            while chunk := inflater.decompress(rest, _SLICE):
                rest = inflater.unconsumed_tail
                yield chunk
            if inflater.unused_data:
                raise zlib.error("more follows its end")
        if not inflater.eof:
            raise zlib.error("it is cut short")
    except zlib.error as error:
        raise InvalidRequest(f"the body is not valid {encoding.decode()}: {error}") from None


def chosen_encoding(offer: bytes) -> bytes | None:
    """The encoding to reply in, for a client that names just one.

    Most libraries offer several out of habit. Compressing for them would take longer than many
    models do, so a list counts only if it rules out `identity`.
    """
    weights = dict(
        part.partition(b";")[::2] for part in offer.lower().replace(b" ", b"").split(b",")
    )
    refused = {name for name, weight in weights.items() if weight.rstrip(b"0.") == b"q="}
    accepted = [name for name in weights if name in _WINDOW_BITS and name not in refused]
    return accepted[0] if accepted and (len(weights) == 1 or b"identity" in refused) else None


def deflated(parts: Iterable[bytes], encoding: bytes) -> Iterator[bytes]:
    deflater = zlib.compressobj(1, wbits=_WINDOW_BITS[encoding])
    yield from map(deflater.compress, parts)
    yield deflater.flush()
