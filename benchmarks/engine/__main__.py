"""Times zoo models beside ONNX Runtime and OpenVINO: python -m benchmarks.engine

OpenVINO is timed if it is installed: pip install --no-deps openvino
"""

import argparse
import statistics
from pathlib import Path
from typing import NamedTuple

import numpy as np
from llvmlite.binding import get_host_cpu_name

import tenserve_engine
from benchmarks.engine.arithmetic import flops_of, peak_flops
from benchmarks.engine.cases import HEADLINE, OTHERS, QUANTIZED, files_of
from benchmarks.engine.chart import ratio_chart
from benchmarks.engine.peers import onnxruntime_session, openvino_call
from benchmarks.engine.timing import median_seconds
from tenserve_engine.device.target import TARGET

HAS_DOT_PRODUCTS = any(map(TARGET.has, ("avx512vnni", "avxvnni", "dotprod")))


class Timing(NamedTuple):
    """The seconds that each engine takes for one case, and the arithmetic in it."""

    flops: int | None
    ours: float
    onnxruntime: float
    openvino: float | None = None


def compare(case: str, threads: int, seconds: float, with_openvino: bool) -> Timing:
    path, inputs = files_of(case)
    feed = dict(np.load(inputs))
    model = tenserve_engine.load(path, threads=threads)
    session = onnxruntime_session(path, threads, exact=not HAS_DOT_PRODUCTS)
    calls = [lambda: model.run(feed), lambda: session.run(None, feed)]
    if with_openvino and (call := openvino_call(path, threads, feed)):
        calls.append(call)
    return Timing(flops_of(path, feed), *median_seconds(calls, seconds))


def cells(timing: Timing, peak: float) -> str:
    flops, ours, *peers = timing
    row = [f"{ours * 1e3:.2f}"]
    for theirs in peers:
        row += [f"{theirs * 1e3:.2f}", f"{ours / theirs:.2f}"] if theirs else ["", ""]
    row.append(f"{flops / ours / peak:.0%}" if flops else "")
    return "".join(f" {cell} |" for cell in row)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cases",
        nargs="*",
        metavar="MODEL[:INPUTS]",
        help="a zoo model, or a folder with model.onnx and inputs.npz; default: the headline ten",
    )
    parser.set_defaults(group=HEADLINE)
    for flag, group, meaning in (
        ("--quantized", QUANTIZED, "the zoo's quantized models instead"),
        ("--others", OTHERS, "the rest of the zoo instead"),
    ):
        parser.add_argument(flag, dest="group", action="store_const", const=group, help=meaning)
    parser.add_argument("--openvino", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--seconds", type=float, default=5, help="for each case and thread count")
    parser.add_argument("--chart", type=Path, metavar="FILE.svg")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    peak, counts = peak_flops(), arguments.threads
    print(
        f"CPU: {get_host_cpu_name()}, as {TARGET.name}. One core's peak: {peak / 1e9:.1f} GFLOP/s"
    )
    if not HAS_DOT_PRODUCTS:
        print("It has no 8-bit dot products, so ONNX Runtime is in its exact mode.")
    columns = " ONNX Runtime | Ratio | OpenVINO | Ratio | Of peak |"
    print("\n| Case |" + "".join(f" Threads: {n}, ms |{columns}" for n in counts))
    print("|---|" + "--:|" * 6 * len(counts))
    ratios: dict[str, list[float]] = {}
    for case in arguments.cases or arguments.group:
        row = f"| {case} |"
        for threads in counts:
            timing = compare(case, threads, arguments.seconds, arguments.openvino)
            ratios.setdefault(case, []).append(timing.ours / timing.onnxruntime)
            row += cells(timing, peak * threads)
        print(row, flush=True)
    means = [statistics.geometric_mean(column) for column in zip(*ratios.values(), strict=True)]
    print("| Geometric mean |" + "".join(f" | | {mean:.2f} | | | |" for mean in means))
    if arguments.chart:
        arguments.chart.write_text(ratio_chart(ratios | {"geometric mean": means}, counts))


main()
