"""Four requests each. Only `batch_safe_*` models answer alike when those are joined on axis 0."""

import numpy as np

from tests.support.cases.parts import Case, f32, i64, normal, parse, softmax


def batch_softmax_over_rows(rng):
    """Softmax over axis 0 ranks the rows of one request, never those of another."""
    w = normal(rng, 4, 2)
    model = parse(
        """g (float[batch,4] x) => (float[batch,2] y) {
            scores = MatMul(x, w)
            y = Softmax<axis = -2>(scores)
        }""",
        w=w,
    )
    requests = [{"x": normal(rng, rows, 4)} for rows in (2, 1, 3, 2)]
    return Case(model, requests, lambda x: {"y": softmax(x @ w, 0)})


def batch_dynamic_quantize(rng):
    """DynamicQuantizeLinear takes its scale from one request's values only."""
    w = rng.integers(-60, 60, (4, 3)).astype(np.int8)
    model = parse(
        """g (float[batch,4] x) => (float[batch,3] y) {
            q, scale, zero_point = DynamicQuantizeLinear(x)
            product = MatMulInteger(q, w, zero_point)
            real = Cast<to = 1>(product)
            both_scales = Mul(scale, w_scale)
            y = Mul(real, both_scales)
        }""",
        w=w,
        w_scale=f32(0.02),
    )

    def by_hand(x):
        low, high = min(x.min(), 0), max(x.max(), 0)
        scale = (high - low) / 255
        zero_point = np.rint(-low / scale)
        q = np.clip(np.rint(x / scale) + zero_point, 0, 255)
        return {"y": (q - zero_point) @ w * scale * 0.02}

    requests = [{"x": normal(rng, 1, 4) * size} for size in (0.1, 1, 40, 3)]
    return Case(model, requests, by_hand)


def batch_reshape_to_one(rng):
    """A Reshape traced with batch 1 pools everything it is given, so requests run apart."""
    model = parse(
        """g (float[batch,3,2] x) => (float[batch,3,2] y) {
            tokens = Reshape(x, traced)
            pooled = ReduceMean<axes = [1]>(tokens)
            y = Mul(x, pooled)
        }""",
        traced=i64([1, -1, 2]),
    )
    requests = [{"x": normal(rng, 1, 3, 2)} for _ in range(4)]
    return Case(model, requests, lambda x: {"y": x * x.mean((0, 1))})


def batch_axis_second(rng):
    """Axis 0 is time and axis 1 the batch, so no state may flow from request to request."""
    w, r = normal(rng, 1, 3, 2) / 2, normal(rng, 1, 3, 3) / 2
    model = parse(
        """g (float[time,batch,2] x) => (float[time,batch,3] y) {
            states = RNN<hidden_size = 3>(x, w, r)
            y = Squeeze(states, direction)
        }""",
        w=w,
        r=r,
        direction=i64([1]),
    )

    def by_hand(x):
        states = [np.zeros((x.shape[1], 3))]
        for step in x:
            states.append(np.tanh(step @ w[0].T + states[-1] @ r[0].T))
        return {"y": np.stack(states[1:])}

    return Case(model, [{"x": normal(rng, 3, 1, 2)} for _ in range(4)], by_hand)


def batch_squeeze_without_axes(rng):
    """Squeeze without axes answers a one-row request with a scalar, whatever was declared."""
    w = normal(rng, 4, 1)
    model = parse(
        """g (float[batch,4] x) => (float[batch] y) {
            score = MatMul(x, w)
            y = Squeeze(score)
        }""",
        w=w,
    )
    requests = [{"x": normal(rng, rows, 4)} for rows in (1, 2, 1, 3)]
    return Case(model, requests, lambda x: {"y": (x @ w).squeeze()})


def batch_safe_classifier(rng):
    """Every row is computed on its own, so requests may be joined and split again."""
    kernel, w, b = normal(rng, 3, 2, 1, 1), normal(rng, 4, 3), normal(rng, 4)
    model = parse(
        """g (float[batch,2,3,3] x) => (float[batch,4] probabilities, int64[batch] label) {
            features = Conv(x, kernel)
            active = Relu(features)
            pooled = GlobalAveragePool(active)
            flat = Flatten(pooled)
            logits = Gemm<transB = 1>(flat, w, b)
            probabilities = Softmax(logits)
            label = ArgMax<axis = 1, keepdims = 0>(logits)
        }""",
        kernel=kernel,
        w=w,
        b=b,
    )

    def by_hand(x):
        features = np.einsum("nchw,oc->nohw", x, kernel[:, :, 0, 0])
        logits = np.maximum(features, 0).mean((2, 3)) @ w.T + b
        return {"probabilities": softmax(logits, 1), "label": logits.argmax(1)}

    return Case(model, [{"x": normal(rng, rows, 2, 3, 3)} for rows in (1, 3, 1, 2)], by_hand)


BUILDERS = [
    batch_softmax_over_rows,
    batch_dynamic_quantize,
    batch_reshape_to_one,
    batch_axis_second,
    batch_squeeze_without_axes,
    batch_safe_classifier,
]
