"""Keeps quantized models in integers.

A statically quantized file is first brought to one form, the standard operators between
DequantizeLinear and QuantizeLinear, with unsigned activations. Each such group then becomes an
operator on 8-bit integers. Whatever no rule takes is still right: it runs in float32.
"""

from tenserve_engine.ir import Graph
from tenserve_engine.passes.patterns import kind_of
from tenserve_engine.passes.quantized import activations, narrow_weights, products, qoperators
from tenserve_engine.passes.quantized.grids import DEQUANTIZE
from tenserve_engine.passes.rewriter import Rule
from tenserve_engine.storage.cache import Cache

GROUP_RULES = [*qoperators.RULES, *activations.RULES, *products.GROUP_RULES]
"""These need the weights as the file has them, so they come before those are folded."""


def has_groups(graph: Graph) -> bool:
    return not (DEQUANTIZE | qoperators.KINDS).isdisjoint(map(kind_of, graph.all_nodes()))


def product_rules(cache: Cache) -> list[Rule]:
    """The rules that run in the same sweep as those that give products their bias."""
    return [*narrow_weights.rules(cache), *products.RULES]
