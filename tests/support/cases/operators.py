"""Operators whose meaning is easy to get slightly wrong."""

import numpy as np

from tests.support.cases.parts import Case, f32, i64, normal, parse, softmax


def opset9_operator_forms(rng):
    """At opset 9 Softmax flattens from axis 1, and Slice, Pad and Clip take attributes."""
    model = parse(
        """g (float[1,2,2,3] x) => (float[1,2,2,3] soft, float[1,2,2,2] sliced,
                float[1,2,3,5] padded, float[1,2,2,3] clipped, float[1,2,4,6] larger) {
            soft = Softmax(x)
            sliced = Slice<starts = [1], ends = [1000], axes = [3]>(x)
            padded = Pad<pads = [0, 0, 1, 0, 0, 0, 0, 2], value = 7.0>(x)
            clipped = Clip<max = 0.25>(x)
            larger = Upsample<mode = "nearest">(x, scales)
        }""",
        opset=9,
        ir=4,
        scales=f32([1, 1, 2, 2]),
    )
    return Case(
        model,
        {"x": normal(rng, 1, 2, 2, 3)},
        lambda x: {
            "soft": softmax(x, (1, 2, 3)),
            "sliced": x[..., 1:],
            "padded": np.pad(x, [(0, 0), (0, 0), (1, 0), (0, 2)], constant_values=7),
            "clipped": np.minimum(x, 0.25),
            "larger": x.repeat(2, 2).repeat(2, 3),
        },
    )


def negative_pads_and_steps(rng):
    """Negative pads crop, and a backward Slice ending at INT64_MIN includes element 0."""
    model = parse(
        """g (float[3,5] x) => (float[3,5] shifted, float[3,3] backward) {
            shifted = Pad(x, pads, fill)
            backward = Slice(x, start, end, axis, step)
        }""",
        pads=i64([-1, 2, 1, -2]),
        fill=f32(9),
        start=i64([-1]),
        end=i64([-(2**63)]),
        axis=i64([-1]),
        step=i64([-2]),
    )
    return Case(
        model,
        {"x": normal(rng, 3, 5)},
        lambda x: {
            "shifted": np.pad(x[1:, :3], [(0, 1), (2, 0)], constant_values=9),
            "backward": x[:, [4, 2, 0]],
        },
    )


def integer_div_mod_signs(rng):
    """Integer Div truncates exactly; Mod takes the divisor's sign, or the dividend's with fmod."""
    model = parse(
        """g (int64[5] a, int64[5] b) => (int64[5] quotient, int64[5] modulo, int32[4] rest) {
            quotient = Div(a, b)
            modulo = Mod(a, b)
            a4 = Slice(a, zero, four)
            b4 = Slice(b, zero, four)
            a32 = Cast<to = 6>(a4)
            b32 = Cast<to = 6>(b4)
            rest = Mod<fmod = 1>(a32, b32)
        }""",
        zero=i64([0]),
        four=i64([4]),
    )
    inputs = {"a": i64([11, -11, 11, -11, 2**60 + 7]), "b": i64([4, 4, -4, -4, 2])}
    return Case(
        model,
        inputs,
        lambda a, b: {
            "quotient": [2, -2, -2, 2, 2**59 + 3],
            "modulo": [3, 1, -1, -3, 1],
            "rest": [3, -3, 3, -3],
        },
    )


def result_types_and_scalars(rng):
    """Results keep the input's type (no float64 or int64 widening), and scalars stay rank 0."""
    model = parse(
        """g (float[2,3] x, int32[4] n, float gain) => (float[2,3] cubed, float[2,3] gelu,
                int32 total, int32[4] running, int32 mean, float peak, int64[1] width) {
            cubed = Pow(x, three)
            gelu = Gelu<approximate = "tanh">(x)
            total = ReduceSum<keepdims = 0>(n)
            running = CumSum(n, zero)
            mean = ReduceMean<keepdims = 0>(n)
            top = ReduceMax<keepdims = 0>(x)
            scaled = Mul(top, gain)
            peak = Relu(scaled)
            shape = Shape(x)
            columns = Gather(shape, last)
            width = Unsqueeze(columns, axes)
        }""",
        opset=20,
        ir=9,
        three=i64(3),
        zero=i64(0),
        last=i64(-1),
        axes=i64([0]),
    )
    inputs = {"x": normal(rng, 2, 3), "n": np.int32([5, -2, 8, 1]), "gain": f32(1.5)}
    return Case(
        model,
        inputs,
        lambda x, n, gain: {
            "cubed": x * x * x,
            "gelu": x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
            "total": 12,
            "running": [5, 3, 11, 12],
            "mean": 3,
            "peak": max(x.max() * gain, 0),
            "width": [3],
        },
    )


