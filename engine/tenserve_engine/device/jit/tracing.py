"""Vector code written in Python.

numba's vectoriser cannot keep a tile of sums in registers. A `@traced` function runs once, while
its caller is compiled, on `Term`s that emit LLVM instructions. Its Python loops are unrolled and
its Python conditions are decided then; `loop` and `when` emit ones that remain.
"""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from tenserve_engine.device.target import LANES

FLOAT, INT32, INT64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)

_current = threading.local()


def builder() -> Any:
    return _current.builder


Operand: TypeAlias = "Term | float"


class Term:
    """A number, a vector or a pointer in the code being emitted. Scalars broadcast."""

    def __init__(self, value: Any) -> None:
        self.value = value

    @property
    def lanes(self) -> int:
        """0 for a scalar."""
        return getattr(self.value.type, "count", 0)

    def _binary(self, other: Operand, for_floats: str, for_integers: str) -> Term:
        a, b = unify(self, other)
        return Term(getattr(builder(), for_floats if _is_float(a) else for_integers)(a, b))

    def _compare(self, symbol: str, other: Operand) -> Term:
        a, b = unify(self, other)
        compare = builder().fcmp_ordered if _is_float(a) else builder().icmp_signed
        return Term(compare(symbol, a, b))

    def __add__(self, other: Operand) -> Term:
        if self.value.type.is_pointer:
            return Term(builder().gep(self.value, [term(other).value]))
        return self._binary(other, "fadd", "add")

    def __sub__(self, other: Operand) -> Term:
        return self._binary(other, "fsub", "sub")

    def __rsub__(self, other: float) -> Term:
        return term(other) - self

    def __mul__(self, other: Operand) -> Term:
        return self._binary(other, "fmul", "mul")

    __radd__ = __add__
    __rmul__ = __mul__

    def __truediv__(self, other: Operand) -> Term:
        return self._binary(other, "fdiv", "sdiv")

    def __rtruediv__(self, other: float) -> Term:
        return term(other) / self

    def __neg__(self) -> Term:
        return self * -1

    def __lshift__(self, bits: int) -> Term:
        return self._binary(bits, "", "shl")

    def __rshift__(self, bits: int) -> Term:
        return self._binary(bits, "", "ashr")

    def __and__(self, other: Operand) -> Term:
        return self._binary(other, "", "and_")

    def __or__(self, other: Operand) -> Term:
        return self._binary(other, "", "or_")

    def __xor__(self, other: Operand) -> Term:
        return self._binary(other, "", "xor")

    def __ge__(self, other: Operand) -> Term:
        return self._compare(">=", other)

    def __lt__(self, other: Operand) -> Term:
        return self._compare("<", other)

    def __gt__(self, other: Operand) -> Term:
        return self._compare(">", other)

    def equals(self, other: Operand) -> Term:
        return self._compare("==", other)

    def __bool__(self) -> bool:
        raise TypeError("a traced condition needs `when` or `where`")

    def __getitem__(self, index: Operand) -> Term:
        return Term(builder().load((self + index).value))

    def __setitem__(self, index: Operand, item: Term) -> None:
        builder().store(item.value, (self + index).value)

    @property
    def given(self) -> Term:
        """Whether a pointer is not null."""
        return Term(builder().ptrtoint(self.value, INT64)) > 0

    def bits_as(self, element: Any) -> Term:
        return Term(builder().bitcast(self.value, shaped(element, self.lanes)))

    def converted(self, instruction: str, element: Any) -> Term:
        """Apply one of LLVM's conversions, such as `sitofp` or `zext`."""
        return Term(getattr(builder(), instruction)(self.value, shaped(element, self.lanes)))


class Variable:
    """A term that changes inside emitted loops and branches. It lives in a register."""

    def __init__(self, initial: Operand) -> None:
        self._cell = cgutils.alloca_once_value(builder(), term(initial).value)

    @property
    def now(self) -> Term:
        return Term(builder().load(self._cell))

    @now.setter
    def now(self, value: Term) -> None:
        builder().store(value.value, self._cell)


def term(operand: Operand) -> Term:
    if isinstance(operand, Term):
        return operand
    return Term(INT64(int(operand)) if isinstance(operand, int) else FLOAT(operand))


def shaped(element: Any, lanes: int) -> Any:
    return ir.VectorType(element, lanes) if lanes else element


def splat(operand: Operand, lanes: int = LANES) -> Term:
    scalar = term(operand)
    if scalar.lanes or not lanes:
        return scalar
    empty = ir.Constant(shaped(scalar.value.type, lanes), ir.Undefined)
    return shuffle(Term(builder().insert_element(empty, scalar.value, INT32(0))), [0] * lanes)


def shuffle(a: Term, order: list[int], b: Term | None = None) -> Term:
    indices = ir.Constant(shaped(INT32, len(order)), order)
    return Term(builder().shuffle_vector(a.value, (a if b is None else b).value, indices))


def unify(*operands: Operand) -> list[Any]:
    """LLVM values of one type: literals take the terms' element type, and scalars broadcast."""
    terms = [operand for operand in operands if isinstance(operand, Term)] or [term(operands[0])]
    element = getattr(terms[0].value.type, "element", terms[0].value.type)
    lanes = max(known.lanes for known in terms)
    literal = float if element == FLOAT else int
    typed = (x if isinstance(x, Term) else Term(element(literal(x))) for x in operands)
    return [splat(operand, lanes).value for operand in typed]


