"""Identifies each argument of `tenserve run` as text, an image, a table or tensors."""

import json
import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

import msgspec
import numpy as np

from tenserve.commands.run_files import looks_like_json
from tenserve.commands.terminal import CommandError
from tenserve.errors import InvalidRequest
from tenserve.tasks.csv_file import detect_encoding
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

    def read_text(self, encoding: str | None) -> str:
        """`encoding` is that of files. An argument's own text is in the system's."""
        if self.kind == "text":
            encoding = sys.getfilesystemencoding()
        data = self.read()
        try:
            return data.decode(encoding or detect_encoding(data)).removeprefix("\ufeff")
        except (UnicodeError, LookupError) as error:
            raise CommandError(f"{self.name:.100} is not text: {error}") from None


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
    is_text = takes_text(model)
    if name.lower().endswith(".json") or not data or _is_json(data, may_be_text=is_text):
        return _json(model, name, data)
    return Source("lines" if is_text else "csv", name, data)


def _is_json(data: bytes, *, may_be_text: bool) -> bool:
    """Whether a file is meant as JSON, even if it is malformed."""
    start = data[:4096].decode(json.detect_encoding(data), "ignore")
    if may_be_text:
        # A line of text may well start with a bracket or a quote, or be a number.
        return bool(re.match(r'\s*(\{\s*"|\[\s*[\[{"])', start)) or _is_container(data)
    is_quoted_cell = re.match(r'\s*".*"\s*\S', start, re.DOTALL)
    return looks_like_json(start) and not is_quoted_cell


def _is_container(data: bytes) -> bool:
    try:
        return isinstance(json.loads(data), dict | list)
    except (ValueError, RecursionError):
        return False


def _inline(model: Model, argument: str) -> Source:
    data = os.fsencode(argument)
    if not takes_text(model):
        if looks_like_json(argument):
            return _json(model, argument, data)
        return Source("tensors", argument)
    with suppress(InputError):
        if "=" in argument and model.spec(argument.partition("=")[0]):
            return Source("tensors", argument)
    return _json(model, argument, data) if _is_container(data) else Source("text", argument, data)


def _json(model: Model, name: str, data: bytes) -> Source:
    with suppress(InvalidRequest):
        instances = read_json(data, dict[str, msgspec.Raw]).get("instances")
        if instances and all(spec.name != "instances" for spec in model.inputs):
            return Source("instances", name, bytes(instances))
    return Source("tensors", name, data)
