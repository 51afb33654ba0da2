"""Names the files that people mistake for models."""

import re
from collections.abc import Iterable

_EXPORT = "; export the model to ONNX"
_UNPACK = "; unpack it first"

_POINTERS = (
    (
        rb"(\xef\xbb\xbf)?version https://git-lfs",
        "this is a Git LFS pointer; fetch the real file with `git lfs pull`",
    ),
    (rb"/annex/objects/", "this is a git-annex pointer; fetch the real file with `git annex get`"),
)
_SIGNATURES = (
    (rb"\Z", "the file is empty"),
    *_POINTERS,
    (
        rb"PK\x03\x04.*(\.pkl|\.format_version)",
        f"this is a zip archive that holds a PyTorch checkpoint{_EXPORT}",
    ),
    (rb"PK(\x03\x04|\x05\x06)", f"this is a zip archive{_UNPACK}"),
    (rb"\x1f\x8b\x08", f"this is a gzip file{_UNPACK}"),
    (rb"BZh\d", f"this is a bzip2 file{_UNPACK}"),
    (rb"\xfd7zXZ", f"this is an xz file{_UNPACK}"),
    (rb"\x28\xb5\x2f\xfd", f"this is a Zstandard file{_UNPACK}"),
    (rb".{257}ustar(\x0000|  \x00)", f"this is a tar archive{_UNPACK}"),
    (rb'.{4}\x00{4}\{\s*["}]', f"this is a safetensors file, with weights but no graph{_EXPORT}"),
    (rb"GGUF", f"this is a GGUF file{_EXPORT}"),
    (rb"\x89HDF", f"this is an HDF5 file, as Keras saves them{_EXPORT}"),
    (rb"..\x00\x00TFL3", f"this is a TensorFlow Lite model{_EXPORT}"),
    (
        rb"..\x00\x00ORTM",
        "this is in ONNX Runtime's own .ort format; use the .onnx file it was made from, "
        "or export the model to ONNX again and skip convert_onnx_models_to_ort",
    ),
    (rb"\x80[\x02-\x05]", f"this is a Python pickle{_EXPORT}"),
    (rb"\x93NUMPY", "this is a numpy array, not a model"),
    (rb"(?i)\s*<(!doctype|html|\?xml)", "this is an HTML or XML page; download the model again"),
    (rb"\s*<?\s*ir_version\s*:", "this is ONNX as text; save it in the binary format"),
    (rb'\s*[{\[]\s*["{\[]', "this is JSON, not a model"),
    (rb"[\t\n\r -~]+\Z", "this is a text file, not a model"),
    (rb"\x00{16}", "the file starts with zeros, as an unfinished download may"),
)


def describe_impostor(buffer: memoryview) -> str | None:
    """What the file is and what to do about it, if it is a known kind that is not a model."""
    return _match(buffer, _SIGNATURES)


def describe_pointer(buffer: memoryview) -> str | None:
    """The same, for just the small files that version control leaves in place of large ones."""
    return _match(buffer, _POINTERS)


def _match(buffer: memoryview, signatures: Iterable[tuple[bytes, str]]) -> str | None:
    head = bytes(buffer[:512])
    return next((text for start, text in signatures if re.match(start, head, re.DOTALL)), None)
