"""Keeps error messages to one readable line, whatever text a file puts in them."""

import re

_MAX_MESSAGE = 1500
_LONG_WORD = re.compile(r"(\S{100})\S{4,}(\S{60})")


def one_line(message: str) -> str:
    """The message with control characters escaped and the middle of anything long left out."""
    message = _LONG_WORD.sub(r"\1...\2", message)
    if len(message) > _MAX_MESSAGE:
        message = f"{message[: _MAX_MESSAGE // 2]}...{message[-_MAX_MESSAGE // 2 :]}"
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in message)
