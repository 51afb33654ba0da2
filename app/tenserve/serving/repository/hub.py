"""Fetches `hf://owner/name[@revision][/path]` from the Hugging Face hub."""

import logging
import mmap
import posixpath
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple, Self
from urllib.parse import unquote

from tenserve.errors import SetupError
from tenserve.tasks.folder import is_side_file

SCHEME = "hf://"

_log = logging.getLogger(__name__)

_ADDRESS = re.compile(
    r"hf://([^/@]+/[^/@]+)(?:@(refs/pr/\d+|refs/convert/[^/]+|[^/]*))?(?:/(.*))?", re.DOTALL
)
_USUAL_PATHS = ("model.onnx", "onnx/model.onnx", "model.rten")
# An `external_data` entry as protobuf writes it: the key, then the length of the value.
_LOCATION = re.compile(rb"\n\x08location\x12([\x80-\xff]?)([\x00-\x7f])")


class Address(NamedTuple):
    text: str
    repository: str
    revision: str
    path: str

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (match := _ADDRESS.fullmatch(text)):
            raise SetupError(f"{text!r} must have the form hf://owner/name/path/to/model.onnx")
        return cls(text, match[1], unquote(match[2] or "main"), match[3] or "")


class _Commit(NamedTuple):
    files: Collection[str]
    download: Callable[[str], Path]


def fetch(address: Address) -> Path:
    """The model's file in the hub's cache, beside what goes with it from the same commit."""
    try:
        return _fetch_from_hub(address)
    except SetupError:
        raise
    except Exception as error:  # The hub's errors share no base class but this.
        cause = _explained(error)
    try:
        path = _fetch_model(address, _cached_commit(address))
    except (SetupError, OSError):
        raise SetupError(f"cannot fetch {address.text}: {cause}") from None
    _log.warning("cannot fetch %s, so an earlier download serves: %s", address.text, cause)
    return path


def _fetch_from_hub(address: Address) -> Path:
    import huggingface_hub
    from huggingface_hub.constants import HF_HUB_ETAG_TIMEOUT

    repository = address.repository
    info = huggingface_hub.model_info(
        repository, revision=address.revision, timeout=HF_HUB_ETAG_TIMEOUT
    )

    def download(file: str) -> Path:
        return Path(huggingface_hub.hf_hub_download(repository, file, revision=info.sha))

    path = _fetch_model(
        address, _Commit({file.rfilename for file in info.siblings or ()}, download)
    )
    if info.sha and info.sha != address.revision:
        # Only now does the branch point at this commit, so a broken download is never served.
        with suppress(OSError):
            reference = _cache_folder(address) / "refs" / address.revision
            reference.parent.mkdir(parents=True, exist_ok=True)
            reference.write_text(info.sha)
    return path


def _cached_commit(address: Address) -> _Commit:
    reference = _cache_folder(address) / "refs" / address.revision
    commit = reference.read_text().strip() if reference.is_file() else address.revision
    folder = _cache_folder(address) / "snapshots" / commit
    files = {file.relative_to(folder).as_posix() for file in folder.rglob("*")}
    return _Commit(files, folder.joinpath)


def _cache_folder(address: Address) -> Path:
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(HF_HUB_CACHE, "models--" + address.repository.replace("/", "--"))


def _fetch_model(address: Address, commit: _Commit) -> Path:
    path = _choose(address, commit.files)
    local = commit.download(path)
    for location in _external_locations(local):
        file = posixpath.normpath(posixpath.join(posixpath.dirname(path), location))
        if file in commit.files:
            commit.download(file)
    for file in commit.files:
        if is_side_file(PurePosixPath(path), PurePosixPath(file)):
            commit.download(file)
    return local


def _choose(address: Address, files: Collection[str]) -> str:
    models = sorted(file for file in files if file.endswith((".onnx", ".rten")))
    usual = [*_USUAL_PATHS, *(models if len(models) == 1 else ())]
    for candidate in [address.path] if address.path else usual:
        if candidate in files:
            return candidate
    listed = ", ".join(models[:12]) or "none"
    raise SetupError(f"{address.text} does not name a model file; the repository has {listed}")


def _external_locations(model: Path) -> set[str]:
    """The files in which a model says that its weights lie, found without loading it."""
    locations = set()
    with (
        suppress(ValueError),  # An empty file cannot be mapped.
        model.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
    ):
        for match in _LOCATION.finditer(data):
            low, high = match.groups()
            length = (low[0] & 0x7F) + (high[0] << 7) if low else high[0]
            location = data[match.end() : match.end() + length]
            locations.add(location.decode(errors="replace").replace("\\", "/"))
    return locations


def _explained(error: Exception) -> str:
    if getattr(getattr(error, "response", None), "status_code", None) in (401, 403):
        return (
            "the repository is gated, private or absent; accept its terms on the hub, "
            "and set HF_TOKEN to a token that may read it"
        )
    return str(error).strip().partition("\n")[0] or type(error).__name__
