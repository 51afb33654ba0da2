"""Attention over the paged cache.

A page holds keys and values as the register tile reads its panels, so nothing is packed. Each
chunk of keys gives a summary that depends on that chunk and the query alone, and summaries are
merged in order. So a token's result has the same bits in a prompt, in a step, or on many threads.
"""

import math

from tenserve_engine.device.jit import maths
from tenserve_engine.device.jit.compiler import implements, inlined
from tenserve_engine.device.jit.pointers import Floats, Ints, address_of, as_floats, as_table
from tenserve_engine.device.jit.tracing import (
    Term,
    Variable,
    at_least,
    both_ways,
    fma,
    traced,
)
from tenserve_engine.device.jit.vectors import Span, spans
from tenserve_engine.device.target import PANEL
from tenserve_engine.kernels.attention.cached_job import (
    ATTEND_CACHED,
    CHUNK_KEYS,
    MERGE_CHUNKS,
    STORE,
    SUMMARY_HEADER,
    CachedAttentionJob,
    StoreJob,
)
from tenserve_engine.kernels.elementwise.native.copies import fill, gather
from tenserve_engine.kernels.gemm.native.product import multiply_plainly
from tenserve_engine.kernels.gemm.native.tile import multiply_floats
from tenserve_engine.kernels.normalization.native import largest_of, stored, total_of
from tenserve_engine.ops.fused.cached_attention import PAGE_TOKENS

_LARGEST, _TOTAL = 0, 1


@implements(STORE)
def store(
    job: StoreJob,
    task: int,
    scratch: Floats,
    positions: Ints,
    slots: Ints,
    page_table: Ints,
    pool: Floats,
    keys: Floats,
    values: Floats,
) -> None:
    head, token = task % job.key_heads, task // job.key_heads * job.task_tokens
    stop = min(token + job.task_tokens, job.tokens)
    while token < stop:
        number, place = positions[token] // PAGE_TOKENS, positions[token] % PAGE_TOKENS
        count = _run_length(slots, token, min(stop, token + PAGE_TOKENS - place))
        page = pool + page_table[slots[token] * job.table_stride + number] * job.page_stride
        key = keys + head * job.key_head_stride + token * job.key_token_stride
        target = page + head * job.depth * PAGE_TOKENS + place
        gather(job.depth, count, key, 1, job.key_token_stride, target, PAGE_TOKENS)
        value = values + head * job.value_head_stride + token * job.value_token_stride
        target = page + job.value_offset + (head * PAGE_TOKENS + place) * job.value_depth
        gather(count, job.value_depth, value, job.value_token_stride, 1, target, job.value_depth)
        token += count


@implements(ATTEND_CACHED)
def attend(
    job: CachedAttentionJob,
    task: int,
    scratch: Floats,
    positions: Ints,
    slots: Ints,
    page_table: Ints,
    pool: Floats,
    queries: Floats,
    sinks: Floats,
    out: Floats,
) -> None:
    """`out` is [token, head, depth] or, with several parts, [token, chunk, head, summary]."""
    part, own_task = task // (job.tasks // job.parts), task % (job.tasks // job.parts)
    head, token = own_task % job.key_heads, own_task // job.key_heads * job.task_tokens
    stop, heads = min(token + job.task_tokens, job.tokens), job.key_heads * job.group
    query_rows, stride = as_table(scratch + job.query_rows), job.summary_stride
    summaries, chunk_summaries = scratch + job.summaries, scratch + job.chunk_summaries
    while token < stop:
        count, position = _run_length(slots, token, stop), positions[token]
        pages, rows = page_table + slots[token] * job.table_stride, count * job.group
        for index in range(count):
            query = queries + (token + index) * job.query_token_stride
            for member in range(job.group):
                row, own_head = index * job.group + member, head * job.group + member
                query_rows[row] = query + own_head * job.query_head_stride
                _begin(summaries + row * stride, job.value_depth, sinks, own_head)
        first_chunk = _first_key(position, job.window) // CHUNK_KEYS + part
        last_chunk = (position + count - 1) // CHUNK_KEYS
        for chunk in range(first_chunk, last_chunk + 1, max(job.parts, 1)):
            if job.parts > 1:
                results = out + ((token * job.chunks + chunk) * heads + head * job.group) * stride
            else:
                results = chunk_summaries
            _summarize(job, scratch, pool, pages, head, chunk, position, count, results)
            for row in range(0 if job.parts > 1 else rows):
                if results[row * stride + _TOTAL] != 0:
                    _merge(summaries + row * stride, results + row * stride, job.value_depth)
        for index in range(0 if job.parts > 1 else count):
            target = out + ((token + index) * heads + head * job.group) * job.value_depth
            for member in range(job.group):
                summary = summaries + (index * job.group + member) * stride
                _finish(summary, job.value_depth, target + member * job.value_depth)
        token += count


