"""Operators with regular expressions.

Those are RE2's, as the standard says: its classes differ from Python's, and no text can make it
take more than linear time.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array, dtypes
from tenserve_engine.ops import batch_rules
from tenserve_engine.ops.budget import interruptible
from tenserve_engine.ops.registry import MICROSOFT, op
from tenserve_engine.ops.shape_rules import like_input
from tenserve_engine.ops.text.arrays import padded, strings_of

_START_OF_TEXT, _END_OF_TEXT = "\x02", "\x03"


def _compile(pattern: str, *, longest_match: bool = False) -> Any:
    import re2

    options = re2.Options()
    options.longest_match, options.log_errors = longest_match, False
    try:
        return re2.compile(pattern, options)
    except re2.error as error:
        reason = error.args[0].decode(errors="replace")
        raise OperatorError(f"{pattern!r} is not an RE2 regular expression: {reason}") from None


@op("RegexFullMatch", since=20, shape=like_input, rows=batch_rules.broadcasting)
class RegexFullMatch:
    def __init__(self, *, pattern: str = "") -> None:
        self._match = _compile(pattern).fullmatch

    def __call__(self, x: Array, /) -> Array:
        matches = [self._match(text) is not None for text in interruptible(strings_of(x))]
        return np.array(matches, np.bool_).reshape(x.shape)


@op(
    "Tokenizer",
    domain=MICROSOFT,
    shape=lambda site: (*site.shape(0), None),
    dtype=lambda site: dtypes.STRING,
)
class Tokenizer:
    """Rows are padded to the longest, so each one's shape depends on the others."""

    def __init__(
        self,
        *,
        mark: int,
        mincharnum: int,
        pad_value: str,
        separators: tuple[str, ...] = (),
        tokenexp: str = "",
    ) -> None:
        if not separators and not tokenexp:
            raise OperatorError("it needs either separators or tokenexp")
        self._by_character = separators == ("",) if separators else tokenexp == "."
        if mincharnum < 1 or (self._by_character and mincharnum > 1):
            raise OperatorError(f"mincharnum cannot be {mincharnum} for these tokens")
        self._separators = [_compile(pattern, longest_match=True) for pattern in separators]
        self._token = _compile(tokenexp, longest_match=True)
        self._mark, self._shortest, self._padding = mark, mincharnum, pad_value

    def __call__(self, x: Array, /) -> Array:
        if x.ndim not in (1, 2):
            raise OperatorError(f"the input must have shape [C] or [N, C], not {list(x.shape)}")
        lines = list(map(self._tokens, interruptible(strings_of(x))))
        if self._mark and any(lines):
            lines = [[_START_OF_TEXT, *tokens, _END_OF_TEXT] for tokens in lines]
        return padded(lines, x.shape, self._padding)

    def _tokens(self, text: str) -> list[str]:
        if self._by_character:
            return list(text)
        if not self._separators:
            # RE2 works on UTF-8, and is far slower when it must count characters as well.
            found = (
                match.group().decode()
                for match in interruptible(self._token.finditer(text.encode()))
            )
            return [token for token in found if len(token) >= self._shortest]
        tokens = [text]
        for separator in self._separators:
            pieces = (piece for token in tokens for piece in _between(separator, token))
            tokens = [piece for piece in pieces if len(piece) >= self._shortest]
        return tokens


def _between(separator: Any, text: str) -> Iterator[str]:
    start = 0
    for match in interruptible(separator.finditer(text)):
        yield text[start : match.start()]
        start = max(match.end(), match.start() + 1)  # An empty match takes one character with it.
    yield text[start:]
