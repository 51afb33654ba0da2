import numpy as np
import pytest

from tests.support.arrays import normal
from tests.support.oracle import parse


@pytest.fixture(scope="session")
def sample():
    """A small model with weights of both sizes, a mask, shape arithmetic and nested subgraphs."""
    return parse(
        """
        g (float[batch, 4] x, int64[batch, 2] ids, bool[batch, 1] keep, bool go)
            => (float[batch, 6] y, int64[batch] best, bool[batch, 6] positive) {
            [embed] rows = Gather(table, ids)
            size = Shape<end = 1>(ids)
            shape = Concat<axis = 0>(size, rest)
            flat = Reshape(rows, shape)
            [project] product = MatMul(x, weight)
            sum = Add(product, flat)
            masked = Where(keep, sum, zero)
            y = If(go) <
                then_branch = t () => (float[batch, 6] total) {
                    total = Loop(three, go, masked) <
                        body = b (int64 i, bool on, float[batch, 6] so_far)
                            => (bool still, float[batch, 6] next) {
                            still = Identity(on)
                            next = Add(so_far, product)
                        }>
                },
                else_branch = e () => (float[batch, 6] negated) { negated = Neg(masked) }>
            best = ArgMax<axis = 1, keepdims = 0>(y)
            positive = Greater(y, zero)
        }
        """,
        table=normal(10, 3),
        weight=normal(4, 6),
        rest=[-1],
        zero=normal() * 0,
        three=3,
    )


@pytest.fixture(scope="session", params=[True, False], ids=["then", "else"])
def feeds(request):
    return {
        "x": normal(3, 4),
        "ids": np.array([[0, 9], [3, 3], [-1, 2]]),
        "keep": np.array([[True], [False], [True]]),
        "go": np.array(request.param),
    }
