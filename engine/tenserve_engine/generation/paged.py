"""The decoder whose graph was rewritten to use the engine's cache."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from tenserve_engine.compile.pipeline import CompileOptions, compile_program
from tenserve_engine.generation.decoder import Piece
from tenserve_engine.generation.kv_cache import SPARE_SLOT, KVCache, Lease
from tenserve_engine.generation.options import CacheUse
from tenserve_engine.generation.pacing import TOKEN_MULTIPLE
from tenserve_engine.generation.rewrite import StepGraph
from tenserve_engine.ir import Array, TensorType
from tenserve_engine.ir.dtypes import FLOAT32
from tenserve_engine.ops import Registry
from tenserve_engine.runtime.options import RunOptions


class PagedDecoder:
    """All pieces share one pass, whose head runs only on the tokens that are scored."""

    batches = True

    def __init__(
        self, step: StepGraph, cache_bytes: int, operators: Registry, options: CompileOptions
    ) -> None:
        pages = cache_bytes // (step.page_floats * FLOAT32.itemsize)
        self.context, self.vocabulary = step.context, step.vocabulary
        self._cache = cache = KVCache(pages, step.page_floats, self.context)
        tokens, _, _, page_table, pool, _ = step.graph.inputs
        page_table.type = TensorType(page_table.dtype, cache.page_table.shape)
        pool.type = TensorType(pool.dtype, cache.pool.shape)
        self._token_type = tokens.dtype
        self._program = compile_program(step.graph, operators, options)
        if not self._program.needs_blas:
            # Setting BLAS's threads, for nothing, would take 2% of a step.
            self._program = replace(self._program, serial_elements=sys.maxsize)
        # The second run of a size records its tape.
        for _ in range(2):
            self._run([0], [0], [SPARE_SLOT], [0], None)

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
        if len(tokens) > len(pieces):
            spare = min(-len(tokens) % TOKEN_MULTIPLE, self.context)
            tokens += [0] * spare
            positions += range(spare)
            slots += [SPARE_SLOT] * spare
        logits = self._run(tokens, positions, slots, scored or [0], options)
        ends = accumulate(piece.scored for piece in pieces)
        return [logits[end - piece.scored : end] for piece, end in zip(pieces, ends, strict=True)]

    def commit(self, piece: Piece[Lease]) -> None:
        self._cache.commit(piece.state, piece.tokens)

    def release(self, state: Lease) -> None:
        self._cache.release(state)

    def _run(
        self,
        tokens: list[int],
        positions: list[int],
        slots: list[int],
        scored: list[int],
        options: RunOptions | None,
    ) -> Array:
        ids, cache = np.array([tokens], self._token_type), self._cache
        inputs = [ids, np.array(positions), np.array(slots), cache.page_table, cache.pool]
        (logits,) = self._program.run([*inputs, np.array(scored)], options).values()
        return np.asarray(logits, np.float32).reshape(len(scored), self.vocabulary)
