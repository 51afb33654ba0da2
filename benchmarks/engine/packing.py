"""MiniLM's texts a second when their lengths differ: python -m benchmarks.engine.packing

Lengths are drawn from a log-normal distribution, and tokens at random.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

import tenserve_engine
from benchmarks.engine.peers import onnxruntime_session
from benchmarks.engine.timing import seconds_of
from benchmarks.zoo.catalog import model_folder

MEAN_LENGTHS = {"queries": 15, "passages": 84}
PASS_TOKENS = 512
ROUND_TOKENS = 8 * PASS_TOKENS
PEER_BATCH = 8

Feed = dict[str, np.ndarray]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["minilm-fp32", "minilm-int8"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=tenserve_engine.available_threads())
    options = parser.parse_args()
    for name in options.models:
        path = model_folder(name) / "model.onnx"
        model = tenserve_engine.load(path, threads=options.threads)
        model.prepare(packed=True)
        peer = partial(onnxruntime_session(path, options.threads, exact=True).run, None)
        for kind, mean in MEAN_LENGTHS.items():
            print(f"{name}, {kind} of about {mean} tokens")
            for method, rate in compare(model, peer, mean, options.rounds).items():
                print(f"  {rate:7.0f}  {method}")


def compare(
    model: tenserve_engine.Model, peer: Callable[[Feed], object], mean: int, rounds: int
) -> dict[str, float]:
    """Each round has new texts, so that no batch of lengths comes twice. The first is not timed."""
    rng, rates = np.random.default_rng(0), {}
    for _ in range(rounds + 1):
        lengths = rng.lognormal(0, 0.5, ROUND_TOKENS // mean)
        lengths = (lengths * mean / lengths.mean()).round().clip(3, 512).astype(int)
        texts = [rng.integers(1000, 30000, length) for length in lengths]
        alone = [padded([text]) for text in texts]
        even = [rng.integers(1000, 30000, mean) for _ in texts]
        methods = {
            "ONNX Runtime, padded eights in arrival order": (peer, batches(texts, PEER_BATCH)),
            "ONNX Runtime, sorted eights": (peer, batches(sorted(texts, key=len), PEER_BATCH)),
            "ONNX Runtime, alone": (peer, alone),
            "tenserve, alone": (model.run, alone),
            "tenserve, packed in arrival order": (model.run_many, list(passes(alone))),
            "tenserve, if all had one length": (model.run, batches(even, PASS_TOKENS // mean)),
        }
        for method, (run, calls) in methods.items():
            time.sleep(0.1)  # The last engine's threads spin for a while.
            seconds = sum(seconds_of(partial(run, call)) for call in calls)
            rates.setdefault(method, []).append(len(texts) / seconds)
    return {method: statistics.median(each[1:]) for method, each in rates.items()}


def padded(texts: list[np.ndarray]) -> Feed:
    longest = max(map(len, texts))
    ids = np.stack([np.pad(text, (0, longest - len(text))) for text in texts])
    return {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": ids * 0}


def batches(texts: list[np.ndarray], size: int) -> list[Feed]:
    return [padded(texts[start : start + size]) for start in range(0, len(texts), size)]


def passes(requests: list[Feed]) -> Iterator[list[Feed]]:
    """Successive requests, until they have `PASS_TOKENS` between them."""
    taken: list[Feed] = []
    for request in requests:
        taken.append(request)
        if sum(each["input_ids"].size for each in taken) >= PASS_TOKENS or request is requests[-1]:
            yield taken
            taken = []


if __name__ == "__main__":
    main()
