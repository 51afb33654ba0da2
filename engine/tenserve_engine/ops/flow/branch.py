"""If."""

from typing import Any

from tenserve_engine.ir import Array
from tenserve_engine.ops.flow.joins import Types, either
from tenserve_engine.ops.flow.operands import as_condition
from tenserve_engine.ops.registry import Body, op
from tenserve_engine.ops.site import Site, Unknown


def _types(site: Site) -> Types:
    if_true, if_false = site.infer(site["then_branch"], []), site.infer(site["else_branch"], [])
    try:
        return if_true if site.array(0).all() else if_false
    except Unknown:
        return list(map(either, if_true, if_false))


@op("If", types=_types, forwards=True)
def if_(condition: Array, /, *, then_branch: Body, else_branch: Body) -> tuple[Any, ...]:
    return tuple(then_branch() if as_condition(condition) else else_branch())
