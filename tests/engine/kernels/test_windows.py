import numpy as np
import pytest

from tenserve_engine import InputError, RunOptions, load
from tests.support.arrays import normal
from tests.support.oracle import Case, parse
from tests.support.planning import assert_kernels_agree, planned_operators

SAME = {"pads": [1, 1, 1, 1]}
CONVOLUTIONS = {
    "pointwise": ((2, 20, 9, 7), (33, 20, 1, 1), {}),
    "pointwise-strided": ((1, 16, 9, 8), (16, 16, 1, 1), {"strides": [2, 2]}),
    "pointwise-padded": ((1, 16, 1, 1), (70, 16, 1, 1), {"pads": [0, 1, 0, 0]}),
    "one-pixel": ((1, 40, 1, 1), (200, 40, 1, 1), {}),
    "first-layer": ((2, 3, 33, 31), (10, 3, 7, 7), {"strides": [2, 2], "pads": [3, 2, 1, 3]}),
    "first-layer-unpadded": ((1, 3, 16, 16), (20, 3, 4, 4), {"strides": [4, 4]}),
    "deep-taps": ((1, 130, 6, 5), (17, 130, 3, 2), {"auto_pad": "SAME_LOWER"}),
    "deep-channels": ((1, 500, 4, 4), (9, 500, 2, 2), {}),
    "dilated": ((1, 5, 12, 12), (8, 5, 3, 3), {"dilations": [2, 3], "pads": [4, 1, 0, 5]}),
    "grouped": ((2, 12, 7, 7), (30, 4, 3, 3), {"group": 3, **SAME}),
    "multiplier": ((1, 6, 7, 7), (12, 1, 3, 3), {"group": 6}),
    "winograd-large-tiles": ((2, 32, 23, 18), (48, 32, 3, 3), SAME),
    "winograd-small-tiles": ((3, 48, 7, 5), (32, 48, 3, 3), SAME),
    "winograd-odd-pads": ((1, 32, 14, 13), (80, 32, 3, 3), {"pads": [0, 2, 3, 0]}),
    "winograd-ragged-channels": ((2, 27, 12, 10), (25, 27, 3, 3), SAME),
    "winograd-deep": ((1, 400, 9, 9), (88, 400, 3, 3), SAME),
    "winograd-wide-pads": ((1, 32, 14, 13), (80, 32, 3, 3), {"pads": [0, 2, 2, 0]}),
    "depthwise": ((2, 43, 11, 14), (43, 1, 3, 3), {"group": 43, **SAME}),
    "depthwise-strided": ((1, 32, 15, 21), (32, 1, 5, 5), {"group": 32, "strides": [2, 2], **SAME}),
    "depthwise-all-padding": ((1, 3, 2, 2), (3, 1, 2, 2), {"group": 3, "pads": [3, 3, 3, 3]}),
    "line": ((2, 24, 301), (20, 24, 5), {"dilations": [3], "pads": [6, 2]}),
    "line-of-samples": ((1, 1, 500), (18, 1, 64), {"strides": [32]}),
    "line-depthwise": ((1, 17, 900), (17, 1, 7), {"group": 17, "dilations": [2], "pads": [6, 6]}),
    "no-images": ((0, 4, 5, 5), (6, 4, 3, 3), {}),
}


@pytest.mark.parametrize("activation", ["Relu", "HardSwish"])
@pytest.mark.parametrize(("x", "w", "attributes"), CONVOLUTIONS.values(), ids=CONVOLUTIONS)
def test_convolutions_with_all_that_they_absorb(x, w, attributes, activation):
    bare = Case("Conv", [normal(*x), normal(*w)], attributes, constants=(1,))
    out = load(bare.model, kernels=False).run(bare.feeds)["y0"].shape
    listed = ", ".join(f"{k} = {v!r}".replace("'", '"') for k, v in attributes.items())
    model = parse(
        f"""g (float{list(x)} x, float{list(out)} r) => (float{list(out)} y) {{
            raw = Conv{f"<{listed}>" if listed else ""}(x, w, b)
            total = Add(raw, r)
            y = {activation}(total)
        }}""",
        w=normal(*w),
        b=normal(w[0]),
    )
    assert planned_operators(model) == ["Conv"]
    assert_kernels_agree(model, {"x": normal(*x), "r": normal(*out)})


