"""Replaces what tokens read of lengths, once attention is cached, with look-ups by position."""

from collections.abc import Iterable

from tenserve_engine.generation.rewrite.lengths import Lengths, Unrecognised
from tenserve_engine.ir import Dim, Expr, Node, Value, dims
from tenserve_engine.ir.dtypes import FLOAT16, FLOAT32, to_code
from tenserve_engine.ops.registry import FUSED
from tenserve_engine.passes.patterns import kind_of, microsoft, ops
from tenserve_engine.passes.queries import integers, listed
from tenserve_engine.passes.rewriter import Editor, Replacement, Rule, rule


def plain_sizes(lengths: Lengths) -> Rule:
    """Simplifies sizes that pass through a stored mask, such as `min(past + tokens, 1024)`."""
    past, tokens = extent = lengths.extent.shape or ()
    sources = tuple((s, axis) for axis, size in enumerate(extent) if (s := dims.as_symbol(size)))
    candidates = tokens, past + tokens, past

    def plain(size: Dim) -> Dim:
        if not isinstance(size, Expr) or size in candidates:
            return size
        return next((other for other in candidates if lengths.agree(size, other)), size)

    def simplify(edit: Editor) -> Replacement:
        attributes = edit.root.attributes
        if set(edit.root.operands) != {lengths.extent}:
            return None
        elements = tuple(map(plain, attributes["elements"]))
        if elements == attributes["elements"]:
            return None
        changed = attributes | {"elements": elements, "sources": sources}
        return edit.fuse("Dimensions", *[lengths.extent] * len(sources), **changed)

    return Rule(frozenset([(FUSED, "Dimensions")]), simplify)


class Tabulation:
    """A rule that gives each node that reads both tokens and lengths a look-up for the latter.

    It must see every node in order, in one sweep.
    """

    def __init__(self, lengths: Lengths, positions: Value, sources: Iterable[Value]) -> None:
        self._lengths, self._positions = lengths, positions
        self._of_tokens = {positions, *sources}
        self._of_lengths = set(lengths.feeds)
        self._looked_up: dict[Value, Value] = {}

    def __call__(self, edit: Editor) -> Replacement:
        node = edit.root
        reads_lengths = not self._of_lengths.isdisjoint(node.operands)
        if self._of_tokens.isdisjoint(node.operands):
            if reads_lengths:
                self._of_lengths.update(node.outputs)
            return None
        if not reads_lengths:
            self._of_tokens.update(node.outputs)
            return None
        if node.subgraphs:
            raise Unrecognised(f"{node} branches or loops on lengths")
        if kind_of(node) in (("", "Reshape"), ("", "Expand")):
            return _resized(edit, node)
        inputs = [self._look_up(edit, x) if x in self._of_lengths else x for x in node.inputs]
        return edit.add_node(
            node.op_type, node.domain, node.version, inputs, node.attributes, len(node.outputs)
        )

    def _look_up(self, edit: Editor, value: Value) -> Value:
        if value not in self._looked_up or not edit.exists(self._looked_up[value]):
            array, axis = self._lengths.table(value)
            found = Value.of(array)
            if axis is not None:
                found = edit.add("Gather", found, self._positions, axis=axis)
            self._looked_up[value] = found
        return self._looked_up[value]


def _resized(edit: Editor, node: Node) -> Value:
    """The same Reshape or Expand with a constant shape that leaves the number of tokens open."""
    x, shape = node.operands[0], edit.result.shape
    if shape is not None and x.shape is not None:
        if node.op_type == "Reshape" and sum(isinstance(size, Expr) for size in shape) <= 1:
            return edit.add("Reshape", x, integers(*(s if type(s) is int else -1 for s in shape)))
        own = (1,) * (len(shape) - len(x.shape)) + x.shape
        sizes = [1 if size == kept else size for size, kept in zip(shape, own, strict=False)]
        fixed = [size for size in sizes if isinstance(size, int)]
        if node.op_type == "Expand" and len(fixed) == len(shape):
            return edit.add("Expand", x, integers(*fixed))
    raise Unrecognised(f"{node} gives a shape that does not follow from the number of tokens")


@rule(lambda x: ops.RotaryEmbedding(x) | microsoft.RotaryEmbedding(x))
def look_up_angles(edit: Editor, x: Value) -> Replacement:
    """Take the look-up out of a rotation, so that all layers share one and kernels read no ids."""
    node, attributes = edit.root, edit.attributes(edit.result)
    ids, cos, sin = map(node.input, (1, 2, 3) if node.domain else (3, 1, 2))
    if not (ids and cos and sin and x.shape and cos.shape and ids.shape == (1, x.shape[-2])):
        return None
    pairs, width = cos.shape[-1], x.shape[-1]
    if not (isinstance(pairs, int) and isinstance(width, int) and x.dtype in (FLOAT16, FLOAT32)):
        return None
    heads, rotated = attributes["num_heads"], attributes["rotary_embedding_dim"]
    if rotated not in (0, 2 * pairs):
        return None
    if node.domain and not (heads and rotated):
        heads = width // (2 * pairs)
    angles = (edit.add("Gather", table, ids) for table in (cos, sin))
    y = edit.add(
        "RotaryEmbedding",
        *(edit.add("Cast", operand, to=to_code(FLOAT32)) for operand in (x, *angles)),
        interleaved=attributes["interleaved"],
        num_heads=heads,
        rotary_embedding_dim=rotated,
    )
    return edit.fuse("Narrow", y) if x.dtype == FLOAT16 else y


@rule(lambda x, index: ops.Unsqueeze(ops.Gather(x, index).named("last")))
def score_every_token(edit: Editor, x: Value, index: Value, last: Value) -> Replacement:
    """Undo an export's cut to the last token, since a step has a last token for each sequence."""
    is_last = index.rank == 0 and listed(index) == [-1] and edit.attributes(last)["axis"] == 1
    if not (is_last and x.shape and x.rank == 3 and edit.axes(edit.result) == [1]):
        return None
    return x if isinstance(x.shape[1], Expr) and _leads_only_to_fixed_shapes(edit) else None


def _leads_only_to_fixed_shapes(edit: Editor) -> bool:
    """Whether the root's result never meets the other tokens again."""
    following = {edit.result}
    for node in edit.graph.nodes:
        if not following.isdisjoint(node.operands):
            following.update(node.outputs)
    return all(v.shape is not None and not dims.symbols_of(*v.shape) for v in following)
