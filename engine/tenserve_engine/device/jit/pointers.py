"""Raw pointers in numba code. The classes only annotate; `NUMBA_TYPES` gives their meaning."""

import operator
from collections.abc import Callable
from typing import Any, Generic, Protocol, Self, TypeAlias, TypeVar

from numba import types
from numba.extending import intrinsic, lower_builtin, type_callable

from tenserve_engine.device.routine import Region

_Item = TypeVar("_Item")


class Pointer(Protocol, Generic[_Item]):
    def __add__(self, elements: int | Region) -> Self: ...
    def __getitem__(self, index: int) -> _Item: ...
    def __setitem__(self, index: int, item: _Item) -> None: ...


class Int32s(Pointer[int], Protocol): ...


class Doubles(Pointer[float], Protocol): ...


class Int16s(Pointer[int], Protocol): ...


class Bytes(Pointer[int], Protocol): ...


Floats: TypeAlias = Pointer[float]
Ints: TypeAlias = Pointer[int]
Table: TypeAlias = Pointer[Floats]

NUMBA_TYPES: dict[Any, Any] = {
    int: types.int64,
    Region: types.int64,
    float: types.float32,
    Floats: types.CPointer(types.float32),
    Ints: types.CPointer(types.int64),
    Doubles: types.CPointer(types.float64),
    Int32s: types.CPointer(types.int32),
    Int16s: types.CPointer(types.int16),
    Bytes: types.CPointer(types.uint8),
    Table: types.CPointer(types.CPointer(types.float32)),
}


def _reinterpreter(annotation: Any) -> Any:
    """A cast to `annotation` from any pointer or address."""
    target = NUMBA_TYPES[annotation]

    def declare(_: Any, source: Any) -> Any:
        def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
            if isinstance(source, types.Integer):
                return builder.inttoptr(values[0], context.get_value_type(target))
            convert = builder.ptrtoint if annotation is int else builder.bitcast
            return convert(values[0], context.get_value_type(target))

        return target(types.unliteral(source)), emit

    return intrinsic(declare)


as_floats: Callable[[Any], Floats] = _reinterpreter(Floats)
as_doubles: Callable[[Any], Doubles] = _reinterpreter(Doubles)
as_ints: Callable[[Any], Ints] = _reinterpreter(Ints)
as_int32s: Callable[[Any], Int32s] = _reinterpreter(Int32s)
as_bytes: Callable[[Any], Bytes] = _reinterpreter(Bytes)
as_table: Callable[[Any], Table] = _reinterpreter(Table)
address_of: Callable[[Any], int] = _reinterpreter(int)


def _declare_offset_if_given(_: Any, pointer: Any, elements: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        is_null = builder.icmp_unsigned("==", values[0], values[0].type(None))
        return builder.select(is_null, values[0], builder.gep(values[0], [values[1]]))

    return pointer(pointer, types.int64), emit


offset_if_given: Callable[[Any, int], Any] = intrinsic(_declare_offset_if_given)


def _type_of_sum(pointer: Any, elements: Any) -> Any:
    fits = isinstance(pointer, types.CPointer) and isinstance(elements, types.Integer)
    return pointer if fits else None


def _emit_sum(_: Any, builder: Any, __: Any, values: Any) -> Any:
    return builder.gep(values[0], [values[1]])


type_callable(operator.add)(lambda _: _type_of_sum)
lower_builtin(operator.add, types.CPointer, types.Integer)(_emit_sum)
