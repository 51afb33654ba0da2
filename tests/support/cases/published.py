"""Forms that published files take, which ONNX Runtime runs and the standard does not settle."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tests.support.cases.parts import Case, f32, i64, normal, parse, softmax


def convolve(x, w):
    """An unpadded convolution, in float64."""
    windows = sliding_window_view(x.astype(float), w.shape[2:], (2, 3))
    return np.einsum("nchwij,ocij->nohw", windows, w.astype(float))


def bilinear(image, row, column):
    """Read [channels, height, width] between pixels, with zeros outside."""
    total = np.zeros(len(image))
    for r in (int(np.floor(row)), int(np.floor(row)) + 1):
        for c in (int(np.floor(column)), int(np.floor(column)) + 1):
            if 0 <= r < image.shape[1] and 0 <= c < image.shape[2]:
                total += image[:, r, c] * (1 - abs(row - r)) * (1 - abs(column - c))
    return total


def read_at(image, rows, columns):
    """`bilinear` over a grid of places, channels first."""
    rows, columns = np.broadcast_arrays(rows, columns)
    points = [bilinear(image, r, c) for r, c in zip(rows.ravel(), columns.ravel(), strict=True)]
    return np.transpose(points).reshape(len(image), *rows.shape)


def murmur(data, seed):
    """The 32-bit MurmurHash3 of some bytes, unsigned."""
    mask = 2**32 - 1

    def turn(value, bits):
        return (value << bits | value >> 32 - bits) & mask

    state = seed
    for start in range(0, len(data), 4):
        block = data[start : start + 4]
        state ^= turn(int.from_bytes(block, "little") * 0xCC9E2D51 & mask, 15) * 0x1B873593 & mask
        if len(block) == 4:
            state = (turn(state, 13) * 5 + 0xE6546B64) & mask
    state ^= len(data)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        state = (state ^ state >> shift) * factor & mask
    return state


def convolution_beside_outlier(rng):
    """A no-data marker of -99999 must not disturb outputs whose windows do not hold it."""
    w, x = normal(rng, 32, 32, 3, 3) / 200, normal(rng, 1, 32, 34, 34)
    x[0, :, 9, 13] = -99999
    model = parse(
        """g (float[1,32,34,34] x) => (float[1,32,32,32] y) {
            features = Conv(x, w)
            lowest = ReduceMin<axes = [1]>(x)
            depth = Neg(lowest)
            worst = MaxPool<kernel_shape = [3, 3]>(depth)
            valid = Less(worst, limit)
            y = Where(valid, features, zero)
        }""",
        w=w,
        limit=f32(1000),
        zero=f32(0),
    )

    def by_hand(x):
        valid = sliding_window_view(x.min(1, keepdims=True), (3, 3), (2, 3)).min((4, 5)) > -1000
        return {"y": np.where(valid, convolve(x, w), 0)}

    return Case(model, {"x": x}, by_hand)


def quantize_missing_value(rng):
    """A quantize-dequantize pair gives one of its levels, even for NaN: the lowest."""
    model = parse(
        """g (float[5] x) => (float[5] y) {
            levels = QuantizeLinear(x, scale, zero)
            y = DequantizeLinear(levels, scale, zero)
        }""",
        scale=f32(0.25),
        zero=np.array(8, np.uint8),
    )
    x = f32([1, np.nan, -0.5, np.inf, -np.inf])
    return Case(model, {"x": x}, lambda x: {"y": [1, -2, -0.5, 61.75, -2]})


def shape_of_empty_reshape(rng):
    """A size of 0 that reaches Reshape copies that axis, and Shape must say the same."""
    model = parse(
        """g (float[n,4] boxes) => (float[a,b,c] y, int64[3] shape) {
            count = Shape<end = 1>(boxes)
            target = Concat<axis = 0>(one, count, rest)
            y = Reshape(boxes, target)
            shape = Shape(y)
        }""",
        one=i64([1]),
        rest=i64([-1]),
    )
    expected = {"y": np.zeros((1, 4, 0)), "shape": [1, 4, 0]}
    return Case(model, {"boxes": normal(rng, 0, 4)}, lambda boxes: expected)


def backward_slice_to_largest(rng):
    """ONNX Runtime reads the largest int64 as "to the end" with a negative step too."""
    model = parse(
        "g (float[n] x) => (float[m] y) { y = Slice(x, start, end, axis, step) }",
        start=i64([-1]),
        end=i64([2**63 - 1]),
        axis=i64([0]),
        step=i64([-1]),
    )
    return Case(model, {"x": normal(rng, 5)}, lambda x: {"y": x[::-1]})


def gemm_of_vector(rng):
    """ONNX Runtime takes a vector for one row, and Gemm's result is still a matrix."""
    w = normal(rng, 3, 2)
    model = parse("g (float[] x) => (float[] y) { y = Gemm(x, w) }", w=w)
    return Case(model, {"x": normal(rng, 3)}, lambda x: {"y": x[None] @ w})


