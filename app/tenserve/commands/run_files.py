"""The inputs and outputs of `tenserve run` as `.npy`, `.npz` and JSON files."""

import io
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import msgspec
import numpy as np

from tenserve.commands.terminal import CommandError
from tenserve.errors import InvalidRequest
from tenserve.wire.datatypes import Array
from tenserve.wire.documents import read_json
from tenserve.wire.messages import PredictRequest
from tenserve.wire.values import list_names, read_inputs
from tenserve.wire.writing import write_json
from tenserve_engine import Model, ValueSpec

_INLINE_JSON = re.compile(r'\s*([\[{"]|(-?\d[\d.eE+-]*|true|false|null)\s*$)')


def read_arguments(
    model: Model, arguments: Sequence[tuple[str, bytes | None]], stdin: bytes
) -> tuple[dict[str, Any], list[str] | None]:
    """The inputs that the arguments hold, and the outputs that a request among them asks for.

    Each argument comes with its file's bytes, if those have been read.
    """
    reader = _Reader(model, stdin)
    for argument, data in arguments:
        reader.read(argument, data)
    return reader.inputs, reader.outputs


def is_stdin(argument: str) -> bool:
    return argument.split("=", 1)[-1] == "-"


def looks_like_json(text: str) -> bool:
    return _INLINE_JSON.match(text) is not None


class _Reader:
    def __init__(self, model: Model, stdin: bytes) -> None:
        self._model, self._stdin = model, stdin
        self._specs = {spec.name: spec for spec in model.inputs}
        self.inputs: dict[str, Any] = {}
        self.outputs: list[str] | None = None

    def read(self, argument: str, data: bytes | None) -> None:
        name, source = None, argument
        if "=" in argument and not _is_file(argument) and not _INLINE_JSON.match(argument):
            name, source = argument.split("=", 1)
        if source == "-":
            origin, data = "stdin", self._stdin
        elif _INLINE_JSON.match(source) and not _is_file(source):
            origin, data = name or "the argument", os.fsencode(source)
        else:
            origin, data = source, Path(source).read_bytes() if data is None else data
        try:
            is_numpy = data.startswith((np.lib.format.MAGIC_PREFIX, b"PK"))
            values = (self._from_numpy if is_numpy else self._from_json)(data, name, origin)
        except InvalidRequest as error:
            raise CommandError(f"{origin}: {error}") from None
        if repeated := values.keys() & self.inputs.keys():
            raise CommandError(f"input {min(repeated)!r} is given twice")
        self.inputs |= values

    def _from_numpy(self, data: bytes, name: str | None, origin: str) -> dict[str, Any]:
        try:
            loaded = np.load(io.BytesIO(data))
            arrays = {"arr_0": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise CommandError(f"{origin} is not a readable numpy file: {error}") from None
        if not all(isinstance(array, np.ndarray) for array in arrays.values()):
            raise CommandError(f"{origin} is a zip file that holds more than numpy arrays")
        if name in arrays:
            arrays = {name: arrays[name]}
        elif list(arrays) == ["arr_0"] or (name and len(arrays) == 1):
            arrays = {name or self._implied_name(origin): arrays.popitem()[1]}
        elif name:
            raise CommandError(f"{origin} holds no array named {name!r}")
        return {key: _in_model_type(self._spec(key), array) for key, array in arrays.items()}

    def _from_json(self, data: bytes, name: str | None, origin: str) -> dict[str, Any]:
        """A `/predict` body, its `inputs` alone, or one input's value."""
        document = bytes(read_json(data, msgspec.Raw))
        if name or not document.startswith(b"{"):
            texts = {name or self._implied_name(origin): msgspec.Raw(document)}
        else:
            texts = read_json(document, dict[str, msgspec.Raw])
            holds_names = bytes(texts.get("inputs", b"")).startswith(b"{")
            if "inputs" in texts and (holds_names or "inputs" not in self._specs):
                request = read_json(document, PredictRequest)
                texts, self.outputs = request.inputs or {}, request.outputs
        return read_inputs([self._spec(key) for key in texts], texts)

    def _spec(self, name: str) -> ValueSpec:
        return self._specs.get(name) or self._model.spec(name)

    def _implied_name(self, origin: str) -> str:
        if len(self._specs) == 1:
            return next(iter(self._specs))
        if Path(origin).stem in self._specs:
            return Path(origin).stem
        names = list_names(self._model.inputs)
        raise CommandError(f"say which input {origin} is, as NAME=FILE; the inputs are {names}")


def _is_file(argument: str) -> bool:
    # `Path.exists` raises for JSON that is too long to be a name.
    return os.access(argument, os.F_OK)


def _in_model_type(spec: ValueSpec, array: Array) -> Array:
    """An array in the input's type, if it fits. numpy saves float64 and int64 by default."""
    dtype = spec.dtype
    if dtype is None or dtype == array.dtype or dtype.kind == "O" or array.dtype.kind not in "biuf":
        return array
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
    is_float = "float" in dtype.name
    changed = np.isfinite(converted) != np.isfinite(array) if is_float else converted != array
    if changed.any():
        raise CommandError(f"input {spec.name!r} is {dtype}, which cannot hold {array[changed][0]}")
    return converted


def write_outputs(path: Path, outputs: Mapping[str, Any]) -> None:
    with replacing(path) as file:
        WRITERS[path.suffix.lower()](file, outputs)


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file to write. A failure leaves what was at `path` as it was."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    except OSError as error:
        if error.filename not in (None, str(partial)):
            raise
        raise CommandError(f"cannot write {path}: {error.strerror}") from None
    finally:
        if partial.exists():
            partial.unlink()


def _write_json(file: IO[bytes], outputs: Mapping[str, Any]) -> None:
    file.write(write_json({"outputs": outputs}) + b"\n")


def _write_npz(file: IO[bytes], outputs: Mapping[str, Any]) -> None:
    # `np.savez` takes names as keywords, so it cannot save an output that is named `file`.
    with zipfile.ZipFile(file, "w") as archive:
        for name, value in outputs.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                _write_npy(member, {name: value})


def _write_npy(file: IO[bytes], outputs: Mapping[str, Any]) -> None:
    if len(outputs) != 1:
        raise CommandError(
            f"a .npy file holds one array, not {len(outputs)}: write .npz, or choose with --value"
        )
    ((name, array),) = outputs.items()
    if not isinstance(array, np.ndarray):
        raise CommandError(f"output {name!r} is not a tensor, so write a .json file")
    if array.dtype == object:
        array = array.astype(str)
    elif not issubclass(array.dtype.type, np.number | np.bool_):
        array = array.astype(np.float32 if "float" in array.dtype.name else np.int8)
    np.save(file, array, allow_pickle=False)


WRITERS: dict[str, Callable[[IO[bytes], Mapping[str, Any]], None]] = {
    ".json": _write_json,
    ".npy": _write_npy,
    ".npz": _write_npz,
}
