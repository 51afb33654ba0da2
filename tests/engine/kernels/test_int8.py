"""The 8-bit kernels match numpy to the bit, whatever the microkernel, sizes and zero points."""

import logging

import numpy as np
import pytest

from tenserve_engine import InputError, load
from tenserve_engine.device.device import default_device
from tenserve_engine.device.target import TARGET
from tenserve_engine.kernels.int8 import verification
from tenserve_engine.kernels.int8.microkernels import CANDIDATES, MICROKERNELS
from tenserve_engine.storage.cache import Cache
from tests.support.arrays import normal
from tests.support.oracle import parse
from tests.support.planning import assert_kernels_agree, kernels_used, planned_operators


def levels(*shape, dtype=np.uint8, spread=300):
    """Bytes around the low end of their range. A wide `spread` puts many at both extremes."""
    limits = np.iinfo(dtype)
    middle = limits.min + min(spread, 128)
    return (middle + spread / 2.5 * normal(*shape)).clip(limits.min, limits.max).astype(dtype)


def assert_matches_numpy(model, feeds, *operators):
    assert planned_operators(model) == list(operators)
    assert kernels_used(model, feeds)
    assert_kernels_agree(model, feeds, load(model, kernels=False).run(feeds), tolerance=0)


def how_it_runs(microkernel):
    is_real = microkernel.feature is None or TARGET.has(microkernel.feature)
    return f"{microkernel.name}-{'native' if is_real else 'spelled-out'}"


@pytest.mark.parametrize("is_channelwise", [False, True], ids=["full", "channelwise"])
@pytest.mark.parametrize("microkernel", MICROKERNELS, ids=how_it_runs)
def test_every_microkernel_gives_exact_sums(microkernel, is_channelwise):
    address = default_device().linker.address_of(microkernel.routine(is_channelwise), Cache())
    # Every height and width of tile, and depths that take several blocks of taps or of words.
    sizes = [(rows, columns, 2, 1) for rows in range(1, 14) for columns in range(1, 65, 3)]
    for size in (*sizes, (7, 64, 9, 16), (13, 40, 2, 250)):
        assert verification.sums_are_exact(address, is_channelwise, *size), size


