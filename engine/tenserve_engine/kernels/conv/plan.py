"""Chooses the method for a convolution over one or two spatial axes."""

import numpy as np

from tenserve_engine.decline import Decline
from tenserve_engine.device.target import LANES, PANEL
from tenserve_engine.ir import Array
from tenserve_engine.kernels.contract import Kernel
from tenserve_engine.kernels.conv.base import Convolution
from tenserve_engine.kernels.conv.depthwise import Depthwise
from tenserve_engine.kernels.conv.direct import Direct
from tenserve_engine.kernels.conv.transposed import Transposed
from tenserve_engine.kernels.conv.winograd import Winograd
from tenserve_engine.kernels.registry import KernelSite, kernel
from tenserve_engine.ops.registry import FUSED

_WINOGRAD_CHANNELS = 24


def _weight_of(site: KernelSite) -> Array | Decline:
    weight = site.constant(1)
    if weight is None or not site.is_fixed(2):
        return Decline("the weight or the bias is not a constant")
    if weight.ndim not in (3, 4):
        return Decline(f"it has {weight.ndim - 2} spatial axes, not 1 or 2")
    return weight if weight.size else Decline("the weight is empty")


def _suits_winograd(site: KernelSite, weight: Array) -> bool:
    return (
        site["group"] == 1
        and weight.shape[2:] == (3, 3)
        and {*site["strides"], *site["dilations"]} <= {1}
        # A window must hold a pixel of the image, and a transform would spread infinite weights.
        and max(site["pads"], default=0) <= 2
        and min(weight.shape[:2]) >= _WINOGRAD_CHANNELS
        # The last panel must fill a vector.
        and not 0 < len(weight) % PANEL < LANES
        and bool(np.isfinite(weight).all())
    )


@kernel("Conv", domain=FUSED)
def convolution(site: KernelSite) -> Kernel | Decline:
    weight, groups = _weight_of(site), site["group"]
    if isinstance(weight, Decline):
        return weight
    if groups < 1 or len(weight) % groups:
        return Decline(f"{len(weight)} filters do not divide into {groups} groups")
    method: Convolution
    if weight.shape[:2] == (groups, 1) and groups > 1:
        method = Depthwise(site, weight)
    elif _suits_winograd(site, weight):
        method = Winograd(site, weight)
    else:
        method = Direct(site, weight)
    return Kernel(method, [site.input(0), site.input(3)], name=method.name)


@kernel("ConvTranspose", domain=FUSED)
def transposed_convolution(site: KernelSite) -> Kernel | Decline:
    weight = _weight_of(site)
    if isinstance(weight, Decline):
        return weight
    if site["group"] != 1:
        return Decline(f"it has {site['group']} groups, not 1")
    if site.input(3):
        return Decline("it has a residual")
    return Kernel(Transposed(site, weight), [site.input(0), None], name=Transposed.name)
