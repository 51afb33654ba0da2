"""Fetches `hf://owner/name[@revision][/path]` from the Hugging Face hub."""

from pathlib import Path, PurePosixPath

from tenserve.errors import SetupError

SCHEME = "hf://"

_USUAL_PATHS = ("model.onnx", "onnx/model.onnx", "model.rten")


def fetch(address: str) -> tuple[Path, PurePosixPath]:
    """The model's file in the hub's cache, and its place on the hub, which gives its name."""
    owner, name, path = [*address.removeprefix(SCHEME).split("/", 2), "", ""][:3]
    name, _, revision = name.partition("@")
    if not owner or not name:
        raise SetupError(f"{address!r} must have the form hf://owner/name/path/to/model.onnx")
    try:
        import huggingface_hub
    except ImportError:
        raise SetupError(f"{address} needs the package huggingface_hub; install it") from None

    repository = f"{owner}/{name}"
    try:
        try:
            files = huggingface_hub.list_repo_files(repository, revision=revision or None)
        except Exception as error:
            # Without the hub, an earlier download still serves.
            try:
                folder = huggingface_hub.snapshot_download(
                    repository, revision=revision or None, local_files_only=True, allow_patterns=[]
                )
            except OSError:
                raise error from None
            files = [file.relative_to(folder).as_posix() for file in Path(folder).rglob("*")]
        path = _choose(address, path, files)
        # External data is named after its model: model.onnx_data, model.onnx.data, model.data.
        prefixes = (path, str(PurePosixPath(path).with_suffix(".data")))
        local = {
            file: huggingface_hub.hf_hub_download(repository, file, revision=revision or None)
            for file in files
            if file.startswith(prefixes)
        }
    except SetupError:
        raise
    except Exception as error:  # The hub's errors share no base class but this.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise SetupError(f"cannot fetch {address}: {cause}") from None
    return Path(local[path]), PurePosixPath(name, path)


def _choose(address: str, path: str, files: list[str]) -> str:
    models = [file for file in files if file.endswith((".onnx", ".rten"))]
    candidates = [path] if path else [*_USUAL_PATHS, *(models if len(models) == 1 else ())]
    for candidate in candidates:
        if candidate in files:
            return candidate
    listed = ", ".join(models[:12]) or "none"
    raise SetupError(f"{address} does not name a model file; the repository has {listed}")
