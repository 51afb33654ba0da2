"""Generated tokens to text, a piece at a time."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_PARTIAL = "\ufffd"
# How a token is spelled can depend on those just before it, as with a leading space.
_CONTEXT_TOKENS = 4
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")

# Byte-level vocabularies spell printable bytes as themselves, and the others from U+0100 up.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


class Detokenizer:
    """Gives out only whole characters, and nothing that may turn out to be a stop string."""

    def __init__(self, tokenizer: "Tokenizer", stops: Sequence[str], before: Sequence[int]) -> None:
        """`before` holds the tokens of the text that this one continues, if any."""
        self._tokenizer, self._stops = tokenizer, stops
        self._tokens = list(before[-_CONTEXT_TOKENS:])
        # A byte fallback decodes a whole run of bytes as invalid if it starts inside a character.
        while tokenizer.decode(self._tokens).startswith(_PARTIAL):
            del self._tokens[0]
        self._decoded = len(self._tokens)
        """How many of the tokens have become text."""
        self._held = ""
        self.stopped = False
        """Whether a stop string has appeared. Neither it nor what follows is given out."""

    def add(self, token: int) -> str:
        self._tokens.append(token)
        return self._release(self._decode(is_last=False))

    def flush(self) -> str:
        """All that was held back, at the end of the text."""
        text = self._release(self._decode(is_last=True))
        return text if self.stopped else text + self._held

    def _decode(self, *, is_last: bool) -> str:
        whole = self._tokenizer.decode(self._tokens)
        if whole.endswith(_PARTIAL) and not is_last:
            return ""
        text = whole[len(self._tokenizer.decode(self._tokens[: self._decoded])) :]
        if text:
            del self._tokens[: self._decoded]
        self._decoded = len(self._tokens)
        return text

    def _release(self, text: str) -> str:
        if self.stopped or not self._stops:
            return "" if self.stopped else text
        text = self._held + text
        if found := [place for stop in self._stops if (place := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        starts = range(max(len(text) - max(map(len, self._stops)), 0), len(text))
        may_stop = (n for n in starts if any(stop.startswith(text[n:]) for stop in self._stops))
        end = next(may_stop, len(text))
        self._held = text[end:]
        return text[:end]


def token_bytes(tokenizer: "Tokenizer", token: int) -> bytes:
    """One token's text in UTF-8, which may be only part of a character."""
    piece = tokenizer.id_to_token(token) or ""
    text: str = tokenizer.decode([token], skip_special_tokens=False)
    if byte := _BYTE_TOKEN.fullmatch(piece):
        return bytes.fromhex(byte[1])
    if _PARTIAL in text and all(char in _BYTE_OF for char in piece):
        return bytes(_BYTE_OF[char] for char in piece)
    # SentencePiece drops the space at the start of a text.
    return (piece.replace("▁", " ") if piece.startswith("▁") else text).encode()