def call(name: str, result: Any, *arguments: Any) -> Term:
    """Call an LLVM intrinsic or a C function on LLVM values."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder().module, signature, name)
    return Term(builder().call(function, arguments))


def lanewise(name: str, *operands: Operand) -> Term:
    """An LLVM intrinsic whose operands and result are floats of one shape."""
    values = unify(*operands)
    lanes = Term(values[0]).lanes
    return call(f"llvm.{name}.{f'v{lanes}' if lanes else ''}f32", values[0].type, *values)


def fma(a: Operand, b: Operand, c: Operand) -> Term:
    return lanewise("fmuladd", a, b, c)


def where(condition: Term, chosen: Operand, otherwise: Operand) -> Term:
    a, b = (splat(Term(value), condition.lanes).value for value in unify(chosen, otherwise))
    return Term(builder().select(condition.value, a, b))


def at_least(x: Term, low: Operand) -> Term:
    """One instruction, which keeps a NaN in `x` and ignores one in `low`."""
    return where(x < low, low, x)


def at_most(x: Term, high: Operand) -> Term:
    return where(x > high, high, x)


def fold(vector: Term, combine: Callable[[Term, Term], Term]) -> Term:
    """Combine a vector's lanes into one scalar."""
    while (half := vector.lanes // 2) >= 1:
        halves = (shuffle(vector, list(range(first, first + half))) for first in (0, half))
        vector = combine(*halves)
    return Term(builder().extract_element(vector.value, INT32(0)))


def when(condition: Term) -> AbstractContextManager[None]:
    branch: AbstractContextManager[None] = builder().if_then(condition.value)
    return branch


def both_ways(condition: Term) -> Iterator[bool]:
    """Emit the body of the caller's `for` twice: where the condition holds and where it fails."""
    with builder().if_else(condition.value) as branches:
        for holds, branch in zip((True, False), branches, strict=True):
            with branch:
                yield holds


def cases(selector: Term, choices: list[Any]) -> Iterator[Any]:
    """Emit the body of the caller's `for` once for each value that `selector` may have."""
    code = builder()
    after = code.append_basic_block()
    switch = code.switch(selector.value, after)
    for choice in choices:
        block = code.append_basic_block()
        switch.add_case(selector.value.type(int(choice)), block)
        code.position_at_end(block)
        yield choice
        code.branch(after)
    code.position_at_end(after)


@contextmanager
def loop(start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Term]:
    code = builder()
    index = Variable(start)
    test, body, after = (code.append_basic_block() for _ in range(3))
    code.branch(test)
    code.position_at_end(test)
    code.cbranch((index.now < stop).value, body, after)
    code.position_at_end(body)
    yield index.now
    index.now += step
    # These loops are already as unrolled as pays; LLVM's own attempts only cost time.
    module = code.module
    hints = module.add_metadata([f"loop {len(module.metadata)}"])
    rolled = module.add_metadata(["llvm.loop.unroll.disable"])
    hints.operands = (hints, rolled)
    hints.__class__ = _LoopHints
    code.branch(test).set_metadata("llvm.loop", hints)
    code.position_at_end(after)


@contextmanager
def repeated(condition: Callable[[], Term]) -> Iterator[None]:
    """Emit a body that runs once, and again for as long as the condition holds after it."""
    code = builder()
    body, after = code.append_basic_block(), code.append_basic_block()
    code.branch(body)
    code.position_at_end(body)
    yield
    code.cbranch(condition().value, body, after)
    code.position_at_end(after)


class _LoopHints(ir.MDValue):  # type: ignore[misc]
    """LLVM wants these to refer to themselves, which llvmlite's own class cannot hash."""

    __hash__ = object.__hash__
    __eq__ = object.__eq__


def traced(function: Callable[..., Term | None]) -> Callable[..., Any]:
    """Make a function of terms callable from numba. One that returns a term gives a float32."""
    signature = inspect.signature(function)
    result = types.void if signature.return_annotation in (None, "None") else types.float32

    def emit(context: Any, code: Any, call_signature: Any, values: Any) -> Any:
        _current.builder = code
        terms = [
            _Fields(kind, value)
            if isinstance(kind, types.Record)
            else Term(context.cast(code, value, kind, _canonical(kind)))
            for kind, value in zip(call_signature.args, values, strict=True)
        ]
        returned = function(*terms)
        return context.get_dummy_value() if returned is None else returned.value

    def declare(_: Any, *kinds: Any) -> Any:
        return result(*map(types.unliteral, kinds)), emit

    return intrinsic_like(function, declare)


def intrinsic_like(model: Callable[..., Any], declare: Any) -> Callable[..., Any]:
    """A numba intrinsic with the name and parameters of `model`."""
    names = ["typing_context", *inspect.signature(model).parameters]
    declare.__name__ = model.__name__
    positional = inspect.Parameter.POSITIONAL_OR_KEYWORD
    declare.__signature__ = inspect.Signature([inspect.Parameter(n, positional) for n in names])
    compiled: Callable[..., Any] = intrinsic(declare)
    return compiled


class _Fields:
    """A job, whose fields read as terms."""

    def __init__(self, record: Any, pointer: Any) -> None:
        self._record, self._pointer = record, pointer

    def __getattr__(self, name: str) -> Term:
        element = FLOAT if self._record.typeof(name) == types.float32 else INT64
        offset = self._record.offset(name)
        address = cgutils.get_record_member(builder(), self._pointer, offset, element)
        return Term(builder().load(address))


def _canonical(kind: Any) -> Any:
    if isinstance(kind, types.Integer):
        return types.int64
    return types.float32 if isinstance(kind, types.Float) else kind


def _is_float(value: Any) -> bool:
    return bool(getattr(value.type, "element", value.type) == FLOAT)
