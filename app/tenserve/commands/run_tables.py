"""What `tenserve run` writes for texts, images and records: CSV, and progress beside it."""

import csv
import io
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from tenserve.commands.run_files import replacing, write_outputs
from tenserve.commands.terminal import CommandError, ascii_json
from tenserve.logs import printable
from tenserve.wire.writing import write_json

_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_SIGNED_NUMBER = re.compile(r"\s*[+-][\d.,]+(?:[eE][+-]?\d+)?\s*")
_QUIET_SECONDS = 1.0
_TERMINAL_SECONDS = 0.2
_LOG_SECONDS = 5.0


class Row(NamedTuple):
    given: Sequence[str]
    """The cells that the input came with."""
    answer: Any
    """The answer, as the server would give it."""


@dataclass(frozen=True, kw_only=True)
class Table:
    """The answers of a run, which are worked out as they are read."""

    key: str
    """What JSON calls the list of answers."""
    header: Sequence[str]
    rows: Iterable[Row]
    spread: Callable[[Any], list[dict[str, Any]]]
    """An answer's cells by column: one line of CSV, or one for each entity."""
    encoding: str = "utf-8"


def write_table(table: Table, path: Path | None, *, as_json: bool) -> None:
    """Write the answers to a file, in the form that its name says, or else to stdout."""
    suffix = path.suffix.lower() if path else ".json" if as_json else ".csv"
    if suffix == ".csv" and path:
        with replacing(path) as file, io.TextIOWrapper(file, table.encoding, newline="") as text:
            _write_csv(text, table)
    elif suffix == ".csv":
        _write_csv(sys.stdout, table)
    elif suffix == ".json":
        document = {table.key: [row.answer for row in table.rows]}
        if path is None:
            print(ascii_json(document))
        else:
            with replacing(path) as file:
                file.write(write_json(document) + b"\n")
    elif path and table.key == "embeddings":
        write_outputs(path, {table.key: np.array([row.answer for row in table.rows])})
    else:
        raise CommandError(f"these answers go in a .csv or a .json file, not {suffix}")


def _write_csv(file: IO[str], table: Table) -> None:
    """Each line has the input's own cells, and then the answer's."""
    writer = csv.writer(file)
    spell = (lambda cell: printable(_as_text(cell))) if file.isatty() else _as_text
    columns: list[str] | None = None
    for given, answer in table.rows:
        for cells in table.spread(answer):
            if columns is None:
                columns = list(cells)
                writer.writerow(map(spell, _with_new_names(table.header, columns)))
            if list(cells) != columns:
                raise CommandError("the outputs differ in size from row to row, so write JSON")
            writer.writerow(map(spell, [*given, *cells.values()]))
    if columns is None:
        writer.writerow(map(spell, table.header))


def flatten(name: str, value: Any, labels: Sequence[str] = ()) -> dict[str, Any]:
    """A column for each element of an output, named after its key, label or index."""
    if isinstance(value, Mapping):
        return {f"{name}_{key}": item for key, item in value.items()}
    if not np.ndim(value):
        return {name: value}
    items = np.ravel(value)
    keys = labels if len(labels) == len(items) else range(len(items))
    return {f"{name}_{key}": item for key, item in zip(keys, items, strict=True)}


def with_progress(rows: Iterable[Row], total: int, *, shares_terminal: bool) -> Iterator[Row]:
    """Pass the rows on, and count them on stderr once the run has taken a second."""
    redraws = sys.stderr.isatty() and not shares_terminal
    started = time.monotonic()
    due, has_reported, done = started + _QUIET_SECONDS, False, 0

    def report(text: str, end: str) -> None:
        print(f"\r{text}\x1b[K" if redraws else text, end=end, file=sys.stderr, flush=True)

    try:
        for done, row in enumerate(rows, 1):
            if (now := time.monotonic()) >= due:
                left = (now - started) * (total - done) / done
                outlook = f" of {total:,}, {left:.0f} s left" if total >= done else ""
                report(f"row {done:,}{outlook}", "" if redraws else "\n")
                due, has_reported = now + (_TERMINAL_SECONDS if redraws else _LOG_SECONDS), True
            yield row
    finally:
        if has_reported:
            noun = "row" if done == 1 else "rows"
            report(f"{done:,} {noun} in {time.monotonic() - started:.1f} s", "\n")


def _as_text(value: Any) -> str:
    """A cell's text, after an apostrophe if a spreadsheet would run it as a formula."""
    if not isinstance(value, str):
        return "" if value is None or value != value else str(value)
    is_formula = _FORMULA.match(value) and not _SIGNED_NUMBER.fullmatch(value)
    return f"'{value}" if is_formula else value


def _with_new_names(header: Sequence[str], columns: Sequence[str]) -> list[str]:
    """The header and the answer's columns, which get a prefix where their names are taken."""
    names = list(header)
    for name in columns:
        while name in header:
            name = f"predicted_{name}"
        names.append(name)
    return names
