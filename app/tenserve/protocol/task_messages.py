"""The bodies of `classify`, and the fields that all tasks share."""

import base64
import binascii
from collections.abc import Sized
from typing import Annotated, Any, TypeAlias

import msgspec
import orjson
from msgspec import Meta, Struct, UnsetType

from tenserve.errors import InvalidRequest
from tenserve.wire.messages import RequestParameters

MAX_INPUTS = 2048

Positive: TypeAlias = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Truncate: TypeAlias = Annotated[
    bool | None, Meta(description="Whether a text past the model's limit is cut or refused.")
]
Truncated: TypeAlias = Annotated[
    list[int] | UnsetType, Meta(description="The indices of the texts that were cut, if any were.")
]


class ClassifyRequest(Struct, forbid_unknown_fields=True):
    inputs: Annotated[
        str | list[str | tuple[str, str]],
        Meta(description=f"Up to {MAX_INPUTS} texts, pairs, or images as base64 or data: URLs."),
    ]
    top_k: Positive | None = None
    truncate: Truncate = None
    parameters: RequestParameters | None = None

    def items(self) -> list[str | tuple[str, str]]:
        items = [self.inputs] if isinstance(self.inputs, str) else self.inputs
        check_count("inputs", items)
        return list(items)

    def images(self) -> list[bytes]:
        return [_image_file(index, item) for index, item in enumerate(self.items())]


class ClassifyQuery(Struct):
    top_k: Annotated[Positive | None, Meta(description="How many labels to give.")] = None


class Label(Struct):
    """An entity also has its text, and the code points at which that starts and ends."""

    label: str
    score: float
    text: str | UnsetType = msgspec.UNSET
    start: int | UnsetType = msgspec.UNSET
    end: int | UnsetType = msgspec.UNSET


class ClassifyResponse(Struct):
    results: Annotated[list[list[Label]], Meta(description="A list for each input.")]
    truncated: Truncated = msgspec.UNSET


def written(text: bytes) -> Any:
    """A part of a reply that is JSON already."""
    return orjson.Fragment(text)


def check_count(key: str, items: Sized) -> None:
    if not 0 < len(items) <= MAX_INPUTS:
        raise InvalidRequest(f"{key} must hold 1 to {MAX_INPUTS} items, but holds {len(items)}")


def texts_or_token_ids(key: str, given: str | list[Any]) -> list[str | list[int]]:
    """OpenAI's four forms of input as one list: a text, texts, a text's token ids, or several."""
    if isinstance(given, str):
        return [given]
    is_one_text = bool(given) and isinstance(given[0], int)
    if any(isinstance(item, int) != is_one_text for item in given):
        raise InvalidRequest(f"{key} must hold texts or token ids, but mixes the two")
    return [given] if is_one_text else given


def _image_file(index: int, item: str | tuple[str, str]) -> bytes:
    if not isinstance(item, str):
        raise InvalidRequest(f"input {index} is a pair, but the model takes images")
    if item[:5].lower() == "data:":
        item = item.partition(",")[2]
    elif "://" in item[:20]:
        raise InvalidRequest(f"input {index} is a URL, which is never fetched; send the file")
    try:
        # Line breaks, the URL-safe alphabet and missing padding are all common.
        digits = "".join(item.split()).rstrip("=")
        return base64.b64decode(digits + "=" * (-len(digits) % 4), b"-_", validate=True)
    except (binascii.Error, ValueError):
        raise InvalidRequest(f"input {index} must be an image in base64 or a data: URL") from None
