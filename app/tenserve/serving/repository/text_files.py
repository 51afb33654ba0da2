"""The small text files that go with a model."""

import json
from pathlib import Path

from tenserve.errors import SetupError

TRITON_CONFIG = "config.pbtxt"


def read_text(path: Path) -> str:
    data = path.read_bytes()
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeError as error:
        raise SetupError(f"{path} must be saved as UTF-8: {error}") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_labels(path: Path) -> list[str]:
    """One label a line."""
    return [line.strip() for line in read_text(path).rstrip().split("\n")]
