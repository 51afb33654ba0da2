"""Loads very large models, beside ONNX Runtime: python -m benchmarks.large_models

Needs Linux, 3 GiB of temporary disk space and about 6 GiB of memory. Each measurement is taken in
a new process, after its imports, with the file in the page cache.
"""

import os
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

import tenserve_engine
from benchmarks.measuring import anonymous_megabytes, in_new_process

WIDTH = 1024
ROWS_PER_GIB = 2**30 // (4 * WIDTH)
LOOKUP = """<ir_version: 10, opset_import: ["" : 17]>
    lookup (int32[n] ids) => (float[n, 1024] rows) { rows = Gather(table, ids) }"""


def table_rows(ids: np.ndarray) -> np.ndarray:
    return ids.astype(np.float32)[:, None] + np.arange(WIDTH, dtype=np.float32)


def write_inline(folder: Path, rows: int) -> Path:
    model = onnx.parser.parse_model(LOOKUP)
    model.graph.initializer.append(numpy_helper.from_array(table_rows(np.arange(rows)), "table"))
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def write_external(folder: Path, rows: int) -> Path:
    with (folder / "table.bin").open("wb") as file:
        for ids in np.array_split(np.arange(rows), 64):
            table_rows(ids).tofile(file)
    model = onnx.parser.parse_model(LOOKUP)
    table = model.graph.initializer.add(name="table", dims=[rows, WIDTH])
    table.data_type, table.data_location = table.FLOAT, table.EXTERNAL
    table.external_data.add(key="location", value="table.bin")
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def write_rten(folder: Path, rows: int) -> Path:
    tenserve_engine.load(write_external(folder, rows)).save(folder / "model.rten")
    return folder / "model.rten"


CASES = {
    "1 GiB, inline": (write_inline, ROWS_PER_GIB),
    "1 GiB, external": (write_external, ROWS_PER_GIB),
    "1 GiB, .rten": (write_rten, ROWS_PER_GIB),
    "2.5 GiB, external": (write_external, ROWS_PER_GIB * 5 // 2),
}


def measure(path: Path, rows: int, ours: bool) -> tuple[float, float]:
    """Seconds to the first answer, and the anonymous memory that was added."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    feed = {"ids": np.int32([0, rows // 2, rows - 1])}
    memory, start = anonymous_megabytes(), time.perf_counter()
    if ours:
        model = tenserve_engine.load(path, cache_dir=path.parent / "cache")
        answer = model.run(feed)["rows"]
    else:
        session = onnxruntime.InferenceSession(path)
        [answer] = session.run(None, feed)
    cost = time.perf_counter() - start, anonymous_megabytes() - memory
    np.testing.assert_array_equal(answer, table_rows(feed["ids"]))
    return cost


def main() -> None:
    print("| Embedding table | tenserve | ONNX Runtime | Time ratio |\n|---|---|---|---|")
    for name, (write, rows) in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            path = in_new_process(partial(write, Path(folder), rows))
            seconds, megabytes = in_new_process(partial(measure, path, rows, ours=True))
            peer = "cannot read it | "
            if path.suffix == ".onnx":
                its_seconds, its_megabytes = in_new_process(
                    partial(measure, path, rows, ours=False)
                )
                peer = f"{its_seconds:.3f} s, {its_megabytes:.0f} MB | {seconds / its_seconds:.2g}"
            print(f"| {name} | {seconds:.3f} s, {megabytes:.0f} MB | {peer} |", flush=True)


if __name__ == "__main__":
    main()