def integer_shrink(rng):
    """Shrink of int8 keeps the fraction of its bias until the result is rounded."""
    model = parse("g (int8[4] x) => (int8[4] y) { y = Shrink<lambd = 2.0, bias = 1.5>(x) }")
    return Case(model, {"x": np.int8([-9, -1, 2, 7])}, lambda x: {"y": [-7, 0, 0, 5]})


def pool_window_overhangs_input(rng):
    """A window that overhangs the input by less than a stride still gives one row."""
    model = parse(
        """g (float[n,3,h,w] x) => (float[n,3,p,q] y) {
            y = AveragePool<kernel_shape = [3, 2], strides = [3, 2]>(x)
        }""",
        opset=12,
    )
    x = normal(rng, 2, 3, 2, 8)
    return Case(model, {"x": x}, lambda x: {"y": x.reshape(2, 3, 1, 2, 4, 2).mean((3, 5))})


def concat_skips_empty(rng):
    """ONNX Runtime passes over an empty input of Concat, whatever its other sizes."""
    model = parse(
        """g (float[1,p,d] past, float[1,t,3] new) => (float[1,s,e] y) {
            y = Concat<axis = 1>(past, new)
        }"""
    )
    inputs = {"past": normal(rng, 1, 0, 1), "new": normal(rng, 1, 2, 3)}
    return Case(model, inputs, lambda past, new: {"y": new})


def attend(q, keys, values):
    """[batch, heads, size] against [batch, heads, length, size], with the heads joined."""
    weights = softmax(np.einsum("bhd,bhtd->bht", q, keys) / np.sqrt(q.shape[-1]), -1)
    return np.einsum("bht,bhtd->bhd", weights, values).reshape(len(q), 1, -1)


def step_in_buffer(rng, batch, heads, size, room, used):
    """One step of decoding, with keys and values in buffers that have room to spare."""
    row, buffer = f"float[{batch},1,{heads * size}]", f"float[{batch},{heads},{room},{size}]"
    model = parse(
        f"""g ({row} q, {row} k, {row} v, {buffer} keys, {buffer} values, int32[1] used,
               int32[{batch},1,{room}] beams) => ({row} y) {{
            y, new_keys, new_values = com.microsoft.MultiHeadAttention<num_heads = {heads}>(
                q, k, v, "", "", "", keys, values, used, beams
            )
        }}"""
    )
    inputs = {name: normal(rng, batch, 1, heads * size) for name in "qkv"}
    inputs |= {name: normal(rng, batch, heads, room, size) for name in ("keys", "values")}
    inputs |= {"used": np.int32([used]), "beams": np.zeros((batch, 1, room), np.int32)}

    def by_hand(q, k, v, keys, values, **_):
        q, k, v = (x.reshape(batch, heads, 1, size) for x in (q, k, v))
        keys, values = (np.concatenate([a[:, :, :used], b], 2) for a, b in ((keys, k), (values, v)))
        return {"y": attend(q[:, :, 0], keys, values)}

    return Case(model, inputs, by_hand)


