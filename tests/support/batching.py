"""The batch proof's claim, checked by running: joined requests get the answers they get alone."""

from contextlib import suppress
from itertools import pairwise

import numpy as np

from tests.support.oracle import assert_same

ROUNDING = 1e-5
"""How far a merged answer may be from a solo one, as a share of the largest value."""


def row_count(request, batching):
    axes = batching.input_axes.items()
    return next(request[name].shape[axis] for name, axis in axes if axis is not None)


def run_merged(run, batching, requests):
    """Each request's part of one run on them all."""
    joined = {
        name: requests[0][name]
        if axis is None
        else np.concatenate([r[name] for r in requests], axis)
        for name, axis in batching.input_axes.items()
    }
    outputs = run(joined)
    bounds = np.cumsum([0] + [row_count(request, batching) for request in requests]).tolist()

    def part(name, start, stop):
        value, axis = outputs[name], batching.output_axes[name]
        if axis is None:
            return value
        if isinstance(value, list):
            assert len(value) == bounds[-1], name
            return value[start:stop]
        assert value.shape[axis] == bounds[-1], name
        return value.take(range(start, stop), axis)

    return [{name: part(name, *span) for name in batching.output_axes} for span in pairwise(bounds)]


def assert_rows_kept_apart(run, batching, requests, *, rounding=ROUNDING, may_refuse=()):
    """Merged answers match solo ones, and keep every bit when the other requests change.

    `may_refuse` is the error, if any, by which a run may turn down the noise that they become.
    """
    merged = run_merged(run, batching, requests)
    for request, answers in zip(requests, merged, strict=True):
        alone = run(request)
        for name, answer in answers.items():
            assert_same(
                answer, alone[name], rtol=0, atol=rounding * _largest(alone[name]), label=name
            )

    rng = np.random.default_rng(0)
    kept = len(requests) // 2
    spoilers = [
        lambda x: (rng.standard_normal(x.shape) * 100).astype(x.dtype),
        lambda x: np.full_like(x, np.nan),
    ]
    for spoil in spoilers:
        spoiled = [
            request if index == kept else _spoiled(request, requests[kept], batching, spoil)
            for index, request in enumerate(requests)
        ]
        with suppress(may_refuse):
            assert_same(run_merged(run, batching, spoiled)[kept], merged[kept], rtol=0, atol=0)


def _spoiled(request, model_request, batching, spoil):
    """Floats become noise. Other values may be indices, so they are borrowed from valid rows."""
    rows = range(row_count(request, batching))

    def changed(name, axis):
        if axis is None:
            return request[name]
        if request[name].dtype.kind == "f":
            return spoil(request[name])
        return model_request[name].take(rows, axis, mode="wrap")

    return {name: changed(name, axis) for name, axis in batching.input_axes.items()}


def _largest(value):
    if not isinstance(value, np.ndarray):
        return 1
    if "float" not in value.dtype.name:
        return 0
    magnitudes = np.abs(value.astype(np.float64))
    return magnitudes.max(where=np.isfinite(magnitudes), initial=0)
