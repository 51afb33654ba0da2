"""Finds where `vpmaddubsw` could overflow, for CPUs that have no dot product.

A lane's int16 sum is at most the total of its activations times the largest weight. After a ReLU
nearly all such totals are small, so a block runs on a saturating tile, and the rest are mended.
"""

from llvmlite import ir

from tenserve_engine.device.jit.compiler import routine
from tenserve_engine.device.jit.dots import INT16, saturating_pairs
from tenserve_engine.device.jit.pointers import Int32s, Table
from tenserve_engine.device.jit.tracing import (
    INT32,
    INT64,
    Term,
    Variable,
    builder,
    call,
    cases,
    loop,
    repeated,
    shuffle,
    splat,
    term,
    traced,
    when,
    where,
)
from tenserve_engine.device.jit.vectors import spans
from tenserve_engine.kernels.int8.job import OVERFLOW_SIZE, WORDS_PER_OVERFLOW, ProductJob


def _unsafe_lanes(words: Term, size: int, safe_total: Term) -> Term:
    """A bit for each pair of bytes, set if it and its like in the group add up to too much."""
    totals = saturating_pairs(words.bits_as(INT32), splat(Term(INT32(0x01010101)), words.lanes))
    if size == 2:
        totals += shuffle(totals, [lane ^ 2 for lane in range(totals.lanes)])
    bits = builder().bitcast((totals > safe_total).value, ir.IntType(totals.lanes))
    return Term(bits).converted("zext", INT64)


@traced
def _list_groups(
    job: ProductJob, rows: Term, table: Term, group_size: Term, most: Term, overflows: Term
) -> None:
    """Stops soon after it has found more than `most`."""
    count, words = Variable(0), term(job.words)
    safe_total = term(job.safe_total).converted("trunc", INT16)
    for size in cases(group_size, [1, 2]):
        with loop(0, job.taps) as tap, loop(0, where(count.now > most, 0, rows)) as row:
            for span in spans(words):
                left = Variable(_unsafe_lanes(span.load(table[tap * rows + row]), size, safe_total))
                with when((left.now > 0) & (count.now < most + 1)), repeated(lambda: left.now > 0):  # noqa: B023
                    bit = call("llvm.cttz.i64", INT64, left.now.value, ir.IntType(1)(1)) & -2 * size
                    left.now &= Term(builder().shl(INT64(-(4**size)), bit.value))
                    count.now += 1
                    for field, value in enumerate((row, tap, (bit >> 1) + span.offset)):
                        overflows[count.now * OVERFLOW_SIZE + field] = value.converted(
                            "trunc", INT32
                        )
    overflows[0] = count.now.converted("trunc", INT32)


@routine
def list_overflows(
    job: ProductJob, rows: int, table: Table, zero_point: int, overflows: Int32s
) -> None:
    """List them for the largest size of group, up to `overflows[1]`, that leaves few enough.

    That size replaces `overflows[1]`, so later blocks do not try in vain. At 0, none will do.
    """
    size = overflows[1] if job.words % 2 == 0 else min(overflows[1], 1)
    while size:
        most = rows * job.taps * job.words // (WORDS_PER_OVERFLOW * size * size)
        overflows[0] = 0
        if 2 * size * 255 <= job.safe_total:
            break
        # Activations gather around their zero point, so a high one leaves no hope.
        if 2 * size * zero_point <= job.safe_total * 3 // 4:
            _list_groups(job, rows, table, size, most, overflows)
            if overflows[0] <= most:
                break
        size -= 1
    overflows[1] = size
