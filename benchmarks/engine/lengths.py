"""MiniLM with a new length on every call: python -m benchmarks.engine.lengths [CALLS]"""

import random
import sys

import numpy as np

import tenserve_engine
from benchmarks.engine.timing import seconds_of
from benchmarks.measuring import anonymous_megabytes
from benchmarks.zoo.catalog import model_folder

LENGTHS = range(8, 129)
REPEATS = 4


def tokens(length: int) -> dict[str, np.ndarray]:
    ids = np.arange(1000, 1000 + length)[None]
    return {"input_ids": ids, "attention_mask": ids // ids, "token_type_ids": ids * 0}


def compare_with_repeats(model: tenserve_engine.Model) -> None:
    """Each length is timed when it has never been seen, and at once again when it is routine."""
    new = routine = 0.0
    for length in random.Random(0).sample(LENGTHS, len(LENGTHS)):
        feed = tokens(length)
        times = [seconds_of(lambda feed=feed: model.run(feed)) for _ in range(REPEATS)]
        new, routine = new + times[0], routine + times[-1]
    print(f"Lengths {LENGTHS[0]} to {LENGTHS[-1]}, new over repeated: {new / routine:.3f}")


def watch_memory(model: tenserve_engine.Model, calls: int) -> None:
    rng = random.Random(0)
    for call in range(1, calls + 1):
        model.run(tokens(rng.randrange(2, 49)))
        if call % (calls // 10) == 0:
            print(f"{call:6} calls: {anonymous_megabytes():.1f} MB of anonymous memory", flush=True)


if __name__ == "__main__":
    minilm = tenserve_engine.load(model_folder("minilm-fp32") / "model.onnx")
    minilm.run(tokens(LENGTHS[-1] + 1))
    compare_with_repeats(minilm)
    watch_memory(minilm, int(sys.argv[1]) if sys.argv[1:] else 10_000)
