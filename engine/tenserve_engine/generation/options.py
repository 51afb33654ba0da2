"""What a caller may ask of a generation, and what it gets back."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Literal, NamedTuple

from tenserve_engine.errors import InputError


@dataclass(frozen=True, kw_only=True, slots=True)
class GenerateOptions:
    """When a generation ends, and how it chooses tokens. The defaults are greedy decoding."""

    max_tokens: int | None = None
    """The most new tokens; by default, as many as the context has room for."""
    stop_tokens: Collection[int] = ()
    """Ids that end the generation. The one that does is delivered."""
    temperature: float = 0.0
    """Divides the logits. At 0 the likeliest token is taken."""
    top_k: int = 0
    """Draw only from this many of the likeliest tokens; 0 for all."""
    top_p: float = 1.0
    """Of those, draw only from the fewest that hold this share of the probability."""
    repetition_penalty: float = 1.0
    """Divides the positive logits, and multiplies the others, of all tokens so far."""
    presence_penalty: float = 0.0
    """Subtracted from the logit of each token that has been generated."""
    frequency_penalty: float = 0.0
    """Subtracted once for each time that the token has been generated."""
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    """Added to the logits of these ids."""
    seed: int | None = None
    logprobs: int | None = None
    """Report each token's log probability, with those of this many of the likeliest."""
    echo: bool = False
    """Score the prompt too, in `Generation.echoed`. Then none of it comes from the cache."""

    def check(self, vocabulary: int) -> None:
        """Raise `InputError` for an option that is out of range."""
        for name in "max_tokens", "logprobs":
            if getattr(self, name) is not None:
                _require_whole(name, getattr(self, name), 0)
        _require_whole("top_k", self.top_k, 0)
        if self.seed is not None:
            _require_whole("seed", self.seed)
        _require_real("temperature", self.temperature, 0, _LARGEST)
        _require_real("top_p", self.top_p, 0, 1)
        _require_real("repetition_penalty", self.repetition_penalty, 1 / _LARGEST, _LARGEST)
        for name in "presence_penalty", "frequency_penalty":
            _require_real(name, getattr(self, name), -_LARGEST, _LARGEST)
        for token in self.stop_tokens:
            _require_whole("a stop token", token)
        for token, bias in self.logit_bias.items():
            _require_whole("an id in logit_bias", token, 0, vocabulary - 1)
            _require_real("a value in logit_bias", bias, -math.inf, _LARGEST)


# Keeps the sampler's float32 arithmetic finite.
_LARGEST = 1e6


def _require_whole(
    name: str, value: object, least: float = -math.inf, most: float = math.inf
) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise InputError(f"{name} must be a whole number, but got {value!r}")
    if not least <= int(value) <= most:
        bounds = f"at least {least}" if most == math.inf else f"from {least} to {most}"
        raise InputError(f"{name} must be {bounds}, but got {value}")


def _require_real(name: str, value: float, least: float, most: float) -> None:
    if not isinstance(value, Real) or not least <= value <= most:
        raise InputError(f"{name} must be a number from {least:g} to {most:g}, but got {value!r}")


class Token(NamedTuple):
    """One token of a generation."""

    id: int
    finish: Literal["stop", "length"] | None = None
    """Why the generation ended, if this is its last token."""
    logprob: float | None = None
    """The model's own log probability, before temperature, penalties and bias."""
    top: tuple[tuple[int, float], ...] = ()
    """The likeliest ids with their log probabilities, best first."""


class CacheUse(NamedTuple):
    """The bytes of a generator's key/value cache."""

    used: int
    """Reserved by generations in progress."""
    reusable: int
    """Left by finished ones, and kept for prompts that begin alike until the room is needed."""
    capacity: int
