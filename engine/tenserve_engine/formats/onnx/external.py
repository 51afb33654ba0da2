"""Tensor data in files beside the model."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path

from tenserve_engine.errors import LoadError
from tenserve_engine.formats.impostors import describe_pointer
from tenserve_engine.storage.mapping import Contents

_MAX_LINKS = 40


class ExternalData:
    """Opens each file once, and only inside the model's folder."""

    def __init__(self, model: Path | None, open_file: Callable[[Path], Contents]) -> None:
        self._model, self._open_file = model, open_file
        self._buffers: dict[str, memoryview] = {}

    def read(self, entries: Mapping[str, str], size: int) -> memoryview:
        """The bytes that a tensor's `external_data` points to; its shape needs `size` of them."""
        location = entries.get("location", "")
        if location not in self._buffers:
            self._buffers[location] = self._open(location)
        buffer = self._buffers[location]
        offset = _count(entries, "offset")
        end = offset + (_count(entries, "length") or size)
        if end > len(buffer):
            raise LoadError(
                f"its external data {location!r} is truncated: "
                f"the file has {len(buffer):,} bytes of at least {end:,}"
            )
        return buffer[offset:end]

    def _open(self, location: str) -> memoryview:
        try:
            buffer = self._open_file(self._locate(location)).buffer
        except FileNotFoundError as error:
            raise LoadError(
                f"its external data {location!r} is missing; put that file beside the model"
            ) from error
        except OSError as error:
            raise LoadError(
                f"its external data {location!r} cannot be read: {error.strerror}"
            ) from error
        pointer = describe_pointer(buffer)
        if pointer:
            raise LoadError(f"its external data {location!r}: {pointer}")
        return buffer

    def _locate(self, location: str) -> Path:
        if not location or "\0" in location:
            raise LoadError(f"its external data has no usable location: {location!r}")
        if self._model is None:
            raise LoadError(f"its data is in the file {location!r}, so load the model by its path")
        outside = LoadError(f"its external data {location!r} is outside the model's folder")
        # Models saved on Windows separate folders with backslashes.
        relative = Path(os.path.normpath(location.replace("\\", "/")))
        if relative.is_absolute() or ".." in relative.parts:
            raise outside
        folders = _folders_of(self._model)
        places = [folder / relative for folder in folders]
        target = _real(next(filter(os.path.lexists, places), places[0]))
        if not any(map(target.is_relative_to, folders)) and not _in_same_hub(target, folders):
            raise outside
        return target


def _folders_of(model: Path) -> list[Path]:
    """The model's folder and, if the model is a link, each folder that it leads through."""
    folders = [_real(model.parent)]
    while model.is_symlink() and len(folders) <= _MAX_LINKS:
        model = folders[-1] / model.readlink()
        folders.append(_real(model.parent))
    return folders


def _in_same_hub(target: Path, folders: list[Path]) -> bool:
    """Hugging Face's cache keeps the large files of all its models in `blobs/xx/`."""
    store = target.parent.parent
    is_store = (store / ".huggingface-shared-blobs").is_file()
    return is_store and any(folder.is_relative_to(store.parent) for folder in folders)


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve raises RuntimeError on a loop of links.


def _count(entries: Mapping[str, str], key: str) -> int:
    text = entries.get(key, "").strip() or "0"
    if not (text.isascii() and text.isdigit() and len(text) < 20):
        raise LoadError(f"the {key} of its external data is {text!r}, not a number of bytes")
    return int(text)
