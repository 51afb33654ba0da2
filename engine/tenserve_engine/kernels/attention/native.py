"""Scaled dot-product attention, a block of queries at a time, so that scores stay in the cache."""

import math

from tenserve_engine.device.jit import maths
from tenserve_engine.device.jit.compiler import implements, inlined
from tenserve_engine.device.jit.pointers import Floats, Ints, address_of, as_table, offset_if_given
from tenserve_engine.device.jit.tracing import Term, Variable, both_ways, traced, where
from tenserve_engine.device.jit.vectors import Span
from tenserve_engine.device.target import LANES, PANEL, TILE_ROWS
from tenserve_engine.kernels.attention.job import (
    ATTEND,
    LEAST_TASK_QUERIES,
    MOST_BLOCK_QUERIES,
    SCORE_PADDING,
    AttentionJob,
)
from tenserve_engine.kernels.elementwise.native.copies import fill, gather
from tenserve_engine.kernels.gemm.native.product import multiply_plainly
from tenserve_engine.kernels.normalization.native import largest_of, scale_row, stored, total_of
from tenserve_engine.kernels.partition import CACHED_ELEMENTS

# Where each operand's strides start: batch, head, row, and for keys and values the depth.
_QUERY, _KEY, _VALUE, _MASK = 0, 4, 8, 12
# With fewer queries than this, packing keys and values costs more than it saves.
_FEW_QUERIES = 3
# The values of this many keys stay in the L1 cache without being packed.
_FEW_KEYS = 32
# The columns of `sequences`, which has a line for each token.
_START, _STOP, _PAIRS, _FIELDS = range(4)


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


@inlined
def _task_boundary(sequences: Ints, token: int, tokens: int) -> int:
    """Where a packed task starts: at `token`, or at an end of its sequence that is near."""
    if token >= tokens:
        return tokens
    start, stop = sequences[_FIELDS * token + _START], sequences[_FIELDS * token + _STOP]
    if min(token - start, stop - token) >= LEAST_TASK_QUERIES:
        return token
    return start if token - start <= stop - token else stop


