"""Rewrites a decoder into a step that serves the tokens of many sequences at once.

The exported graph takes one sequence's past and new tokens. The step takes tokens with their
positions, in any mixture. Attention reads the engine's cache, all else that depended on lengths
is looked up by position, and the batch proof then shows that no other operator mixes tokens.
"""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from tenserve_engine import passes
from tenserve_engine.analysis.batching import prove_batching
from tenserve_engine.analysis.shapes import infer_shapes
from tenserve_engine.generation.decoder import cache_too_small
from tenserve_engine.generation.ports import KEPT_LOGITS, USES_CACHE, Ports, counter_value
from tenserve_engine.generation.rewrite.attention import CacheInputs, CacheRules
from tenserve_engine.generation.rewrite.lengths import Feed, Lengths, Unrecognised
from tenserve_engine.generation.rewrite.positions import (
    Tabulation,
    look_up_angles,
    plain_sizes,
    score_every_token,
)
from tenserve_engine.ir import Dim, Graph, Node, Shape, TensorType, Value, dims
from tenserve_engine.ir.assumptions import Assumptions
from tenserve_engine.ir.dtypes import FLOAT32, INT64
from tenserve_engine.ops import Registry
from tenserve_engine.ops.fused.cached_attention import PAGE_TOKENS
from tenserve_engine.ops.registry import NEWEST
from tenserve_engine.passes.attention import RULES as ATTENTION_FUSION
from tenserve_engine.passes.rewriter import Editor, Replacement, Rule
from tenserve_engine.storage.cache import Cache

__all__ = ["StepGraph", "Unrecognised", "step_graph"]

# Without a past, checking a mask takes the square of the context.
_LONGEST_WITHOUT_PAST = 4096
_PRODUCTS = ("MatMul", "Gemm", "FusedMatMul", "MatMulNBits", "MatMulBnb4")


class StepGraph(NamedTuple):
    """A decoder rewritten as one step, with the sizes that its cache and its sampler need."""

    graph: Graph
    """From tokens, positions, slots, the page table, the pool and the indices of the tokens to
    score, to the logits of those."""
    context: int
    vocabulary: int
    page_floats: int


def step_graph(
    graph: Graph, ports: Ports, operators: Registry, cache: Cache, context: int, cache_bytes: int
) -> StepGraph:
    """Raises `Unrecognised`, with the reason, for a decoder that cannot be rewritten."""
    if operators.replaces_built_ins:
        raise Unrecognised("custom operators replace some of the standard's")

    def rewritten(has_past: bool) -> StepGraph:
        one = _for_one_sequence(graph, ports, has_past)
        passes.keep_narrow(one.graph, operators, cache)
        longest = context if has_past else min(context, _LONGEST_WITHOUT_PAST)
        lengths = Lengths(one.graph, one.extent, one.feeds, operators, longest)
        assumptions = Assumptions([one.extent])
        try:
            with np.errstate(all="ignore"), assumptions.recording():
                step = _rewritten(one, lengths, operators, cache_bytes)
        finally:
            one.graph.unlink()
        if not lengths.bear_out(assumptions):
            raise Unrecognised("its shapes are not the same function of lengths for all lengths")
        return step

    # A merged export's branch with a past is often traced for one token. The other one will do.
    is_merged = any(counter.name == USES_CACHE for counter in ports.counters)
    if is_merged:
        with suppress(Unrecognised):
            return rewritten(has_past=True)
    return rewritten(has_past=bool(ports.presents) and not is_merged)


