"""A model repository as Triton's users lay it out."""

import numpy as np

from tests.support.oracle import parse
from tests.support.small_models import MODELS, put, scaling

ACCUMULATOR = parse(
    """g (float[n, 1] x, float[n, 1] total_in) => (float[n, 1] y, float[n, 1] total_out) {
        total_out = Add(x, total_in)
        y = Identity(total_out)
    }"""
)
CONTROLLED = parse(
    """g (float[n, 1] x, int32[n, 1] START, uint64[n, 1] ID, float[n, ?] seen_in)
        => (int32[n, 1] started, uint64[n, 1] id, float[n, ?] seen_out) {
        started = Identity(START)
        id = Identity(ID)
        seen_out = Concat<axis = 1>(seen_in, x)
    }"""
)
ADD = parse("g (float[n, 3] a, float[n, 3] b) => (float[n, 3] sum) { sum = Add(a, b) }")
NEGATE = parse("g (float[n] x) => (float[n] y) { y = Neg(x) }")

FILES = {
    **{f"ranker/{version}/net.onnx": scaling(version) for version in (1, 2, 3)},
    "ranker/labels.txt": "cat\r\ndog\r\neel\r\n",
    "ranker/config.pbtxt": """
        name: "ranker"  # Version 3 was rolled back: { nonsense: 1 }
        platform: "onnxruntime_onnx"
        default_model_filename: "net.onnx"
        max_batch_size: 4
        version_policy: { specific: { versions: [1, 2] } }
        input [ { name: "x", data_type: TYPE_FP32, format: FORMAT_NONE, dims: [ 3 ] } ]
        output [ { name: "y", data_type: TYPE_FP32, dims: [ 3 ], label_filename: "labels.txt" } ]
        instance_group [ { count: 2, kind: KIND_CPU } ]
        parameters { key: "intra_op_thread_count" value: { string_value: "1" } }
        dynamic_batching { preferred_batch_size: [ 4 ] max_queue_delay_microseconds: 100 }
        model_warmup [ { name: "w" batch_size: 2
            inputs { key: "x" value: { data_type: TYPE_FP32 dims: [ 3 ] random_data: true } } } ]
    """,
    **{f"newest/{version}/model.onnx": scaling(version) for version in (1, 2, 3)},
    "newest/config.pbtxt": "version_policy { latest { num_versions: 2 } } instance_group { }",
    "negate/1/model.onnx": NEGATE,
    "negate/config.pbtxt": """
        max_batch_size: 8
        input { name: "x" data_type: TYPE_FP32 dims: 1 reshape { shape: [ ] } }
        output { name: "y" data_type: TYPE_FP32 dims: 1 reshape { shape: [ ] } }
    """,
    "add/1/model.onnx": ADD,
    "embed/1/model.onnx": MODELS["embed"],
    "accumulate/1/model.onnx": ACCUMULATOR,
    "accumulate/config.pbtxt": """
        max_batch_size: 8
        input { name: "x" data_type: TYPE_FP32 dims: 1 }
        output { name: "y" data_type: TYPE_FP32 dims: 1 }
        sequence_batching {
            max_sequence_idle_microseconds: 600000000
            oldest { max_candidate_sequences: 4 }
            state { input_name: "total_in" output_name: "total_out" data_type: TYPE_FP32 dims: 1
                initial_state { data_type: TYPE_FP32 dims: 1 data_file: "hundred" } }
        }
    """,
    "accumulate/initial_state/hundred": np.float32(100).tobytes(),
    "controlled/1/model.onnx": CONTROLLED,
    "controlled/config.pbtxt": """
        max_batch_size: 8
        output { name: "seen_out" data_type: TYPE_FP32 dims: -1 }
        sequence_batching {
            control_input [
                { name: "START"
                  control [ { kind: CONTROL_SEQUENCE_START int32_false_true: [ 5, 6 ] } ] },
                { name: "ID" control [ { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_UINT64 } ] }
            ]
            state { input_name: "seen_in" output_name: "seen_out" data_type: TYPE_FP32 dims: -1
                initial_state { data_type: TYPE_FP32 dims: 0 zero_data: true } }
        }
    """,
    "both/1/.keep": "",
    "both/config.pbtxt": """
        platform: "ensemble"
        max_batch_size: 4
        input { name: "IN" data_type: TYPE_FP32 dims: 3 }
        output { name: "OUT" data_type: TYPE_FP32 dims: 3 }
        ensemble_scheduling { step [
            { model_name: "add" model_version: -1
              input_map [ { key: "a" value: "once" }, { key: "b" value: "twice" } ]
              output_map { key: "sum" value: "OUT" } },
            { model_name: "ranker" model_version: 1
              input_map { key: "x" value: "IN" } output_map { key: "y" value: "once" } },
            { model_name: "ranker" model_version: -1
              input_map { key: "x" value: "IN" } output_map { key: "z" value: "twice" } }
        ] }
    """,
    "tokenize/1/model.py": "raise SystemExit",
    "tokenize/config.pbtxt": 'backend: "python"',
}


def write_repository(folder, files=FILES):
    for name, contents in files.items():
        put(folder / name, contents.encode() if isinstance(contents, str) else contents)
    return folder
