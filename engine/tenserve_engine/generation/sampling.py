"""Chooses tokens from logits. Nothing here sorts or accumulates the whole vocabulary."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from tenserve_engine.errors import EngineError
from tenserve_engine.generation.options import GenerateOptions, Token
from tenserve_engine.ir import Array

# A lower temperature is greedy in effect, and its inverse could overflow.
_LOWEST_TEMPERATURE = 1e-6
_BLOCK = 256


class Sampler:
    """The choices of one generation. They follow from its seed and its own logits alone."""

    def __init__(self, options: GenerateOptions, prompt: Sequence[int]) -> None:
        self._options = options
        seed = options.seed
        self._random = np.random.default_rng(None if seed is None else int(seed) % 2**64)
        self._seen = set(prompt) if options.repetition_penalty != 1 else None
        self._counts: Counter[int] = Counter()
        self._biased = np.array(list(options.logit_bias), np.intp)
        self._biases = np.array(list(options.logit_bias.values()), np.float32)

    def choose(self, logits: Array) -> int:
        """The next token, which from then on counts as generated."""
        logits = self._adjusted(logits)
        token = int(logits.argmax())
        if not math.isfinite(logits[token]):
            raise EngineError(f"no token can be chosen, since the best logit is {logits[token]}")
        if self._options.temperature >= _LOWEST_TEMPERATURE:
            token = self._sample(logits, logits[token])
        self._counts[token] += 1
        if self._seen is not None:
            self._seen.add(token)
        return token

    def _adjusted(self, logits: Array) -> Array:
        options = self._options
        by_count = options.presence_penalty or options.frequency_penalty
        if not (by_count or self._seen or len(self._biased)):
            return logits
        logits = logits.copy()
        logits[self._biased] += self._biases
        if self._seen:
            seen, penalty = np.fromiter(self._seen, np.intp), options.repetition_penalty
            own = logits[seen]
            logits[seen] = np.where(own > 0, own / penalty, own * penalty)
        if by_count:
            counts = np.fromiter(self._counts.values(), np.float32)
            penalties = options.presence_penalty + options.frequency_penalty * counts
            logits[np.fromiter(self._counts, np.intp)] -= penalties
        return logits

    def _sample(self, logits: Array, best: np.float32) -> int:
        options, ids = self._options, None
        if 0 < options.top_k < len(logits):
            ids = _likeliest(logits, options.top_k)
            logits = logits[ids]
        weights = logits - best
        with np.errstate(over="ignore", under="ignore"):
            weights *= np.float32(1 / options.temperature)
            np.exp(weights, out=weights)
        if options.top_p < 1:
            kept = _nucleus(weights, options.top_p)
            ids, weights = kept if ids is None else ids[kept], weights[kept]
        index = _draw(weights, self._random.random())
        return index if ids is None else int(ids[index])


def scored(token: int, logits: Array, alternatives: int) -> Token:
    """A token with its log probability, and those of so many of the likeliest."""
    shifted = logits - logits.max()
    with np.errstate(under="ignore"):
        normalizer = np.log(np.exp(shifted).sum())
    best = _likeliest(logits, min(alternatives, len(logits)))
    top = zip(best.tolist(), (shifted[best] - normalizer).tolist(), strict=True)
    return Token(token, logprob=float(shifted[token] - normalizer), top=tuple(top))


def _likeliest(logits: Array, count: int) -> Array:
    """The ids of the largest logits, best first. Of equal ones, the lower id is first."""
    if not count:
        return np.empty(0, np.intp)
    ids = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
    return ids[np.argsort(-logits[ids], kind="stable")[:count]]


def _nucleus(weights: Array, share: float) -> Array:
    """The indices of the largest weights that make up this share of the total, ties included."""
    total = float(weights.sum())
    # All the weights below this floor together hold less than the share that is left out.
    candidates = np.flatnonzero(weights >= min((1 - share) * total / len(weights), 1))
    weights = weights[candidates]
    descending = np.sort(weights)[::-1]
    last = int(np.searchsorted(descending.cumsum(dtype=np.float64), share * total))
    kept: Array = candidates[weights >= descending[min(last, len(weights) - 1)]]
    return kept


def _draw(weights: Array, uniform: float) -> int:
    """An index drawn in proportion to its weight: first a block, then a place in that block."""
    block, uniform = _locate(np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)), uniform)
    start = block * _BLOCK
    return start + _locate(weights[start : start + _BLOCK], uniform)[0]


def _locate(weights: Array, fraction: float) -> tuple[int, float]:
    """The weight in which this fraction of the total falls, and how far into it."""
    ends = weights.cumsum(dtype=np.float64)
    point = min(fraction * ends[-1], math.nextafter(ends[-1], 0))
    index = int(np.searchsorted(ends, point, "right"))
    start = ends[index - 1] if index else 0.0
    return index, (point - start) / (ends[index] - start)
