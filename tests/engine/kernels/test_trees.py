import numpy as np
import pytest

from tenserve_engine import InputError, load
from tests.support.forests import COMPARISONS, random_forest
from tests.support.planning import assert_kernels_agree, kernels_used

ORDERINGS = COMPARISONS[:4]


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE"])
@pytest.mark.parametrize(
    ("trees", "depth", "targets", "rows"),
    [(1, 1, 1, 1), (3, 0, 2, 2), (7, 4, 1, 40), (8, 5, 3, 9), (17, 3, 30, 5), (41, 11, 2, 1100)],
)
def test_forests_of_any_size(trees, depth, targets, rows, aggregate):
    sizes = {"trees": trees, "depth": depth, "targets": targets, "rows": rows}
    case = random_forest(trees, **sizes, modes=ORDERINGS, aggregate_function=aggregate)
    assert kernels_used(case.model, case.feeds) == {"kernels.trees.native.vote"}
    assert_kernels_agree(case.model, case.feeds)


@pytest.mark.parametrize(
    "unusual",
    [
        {"modes": COMPARISONS},
        {"modes": ORDERINGS, "aggregate_function": "MAX"},
        {"modes": ORDERINGS, "dtype": np.float64},
    ],
)
def test_other_forests_are_left_to_numpy(unusual):
    case = random_forest(1, trees=9, depth=4, targets=2, rows=30, **unusual)
    assert not kernels_used(case.model, case.feeds)
    assert_kernels_agree(case.model, case.feeds)


def test_no_rows():
    case = random_forest(1, trees=9, depth=4, targets=2, rows=0, modes=ORDERINGS)
    assert load(case.model, kernels=True).run(case.feeds)["y0"].shape == (0, 2)


def test_too_few_features_are_refused_before_the_kernel_runs():
    case = random_forest(1, trees=9, depth=4, targets=2, rows=3, modes=ORDERINGS)
    case.inputs[0] = case.inputs[0][:, :2]
    with pytest.raises(InputError, match="feature"):
        load(case.model, kernels=True).run(case.feeds)
