"""Reads CSV as spreadsheets save it: with any usual delimiter, and perhaps a title on top."""

import codecs
import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from tenserve.errors import InvalidRequest
from tenserve.tasks.cells import DecimalMark, decimal_mark_of, is_number
from tenserve.tasks.column_names import match_names

# The comma comes last, since files with another delimiter leave it unquoted in their cells.
_DELIMITERS = "\t;|,"
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_ROWS_SEARCHED = 50
_CELLS_SAMPLED = 2**18
_MAX_COLUMNS = 2**17
_LINES_PER_CHECK = 2**14
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


class Line(NamedTuple):
    number: int
    cells: list[str]


class CsvFile:
    """A file whose table is located by one of the `find_` methods, and can then be read often."""

    def __init__(
        self, data: bytes, encoding: str | None = None, check: Callable[[], None] = lambda: None
    ) -> None:
        """`check` is called every few thousand lines, and raises to stop the reading."""
        if data.startswith(_WORKBOOKS):
            raise InvalidRequest("this is a workbook or an archive; save the sheet as CSV")
        csv.field_size_limit(2**31 - 1)
        self._data, self._check = data, check
        self._encoding = encoding or detect_encoding(data)
        self.header: list[str] = []
        self._delimiter = ","
        self._skipped = 0
        """How many rows lie above the data."""

    @property
    def is_plain_utf8(self) -> bool:
        is_utf8 = codecs.lookup(self._encoding).name == "utf-8"
        return is_utf8 and not self._data.startswith(codecs.BOM_UTF8)

    @property
    def line_count(self) -> int:
        """About how many rows of data it has."""
        return max(self._data.count(b"\n"), self._data.count(b"\r")) - self._skipped

    def find_header(self, names: Sequence[str]) -> None:
        """Take the first row that has the most of `names`, under the delimiter that gives most."""
        self._find(lambda cells: len(match_names(names, cells)), len(names))
        self._skipped += 1

    def find_only_column(self) -> bool:
        """Take the first row as the header, unless some delimiter splits it or most other rows."""
        for delimiter in _DELIMITERS:
            with suppress(_Malformed):
                rows = islice(self._rows(delimiter), _ROWS_SEARCHED)
                splits = [len(cells) > 1 for _, cells in rows]
                if splits[:1] == [True] or 2 * sum(splits) > len(splits):
                    return False
        # Texts hold a tab less often than any other delimiter.
        self._delimiter, self._skipped, self.header = "\t", 1, next(self._rows("\t")).cells
        return True

    def find_matrix(self, width: int | None, *, is_text: bool) -> None:
        """Take the first row that is no title. It is a header unless it holds numbers."""

        def score(cells: list[str]) -> int:
            is_row = _filled(cells) > 1 or (len(cells) > 1 and any(map(is_number, cells)))
            return is_row + (is_row and width in (len(cells), _filled(cells)))

        self._find(score, 2)
        if self._skipped and any(map(is_number, self.header)):
            # Without a header, nothing shows that the rows above are not data.
            self._skipped, self.header = 0, next(self._rows(self._delimiter)).cells
        counts = [str(index) for index in range(len(self.header))]
        is_pandas_header = len(counts) > 1 and self.header in (counts, ["", *counts[:-1]])
        if is_text or is_pandas_header or not any(map(is_number, self.header)):
            self._skipped += 1
        else:
            self.header = [""] * len(self.header)

    def lines(self) -> Iterator[Line]:
        """The rows of data, each as wide as the header. Empty ones are left out."""
        width = len(self.header)
        least = max(
            (place + 1 for place, name in enumerate(self.header) if name.strip()), default=0
        )
        for number, cells in islice(self._rows(self._delimiter), self._skipped, None):
            if len(cells) != width:
                if len(cells) < (least or width) or _filled(cells[width:]):
                    raise InvalidRequest(
                        f"line {number} has {len(cells)} cells, but the table has {width} columns"
                    )
                cells = (cells + [""] * width)[:width]
            yield Line(number, cells)

    def decimal_mark(self, places: Sequence[int]) -> DecimalMark:
        """The decimal mark of the first unambiguous number in these columns: 1,5 but not 1,500."""
        commas = False
        for line in islice(self.lines(), _CELLS_SAMPLED // (len(places) or _CELLS_SAMPLED) + 1):
            for place in places:
                if mark := decimal_mark_of(line.cells[place]):
                    return mark
                commas = commas or "," in line.cells[place]
        return None if commas or self._delimiter == ";" else "."

    def _find(self, score: Callable[[list[str]], int], perfect: int) -> None:
        best = None
        for delimiter in _DELIMITERS:
            seen = 0
            with suppress(_Malformed):
                for index, (_, cells) in enumerate(islice(self._rows(delimiter), _ROWS_SEARCHED)):
                    points = score(cells)
                    # Where nothing fits, the fullest row is the one to name in the error.
                    rank = (points, 0 if points else _filled(cells), -index, len(cells) > 1)
                    if best is None or rank > best:
                        best = rank
                        self._delimiter, self._skipped, self.header = delimiter, index, cells
                    if points == perfect or (seen := seen + len(cells)) > _MAX_COLUMNS:
                        break
        if best is None:
            next(self._rows(","), None)
            raise InvalidRequest("the CSV is empty")

    def _rows(self, delimiter: str) -> Iterator[Line]:
        number = 1
        try:
            text = io.TextIOWrapper(io.BytesIO(self._data), self._encoding, newline="")
            if text.read(1) != "\ufeff":
                text.seek(0)
            reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=True)
            for cells in reader:
                if len(cells) > _MAX_COLUMNS:
                    raise _Malformed(f"line {number} has more than {_MAX_COLUMNS} cells")
                if not number % _LINES_PER_CHECK:
                    self._check()
                is_filled = cells and "".join(cells).strip()
                if is_filled and not (number == 1 and re.fullmatch("sep=.?", cells[0])):
                    yield Line(number, cells)
                number = reader.line_num + 1
        except csv.Error as error:
            raise _Malformed(f"line {number} has a quote out of place: {error}") from None
        except (UnicodeError, LookupError) as error:
            raise InvalidRequest(f"the CSV is not {self._encoding:.40} text: {error}") from None


class _Malformed(InvalidRequest):
    """A line cannot be read with one delimiter, though it may be with another."""


def detect_encoding(data: bytes) -> str:
    """The encoding of a file, among those in which spreadsheets and editors save text."""
    from charset_normalizer import from_bytes

    # The library's own ranking takes some short files in UTF-8 for cp1252.
    matches = from_bytes(data, cp_isolation=_ENCODINGS, threshold=10)
    return min((match.encoding for match in matches), key=_ENCODINGS.index, default="utf_8")


def _filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell and not cell.isspace())
