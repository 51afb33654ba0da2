"""Chooses how much of a prompt goes into a step."""

from tenserve_engine.ir.sizes import round_up

TOKEN_MULTIPLE = 8
"""A step with a prompt has a multiple of this many tokens, so that few tapes are needed."""
_FEWEST, _FIRST, _MOST = 4, 16, 128
# How many plain steps a piece of a prompt may hold other sequences up for.
_DELAY = 2.5


class Pacer:
    """Sizes pieces by their measured cost, which varies with the model and grows with the context.

    No answer depends on where a prompt is cut.
    """

    def __init__(self) -> None:
        self._plain_seconds: float | None = None
        self._tokens = _FIRST

    def prompt_tokens(self, decoding: int) -> int:
        """The room for prompts in a step that also gives so many sequences their next token."""
        if not decoding:
            return _MOST
        return round_up(decoding + self._tokens, TOKEN_MULTIPLE) - decoding

    def record(self, decoding: int, prompt_tokens: int, seconds: float) -> None:
        plain = self._plain_seconds
        if not prompt_tokens:
            # Slow steps are mostly accidents, such as the recording of a tape.
            self._plain_seconds = seconds if plain is None else min(seconds, 1.25 * plain)
        elif decoding and plain:
            fitting = prompt_tokens * _DELAY * plain / max(seconds - plain, plain / 8)
            wanted = int(fitting) - TOKEN_MULTIPLE // 2
            self._tokens = max(min(wanted, 2 * self._tokens, _MOST), _FEWEST)
