"""Rows of a table to a model's inputs, and its outputs to one prediction for each row."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tenserve.errors import InvalidRequest, SetupError
from tenserve.tasks.cells import BadCell, CellType, DecimalMark
from tenserve.tasks.column_names import find_columns, listed, match_names
from tenserve.tasks.config import TaskConfig
from tenserve.tasks.csv_file import CsvFile
from tenserve.tasks.steps import THREAD_LOAD, Outputs, Step
from tenserve.wire.datatypes import TEXT
from tenserve.wire.documents import with_non_finite
from tenserve_engine import Model, ValueSpec

Predictions: TypeAlias = list[dict[str, Any]]

_BLOCK_ROWS = 1024
_BLOCK_CELLS = 2**15
_MAX_WIDTH = 2**16
_SEPARATOR = re.compile(r"[\s,]*")
_NAME_THE_COLUMNS = "name its columns in the model's TOML file, as columns = [...]"


class _Row(NamedTuple):
    cells: Sequence[Any]
    """One for each of the model's columns, in their order."""
    line: int | None = None


class _Block(NamedTuple):
    inputs: dict[str, np.ndarray]
    warning: str | None


@dataclass(frozen=True)
class _Field:
    """An input, and the columns that fill a row of it."""

    spec: ValueSpec
    cell_type: CellType
    columns: list[str]
    is_named: bool
    """False for a matrix whose columns are known only by their places."""


