"""Models of one `ai.onnx.ml` node, and random forests among them."""

import numpy as np

from tests.support.oracle import Case

COMPARISONS = [f"BRANCH_{name}" for name in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]
_EDGES = [-np.inf, -1.0, -0.0, 0.5, 1.0, float(np.nextafter(np.float32(1), np.float32(2))), np.inf]


def ml(op_type, *inputs, opset=3, outputs=1, **attributes):
    return Case(op_type, list(inputs), attributes, opset, "ai.onnx.ml", outputs)


def random_forest(
    seed, *, trees, depth, targets, rows, dtype=np.float32, modes=COMPARISONS, **attributes
):
    """Lopsided trees with every kind of test, on rows that sit right on their thresholds."""
    rng = np.random.default_rng(seed)
    nodes, votes = [], []

    def grow(tree, first, levels):
        node = [tree, len(nodes) - first, 0, "LEAF", 0.0, 0, 0, 0]
        nodes.append(node)
        if levels == 0 or rng.random() < 0.25:
            chosen = rng.permutation(targets)[: rng.integers(1, 3)].tolist()
            votes.extend((tree, node[1], target, rng.standard_normal()) for target in chosen)
        else:
            node[2:5] = int(rng.integers(4)), str(rng.choice(modes)), rng.choice(_EDGES)
            node[5:7] = grow(tree, first, levels - 1), grow(tree, first, levels - 1)
            node[7] = int(rng.integers(2))
        return node[1]

    for tree in range(trees):
        grow(tree, len(nodes), depth)
    names = "treeids nodeids featureids modes values truenodeids falsenodeids"
    columns = [f"nodes_{name}" for name in (*names.split(), "missing_value_tracks_true")]
    columns += [f"target_{name}" for name in ("treeids", "nodeids", "ids", "weights")]
    values = [*zip(*nodes, strict=True), *zip(*votes, strict=True)]
    attributes |= dict(zip(columns, values, strict=True))
    x = rng.choice([*_EDGES, np.nan, 0.0, 1 + 1e-12], (rows, 4)).astype(dtype)
    return ml("TreeEnsembleRegressor", x, n_targets=targets, **attributes)
