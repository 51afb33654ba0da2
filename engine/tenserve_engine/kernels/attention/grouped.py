"""The kernel for GroupQueryAttention where every sequence fills its cache, with no padding."""

from typing import Any

from tenserve_engine.decline import Decline
from tenserve_engine.device.launcher import Launcher
from tenserve_engine.ir import Array
from tenserve_engine.ir.dtypes import FLOAT32
from tenserve_engine.kernels.attention.plan import AttentionKernel, AttentionOptions
from tenserve_engine.kernels.attention.rotary import Rotator
from tenserve_engine.kernels.contract import Kernel
from tenserve_engine.kernels.elementwise.copies import Copier
from tenserve_engine.kernels.registry import KernelSite, kernel
from tenserve_engine.ops.microsoft.decoder_attention import GroupQueryAttention
from tenserve_engine.ops.nn.attention.core import merge_heads
from tenserve_engine.ops.registry import MICROSOFT

_LENGTHS, _COS, _SIN = slice(5, 7), 7, 8


class _GroupedAttention:
    def __init__(self, site: KernelSite, operator: GroupQueryAttention) -> None:
        self._operator, self._fallback = operator, site.fallback
        self._attention, self._copier = AttentionKernel(site), Copier(site)
        self._rotator = Rotator(site, operator.interleaved)

    def __call__(self, launcher: Launcher, *operands: Any) -> tuple[Array, ...]:
        reason = "a sequence is padded, or the cache is not exactly full"
        outputs = self._attend(launcher, *operands)
        return outputs or tuple(self._fallback(launcher, reason, *operands))

    def _attend(
        self,
        launcher: Launcher,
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

        copy = self._copier.copy
        keys, values = (launcher.detached((batch, shared, total, width), FLOAT32) for _ in range(2))
        copy(launcher, past_key, keys[:, :, :old])
        copy(launcher, past_value, values[:, :, :old])
        copy(launcher, value, values[:, :, old:])
        if operator.rotates:
            cos, sin = (table[None, old:total] for table in tables)
            unrotated, query = query, launcher.empty(query.shape)
            self._rotator.rotate(launcher, unrotated, cos, sin, query)
            self._rotator.rotate(launcher, key, cos, sin, keys[:, :, old:])
        else:
            copy(launcher, key, keys[:, :, old:])
        options = AttentionOptions(operator.scale or width**-0.5, True, operator.heads // shared)
        attended = self._attention.attend(launcher, options, query, keys.swapaxes(2, 3), values)
        return None if attended is None else (merge_heads(attended), keys, values)


@kernel("GroupQueryAttention", domain=MICROSOFT, float32=(0, 1, 2, 3, 4, _COS, _SIN))
def grouped_query(site: KernelSite) -> Kernel | Decline:
    operator, node = site.numpy_function, site.node
    assert isinstance(operator, GroupQueryAttention)
    if not operator.is_plain or len(node.inputs) > _SIN + 1 or len(node.outputs) > 3:
        return Decline("it has a window, a cap, a bias or another rare option")
    if None in node.inputs[3:5]:
        return Decline("it has no past keys and values")
    if operator.rotates:
        cos, sin = site.constant(_COS), site.constant(_SIN)
        if cos is None or sin is None or cos.shape != sin.shape or cos.ndim != 2 or not cos.size:
            return Decline("its rotary tables are not two constant matrices of one shape")
    return Kernel(_GroupedAttention(site, operator), list(node.inputs), node.inputs[_LENGTHS])
