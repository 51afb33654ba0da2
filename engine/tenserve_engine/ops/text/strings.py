"""Joining, splitting and normalizing strings."""

from collections.abc import Callable

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array, dtypes
from tenserve_engine.ops import batch_rules
from tenserve_engine.ops.budget import interruptible, reserve
from tenserve_engine.ops.registry import PartialShape, op
from tenserve_engine.ops.shape_rules import broadcast_inputs
from tenserve_engine.ops.site import Site
from tenserve_engine.ops.text.arrays import padded, strings_of


@op("StringConcat", since=20, shape=broadcast_inputs, rows=batch_rules.broadcasting)
def string_concat(x: Array, y: Array, /) -> Array:
    count = np.broadcast(x, y).size
    if count:
        reserve(sum(sum(map(len, strings_of(side))) * (count // side.size) for side in (x, y)))
    return np.asarray(x + y, object)


def _split_shapes(site: Site) -> list[PartialShape | None]:
    return [(*site.shape(0), None), site.shape(0)]


@op("StringSplit", since=20, shape=_split_shapes)
def string_split(x: Array, /, *, delimiter: str = "", maxsplit: int = -1) -> tuple[Array, Array]:
    """Rows are padded to the longest, so each one's shape depends on the others."""
    if delimiter:
        parts = [
            text.split(delimiter, maxsplit) if text else [] for text in interruptible(strings_of(x))
        ]
    else:
        parts = [text.rstrip().split(None, maxsplit) for text in interruptible(strings_of(x))]
    counts = np.fromiter(map(len, parts), np.int64, x.size)
    return padded(parts, x.shape, ""), counts.reshape(x.shape)


def _lower(text: str) -> str:
    """Letter by letter, as in C: no final sigma, and no letter becomes two."""
    return text.lower() if text.isascii() else "".join(c.lower()[0] for c in text)


def _upper(text: str) -> str:
    if text.isascii():
        return text.upper()
    return "".join(c.upper() if len(c.upper()) == 1 else c for c in text)


_CASE_CHANGES: dict[str, Callable[[str], str]] = {"NONE": str, "LOWER": _lower, "UPPER": _upper}


def _normalized_shape(site: Site) -> PartialShape:
    return (*site.shape(0)[:-1], None) if site["stopwords"] else site.shape(0)


def _normalized_rows(site: Site, position: int, axis: int) -> int | None:
    return None if site["stopwords"] or axis != site.rank(0) - 1 else axis


@op(
    "StringNormalizer",
    since=10,
    shape=_normalized_shape,
    dtype=lambda site: dtypes.STRING,
    rows=_normalized_rows,
)
class StringNormalizer:
    def __init__(
        self,
        *,
        case_change_action: str = "NONE",
        is_case_sensitive: int = 0,
        locale: str = "",
        stopwords: tuple[str, ...] = (),
    ) -> None:
        if case_change_action not in _CASE_CHANGES:
            raise OperatorError(
                f"case_change_action must be NONE, LOWER or UPPER, not {case_change_action!r}"
            )
        if locale.lower().startswith(("tr", "az")):
            raise OperatorError(f"the case rules of locale {locale!r} are not supported")
        self._change = _CASE_CHANGES[case_change_action]
        self._fold = _CASE_CHANGES["NONE" if is_case_sensitive else "LOWER"]
        self._stopwords = frozenset(map(self._fold, stopwords))

    def __call__(self, x: Array, /) -> Array:
        if x.ndim == 0 or x.shape[:-1] not in ((), (1,)):
            raise OperatorError(f"the input must have shape [C] or [1, C], not {list(x.shape)}")
        words = strings_of(x)
        if self._stopwords:
            words = [
                word for word in interruptible(words) if self._fold(word) not in self._stopwords
            ] or [""]
        return np.array(list(map(self._change, interruptible(words))), object).reshape(
            *x.shape[:-1], len(words)
        )