def attention_in_shared_buffer(rng):
    """MultiHeadAttention is told how much of a key/value buffer is in use."""
    return step_in_buffer(rng, batch=1, heads=2, size=4, room=6, used=3)


def retired_image_operators(rng):
    """Old vision exports scale, shift and crop with operators that ONNX later retired."""
    model = parse(
        """g (float[1,3,6,7] x) => (float[1,3,3,5] y) {
            scaled = ImageScaler<scale = 0.5, bias = [1.0, -2.0, 3.0]>(x)
            cropped = Crop<border = [1, 2, 1, 1]>(scaled)
            y = Affine<alpha = 2.0, beta = 0.25>(cropped)
        }""",
        opset=7,
    )

    def by_hand(x):
        return {"y": (x / 2 + f32([1, -2, 3])[:, None, None])[..., 2:-1, 1:-1] * 2 + 0.25}

    return Case(model, {"x": normal(rng, 1, 3, 6, 7)}, by_hand)


def domain_not_imported(rng):
    """A lookup table uses ai.onnx.ml, which its exporter left out of the opset imports."""
    model = parse(
        """g (string[n] words) => (int64[n] ids) {
            ids = ai.onnx.ml.CategoryMapper<
                cats_strings = ["oak", "elm"], cats_int64s = [4, 9], default_int64 = -1
            >(words)
        }""",
        opset=13,
    )
    inputs = {"words": np.array(["elm", "ash", "oak"])}
    return Case(model, inputs, lambda words: {"ids": [9, -1, 4]})


def constant_defined_twice(rng):
    """Two Constant nodes give the same name the same value."""
    model = parse(
        """g (float[3] x) => (float[3] y) {
            two = Constant<value = float {2}>()
            doubled = Mul(x, two)
            two = Constant<value = float {2}>()
            y = Add(doubled, two)
        }"""
    )
    return Case(model, {"x": normal(rng, 3)}, lambda x: {"y": x * 2 + 2})


def contrib_warp_operators(rng):
    """Before opset 16, exports took GridSample, Inverse and Trilu from com.microsoft."""
    model = parse(
        """g (float[1,2,4,5] image, float[1,3,3,2] points, float[2,2] warp) => (float[1,2,3,3] y) {
            upper = com.microsoft.Trilu(warp)
            back = com.microsoft.Inverse(upper)
            grid = MatMul(points, back)
            y = com.microsoft.GridSample<align_corners = 1>(image, grid)
        }""",
        opset=13,
    )

    def by_hand(image, points, warp):
        grid = (points[0] @ np.linalg.inv(np.triu(warp)) + 1) / 2
        return {"y": read_at(image[0], grid[..., 1] * 3, grid[..., 0] * 4)[None]}

    inputs = {"image": normal(rng, 1, 2, 4, 5), "points": normal(rng, 1, 3, 3, 2)}
    return Case(model, inputs | {"warp": f32([[2, 0.5], [7, 1.5]])}, by_hand)


def crops(size, boxes, owners, x):
    """Each box's corners, as fractions of the image, are its first and last samples."""
    made = []
    for (top, left, bottom, right), owner in zip(boxes, owners, strict=True):
        rows = np.linspace(top, bottom, size[0])[:, None] * (x.shape[2] - 1)
        made.append(read_at(x[owner], rows, np.linspace(left, right, size[1]) * (x.shape[3] - 1)))
    return np.array(made)


def contrib_crop_and_resize(rng):
    """Detectors that come from Keras cut their regions out with CropAndResize."""
    boxes, owners = f32([[0.1, 0.2, 0.7, 0.9]]), np.int32([0])
    model = parse(
        """g (float[1,2,6,6] x) => (float[1,2,3,3] y) {
            y = com.microsoft.CropAndResize(x, boxes, owners, size)
        }""",
        opset=11,
        boxes=boxes,
        owners=owners,
        size=np.int32([3, 3]),
    )
    x = normal(rng, 1, 2, 6, 6)
    return Case(model, {"x": x}, lambda x: {"y": crops((3, 3), boxes, owners, x)})


