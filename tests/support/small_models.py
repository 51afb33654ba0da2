"""Small models that show one behaviour of the server each."""

import numpy as np
import onnx
from onnx import helper

from tenserve.wire.datatypes import DTYPES
from tests.support.oracle import parse

FOREVER = 2**60
_ML = {"ai.onnx.ml": 3}


def scaling(factor, padding=0):
    """Both outputs are `factor` times the input, each by its own weight. `padding` is in bytes."""
    weight = np.eye(3, dtype=np.float32) * factor
    return parse(
        "g (float[n, 3] x) => (float[n, 3] y, float[n, 3] z)"
        "{ inner = MatMul(x, w) y = Identity(inner) z = MatMul(x, v) }",
        w=weight,
        v=weight.copy(),
        unused=np.zeros(padding, np.uint8),
    )


def counting(extra=0):
    """Counts to `steps` plus `extra`, in a loop."""
    return parse(
        """g (int64 steps) => (int64 total) {
            trips = Add(steps, extra)
            [spin] total = Loop(trips, yes, zero) <body = b (int64 i, bool go, int64 sum)
                => (bool again, int64 more) { again = Identity(go) more = Add(sum, one) }>
        }""",
        extra=np.int64(extra),
        yes=np.array(True),
        zero=np.int64(0),
        one=np.int64(1),
    )


def echo(datatype):
    code = helper.np_dtype_to_tensor_dtype(DTYPES[datatype])
    kind = onnx.TensorProto.DataType.Name(code).lower()
    return parse(f"g ({kind}[n, m] x) => ({kind}[n, m] y) {{ y = Identity(x) }}")


MODELS = {
    **{f"echo-{datatype}": echo(datatype) for datatype in DTYPES},
    "double": scaling(2),
    "embed": parse(
        "g (int64[n, t] ids) => (float[n, t] y) { [lookup] y = Gather(table, ids) }",
        table=np.arange(10, dtype=np.float32) * 10,
    ),
    "scale": parse("g (float[n, 2] x, float by) => (float[n, 2] y) { y = Mul(x, by) }"),
    "root": parse("g (float[n] x) => (float[n] y) { [root] r = Sqrt(x) y = Neg(r) }"),
    "count": counting(),
    "grow": parse(
        "g (int64[2] shape) => (float[a, b] y) { [grow] e = Expand(one, shape) y = Exp(e) }",
        one=np.float32(1),
    ),
    "zip": parse(
        "g (float[n, 2] x) => (seq(map(string, float)) y)"
        '{ y = ai.onnx.ml.ZipMap<classlabels_strings = ["no", "yes"]>(x) }',
        domains=_ML,
    ),
    "vectorize": parse(
        "g (map(string, float) x) => (float[1, 2] y)"
        '{ y = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b"]>(x) }',
        domains=_ML,
    ),
    "sequence": parse(
        "g (seq(float[m]) x) => (seq(float[m]) y, int64 length)"
        "{ y = Identity(x) length = SequenceLength(x) }"
    ),
    "optional": parse(
        "g (optional(float[2]) x) => (bool given) { given = OptionalHasElement(x) }", opset=18
    ),
}


def write_models(folder, *names):
    for name in names or MODELS:
        (folder / f"{name}.onnx").write_bytes(MODELS[name])
    return folder


def full_batches(rows):
    """Model settings under which a batch waits until it is full, so timing cannot split it."""
    return f"batch_delay_ms = 200000\nmax_batch_size = {rows}\nmax_batch_ms = 1e6\n"


def put(path, data):
    """Write a file in place, as cp does, with any folders that it needs."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path
