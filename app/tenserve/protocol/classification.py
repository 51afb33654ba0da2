"""The protocol's `classification` extension."""

import math
from typing import Any

import numpy as np

from tenserve.errors import InvalidRequest
from tenserve.serving.model import ServedModel
from tenserve.wire.datatypes import TEXT, Array, datatype_of


def class_labels(model: ServedModel, name: str) -> list[Any] | None:
    spec = model.outputs.get(name)
    return model.config.labels.get(name) or (list(spec.labels) if spec and spec.labels else None)


def best_classes(model: ServedModel, name: str, scores: Array, count: int) -> Array:
    """The best classes of each row as `value:index[:label]`, best first."""
    if scores.dtype.kind in "OUc":
        raise InvalidRequest(f"output {name!r} is {datatype_of(scores.dtype)}, so has no classes")
    has_rows = scores.ndim > 1 or (scores.ndim == 1 and model.max_batch_size > 0)
    rows = scores.reshape((len(scores), math.prod(scores.shape[1:])) if has_rows else (1, -1))
    best = np.argsort(-rows.astype(np.float64), axis=1, kind="stable")[:, : min(count, rows.size)]
    labels = class_labels(model, name) or []
    spell = "{:d}" if scores.dtype.kind in "iub" else "{:f}"
    values = np.take_along_axis(rows, best, 1).ravel().tolist()
    texts = [
        f"{spell.format(value)}:{index}" + (f":{labels[index]}" if index < len(labels) else "")
        for value, index in zip(values, best.ravel().tolist(), strict=True)
    ]
    classes = np.array(texts, TEXT).reshape(best.shape)
    # As in Triton, a model that does not batch gives a flat list for its one row.
    return classes[0] if len(classes) == 1 and not model.max_batch_size else classes
