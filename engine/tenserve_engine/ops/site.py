"""What an operator's rules may ask about one of its nodes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array, DType, Graph, Node, Shape, Value, ValueType, dtypes


class Unknown(Exception):
    """A rule needs something that analysis does not know, so its own result is unknown too."""


@dataclass(slots=True)
class Site:
    """A node during analysis. Inputs go by position; asking for what is not known raises."""

    node: Node
    attributes: dict[str, Any]
    """With the operator's defaults filled in."""
    function: Callable[[], Callable[..., Any]]
    """Gives the operator's numpy function with its attributes bound."""
    infer: Callable[[Graph, Sequence[ValueType | None]], list[ValueType | None]]
    """Gives a subgraph's output types from its input types."""

    def __getitem__(self, attribute: str) -> Any:
        return self.attributes[attribute]

    def has(self, position: int) -> bool:
        return self.node.input(position) is not None

    @property
    def given(self) -> list[int]:
        """The positions of the inputs that are not skipped."""
        return [position for position, value in enumerate(self.node.inputs) if value is not None]

    def value(self, position: int) -> Value:
        value = self.node.input(position)
        if value is None:
            raise Unknown
        return value

    def dtype(self, position: int) -> DType:
        dtype = self.value(position).dtype
        if dtype is None:
            raise Unknown
        return dtype

    def shape(self, position: int) -> Shape:
        shape = self.value(position).shape
        if shape is None:
            raise Unknown
        return shape

    def rank(self, position: int) -> int:
        return len(self.shape(position))

    def output_shape(self, index: int = 0) -> Shape:
        """For `values` and `rows` rules, which run after the shape rule."""
        shape = self.node.outputs[index].shape
        if shape is None:
            raise Unknown
        return shape

    def elements(self, position: int) -> Array:
        """An input's contents, which may hold symbolic dimensions."""
        elements = self.value(position).contents
        if elements is None:
            raise Unknown
        return elements

    def array(self, position: int) -> Array:
        """An input's contents, with nothing symbolic in them."""
        elements = self.elements(position)
        if elements.dtype == object and self.dtype(position) != dtypes.STRING:
            raise Unknown
        return elements

    def ints(self, position: int) -> tuple[int, ...]:
        return tuple(int(element) for element in self.array(position).flat)

    def dims(self, position: int) -> Shape:
        """An integer input's contents as dimensions, flattened."""
        return tuple(np.ravel(self.elements(position)).tolist())


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise OperatorError(f"axis {axis} is outside a tensor of rank {rank}")
    return axis % rank
