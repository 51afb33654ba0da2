"""Kernels for LSTM and GRU with their usual activations."""

from functools import lru_cache

import numpy as np

from tenserve_engine.device.routine import RecurrentJob
from tenserve_engine.device.target import TILE_ROWS
from tenserve_engine.device.workspace import current
from tenserve_engine.ir import Array
from tenserve_engine.ir.dtypes import FLOAT32, INT32
from tenserve_engine.ir.sizes import ceil_divide
from tenserve_engine.kernels.contract import Kernel
from tenserve_engine.kernels.elementwise.copies import PLANS_KEPT, Copier
from tenserve_engine.kernels.gemm.dense import PackedProduct
from tenserve_engine.kernels.gemm.packing import packed
from tenserve_engine.kernels.partition import even_share, wanted_tasks
from tenserve_engine.kernels.registry import Request, kernel

_USUAL_ACTIVATIONS = {"LSTM": ("sigmoid", "tanh", "tanh"), "GRU": ("sigmoid", "tanh")}
_ZERO = np.zeros((), np.float32)


def _is_usual(request: Request, directions: int) -> bool:
    attributes, name = request.attributes, request.node.op_type
    activations = tuple(activation.lower() for activation in attributes["activations"])
    return (
        activations in ((), _USUAL_ACTIVATIONS[name] * directions)
        and attributes["clip"] is None
        and not (attributes["layout"] or attributes.get("input_forget") or request.input(7))
        and attributes.get("linear_before_reset", 1)
        and request.node.operands[0].dtype == FLOAT32
        and request.is_fixed(1, 2, 3)
    )


@kernel("LSTM", "GRU")
def recurrence(request: Request) -> Kernel | None:
    weight, recurrent, biases = (request.constant(position) for position in (1, 2, 3))
    directions = 2 if request["direction"] == "bidirectional" else 1
    if not _is_usual(request, directions) or weight is None or recurrent is None:
        return None
    has_cell = request.node.op_type == "LSTM"
    size, features = (array.shape[-1] if array.ndim else 0 for array in (recurrent, weight))
    width = (3 + has_cell) * size
    biases = np.zeros((directions, 2 * width), np.float32) if biases is None else biases
    shapes = (directions, width, features), (directions, width, size), (directions, 2 * width)
    if (weight.shape, recurrent.shape, biases.shape) != shapes or not size * features:
        return None
    if request["hidden_size"] not in (None, size):
        return None

    inputs = packed(request, "stacked rows", [weight], lambda: weight.reshape(-1, features).T)
    panels = packed(request, "transposes", [recurrent], lambda: recurrent.swapaxes(1, 2))
    project = PackedProduct(
        request,
        "kernels.gemm.native.product.floats",
        inputs,
        directions * width,
        biases[:, :width].ravel(),
    )
    bias, copier, reference = biases[:, width:].copy(), Copier(request), request.reference
    code = request.code(f"kernels.recurrent.native.{request.node.op_type.lower()}")
    reversed_only = request["direction"] == "reverse"

    def recur(x: Array, lengths: Array | None, *initial: Array | None) -> tuple[Array, ...]:
        steps, batch = (*x.shape, 0, 0)[:2]
        state_shape = directions, batch, size
        fits = x.shape[2:] == (features,) and all(
            s is None or s.shape == state_shape for s in initial
        )
        if not (fits and x.size and (lengths is None or _are_lengths(lengths, steps, batch))):
            return tuple(reference(x, weight, recurrent, biases, lengths, *initial))
        workspace = current.get()
        projected = project.multiply(workspace, *copier.rows(workspace, x), (steps, batch), None)
        states = [workspace.empty(state_shape) for _ in initial]
        for given, state in zip(initial, states, strict=True):
            copier.copy(workspace, _ZERO if given is None else given, state)
        out = workspace.empty((steps, *state_shape))
        job = _job(workspace.threads, steps, *state_shape, reversed_only)
        workspace.launch(code, job, projected, panels, bias, lengths, states[0], states[-1], out)
        return out, *states

    operands = [request.input(position) for position in (0, 4, 5, 6)[: 3 + has_cell]]
    return Kernel(recur, operands, operands[1:2])


def _are_lengths(lengths: Array, steps: int, batch: int) -> bool:
    plain = lengths.dtype == INT32 and lengths.shape == (batch,) and lengths.flags.c_contiguous
    return plain and lengths.min() >= 1 and lengths.max() <= steps


@lru_cache(maxsize=PLANS_KEPT)
def _job(
    threads: int, steps: int, directions: int, batch: int, size: int, reversed_only: bool
) -> RecurrentJob:
    cost = steps * directions * max(batch, 4) * 4 * size * size
    parts = ceil_divide(min(threads, wanted_tasks(cost, threads)), directions)
    task_rows = even_share(batch, min(ceil_divide(batch, parts), 8 * TILE_ROWS))
    return RecurrentJob(
        tasks=directions * ceil_divide(batch, task_rows),
        cost=cost,
        scratch=task_rows * (2 + 4 * size),
        steps=steps,
        batch=batch,
        hidden=size,
        directions=directions,
        first_is_reversed=reversed_only,
        task_rows=task_rows,
    )
