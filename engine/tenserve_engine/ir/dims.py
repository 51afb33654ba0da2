"""Symbolic dimensions: integer polynomials over symbols and functions of them.

Equal expressions have equal values. Unequal ones may too, so `a != b` proves nothing.
"""

from __future__ import annotations

import itertools
import operator
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias
from weakref import WeakValueDictionary

# Past these an expression becomes unknown, which keeps analysis linear on any graph.
_MAX_WEIGHT = 600
_MAX_COEFFICIENT = 2**70

_serials = itertools.count()


class Atom:
    """A factor that cannot be simplified further. Atoms compare by identity."""

    def __init__(self, symbols: frozenset[Symbol], weight: int, nonnegative: bool) -> None:
        self.serial = next(_serials)
        self.symbols = symbols
        self.weight = weight
        self.nonnegative = nonnegative


class Symbol(Atom):
    """A size that an input chooses or, if `opaque`, one that analysis could not work out."""

    def __init__(self, name: str, *, opaque: bool, nonnegative: bool = True) -> None:
        super().__init__(frozenset([self]), 1, nonnegative)
        self.name = name
        self.opaque = opaque

    def __str__(self) -> str:
        return self.name or "?"


class _Call(Atom):
    def __init__(
        self, function: Callable[..., int], arguments: tuple[Dim, ...], nonnegative: bool
    ) -> None:
        weight = 1 + sum(a.weight if isinstance(a, Expr) else 1 for a in arguments)
        super().__init__(symbols_of(*arguments), weight, nonnegative)
        self.function = function
        self.arguments = arguments

    def __str__(self) -> str:
        return f"{self.function.__name__.lstrip('_')}({', '.join(map(str, self.arguments))})"


_Monomial: TypeAlias = tuple[Atom, ...]


