"""Turns each form of attention over a past into attention over the engine's cache."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from tenserve_engine.generation.rewrite.lengths import Expectation, Lengths, Unrecognised
from tenserve_engine.ir import Dim, Value
from tenserve_engine.ir.dtypes import FLOAT16, FLOAT32, to_code
from tenserve_engine.ops.fused.cached_attention import PAGE_TOKENS
from tenserve_engine.ops.registry import FUSED, MICROSOFT, NEWEST
from tenserve_engine.passes.attention import merge_heads, repeated_heads, split_heads
from tenserve_engine.passes.patterns import Pattern, kind_of, ops
from tenserve_engine.passes.queries import input_of, integers, number
from tenserve_engine.passes.rewriter import Editor, Replacement, Rule

_TRANSPOSED = (0, 1, 3, 2)


class CacheInputs(NamedTuple):
    """The inputs of a step through which attention reaches the cache."""

    positions: Value
    slots: Value
    page_table: Value
    pool: Value


class Heads(NamedTuple):
    """The new tokens' operands, each as [1, head, token, depth]."""

    query: Value
    key: Value
    value: Value


class CacheRules:
    """The rules for one graph. They raise `Unrecognised` for attention that they cannot take."""

    def __init__(
        self,
        lengths: Lengths,
        inputs: CacheInputs,
        presents: Mapping[Value, Value],
        position_ids: Value,
        tokens: Dim,
    ) -> None:
        self.page_floats = 0
        """The size of a page that holds all the layers met so far."""
        self._lengths, self._inputs = lengths, inputs
        self._position_ids, self._tokens = position_ids, tokens
        self._presents = {past: _unconverted(present) for past, present in presents.items()}
        # Layers mostly share their masks and lengths.
        self._window, self._holds = cache(lengths.window), cache(lengths.holds)

    def rules(self) -> list[Rule]:
        forms = {
            (FUSED, "Attention"): self._spelled_out,
            ("", "MatMul"): self._capped,
            ("", "Attention"): self._standard,
            (MICROSOFT, "GroupQueryAttention"): self._grouped,
            (MICROSOFT, "MultiHeadAttention"): self._multi_head,
            (MICROSOFT, "Attention"): self._projected,
        }
        return [Rule(frozenset([kind]), function) for kind, function in forms.items()]

    def _spelled_out(self, edit: Editor) -> Replacement:
        """Attention that was fused from products and a softmax, over a `Concat` of past and new."""
        query, keys, values, *masks = edit.root.operands
        attributes = edit.attributes(edit.result)
        _require(edit, query.rank == keys.rank == values.rank == 4, "has no axis for its heads")
        node = keys.producer
        if node and node.op_type == "Transpose" and node.attributes.get("perm") == _TRANSPOSED:
            keys = node.operands[0]
        else:
            keys = edit.add("Transpose", keys, perm=_TRANSPOSED)
        heads = Heads(query, self._new_part(edit, keys), self._new_part(edit, values))
        return self._attend(edit, heads, attributes["scale"], masks, causal=attributes["causal"])

    def _capped(self, edit: Editor) -> Replacement:
        """Spelled-out attention whose scores a `tanh` caps, which ordinary fusion leaves alone."""
        for found in edit.match(_CAPPED, edit.result):
            if attended := self._capped_match(edit, found):
                return attended
        return None

    def _capped_match(self, edit: Editor, found: dict[str, Value]) -> Value | None:
        scale, cap = number(found["scale"]), number(found["cap"])
        if not scale or not cap or cap < 0 or cap != number(found["divisor"]):
            return None
        if edit.attributes(found["turned"])["perm"] != _TRANSPOSED:
            return None
        (keys, group), (values, same) = (repeated_heads(edit, found[x]) for x in ("keys", "values"))
        if group != same or edit.attributes(found["weights"])["axis"] not in (-1, 3):
            return None
        heads = Heads(found["query"], self._new_part(edit, keys), self._new_part(edit, values))
        return self._attend(edit, heads, scale, [found["mask"]], causal=False, softcap=cap)

    def _standard(self, edit: Editor) -> Replacement:
        attributes, node = edit.attributes(edit.result), edit.root
        is_plain = len(node.inputs) <= 6 and attributes["scale"] != 0
        _require(edit, is_plain and attributes["right_window_size"] <= 0, "is not plain attention")
        operands = node.operands[:3]
        if operands[0].rank == 3:
            counts = attributes["q_num_heads"], *[attributes["kv_num_heads"]] * 2
            operands = [_split(edit, x, count) for x, count in zip(operands, counts, strict=True)]
        query, key, value = operands
        if node.input(4):
            self._require_own_past(edit, node.inputs[4:6])
        else:
            key, value = self._new_part(edit, key), self._new_part(edit, value)
        causal = bool(attributes["is_causal"]) or attributes["right_window_size"] == 0
        window = attributes["left_window_size"] + 1
        # Without its own past, the operator aligns its first query with the first key.
        is_aligned = node.input(4) or key is operands[1]
        _require(edit, is_aligned or not causal, "hides its past from itself")
        _require(edit, causal or not window, "has a window but is not causal")
        attended = self._attend(
            edit,
            Heads(query, key, value),
            attributes["scale"],
            node.inputs[3:4],
            causal=causal,
            window=window,
            softcap=attributes["softcap"],
        )
        return _as_result(edit, attended)

    def _grouped(self, edit: Editor) -> Replacement:
        attributes, node = edit.attributes(edit.result), edit.root
        query, key, value, *_ = node.inputs
        last_index, total, cos, sin, ids, bias, sinks = map(node.input, range(5, 12))
        assert query and last_index and total
        _require(edit, node.input(16) is None, "takes padded queries")
        self._require_own_past(edit, node.inputs[3:5])
        self._require_lengths(edit, last_index, _last_index, "a seqlens_k")
        self._require_lengths(edit, total, _total, "a total_sequence_length")
        counts = attributes["num_heads"], *[attributes["kv_num_heads"]] * 2
        if key and value:
            parts = [_split(edit, x, n) for x, n in zip((query, key, value), counts, strict=True)]
        else:
            packed = _split(edit, query, sum(counts))
            parts = _split_qkv(edit, packed, counts, axis=1)
        for index, name in enumerate(("q_norm_epsilon", "k_norm_epsilon")):
            if weight := node.input(14 + index):
                epsilon = attributes[name] or attributes["qk_norm_epsilon"]
                weight = _as_float32(edit, weight)
                parts[index] = edit.add("RMSNormalization", parts[index], weight, epsilon=epsilon)
        if attributes["do_rotary"]:
            assert cos and sin
            if ids:
                self._require_lengths(edit, ids, _positions, "a position_ids input")
            angles = [
                _as_float32(edit, edit.add("Gather", x, self._position_ids)) for x in (cos, sin)
            ]
            settings = {
                "interleaved": attributes["rotary_interleaved"],
                "rotary_embedding_dim": 2 * _size(edit, cos, 1),
            }
            parts[:2] = [edit.add("RotaryEmbedding", x, *angles, **settings) for x in parts[:2]]
        if not sinks and attributes["smooth_softmax"] == 1:
            sinks = Value.of(np.zeros(counts[0], np.float32))
        attended = self._attend(
            edit,
            Heads(*parts),
            attributes["scale"],
            [bias],
            causal=bool(attributes["causal"]),
            window=max(attributes["local_window_size"], 0),
            softcap=attributes["softcap"],
            sinks=sinks,
        )
        return _as_result(edit, attended)

    def _multi_head(self, edit: Editor) -> Replacement:
        node = edit.root
        bias, padding, added, _, _, past_length, beams = map(node.input, range(3, 10))
        operands = [value for value in node.inputs[:3] if value and value.rank == 3]
        _require(edit, len(operands) == 3 and not beams, "takes packed heads or beams")
        if self._presents and not node.input(6):
            _require(edit, not bias and not past_length, "ignores the past")
            query = _split(edit, operands[0], edit.attributes(edit.result)["num_heads"])
            key, value = (self._new_part(edit, _own_heads(edit, x, query)) for x in operands[1:])
            # Without its own past, the operator aligns its first query with the first key.
            _require(edit, not edit.attributes(edit.result)["unidirectional"], "hides its past")
            return self._padded(edit, Heads(query, key, value), padding, added)
        self._require_own_past(edit, node.inputs[6:8])
        if past_length:
            self._require_lengths(edit, past_length, _past, "a past_sequence_length")
        if bias:
            biases = _split_qkv(edit, bias, [_size(edit, x, 2) for x in operands], axis=0)
            operands = [edit.add("Add", *pair) for pair in zip(operands, biases, strict=True)]
        return self._padded(edit, _in_heads(edit, operands), padding, added)

    def _projected(self, edit: Editor) -> Replacement:
        node = edit.root
        x, weight = node.operands[:2]
        bias, padding, past, added = map(node.input, range(2, 6))
        self._require_own_past(edit, [past])
        projected = edit.add("MatMul", x, weight)
        if bias:
            projected = edit.add("Add", projected, bias)
        widths = edit.attributes(edit.result)["qkv_hidden_sizes"]
        operands = _split_qkv(
            edit, projected, widths or [_size(edit, projected, 2) // 3] * 3, axis=2
        )
        return self._padded(edit, _in_heads(edit, operands), padding, added)

    def _padded(
        self, edit: Editor, heads: Heads, padding: Value | None, added: Value | None
    ) -> Value:
        """The common end of ONNX Runtime's Attention and MultiHeadAttention."""
        attributes = edit.attributes(edit.result)
        if padding:
            expected = _total if padding.rank == 1 else _ones
            self._require_lengths(edit, padding, expected, "a padding mask")
        causal = bool(attributes["unidirectional"])
        attended = self._attend(edit, heads, attributes["scale"], [added], causal=causal)
        return _as_result(edit, attended)

    def _require_lengths(
        self, edit: Editor, value: Value, expected: Expectation, name: str
    ) -> None:
        _require(
            edit, self._holds(value, expected), f"gets {name} that does not follow from the lengths"
        )

    def _require_own_past(self, edit: Editor, pasts: Sequence[Value | None]) -> None:
        """Check that the node's pasts are what it gave the last time."""
        if not any(pasts):
            _require(edit, not self._presents, "ignores the past")
            return
        given = [self._presents.get(_unconverted(past)) for past in pasts if past]
        is_fed_back = given == edit.root.outputs[1 : 1 + len(pasts)]
        _require(edit, is_fed_back, "reads a past that is not its own")

    def _new_part(self, edit: Editor, joined: Value) -> Value:
        """The new tokens' keys or values, out of all that attention reads."""
        if not self._presents:
            return joined
        joined = _unconverted(joined)
        node = joined.producer
        is_joined = node and node.op_type == "Concat" and len(node.inputs) == 2
        _require(edit, is_joined, "does not simply join its past and its new tokens")
        assert node is not None
        past, new = node.operands
        is_fed_back = self._presents.get(_unconverted(past)) is joined
        is_appended = node.attributes["axis"] in (2, -2)
        _require(edit, is_fed_back and is_appended, "reads a past that is not its own")
        return new

    def _attend(
        self,
        edit: Editor,
        heads: Heads,
        scale: float | None,
        masks: Sequence[Value | None],
        *,
        causal: bool,
        window: int = 0,
        softcap: float = 0.0,
        sinks: Value | None = None,
    ) -> Value:
        query, key, value = (_as_float32(edit, x) for x in heads)
        count, depth = _size(edit, query, 1), _size(edit, query, 3)
        shared, value_depth = _size(edit, value, 1), _size(edit, value, 3)
        expected = [
            (1, count, self._tokens, depth),
            (1, shared, self._tokens, depth),
            (1, shared, self._tokens, value_depth),
        ]
        fits = [x.shape for x in (query, key, value)] == expected and count % shared == 0
        _require(edit, fits, "does not have a query, a key and a value for each token")
        _require(edit, not sinks or sinks.shape == (count,), "does not have a sink for each head")
        try:
            window = self._window(tuple(filter(None, masks)), causal=causal, window=window)
        except Unrecognised as cause:
            raise Unrecognised(f"at {edit.root}, {cause}") from None
        offset = self.page_floats
        self.page_floats += shared * (depth + value_depth) * PAGE_TOKENS
        return edit.fuse(
            "CachedAttention",
            *(query, key, value, *self._inputs, sinks and _as_float32(edit, sinks)),
            offset=offset,
            scale=scale or depth**-0.5,
            window=window,
            softcap=softcap,
        )


def _capped_pattern() -> Pattern:
    names = "query", "keys", "values", "scale", "divisor", "cap", "mask"
    query, keys, values, scale, divisor, cap, mask = (Pattern(name=name) for name in names)
    scores = ops.Mul(ops.MatMul(query, ops.Transpose(keys).named("turned")), scale)
    capped = ops.Mul(ops.Tanh(ops.Div(scores, divisor)), cap)
    return ops.MatMul(ops.Softmax(ops.Add(capped, mask)).named("weights"), values)


_CAPPED = _capped_pattern()
_MERGED = ops.Reshape(ops.Transpose(Pattern(name="heads")).named("by_token"))


def _require(edit: Editor, condition: object, complaint: str) -> None:
    if not condition:
        raise Unrecognised(f"{edit.root} {complaint}")


def _size(edit: Editor, value: Value, axis: int) -> int:
    size = value.shape[axis] if value.shape else None
    _require(edit, isinstance(size, int) and size > 0, "has heads whose size is not fixed")
    assert isinstance(size, int)
    return size


def _split(edit: Editor, x: Value, heads: int) -> Value:
    return split_heads(edit, _as_float32(edit, x), heads, _size(edit, x, 2) // heads)


def _in_heads(edit: Editor, operands: Sequence[Value]) -> Heads:
    return Heads(*(_split(edit, x, edit.attributes(edit.result)["num_heads"]) for x in operands))


def _own_heads(edit: Editor, merged: Value, query: Value) -> Value:
    """Keys or values as they were before being repeated and merged to suit the query's heads."""
    for found in edit.match(_MERGED, _unconverted(merged)):
        heads = found["heads"]
        is_merge = edit.attributes(found["by_token"])["perm"] == (0, 2, 1, 3)
        if is_merge and heads.shape and merged.shape and merged.shape[:2] == (1, heads.shape[2]):
            _require(edit, _size(edit, heads, 1) == _size(edit, query, 1), "regroups its heads")
            return repeated_heads(edit, heads)[0]
    return merged


def _split_qkv(edit: Editor, x: Value, sizes: Sequence[int], axis: int) -> list[Value]:
    return [*edit.add_node("Split", "", NEWEST, [x, integers(*sizes)], {"axis": axis}, 3)]


def _as_float32(edit: Editor, x: Value) -> Value:
    _require(edit, x.dtype in (FLOAT16, FLOAT32), f"works in {x.dtype}")
    return x if x.dtype == FLOAT32 else edit.add("Cast", x, to=to_code(FLOAT32))


def _as_result(edit: Editor, attended: Value) -> Value:
    """`attended` in the layout and type of the node that is being replaced."""
    if edit.result.rank != 4:
        attended = merge_heads(edit, attended, _size(edit, attended, 1) * _size(edit, attended, 3))
    return edit.fuse("Narrow", attended) if edit.result.dtype == FLOAT16 else attended


def _unconverted(value: Value) -> Value:
    """A value as it was before any change between float16 and float32."""
    while value.producer and kind_of(value.producer) in (("", "Cast"), (FUSED, "Narrow")):
        source = input_of(value, 0)
        if source is None or not {source.dtype, value.dtype} <= {FLOAT16, FLOAT32}:
            break
        value = source
    return value


def _last_index(past: int, new: int) -> list[int]:
    return [past + new - 1]


def _total(past: int, new: int) -> list[int]:
    return [past + new]


def _past(past: int, _: int) -> list[int]:
    return [past]


def _positions(past: int, new: int) -> range:
    return range(past, past + new)


def _ones(past: int, new: int) -> list[int]:
    return [1] * (past + new)
