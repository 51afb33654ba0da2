"""Tables, numbers and errors for the commands that work on a file.

Everything is printed as `Text`, so rich's markup and terminal escapes in names stay text.
"""

import json
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import typer
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from tenserve.errors import ServiceError
from tenserve.logs import printable
from tenserve.wire.writing import write_json
from tenserve_engine import EngineError

# Names stay whole where no terminal is there to wrap them for.
_PIPE_WIDTH = 10_000


class CommandError(Exception):
    """A command cannot go on. The message names the cause."""


@contextmanager
def reporting_errors() -> Iterator[None]:
    """End the command with one line on stderr and exit code 1."""
    try:
        yield
    except BrokenPipeError:
        raise
    except (CommandError, EngineError, ServiceError, OSError, MemoryError) as error:
        message = str(error) or "out of memory"
        if isinstance(error, OSError) and error.filename:
            message = f"{error.filename}: {error.strerror}"
        note(f"error: {message}")
        raise typer.Exit(1) from None


def note(text: str) -> None:
    print(printable(text), file=sys.stderr)


def print_line(text: str = "", style: str = "") -> None:
    _console().print(Text(printable(text), style), soft_wrap=True)


def print_heading(title: str) -> None:
    print_line()
    print_line(title, "bold")


def print_table(
    title: str,
    rows: Iterable[Sequence[str]],
    *,
    header: Sequence[str] = (),
    numeric: Collection[int] = (),
) -> None:
    """Print a table, unless it has no rows. `numeric` lists the columns to align right."""
    cells = [[Text(printable(cell)) for cell in row] for row in rows]
    if not cells:
        return
    table = Table(box=None, show_header=bool(header), header_style="dim", pad_edge=False)
    for column in range(len(cells[0])):
        table.add_column(
            header[column] if header else "",
            justify="right" if column in numeric else "left",
            style="" if column else "cyan",
            overflow="fold",
        )
    for row in cells:
        table.add_row(*row)
    print_heading(title)
    console = _console()
    with console.capture() as drawn:
        console.print(Padding.indent(table, 2))
    print("\n".join(line.rstrip() for line in drawn.get().splitlines()))


def ascii_json(document: Any) -> str:
    """JSON with no character that a terminal could act on."""
    text = write_json(document).decode()
    return re.sub(r"[^ -~]", lambda match: json.dumps(match[0])[1:-1], text)


def spell_bytes(count: float) -> str:
    return _scaled(count, ["B", "kB", "MB", "GB"])


def spell_seconds(seconds: float) -> str:
    return _scaled(seconds * 1e6, ["µs", "ms", "s"])


def _scaled(amount: float, units: Sequence[str]) -> str:
    if amount >= 999.5 and len(units) > 1:
        return _scaled(amount / 1000, units[1:])
    return f"{float(f'{amount:.3g}'):g} {units[0]}"


def _console() -> Console:
    return Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH)
