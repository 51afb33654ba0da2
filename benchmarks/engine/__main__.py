"""Times zoo models beside ONNX Runtime and prints ratios: python -m benchmarks.engine"""

import argparse
import statistics
from pathlib import Path

import tenserve_engine
from benchmarks.engine.arithmetic import flops_of, peak_flops
from benchmarks.engine.chart import ratio_chart
from benchmarks.engine.timing import median_seconds, onnxruntime_session
from benchmarks.zoo.catalog import MODELS, model_folder, read_cases

HEADLINE = [
    *("minilm-fp32", "minilm-fp32:s128", "minilm-fp32:b8s128", "minilm-int8:s128"),
    *("resnet18", "resnet50", "mobilenetv2-random", "vit-base"),
    *("whisper-tiny-encoder", "distilgpt2-kv:step"),
]
OTHERS = [name for name in MODELS if not any(case.startswith(name) for case in HEADLINE)]


def compare(case: str, threads: int, seconds: float) -> tuple[float, float, int | None]:
    """Our time, ONNX Runtime's, and the arithmetic of the case."""
    name, _, suffix = case.partition(":")
    folder = model_folder(name) if name in MODELS else Path(name)
    path, feed = folder / "model.onnx", read_cases(folder)[f"inputs{suffix and '-'}{suffix}"]
    model, session = tenserve_engine.load(path, threads=threads), onnxruntime_session(path, threads)
    ours, theirs = median_seconds(
        [lambda: model.run(feed), lambda: session.run(None, feed)], seconds
    )
    return ours, theirs, flops_of(path, feed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cases",
        nargs="*",
        metavar="MODEL[:INPUTS]",
        help="a zoo model, or a folder with model.onnx and inputs.npz; default: the headline ten",
    )
    parser.add_argument("--others", action="store_true", help="the zoo's other models instead")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--seconds", type=float, default=5, help="for each case and thread count")
    parser.add_argument("--chart", type=Path, metavar="FILE.svg")
    arguments = parser.parse_args()

    peak, counts = peak_flops(), arguments.threads
    print(f"One core's peak: {peak / 1e9:.1f} GFLOP/s\n")
    print(
        "| Case |"
        + "".join(f" Threads: {n}, ms | ONNX Runtime | Ratio | Of peak |" for n in counts)
    )
    print("|---|" + "--:|" * 4 * len(counts))
    ratios: dict[str, list[float]] = {}
    for case in arguments.cases or (OTHERS if arguments.others else HEADLINE):
        row = f"| {case} |"
        for threads in counts:
            ours, theirs, flops = compare(case, threads, arguments.seconds)
            ratios.setdefault(case, []).append(ours / theirs)
            share = f"{flops / ours / (peak * threads):.0%}" if flops else ""
            row += f" {ours * 1e3:.2f} | {theirs * 1e3:.2f} | {ours / theirs:.2f} | {share} |"
        print(row, flush=True)
    means = [statistics.geometric_mean(column) for column in zip(*ratios.values(), strict=True)]
    print("| Geometric mean |" + "".join(f" | | {mean:.2f} | |" for mean in means))
    if arguments.chart:
        arguments.chart.write_text(ratio_chart(ratios | {"geometric mean": means}, counts))


main()
