import numpy as np
import pytest

from tests.support.arrays import ints, normal
from tests.support.oracle import case
from tests.support.planning import assert_kernels_agree, kernels_used

IMAGE = normal(2, 3, 5, 19)


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
@pytest.mark.parametrize(
    "pads", [(0, 0, 1, 2, 0, 0, 4, 18), (0, 0, 0, 0, 0, 0, 0, 3), (1, 2, 0, 0, 0, 1, 3, 0)]
)
def test_margins(mode, pads):
    padding = case("Pad", [IMAGE, ints(*pads), np.float32(1.5)], constants=(1, 2), mode=mode)
    assert kernels_used(padding.model, padding.feeds)
    assert_kernels_agree(padding.model, padding.feeds, tolerance=0)


@pytest.mark.parametrize(
    "padding",
    [
        case("Pad", [IMAGE], opset=10, pads=[0, 0, 1, 1, 0, 0, 2, 2], value=-3.0),
        case("Pad", [IMAGE, ints(2, 1), None, ints(-1)], constants=(1, 3), mode="reflect"),
        case("Pad", [IMAGE, ints(0, 0, 2, 1, 0, 0, 0, 1)], mode="edge"),
        case("Pad", [IMAGE, ints(0, 0, -1, 1, 0, 0, 0, -2)], constants=(1,)),
        case("Pad", [IMAGE, ints(0, 0, 7, 0, 0, 0, 0, 0)], constants=(1,), mode="edge"),
        case("Pad", [IMAGE[:0], ints(1, 0, 0, 0, 0, 0, 0, 0)], constants=(1,)),
    ],
    ids=["attributes", "axes", "pads-as-data", "cropping", "wide-edge", "empty"],
)
def test_other_forms(padding):
    assert_kernels_agree(padding.model, padding.feeds, tolerance=0)
