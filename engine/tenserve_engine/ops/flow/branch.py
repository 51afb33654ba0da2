"""If."""

from typing import Any

from tenserve_engine.ir import Array
from tenserve_engine.ops.flow.joins import Types, either
from tenserve_engine.ops.flow.operands import as_condition, check_arity
from tenserve_engine.ops.registry import Body, op
from tenserve_engine.ops.site import Site, Unknown


def _types(site: Site) -> Types:
    # A branch that takes inputs is refused when it runs.
    if_true, if_false = (
        site.infer(branch, [None] * len(branch.inputs))
        for branch in (site["then_branch"], site["else_branch"])
    )
    try:
        return if_true if site.array(0).all() else if_false
    except Unknown:
        return list(map(either, if_true, if_false))


@op("If", types=_types)
def if_(
    condition: Array, /, *, then_branch: Body, else_branch: Body, output_count: int
) -> tuple[Any, ...]:
    branch = then_branch if as_condition(condition) else else_branch
    check_arity(branch, 0, output_count)
    return tuple(branch())
