"""The kernel for rotary position embeddings, as one elementwise formula over both halves."""

import numpy as np

from tenserve_engine.device.launcher import Launcher
from tenserve_engine.ir import Array
from tenserve_engine.kernels.contract import Kernel
from tenserve_engine.kernels.elementwise.bytecode import program_of
from tenserve_engine.kernels.elementwise.copies import Copier
from tenserve_engine.kernels.elementwise.job import EVALUATE, formula_inputs
from tenserve_engine.kernels.elementwise.traversal import traversal
from tenserve_engine.kernels.registry import KernelSite, kernel
from tenserve_engine.kernels.strides import layout_of
from tenserve_engine.ops.fused.formula import Formula, Operation
from tenserve_engine.ops.nn.attention.core import merge_heads
from tenserve_engine.ops.nn.attention.rotary import Rotary
from tenserve_engine.ops.registry import MICROSOFT

_OWN, _COS, _PARTNER, _SIN, _SIGN, _STRAIGHT, _CROSSED, _SIGNED = range(8)
_ROTATION = Formula(
    5,
    (
        Operation("Mul", (_OWN, _COS)),
        Operation("Mul", (_PARTNER, _SIN)),
        Operation("Mul", (_CROSSED, _SIGN)),
        Operation("Add", (_STRAIGHT, _SIGNED)),
    ),
)
_SIGNS = np.array([[-1], [1]], np.float32)


class Rotator:
    """Launches the rotation of each pair of a head's elements by its position's angle."""

    def __init__(self, site: KernelSite, interleaved: bool) -> None:
        self._code, self._copier = (
            site.link(EVALUATE),
            Copier(site),
        )
        self._program, self._interleaved = program_of(_ROTATION), interleaved

    def rotate(self, launcher: Launcher, x: Array, cos: Array, sin: Array, out: Array) -> None:
        """Write the rotation of `x` into `out`. No array is empty, and the angles fit `x`."""
        width = 2 * cos.shape[2]
        if width < x.shape[3]:
            self._copier.copy(launcher, x[..., width:], out[..., width:])
        own, target = self._halves(x[..., :width]), self._halves(out[..., :width])
        inputs = own, cos[:, None, :, None], own[..., ::-1, :], sin[:, None, :, None], _SIGNS
        job, table = traversal(launcher.threads, *map(layout_of, (target, *inputs)))
        operands = formula_inputs(inputs)
        launcher.launch(
            self._code, job, program=self._program, layout=table, out=target, **operands
        )

    def _halves(self, x: Array) -> Array:
        """A view as [..., member of the pair, pair]."""
        if self._interleaved:
            return x.reshape(*x.shape[:3], -1, 2).swapaxes(3, 4)
        return x.reshape(*x.shape[:3], 2, -1)


@kernel("RotaryEmbedding", float32=(0, 1, 2))
@kernel("RotaryEmbedding", domain=MICROSOFT, float32=(0, 2, 3))
def rotary(site: KernelSite) -> Kernel:
    operator, node = site.numpy_function, site.node
    positions = site.input(1 if node.domain else 3)
    assert isinstance(operator, Rotary)
    rotator, fallback = Rotator(site, operator.interleaved), site.fallback

    def rotate(launcher: Launcher, x: Array, *others: Array) -> Array:
        heads, cos, sin = operator.operands(x, *others)
        if not heads.size or not cos.size:
            return fallback(launcher, "the input is empty", x, *others)
        batch, count, tokens, width = heads.shape
        out = launcher.empty((batch, tokens, count, width)).swapaxes(1, 2)
        rotator.rotate(launcher, heads, cos, sin, out)
        return out if x.ndim == 4 else merge_heads(out)

    return Kernel(rotate, node.inputs, node.inputs[1:] if positions else ())
