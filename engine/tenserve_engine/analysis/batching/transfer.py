"""The roles of a node's outputs, from those of its inputs and the shapes that it gives."""

from collections.abc import Sequence
from dataclasses import dataclass

from tenserve_engine.analysis.batching.facts import (
    COUNTS,
    Batch,
    Mixed,
    Refusal,
    Role,
    Rows,
    Shared,
    is_list_of_maps,
)
from tenserve_engine.analysis.batching.reshapes import follow_reshape
from tenserve_engine.ir import Dim, Shape, TensorType, Value, dims
from tenserve_engine.ops import Operator
from tenserve_engine.ops.batch_rules import in_element_order
from tenserve_engine.ops.site import Site

# The one input at which an operator may be told the size of the batch: it only sizes the output.
_SIZE_INPUT = {
    "AffineGrid": 1,
    "ConstantOfShape": 0,
    "Expand": 1,
    "Reshape": 1,
    "Resize": 3,
    "Slice": 2,
    "Tile": 1,
}

# These take a fixed input of size 1 beside a single row, but do not stretch it over more.
NEVER_BROADCAST = frozenset({"Concat", "GRU", "GatherElements", "GridSample", "LSTM", "RNN"})

# tf2onnx writes this for "to the end".
_MORE_THAN_ANY_BATCH = 10**9

MIXES = "mixes, reorders or drops the rows of a batch"
_BY_ROW_COUNT = "gives a result that depends on the number of rows in a batch"


@dataclass(frozen=True, slots=True)
class Transfer:
    """One node, with its output shapes inferred. Skipped inputs are shared."""

    site: Site
    operator: Operator
    roles: Sequence[Role]
    batch: Batch

    def output_roles(self) -> list[Role]:
        name = self.operator.name
        for position, role in enumerate(self.roles):
            if role is COUNTS and position != _SIZE_INPUT.get(name):
                raise self.refusal(_BY_ROW_COUNT)
        rows = {p: role for p, role in enumerate(self.roles) if isinstance(role, Rows)}
        if not rows:
            return [self._sized_on_batch_axis(self._filled())]
        if self.operator.rows is in_element_order and list(rows) == [0]:
            return [self._sized_on_batch_axis(follow_reshape(self.site, rows[0], self.batch))]
        if name == "Slice":
            self._ignore_distant_end()
        if self.operator.rows is None:
            raise self.refusal("may mix the rows of a batch, since it reads them all at once")
        return self._kept_apart(rows)

    def refusal(self, predicate: str) -> Refusal:
        return Refusal.at(self.site.node, predicate)

    def _sized_on_batch_axis(self, rows: Rows) -> Rows:
        """On another axis, the batch size could vanish from the shape and yet fail some runs."""
        if self.operator.name in ("Expand", "Reshape") and COUNTS in self.roles:
            sizes = self.site.dims(1)
            aligned = enumerate(sizes, len(self.site.output_shape()) - len(sizes))
            if any(axis != rows.axis and self.batch.sways(size) for axis, size in aligned):
                raise self.refusal(_BY_ROW_COUNT)
        return rows

    def _filled(self) -> Rows:
        """A shared value repeated for every row."""
        name = self.operator.name
        if name not in ("ConstantOfShape", "Expand", "Tile"):
            raise self.refusal(_BY_ROW_COUNT)
        shape = self._shape(self.site.node.outputs[0])
        swayed = [axis for axis, size in enumerate(shape) if self.batch.sways(size)]
        if len(swayed) != 1 or self.batch.per_row(shape[swayed[0]]) is None:
            raise self.refusal(_BY_ROW_COUNT)
        (axis,) = swayed
        source = () if name == "ConstantOfShape" else self._shape(self.site.value(0))
        if ((1,) * len(shape) + source)[axis - len(shape)] == 1:
            return Rows(axis, None)
        if name != "Tile":
            raise self.refusal(_BY_ROW_COUNT)
        return Rows(axis)

    def _ignore_distant_end(self) -> None:
        output, size = self.site.node.outputs[0], self.batch.size
        clipped = dims.minimum(size, _MORE_THAN_ANY_BATCH)
        shape = tuple(size if dim == clipped else dim for dim in self._shape(output))
        output.type = TensorType(output.dtype, shape)

    def _kept_apart(self, rows: dict[int, Rows]) -> list[Role]:
        sizes = {self._shape(self.site.value(p))[role.axis] for p, role in rows.items()}
        outers = {role.outer for role in rows.values()} - {None}
        targets = [self._follow(position, role.axis) for position, role in rows.items()]
        if len(sizes) > 1 or len(outers) > 1:
            raise self.refusal("pairs the rows of a batch with other rows")
        size, outer = sizes.pop(), next(iter(outers), None)
        roles: list[Role] = []
        for index, found in enumerate(zip(*targets, strict=True)):
            try:
                axis = found[0]
                if axis is None or len(set(found)) > 1:
                    raise self.refusal(MIXES)
                self._check_shared_inputs(index, axis)
                self._check_output(self.site.node.outputs[index], axis, size)
                roles.append(self._sized_on_batch_axis(Rows(axis, outer)))
            except Refusal as refusal:
                roles.append(Mixed(str(refusal)))
        return roles

    def _follow(self, position: int, axis: int) -> tuple[int | None, ...]:
        """Where the operator's rule sends an axis, in each output."""
        assert self.operator.rows is not None
        count = len(self.site.node.outputs)
        found = self.operator.rows(self.site, position, axis)
        return (*found, *[None] * count)[:count] if isinstance(found, tuple) else (found,) * count

    def _check_shared_inputs(self, index: int, batch_axis: int) -> None:
        """An input that is walked together with the rows must look the same to each of them."""
        stretches = self.operator.name not in NEVER_BROADCAST
        for position in self.site.given:
            if isinstance(self.roles[position], Shared):
                value = self.site.value(position)
                for axis, size in enumerate(self._shape(value)):
                    if size == 1 and stretches:
                        continue
                    if self._follow(position, axis)[index] == batch_axis:
                        raise self.refusal(
                            f"pairs each row of a batch with its own part of {value.name!r}"
                        )

    def _check_output(self, output: Value, axis: int, size: Dim) -> None:
        if is_list_of_maps(output.type) and size == self.batch.size:
            return
        shape = self._shape(output)
        others = shape[:axis] + shape[axis + 1 :]
        if COUNTS not in self.roles:
            # The rule promises that each slice is made from one row alone, its shape included.
            self.batch.settle(others)
        if shape[axis : axis + 1] != (size,):
            raise self.refusal("may give more or fewer rows than it is given")
        if self.batch.sways(*others):
            raise self.refusal(_BY_ROW_COUNT)

    def _shape(self, value: Value) -> Shape:
        if value.shape is None:
            raise self.refusal(f"needs the rank of {value.name!r}, which is known only at run time")
        return value.shape
