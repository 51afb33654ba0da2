"""Scaled dot-product attention on [batch, head, token, feature] arrays, for all its operators."""

from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array
from tenserve_engine.ir.sizes import runs
from tenserve_engine.ops import budget
from tenserve_engine.ops.tensor.operands import (
    positive,
    require_broadcast_to,
    require_rank,
    require_shape,
)
from tenserve_engine.ops.tensor.precision import widened

# Long sequences take their queries this many scores at a time.
_BLOCK_SCORES = 1 << 21
_MIN_BLOCK_QUERIES = 64


class Stage(IntEnum):
    """The points at which scores can be an output, as the standard numbers them."""

    SCALED = 0
    CAPPED = 1
    MASKED = 2
    NORMALIZED = 3


class Band(NamedTuple):
    """Query i stands at key `offset + i`, and sees so many keys on each side; -1 means all."""

    offset: Array | int
    """One for all, or one for each sequence."""
    left: int = -1
    right: int = 0

    def bias(self, queries: slice, keys: int) -> Array:
        own = (
            np.reshape(self.offset, (-1, 1, 1, 1)) + np.arange(queries.start, queries.stop)[:, None]
        )
        ahead = np.arange(keys) - own
        allowed = ahead <= (self.right if self.right >= 0 else ahead)
        return as_bias(allowed & (ahead >= -self.left) if self.left >= 0 else allowed)


def as_bias(allowed: Array, penalty: float = -np.inf) -> Array:
    return np.where(allowed, np.float32(0), np.float32(penalty))


def first_keys(lengths: Array, keys: int) -> Array:
    """Whether each key is among the first `lengths` of its sequence, as [batch, 1, 1, key]."""
    return np.arange(keys) < lengths.reshape(-1, 1, 1, 1)


def split_heads(name: str, x: Array, heads: int) -> Array:
    require_rank(name, x, 3)
    if x.shape[2] % positive(f"the number of heads of {name}", heads):
        raise OperatorError(f"{name} has {x.shape[2]} features, which {heads} heads do not divide")
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def merge_heads(x: Array) -> Array:
    batch, heads, tokens, width = x.shape
    return x.swapaxes(1, 2).reshape(batch, tokens, heads * width)


def is_empty_cache(past: Array) -> bool:
    """Nested JSON lists cannot show the width of a cache with no tokens, so it arrives as 0."""
    return past.shape[2:] == (0, 0)


def after_past(
    key: Array, value: Array, past_key: Array | None, past_value: Array | None
) -> tuple[Array, Array]:
    if past_key is None and past_value is None:
        return key, value
    if past_key is None or past_value is None:
        raise OperatorError("the past key and the past value must be given together")
    if is_empty_cache(past_key) and is_empty_cache(past_value):
        return key, value
    require_rank("the past key", past_key, 4)
    for name, past, new in ("the past key", past_key, key), ("the past value", past_value, value):
        require_shape(name, past, *new.shape[:2], past_key.shape[2], new.shape[3])
    return np.concatenate((past_key, key), 2), np.concatenate((past_value, value), 2)


def require_matching_heads(query: Array, key: Array, value: Array) -> None:
    for name, x in ("the query", query), ("the key", key), ("the value", value):
        require_rank(name, x, 4)
    require_shape("the key, split into heads,", key, len(query), *key.shape[1:3], query.shape[3])
    require_shape("the value, split into heads,", value, *key.shape[:3], value.shape[3])
    if query.shape[1] % positive("the number of key heads", key.shape[1]):
        raise OperatorError(f"{key.shape[1]} key heads do not divide {query.shape[1]} query heads")


def scaled(query: Array, scale: float | None) -> Array:
    """A new array. A scale of 0 or None stands for the inverse root of the head's size."""
    factor = scale or positive("the size of a head", query.shape[3]) ** -0.5
    product: Array = np.multiply(widened(query), factor, order="C")
    return product


def per_head_product(a: Array, b: Array) -> Array:
    """Adjacent heads of `a` share a head of `b`, so they stack into one matrix."""
    batch, heads, tokens, depth = a.shape
    stacked: Array = a.reshape(batch, b.shape[1], heads // b.shape[1] * tokens, depth) @ b
    return stacked.reshape(batch, heads, tokens, b.shape[3])


def attend(
    query: Array,
    key: Array,
    value: Array,
    biases: Sequence[Array] = (),
    *,
    scale: float | None = None,
    softcap: float = 0.0,
    band: Band | None = None,
    sinks: Array | None = None,
    observe: Stage | None = None,
) -> tuple[Array, Array]:
    """The result, and the scores at the stage to observe (empty if there is none).

    A query that may see no key gives zeros. `sinks` holds a logit for each head that takes its
    share of the softmax and has no value.
    """
    require_matching_heads(query, key, value)
    batch, heads, tokens, _ = query.shape
    shape = (batch, heads, tokens, key.shape[2])
    for bias in biases:
        require_broadcast_to(bias, shape, "the mask")
    biases = [widened(bias) for bias in biases]
    keys, values = widened(key).swapaxes(2, 3), widened(value)
    y = np.empty((batch, tokens, heads, value.shape[3]), values.dtype).swapaxes(1, 2)
    observed = np.empty(0 if observe is None else shape, query.dtype)
    per_query = max(1, batch * heads * shape[3])
    longest = max(_MIN_BLOCK_QUERIES, _BLOCK_SCORES // per_query)
    budget.reserve(min(longest, tokens) * per_query * y.itemsize)
    for block in budget.interruptible(runs(tokens, longest)):
        scores = per_head_product(scaled(query[:, :, block], scale), keys)
        added = [b[..., block, :] if b.shape[-2:-1] == (tokens,) else b for b in biases]
        if band is not None:
            added.append(band.bias(block, shape[3]))
        for stage in _stages(scores, softcap, added, sinks):
            if stage is observe:
                observed[:, :, block] = scores
        y[:, :, block] = per_head_product(scores, values)
    return y.astype(query.dtype, copy=False), observed


def _stages(
    scores: Array, softcap: float, biases: list[Array], sinks: Array | None
) -> Iterator[Stage]:
    """Turns scores into weights in place, pausing after each stage."""
    yield Stage.SCALED
    if softcap > 0:
        scores /= softcap
        np.tanh(scores, out=scores)
        scores *= softcap
    yield Stage.CAPPED
    if biases:
        scores += sum(biases[1:], biases[0])
    yield Stage.MASKED
    limits = np.finfo(scores.dtype)
    largest = np.maximum.reduce(scores, -1, keepdims=True, initial=limits.min)
    if sinks is not None:
        np.maximum(largest, sinks[:, None, None], out=largest)
    scores -= largest
    np.exp(scores, out=scores)
    total = np.add.reduce(scores, -1, keepdims=True, initial=limits.tiny)
    if sinks is not None:
        total += np.exp(sinks[:, None, None] - largest)
    scores /= total
    yield Stage.NORMALIZED
