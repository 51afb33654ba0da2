"""The kernel for GroupQueryAttention where every sequence fills its cache, with no padding."""

from typing import Any

from tenserve_engine.device.workspace import current
from tenserve_engine.ir import Array
from tenserve_engine.ir.dtypes import FLOAT32
from tenserve_engine.kernels.attention.plan import Attender, Method
from tenserve_engine.kernels.attention.rotary import Rotator
from tenserve_engine.kernels.contract import Kernel
from tenserve_engine.kernels.elementwise.copies import Copier
from tenserve_engine.kernels.registry import Request, kernel
from tenserve_engine.ops.microsoft.decoder_attention import GroupQueryAttention
from tenserve_engine.ops.nn.attention.core import merge_heads
from tenserve_engine.ops.registry import MICROSOFT

_LENGTHS, _COS, _SIN = slice(5, 7), 7, 8


class _CachedAttention:
    def __init__(self, request: Request, operator: GroupQueryAttention) -> None:
        self._operator, self._reference = operator, request.reference
        self._attender, self._copier = Attender(request), Copier(request)
        self._rotator = Rotator(request, operator.interleaved)

    def __call__(self, *operands: Any) -> tuple[Array, ...]:
        return self._attend(*operands) or tuple(self._reference(*operands))

    def _attend(
        self,
        query: Array,
        key: Array | None,
        value: Array | None,
        past_key: Array,
        past_value: Array,
        last_indices: Array,
        total_length: Array,
        *tables: Array,
    ) -> tuple[Array, ...] | None:
        operator = self._operator
        query, key, value = operator.in_heads(query, key, value)
        batch, shared, tokens, width = key.shape
        if not key.size or value.shape != key.shape or past_key.ndim != 4:
            return None
        old = past_key.shape[2]
        total = old + tokens
        if not past_key.shape == past_value.shape == (batch, shared, old, width):
            return None
        if total_length.ravel().tolist() != [total]:
            return None
        if last_indices.ravel().tolist() != [total - 1] * batch:
            return None
        if operator.rotates and (total > len(tables[0]) or 2 * tables[0].shape[1] > width):
            return None

        workspace, copy = current.get(), self._copier.copy
        keys, values = (workspace.lasting((batch, shared, total, width), FLOAT32) for _ in range(2))
        copy(workspace, past_key, keys[:, :, :old])
        copy(workspace, past_value, values[:, :, :old])
        copy(workspace, value, values[:, :, old:])
        if operator.rotates:
            cos, sin = (table[None, old:total] for table in tables)
            unrotated, query = query, workspace.empty(query.shape)
            self._rotator.rotate(workspace, unrotated, cos, sin, query)
            self._rotator.rotate(workspace, key, cos, sin, keys[:, :, old:])
        else:
            copy(workspace, key, keys[:, :, old:])
        method = Method(operator.scale or width**-0.5, True, operator.heads // shared)
        attended = self._attender.attend(method, query, keys.swapaxes(2, 3), values)
        return None if attended is None else (merge_heads(attended), keys, values)


@kernel("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(request: Request) -> Kernel | None:
    operator, node = request.numpy_function, request.node
    if not isinstance(operator, GroupQueryAttention) or not operator.is_plain:
        return None
    if len(node.inputs) > _SIN + 1 or len(node.outputs) > 3 or None in node.inputs[3:5]:
        return None
    lengths = node.inputs[_LENGTHS]
    if any(value.dtype != FLOAT32 for value in node.operands if value not in lengths):
        return None
    if operator.rotates:
        cos, sin = request.constant(_COS), request.constant(_SIN)
        if cos is None or sin is None or cos.shape != sin.shape or cos.ndim != 2 or not cos.size:
            return None
    return Kernel(_CachedAttention(request, operator), list(node.inputs), lengths)