def contrib_feature_hash(rng):
    """scikit-learn's FeatureHasher is exported with MurmurHash3 of text, signed."""
    model = parse(
        """g (string[n] words) => (int32[n] y) {
            y = com.microsoft.MurmurHash3<positive = 0>(words)
        }"""
    )

    def by_hand(words):
        return {"y": np.uint32([murmur(word.encode(), 0) for word in words]).view(np.int32)}

    return Case(model, {"words": np.array(["fern", "", "moss on stone", "été"])}, by_hand)


def mixture(x, scores, k, expert):
    """Each row through its best k experts, weighted by their share of the softmax."""
    rows = []
    for row, shares in zip(x, softmax(scores, 1), strict=True):
        best = np.argsort(-shares)[:k]
        rows.append(sum(shares[e] * expert(e, row) for e in best) / shares[best].sum())
    return np.array(rows)


def contrib_mixture_of_experts(rng):
    """Mixture-of-experts language models are published with the MoE operator."""
    up, down = normal(rng, 3, 8, 4), normal(rng, 3, 4, 4)
    model = parse(
        """g (float[n,4] x, float[n,3] scores) => (float[n,4] y) {
            y = com.microsoft.MoE<
                k = 1, normalize_routing_weights = 1, activation_type = "swiglu", swiglu_fusion = 1
            >(x, scores, up, "", down)
        }""",
        up=up,
        down=down,
    )

    def expert(e, row):
        gate, linear = (up[e] @ row).reshape(-1, 2).T
        return down[e] @ (gate / (1 + np.exp(-gate)) * linear)

    inputs = {"x": normal(rng, 3, 4), "scores": normal(rng, 3, 3)}
    return Case(model, inputs, lambda x, scores: {"y": mixture(x, scores, 1, expert)})


def contrib_quantized_where(rng):
    """ONNX Runtime's quantizer turns Where into QLinearWhere."""
    model = parse(
        """g (bool[4] keep, uint8[4] a, uint8[4] b) => (uint8[4] y) {
            y = com.microsoft.QLinearWhere(keep, a, half, ten, b, one, zero, half, ten)
        }""",
        half=f32(0.5),
        one=f32(1),
        ten=np.array(10, np.uint8),
        zero=np.array(0, np.uint8),
    )
    inputs = {"keep": np.bool_([1, 0, 1, 0]), "a": np.uint8([3, 4, 250, 6])}
    inputs["b"] = np.uint8([1, 20, 3, 200])
    return Case(model, inputs, lambda keep, a, b: {"y": [3, 50, 250, 255]})


def rotary_cache_as_wide_as_the_head(rng):
    """Half of each head is rotated, and the cache is read in rows of that width."""
    cos, sin = normal(rng, 6, 4), normal(rng, 6, 4)
    model = parse(
        """g (float[1,2,3,8] x, int64[1,3] positions) => (float[1,2,3,8] y) {
            y = com.microsoft.RotaryEmbedding<num_heads = 2, rotary_embedding_dim = 4>(
                x, positions, cos, sin
            )
        }""",
        cos=cos,
        sin=sin,
    )

    def by_hand(x, positions):
        c, s = (table.reshape(-1, 2)[positions[0]] for table in (cos, sin))
        a, b, rest = np.split(x, [2, 4], -1)
        return {"y": np.concatenate([a * c - b * s, a * s + b * c, rest], -1)}

    return Case(model, {"x": normal(rng, 1, 2, 3, 8), "positions": i64([[0, 5, 2]])}, by_hand)


BUILDERS = [
    rotary_cache_as_wide_as_the_head,
    convolution_beside_outlier,
    quantize_missing_value,
    shape_of_empty_reshape,
    backward_slice_to_largest,
    gemm_of_vector,
    integer_shrink,
    pool_window_overhangs_input,
    concat_skips_empty,
    attention_in_shared_buffer,
    retired_image_operators,
    domain_not_imported,
    constant_defined_twice,
    contrib_warp_operators,
    contrib_crop_and_resize,
    contrib_feature_hash,
    contrib_mixture_of_experts,
    contrib_quantized_where,
]
