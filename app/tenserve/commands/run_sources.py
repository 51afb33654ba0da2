"""Tells the texts, images and tables among the arguments of `tenserve run` from tensors."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

import msgspec
import numpy as np

from tenserve.commands.run_files import looks_like_json
from tenserve.errors import InvalidRequest
from tenserve.tasks.image_files import image_format
from tenserve.tasks.signature import takes_text
from tenserve.wire.documents import read_json
from tenserve_engine import InputError, Model

Kind: TypeAlias = Literal["tensors", "text", "lines", "image", "csv", "instances"]

_KINDS: dict[str, Kind] = {
    **dict.fromkeys([".npy", ".npz"], "tensors"),
    **dict.fromkeys([".csv", ".tsv", ".xls", ".xlsx", ".ods"], "csv"),
    **dict.fromkeys([".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".heic"], "image"),
}
# A mistyped name must be an error, not a text to classify.
_FILE_NAME = re.compile(r"[^\s=]+\.(csv|tsv|txt|json|np[yz]|jpe?g|png|webp)", re.IGNORECASE)


class Source(NamedTuple):
    kind: Kind
    name: str
    """The argument itself."""
    data: bytes | None = None
    """None for a file that has not been read yet."""

    def read(self) -> bytes:
        return Path(self.name).read_bytes() if self.data is None else self.data


def identify(model: Model, argument: str, stdin: bytes) -> Source:
    if argument == "-":
        return _by_content(model, argument, stdin)
    if not os.access(argument, os.F_OK) and not _FILE_NAME.fullmatch(argument):
        return _inline(model, argument)
    if kind := _KINDS.get(Path(argument).suffix.lower()):
        return Source(kind, argument)
    return _by_content(model, argument, Path(argument).read_bytes())


def _by_content(model: Model, name: str, data: bytes) -> Source:
    if data.startswith((np.lib.format.MAGIC_PREFIX, b"PK\x03\x04")):
        return Source("tensors", name, data)
    if image_format(data):
        return Source("image", name, data)
    start = data[:4096].decode(json.detect_encoding(data), "ignore")
    opens_json = not start or (
        looks_like_json(start) and not re.match(r'\s*".*"\s*\S', start, re.S)
    )
    if name.lower().endswith(".json") or opens_json:
        return _json(model, name, data)
    return Source("lines" if takes_text(model) else "csv", name, data)


def _inline(model: Model, argument: str) -> Source:
    data = os.fsencode(argument)
    if not takes_text(model):
        return (
            _json(model, argument, data)
            if looks_like_json(argument)
            else Source("tensors", argument)
        )
    with suppress(InputError):
        if "=" in argument and model.spec(argument.partition("=")[0]):
            return Source("tensors", argument)
    with suppress(ValueError):
        if isinstance(json.loads(argument), dict | list):
            return _json(model, argument, data)
    return Source("text", argument, data)


def _json(model: Model, name: str, data: bytes) -> Source:
    with suppress(InvalidRequest):
        instances = read_json(data, dict[str, msgspec.Raw]).get("instances")
        if instances and all(spec.name != "instances" for spec in model.inputs):
            return Source("instances", name, bytes(instances))
    return Source("tensors", name, data)
