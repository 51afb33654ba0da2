"""Convolution and pooling, with every attribute spelled out at its proper length."""

import operator
from collections.abc import Mapping
from typing import Any

from tenserve_engine.formats.rten.schema import OTHER_OPSETS
from tenserve_engine.formats.rten.writing.builder import (
    Builder,
    Refusal,
    fixed_sizes,
    operand,
    rewrites,
)
from tenserve_engine.ir import Node
from tenserve_engine.ops.nn.windows import TransposedWindow, Window


@rewrites("AveragePool", "Conv", "ConvInteger", "ConvTranspose", "MaxPool")
def _window(build: Builder, node: Node) -> None:
    attributes, transposed = node.attributes, node.op_type == "ConvTranspose"
    kernel = tuple(attributes.get("kernel_shape") or fixed_sizes(operand(node, 1), 2, "a kernel"))
    if len(kernel) not in (1, 2):
        raise Refusal(f"the format has windows of 1 or 2 dimensions, not {len(kernel)}")
    ones = (1,) * len(kernel)
    attributes["strides"] = attributes.get("strides") or ones
    attributes["dilations"] = attributes.get("dilations") or ones
    auto_pad = attributes.get("auto_pad")
    if auto_pad == "SAME_UPPER" and (not transposed or _scales_exactly(attributes, kernel)):
        attributes.pop("pads", None)
    else:
        if auto_pad in ("SAME_UPPER", "SAME_LOWER") or attributes.get("output_shape"):
            attributes["pads"] = _implied_pads(node, kernel)
        elif auto_pad == "VALID" or not attributes.get("pads"):
            attributes["pads"] = (0, 0) * len(kernel)
        attributes["auto_pad"] = "NOTSET"
        attributes.pop("output_shape", None)
    if node.op_type not in ("Conv", "ConvInteger") and attributes["dilations"] == ones:
        del attributes["dilations"]
    if node.op_type == "AveragePool" and node.version > OTHER_OPSETS["AveragePool"]:
        _leave_overhang_uncounted(build, node)


def _leave_overhang_uncounted(build: Builder, node: Node) -> None:
    """The format would count as padding what a window larger than the input lacks."""
    attributes, x = node.attributes, operand(node, 0)
    kernel, pads = attributes["kernel_shape"], attributes.get("pads")
    if not pads or not attributes.get("count_include_pad") or attributes.get("ceil_mode"):
        return
    before, after = pads[: len(kernel)], pads[len(kernel) :]
    sizes = x.shape[2:] if x.shape else [None] * len(kernel)
    axes = zip(sizes, kernel, attributes["strides"], before, after, strict=False)
    if any(
        stride > 1 and (size if isinstance(size, int) else 1) + first + last < span
        for size, span, stride, first, last in axes
    ):
        if any(pads):
            node.inputs[0] = build("Pad", x, [0, 0, *before, 0, 0, *after])
        attributes.update(count_include_pad=0, pads=(0,) * len(pads))


def _scales_exactly(attributes: Mapping[str, Any], kernel: tuple[int, ...]) -> bool:
    """Whether a transposed convolution gives input × stride, as the format's `Same` does."""
    adjusted = attributes.get("output_shape") or any(attributes.get("output_padding", ()))
    return not adjusted and all(map(operator.ge, kernel, attributes["strides"]))


def _implied_pads(node: Node, kernel: tuple[int, ...]) -> tuple[int, ...]:
    attributes, x = node.attributes, operand(node, 0)
    if node.op_type != "ConvTranspose":
        attributes.pop("ceil_mode", None)
        # With a stride of 1, the padding is the same for an input of any size.
        steady = max(attributes["strides"]) == 1
        sizes = kernel if steady else tuple(fixed_sizes(x, 2, "SAME_LOWER with strides"))
        geometry = Window.of(attributes).over(sizes, kernel)
        return (*geometry.before, *geometry.after)
    sizes = tuple(fixed_sizes(x, 2, "output_shape")) if attributes.get("output_shape") else kernel
    geometry = TransposedWindow.of(attributes).over(sizes, kernel)
    spans = zip(geometry.image, geometry.before, geometry.after, geometry.extent, strict=True)
    extra = tuple(size + before + after - extent for size, before, after, extent in spans)
    if any(extra):
        attributes["output_padding"] = extra
    return (*geometry.before, *geometry.after)
