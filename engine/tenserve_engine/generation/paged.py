"""The decoder whose graph was rewritten to use the engine's cache."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from tenserve_engine.compile.pipeline import CompileOptions, compile_program
from tenserve_engine.generation.decoder import Piece
from tenserve_engine.generation.kv_cache import KVCache, Lease
from tenserve_engine.generation.options import CacheUse
from tenserve_engine.generation.rewrite import StepGraphs
from tenserve_engine.ir import Array, TensorType
from tenserve_engine.ir.dtypes import FLOAT32
from tenserve_engine.ops import Registry
from tenserve_engine.runtime.options import RunOptions


class PagedDecoder:
    """All pieces share one pass through the body, and their scored rows one through the head."""

    batches = True

    def __init__(
        self, graphs: StepGraphs, cache_bytes: int, operators: Registry, options: CompileOptions
    ) -> None:
        pages = cache_bytes // (graphs.page_floats * FLOAT32.itemsize)
        self.context, self.vocabulary = graphs.context, graphs.vocabulary
        self._cache = cache = KVCache(pages, graphs.page_floats, self.context)
        tokens, _, _, page_table, pool = graphs.body.inputs
        page_table.type = TensorType(page_table.dtype, cache.page_table.shape)
        pool.type = TensorType(pool.dtype, cache.pool.shape)
        self._token_type = tokens.dtype
        hidden = graphs.head.inputs[0].shape or ()
        self._hidden_shape = [size if isinstance(size, int) else -1 for size in hidden]
        self._body = compile_program(graphs.body, operators, options)
        self._head = compile_program(graphs.head, operators, options)

    @property
    def cache(self) -> CacheUse:
        return self._cache.use

    def reserve(self, tokens: int) -> Lease | None:
        return self._cache.reserve(tokens)

    def reuse(self, state: Lease, tokens: Sequence[int]) -> int:
        self._cache.reuse(state, tokens)
        return state.length

    def prepare(self, piece: Piece[Lease]) -> None:
        self._cache.grow(piece.state, len(piece.tokens))

    def forward(self, pieces: Sequence[Piece[Lease]], options: RunOptions | None) -> list[Array]:
        tokens: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        scored: list[int] = []
        for lease, own, count in pieces:
            tokens += own
            positions += range(lease.length, lease.length + len(own))
            slots += [lease.slot] * len(own)
            scored += range(len(tokens) - count, len(tokens))
        inputs = [np.array([tokens], self._token_type), np.array(positions), np.array(slots)]
        inputs += self._cache.page_table, self._cache.pool
        (hidden,) = self._body.run(inputs, options).values()
        logits = np.empty((0, self.vocabulary), np.float32)
        if scored:
            rows = hidden.reshape(len(tokens), -1)[scored].reshape(self._hidden_shape)
            (logits,) = self._head.run([rows], options).values()
            logits = logits.reshape(len(scored), self.vocabulary).astype(np.float32, copy=False)
        ends = accumulate(piece.scored for piece in pieces)
        return [logits[end - piece.scored : end] for piece, end in zip(pieces, ends, strict=True)]

    def commit(self, piece: Piece[Lease]) -> None:
        self._cache.commit(piece.state, piece.tokens)

    def release(self, state: Lease) -> None:
        self._cache.release(state)
