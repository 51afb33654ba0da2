"""Whatever a graph does with rows and tokens, a packed pass gives each request its solo answer.

The graphs are those that try the batch proof. Here they start with a product, so that they pack,
and their requests differ in both open sizes.
"""

from collections import Counter
from contextlib import suppress
from itertools import product

import numpy as np
import pytest
from onnx import TensorProto, helper, printer

from tenserve_engine import InputError, load
from tests.engine.batching.test_random_graphs import GrowingGraph
from tests.support.packing import assert_solo_answers, packed_steps
from tests.support.random_graphs import seeds

GRAPHS_PER_SEED = 60
LAYOUTS = [
    ("batch", "length", 2),
    ("batch", "length", 3),
    ("length", "batch", 2),
    ("batch", 2, "length", 3),
    (1, "length", 2),
    ("batch", 3),
]


class TokenGraph(GrowingGraph):
    def _add_input(self, name):
        if not self.inputs:
            self.layout = self.random.choice(LAYOUTS)
            self.sizes = {"batch": self.random.randint(1, 3), "length": self.random.randint(2, 4)}
        self.inputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, self.layout))
        self.arrays[name] = self.tensor(self.sizes)
        wide = self.op("MatMul", name, self.weight(self.layout[-1], 40))
        self.floats.append(self.op("MatMul", wide, self.weight(40, self.layout[-1])))

    def weight(self, *shape):
        """Few bits each, so that sums are exact in any order."""
        return self.constant(self.rng.integers(-4, 5, shape) / 4, np.float32)

    def tensor(self, sizes):
        return self.rng.integers(-64, 65, [sizes.get(d, d) for d in self.layout]).astype("f") / 256

    def request(self, rows, length):
        return {x.name: self.tensor({"batch": rows, "length": length}) for x in self.inputs}


def check(seed):
    """The kinds of step in the packed pass, if there was one."""
    graph = TokenGraph(seed)
    for _ in range(graph.random.randint(1, 5)):
        graph.grow()
    model = load(graph.model().SerializeToString(), optimize=seed % 3 > 0)
    pairs = []
    for sizes in graph.random.sample(list(product((1, 2, 3), (1, 2, 3, 4))), 12):
        # A graph may have been grown on sizes that it cannot do without.
        with suppress(InputError):
            pair = graph.request(*sizes), graph.request(*sizes)
            if all(np.isfinite(y).all() for x in pair for y in model.run(x).values()):
                pairs.append(pair)
    if len(pairs) < 2 or not model.packing.packs:
        return set()
    requests, others = zip(*pairs[:5], strict=True)
    try:
        assert_solo_answers(model, requests, others)
    except Exception as error:
        error.add_note(f"seed {seed}\n{printer.to_text(graph.model())}")
        raise
    shared = [request for request in requests if model.packing.tokens(request)]
    if len(shared) < 2:
        return set()
    return {step.op_type for step in packed_steps(model, shared)}


@pytest.mark.parametrize("seed", seeds("0:2"))
def test_packed_requests_get_their_solo_answers(seed):
    first = seed * GRAPHS_PER_SEED
    counts = Counter(kind for index in range(GRAPHS_PER_SEED) for kind in check(first + index))
    assert counts["ForEachRequest"] > 5 and len(counts) > 10, f"too little was tried: {counts}"
