"""Four-way dot products of bytes, on traced vectors of int32 words.

Each function adds to every lane of `total` the four products of that lane's bytes. It emits the
instruction that it is named for if the target has it at that width, and spells it out if not, so
code written for one CPU can be tested on any other.
"""

from llvmlite import ir

from tenserve_engine.device.jit.tracing import INT32, Term, builder, call, shaped, splat
from tenserve_engine.device.target import TARGET

INT8, INT16 = ir.IntType(8), ir.IntType(16)

# By the number of int32 lanes: the feature that an instruction needs, and its intrinsic.
_VPDPBUSD = {
    16: ("avx512vnni", "avx512.vpdpbusd.512"),
    8: ("avxvnni", "avx512.vpdpbusd.256"),
}
_PMADDUBSW = {
    16: ("avx512bw", "avx512.pmaddubs.w.512"),
    8: ("avx2", "avx2.pmadd.ub.sw"),
    4: ("ssse3", "ssse3.pmadd.ub.sw.128"),
}
_PMADDWD = {
    16: ("avx512bw", "avx512.pmaddw.d.512"),
    8: ("avx2", "avx2.pmadd.wd"),
    4: ("sse2", "sse2.pmadd.wd"),
}


def reinterpreted(vector: Term, element: ir.IntType) -> Term:
    """The same bits as a vector of narrower or wider integers."""
    lanes = vector.lanes * vector.value.type.element.width // element.width
    return Term(builder().bitcast(vector.value, shaped(element, lanes)))


def x86_intrinsic(table: dict[int, tuple[str, str]], lanes: int) -> str | None:
    """The name that a table gives for this many lanes, if the target has its feature."""
    feature, name = table.get(lanes, ("", ""))
    return f"llvm.x86.{name}" if TARGET.has(feature) else None


def unsigned_dot(total: Term, unsigned: Term, signed: Term) -> Term:
    """VNNI's `vpdpbusd`: uint8 times int8, exactly."""
    if name := x86_intrinsic(_VPDPBUSD, total.lanes):
        return call(name, total.value.type, total.value, unsigned.value, signed.value)
    return _spelled_dot(total, _unsigned_halves(unsigned), _signed_halves(signed))


def signed_dot(total: Term, a: Term, b: Term) -> Term:
    """Arm's `sdot`: int8 times int8, exactly."""
    if TARGET.has("dotprod") and total.lanes == 4:
        operands = (reinterpreted(x, INT8).value for x in (a, b))
        return call("llvm.aarch64.neon.sdot.v4i32.v16i8", total.value.type, total.value, *operands)
    return _spelled_dot(total, _signed_halves(a), _signed_halves(b))


def saturating_dot(total: Term, unsigned: Term, signed: Term) -> Term:
    """`vpmaddubsw` and then `vpmaddwd`: uint8 times int8, with each pair's sum clamped to int16.

    It is exact where no unsigned byte is above 128, or no pair of signed ones sums beyond ±128.
    """
    return total + widened_pairs(saturating_pairs(unsigned, signed))


def saturating_pairs(unsigned: Term, signed: Term) -> Term:
    """`vpmaddubsw` alone, which gives two int16 for each lane."""
    halves = shaped(INT16, 2 * unsigned.lanes)
    if name := x86_intrinsic(_PMADDUBSW, unsigned.lanes):
        return call(name, halves, *(reinterpreted(x, INT8).value for x in (unsigned, signed)))
    even, odd = map(Term.__mul__, _unsigned_halves(unsigned), _signed_halves(signed))
    return call(f"llvm.sadd.sat.v{halves.count}i16", halves, even.value, odd.value)


def widened_pairs(pairs: Term) -> Term:
    """The int32 sum of each two neighbouring int16."""
    return _pair_sums(pairs, splat(Term(INT16(1)), pairs.lanes))


def _unsigned_halves(words: Term) -> tuple[Term, Term]:
    """The even and the odd bytes, each widened to int16."""
    halves = reinterpreted(words, INT16)
    return halves & 255, (halves >> 8) & 255


def _signed_halves(words: Term) -> tuple[Term, Term]:
    halves = reinterpreted(words, INT16)
    return (halves << 8) >> 8, halves >> 8


def _spelled_dot(total: Term, a: tuple[Term, Term], b: tuple[Term, Term]) -> Term:
    return total + (_pair_sums(a[0], b[0]) + _pair_sums(a[1], b[1]))


def _pair_sums(a: Term, b: Term) -> Term:
    """`vpmaddwd`, for int16 whose products each fit in int16."""
    if name := x86_intrinsic(_PMADDWD, a.lanes // 2):
        return call(name, shaped(INT32, a.lanes // 2), a.value, b.value)
    products = reinterpreted(a * b, INT32)
    return ((products << 16) >> 16) + (products >> 16)
