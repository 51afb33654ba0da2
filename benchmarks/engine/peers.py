"""The engines that ours is timed against, each with its default optimizations."""

import sys
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import onnxruntime


def onnxruntime_session(
    path: Path, threads: int, exact: bool = False
) -> onnxruntime.InferenceSession:
    """Unless it is `exact`, its 8-bit sums saturate on an x86 CPU with no dot products."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    if exact:
        options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def openvino_call(
    path: Path, threads: int, feed: Mapping[str, np.ndarray]
) -> Callable[[], object] | None:
    """A run of the model, or None if OpenVINO is not installed or cannot run it."""
    sys.modules["openvino_telemetry"] = None  # OpenVINO then uses a stub that sends nothing.
    try:
        import openvino
    except ImportError:
        return None
    settings = {
        "INFERENCE_NUM_THREADS": threads,
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",  # Its default is bfloat16 on some CPUs.
        "ENABLE_CPU_PINNING": False,  # It would pin the thread that the other engines run on.
    }
    try:
        request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
        request.infer(feed)
    except Exception:  # Its front end and its plugins each raise types of their own.
        return None
    return lambda: request.infer(feed, share_inputs=True, share_outputs=True)
