"""Made-up inputs that a model will accept.

A file seldom says which sizes and values are valid, so these follow the names that exporters use.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tenserve_engine.errors import InputError
from tenserve_engine.ir import MAX_RANK, Array, Graph, TensorType, dtypes
from tenserve_engine.signature.catalog import Catalog
from tenserve_engine.signature.names import listing
from tenserve_engine.signature.specs import ValueSpec

_TOKENS = 8
_IMAGE_SIDE = 224
_SAMPLE_RATE = 16000
_MAX_ID = 100
# A file can declare any size, so only a caller who chooses sizes gets very large examples.
_MAX_ELEMENTS = 2**25
_MAX_CHOSEN_ELEMENTS = 2**30

_CACHE = re.compile("past|cache(?!_pos)", re.IGNORECASE)
_SIZES_BY_DIMENSION_NAME = {
    r"batch|^[nb]$|^bs$|beams": 1,
    r"^(?!.*(total|\+|out)).*(past|cache)": 0,
    r"channel": 3,
    r"height|width": _IMAGE_SIDE,
    r"feature_size|mel": 80,
}


def example_inputs(
    catalog: Catalog, specs: Sequence[ValueSpec], dims: Mapping[str, int]
) -> dict[str, Any]:
    _check_dims(specs, dims)
    examples = _Examples(catalog, specs, dims)
    return {spec.name: examples.value(spec) for spec in specs}


def _check_dims(specs: Sequence[ValueSpec], dims: Mapping[str, int]) -> None:
    shapes = [(spec.element or spec).shape or () for spec in specs]
    known = dict.fromkeys(size for shape in shapes for size in shape if isinstance(size, str))
    unnamed = [
        f"{spec.name}:{axis}"
        for spec, shape in zip(specs, shapes, strict=True)
        for axis, size in enumerate(shape)
        if size is None
    ]
    for name, size in dims.items():
        if name not in known and name not in unnamed:
            raise InputError(
                f"unknown dimension {name!r}; the open ones are {listing([*known, *unnamed])}"
            )
        if not isinstance(size, int | np.integer) or size < 0:
            raise InputError(f"dimension {name!r} must be a size of 0 or more, but got {size!r}")


class _Examples:
    """Makes one model's example inputs, with sizes that agree among them."""

    def __init__(
        self, catalog: Catalog, specs: Sequence[ValueSpec], dims: Mapping[str, int]
    ) -> None:
        self._sizes = dict(dims)
        self._room = _MAX_CHOSEN_ELEMENTS if dims else _MAX_ELEMENTS
        self._random = np.random.default_rng(0)
        self._table_sizes = _table_sizes(catalog.graph)
        self._head_widths = _head_widths(catalog)
        self._past, self._tokens = 0, _TOKENS
        # A mask covers the cached tokens and the new ones, so those are sized first.
        others = [spec for spec in specs if not _is_named(spec, "mask")]
        for spec, shape in reversed([(spec, self._shape(spec)) for spec in others]):
            self._note_length(spec, shape)

    def value(self, spec: ValueSpec) -> Any:
        if spec.kind == "tensor":
            return self._tensor(spec, self._shape(spec))
        element = spec.element or ValueSpec(spec.name)
        if spec.kind == "map":
            key = "example" if spec.dtype == dtypes.STRING else 1
            return {key: self.value(replace(element, shape=()))}
        return [self.value(element)] if spec.kind == "sequence" else self.value(element)

    def _note_length(self, spec: ValueSpec, shape: tuple[int, ...]) -> None:
        if _CACHE.search(spec.name) and len(shape) >= 3:
            self._past = shape[-2]
        elif len(shape) == 2 and spec.dtype is not None and dtypes.is_integer(spec.dtype):
            self._tokens = shape[1]

    def _shape(self, spec: ValueSpec) -> tuple[int, ...]:
        shape = []
        for axis, size in enumerate((None,) if spec.shape is None else spec.shape):
            if not isinstance(size, int):
                name = size or f"{spec.name}:{axis}"
                size = self._sizes.setdefault(name, self._guess_size(spec, axis, size or ""))
            shape.append(size)
        return tuple(shape)

    def _guess_size(self, spec: ValueSpec, axis: int, name: str) -> int:
        if axis == 3 and spec.name in self._head_widths:
            return self._head_widths[spec.name]
        for pattern, size in _SIZES_BY_DIMENSION_NAME.items():
            if re.search(pattern, name, re.IGNORECASE):
                return size
        rank = len(spec.shape or ())
        if axis == 0 and not re.search("seq|len|time", name, re.IGNORECASE):
            return 1
        if _is_named(spec, "mask"):
            return self._tokens + self._past * (axis == rank - 1)
        if _CACHE.search(spec.name) and "enc" not in name:
            return 0
        if _is_state(spec) and not name:
            return 1
        if spec.dtype is None or not dtypes.is_float(spec.dtype):
            return _IMAGE_SIDE if rank == 4 else _TOKENS
        return _guess_signal_size(spec, axis, name)

    def _tensor(self, spec: ValueSpec, shape: tuple[int, ...]) -> Array:
        self._room -= math.prod(size or 1 for size in shape)
        if self._room < 0 or len(shape) > MAX_RANK:
            raise InputError(f"an example of input {spec.name!r} is too large: {list(shape)}")
        dtype = dtypes.FLOAT32 if spec.dtype is None else spec.dtype
        if dtype == dtypes.STRING:
            return np.full(shape, "example", object)
        if dtype == dtypes.BOOL or _is_named(spec, "mask"):
            contents: Any = not _is_named(spec, "cache|padding")
        elif dtypes.is_integer(dtype):
            contents = self._integers(spec, shape)
        elif _is_named(spec, "scale|speed|temperature|penalty"):
            contents = 1
        elif _is_state(spec):
            contents = 0
        else:
            contents = self._random.integers(1, 100, shape, np.uint8) / np.float32(100)
        return np.broadcast_to(contents, shape).astype(dtype)

    def _integers(self, spec: ValueSpec, shape: tuple[int, ...]) -> Any:
        if _is_named(spec, "type_id|segment"):
            return 0
        if _is_named(spec, "position") and shape:
            return self._past + np.arange(shape[-1])
        if _is_named(spec, r"^sr$|sampl\w*_?rate"):
            return _SAMPLE_RATE
        if _is_named(spec, "len(gth)?s?$"):
            return self._tokens
        limit = self._table_sizes.get(spec.name, _MAX_ID)
        if len(shape) < 2 or limit < 2:
            return min(1, limit - 1)
        return self._random.integers(1, min(limit, _MAX_ID), shape)


