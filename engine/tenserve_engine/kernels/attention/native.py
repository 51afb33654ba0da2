"""Scaled dot-product attention, a block of queries at a time, so that scores stay in the cache."""

import math

from tenserve_engine.device.jit import maths
from tenserve_engine.device.jit.compiler import implements
from tenserve_engine.device.jit.pointers import Floats, Ints, as_table, offset_if_given
from tenserve_engine.device.jit.tracing import Term, Variable, both_ways, traced, where
from tenserve_engine.device.jit.vectors import Span
from tenserve_engine.device.target import LANES, PANEL
from tenserve_engine.kernels.attention.job import ATTEND, AttentionJob
from tenserve_engine.kernels.elementwise.native.copies import fill
from tenserve_engine.kernels.gemm.native.product import multiply_plainly, pack_panel
from tenserve_engine.kernels.normalization.native import largest_of, scale_row, stored, total_of

# Where each operand's strides start: batch, head, row, and for keys and values the depth.
_QUERY, _KEY, _VALUE, _MASK = 0, 4, 8, 12
# With fewer queries than this, packing keys and values costs more than it saves.
_FEW_QUERIES = 3


@traced
def _weigh(scores: Term, count: Term, scale: Term, mask: Term, threshold: Term) -> Term:
    """Turn a row of scores into weights that lack only the division by the sum it returns."""
    largest = Variable(0.0)
    for masked in both_ways(mask.given):

        def adjusted(span: Span, masked: bool = masked) -> Term:
            scaled = span.load(scores) * scale
            if masked:
                term = span.load(mask)
                scaled = where(term < threshold, term, scaled + term)
            return stored(span, scores, scaled)

        largest.now = largest_of(count, adjusted)

    def weight(span: Span) -> Term:
        return stored(span, scores, maths.exp_of_negative(span.load(scores) - largest.now))

    return total_of(count, weight)


@traced
def _dot(a: Term, b: Term, count: Term) -> Term:
    return total_of(count, lambda span: span.load(a) * span.load(b), 1)


@implements(ATTEND)
def attend(
    job: AttentionJob,
    task: int,
    scratch: Floats,
    strides: Ints,
    queries: Floats,
    keys: Floats,
    values: Floats,
    mask: Floats,
    out: Floats,
) -> None:
    """`out` is [batch, query, head, depth], the order that the next product wants."""
    parts = (job.queries + job.task_queries - 1) // job.task_queries
    item, head = task // parts // job.heads, task // parts % job.heads
    key_head = head // job.heads_per_key
    query = queries + item * strides[_QUERY] + head * strides[_QUERY + 1]
    key = keys + item * strides[_KEY] + key_head * strides[_KEY + 1]
    value = values + item * strides[_VALUE] + key_head * strides[_VALUE + 1]
    head_mask = offset_if_given(mask, item * strides[_MASK] + head * strides[_MASK + 1])
    key_step, key_depth_step = strides[_KEY + 2], strides[_KEY + 3]
    value_step, value_depth_step = strides[_VALUE + 2], strides[_VALUE + 3]
    out_stride = job.heads * job.value_depth

    packed_keys, packed_values = scratch + job.packed_keys, scratch + job.packed_values
    scores, score_stride = scratch + job.scores, job.score_stride
    table, totals = as_table(scratch + job.table), scratch + job.totals

    few = job.queries < _FEW_QUERIES
    keys_in_place = few and key_depth_step == 1
    values_in_place = few and value_depth_step == 1 and job.value_depth % LANES == 0
    for column in range(0, 0 if keys_in_place else job.keys, PANEL):
        panel, count = packed_keys + column * job.depth, min(PANEL, job.keys - column)
        pack_panel(job.depth, count, key + column * key_step, key_depth_step, key_step, panel)
    for column in range(0, 0 if values_in_place else job.value_depth, PANEL):
        panel, count = packed_values + column * job.keys, min(PANEL, job.value_depth - column)
        source = value + column * value_depth_step
        pack_panel(job.keys, count, source, value_step, value_depth_step, panel)

    start = task % parts * job.task_queries
    stop = min(start + job.task_queries, job.queries)
    for first in range(start, stop, max(job.block_queries, 1)):
        rows = min(job.block_queries, stop - first)
        seen = min(job.keys, first + rows + job.causal_offset)
        for row in range(rows):
            table[row] = query + (first + row) * strides[_QUERY + 2]
            for index in range(seen if keys_in_place else 0):
                scores[row * score_stride + index] = _dot(
                    table[row], key + index * key_step, job.depth
                )
        for column in range(0, 0 if keys_in_place else seen, PANEL):
            panel = packed_keys + column * job.depth
            multiply_plainly(
                rows, PANEL, table, 0, job.depth, panel, PANEL, panel + PANEL * job.depth,
                scores + column, score_stride,
            )  # fmt: skip
        for row in range(rows):
            line = table[row] = scores + row * score_stride
            count = min(seen, first + row + 1 + job.causal_offset)
            row_mask = offset_if_given(head_mask, (first + row) * strides[_MASK + 2])
            totals[row] = _weigh(line, count, job.scale, row_mask, job.mask_threshold)
            if job.zero_undefined and math.isnan(totals[row]):
                count, totals[row] = 0, 1.0
            fill(line + count, seen - count, 0.0)
        block = out + (item * job.queries + first) * out_stride + head * job.value_depth
        for column in range(0, job.value_depth, PANEL):
            panel = value + column if values_in_place else packed_values + column * job.keys
            multiply_plainly(
                rows, min(PANEL, job.value_depth - column), table, 0, seen,
                panel, value_step if values_in_place else PANEL, panel + PANEL * job.keys,
                block + column, out_stride,
            )  # fmt: skip
        for row in range(rows):
            scale_row(block + row * out_stride, job.value_depth, 1 / totals[row])
