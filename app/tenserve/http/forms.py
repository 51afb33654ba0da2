"""The two forms of an inference request: the protocol's `/infer`, and plain `/predict`."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tenserve.errors import InvalidRequest
from tenserve.http.exchange import JSON, Exchange, Reply
from tenserve.serving.model import ServedModel
from tenserve.wire.arrays import read_array
from tenserve.wire.binary import read_binary, write_binary
from tenserve.wire.datatypes import TEXT, Array, DType, datatype_of, dtype_of
from tenserve.wire.documents import read_json
from tenserve.wire.messages import (
    HEADER_LENGTH,
    InferRequest,
    PredictRequest,
    RequestParameters,
    Tensor,
    TensorParameters,
)
from tenserve.wire.values import find_input, fit_shape, read_inputs
from tenserve.wire.writing import write_json
from tenserve_engine import ValueSpec

_HEADER_LENGTH = HEADER_LENGTH.encode()
_OCTETS = (b"content-type", b"application/octet-stream")
_NO_PARAMETERS = RequestParameters()
_PLAIN_TENSOR = TensorParameters()
_MAX_ELEMENTS = 2**48


@dataclass(slots=True)
class Question:
    """A request in either form, decoded."""

    inputs: dict[str, Any]
    outputs: dict[str, TensorParameters] = field(default_factory=dict)
    """Empty for all of the model's."""
    parameters: RequestParameters = _NO_PARAMETERS
    id: str | None = None


def decode_predict(body: bytes, _: Exchange, model: ServedModel, max_depth: int) -> Question:
    request = read_json(body, PredictRequest, max_depth)
    return Question(
        read_inputs(model.inputs, request.inputs),
        dict.fromkeys(request.outputs or (), _PLAIN_TENSOR),
        request.parameters or _NO_PARAMETERS,
        request.id,
    )


def encode_predict(
    question: Question, _: ServedModel, values: dict[str, Any], reports: dict[str, Any], large: bool
) -> Reply:
    document = {"outputs": values, **reports}
    if question.id is not None:
        document["id"] = question.id
    return Reply(write_json(document, large=large))


def decode_infer(body: bytes, exchange: Exchange, model: ServedModel, max_depth: int) -> Question:
    length = len(body)
    if (declared := exchange.headers.get(_HEADER_LENGTH)) is not None:
        if not (declared.isdigit() and len(declared) < 20 and int(declared) <= length):
            raise InvalidRequest(
                f"Inference-Header-Content-Length must be a number from 0 to {length}, "
                f"the body's size, but is {declared[:40].decode('latin-1')!r}"
            )
        if not (length := int(declared)):
            return _decode_raw(body, model)
    request = read_json(body[:length], InferRequest, max_depth)
    binary = memoryview(body)[length:]
    question = Question({}, {}, request.parameters or _NO_PARAMETERS, request.id)
    for tensor in request.inputs:
        if tensor.name in question.inputs:
            raise InvalidRequest(f"input {tensor.name!r} is given twice")
        size = _supported(tensor.parameters).binary_data_size
        spec = find_input(model.inputs, tensor.name)
        data = None if size is None else binary[:size]
        if data is not None and len(data) != size:
            raise InvalidRequest(
                f"input {tensor.name!r} has a binary_data_size of {size}, "
                f"but only {len(data)} bytes follow"
            )
        question.inputs[tensor.name] = _read_input(spec, tensor, data)
        binary = binary[size:] if size else binary
    if binary:
        raise InvalidRequest(f"{len(binary)} bytes follow the last input")
    for output in request.outputs or ():
        question.outputs[output.name] = _supported(output.parameters)
    return question