def _guess_signal_size(spec: ValueSpec, axis: int, name: str) -> int:
    """An open axis of a float tensor, other than the batch."""
    shape = spec.shape or ()
    if len(shape) == 4:
        return 3 if axis == 1 and shape[3] not in (1, 3) else _IMAGE_SIDE
    if axis == len(shape) - 1:
        if _is_named(spec, "input_features"):
            return 3000
        if _is_named(spec, "input_values|audio|wav"):
            return _SAMPLE_RATE
        if not name:
            return 512
    return _TOKENS


def _is_named(spec: ValueSpec, pattern: str) -> bool:
    return re.search(pattern, spec.name, re.IGNORECASE) is not None


def _is_state(spec: ValueSpec) -> bool:
    return _is_named(spec, r"(?<!hidden_)state|^(initial_)?[hc]0?$")


def _table_sizes(graph: Graph) -> dict[str, int]:
    """The size of the smallest constant table that each value indexes."""
    sizes: dict[str, int] = {}
    for node in graph.nodes:
        if node.op_type == "Gather" and not node.attributes.get("axis"):
            table, indices = node.operands
            if table.constant is not None and table.constant.ndim:
                sizes[indices.name] = min(len(table.constant), sizes.get(indices.name, _MAX_ID))
    return sizes


def _head_widths(catalog: Catalog) -> dict[str, int]:
    """The last size of each cache of GroupQueryAttention, which its exporter leaves open."""
    widths: dict[str, int] = {}
    for node in catalog.graph.nodes:
        if node.op_type == "GroupQueryAttention" and len(node.outputs) > 1:
            match catalog.type_of(node.outputs[1]):
                case TensorType(shape=(_, _, _, int(width))):
                    widths |= {past.name: width for past in node.inputs[3:5] if past}
    return widths
