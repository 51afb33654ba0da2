"""Graphs that fusion and buffer reuse can break."""

import numpy as np

from tests.support.cases.parts import Case, i64, normal, parse


def subgraph_outer_names(rng):
    """Values read only by name from an If inside a Loop are kept alive and unrenamed."""
    step = normal(rng, 3)
    model = parse(
        """g (float[3] x, int64 trips) => (float[3] y, float[?,3] history) {
            same = Cast<to = 1>(x)
            alias = Identity(step)
            squared = Mul(x, x)
            y, history = Loop(trips, yes, x) <
                body = body (int64 i, bool go, float[3] acc) => (bool more, float[3] next,
                                                                 float[3] seen) {
                    more = Identity(go)
                    early = Less(i, two)
                    next = If(early) <
                        then_branch = first () => (float[3] a) {
                            t = Mul(same, alias)
                            a = Add(acc, t)
                        },
                        else_branch = later () => (float[3] b) {
                            t = Neg(squared)
                            b = Add(acc, t)
                        }>
                    seen = Identity(next)
                }>
        }""",
        step=step,
        yes=np.array(True),
        two=i64(2),
    )

    def by_hand(x, trips):
        history = x + np.cumsum([x * step, x * step, -x * x], 0)
        return {"y": history[-1], "history": history}

    return Case(model, {"x": normal(rng, 3), "trips": i64(3)}, by_hand)


def shared_values_survive(rng):
    """Neither fusing nor in-place reuse may change a value that a view or later node reads."""
    w, b = normal(rng, 3, 4), normal(rng, 4)
    model = parse(
        """g (float[2,3] x) => (float[2,4] biased, float[2,4] gated, float[8] flat,
                                float[4,2] turned) {
            product = MatMul(x, w)
            biased = Add(product, b)
            active = Relu(biased)
            gated = Mul(active, product)
            base = Sub(product, b)
            view = Reshape(base, line)
            other_view = Transpose(base)
            flat = Neg(view)
            doubled = Add(base, base)
            back = Transpose(doubled)
            turned = Add(back, other_view)
        }""",
        w=w,
        b=b,
        line=i64([-1]),
    )
    return Case(
        model,
        {"x": normal(rng, 2, 3)},
        lambda x: {
            "biased": x @ w + b,
            "gated": np.maximum(x @ w + b, 0) * (x @ w),
            "flat": (b - x @ w).ravel(),
            "turned": 3 * (x @ w - b).T,
        },
    )


def outputs_that_alias(rng):
    """An output may be an input, an initializer, a constant or a second name for another."""
    anchors = normal(rng, 3)
    model = parse(
        """g (float[3] x) => (float[3] x, float[3] anchors, float[3] folded, float[3] copy,
                              float[3] y, float[3] y_again) {
            folded = Neg(anchors)
            copy = Identity(x)
            y = Add(x, anchors)
            y_again = Identity(y)
        }""",
        anchors=anchors,
    )
    return Case(
        model,
        {"x": normal(rng, 3)},
        lambda x: {
            "x": x,
            "anchors": anchors,
            "folded": -anchors,
            "copy": x,
            "y": x + anchors,
            "y_again": x + anchors,
        },
    )


BUILDERS = [
    subgraph_outer_names,
    shared_values_survive,
    outputs_that_alias,
]
