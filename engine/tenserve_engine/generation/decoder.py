"""What a generator needs of a model, whichever way its past is kept."""

from collections.abc import Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

from tenserve_engine.errors import EngineError, LoadError
from tenserve_engine.generation.options import CacheUse
from tenserve_engine.ir import Array
from tenserve_engine.runtime.options import RunOptions

State = TypeVar("State")


class Piece(NamedTuple, Generic[State]):
    """The next tokens of one sequence."""

    state: State
    tokens: Sequence[int]
    scored: int
    """How many of the last of them need logits."""


class Decoder(Protocol[State]):
    """Computes logits for sequences, each of which has a `State` that holds its past.

    Only `forward` is slow, and only it may overlap other calls, for other sequences.
    """

    context: int
    vocabulary: int
    batches: bool
    """Whether pieces share a pass, and a prompt may be cut into several."""

    @property
    def cache(self) -> CacheUse: ...

    def reserve(self, tokens: int) -> State | None:
        """The state of a new sequence of at most this length, if there is room for it."""

    def reuse(self, state: State, tokens: Sequence[int]) -> int:
        """Start a new sequence with the longest cached prefix of `tokens`; return its length."""

    def prepare(self, piece: Piece[State]) -> None:
        """Take the room that a piece is about to fill."""

    def forward(
        self, pieces: Sequence[Piece[State]], options: RunOptions | None
    ) -> Sequence[Array | EngineError]:
        """Each piece's logits as [scored, vocabulary]. It may be repeated until `commit`."""

    def commit(self, piece: Piece[State]) -> None:
        """Make a piece that `forward` has computed part of its sequence's past."""

    def release(self, state: State) -> None:
        """Free a sequence's room."""


def cache_too_small(cache_bytes: int, needed: int, tokens: int) -> LoadError:
    return LoadError(
        f"a key/value cache of {cache_bytes:,} bytes is too small; "
        f"this model needs {needed:,} for each {tokens} tokens"
    )
