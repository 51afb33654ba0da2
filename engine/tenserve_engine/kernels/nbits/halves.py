"""The kernel for dense layers whose weights lose nothing in 16 bits.

Those of a float16 file do, and so do those of a model that was trained in bfloat16 and exported
in float32. Half the memory makes a few rows nearly twice as quick, and no answer changes a bit.
"""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from tenserve_engine.decline import Decline
from tenserve_engine.device.target import PANEL, TARGET
from tenserve_engine.ir import Array
from tenserve_engine.kernels.contract import Kernel
from tenserve_engine.kernels.gemm.packing import panels_of
from tenserve_engine.kernels.nbits.floats import ExpandedProduct
from tenserve_engine.kernels.registry import KernelSite, kernel
from tenserve_engine.ops.registry import FUSED

# Smaller weights stay in the cache as float32.
_FEWEST_WEIGHTS = 2**17
_SAMPLE = 8

_Narrowing: TypeAlias = Callable[[Array], Array | None]
"""Gives a weight's 16 bits, or None if they would change it."""


@kernel("Linear", domain=FUSED, first=True)
def halves(site: KernelSite) -> Kernel | Decline:
    weight = site.constant(1)
    if weight is None or not site.is_fixed(2) or weight.size < _FEWEST_WEIGHTS or len(weight) % 2:
        return Decline("the weight is not a large constant")
    depth, columns = weight.shape
    for name, narrow in FORMATS.items():
        if narrow(weight[:_SAMPLE]) is None:
            continue

        def build(narrow: _Narrowing = narrow) -> Array:
            bits = narrow(weight)
            return np.zeros(0, np.uint32) if bits is None else panels_of(bits).view(np.uint32)

        panels = site.cache.array(f"{name} in panels of {PANEL}", [weight], build)
        if panels.size:
            product = ExpandedProduct(site, name, panels, (depth, columns, 2), site.constant(2))
            operands = [site.input(0), site.input(3)]
            return Kernel(product.over_rows(depth), operands, name=f"nbits.{name}")
    return Decline("the weight needs 32 bits")


def _as_bfloat16(weight: Array) -> Array | None:
    bits = weight.view(np.uint32)
    return None if bits.astype(np.uint16).any() else (bits >> 16).astype(np.uint16)


@np.errstate(over="ignore")
def _as_float16(weight: Array) -> Array | None:
    narrow = weight.astype(np.float16)
    return narrow.view(np.uint16) if np.array_equal(narrow, weight) else None


FORMATS: dict[str, _Narrowing] = {"bfloat16": _as_bfloat16}
if TARGET.has("f16c") or TARGET.has("neon"):
    FORMATS["float16"] = _as_float16