def _rewritten(
    one: "_OneSequence", lengths: Lengths, operators: Registry, cache_bytes: int
) -> StepGraph:
    graph, (_, count) = one.graph, one.extent.shape or ()
    passes.canonicalize(graph, operators)
    passes.apply_rules(ATTENTION_FUSION, graph, operators)
    logits, *presents = graph.outputs
    graph.outputs = [logits]
    if logits.shape and logits.shape[1:2] == (1,):
        passes.apply_rules([score_every_token], graph, operators)

    inputs = CacheInputs(
        positions=Value("positions", TensorType(INT64, (count,))),
        slots=Value("slots", TensorType(INT64, (count,))),
        page_table=Value("page_table", TensorType(INT64, (1, 1))),
        pool=Value("pool", TensorType(FLOAT32, (1, 1))),
    )
    graph.inputs += inputs
    fed_back = dict(zip(one.pasts, presents, strict=False))
    cached = CacheRules(lengths, inputs, fed_back, one.position_ids, count)
    _apply_or_give_up([*cached.rules(), plain_sizes(lengths), look_up_angles], graph, operators)
    if not cached.page_floats:
        raise Unrecognised("it has no attention of a known form")
    # Tables of positions need reach no further than the cache can.
    page_bytes = cached.page_floats * FLOAT32.itemsize
    if cache_bytes < page_bytes:
        raise cache_too_small(cache_bytes, page_bytes, PAGE_TOKENS)
    lengths.context = min(lengths.context, cache_bytes // page_bytes * PAGE_TOKENS)
    passes.canonicalize(graph, operators)
    tabulation = Tabulation(lengths, inputs.positions, [one.tokens, *one.pasts])
    _apply_or_give_up([Rule(None, tabulation)], graph, operators)

    graph.inputs = [one.tokens, *inputs]
    _require_closed(graph)
    infer_shapes(graph, operators)
    body, head = _cut_at_head(graph)
    _require_tokenwise(body, operators)
    _require_tokenwise(head, operators)
    (hidden,), (logits,) = head.inputs, head.outputs
    *leading, vocabulary = logits.shape or (None,)
    if [size for size in leading if size != 1] != [count] or not isinstance(vocabulary, int):
        raise Unrecognised("its logits are not a row of a fixed size for each token")
    scored = Value("scored", TensorType(INT64, (dims.symbol("scored"),)))
    axis = [type(size) is int for size in hidden.shape or ()].index(False)
    pick = Node("Gather", [*body.outputs, scored], [hidden], {"axis": axis}, NEWEST)
    pick.origins = head.nodes[-1].origins
    step = Graph([*body.inputs, scored], [logits], [*body.nodes, pick, *head.nodes])
    return StepGraph(step, lengths.context, vocabulary, cached.page_floats)


def _apply_or_give_up(rules: list[Rule], graph: Graph, operators: Registry) -> None:
    """Apply rules that may give up on the whole graph. The rewriter would only skip the node."""
    reasons: list[str] = []

    def apply(rule: Rule, edit: Editor) -> Replacement:
        try:
            return None if reasons else rule.apply(edit)
        except Unrecognised as cause:
            reasons.append(str(cause))
            return None

    passes.apply_rules([replace(r, apply=partial(apply, r)) for r in rules], graph, operators)
    if reasons:
        raise Unrecognised(reasons[0])


class _OneSequence(NamedTuple):
    """A copy of a decoder for one sequence, and the inputs of that copy."""

    graph: Graph
    """Its outputs are the logits, and then a present for each of `pasts` if they are in use."""
    tokens: Value
    pasts: list[Value]
    position_ids: Value
    extent: Value
    feeds: dict[Value, Feed]


def _for_one_sequence(source: Graph, ports: Ports, has_past: bool) -> _OneSequence:
    """A copy of the graph whose inputs have the shapes of one sequence."""
    past, count = dims.symbol("past") if has_past else 0, dims.symbol("tokens")
    outputs = [ports.logits, *(ports.presents.values() if has_past else ())]
    graph = source.extract([ports.tokens, *ports.counters, *ports.presents], outputs)
    tokens, *others = graph.inputs
    counters, pasts = others[: len(ports.counters)], others[len(ports.counters) :]
    tokens.type = TensorType(tokens.dtype, (1, count))
    for value, sizes in zip(pasts, ports.past_shapes.values(), strict=True):
        value.type = TensorType(value.dtype, tuple(past if n is None else n for n in sizes))

    # Coming first, this input is where all shape arithmetic will read both lengths from.
    extent = Value("extent", TensorType(INT64, (past, count)))
    position_ids = Value("position_ids", TensorType(INT64, (1, count)))
    feeds: dict[Value, Feed] = {}
    for value in *counters, position_ids:
        if value.name in (USES_CACHE, *KEPT_LOGITS):
            fixed = Value.of(counter_value(value, int(has_past), 1))
            value.type, value.constant = fixed.type, fixed.constant
            continue
        value.type = TensorType(value.dtype, _counter_shape(value, past, count))
        feeds[value] = partial(counter_value, value)
    graph.inputs = [extent, *feeds, tokens, *pasts]
    return _OneSequence(graph, tokens, pasts, position_ids, extent, feeds)


def _counter_shape(counter: Value, past: Dim, count: Dim) -> Shape:
    """Each size is 1 or a length, and a sample shows which."""
    sizes = {1: 1, 2: count, 5: past + count}
    return tuple(sizes[size] for size in counter_value(counter, 3, 2).shape)


def _require_closed(graph: Graph) -> None:
    inputs = set(graph.inputs)
    for node in graph.nodes:
        for value in node.operands:
            if value.producer is None and value.constant is None and value not in inputs:
                raise Unrecognised(f"{node} reads {value.name!r} outside any known attention")


def _cut_at_head(graph: Graph) -> tuple[Graph, Graph]:
    """Cut at the last value before the last product through which everything flows."""
    varying = set(graph.inputs)
    for node in graph.nodes:
        if not varying.isdisjoint(node.operands):
            varying.update(node.outputs)
    needed, has_product = set(graph.outputs), False
    for node in reversed(graph.nodes):
        needed = needed.difference(node.outputs) | varying.intersection(node.operands)
        has_product |= node.op_type in _PRODUCTS
        if has_product and len(needed) == 1:
            body = graph.extract(graph.inputs, list(needed))
            _put_look_ups_first(body)
            return body, graph.extract(list(needed), graph.outputs)
    raise Unrecognised("its logits do not come from one last product")


def _put_look_ups_first(body: Graph) -> None:
    """Look-ups by position run in numpy. With them first, the rest is one tape."""
    positions = body.inputs[1]
    body.nodes.sort(key=lambda node: node.op_type != "Gather" or node.input(1) is not positions)


def _require_tokenwise(graph: Graph, operators: Registry) -> None:
    """The batch proof, with tokens as the batch, for all that lies between the attentions."""
    attentions = [node for node in graph.nodes if node.op_type == "CachedAttention"]
    given = [*graph.inputs, *(node.outputs[0] for node in attentions)]
    wanted = [*graph.outputs, *(value for node in attentions for value in node.operands[:3])]
    between = graph.extract(given, wanted)
    ends = dict.fromkeys([*between.inputs, *between.outputs])
    for number, value in enumerate(ends):
        value.name = f"{value.name}:{number}"
    verdict = prove_batching(between, operators)
    between.unlink()
    if not verdict.safe:
        raise Unrecognised(f"with tokens as the batch, {verdict.reason}")
    axes = {**verdict.input_axes, **verdict.output_axes}
    for value in ends:
        open_axes = [axis for axis, size in enumerate(value.shape or ()) if type(size) is not int]
        if open_axes != ([] if axes[value.name] is None else [axes[value.name]]):
            raise Unrecognised(f"{value.name!r} does not have one part for each token")
