"""Shows how load time grows with the number of nodes: python -m benchmarks.many_nodes

Each figure is CPU time for `load`, `prepare` and the batch proof. If growth is linear, the time
per node is the same along a row.
"""

import time

import onnx

import tenserve_engine

SIZES = (500, 5_000, 50_000)


def chain(count: int) -> list[str]:
    operators = ("Relu(v{0})", "Add(v{0}, v0)", "Tanh(v{0})", "Mul(v{0}, half)")
    return [f"v{i + 1} = {operators[i % 4].format(i)}" for i in range(count)]


def backwards(count: int) -> list[str]:
    return chain(count)[::-1]


def fan(count: int) -> list[str]:
    """One value with many readers, and one node with many inputs."""
    arms = [f"v{i} = LeakyRelu<alpha = {i}.0>(v0)" for i in range(1, count)]
    return [*arms, f"v{count} = Sum({', '.join(f'v{i}' for i in range(1, count))})"]


def reshapes(count: int) -> list[str]:
    return [
        f"v{i + 1} = Reshape(v{i - 1}, v{i})" if i % 2 else f"v{i + 1} = Shape(v{i})"
        for i in range(count)
    ]


def foldable(count: int) -> list[str]:
    steps = [f"v{i + 1} = Add(v{i}, half)" for i in range(1, count - 1)]
    return ["v1 = Neg(half)", *steps, f"v{count} = Add(v0, v{count - 1})"]


def microseconds_per_node(nodes: list[str]) -> float:
    text = f"""<ir_version: 10, opset_import: ["" : 17]>
        g (float[n, 8] v0) => (float[n, 8] v{len(nodes)}) <float half = {{0.5}}>
        {{ {" ".join(nodes)} }}"""
    data = onnx.parser.parse_model(text).SerializeToString()
    start = time.process_time()
    model = tenserve_engine.load(data, kernels=False)
    model.prepare()
    _ = model.batching
    return (time.process_time() - start) / len(nodes) * 1e6


def main() -> None:
    microseconds_per_node(chain(4))  # Whatever is imported late.
    print("| µs per node |", *(f"{size:,} nodes |" for size in SIZES))
    print("|---" * (len(SIZES) + 1) + "|")
    for build in chain, backwards, fan, reshapes, foldable:
        costs = (f"{microseconds_per_node(build(size)):.0f} |" for size in SIZES)
        print(f"| {build.__name__} |", *costs, flush=True)


if __name__ == "__main__":
    main()
