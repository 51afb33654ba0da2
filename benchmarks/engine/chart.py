"""Draws time ratios as an SVG that reads on light and dark pages."""

from collections.abc import Mapping, Sequence
from html import escape

_LABELS, _UNIT, _ROW, _BAR, _TOP = 220, 340, 30, 11, 62
_COLOURS = "#2f6fde", "#e08a1e", "#3a9d5d", "#a35bd1"


def ratio_chart(ratios: Mapping[str, Sequence[float]], threads: Sequence[int]) -> str:
    """`ratios` has, for each case, one ratio for each count of threads."""
    longest = max(1.0, *(ratio for row in ratios.values() for ratio in row))
    row_height = _ROW + _BAR * (len(threads) - 2)
    width, height = round(_LABELS + longest * _UNIT + 70), _TOP + row_height * len(ratios) + 10
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        'font-family="system-ui, sans-serif" font-size="12" fill="#24292f" role="img">',
        f'<rect width="{width}" height="{height}" rx="6" fill="#fff"/>',
        _text(12, 22, "Time as a share of ONNX Runtime's (shorter is faster)", 'font-weight="600"'),
    ]
    for index, count in enumerate(threads):
        x = _LABELS + 90 * index
        parts.append(_bar(x, 34, _BAR, index))
        parts.append(_text(x + 16, 44, f"{count} thread{'s' * (count > 1)}"))
    parity = _LABELS + _UNIT
    parts.append(f'<path d="M{parity} {_TOP - 8}V{height - 8}" stroke="#8c959f"/>')
    parts.append(_text(parity, 44, "ONNX Runtime", 'text-anchor="middle"'))
    for row, (name, values) in enumerate(ratios.items()):
        top = _TOP + row * row_height
        parts.append(_text(_LABELS - 10, top + _BAR + 4, name, 'text-anchor="end"'))
        for index, ratio in enumerate(values):
            y, length = top + index * _BAR, ratio * _UNIT
            parts.append(_bar(_LABELS, y, length, index))
            style = 'font-size="10" fill="#fff" text-anchor="end"'
            parts.append(_text(_LABELS + length - 4, y + 9, f"{ratio:.2f}", style))
    return "\n".join([*parts, "</svg>\n"])


def _bar(x: float, y: float, length: float, series: int) -> str:
    colour = _COLOURS[series % len(_COLOURS)]
    return f'<rect x="{x}" y="{y}" width="{length:.1f}" height="{_BAR - 1}" fill="{colour}"/>'


def _text(x: float, y: float, content: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" {style}>{escape(content)}</text>'