def pool_ceil_mode(rng):
    """ceil_mode keeps a last partial window, but drops one that would start in the padding."""
    model = parse(
        """g (float[1,1,5] a, float[1,1,6] b) => (float[1,1,3] top, float[1,1,3] with_pad,
                                                  float[1,1,4] without_pad) {
            top = MaxPool<kernel_shape = [2], strides = [2], pads = [1, 1], ceil_mode = 1>(a)
            with_pad = AveragePool<kernel_shape = [2], strides = [2], pads = [1, 1],
                                   ceil_mode = 1, count_include_pad = 1>(a)
            without_pad = AveragePool<kernel_shape = [3], strides = [2], pads = [1, 1],
                                      ceil_mode = 1>(b)
        }""",
        opset=22,
        ir=10,
    )
    inputs = {"a": f32([[[-5, -1, -7, -4, -2]]]), "b": f32([[[3, 6, 9, 12, 15, 18]]])}
    return Case(
        model,
        inputs,
        lambda a, b: {
            "top": [[[-5, -1, -2]]],
            "with_pad": [[[-2.5, -4, -3]]],
            "without_pad": [[[4.5, 9, 15, 18]]],
        },
    )


def resize_modes(rng):
    """Resize uses the given scale, coordinate mode and tie rule; empty roi and scales are unset."""
    model = parse(
        """g (float[1,1,1,5] x) => (float[1,1,1,10] nearest, float[1,1,1,7] by_scale,
                                    float[1,1,1,8] corners) {
            nearest = Resize<coordinate_transformation_mode = "asymmetric">(x, empty, twice)
            by_scale = Resize<mode = "linear">(x, empty, uneven)
            corners = Resize<mode = "linear", coordinate_transformation_mode = "align_corners">(
                x, empty, empty, sizes)
        }""",
        opset=11,
        ir=6,
        empty=f32([]),
        twice=f32([1, 1, 1, 2]),
        uneven=f32([1, 1, 1, 1.5]),
        sizes=i64([1, 1, 1, 8]),
    )

    def sample(x, positions):
        return np.interp(positions, np.arange(5), x.ravel()).reshape(1, 1, 1, -1)

    return Case(
        model,
        {"x": normal(rng, 1, 1, 1, 5)},
        lambda x: {
            "nearest": x.repeat(2, 3),
            "by_scale": sample(x, (np.arange(7) + 0.5) / 1.5 - 0.5),
            "corners": sample(x, np.linspace(0, 4, 8)),
        },
    )


def softmax_infinite_mask(rng):
    """Masked scores get weight 0, huge ones do not overflow, and a guarded all -inf row is 0."""
    model = parse(
        """g (float[3,4] scores, bool[3,4] visible) => (float[3,4] weights, float[3,4] logs) {
            bias = Where(visible, zero, minus_infinity)
            masked = Add(scores, bias)
            soft = Softmax(masked)
            undefined = IsNaN(soft)
            weights = Where(undefined, zero, soft)
            logs = LogSoftmax(scores)
        }""",
        zero=f32(0),
        minus_infinity=f32(-np.inf),
    )
    inputs = {
        "scores": f32([[500, 501, 900, -300], [-20000, -20001, 2, 1], [1, 2, 3, 4]]),
        "visible": np.array([[1, 1, 0, 1], [1, 1, 0, 0], [0, 0, 0, 0]], bool),
    }
    low, high = softmax(f32([0, 1]), 0)
    return Case(
        model,
        inputs,
        lambda scores, visible: {
            "weights": [[low, high, 0, 0], [high, low, 0, 0], [0, 0, 0, 0]],
            "logs": scores - np.logaddexp.reduce(scores.astype(float), 1, keepdims=True),
        },
    )


BUILDERS = [
    opset9_operator_forms,
    negative_pads_and_steps,
    integer_div_mod_signs,
    result_types_and_scalars,
    pool_ceil_mode,
    resize_modes,
    softmax_infinite_mask,
]
