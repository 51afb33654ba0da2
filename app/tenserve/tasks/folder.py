"""The side files of a model, as optimum, sentence-transformers and the hub lay them out."""

import json
import os
from pathlib import Path, PurePath
from typing import Any, TypeVar

import msgspec

from tenserve.errors import SetupError

T = TypeVar("T")
P = TypeVar("P", bound=PurePath)

SIDE_FILES = (
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "vocab.txt",
    "preprocessor_config.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "generation_config.json",
    "genai_config.json",
    "chat_template.jinja",
    "[0-9]*_*/config.json",
    "[0-9]*_Dense/model.safetensors",
)
"""Patterns for every file that a task reads, relative to one of `side_folders`."""


def side_folders(model: P) -> list[P]:
    """The model's folder, and those above it as long as they are versions or named `onnx`."""
    folders = [model.parent]
    while folders[-1].name.isdecimal() or folders[-1].name in ("onnx", "model.onnx"):
        folders.append(folders[-1].parent)
    return folders


def is_side_file(model: PurePath, file: PurePath) -> bool:
    folders = side_folders(model)
    return any(
        file.match(pattern) and file.parents[pattern.count("/")] in folders
        for pattern in SIDE_FILES
    )


def side_files_in(folder: Path) -> list[Path]:
    """The side files that one of `side_folders` has now."""
    return [path for pattern in SIDE_FILES for path in folder.glob(pattern)]


class Folder:
    """Reads one model's side files. Of two with the same name, the nearer to the model counts."""

    def __init__(self, model: Path) -> None:
        self._folders = side_folders(model)
        self._documents: dict[str, Any] = {}

    def find(self, name: str) -> Path | None:
        return next(filter(os.path.lexists, (folder / name for folder in self._folders)), None)

    def read_bytes(self, name: str) -> bytes:
        """Raises `SetupError` if the file is absent or cannot be read."""
        if (path := self.find(name)) is None:
            raise SetupError(f"there is no {name} beside the model")
        try:
            data = path.read_bytes()
        except OSError as error:
            raise SetupError(f"{name}: {error.strerror}") from None
        if data.startswith(b"version https://git-lfs"):
            raise SetupError(f"{name} is a Git LFS pointer; run `git lfs pull`")
        return data

    def read_text(self, name: str) -> str:
        data = self.read_bytes(name)
        try:
            return data.decode(json.detect_encoding(data))
        except UnicodeError as error:
            raise SetupError(f"{name}: {error}") from None

    def read_json(self, name: str) -> Any:
        if name not in self._documents:
            try:
                self._documents[name] = json.loads(self.read_text(name))
            except (ValueError, RecursionError) as error:
                raise SetupError(f"{name} is not valid JSON: {error}") from None
        return self._documents[name]

    def parse(self, name: str, form: type[T]) -> T:
        """A JSON file as a `msgspec` type. An absent file is empty, and a null key absent."""
        document = self.read_json(name) if self.find(name) else {}
        if isinstance(document, dict):
            document = {key: value for key, value in document.items() if value is not None}
        try:
            return msgspec.convert(document, form, strict=False)
        except msgspec.ValidationError as error:
            raise SetupError(f"{name}: {error}") from None
