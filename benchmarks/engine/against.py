"""Times this checkout's engine beside another's: python -m benchmarks.engine.against CHECKOUT"""

import argparse
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.engine.cases import HEADLINE, files_of
from benchmarks.engine.timing import median_seconds

HERE = Path(__file__).parents[2]
RUN_ON_EACH_LINE = """
import sys, numpy, tenserve_engine
model = tenserve_engine.load(sys.argv[1], threads=int(sys.argv[3]))
feed = dict(numpy.load(sys.argv[2]))
for _ in sys.stdin:
    model.run(feed)
    print(flush=True)
"""


@contextmanager
def engine_of(checkout: Path, case: str, threads: int) -> Iterator[Callable[[], None]]:
    """Gives a call that runs the case once, in a process that has this checkout's engine."""
    command = [sys.executable, "-c", RUN_ON_EACH_LINE, *files_of(case), str(threads)]
    environment = os.environ | {"PYTHONPATH": str(checkout / "engine")}
    pipe = subprocess.PIPE
    with subprocess.Popen(command, env=environment, stdin=pipe, stdout=pipe, bufsize=0) as process:

        def run() -> None:
            process.stdin.write(b"\n")
            if not process.stdout.readline():
                raise SystemExit(f"the engine of {checkout} failed on {case}")

        yield run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("cases", nargs="*", default=HEADLINE, metavar="MODEL[:INPUTS]")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=5, help="for each case")
    arguments = parser.parse_args()
    if not (arguments.checkout / "engine/tenserve_engine").is_dir():
        parser.error(f"{arguments.checkout} is not a checkout of tenserve")

    print("| Case | This, ms | The other | Ratio |\n|---|--:|--:|--:|")
    ratios = []
    for case in arguments.cases:
        with (
            engine_of(HERE, case, arguments.threads) as this,
            engine_of(arguments.checkout, case, arguments.threads) as other,
        ):
            ours, theirs = median_seconds([this, other], arguments.seconds)
        ratios.append(ours / theirs)
        print(f"| {case} | {ours * 1e3:.2f} | {theirs * 1e3:.2f} | {ratios[-1]:.2f} |", flush=True)
    print(f"| Geometric mean | | | {statistics.geometric_mean(ratios):.2f} |")


if __name__ == "__main__":
    main()