@pytest.mark.parametrize(
    ("x", "w", "attributes"),
    [
        ((2, 9, 5, 6), (9, 11, 2, 2), {"strides": [2, 2]}),
        ((1, 8, 5, 4), (8, 1, 3, 3), {"strides": [2, 3], "output_padding": [1, 2], **SAME}),
        ((1, 4, 6, 6), (4, 20, 3, 2), {"dilations": [2, 2]}),
        ((1, 6, 3, 3), (6, 5, 1, 1), {"strides": [3, 3]}),
        ((1, 8, 7, 5), (8, 1, 2, 3), {"strides": [2, 3]}),
        ((2, 5, 30), (5, 9, 4), {"strides": [4]}),
        ((2, 16, 400), (16, 8, 16), {"strides": [8], "pads": [4, 4]}),
    ],
)
def test_transposed_convolutions(x, w, attributes):
    case = Case(
        "ConvTranspose", [normal(*x), normal(*w), normal(w[1])], attributes, constants=(1, 2)
    )
    assert_kernels_agree(case.model, case.feeds)


@pytest.mark.parametrize(
    ("op_type", "extra"),
    [("MaxPool", {}), ("AveragePool", {}), ("AveragePool", {"count_include_pad": 1})],
)
@pytest.mark.parametrize(
    ("x", "attributes"),
    [
        ((2, 35, 13, 17), {"kernel_shape": [3, 3], "strides": [2, 2], **SAME}),
        ((1, 16, 8, 9), {"kernel_shape": [3, 2], "strides": [2, 2], "ceil_mode": 1, **SAME}),
        ((1, 20, 9, 12), {"kernel_shape": [2, 2], "dilations": [2, 3]}),
        ((1, 17, 50), {"kernel_shape": [4], "auto_pad": "SAME_UPPER"}),
    ],
)
def test_pooling(op_type, extra, x, attributes):
    case = Case(op_type, [normal(*x)], attributes | extra, opset=22)
    assert_kernels_agree(case.model, case.feeds)


@pytest.mark.parametrize(
    "node", ["GlobalAveragePool(x)", "ReduceMean<axes = [-1, 2], keepdims = 0>(x)", "ReduceMean(x)"]
)
def test_means_over_whole_images(node):
    model = parse(f"g (float[n, c, h, w] x) => (float[] y) {{ y = {node} }}")
    assert_kernels_agree(model, {"x": normal(2, 43, 9, 7) + 1})


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("sizes", [(2, 37, 20, 9), (2, 37, 3, 14), (2, 37, 5, 7), (2, 5, 5, 14)])
def test_resizing(mode, sizes):
    inputs = [normal(2, 37 if mode == "nearest" else sizes[1], 5, 7), None, None, np.array(sizes)]
    case = Case("Resize", inputs, {"mode": mode})
    assert_kernels_agree(case.model, case.feeds)


def test_an_image_keeps_its_bits_beside_one_full_of_nan():
    case = Case("Conv", [normal(3, 32, 9, 9), normal(32, 32, 3, 3)], SAME, constants=(1,))
    model, x = load(case.model, kernels=True), case.feeds["x0"]
    clean = model.run({"x0": x})["y0"]
    x[0] = x[2] = np.nan
    np.testing.assert_array_equal(model.run({"x0": x})["y0"][1], clean[1])


@pytest.mark.parametrize("marker", [-99999, np.finfo(np.float32).min, np.inf, np.nan])
@pytest.mark.parametrize(("size", "pads"), [((18, 15), 1), ((7, 6), 1), ((13, 11), 0), ((9, 1), 2)])
def test_winograd_keeps_an_outlier_inside_its_windows(marker, size, pads):
    # Each image has the marker in one channel of another pixel, so all places in a tile are tried.
    images = np.arange(size[0] * size[1])
    x = normal(len(images), 32, *size)
    x[images, images % 32, images // size[1], images % size[1]] = marker
    model = parse(
        f"""g (float[n, 32, {size[0]}, {size[1]}] x, float[n, 80, h, w] r) => (y) {{
            sums = Conv<pads = [{pads}, {pads}, {pads}, {pads}]>(x, k, b)
            joined = Add(sums, r)
            y = Neg(joined)
        }}""",
        k=normal(80, 32, 3, 3) / 16,
        b=normal(80),
    )
    feeds = {"x": x, "r": normal(len(x), 80, *(length + 2 * pads - 2 for length in size))}
    compiled = load(model, kernels=True).run(feeds, options=RunOptions(profile=True))
    assert compiled.profile[0].kernel.startswith("conv.winograd")
    expected = load(model, kernels=False).run(feeds)["y"]
    np.testing.assert_allclose(compiled["y"], expected, rtol=1e-4, atol=5e-5)


@pytest.mark.parametrize(
    ("shape", "message"), [((1, 5, 8, 8), "4 channels"), ((1, 4, 2, 8), "too small")]
)
def test_an_image_that_does_not_fit_is_refused(shape, message):
    model = parse(
        "g (float[n,c,h,w] x) => (float[n,6,a,b] y) { y = Conv(x, k) }", k=normal(6, 4, 3, 3)
    )
    with pytest.raises(InputError, match=message):
        load(model, kernels=True).run({"x": normal(*shape)})
