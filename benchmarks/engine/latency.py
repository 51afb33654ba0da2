"""Small models' runs and a warm load, beside ONNX Runtime: python -m benchmarks.engine.latency"""

import statistics

import tenserve_engine
from benchmarks.engine.peers import onnxruntime_session
from benchmarks.engine.timing import median_seconds, seconds_of
from benchmarks.zoo.catalog import model_folder, read_cases

SMALL_MODELS = ["silero-vad", "sklearn-mlp", "sklearn-gbt", "sklearn-pipeline"]
SERVER_LIMITS = tenserve_engine.RunOptions(timeout=60, memory_limit=2**30, cancelled=lambda: False)
LOADS = 5


def compare_runs(name: str, threads: int) -> str:
    folder = model_folder(name)
    path, feed = folder / "model.onnx", read_cases(folder)["inputs"]
    model, session = tenserve_engine.load(path, threads=threads), onnxruntime_session(path, threads)
    calls = [
        lambda: model.run(feed),
        lambda: model.run(feed, options=SERVER_LIMITS),
        lambda: session.run(None, feed),
    ]
    plain, limited, theirs = median_seconds(calls, 5)
    times = " | ".join(f"{seconds * 1e6:.1f}" for seconds in (plain, limited, theirs))
    return f"| {name} | {threads} | {times} | {plain / theirs:.2f} | {limited / theirs:.2f} |"


def compare_loads(name: str) -> list[str]:
    """From the file to the first answer, with warm caches, in a process that has loaded before."""
    folder = model_folder(name)
    path, feed = folder / "model.onnx", read_cases(folder)["inputs"]

    def answer(snapshot: bool) -> None:
        model = tenserve_engine.load(path, snapshot=snapshot)
        model.prepare()
        model.run(feed)
        model.close()

    threads = tenserve_engine.available_threads()
    loads = {
        "tenserve": lambda: answer(False),
        "tenserve, from a snapshot": lambda: answer(True),
        "ONNX Runtime": lambda: onnxruntime_session(path, threads).run(None, feed),
    }
    rounds = [[seconds_of(load) for load in loads.values()] for _ in range(1 + LOADS)]
    medians = map(statistics.median, zip(*rounds[1:], strict=True))
    return [f"| {label} | {seconds:.3f} |" for label, seconds in zip(loads, medians, strict=True)]


def main() -> None:
    print("| One row | Threads | µs | With limits | ONNX Runtime | Ratio | With limits |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name in SMALL_MODELS:
        for threads in 1, 2:
            print(compare_runs(name, threads), flush=True)
    print("\n| Loading minilm-fp32 | Seconds |\n|---|--:|")
    print("\n".join(compare_loads("minilm-fp32")))


if __name__ == "__main__":
    main()
