"""Seeded random graphs, made of the motifs that the optimizer fuses and near misses of them."""

import os

import numpy as np

from tests.support.random_graphs import edges, images, layers, pointwise, shaping
from tests.support.random_graphs.builder import Builder


def seeds(usual):
    """For a long run, set TENSERVE_TEST_SEEDS to a range such as `1000:5000`."""
    return range(*map(int, os.environ.get("TENSERVE_TEST_SEEDS", usual).split(":")))


def random_graph(seed):
    """A finished builder: ask it for the model and for inputs."""
    b = Builder(np.random.default_rng(seed))
    family, shape = b.pick(
        (layers, ("n", "s", b.width())),
        (layers, ("n", "s", b.width())),
        (layers, b.pick(("n", b.width()), (b.width(),))),
        (images, ("n", b.width(), "h", "w")),
        (images, ("n", b.width(), "h", "w")),
        (images, ("n", b.width(), "w")),
        (pointwise, b.pick((), ("s",), ("n", 1, "s"), ("n", 3, "s", 2))),
    )
    seen = [b.input(*shape)]
    for _ in range(b.pick(1, 2, 3, 4)):
        x = seen[-1]
        if b.chance(0.15):
            b.outputs.append(x.name)
            x = b.pick(*seen)
        if _fits(family, x.shape) and b.chance(0.7):
            motifs = family.MOTIFS
        else:
            motifs = pointwise.MOTIFS + (shaping.MOTIFS if x.shape else [])
        seen.append(b.pick(*motifs)(b, x))
    if seen[-1].shape and b.chance(0.4):
        seen.append(b.pick(*edges.MOTIFS)(b, seen[-1]))
    b.outputs.append(seen[-1].name)
    if b.chance(0.2):
        b.outputs.append(b.op("Identity", b.pick(*seen, b.weight(3))))
    return b


def _fits(family, shape):
    if family is images:
        return len(shape) in (3, 4) and isinstance(shape[1], int)
    return family is layers and bool(shape) and isinstance(shape[-1], int)
