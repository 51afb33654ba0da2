"""Reads cells, as JSON or a spreadsheet gives them."""

import math
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import Any, Literal, TypeAlias

import numpy as np

from tenserve.tasks.column_names import loosely
from tenserve.wire.datatypes import BOOL, TEXT, DType, integer_range

DecimalMark: TypeAlias = Literal[".", ","] | None
"""The decimal separator of a file, or None if its numbers do not show which it is."""

_MISSING = frozenset({"", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None"})
# What Python's `str` makes of the values that scikit-learn takes as missing.
_MISSING_CATEGORIES = ("", "nan", "None", "<NA>")
_BOOLEANS = {"true": 1, "false": 0, "yes": 1, "no": 0}
_FULL_WIDTH_DIGITS = {ord(character) + 0xFEE0: character for character in "0123456789+-.,"}
_PLAIN_TYPES = {int, float, bool, type(None)}


def _number_pattern(decimal: str, group: str) -> re.Pattern[str]:
    whole = rf"\d*|[1-9]\d{{0,2}}(?:[{group} '\u2019]\d{{2,3}})*[{group} '\u2019]\d{{3}}"
    return re.compile(rf"([+-]?)({whole})(?:[{decimal}](\d*))?([eE][+-]?\d{{1,4}})?", re.ASCII)


_NUMBERS = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}


class BadCell(ValueError):
    """The message says what is wrong with a cell; `index` is its place among those read."""

    index = 0


@dataclass(frozen=True)
class CellType:
    """What the cells of one input become."""

    dtype: DType
    categories: frozenset[str] = frozenset()
    """The texts that the model knows for the input."""

    @property
    def kind(self) -> str:
        kinds = {TEXT: "text", BOOL: "boolean"}
        return kinds.get(self.dtype, "integer" if integer_range(self.dtype) else "number")

    def read(self, cells: Sequence[Any], mark: DecimalMark) -> np.ndarray:
        """The cells as an array. Raises `BadCell` for the first that the type cannot hold."""
        if self.dtype.kind in "fi" and (numbers := self._plain_numbers(cells, mark)) is not None:
            return numbers
        values: list[Any] = []
        try:
            for cell in cells:
                values.append(self._text(cell) if self.dtype == TEXT else self._number(cell, mark))
        except BadCell as error:
            error.index = len(values)
            raise
        return np.array(values, self.dtype)

    def near_miss(self, texts: np.ndarray) -> tuple[int, str] | None:
        """The place of the first text that is almost a category, and what to say of it."""
        if self.categories:
            for index, text in enumerate(texts.tolist()):
                if text not in self.categories and (known := self._by_loose.get(loosely(text))):
                    return index, f"the model knows {_quoted(known)}, but not {_quoted(text)}"
        return None

    def _plain_numbers(self, cells: Sequence[Any], mark: DecimalMark) -> np.ndarray | None:
        """A quick reading of the usual case, or None if any cell needs a closer look."""
        types = set(map(type, cells))
        if types == {str}:
            text = "".join(cells)
            if "_" in text or ("." in text and mark != "."):
                return None
            if mark == ",":
                cells = [cell.replace(",", ".") for cell in cells]
            cells = [None if cell in _MISSING else cell for cell in cells]
        elif not types <= (_PLAIN_TYPES if self.dtype.kind == "f" else {int}):
            return None
        with suppress(ValueError, TypeError, OverflowError), np.errstate(over="ignore"):
            numbers = np.array(cells, self.dtype)
            return None if np.isinf(numbers).any() else numbers
        return None

    def _number(self, cell: Any, mark: DecimalMark) -> float | int:
        if isinstance(cell, list | dict):
            raise BadCell(f"{_quoted(cell)} is not a number")
        value = parse_number(cell, mark) if isinstance(cell, str) else cell
        allowed = range(2) if self.dtype == BOOL else integer_range(self.dtype)
        if value is None or value != value:
            if allowed:
                raise BadCell(f"the value is missing, but the model takes it as {self.dtype}")
            return math.nan
        if allowed is None:
            with np.errstate(over="ignore"):
                if np.isfinite(self.dtype.type(float(Decimal(value)))):
                    return float(value)
        elif allowed.start <= value < allowed.stop:
            if value != int(value):
                raise BadCell(f"{_quoted(cell)} is not a whole number")
            return int(value)
        raise BadCell(f"{_quoted(cell)} is beyond what {self.dtype} can hold")

    def _text(self, cell: Any) -> str:
        """A cell as text. It is tidied only if that makes it one of the model's categories."""
        if isinstance(cell, list | dict):
            raise BadCell(f"{_quoted(cell)} is not text")
        if cell is None or cell != cell:
            return self._missing_text
        text = str(cell)
        if text in self.categories or not self.categories:
            return text
        tidied = _tidied(text)
        return self._missing_text if tidied in _MISSING else self._by_tidied.get(tidied, text)

    @cached_property
    def _by_tidied(self) -> dict[str, str]:
        known = {_tidied(category): category for category in sorted(self.categories)}
        # Spreadsheets save Python's truth values in capitals.
        return {text.upper(): text for text in ("True", "False") if text in known} | known

    @cached_property
    def _by_loose(self) -> dict[str, str]:
        return {loosely(category): category for category in sorted(self.categories)}

    @cached_property
    def _missing_text(self) -> str:
        return next((text for text in _MISSING_CATEGORIES if text in self.categories), "")


def parse_number(cell: str, mark: DecimalMark) -> Decimal | None:
    """A number as a spreadsheet shows it, or None if it is missing. Raises `BadCell`."""
    text = _bare(cell)
    if text in _MISSING:
        return None
    if text.lower() in _BOOLEANS:
        return Decimal(_BOOLEANS[text.lower()])
    readings = _readings(text)
    if mark in readings:
        return readings[mark]
    if not readings and text.endswith("%"):
        raise BadCell(f"{_quoted(cell)} is a percentage; write the number that the model takes")
    if not readings:
        raise BadCell(f"{_quoted(cell)} is not a number")
    if mark:
        raise BadCell(f"{_quoted(cell)} is not a number, where the decimal mark is {mark!r}")
    if len(set(readings.values())) > 1:
        raise BadCell(
            f"{_quoted(cell)} could be {readings['.']} or {readings[',']}; "
            "save the numbers without thousands separators, and with a decimal point"
        )
    return readings.popitem()[1]


def decimal_mark_of(cell: str) -> DecimalMark:
    """The decimal mark, if the cell is a number with only one of the two."""
    readings = _readings(_bare(cell)) if "." in cell or "," in cell else {}
    return None if len(readings) != 1 else "." if "." in readings else ","


def is_number(cell: str) -> bool:
    return bool(_readings(_bare(cell)))


def _readings(text: str) -> dict[Any, Decimal]:
    """A text's value under each decimal mark that makes it a number."""
    readings = {}
    for mark, pattern in _NUMBERS.items():
        if (match := pattern.fullmatch(text)) and (match[2] or match[3]):
            whole, fraction = re.sub(r"\D", "", match[2]), match[3] or ""
            readings[mark] = Decimal(f"{match[1]}{whole}.{fraction}{match[4] or ''}")
    return readings


def _bare(cell: str) -> str:
    """A cell without its currency sign, and with a plain minus for accountants' parentheses."""
    text = "".join(
        c for c in _tidied(cell).translate(_FULL_WIDTH_DIGITS) if unicodedata.category(c) != "Sc"
    ).strip()
    if text.startswith("(") and text.endswith(")"):
        text = f"-{text[1:-1].strip()}"
    return text.replace("−", "-")


def _tidied(text: str) -> str:
    text = re.sub("[\u00a0\u2009\u202f]", " ", unicodedata.normalize("NFC", text))
    return text.strip().strip("\u200b\ufeff")


def _quoted(cell: Any) -> str:
    return f"{cell!r:.60}"