def encode_infer(
    question: Question,
    model: ServedModel,
    values: dict[str, Any],
    reports: dict[str, Any],
    large: bool,
) -> Reply:
    outputs, blobs = [], []
    for name, value in values.items():
        if value is None:
            continue
        wanted = question.outputs.get(name, _PLAIN_TENSOR)
        array = value if isinstance(value, np.ndarray) else _as_tensor(model, name, value)
        if wanted.classification:
            array = _best_classes(model, name, array, wanted.classification)
        output = {"name": name, "datatype": datatype_of(array.dtype), "shape": array.shape}
        binary = wanted.binary_data
        if question.parameters.binary_data_output if binary is None else binary:
            blobs.append(write_binary(array))
            output["parameters"] = {"binary_data_size": len(blobs[-1])}
        else:
            output["data"] = array.ravel()
        outputs.append(output)
    document: dict[str, Any] = {
        "model_name": model.name,
        "model_version": model.version,
        "outputs": outputs,
    }
    if question.id is not None:
        document["id"] = question.id
    if reports:
        # The protocol allows only strings, numbers and booleans here.
        document["parameters"] = {key: write_json(item).decode() for key, item in reports.items()}
    text = write_json(document, large=large)
    if not blobs:
        return Reply(text, (JSON,))
    return Reply(b"".join([text, *blobs]), (_OCTETS, (_HEADER_LENGTH, b"%d" % len(text))))


def as_tensor_spec(spec: ValueSpec) -> ValueSpec:
    """How a value travels on `/infer`: a sequence is stacked, and a map gives its values."""
    if spec.element is None:
        return spec
    inner = as_tensor_spec(spec.element)
    if spec.kind == "map":
        return ValueSpec(spec.name, dtype=inner.dtype, shape=(None,))
    shape = inner.shape
    if spec.labels is not None:
        shape = (len(spec.labels),)
    if spec.kind == "sequence" and shape is not None:
        shape = (None, *shape)
    return ValueSpec(spec.name, dtype=inner.dtype, shape=shape, also_accepts=inner.also_accepts)


def class_labels(model: ServedModel, name: str) -> list[Any] | None:
    spec = model.outputs.get(name)
    return model.config.labels.get(name) or (list(spec.labels) if spec and spec.labels else None)


def _supported(parameters: TensorParameters | None) -> TensorParameters:
    if parameters is None:
        return _PLAIN_TENSOR
    if parameters.shared_memory_region is not None:
        raise InvalidRequest("the shared memory extensions are not supported; send the data itself")
    return parameters


def _read_input(spec: ValueSpec, tensor: Tensor, binary: memoryview | None) -> Any:
    if spec.element is None:
        return _read_tensor(spec, tensor, binary)
    held = spec.element if spec.kind == "optional" else spec
    if held.kind == "tensor":
        return _read_tensor(as_tensor_spec(held), tensor, binary)
    if held.kind == "sequence" and held.element and held.element.kind == "tensor" and tensor.shape:
        stacked = _read_tensor(as_tensor_spec(held), tensor, binary)
        if stacked.size or not len(stacked):
            return [stacked[index, ...] for index in range(len(stacked))]
    raise InvalidRequest(f"input {spec.name!r} is {spec}, which needs /predict")


def _read_tensor(spec: ValueSpec, tensor: Tensor, binary: memoryview | None) -> Array:
    name, dtype = spec.name, _dtype(spec, tensor.datatype)
    shape = fit_shape(spec, tensor.shape)
    if 0 in shape and math.prod(filter(None, shape)) > _MAX_ELEMENTS:
        raise InvalidRequest(f"input {name!r} has a shape too large for any array: {list(shape)}")
    if (binary is None) != bool(tensor.data):
        raise InvalidRequest(f"input {name!r} must have either data or a binary_data_size")
    if binary is not None:
        return read_binary(name, binary, dtype, shape)
    array = read_array(name, bytes(tensor.data), dtype)
    if array.size != math.prod(shape):
        raise InvalidRequest(
            f"input {name!r} of shape {list(shape)} must have {math.prod(shape)} elements, "
            f"but got {array.size}"
        )
    if array.ndim > 1 and array.size and not _regroups(array.shape, shape):
        raise InvalidRequest(
            f"input {name!r} has shape {list(shape)}, but its data is nested as {list(array.shape)}"
        )
    return array.reshape(shape)


