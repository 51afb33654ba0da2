"""Finds EmbeddingBag, which torch exports as a Loop with one iteration for each bag."""

from tenserve_engine.decline import Decline
from tenserve_engine.ir import Value
from tenserve_engine.passes.patterns import Pattern, ops
from tenserve_engine.passes.queries import input_of, is_float32, listed, producer_of
from tenserve_engine.passes.rewriter import Editor, Replacement, rule

_BAG = Pattern(name="bag")
_START = ops.Unsqueeze(ops.Gather(Pattern(name="starts"), _BAG))
_END = ops.Unsqueeze(ops.Gather(Pattern(name="ends"), _BAG))
_IDS = ops.Slice(Pattern(name="ids"), _START, _END).named("chosen_ids")
_WEIGHTS = ops.Slice(Pattern(name="weights"), _START, _END).named("chosen_weights")
_ROWS = ops.Gather(Pattern(name="table"), _IDS).named("rows")
_BODY = ops.any_of("ReduceSum", "ReduceMean", "ReduceMax")(
    _ROWS | ops.Mul(_ROWS, ops.Unsqueeze(_WEIGHTS).named("column"))
)
_RANKS = {"table": 2, "ids": 1, "starts": 1, "ends": 1, "weights": 1}


@rule(lambda count: ops.Loop(count))
def fuse_embedding_bag(edit: Editor, count: Value) -> Replacement:
    loop = edit.root
    body = loop.subgraphs["body"]
    if len(body.inputs) != 2 or len(body.outputs) != 2:
        return None
    (counter, going), (goes_on, result) = body.inputs, body.outputs
    conditions = loop.input(1), None if goes_on is going else goes_on
    if counter.rank or any(x and listed(x) != [True] for x in conditions):
        return None
    outer = dict(zip(body.captures, loop.captures, strict=True))
    for found in Editor(body, edit.operators).match(_BODY, result):
        operands = {name: found[name] for name in _RANKS if name in found}
        if found["bag"] is not counter or not _reduces_rows(edit, result, found):
            continue
        if any(x.constant is None and x not in outer for x in operands.values()):
            continue
        if any(x.rank != _RANKS[name] for name, x in operands.items()):
            continue
        table, ids, starts, ends, *weights = (outer.get(x, x) for x in operands.values())
        reduction = producer_of(result).op_type
        if is_float32(table, *weights):
            inputs = table, ids, starts, ends, count, *weights
            y = edit.fuse("EmbeddingBag", *inputs, reduction=reduction)
            producer_of(y).origins += tuple(x for node in body.nodes for x in node.origins)
            return y
        return Decline("an embedding bag needs a float32 table and weights")
    return None


def _reduces_rows(edit: Editor, result: Value, found: dict[str, Value]) -> bool:
    slices = (found[name] for name in ("chosen_ids", "chosen_weights") if name in found)
    return (
        all(listed(input_of(x, 4)) in ([], [1]) for x in slices)
        and edit.attributes(found["rows"])["axis"] == 0
        and ("column" not in found or edit.axes(found["column"]) in ([1], [-1]))
        and edit.axes(result) == [0]
        and not edit.attributes(result)["keepdims"]
    )


RULES = [fuse_embedding_bag]
