import operator
import random

from tenserve_engine.ir import dims

A, B = dims.symbol("a"), dims.symbol("b")
OPERATIONS = [
    *((f, f) for f in (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)),
    (dims.minimum, min),
    (dims.maximum, max),
]


def test_expressions_evaluate_as_integers_do():
    rng = random.Random(0)
    for _ in range(1000):
        a, b = rng.randrange(12), rng.randrange(12)
        sizes = {dims.as_symbol(A): a, dims.as_symbol(B): b}
        pool = [(A, a), (B, b), *((n, n) for n in (1, 2, 3, -2))]
        for _ in range(5):
            (x, x_value), (y, y_value) = rng.choices(pool, k=2)
            symbolic, concrete = rng.choice(OPERATIONS)
            if y_value or concrete not in (operator.floordiv, operator.mod):
                dim, value = symbolic(x, y), concrete(x_value, y_value)
                assert not dims.is_determined(dim) or dims.evaluate(dim, sizes) == value
                assert value >= 0 or not dims.is_nonnegative(dim)
                pool += [(dim, value)] * dims.is_determined(dim)


def test_what_cancels_is_recognised():
    assert (A + B) * A * 12 // ((B + A) * A * 3) == 4
    assert dims.broadcast(dims.broadcast(A, B), A) == dims.broadcast(B, A)
    assert dims.broadcast(A, dims.minimum(A, 512)) == A
    assert dims.symbol("a") != A


def test_an_expression_that_grows_without_bound_becomes_unknown():
    dim = A + B
    for _ in range(200):
        dim = dim * dim // 3 + A
    assert not dims.is_determined(dim)
