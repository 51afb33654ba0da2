"""The kernel for rotary position embeddings, as one elementwise formula over both halves."""

import numpy as np

from tenserve_engine.device.workspace import Workspace, current
from tenserve_engine.ir import Array
from tenserve_engine.ir.dtypes import FLOAT32
from tenserve_engine.kernels.contract import Kernel
from tenserve_engine.kernels.elementwise.bytecode import program_of
from tenserve_engine.kernels.elementwise.copies import Copier, traversal
from tenserve_engine.kernels.registry import Request, kernel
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
    def __init__(self, request: Request, interleaved: bool) -> None:
        self._code, self._copier = (
            request.code("kernels.elementwise.native.formula.evaluate"),
            Copier(request),
        )
        self._program, self._interleaved = program_of(_ROTATION), interleaved

    def rotate(self, workspace: Workspace, x: Array, cos: Array, sin: Array, out: Array) -> None:
        """As `rotated`, into `out`. None of them is empty, and the angles fit `x`."""
        width = 2 * cos.shape[2]
        if width < x.shape[3]:
            self._copier.copy(workspace, x[..., width:], out[..., width:])
        own, target = self._halves(x[..., :width]), self._halves(out[..., :width])
        inputs = own, cos[:, None, :, None], own[..., ::-1, :], sin[:, None, :, None], _SIGNS
        layouts = [(array.shape, array.strides) for array in (target, *inputs)]
        job, table = traversal(workspace.threads, *layouts)
        workspace.launch(self._code, job, self._program, table, target, *inputs)

    def _halves(self, x: Array) -> Array:
        """A view as [..., member of the pair, pair]."""
        if self._interleaved:
            return x.reshape(*x.shape[:3], -1, 2).swapaxes(3, 4)
        return x.reshape(*x.shape[:3], 2, -1)


@kernel("RotaryEmbedding")
@kernel("RotaryEmbedding", domain=MICROSOFT)
def rotary_embedding(request: Request) -> Kernel | None:
    operator, node = request.numpy_function, request.node
    positions = request.input(1 if node.domain else 3)
    floats = [value for value in node.operands if value is not positions]
    if not isinstance(operator, Rotary) or any(value.dtype != FLOAT32 for value in floats):
        return None
    rotator, reference = Rotator(request, operator.interleaved), request.reference

    def rotate(x: Array, *others: Array) -> Array:
        heads, cos, sin = operator.operands(x, *others)
        if not heads.size or not cos.size:
            return reference(x, *others)
        workspace, (batch, count, tokens, width) = current.get(), heads.shape
        out = workspace.empty((batch, tokens, count, width)).swapaxes(1, 2)
        rotator.rotate(workspace, heads, cos, sin, out)
        return out if x.ndim == 4 else merge_heads(out)

    return Kernel(rotate, node.inputs, node.inputs[1:] if positions else ())