def _dtype(spec: ValueSpec, datatype: str) -> DType:
    dtype = dtype_of(datatype)
    if dtype is not None and (spec.dtype is None or dtype == spec.dtype):
        return dtype
    if dtype is not None and dtype in spec.also_accepts:
        return dtype
    wanted = "a datatype such as FP32" if spec.dtype is None else datatype_of(spec.dtype)
    raise InvalidRequest(f"input {spec.name!r} must be {wanted}, but got {datatype!r:.60}")


def _regroups(one: tuple[int, ...], other: tuple[int, ...]) -> bool:
    """Whether one shape only joins axes of the other. If not, the data was likely transposed."""
    first, second = ({math.prod(s[:axis]) for axis in range(len(s) + 1)} for s in (one, other))
    return first <= second or second <= first


def _decode_raw(body: bytes, model: ServedModel) -> Question:
    """The protocol's raw form: the body is the one input, and a batch is of one row."""
    parameters = RequestParameters(binary_data_output=True)
    spec = model.inputs[0] if len(model.inputs) == 1 else None
    if spec is None or spec.kind != "tensor" or spec.dtype is None or spec.shape is None:
        raise InvalidRequest("a raw binary request needs a model with a single tensor input")
    sizes = [size if isinstance(size, int) else -1 for size in spec.shape]
    if sizes.count(-1) > 1 and sizes[0] == -1:
        sizes[0] = 1
    try:
        if spec.dtype == TEXT:
            array = np.array([body.decode()], TEXT).reshape(sizes)
        else:
            count = len(body) // spec.dtype.itemsize
            array = read_binary(spec.name, memoryview(body), spec.dtype, (count,)).reshape(sizes)
    except ValueError:
        raise InvalidRequest(
            f"input {spec.name!r} is {spec}, which a raw body of {len(body)} bytes does not fit"
        ) from None
    return Question({spec.name: array}, parameters=parameters)


def _as_tensor(model: ServedModel, name: str, value: Any) -> Array:
    spec = as_tensor_spec(model.outputs.get(name) or model.engine.spec(name))
    if isinstance(value, dict):
        value = list(value.values())
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        labels = model.outputs[name].labels if name in model.outputs else None
        value = [[row[label] for label in labels or value[0]] for row in value]
    elif isinstance(value, list) and not value:
        sizes = (size if isinstance(size, int) else 0 for size in (spec.shape or ())[1:])
        return np.empty((0, *sizes), spec.dtype or np.float32)
    elif isinstance(value, list):
        if len({np.shape(item) for item in value}) > 1:
            raise InvalidRequest(f"output {name!r} holds unlike shapes, which needs /predict")
        return np.stack(value)
    return np.array(value, spec.dtype)


def _best_classes(model: ServedModel, name: str, scores: Array, count: int) -> Array:
    """The `classification` extension: `value:index[:label]`, best first."""
    if scores.dtype.kind in "OUc":
        raise InvalidRequest(f"output {name!r} is {datatype_of(scores.dtype)}, so has no classes")
    has_rows = scores.ndim > 1 or (scores.ndim == 1 and model.max_batch_size > 0)
    rows = scores.reshape((len(scores), math.prod(scores.shape[1:])) if has_rows else (1, -1))
    best = np.argsort(-rows.astype(np.float64), axis=1, kind="stable")[:, : min(count, rows.size)]
    labels = class_labels(model, name) or []
    spell = "{:d}" if scores.dtype.kind in "iub" else "{:f}"
    values = np.take_along_axis(rows, best, 1).ravel().tolist()
    texts = [
        f"{spell.format(value)}:{index}" + (f":{labels[index]}" if index < len(labels) else "")
        for value, index in zip(values, best.ravel().tolist(), strict=True)
    ]
    classes = np.array(texts, TEXT).reshape(best.shape)
    # As in Triton, a model that does not batch gives a flat list for its one row.
    return classes[0] if len(classes) == 1 and not model.max_batch_size else classes
