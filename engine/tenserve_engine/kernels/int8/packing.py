"""Packs 8-bit weights into panels. The layout is the same for every microkernel."""

from typing import NamedTuple

import numpy as np

from tenserve_engine.ir import Array
from tenserve_engine.ir.dtypes import FLOAT32, INT8, INT16, INT32, UINT8
from tenserve_engine.ir.sizes import ceil_divide, round_up
from tenserve_engine.kernels.int8.job import LINES_PER_WORD, WIDTH, Header


class Filters(NamedTuple):
    """A product's constants. All but the first hold one number, or one for each filter."""

    levels: Array
    """[filter, line, pixel, channel of the group], in uint8 or int8."""
    zero_point: Array
    scale: Array
    bias: Array
    """An int32 bias joins the sums, and a float32 one their scaled values."""

    def signed(self) -> "Filters":
        if self.levels.dtype == INT8:
            return self
        return self._replace(
            levels=(self.levels ^ UINT8.type(128)).view(INT8),
            zero_point=self.zero_point.astype(INT32) - 128,
        )

    def joined(self, groups: int, count: int) -> "Filters":
        """With every `count` groups made one, in which a filter gives no weight to the others."""
        if count == 1:
            return self
        filters, *window, depth = self.levels.shape
        levels = np.empty((filters, *window, count, depth), self.levels.dtype)
        levels[:] = self.zero_point.reshape(-1, 1, 1, 1, 1)
        each = np.arange(filters)
        levels[each, :, :, each // (filters // groups) % count] = self.levels
        return self._replace(levels=levels.reshape(filters, *window, -1))

    @property
    def is_symmetric(self) -> bool:
        """Whether every zero point is 0 once the weights are int8."""
        return bool((self.zero_point == (0 if self.levels.dtype == INT8 else 128)).all())


def pack(filters: Filters, groups: int = 1) -> Array:
    """[panel, header and steps, WIDTH] int32, with each group's filters in panels of their own.

    If the weights have zero points, a last panel sums each row of the input.
    """
    panels = _panels(filters.signed(), groups)
    if filters.is_symmetric:
        return panels
    zero = np.zeros((), INT32)
    ones = Filters(np.ones((1, *filters.levels.shape[1:]), INT8), zero, zero, zero)
    return np.concatenate([panels, _panels(ones, 1)])


def pack_depthwise(filters: Filters) -> Array:
    """Each step holds a few lines of one column of the window.

    Less their zero points, weights may not fit in int8. They are then split into several windows.
    """
    channels, height, width, _ = filters.levels.shape
    rest = np.zeros((channels, round_up(height, LINES_PER_WORD), width), INT16)
    rest[:, :height] = filters.levels[..., 0].astype(INT16) - filters.zero_point.reshape(-1, 1, 1)
    parts = [rest.clip(-128, 127)]
    while (rest := rest - parts[-1]).any():
        parts.append(rest.clip(-128, 127))
    steps = np.stack(parts, 1).reshape(channels, -1, LINES_PER_WORD, width).swapaxes(2, 3)
    return _panels(filters._replace(levels=steps.astype(INT8), zero_point=np.zeros((), INT32)), 1)


def _panels(filters: Filters, groups: int) -> Array:
    count, *_, depth = filters.levels.shape
    levels = np.zeros((*filters.levels.shape[:-1], round_up(depth, 4)), INT8)
    levels[..., :depth] = filters.levels
    levels = levels.reshape(count, -1)
    sums = levels.sum(1, dtype=INT32)
    is_float = filters.bias.dtype == FLOAT32
    header = np.zeros((len(Header), count), INT32)
    header[Header.SUM] = sums
    header[Header.NEGATIVE_SUM] = np.minimum(levels, 0).sum(1, dtype=INT32)
    header[Header.ZERO_POINT] = filters.zero_point
    header[Header.CENTERED_SUM] = sums - header[Header.ZERO_POINT] * filters.levels[0].size
    header[Header.SCALE] = filters.scale.view(INT32)
    header[Header.FLOAT_BIAS if is_float else Header.INTEGER_BIAS] = filters.bias.view(INT32)

    width, steps = count // groups, levels.shape[1] // 4
    columns = np.zeros((groups, ceil_divide(width, WIDTH) * WIDTH, len(Header) + steps), INT32)
    columns[:, :width, : len(Header)] = header.T.reshape(groups, width, -1)
    columns[:, :width, len(Header) :] = levels.view(INT32).reshape(groups, width, -1)
    return np.ascontiguousarray(columns.reshape(-1, WIDTH, columns.shape[-1]).swapaxes(1, 2))


def safe_total(panels: Array) -> int:
    """How much activations may add up to before their products could overflow int16."""
    weights = panels[:, len(Header) :].view(INT8)
    return (2**15 - 1) // max(int(weights.max()), -int(weights.min()), 1)