@implements(MERGE_CHUNKS)
def merge_chunks(
    job: CachedAttentionJob,
    task: int,
    scratch: Floats,
    positions: Ints,
    chunks: Floats,
    sinks: Floats,
    out: Floats,
) -> None:
    heads, summary = job.key_heads * job.group, scratch + job.summaries
    for token in range(job.tokens):
        first = _first_key(positions[token], job.window) // CHUNK_KEYS
        for head in range(heads):
            _begin(summary, job.value_depth, sinks, head)
            for chunk in range(first, positions[token] // CHUNK_KEYS + 1):
                place = (token * job.chunks + chunk) * heads + head
                _merge(summary, chunks + place * job.summary_stride, job.value_depth)
            _finish(summary, job.value_depth, out + (token * heads + head) * job.value_depth)


@inlined
def _summarize(
    job: CachedAttentionJob,
    scratch: Floats,
    pool: Floats,
    pages: Ints,
    head: int,
    chunk: int,
    position: int,
    count: int,
    summaries: Floats,
) -> None:
    """Summarize one chunk for each query row of `count` tokens, the first at `position`."""
    rows, origin = count * job.group, chunk * CHUNK_KEYS
    start = max(origin, _first_key(position, job.window))
    stop = min(origin + CHUNK_KEYS, position + count)
    first, last = start // PAGE_TOKENS, (stop - 1) // PAGE_TOKENS
    keys = pool + head * job.depth * PAGE_TOKENS
    values = pool + job.value_offset + head * job.value_depth * PAGE_TOKENS
    query_rows, score_rows = as_table(scratch + job.query_rows), as_table(scratch + job.score_rows)
    # Scores are indexed by the key's position.
    scores, nothing = scratch + job.scores + -origin, as_floats(0)

    for number in range(first, last + 1):
        page, base = keys + pages[number] * job.page_stride, number * PAGE_TOKENS
        if number < last:
            ahead = keys + pages[number + 1] * job.page_stride
        else:
            ahead = values + pages[first] * job.page_stride
        for column in range(0, min(PAGE_TOKENS, stop - base), PANEL):
            multiply_plainly(
                rows, min(PANEL, stop - base - column), query_rows, 0, job.depth,
                page + column, PAGE_TOKENS, ahead + column * job.depth,
                scores + base + column, job.score_stride,
            )  # fmt: skip

    for index in range(count):
        low = min(max(start, _first_key(position + index, job.window)), stop)
        high = max(min(stop, position + index + 1), low)
        for row in range(index * job.group, (index + 1) * job.group):
            line = score_rows[row] = scores + row * job.score_stride
            summary = summaries + row * job.summary_stride
            fill(line + start, low - start, 0.0)
            _weigh(line + low, high - low, job.scale, job.softcap, summary)
            fill(line + high, stop - high, 0.0)

    upcoming = min((chunk + job.parts) * CHUNK_KEYS, position + count - 1) // PAGE_TOKENS
    for number in range(first, last + 1):
        low, high = max(start, number * PAGE_TOKENS), min(stop, (number + 1) * PAGE_TOKENS)
        page = values + pages[number] * job.page_stride + low % PAGE_TOKENS * job.value_depth
        if number < last:
            ahead = values + pages[number + 1] * job.page_stride
        else:
            ahead = keys + pages[upcoming] * job.page_stride
        for column in range(0, job.value_depth, PANEL):
            multiply_floats(
                rows, min(PANEL, job.value_depth - column), score_rows, 0, 1, low, high - low,
                page + column, job.value_depth, ahead + column * PAGE_TOKENS,
                summaries + SUMMARY_HEADER + column, job.summary_stride, number - first,
                nothing, nothing, -math.inf, math.inf,
            )  # fmt: skip


@inlined
def _run_length(slots: Ints, token: int, stop: int) -> int:
    """How many tokens from this one on belong to its sequence."""
    end = token + 1
    while end < stop and slots[end] == slots[token]:
        end += 1
    return end - token


@inlined
def _first_key(position: int, window: int) -> int:
    return max(position + 1 - window, 0) if window else 0


@inlined
def _begin(summary: Floats, depth: int, sinks: Floats, head: int) -> None:
    """The summary of no keys. A sink is a score with no value."""
    summary[_LARGEST], summary[_TOTAL] = -math.inf, 0.0
    if address_of(sinks):
        summary[_LARGEST], summary[_TOTAL] = sinks[head], 1.0
    fill(summary + SUMMARY_HEADER, depth, 0.0)


@traced
def _weigh(scores: Term, count: Term, scale: Term, softcap: Term, summary: Term) -> None:
    """Turn scores into weights relative to the largest, and fill in a summary's header."""
    largest = Variable(0.0)
    for is_capped in both_ways(softcap > 0.0):

        def adjusted(span: Span, is_capped: bool = is_capped) -> Term:
            scaled = span.load(scores) * scale
            capped = maths.tanh(scaled / softcap) * softcap if is_capped else scaled
            return stored(span, scores, capped)

        largest.now = largest_of(count, adjusted)

    def weight(span: Span) -> Term:
        return stored(span, scores, maths.exp_of_negative(span.load(scores) - largest.now))

    summary[_LARGEST], summary[_TOTAL] = largest.now, total_of(count, weight)


@traced
def _merge(summary: Term, other: Term, depth: Term) -> None:
    largest = at_least(summary[_LARGEST], other[_LARGEST])
    own, added = (maths.exp_of_negative(x[_LARGEST] - largest) for x in (summary, other))
    summary[_LARGEST], summary[_TOTAL] = largest, fma(other[_TOTAL], added, summary[_TOTAL] * own)
    sums, other_sums = summary + SUMMARY_HEADER, other + SUMMARY_HEADER
    for span in spans(depth):
        span.store(sums, fma(span.load(other_sums), added, span.load(sums) * own))


@traced
def _finish(summary: Term, depth: Term, out: Term) -> None:
    factor = 1.0 / summary[_TOTAL]
    for span in spans(depth):
        span.store(out, span.load(summary + SUMMARY_HEADER) * factor)