class Expr:
    """A dimension that is not a known integer. Arithmetic gives an `int` when symbols cancel."""

    __slots__ = ("_hash", "symbols", "terms", "weight")

    def __init__(self, terms: dict[_Monomial, int]) -> None:
        self.terms = terms
        self.symbols = frozenset(s for term in terms for atom in term for s in atom.symbols)
        self.weight = sum(1 + sum(atom.weight for atom in term) for term in terms)
        self._hash = hash(frozenset(terms.items()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.terms == other.terms

    def __bool__(self) -> bool:
        raise TypeError("a symbolic dimension has no truth value")

    def __add__(self, other: Dim) -> Dim:
        terms = dict(self.terms)
        for term, factor in _terms(other).items():
            terms[term] = terms.get(term, 0) + factor
        return _normalized(terms)

    def __mul__(self, other: Dim) -> Dim:
        terms: dict[_Monomial, int] = {}
        for (left, a), (right, b) in itertools.product(self.terms.items(), _terms(other).items()):
            term = _monomial(left + right)
            terms[term] = terms.get(term, 0) + a * b
        return _normalized(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _floor_divide(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self

    def __repr__(self) -> str:
        def spell(term: _Monomial, factor: int) -> str:
            parts = [str(factor)] if factor != 1 or not term else []
            return "*".join(parts + [str(atom) for atom in term]).replace("-1*", "-")

        ordered = sorted(self.terms.items(), key=lambda item: -len(item[0]))
        return " + ".join(itertools.starmap(spell, ordered)).replace("+ -", "- ")


Dim: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Dim, ...]

_calls: WeakValueDictionary[object, _Call] = WeakValueDictionary()
_calls_lock = threading.Lock()


def symbol(name: str = "") -> Expr:
    """A new size, unrelated to every other whatever its name."""
    return Expr({(Symbol(name, opaque=False),): 1})


def unknown(*, nonnegative: bool = True) -> Expr:
    """A new size that may depend on anything, the values in tensors included."""
    return Expr({(Symbol("", opaque=True, nonnegative=nonnegative),): 1})


def apply(function: Callable[..., int], *arguments: Dim, nonnegative: bool = True) -> Dim:
    """`function(*arguments)`, left unevaluated while an argument is symbolic.

    The function must be pure and defined at module level, since it is compared by identity.
    """
    if not any(isinstance(argument, Expr) for argument in arguments):
        return function(*arguments)
    with _calls_lock:
        call = _calls.setdefault((function, arguments), _Call(function, arguments, nonnegative))
    return _normalized({(call,): 1})


def symbols_of(*dims: Dim) -> frozenset[Symbol]:
    return frozenset(s for dim in dims if isinstance(dim, Expr) for s in dim.symbols)


def as_symbol(dim: Dim) -> Symbol | None:
    """The symbol that `dim` consists of, if it is nothing more."""
    atom = _as_atom(dim)
    return atom if isinstance(atom, Symbol) else None


def is_determined(*dims: Dim) -> bool:
    """Whether the shapes of the graph's inputs are enough to fix these sizes."""
    return not any(s.opaque for s in symbols_of(*dims))


def is_nonnegative(dim: Dim) -> bool:
    """True only where that is certain."""
    return all(
        factor >= 0 and all(atom.nonnegative for atom in term)
        for term, factor in _terms(dim).items()
    )


def product(dims: Iterable[Dim]) -> Dim:
    coefficient, symbolic = 1, []
    for dim in dims:
        if isinstance(dim, Expr):
            symbolic.append(dim)
        else:
            coefficient *= dim
    result: Dim = coefficient
    for dim in symbolic:
        result = dim if result == 1 else dim * result
    return result


def minimum(a: Dim, b: Dim) -> Dim:
    if is_nonnegative(b - a):
        return a
    if is_nonnegative(a - b):
        return b
    return _combine(min, a, b, nonnegative=is_nonnegative(a) and is_nonnegative(b))


def maximum(a: Dim, b: Dim) -> Dim:
    if is_nonnegative(a - b):
        return a
    if is_nonnegative(b - a):
        return b
    return _combine(max, a, b, nonnegative=is_nonnegative(a) or is_nonnegative(b))


def broadcast(a: Dim, b: Dim) -> Dim:
    """The size that two sizes broadcast to, given that they do."""
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    if isinstance(a, int) and isinstance(b, int):
        raise ValueError(f"sizes {a} and {b} do not broadcast")
    if isinstance(a, int) or isinstance(b, int):
        return a if isinstance(a, int) else b
    for size, other in (a, b), (b, a):
        if _is_capped(other, size):
            return size
    return _combine(_broadcast, a, b, nonnegative=True)


def _is_capped(capped: Dim, size: Dim) -> bool:
    """Whether it is `min(size, n)`, which then broadcasts with `size` only by equalling it or 1."""
    atom = _as_atom(capped)
    if not isinstance(atom, _Call) or atom.function is not min or size not in atom.arguments:
        return False
    return all(x == size or (isinstance(x, int) and x >= 1) for x in atom.arguments)


def evaluate(dim: Dim, sizes: Mapping[Symbol, int]) -> int:
    """The value of `dim`; raises KeyError if it needs a symbol that `sizes` lacks."""
    if not isinstance(dim, Expr):
        return dim
    total = 0
    for term, factor in dim.terms.items():
        for atom in term:
            if isinstance(atom, _Call):
                factor *= atom.function(*[evaluate(argument, sizes) for argument in atom.arguments])
            else:
                assert isinstance(atom, Symbol)
                factor *= sizes[atom]
        total += factor
    return total


def _broadcast(*sizes: int) -> int:
    return next((size for size in sizes if size != 1), 1)


def _combine(function: Callable[..., int], a: Dim, b: Dim, *, nonnegative: bool) -> Dim:
    """Apply an associative, commutative and idempotent function, in one canonical form."""
    operands: set[Dim] = set()
    for dim in (a, b):
        atom = _as_atom(dim)
        nested = isinstance(atom, _Call) and atom.function is function
        operands.update(atom.arguments if nested and isinstance(atom, _Call) else [dim])
    return apply(function, *sorted(operands, key=_canonical_order), nonnegative=nonnegative)


def _canonical_order(dim: Dim) -> list[tuple[list[int], int]]:
    return sorted(([atom.serial for atom in term], factor) for term, factor in _terms(dim).items())


def _floor_divide(a: Dim, b: Dim) -> Dim:
    if isinstance(b, Expr):
        exact = _divide_exactly(a, b)
        if exact is not None:
            return exact
    elif b > 0:
        terms = _terms(a)
        whole = _normalized({term: f // b for term, f in terms.items() if f % b == 0 or not term})
        rest = a - whole * b
        return whole + apply(operator.floordiv, rest, b, nonnegative=is_nonnegative(rest))
    return apply(operator.floordiv, a, b, nonnegative=is_nonnegative(a) and is_nonnegative(b))


def _divide_exactly(a: Dim, b: Expr) -> Dim | None:
    """Polynomial long division, or None if it leaves a remainder."""

    def leading(dim: Dim) -> tuple[_Monomial, int]:
        return max(_terms(dim).items(), key=lambda t: (len(t[0]), [x.serial for x in t[0][::-1]]))

    divisor, divisor_factor = leading(b)
    quotient: Dim = 0
    for _ in range(_MAX_WEIGHT):
        if a == 0:
            return quotient
        term, factor = leading(a)
        if factor % divisor_factor or Counter(divisor) - Counter(term):
            break
        left = _monomial((Counter(term) - Counter(divisor)).elements())
        step = _normalized({left: factor // divisor_factor})
        quotient, a = quotient + step, a - step * b
    return None


def _as_atom(dim: Dim) -> Atom | None:
    if isinstance(dim, Expr) and len(dim.terms) == 1:
        ((term, factor),) = dim.terms.items()
        if factor == 1 and len(term) == 1:
            return term[0]
    return None


def _monomial(atoms: Iterable[Atom]) -> _Monomial:
    return tuple(sorted(atoms, key=lambda atom: atom.serial))


def _terms(dim: Dim) -> dict[_Monomial, int]:
    return dim.terms if isinstance(dim, Expr) else {(): operator.index(dim)}


def _normalized(terms: dict[_Monomial, int]) -> Dim:
    terms = {term: factor for term, factor in terms.items() if factor}
    if not any(terms):
        return terms.get((), 0)
    expr = Expr(terms)
    if expr.weight > _MAX_WEIGHT or max(map(abs, terms.values())) > _MAX_COEFFICIENT:
        return unknown(nonnegative=is_nonnegative(expr))
    return expr