class Records:
    """Turns records into the inputs of a model that takes only vectors and matrices of rows."""

    def __init__(self, model: Model, config: TaskConfig) -> None:
        """Raises `SetupError` if the TOML file's `columns` do not fit the model."""
        self._model = model
        inputs = {spec.name: spec for spec in model.inputs}
        named = config.columns
        if isinstance(named, list):
            if len(inputs) != 1:
                raise SetupError(f"columns must be a table with a list for {listed(list(inputs))}")
            named = dict.fromkeys(inputs, named)
        if unknown := named.keys() - inputs.keys():
            raise SetupError(f"columns are named for {min(unknown)!r}, which is not an input")
        self._problem = _problem(model)
        if self._problem and named:
            raise SetupError(f"columns are named, but {self._problem}")
        self._fields = [
            self._field(spec, named.get(name)) for name, spec in inputs.items() if not self._problem
        ]
        self._is_matrix = len(self._fields) == 1 and not self._fields[0].is_named

    def describe(self) -> list[dict[str, str]] | None:
        """The columns' names and types, if the model takes records and all have names."""
        if self._problem or not all(field.is_named for field in self._fields):
            return None
        return [
            {"name": name, "type": field.cell_type.kind}
            for field in self._fields
            for name in field.columns
        ]

    def from_json(self, instances: bytes) -> Iterator[Step[Predictions]]:
        """`instances` is a JSON array, from `read_json`, of objects or of rows as lists."""
        self._check()
        text = with_non_finite(instances).decode(errors="surrogateescape")
        first = next(_items(text), None)
        fields = self._sized(len(first) if isinstance(first, list) else None)
        return self._steps(fields, _json_rows(fields, _items(text)), ".")

    def from_csv(self, file: CsvFile) -> Iterator[Step[Predictions]]:
        """Finds the file's header at once, and reads its rows step by step."""
        self._check()
        fields, places = self._matrix_in(file) if self._is_matrix else self._columns_in(file)
        dtypes = (field.spec.dtype for field in fields for _ in field.columns)
        mark = file.decimal_mark(
            [at for at, dtype in zip(places, dtypes, strict=True) if dtype != TEXT]
        )
        rows = (_Row([cells[place] for place in places], number) for number, cells in file.lines())
        return self._steps(fields, rows, mark)

    def _check(self) -> None:
        if self._problem:
            raise InvalidRequest(f"the model takes no records, since {self._problem}")

    def _field(self, spec: ValueSpec, names: list[str] | None) -> _Field:
        assert spec.dtype is not None
        width = _width(spec)
        if names is not None and (not names or width not in (None, len(names))):
            raise SetupError(f"{len(names)} columns are named, but input {spec.name!r} is {spec}")
        if names and len(set(names)) < len(names):
            raise SetupError(f"a column of input {spec.name!r} is named twice")
        names = names or ([spec.name] if width == 1 else None)
        known = self._model.categories(spec.name) if spec.dtype == TEXT else frozenset()
        spelled = names or [f"{spec.name}[{index}]" for index in range(width or 0)]
        return _Field(spec, CellType(spec.dtype, known), spelled, bool(names))

    def _sized(self, width: int | None) -> list[_Field]:
        """The fields, where a matrix of open width takes `width`, that of the first row."""
        if self._is_matrix and not self._fields[0].columns and width and width <= _MAX_WIDTH:
            spec = self._fields[0].spec
            return [replace(self._field(replace(spec, shape=(None, width)), None), spec=spec)]
        if open_ended := [field.spec for field in self._fields if not field.columns]:
            name = open_ended[0].name
            raise InvalidRequest(f"input {name!r} has no fixed width; {_NAME_THE_COLUMNS}")
        return self._fields

    def _columns_in(self, file: CsvFile) -> tuple[list[_Field], list[int]]:
        fields = self._sized(None)
        names = list(dict.fromkeys(_columns(fields)))
        file.find_header(names)
        places = dict(zip(names, find_columns(names, file.header, "the CSV"), strict=True))
        return fields, [places[name] for name in _columns(fields)]

    def _matrix_in(self, file: CsvFile) -> tuple[list[_Field], list[int]]:
        """All of the file's columns, in their order."""
        spec = self._fields[0].spec
        file.find_matrix(_width(spec), is_text=spec.dtype == TEXT)
        # pandas writes its index as a first column with no name.
        named = [place for place, name in enumerate(file.header) if name.strip()]
        places = named or list(range(len(file.header)))
        (field,) = self._sized(len(places))
        if len(places) != len(field.columns):
            raise InvalidRequest(
                f"the CSV has {len(places)} columns, but input {spec.name!r} takes "
                f"{len(field.columns)}; send just those, in order, or {_NAME_THE_COLUMNS}"
            )
        columns = [
            file.header[place].strip() or name
            for place, name in zip(places, field.columns, strict=True)
        ]
        return [replace(field, columns=columns)], places

    def _steps(
        self, fields: list[_Field], rows: Iterator[_Row], mark: DecimalMark
    ) -> Iterator[Step[Predictions]]:
        if any(spec.shape and spec.shape[0] == 1 for spec in self._model.inputs):
            blocks = _blocks(fields, rows, mark, 1)
        else:
            size = max(min(_BLOCK_ROWS, _BLOCK_CELLS // len(_columns(fields))), 1)
            blocks = _blocks(fields, rows, mark, size)
            if not self._model.batching.safe:
                blocks = _as_one(blocks)
        for inputs, warning in blocks:
            count = len(inputs[fields[0].spec.name])
            load = THREAD_LOAD if count > 1 else 1
            yield Step(inputs, partial(_predictions, count), load, warning=warning)


def _blocks(
    fields: list[_Field], rows: Iterator[_Row], mark: DecimalMark, size: int
) -> Iterator[_Block]:
    done = 0
    while block := list(islice(rows, size)):
        yield _read_block(fields, block, mark, done)
        done += len(block)


def _read_block(fields: list[_Field], rows: list[_Row], mark: DecimalMark, done: int) -> _Block:
    """The model's inputs for some rows, which follow `done` others."""

    def about(field: _Field, index: int, message: object) -> str:
        row, column = divmod(index, len(field.columns))
        place = _place(done + row, rows[row].line)
        return f"{place}, column {field.columns[column]!r:.100}: {message}"

    inputs, warning, start = {}, None, 0
    for field in fields:
        width = len(field.columns)
        cells = [cell for row in rows for cell in row.cells[start : start + width]]
        try:
            array = field.cell_type.read(cells, mark)
        except BadCell as error:
            raise InvalidRequest(about(field, error.index, error)) from None
        if not warning and (near_miss := field.cell_type.near_miss(array)):
            warning = about(field, *near_miss)
        is_vector = len(field.spec.shape or ()) == 1
        inputs[field.spec.name] = array if is_vector else array.reshape(-1, width)
        start += width
    return _Block(inputs, warning)


def _as_one(blocks: Iterator[_Block]) -> Iterator[_Block]:
    """All blocks as one, for a model that mixes rows, whose answers depend on the whole table."""
    if parts := list(blocks):
        names = parts[0].inputs
        inputs = {name: np.concatenate([part.inputs[name] for part in parts]) for name in names}
        yield _Block(inputs, next((part.warning for part in parts if part.warning), None))


def _problem(model: Model) -> str | None:
    for spec in model.inputs:
        rank = len(spec.shape or ())
        if spec.kind != "tensor" or spec.dtype is None or rank not in (1, 2):
            return f"input {spec.name!r} is {spec}, not a vector or a matrix"
        if spec.shape and isinstance(spec.shape[0], int) and spec.shape[0] != 1:
            return f"input {spec.name!r} is {spec}, with a fixed number of rows"
        if (_width(spec) or 0) > _MAX_WIDTH:
            return f"input {spec.name!r} has more than {_MAX_WIDTH} columns"
    return None if model.inputs else "it has no input"


def _width(spec: ValueSpec) -> int | None:
    width = spec.shape[1] if spec.shape and len(spec.shape) > 1 else 1
    return width if isinstance(width, int) else None


def _columns(fields: list[_Field]) -> list[str]:
    return [column for field in fields for column in field.columns]


def _place(index: int, line: int | None = None) -> str:
    return f"row {index + 1} ({f'line {line}' if line else f'instances[{index}]'})"


def _items(array: str) -> Iterator[Any]:
    """The items of a well-formed JSON array, one at a time."""
    if not array.startswith("["):
        raise InvalidRequest("instances must be a list of records")
    decoder, position = json.JSONDecoder(), 1
    while (gap := _SEPARATOR.match(array, position)) and array[gap.end()] != "]":
        try:
            item, position = decoder.raw_decode(array, gap.end())
        except ValueError as error:
            raise InvalidRequest(f"instances cannot be read: {error!s:.200}") from None
        yield item


def _json_rows(fields: list[_Field], instances: Iterable[Any]) -> Iterator[_Row]:
    width = len(_columns(fields))
    # A matrix whose columns have no names comes as one list, under its input's name.
    sources = [
        source
        for field in fields
        for source in (
            [(name, None) for name in field.columns]
            if field.is_named
            else [(field.spec.name, len(field.columns))]
        )
    ]
    names = list(dict.fromkeys(name for name, _ in sources))
    keys: list[str] | None = None
    key_of: dict[str, str] = {}
    for index, instance in enumerate(instances):
        if not isinstance(instance, dict):
            yield _Row(_list_of(width, instance, index, "the model"))
            continue
        if keys != list(instance):
            keys = list(instance)
            if len(sources) == 1 and sources[0][1] and not match_names(names, keys):
                raise InvalidRequest(
                    f"input {names[0]!r} is a matrix; send rows as lists, or {_NAME_THE_COLUMNS}"
                )
            places = find_columns(names, keys, _place(index))
            key_of = {name: keys[place] for name, place in zip(names, places, strict=True)}
        cells = []
        for name, count in sources:
            value = instance[key_of[name]]
            if count or (isinstance(value, list) and len(value) == 1):
                cells += _list_of(count or 1, value, index, f"column {name!r}")
            else:
                cells.append(value)
        yield _Row(cells)


def _list_of(count: int, value: Any, index: int, taker: str) -> list[Any]:
    values = value if isinstance(value, list) else [value]
    if len(values) != count:
        raise InvalidRequest(f"{_place(index)}: {taker} takes {count} values, not {len(values)}")
    return values


def _predictions(count: int, outputs: Outputs) -> Predictions:
    columns = []
    for name, value in outputs.items():
        if isinstance(value, np.ndarray) and value.shape == (count, 1):
            value = value[:, 0]
        has_rows = isinstance(value, list) or np.ndim(value) > 0
        if has_rows and len(value) == count:
            columns.append(list(value))
        elif count == 1:
            columns.append([value])
        else:
            raise InvalidRequest(f"output {name!r} has no row for each record, so send inputs")
    return [dict(zip(outputs, values, strict=True)) for values in zip(*columns, strict=True)]
