"""The shapes that requests declare. A rank is checked first, since a list may be of any length."""

from collections.abc import Sequence
from typing import Annotated

import msgspec

from tenserve.errors import InvalidRequest

MAX_RANK = 32

_MAX_SIZE = 2**31 - 1
_Shape = tuple[Annotated[int, msgspec.Meta(ge=0, le=_MAX_SIZE)], ...]
_DECODER = msgspec.json.Decoder(_Shape, strict=False)

SHAPE_SCHEMA = {
    "type": "array",
    "items": {"type": "integer", "minimum": 0, "maximum": _MAX_SIZE},
    "maxItems": MAX_RANK,
}


def read_shape(name: str, text: msgspec.Raw) -> tuple[int, ...]:
    """An input's shape from its JSON."""
    check_rank(name, bytes(text).count(b",") + 1)
    try:
        return _DECODER.decode(text)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise _unusable(name, error) from None


def checked_shape(name: str, sizes: Sequence[int]) -> tuple[int, ...]:
    """An input's shape from a message's repeated field."""
    check_rank(name, len(sizes))
    try:
        return msgspec.convert(sizes[:], _Shape)
    except msgspec.ValidationError as error:
        raise _unusable(name, error) from None


def check_rank(name: str, rank: int) -> None:
    if rank > MAX_RANK:
        raise InvalidRequest(f"input {name!r} has {rank} dimensions; the most is {MAX_RANK}")


def _unusable(name: str, error: Exception) -> InvalidRequest:
    cause = str(error).replace("`$", "`shape")
    return InvalidRequest(f"the shape of input {name!r} cannot be used: {cause}")
