"""Gives attention masks the form in which they pack best."""

from tenserve_engine.ir import Graph, Value
from tenserve_engine.ops import Registry
from tenserve_engine.ops.registry import FUSED
from tenserve_engine.passes.patterns import kind_of
from tenserve_engine.passes.queries import integers
from tenserve_engine.passes.rewriter import Editor, Replacement, Rule

_MOST_MASK_NODES = 16
_ELEMENTWISE = frozenset(
    {"Add", "And", "Cast", "Equal", "Formula", "Mul", "Narrow", "Not", "Or", "Sub", "Where"}
)


def narrow_masks(graph: Graph, operators: Registry) -> None:
    Editor(graph, operators).sweep([Rule(frozenset({(FUSED, "Attention")}), _Narrowing())])


class _Narrowing:
    """Exporters expand a mask of keys over all queries, and only then make it a term of the scores.

    Without the `Expand` it stays a value of each token, and is computed for all requests at once.
    """

    def __init__(self) -> None:
        self._narrowed: dict[Value, Value] = {}

    def __call__(self, edit: Editor) -> Replacement:
        query, keys, values, mask = map(edit.root.input, range(4))
        if mask is None or query is None or query.shape is None or query.rank != 4:
            return None
        if (edit.result.shape or ())[:3] != query.shape[:3]:
            return None
        if mask not in self._narrowed:
            narrow = _unexpanded(edit, mask, _MOST_MASK_NODES, {})
            if narrow.rank is not None and narrow.rank < 4:
                narrow = edit.add("Unsqueeze", narrow, integers(*range(4 - narrow.rank)))
            self._narrowed[mask] = self._narrowed[narrow] = narrow
        if self._narrowed[mask] is mask:
            return None
        operands = query, keys, values, self._narrowed[mask]
        return edit.fuse("Attention", *operands, **edit.root.attributes)


def _unexpanded(edit: Editor, value: Value, depth: int, done: dict[Value, Value]) -> Value:
    """A value that broadcasts to this one, with no `Expand` among its elementwise ancestors."""
    node = value.producer
    if node is None or not depth or len(node.outputs) > 1:
        return value
    if value not in done:
        done[value] = value
        if kind_of(node) == ("", "Expand") and node.operands[1].contents is not None:
            done[value] = _unexpanded(edit, node.operands[0], depth - 1, done)
        elif node.op_type in _ELEMENTWISE:
            inputs = [x and _unexpanded(edit, x, depth - 1, done) for x in node.inputs]
            if inputs != node.inputs:
                arguments = node.op_type, node.domain, node.version, inputs, node.attributes
                (done[value],) = edit.add_node(*arguments)
    return done[value]
