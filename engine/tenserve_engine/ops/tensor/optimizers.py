"""One step of gradient descent, for any number of tensors at once."""

import math
from collections.abc import Callable
from typing import Literal

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array, DType
from tenserve_engine.ops.registry import Declaration, PartialShape, op
from tenserve_engine.ops.shape_rules import broadcast_shapes
from tenserve_engine.ops.site import Site
from tenserve_engine.ops.tensor.operands import integer, scalar


def _declaration(states: int) -> Declaration:
    """After the rate and the step come all the weights, all the gradients, then each state."""

    def shapes(site: Site) -> list[PartialShape | None]:
        count = (len(site.given) - 2) // (2 + states)
        groups = [site.given[2 + index :: count] for index in range(count)]
        return [broadcast_shapes(*map(site.shape, group)) for group in groups * (1 + states)]

    def dtype(site: Site) -> DType:
        return site.dtype(2)

    return {"domain": "ai.onnx.preview.training", "shape": shapes, "dtype": dtype}


def _updated(
    update: Callable[..., tuple[Array, ...]], tensors: tuple[Array, ...], states: int
) -> tuple[Array, ...]:
    count, left_over = divmod(len(tensors), 2 + states)
    if left_over or not count:
        raise OperatorError(
            f"each weight needs {2 + states} tensors, but got {len(tensors)} in all"
        )
    results = [update(*np.broadcast_arrays(*tensors[index::count])) for index in range(count)]
    return tuple(tensor for kind in zip(*results, strict=True) for tensor in kind)


@op("Adagrad", **_declaration(states=1))
def adagrad(
    rate: Array,
    step: Array,
    /,
    *tensors: Array,
    decay_factor: float = 0.0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
) -> tuple[Array, ...]:
    decayed = float(scalar(rate, "R")) / (1 + integer(step, "T") * decay_factor)

    def update(x: Array, gradient: Array, squares: Array) -> tuple[Array, ...]:
        gradient = norm_coefficient * x + gradient
        squares = squares + gradient * gradient
        return x - decayed * gradient / (np.sqrt(squares) + epsilon), squares

    return _updated(update, tensors, states=1)


@op("Adam", **_declaration(states=2))
def adam(
    rate: Array,
    step: Array,
    /,
    *tensors: Array,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> tuple[Array, ...]:
    unbiased, steps = float(scalar(rate, "R")), integer(step, "T")
    if steps > 0:
        unbiased *= math.sqrt(1 - beta**steps) / (1 - alpha**steps)

    def update(x: Array, gradient: Array, mean: Array, squares: Array) -> tuple[Array, ...]:
        gradient = norm_coefficient * x + gradient
        mean = alpha * mean + (1 - alpha) * gradient
        squares = beta * squares + (1 - beta) * gradient * gradient
        moved = x - unbiased * mean / (np.sqrt(squares) + epsilon)
        return (1 - norm_coefficient_post) * moved, mean, squares

    return _updated(update, tensors, states=2)


@op("Momentum", **_declaration(states=1))
def momentum(
    rate: Array,
    step: Array,
    /,
    *tensors: Array,
    alpha: float,
    beta: float,
    mode: Literal["standard", "nesterov"],
    norm_coefficient: float,
) -> tuple[Array, ...]:
    size, weight = float(scalar(rate, "R")), beta if integer(step, "T") > 0 else 1.0

    def update(x: Array, gradient: Array, velocity: Array) -> tuple[Array, ...]:
        gradient = norm_coefficient * x + gradient
        velocity = alpha * velocity + weight * gradient
        direction = velocity if mode == "standard" else gradient + alpha * velocity
        return x - size * direction, velocity

    return _updated(update, tensors, states=1)
