"""Activations that other operators name in their attributes."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeAlias

import numpy as np

from tenserve_engine.ir import Array
from tenserve_engine.ops.tensor import activations
from tenserve_engine.ops.tensor.operands import require_choice

Activation: TypeAlias = Callable[[Array], Array]
"""Gives a new array."""


def affine(x: Array, /, *, alpha: float = 1.0, beta: float = 0.0) -> Array:
    return x * alpha + beta


def parametric_softplus(x: Array, /, *, alpha: float = 1.0, beta: float = 1.0) -> Array:
    return activations.softplus(np.asarray(x * beta)) * alpha


def scaled_tanh(x: Array, /, *, alpha: float = 1.0, beta: float = 1.0) -> Array:
    y: Array = alpha * np.tanh(x * beta)
    return y


_BY_NAME: dict[str, tuple[Callable[..., Array], tuple[str, ...]]] = {
    "affine": (affine, ("alpha", "beta")),
    "celu": (activations.celu, ("alpha",)),
    "clip": (activations.clip_by_attributes, ("min", "max")),
    "elu": (activations.elu, ("alpha",)),
    "hardsigmoid": (activations.hard_sigmoid, ("alpha", "beta")),
    "hardswish": (activations.hard_swish, ()),
    "leakyrelu": (activations.leaky_relu, ("alpha",)),
    "parametricsoftplus": (parametric_softplus, ("alpha", "beta")),
    "relu": (activations.relu, ()),
    "scaledtanh": (scaled_tanh, ("alpha", "beta")),
    "selu": (activations.selu, ("alpha", "gamma")),
    "sigmoid": (activations.sigmoid, ()),
    "softplus": (activations.softplus, ()),
    "softsign": (activations.softsign, ()),
    "tanh": (np.tanh, ()),
    "thresholdedrelu": (activations.thresholded_relu, ("alpha",)),
}


def named_activation(name: str, *parameters: Iterator[float | None]) -> Activation:
    """Takes from each iterator in turn one value, for as many parameters as the activation has."""
    require_choice("the activation", name.lower(), _BY_NAME)
    function, keywords = _BY_NAME[name.lower()]
    taken = zip(keywords, parameters, strict=False)
    given = {key: value for key, values in taken if (value := next(values, None)) is not None}
    return partial(function, **given) if given else function
