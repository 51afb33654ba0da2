"""Which model gives way when the loaded ones would pass `--max-model-memory`."""

from collections.abc import Iterable
from typing import Any

from tenserve.serving.model import ServedModel


def bytes_held(models: Iterable[ServedModel]) -> int:
    return sum(model.memory.private + model.memory.mapped for model in models)


def measure_all(models: Iterable[ServedModel]) -> None:
    for model in models:
        model.measure()


def expected_size(fingerprint: Any) -> int:
    """A guess for a model that has never been loaded: its files, and its weights packed."""
    return 2 * sum(size for _, size, *_ in fingerprint)


def next_to_unload(models: Iterable[ServedModel]) -> ServedModel | None:
    """The least recently used idle model or, if none is idle, the one whose requests are oldest.

    A model with sequences would lose their state, and a pipeline holds nothing.
    """
    movable = (model for model in models if not model.sequences and not model.pipeline)
    return min(movable, key=lambda model: (model.is_leased, model.last_used), default=None)
