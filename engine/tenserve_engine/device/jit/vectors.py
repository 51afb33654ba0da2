"""Vector loads and stores in traced code, and loops over runs of any length."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce

from llvmlite import ir

from tenserve_engine.device.jit.tracing import (
    INT32,
    Operand,
    Term,
    Variable,
    builder,
    call,
    fold,
    loop,
    shaped,
    splat,
    term,
    when,
    where,
)
from tenserve_engine.device.target import LANES


@dataclass(frozen=True)
class Span:
    """Adjacent elements at an offset. With a mask, those past the run's end are never touched."""

    offset: Operand = 0
    lanes: int = LANES
    mask: Term | None = None

    @classmethod
    def partial(cls, offset: Operand, count: Term) -> "Span":
        lane = Term(ir.Constant(shaped(INT32, LANES), list(range(LANES))))
        return cls(offset, LANES, lane < count.converted("trunc", INT32))

    def load(self, pointer: Term) -> Term:
        address, vector, name = self._locate(pointer)
        if self.mask is None:
            return Term(builder().load(address, align=1))
        arguments = address, INT32(1), self.mask.value, ir.Constant(vector, None)
        return call(f"llvm.masked.load.{name}", vector, *arguments)

    def store(self, pointer: Term, value: Term) -> None:
        address, _, name = self._locate(pointer)
        vector = splat(value, self.lanes).value
        if self.mask is None:
            builder().store(vector, address, align=1)
        else:
            arguments = vector, address, INT32(1), self.mask.value
            call(f"llvm.masked.store.{name}", ir.VoidType(), *arguments)

    def padded(self, value: Term, filler: float) -> Term:
        """`value`, with `filler` in the lanes that are past the end."""
        return value if self.mask is None else where(self.mask, value, filler)

    def _locate(self, pointer: Term) -> tuple[object, object, str]:
        element = pointer.value.type.pointee
        vector = shaped(element, self.lanes)
        address = builder().bitcast((pointer + self.offset).value, vector.as_pointer())
        return address, vector, f"v{self.lanes}{element.intrinsic_name}.p0"


def spans(count: Term, *vectors: int) -> Iterator[Span]:
    """Emit the body of the caller's `for` over a run: so many `vectors`, one, then a masked one."""
    done: Operand = 0
    for lanes in sorted({each * LANES for each in (*vectors, 1)}, reverse=True):
        whole = count & -lanes
        with loop(done, whole, lanes) as offset:
            yield Span(offset, lanes)
        done = whole
    with when(count > done):
        yield Span.partial(done, count - done)


class Reduction:
    """Combines what a `spans` loop yields, in an order that depends only on the run's length."""

    def __init__(
        self, identity: float, combine: Callable[[Term, Term], Term], vectors: int
    ) -> None:
        self._identity, self._combine = identity, combine
        self._partial = {n: Variable(splat(identity, n)) for n in (vectors * LANES, LANES)}

    def include(self, span: Span, value: Term) -> None:
        partial = self._partial[span.lanes]
        partial.now = self._combine(partial.now, span.padded(value, self._identity))

    def result(self) -> Term:
        return reduce(self._combine, (fold(p.now, self._combine) for p in self._partial.values()))


def prefetch(pointer: Term, offset: Operand = 0, *, level: int = 2) -> None:
    """Start bringing a line into the L2 cache, or the L1. Any address is safe."""
    address = builder().bitcast((pointer + term(offset)).value, ir.IntType(8).as_pointer())
    call("llvm.prefetch.p0", ir.VoidType(), address, INT32(0), INT32(4 - level), INT32(1))
