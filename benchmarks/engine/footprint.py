"""Load time and private memory in a new process: python -m benchmarks.engine.footprint [MODEL]...

Needs Linux. Both engines are imported first, the files are in the page cache, and our own cache
has been filled by an earlier process.
"""

import sys
import time
from functools import partial

import tenserve_engine
from benchmarks.engine.peers import onnxruntime_session
from benchmarks.measuring import anonymous_megabytes, in_new_process
from benchmarks.zoo.catalog import model_folder, read_cases


def first_answers(name: str, ours: bool) -> tuple[float, float]:
    """The seconds to the first answer, and the memory that three have added."""
    path, feed = model_folder(name) / "model.onnx", read_cases(model_folder(name))["inputs"]
    before, started = anonymous_megabytes(), time.perf_counter()
    threads = tenserve_engine.available_threads()
    model = tenserve_engine.load(path) if ours else onnxruntime_session(path, threads)
    ends = []
    for _ in range(3):
        model.run(*([feed] if ours else [None, feed]))
        ends.append(time.perf_counter())
    return ends[0] - started, anonymous_megabytes() - before


if __name__ == "__main__":
    print("| Model | To first answer, s | ONNX Runtime | Anonymous memory, MB | ONNX Runtime |")
    print("|---|--:|--:|--:|--:|")
    for zoo_name in sys.argv[1:] or ["minilm-fp32", "resnet50", "vit-base", "distilgpt2-kv"]:
        fills_cache, *engines = (partial(first_answers, zoo_name, x) for x in (True, True, False))
        in_new_process(fills_cache)
        seconds, megabytes = zip(*map(in_new_process, engines), strict=True)
        cells = [zoo_name, *(f"{s:.2f}" for s in seconds), *(f"{m:.0f}" for m in megabytes)]
        print(f"| {' | '.join(cells)} |", flush=True)
