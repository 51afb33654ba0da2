"""Causal attention over the engine's own paged cache of keys and values."""

import numpy as np

from tenserve_engine.ir import Array, Shape
from tenserve_engine.ir.sizes import ceil_divide
from tenserve_engine.ops.nn.attention.core import Band, attend
from tenserve_engine.ops.registry import FUSED, op
from tenserve_engine.ops.shape_rules import input_dtype
from tenserve_engine.ops.site import Site

PAGE_TOKENS = 64


def _shape(site: Site) -> Shape:
    return (*site.shape(0)[:3], site.shape(2)[3])


@op("CachedAttention", domain=FUSED, shape=_shape, dtype=input_dtype)
def cached_attention(
    query: Array,
    key: Array,
    value: Array,
    positions: Array,
    slots: Array,
    page_table: Array,
    pool: Array,
    sinks: Array | None = None,
    /,
    *,
    offset: int,
    scale: float,
    window: int = 0,
    softcap: float = 0.0,
) -> Array:
    """Store each token's key and value, then attend to its sequence up to itself.

    The first three are [1, head, token, depth]. A token belongs to the sequence whose pages are
    in row `slots[token]` of the page table. A sequence's tokens are adjacent and in order. With
    a `window`, a token sees only so many keys, its own included.

    This operator alone writes to an input: from `offset`, each row of the pool holds a page of
    keys as [head, depth, token] and then one of values as [head, token, depth]. No other node
    reads those columns and writing twice changes nothing, so nodes need no order among them.
    Only the engine makes the operands, and they are trusted.
    """
    _, heads, _, depth = key.shape
    middle = offset + key[0, :, 0].size * PAGE_TOKENS
    end = middle + value[0, :, 0].size * PAGE_TOKENS
    keys = pool[:, offset:middle].reshape(len(pool), heads, depth, PAGE_TOKENS)
    values = pool[:, middle:end].reshape(len(pool), heads, PAGE_TOKENS, -1)
    pages, places = page_table[slots, positions // PAGE_TOKENS], positions % PAGE_TOKENS
    keys[pages, :, :, places] = key[0].swapaxes(0, 1)
    values[pages, :, places] = value[0].swapaxes(0, 1)

    results = []
    for tokens in np.split(np.arange(len(slots)), np.flatnonzero(np.diff(slots)) + 1):
        start, stop = positions[tokens[0]], positions[tokens[-1]] + 1
        own = page_table[slots[tokens[0]], : ceil_divide(stop, PAGE_TOKENS)]
        own_keys = np.concatenate(keys[own], 2).swapaxes(1, 2)[None, :, :stop]
        own_values = np.concatenate(values[own], 1)[None, :, :stop]
        attended, _ = attend(
            query[:, :, tokens],
            own_keys,
            own_values,
            scale=scale,
            softcap=softcap,
            band=Band(start, window - 1),
            sinks=sinks,
        )
        results.append(attended)
    return np.concatenate(results, 2)
