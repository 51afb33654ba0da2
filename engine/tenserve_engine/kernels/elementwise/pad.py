"""The kernel for Pad, which copies the input and then each margin."""

from typing import Any

import numpy as np

from tenserve_engine.decline import Decline
from tenserve_engine.device.launcher import Launcher
from tenserve_engine.ir import Array
from tenserve_engine.kernels.contract import Kernel
from tenserve_engine.kernels.elementwise.copies import Copier
from tenserve_engine.kernels.registry import KernelSite, kernel
from tenserve_engine.kernels.strides import layout_of, memory_order, stored_like
from tenserve_engine.ops.tensor.operands import along, integers
from tenserve_engine.ops.tensor.padding import amounts_by_axis


@kernel("Pad", float32=(0, 2))
def pad(site: KernelSite) -> Kernel | Decline:
    if not site.is_fixed(2, 3):
        return Decline("its fill value or its axes are not constants")
    value, axes, mode = site.constant(2), site.constant(3), site["mode"]
    if value is not None and value.size > 1:
        return Decline("its fill value is not one number")
    given = value.item() if value is not None and value.size else site.attributes.get("value", 0)
    fill, fixed_pads = np.array(given, np.float32), site.attributes.get("pads", ())
    chosen = None if axes is None else integers(axes, "axes")
    copier, fallback = Copier(site), site.fallback

    def copy_with_margins(launcher: Launcher, x: Array, *settings: Any) -> Array:
        pads = integers(settings[0], "pads") if settings else fixed_pads
        amounts = amounts_by_axis(pads, chosen, x.ndim)
        pairs = list(zip(x.shape, amounts, strict=True))
        if not (x.ndim and x.size and all(_covers(mode, size, *both) for size, both in pairs)):
            return fallback(launcher, "it crops, or a margin is wider than the input", x, *settings)
        shape = tuple(before + size + after for size, (before, after) in pairs)
        stored, order = stored_like(shape, memory_order(x.shape, [layout_of(x)]))
        out = launcher.empty(stored).transpose(order)
        inside = [slice(before, before + size) for size, (before, _) in pairs]
        copier.copy(launcher, x, out[*inside])
        for axis, (size, (before, after)) in enumerate(pairs):
            # Earlier axes are already padded, so their margins supply the corners.
            band = along(out, axis + 1, *inside[axis + 1 :])
            middle = along(band, axis, inside[axis])
            margins = slice(before), slice(before + size, None)
            for margin, source in zip(margins, _sources(mode, size, before, after), strict=True):
                values = fill if mode == "constant" else along(middle, axis, source)
                copier.copy(launcher, values, along(band, axis, margin))
        return out

    return Kernel(copy_with_margins, site.node.inputs, site.node.inputs[1:])


def _covers(mode: str, size: int, before: int, after: int) -> bool:
    """Whether each margin is one slice of the axis, or one value repeated."""
    widest = {"reflect": size - 1, "wrap": size}.get(mode, max(before, after))
    return 0 <= before <= widest and 0 <= after <= widest


def _sources(mode: str, size: int, before: int, after: int) -> tuple[slice, slice]:
    """The parts of an axis that its two margins repeat."""
    if mode == "reflect":
        return slice(before, 0, -1), slice(-2, -2 - after, -1)
    if mode == "wrap":
        return slice(size - before, size), slice(after)
    return slice(1), slice(-1, None)