def convolution(channels, filters, kernel, attributes="", groups=1, zeros=None, residual=False):
    rng = np.random.default_rng(0)
    weight_type = np.int8 if zeros is None else zeros.dtype
    tail = "y = com.microsoft.QLinearAdd(c, ys, yz, r, xs, xz, sum_scale, yz)"
    sizes = ", ".join("hw"[: len(kernel)])
    weight = levels(filters, channels // groups, *kernel, dtype=weight_type)
    return parse(
        f"""g (uint8[n, {channels}, {sizes}] x {f", uint8[m, {filters}, a, b] r" * residual})
            => (uint8[] y) {{
            c = QLinearConv<group = {groups} {attributes}>(x, xs, xz, w, ws, wz, ys, yz, bias)
            {tail if residual else "y = Identity(c)"}
        }}""",
        domains={"com.microsoft": 1},
        w=weight,
        ws=rng.uniform(0.01, 0.02, filters).astype(np.float32),
        wz=np.int8(0) if zeros is None else zeros,
        bias=rng.integers(-9000, 9000, filters, np.int32),
        xs=np.float32(0.1),
        xz=np.uint8(11),
        ys=np.float32(0.5 * weight[0].size ** 0.5),
        yz=np.uint8(121),
        sum_scale=np.float32(0.7 * weight[0].size ** 0.5),
    )


PADDED = ", pads = [1, 2, 1, 0]"
CONVOLUTIONS = {
    "pointwise": ((2, 16, 9, 7), 88, (1, 1), "", 1),
    "pointwise-odd": ((1, 7, 5, 5), 3, (1, 1), "", 1),
    "pointwise-strided": ((2, 8, 7, 7), 130, (1, 1), ", strides = [2, 2]", 1),
    "pointwise-padded": ((1, 8, 3, 3), 8, (1, 1), PADDED, 1),
    "stem": ((2, 3, 23, 37), 32, (7, 7), ", strides = [2, 2], pads = [3, 3, 3, 3]", 1),
    "few-channels-unpadded": ((1, 8, 6, 6), 20, (3, 3), "", 1),
    "few-channels-dilated": ((1, 5, 8, 8), 9, (3, 2), PADDED + ", dilations = [2, 3]", 1),
    "deep": ((1, 132, 13, 13), 136, (3, 3), PADDED, 1),
    "grouped": ((2, 18, 5, 6), 201, (3, 3), PADDED, 3),
    "narrow-groups": ((1, 24, 5, 6), 36, (3, 3), PADDED, 12),
    "grouped-pointwise": ((2, 16, 5, 6), 10, (1, 1), "", 2),
    "one-axis": ((2, 20, 31), 17, (5,), ', auto_pad = "SAME_UPPER", strides = [2]', 1),
    "depthwise": ((2, 152, 9, 7), 152, (3, 3), PADDED, 152),
    "depthwise-wide": ((1, 32, 4, 131), 32, (3, 3), PADDED + ", strides = [2, 2]", 32),
    "depthwise-odd": ((2, 19, 11, 12), 19, (5, 4), PADDED + ", dilations = [2, 3]", 19),
    "depthwise-mostly-padding": ((1, 8, 1, 1), 8, (3, 3), ", pads = [4, 70, 4, 70]", 8),
    "depthwise-one-axis": ((2, 8, 30), 8, (7,), ", pads = [3, 3]", 8),
    "two-filters-a-channel": ((1, 6, 5, 5), 12, (3, 3), PADDED, 6),
}


@pytest.mark.parametrize("has_zeros", [False, True], ids=["symmetric", "zero-points"])
@pytest.mark.parametrize(
    ("shape", "filters", "kernel", "attributes", "groups"), CONVOLUTIONS.values(), ids=CONVOLUTIONS
)
def test_convolutions(shape, filters, kernel, attributes, groups, has_zeros):
    zeros = levels(filters) if has_zeros else None
    model = convolution(shape[1], filters, kernel, attributes, groups, zeros)
    assert_matches_numpy(model, {"x": levels(*shape)}, "QuantizedConv")


@pytest.mark.parametrize("spread", [20, 60, 66, 80])
def test_no_sum_saturates_however_many_activations_are_high(spread):
    """Without a dot product, none, a few or many words could overflow, and each has its method."""
    model = convolution(40, 70, (3, 3), PADDED)
    assert_matches_numpy(model, {"x": levels(1, 40, 12, 12, spread=spread)}, "QuantizedConv")


@pytest.mark.parametrize(("groups", "images"), [(1, 2), (72, 2), (1, 1)])
def test_an_addition_after_a_convolution(groups, images):
    model = convolution(72, 72, (3, 3), ", pads = [1, 1, 1, 1]", groups, residual=True)
    feeds = {"x": levels(2, 72, 5, 6), "r": levels(images, 72, 5, 6)}
    assert_matches_numpy(model, feeds, "QuantizedConv")


@pytest.mark.parametrize("x_type", [np.uint8, np.int8])
@pytest.mark.parametrize("groups", [1, 12])
def test_convolutions_that_give_floats(groups, x_type):
    model = parse(
        f"""g ({np.dtype(x_type)}[n, 12, h, w] x, {np.dtype(x_type)} zero, float scale,
               float[n, 12, h, w] r) => (float[] y) {{
            sums = ConvInteger<pads = [1, 1, 1, 1], group = {groups}>(x, weight, zero)
            real = Cast<to = 1>(sums)
            scaled = Mul(real, scale)
            total = Add(scaled, r)
            y = LeakyRelu(total)
        }}""",
        weight=levels(12, 12 // groups, 3, 3, dtype=np.int8),
    )
    feeds = {"x": levels(2, 12, 5, 6, dtype=x_type), "zero": x_type(9), "scale": np.float32(1e-4)}
    assert_matches_numpy(model, feeds | {"r": normal(2, 12, 5, 6)}, "IntegerConv")


@pytest.mark.parametrize("shape", [(0, 8, 3, 3), (1, 8, 0, 3), (1, 8, 3, 0)])
@pytest.mark.parametrize("groups", [1, 8])
def test_an_empty_image(shape, groups):
    model, feeds = convolution(8, 8, (3, 3), ", pads = [2, 2, 2, 2]", groups), {"x": levels(*shape)}
    assert_kernels_agree(model, feeds, load(model, optimize=False, kernels=False).run(feeds), 0)


def test_wrong_channels_are_refused_before_the_kernel_runs():
    model = parse(
        "g (uint8[n, c, 3, 3] x) => (uint8[] y) { y = QLinearConv(x, s, z, w, s, z, s, z) }",
        w=levels(4, 8, 1, 1),
        s=np.float32(0.01),
        z=np.uint8(3),
    )
    with pytest.raises(InputError, match=r"8 channels.*\[1, 4, 3, 3\]"):
        load(model, kernels=True).run({"x": levels(1, 4, 3, 3)})


GRIDS = {"a": np.float32(0.11), "az": np.uint8(99), "b": np.float32(0.07), "bz": np.uint8(130)}
ELEMENTWISE = {
    "Lookup": "y = com.microsoft.QLinearSigmoid(x, a, az, fine)",
    "QuantizedAdd": "y = com.microsoft.QLinearAdd(x, a, az, z, b, bz, a, bz)",
    "DequantizeLinear": "y = DequantizeLinear(x, a, az)",
    "Concat": "y = Concat<axis = 1>(x, z)",
    "MaxPool": "y = MaxPool<kernel_shape = [3, 2], pads = [1, 1, 1, 0], strides = [2, 1]>(x)",
    "QuantizedAveragePool": "y = com.microsoft.QLinearAveragePool<kernel_shape = [3, 3], "
    "pads = [1, 1, 1, 1], strides = [2, 2], ceil_mode = 1, count_include_pad = 1>(x, a, az, b, bz)",
    "QuantizedAveragePool, whole": "y = com.microsoft.QLinearGlobalAveragePool(x, a, az, b, bz)",
}


@pytest.mark.parametrize("shape", [(1, 3, 2, 3), (2, 119, 14, 15)])
@pytest.mark.parametrize("name", ELEMENTWISE)
def test_operators_on_levels(name, shape):
    result = "float" if name == "DequantizeLinear" else "uint8"
    model = parse(
        f"g (uint8[n, c, h, w] x, uint8[n, c, h, w] z) => ({result}[] y) {{ {ELEMENTWISE[name]} }}",
        domains={"com.microsoft": 1},
        fine=np.float32(1 / 255),
        **GRIDS,
    )
    assert_matches_numpy(model, {"x": levels(*shape), "z": levels(*shape)}, name.partition(",")[0])


@pytest.mark.parametrize("scale", [0.11, 0.5, 1e-40, 3e38])
def test_quantization_rounds_ties_and_extremes_as_numpy_does(scale):
    model = parse(
        "g (float[n, m] x) => (uint8[] y) { y = QuantizeLinear(x, scale, zero) }",
        scale=np.float32(scale),
        zero=np.uint8(99),
    )
    with np.errstate(all="ignore"):
        ties = np.arange(-300, 300, 0.5, dtype=np.float32) * np.float32(scale)
    special = np.resize(np.float32([np.nan, np.inf, -np.inf, 3e38, -3e38, 1e-42, 0]), len(ties))
    x = np.stack([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), special])
    assert_matches_numpy(model, {"x": x[:, 1:]}, "QuantizeLinear")


@pytest.mark.skipif(len(CANDIDATES) == 1, reason="this CPU has only the portable microkernel")
def test_a_microkernel_that_fails_its_check_is_passed_over(monkeypatch, caplog):
    best = default_device().linker.address_of(CANDIDATES[0].routine(False), Cache())
    check = verification.sums_are_exact
    monkeypatch.setattr(verification, "_passes", verification._passes.__wrapped__)
    monkeypatch.setattr(
        verification, "sums_are_exact", lambda at, *a, **k: at != best and check(at, *a, **k)
    )
    model, feeds = convolution(20, 70, (3, 3), PADDED), {"x": levels(1, 20, 6, 6)}
    with caplog.at_level(logging.WARNING):
        assert "kernels.int8.native.product.portable" in kernels_used(model, feeds)
    assert "gives wrong sums on this CPU" in caplog.text
    assert_matches_numpy(model, feeds, "QuantizedConv")
