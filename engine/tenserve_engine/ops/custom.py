"""Operators that a user writes in Python. Nothing is assumed of them."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np

from tenserve_engine.errors import EngineError, OperatorError
from tenserve_engine.ir import DType, Node, TensorType, ValueType, dtypes
from tenserve_engine.ops.registry import Body, Operator
from tenserve_engine.ops.site import Site, Unknown


class CustomOperator(Operator):
    """It counts as random and has no rule for rows, so it is never folded, shared or batched."""

    @classmethod
    def of(cls, domain: str, name: str, function: Callable[..., Any]) -> Self:
        return cls(name, function, domain, since=0, types=_declared_types, random=True)

    @cached_property
    def attribute_parameters(self) -> dict[str, inspect.Parameter]:
        return {}

    def check_call(self, node: Node) -> None:
        try:
            signature = inspect.signature(self.function)
        except ValueError:  # A function written in C may have none.
            return
        try:
            signature.bind(*node.inputs, **node.attributes)
        except TypeError as error:
            raise OperatorError(
                f"its custom function cannot take {len(node.inputs)} inputs and "
                f"the attributes {sorted(node.attributes)}: {error}"
            ) from error

    def bind(self, node: Node, bodies: Mapping[str, Body] | None = None) -> Callable[..., Any]:
        function, keywords = self.function, {**node.attributes, **(bodies or {})}
        declared = _declared_dtypes(node)

        def call(*inputs: Any) -> tuple[Any, ...]:
            try:
                results = function(*map(_read_only, inputs), **keywords)
            except (EngineError, MemoryError):
                raise
            except Exception as error:
                raise OperatorError(f"its custom function raised {error!r}") from error
            return _checked_results(results, declared)

        return call


def _declared_dtypes(node: Node) -> list[DType | None]:
    return [value.dtype for value in (node.origins[0] if node.origins else node).outputs]


def _declared_types(site: Site) -> list[ValueType | None]:
    """The file's element types can be believed here, since every result is held to them."""
    if site.node.subgraphs:
        raise Unknown
    return [None if dtype is None else TensorType(dtype) for dtype in _declared_dtypes(site.node)]


def _read_only(value: Any) -> Any:
    if isinstance(value, list):
        return [_read_only(item) for item in value]
    if isinstance(value, np.ndarray):
        value = value.view()
        value.flags.writeable = False
    return value


def _checked_results(results: Any, declared: Sequence[DType | None]) -> tuple[Any, ...]:
    several = isinstance(results, tuple) or (isinstance(results, list) and len(declared) > 1)
    results = results if several else (results,)
    if len(results) < len(declared):
        raise OperatorError(
            f"it has {len(declared)} outputs, but its custom function returned {len(results)}"
        )
    return tuple(map(_checked, results, declared))


def _checked(result: Any, declared: DType | None = None) -> Any:
    """A copy of the result, since the function may keep and change its own."""
    if declared is None and isinstance(result, list):
        return [_checked(item) for item in result]
    if declared is None and isinstance(result, dict):
        return dict(result)
    if not isinstance(result, np.ndarray | np.generic):
        raise OperatorError(f"its custom function returned {type(result).__name__}, not an array")
    array = np.array(result, object if result.dtype.kind in "UT" else None)
    try:
        dtypes.to_code(array.dtype)
    except KeyError:
        raise OperatorError(f"its custom function returned an array of {array.dtype}") from None
    if array.dtype == dtypes.STRING and not all(isinstance(item, str) for item in array.flat):
        raise OperatorError("its custom function returned objects that are not strings")
    if declared is not None and array.dtype != declared:
        raise OperatorError(
            f"its custom function returned {dtypes.name_of(array.dtype)}, "
            f"but the model declares {dtypes.name_of(declared)}"
        )
    return array
