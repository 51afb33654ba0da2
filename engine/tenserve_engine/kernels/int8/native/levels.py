"""Conversions between traced vectors of float32 and of uint8 levels."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Self

from tenserve_engine.device.jit.dots import INT8, INT16, reinterpreted, x86_intrinsic
from tenserve_engine.device.jit.maths import ROUNDER
from tenserve_engine.device.jit.tracing import (
    FLOAT,
    INT32,
    Term,
    at_least,
    at_most,
    call,
    shaped,
    shuffle,
    splat,
    where,
)
from tenserve_engine.device.jit.vectors import Span, spans
from tenserve_engine.device.target import LANES

# By the number of int32 lanes, as in `dots`.
_PACKSSDW = {16: ("avx512bw", "avx512.packssdw.512"), 8: ("avx2", "avx2.packssdw")}
_PACKUSWB = {16: ("avx512bw", "avx512.packuswb.512"), 8: ("avx2", "avx2.packuswb")}
_CVTPS2DQ = {16: ("avx512f", "avx512.mask.cvtps2dq.512"), 8: ("avx", "avx.cvt.ps2dq.256")}
_CURRENT_ROUNDING = 4


def byte_spans(count: Term) -> Iterator[Span]:
    """Like `spans`, for a run of bytes: four vectors of their floats fill one vector of them."""
    return spans(count, 4, 2)


def as_float(whole: Term) -> Term:
    return whole.converted("sitofp", FLOAT)


def centered(levels: Term, zero_point: Term) -> Term:
    """uint8 levels less their zero point, as floats."""
    return as_float(levels.converted("zext", INT32) - zero_point.converted("trunc", INT32))


def larger(a: Term, b: Term) -> Term:
    """Of two vectors of uint8, lane by lane."""
    return call(f"llvm.umax.v{a.lanes}i8", a.value.type, a.value, b.value)


class TracedLevels(NamedTuple):
    """`Levels`, as int64 terms."""

    zero_point: Term
    low: Term
    high: Term

    @classmethod
    def of(cls, job: Any) -> Self:
        return cls(job.zero_point, job.lowest, job.highest)

    def nearest(self, steps: Term) -> Term:
        """As `Levels.nearest`. NaN becomes the lowest level."""
        low, high = (as_float(bound - self.zero_point) for bound in (self.low, self.high))
        if x86_intrinsic(_PACKSSDW, LANES):
            # NaN and what is too negative convert to the least int32, and packing saturates.
            levels = _packed(at_most(steps, high), self.zero_point.converted("trunc", INT16))
            return larger(levels, splat(self.low.converted("trunc", INT8), levels.lanes))
        rounded = at_most(where(steps > low, steps, low), high) + ROUNDER
        low_bytes = rounded.bits_as(INT32).converted("trunc", INT8)
        return low_bytes + self.zero_point.converted("trunc", INT8)

    def rounded(self, steps: Term, zero_point: Term) -> Term:
        """`centered(self.nearest(steps), zero_point)` for finite steps, without leaving float32."""
        low, high = (as_float(bound - self.zero_point) for bound in (self.low, self.high))
        shifted = at_most(at_least(steps, low), high) + ROUNDER
        return shifted - (as_float(zero_point - self.zero_point) + ROUNDER)


class TracedAddition:
    """The `Addition` in a job's `RoundingFields`, which are read once, before any loop."""

    def __init__(self, job: Any) -> None:
        self.first_zero, self._second_zero = job.first_zero, job.second_zero
        self._ratios = job.first_ratio, job.second_ratio
        self._levels = TracedLevels(job.total_zero, job.total_lowest, job.total_highest)

    def __call__(self, first_centered: Term, second: Term) -> Term:
        second_centered = centered(second, self._second_zero)
        steps = first_centered * self._ratios[0] + second_centered * self._ratios[1]
        return self._levels.nearest(steps)


def _packed(steps: Term, zero_point: Term) -> Term:
    """Round up to four vectors, add the zero point, and saturate to uint8, on AVX2 or AVX-512."""
    to_int16, to_uint8 = (x86_intrinsic(table, LANES) or "" for table in (_PACKSSDW, _PACKUSWB))
    firsts = range(0, steps.lanes, LANES)
    vectors = [_to_int32(shuffle(steps, list(range(at, at + LANES)))) for at in firsts]
    vectors *= 4 // len(vectors)
    halves, offset = shaped(INT16, 2 * LANES), splat(zero_point, 2 * LANES)
    pairs = (call(to_int16, halves, a.value, b.value) for a, b in (vectors[:2], vectors[2:]))
    shifted = [call(f"llvm.sadd.sat.v{2 * LANES}i16", halves, p.value, offset.value) for p in pairs]
    packed = call(to_uint8, shaped(INT8, 4 * LANES), *(pair.value for pair in shifted))
    # Packing works within each 128 bits, and so leaves a word of every vector in each.
    order = [4 * part + vector for vector in range(len(firsts)) for part in range(LANES // 4)]
    return reinterpreted(shuffle(reinterpreted(packed, INT32), order), INT8)


def _to_int32(vector: Term) -> Term:
    name, result = x86_intrinsic(_CVTPS2DQ, LANES) or "", shaped(INT32, LANES)
    if LANES == 8:
        return call(name, result, vector.value)
    return call(name, result, vector.value, result(None), INT16(-1), INT32(_CURRENT_ROUNDING))