@inlined
def _block_queries(queries: int, keys: int) -> int:
    """The size of even blocks whose scores stay in the cache."""
    most = min(max(CACHED_ELEMENTS // keys, MOST_BLOCK_QUERIES // 2), MOST_BLOCK_QUERIES)
    tiles = TILE_ROWS * ((queries + most - 1) // most)
    return (queries + tiles - 1) // tiles * TILE_ROWS


@inlined
def _attend_range(
    job: AttentionJob,
    scratch: Floats,
    strides: Ints,
    start: int,
    stop: int,
    few: bool,
    keys: int,
    query: Floats,
    key: Floats,
    value: Floats,
    mask: Floats,
    mask_stride: int,
    out: Floats,
) -> None:
    """Some queries of one head of one sequence. Each pointer is at the sequence's first token."""
    key_step, key_depth_step = strides[_KEY + 2], strides[_KEY + 3]
    value_step, value_depth_step = strides[_VALUE + 2], strides[_VALUE + 3]
    out_stride = job.heads * job.value_depth
    packed_keys, packed_values = scratch + job.packed_keys, scratch + job.packed_values
    scores, score_stride = scratch + job.scores, (keys + PANEL - 1) // PANEL * PANEL | SCORE_PADDING
    table, totals = as_table(scratch + job.table), scratch + job.totals

    # A panel's spare columns keep whatever they held, since no sum of theirs is ever read.
    keys_in_place = few and key_depth_step == 1
    values_in_place = (
        (few or keys <= _FEW_KEYS) and value_depth_step == 1 and job.value_depth % LANES == 0
    )
    for column in range(0, 0 if keys_in_place else keys, PANEL):
        panel, count = packed_keys + column * job.depth, min(PANEL, keys - column)
        gather(job.depth, count, key + column * key_step, key_depth_step, key_step, panel, PANEL)
    for column in range(0, 0 if values_in_place else job.value_depth, PANEL):
        panel, count = packed_values + column * keys, min(PANEL, job.value_depth - column)
        source = value + column * value_depth_step
        gather(keys, count, source, value_step, value_depth_step, panel, PANEL)

    block_queries = _block_queries(stop - start, keys)
    for first in range(start, stop, max(block_queries, 1)):
        rows = min(block_queries, stop - first)
        seen = min(keys, first + rows + job.causal_offset)
        for row in range(rows):
            table[row] = query + (first + row) * strides[_QUERY + 2]
            for index in range(seen if keys_in_place else 0):
                scores[row * score_stride + index] = _dot(
                    table[row], key + index * key_step, job.depth
                )
        for column in range(0, 0 if keys_in_place else seen, PANEL):
            panel = packed_keys + column * job.depth
            multiply_plainly(
                rows, min(PANEL, (seen - column + LANES - 1) // LANES * LANES), table, 0,
                job.depth, panel, PANEL, panel + PANEL * job.depth, scores + column, score_stride,
            )  # fmt: skip
        for row in range(rows):
            line = table[row] = scores + row * score_stride
            count = min(seen, first + row + 1 + job.causal_offset)
            row_mask = offset_if_given(mask, (first + row) * mask_stride)
            totals[row] = _weigh(line, count, job.scale, row_mask, job.mask_threshold)
            if job.zero_undefined and math.isnan(totals[row]):
                count, totals[row] = 0, 1.0
            if count < seen:
                fill(line + count, seen - count, 0.0)
        block = out + first * out_stride
        for column in range(0, job.value_depth, PANEL):
            panel = value + column if values_in_place else packed_values + column * keys
            multiply_plainly(
                rows, min(PANEL, job.value_depth - column), table, 0, seen,
                panel, value_step if values_in_place else PANEL, panel + PANEL * keys,
                block + column, out_stride,
            )  # fmt: skip
        for row in range(rows):
            scale_row(block + row * out_stride, job.value_depth, 1 / totals[row])


@implements(ATTEND)
def attend(
    job: AttentionJob,
    task: int,
    scratch: Floats,
    strides: Ints,
    sequences: Ints,
    queries: Floats,
    keys: Floats,
    values: Floats,
    mask: Floats,
    out: Floats,
) -> None:
    """`out` is [batch, query, head, depth], the order that the next product wants.

    A query's sums run in one order, whether its sequence is alone or packed, and however it is cut.
    """
    parts = (job.queries + job.task_queries - 1) // job.task_queries
    item, head = task // parts // job.heads, task // parts % job.heads
    key_head, out_stride = head // job.heads_per_key, job.heads * job.value_depth
    query = queries + item * strides[_QUERY] + head * strides[_QUERY + 1]
    key = keys + item * strides[_KEY] + key_head * strides[_KEY + 1]
    value = values + item * strides[_VALUE] + key_head * strides[_VALUE + 1]
    head_mask = offset_if_given(mask, item * strides[_MASK] + head * strides[_MASK + 1])
    head_out = out + item * job.queries * out_stride + head * job.value_depth

    start = task % parts * job.task_queries
    stop, is_packed = min(start + job.task_queries, job.queries), address_of(sequences) != 0
    if is_packed:
        start = _task_boundary(sequences, start, job.queries)
        stop = _task_boundary(sequences, stop, job.queries)
    while start < stop:
        origin, query_count, key_count = 0, job.queries, job.keys
        mask_start, mask_stride = 0, strides[_MASK + 2]
        if is_packed:
            origin = mask_start = sequences[_FIELDS * start + _START]
            query_count = key_count = sequences[_FIELDS * start + _STOP] - origin
            if job.mask_by_pair:
                mask_start, mask_stride = sequences[_FIELDS * origin + _PAIRS], key_count
        end = min(stop, origin + query_count)
        _attend_range(
            job, scratch, strides, start - origin, end - origin,
            query_count < _FEW_QUERIES, key_count,
            query + origin * strides[_QUERY + 2],
            key + origin * strides[_KEY + 2],
            value + origin * strides[_VALUE + 2],
            offset_if_given(head_mask, mask_start), mask_stride,
            head_out + origin * out_stride,
        )  # fmt: skip
        start = end
