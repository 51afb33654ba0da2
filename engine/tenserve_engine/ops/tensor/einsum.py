"""Einsum."""

import math
import re
from collections.abc import Sequence
from functools import lru_cache, reduce
from typing import TypeAlias

import numpy as np

from tenserve_engine.errors import OperatorError
from tenserve_engine.ir import Array, Dim, Node, Shape, dims
from tenserve_engine.ops.budget import reserve
from tenserve_engine.ops.registry import op
from tenserve_engine.ops.site import Site
from tenserve_engine.ops.tensor.products import rounded_to, working_dtype
from tenserve_engine.ops.tensor.shared_rules import static

_Labels: TypeAlias = tuple[int, ...]

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")
# Below this many multiplications, numpy's direct loop beats planning matrix products.
_WORTH_PLANNING = 20_000


def _terms(equation: str, inputs: int) -> list[tuple[str, ...]]:
    """Each input's term and then the output's, as the letters before and after any ellipsis."""
    left, _, right = equation.replace(" ", "").partition("->")
    matches = [_TERM.fullmatch(term) for term in (*left.split(","), right)]
    if not all(matches) or len(matches) != inputs + 1:
        raise OperatorError(f"{equation!r} is not an equation for {inputs} inputs")
    return [match.groups("") for match in matches if match]


def _check_equation(node: Node) -> None:
    _terms(node.attributes["equation"], len(node.inputs))


@lru_cache(maxsize=1024)
def _parse(equation: str, ranks: tuple[int, ...]) -> tuple[list[_Labels], _Labels]:
    """Number the axes of each input and of the output, with ellipses written out."""
    *terms, result = _terms(equation, len(ranks))
    spans = [rank - len(head + tail) for (head, _, tail), rank in zip(terms, ranks, strict=True)]
    if any(
        span < 0 or (span and not dots) for span, (_, dots, _) in zip(spans, terms, strict=True)
    ):
        raise OperatorError(f"{equation!r} does not fit inputs of ranks {list(ranks)}")
    written = "".join(head + tail for head, _, tail in terms)
    letters, widest = sorted(set(written)), max(spans)
    if ">" not in equation:
        result = ("", "...", "".join(letter for letter in letters if written.count(letter) == 1))
    kept = result[0] + result[2]
    if len(set(kept)) != len(kept) or not set(kept) <= set(letters):
        raise OperatorError(f"each output label of {equation!r} must be an input's, used once")

    def numbered(term: Sequence[str], span: int) -> _Labels:
        head, tail = ([widest + letters.index(letter) for letter in part] for part in term[::2])
        return (*head, *range(widest - span, widest), *tail)

    return list(map(numbered, terms, spans)), numbered(result, widest if result[1] else 0)


def _label_sizes(inputs: Sequence[_Labels], shapes: Sequence[Shape]) -> dict[int, Dim]:
    found: dict[int, list[Dim]] = {}
    for labels, shape in zip(inputs, shapes, strict=True):
        for label, size in zip(labels, shape, strict=True):
            found.setdefault(label, []).append(size)
    return {label: reduce(dims.broadcast, sizes) for label, sizes in found.items()}


def _labels(site: Site) -> tuple[list[_Labels], _Labels]:
    return _parse(site["equation"], tuple(map(site.rank, site.given)))


def _einsum_shape(site: Site) -> Shape:
    inputs, output = _labels(site)
    sizes = _label_sizes(inputs, [site.shape(position) for position in site.given])
    return tuple(sizes[label] for label in output)


def _einsum_rows(site: Site, position: int, axis: int) -> int | None:
    inputs, output = _labels(site)
    label = inputs[position][axis]
    on_a_diagonal = any(labels.count(label) > 1 for labels in inputs)
    return output.index(label) if label in output and not on_a_diagonal else None


@op("Einsum", since=12, shape=_einsum_shape, rows=_einsum_rows, check=_check_equation)
def einsum(*operands: Array, equation: str) -> Array:
    inputs, output = _parse(equation, tuple(x.ndim for x in operands))
    try:
        sizes = _label_sizes(inputs, [x.shape for x in operands])
    except ValueError as error:
        shapes = " and ".join(str(list(x.shape)) for x in operands)
        raise OperatorError(f"shapes {shapes} do not fit {equation!r}: {error}") from None
    kept = math.prod(static(tuple(sizes[label] for label in output)))
    summed = math.prod(static(tuple(s for label, s in sizes.items() if label not in output)))
    working = working_dtype(summed, *operands)
    reserve(kept * working.itemsize)
    pairs = zip(operands, inputs, strict=True)
    arguments = [part for x, labels in pairs for part in (np.asarray(x, working), labels)]
    planned = len(operands) > 1 and kept * summed > _WORTH_PLANNING
    result = np.einsum(*arguments, output, optimize=planned)
    return rounded_to(np.asarray(result), operands[0].dtype)
