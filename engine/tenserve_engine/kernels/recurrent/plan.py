"""Kernels for LSTM and GRU with their usual activations."""

from functools import lru_cache

import numpy as np

from tenserve_engine.decline import Decline
from tenserve_engine.device.launcher import Launcher
from tenserve_engine.device.routine import JOBS_KEPT, POINTER, Region
from tenserve_engine.device.target import TILE_ROWS
from tenserve_engine.ir import Array
from tenserve_engine.ir.dtypes import INT32
from tenserve_engine.ir.sizes import ceil_divide
from tenserve_engine.kernels.contract import Kernel
from tenserve_engine.kernels.elementwise.copies import Copier
from tenserve_engine.kernels.gemm.dense import PackedProduct
from tenserve_engine.kernels.gemm.job import FLOAT_PRODUCT
from tenserve_engine.kernels.gemm.packing import packed
from tenserve_engine.kernels.partition import even_share, wanted_tasks
from tenserve_engine.kernels.recurrent.job import GRU, LSTM, RecurrentJob
from tenserve_engine.kernels.registry import KernelSite, kernel

_USUAL_ACTIVATIONS = {"LSTM": ("sigmoid", "tanh", "tanh"), "GRU": ("sigmoid", "tanh")}
_ZERO = np.zeros((), np.float32)


def _rare_option(site: KernelSite, directions: int) -> str | None:
    """The name of an option of the node that the kernel lacks, if it has one."""
    attributes = site.attributes
    activations = tuple(activation.lower() for activation in attributes["activations"])
    usual = _USUAL_ACTIVATIONS[site.node.op_type] * directions
    options = {
        "other activations": activations not in ((), usual),
        "a clip": attributes["clip"] is not None,
        "the batch first": attributes["layout"],
        "coupled input and forget gates": attributes.get("input_forget"),
        "peepholes": site.input(7),
        "linear_before_reset=0": not attributes.get("linear_before_reset", 1),
    }
    return next((name for name, is_used in options.items() if is_used), None)


@kernel("LSTM", "GRU", float32=(0, 1, 2, 3, 5, 6))
def recurrence(site: KernelSite) -> Kernel | Decline:
    weight, recurrent, biases = (site.constant(position) for position in (1, 2, 3))
    directions = 2 if site["direction"] == "bidirectional" else 1
    if option := _rare_option(site, directions):
        return Decline(f"it has {option}")
    if weight is None or recurrent is None or not site.is_fixed(3):
        return Decline("a weight or the bias is not a constant")
    has_cell = site.node.op_type == "LSTM"
    size, features = (array.shape[-1] if array.ndim else 0 for array in (recurrent, weight))
    width = (3 + has_cell) * size
    biases = np.zeros((directions, 2 * width), np.float32) if biases is None else biases
    shapes = (directions, width, features), (directions, width, size), (directions, 2 * width)
    if (weight.shape, recurrent.shape, biases.shape) != shapes or not size * features:
        return Decline("its weights are empty, or their shapes do not fit together")
    if site["hidden_size"] not in (None, size):
        return Decline("hidden_size does not match the weights")

    inputs = packed(site, "stacked rows", [weight], lambda: weight.reshape(-1, features).T)
    panels = packed(site, "transposes", [recurrent], lambda: recurrent.swapaxes(1, 2))
    project = PackedProduct(
        site, FLOAT_PRODUCT, inputs, directions * width, biases[:, :width].ravel()
    )
    bias, copier, fallback = biases[:, width:].copy(), Copier(site), site.fallback
    code = site.link(LSTM if has_cell else GRU)
    reversed_only = site["direction"] == "reverse"

    def recur(
        launcher: Launcher, x: Array, lengths: Array | None, *initial: Array | None
    ) -> tuple[Array, ...]:
        steps, batch = (*x.shape, 0, 0)[:2]
        state_shape = directions, batch, size
        fits = x.shape[2:] == (features,) and all(
            s is None or s.shape == state_shape for s in initial
        )
        if not (fits and x.size and (lengths is None or _are_lengths(lengths, steps, batch))):
            reason = "the input is empty, or a shape or a length does not fit"
            return tuple(
                fallback(launcher, reason, x, weight, recurrent, biases, lengths, *initial)
            )
        projected = project.multiply(launcher, *copier.rows(launcher, x), (steps, batch), None)
        states = [launcher.empty(state_shape) for _ in initial]
        for given, state in zip(initial, states, strict=True):
            copier.copy(launcher, _ZERO if given is None else given, state)
        out = launcher.empty((steps, *state_shape))
        job = _job(launcher.threads, steps, *state_shape, reversed_only)
        launcher.launch(
            code,
            job,
            projected=projected,
            panels=panels,
            bias=bias,
            lengths=lengths,
            hidden=states[0],
            cell=states[-1],
            out=out,
        )
        return out, *states

    operands = [site.input(position) for position in (0, 4, 5, 6)[: 3 + has_cell]]
    return Kernel(recur, operands, operands[1:2], f"recurrent.{site.node.op_type.lower()}")


def _are_lengths(lengths: Array, steps: int, batch: int) -> bool:
    plain = lengths.dtype == INT32 and lengths.shape == (batch,) and lengths.flags.c_contiguous
    return plain and lengths.min() >= 1 and lengths.max() <= steps


@lru_cache(maxsize=JOBS_KEPT)
def _job(
    threads: int, steps: int, directions: int, batch: int, size: int, reversed_only: bool
) -> RecurrentJob:
    cost = steps * directions * max(batch, 4) * 4 * size * size
    parts = ceil_divide(min(threads, wanted_tasks(cost, threads)), directions)
    task_rows = even_share(batch, min(ceil_divide(batch, parts), 8 * TILE_ROWS))
    return RecurrentJob(
        tasks=directions * ceil_divide(batch, task_rows),
        cost=cost,
        steps=steps,
        batch=batch,
        hidden=size,
        directions=directions,
        first_is_reversed=reversed_only,
        task_rows=task_rows,
        table=Region(task_rows, POINTER),
        carried=Region(task_rows * 4 * size),
    )
