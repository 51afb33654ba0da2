"""The decoder for graphs that were not recognised: it runs them as they were exported."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tenserve_engine.errors import EngineError, InputError, LoadError
from tenserve_engine.generation.decoder import Piece, cache_too_small
from tenserve_engine.generation.options import CacheUse
from tenserve_engine.generation.ports import Ports, counter_value
from tenserve_engine.ir import Array, Node, Value
from tenserve_engine.packer import run_many
from tenserve_engine.runner import Runner
from tenserve_engine.runtime.options import RunOptions


@dataclass(eq=False)
class _Past:
    """One sequence's tokens so far, and the model's past inputs for them."""

    reserved: int
    """The most tokens that the sequence may have."""
    tokens: list[int] = field(default_factory=list)
    arrays: dict[str, Array] = field(default_factory=dict)
    """By the name of the input that each goes to."""
    pending: dict[str, Array] = field(default_factory=dict)
    """What `arrays` becomes when the last pass is committed."""


class SerialDecoder:
    """Each sequence runs alone: its whole prompt, and then a token at a time.

    That is how exports are tested, so it assumes nothing more of them. A graph that takes no
    past gets the whole sequence each time.
    """

    batches = False

    def __init__(self, runner: Runner, ports: Ports, context: int, cache_bytes: int) -> None:
        graph, self._runner, self._ports = runner.source.graph, runner, ports
        self._wanted = [value.name for value in (ports.logits, *ports.presents.values())]
        self._shapes = {past.name: shape for past, shape in ports.past_shapes.items()}
        self._buffered = {value.name for node in graph.all_nodes() for value in _buffers_of(node)}
        windows = (node.attributes.get("local_window_size", 0) for node in graph.all_nodes())
        self._least_buffer = max(windows, default=0)
        self._takes_one_token = (ports.tokens.shape or ())[1] == 1
        trial = _Past(1)
        try:
            self.vocabulary: int = self._logits(Piece(trial, [0], 1), None).shape[-1]
        except InputError as error:
            raise LoadError(f"the model cannot generate, since one token fails: {error}") from None
        # Old and new past both exist during a pass.
        self._token_bytes = max(2 * sum(map(self._bytes_per_token, trial.pending.items())), 1)
        self._capacity, self._used = cache_bytes, 0
        self.context = min(context, cache_bytes // self._token_bytes)
        if self.context < 2:
            raise cache_too_small(cache_bytes, 2 * self._token_bytes, 2)

    @property
    def cache(self) -> CacheUse:
        return CacheUse(self._used, 0, self._capacity)

    def reserve(self, tokens: int) -> _Past | None:
        if self._used + tokens * self._token_bytes > self._capacity:
            return None
        self._used += tokens * self._token_bytes
        return _Past(tokens)

    def reuse(self, state: _Past, tokens: Sequence[int]) -> int:
        return 0

    def prepare(self, piece: Piece[_Past]) -> None:
        pass

    def forward(
        self, pieces: Sequence[Piece[_Past]], options: RunOptions | None
    ) -> list[Array | EngineError]:
        results: list[Array | EngineError] = []
        for piece in pieces:
            try:
                results.append(self._logits(piece, options))
            except InputError as error:
                results.append(error)
        return results

    def commit(self, piece: Piece[_Past]) -> None:
        piece.state.tokens += piece.tokens
        piece.state.arrays = piece.state.pending

    def release(self, state: _Past) -> None:
        self._used -= state.reserved * self._token_bytes
        state.arrays = state.pending = {}

    def _logits(self, piece: Piece[_Past], options: RunOptions | None) -> Array:
        state, ports = piece.state, self._ports
        start, tokens = len(state.tokens), piece.tokens
        if not ports.presents:
            start, tokens = 0, [*state.tokens, *tokens]
        arrays = state.arrays or {past.name: self._empty(past, state) for past in ports.presents}
        rows, size = [], 1 if self._takes_one_token else len(tokens)
        for first in range(0, len(tokens), size):
            inputs = {
                value.name: counter_value(value, start + first, size) for value in ports.counters
            }
            inputs[ports.tokens.name] = np.array([tokens[first : first + size]], ports.tokens.dtype)
            (outputs,) = run_many(self._runner, [inputs | arrays], self._wanted, options)
            arrays = {past.name: outputs[present.name] for past, present in ports.presents.items()}
            logits = outputs[ports.logits.name]
            rows.append(logits.reshape(-1, logits.shape[-1])[-piece.scored :])
        state.pending = arrays
        scored = np.concatenate(rows[-piece.scored :], dtype=np.float32)
        if len(scored) < piece.scored:
            raise InputError("the model gives logits for its last token only, so it cannot echo")
        return scored

    def _empty(self, past: Value, state: _Past) -> Array:
        length = max(state.reserved, self._least_buffer) if past.name in self._buffered else 0
        return np.zeros([length if n is None else n for n in self._shapes[past.name]], past.dtype)

    def _bytes_per_token(self, item: tuple[str, Array]) -> int:
        name, array = item
        shape = self._shapes[name]
        return array.nbytes // max(array.shape[shape.index(None)], 1) if None in shape else 0


def _buffers_of(node: Node) -> list[Value]:
    """The pasts that a node writes into, and which therefore need their full size at once."""
    if node.op_type == "GroupQueryAttention" and node.attributes.get("sliding_window_cache"):
        return list(filter(None, node.inputs[3:5]))
    if node.op_type == "MultiHeadAttention" and node.input(8):
        return list(filter(None, node.inputs[6:8]))
    return []
