"""Which of a decoder's inputs and outputs is which, by the names that all exporters share."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tenserve_engine.analysis.shapes import infer_shapes
from tenserve_engine.errors import LoadError
from tenserve_engine.ir import Array, Dim, Graph, Value
from tenserve_engine.ir.dtypes import is_integer
from tenserve_engine.ops import Registry

USES_CACHE = "use_cache_branch"
KEPT_LOGITS = ("logits_to_keep", "num_logits_to_keep")

# What each holds for one unpadded sequence, given the lengths of its past and of its new tokens.
_COUNTERS: dict[str, Callable[[int, int], Array]] = {
    "attention_mask": lambda past, new: np.ones(past + new),
    "position_ids": lambda past, new: np.arange(past, past + new),
    "cache_position": lambda past, new: np.arange(past, past + new),
    "past_sequence_length": lambda past, _: np.array(past),
    USES_CACHE: lambda past, _: np.array(past > 0),
    **dict.fromkeys(KEPT_LOGITS, lambda _, __: np.array(0)),
}
_CACHE_NAME = re.compile(r"(past|present)(?:_key_values?)?(.*)")


@dataclass(frozen=True)
class Ports:
    """A decoder's inputs and outputs, by their roles."""

    tokens: Value
    logits: Value
    presents: dict[Value, Value]
    """For each past input, the output that is fed back to it."""
    past_shapes: dict[Value, list[int | None]]
    """The shape of each past input for one sequence, with None for its length."""
    counters: tuple[Value, ...]
    """The inputs that follow from lengths alone, such as the mask and the positions."""
    gives_cache: bool
    """Whether it has present outputs, which mark it as a decoder even if it takes no past."""

    @classmethod
    def of(cls, graph: Graph, operators: Registry) -> "Ports":
        """Raises `LoadError` if the graph does not have a decoder's inputs and outputs."""
        pasts, presents = _by_layer(graph.inputs, "past"), _by_layer(graph.outputs, "present")
        counters = tuple(value for value in graph.inputs if value.name in _COUNTERS)
        others = [value for value in graph.inputs if value not in (*counters, *pasts.values())]
        tokens = next(filter(_holds_ids, others), None)
        logits = next((value for value in graph.outputs if value.name == "logits"), None)
        if tokens is None:
            raise _not_a_decoder("no input takes token ids as [batch, token]")
        if logits is None:
            raise _not_a_decoder("it has no output named 'logits'")
        for value in others:
            if value is not tokens:
                raise _not_a_decoder(f"nothing says what to give its input {value.name!r}")
        for layer, past in pasts.items():
            if layer not in presents:
                raise _not_a_decoder(f"no output continues its input {past.name!r}")
        for value in (*counters, *pasts.values()):
            if value.dtype is None or value.shape is None:
                raise _not_a_decoder(f"its input {value.name!r} has no declared type and rank")
            # Such a mask carries causality itself, so a row of ones would show tokens the future.
            if value.name == "attention_mask" and len(value.shape) > 2:
                raise _not_a_decoder(
                    f"its input 'attention_mask' has rank {value.rank}; "
                    "export it with a mask of [batch, token]"
                )
        pairs = {past: presents[layer] for layer, past in pasts.items()}
        return cls(
            tokens, logits, pairs, _past_shapes(graph, pairs, operators), counters, bool(presents)
        )


def counter_value(counter: Value, past: int, new: int) -> Array:
    """What to feed one of `Ports.counters`, given the lengths of the past and the new tokens."""
    elements = _COUNTERS[counter.name](past, new).astype(counter.dtype)
    return elements.reshape((1,) * ((counter.rank or 0) - elements.ndim) + elements.shape)


def _past_shapes(
    graph: Graph, presents: dict[Value, Value], operators: Registry
) -> dict[Value, list[int | None]]:
    # Some exports leave more than batch and length open. Their presents show those sizes.
    found: dict[Dim, int] = {}
    if any(sum(type(size) is not int for size in past.shape or ()) > 2 for past in presents):
        copy = graph.extract(graph.inputs, list(presents.values()))
        infer_shapes(copy, operators)
        for past, present in zip(presents, copy.outputs, strict=True):
            pairs = zip(past.shape or (), present.shape or (), strict=False)
            found |= {own: size for own, size in pairs if isinstance(size, int)}
        copy.unlink()
    shapes = {}
    for past in presents:
        shape = [size if isinstance(size, int) else found.get(size) for size in past.shape or ()]
        if shape.count(None) > 1 or shape[:1] == [None]:
            shape[shape.index(None)] = 1
        shapes[past] = shape
    return shapes


def _holds_ids(value: Value) -> bool:
    return value.rank == 2 and value.dtype is not None and is_integer(value.dtype)


def _by_layer(values: list[Value], tense: str) -> dict[str, Value]:
    matches = ((_CACHE_NAME.fullmatch(v.name), v) for v in values if v.name not in _COUNTERS)
    return {match[2]: value for match, value in matches if match and match[1] == tense}


def _not_a_decoder(cause: str) -> LoadError:
    return LoadError(f"the model cannot generate: {cause}")
