"""Inference messages to and from arrays. Inputs may be raw or typed; outputs are always raw."""

import math
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np
from google.protobuf.message import DecodeError

from tenserve.errors import InvalidRequest
from tenserve.grpc.rpc import Rpc, malformed
from tenserve.grpc.schema import RAW_INPUT_CONTENTS, RAW_OUTPUT_CONTENTS
from tenserve.protocol.inference import DecodedRequest, output_tensors, report_parameters
from tenserve.protocol.parameters import apply_parameters, tensor_parameters
from tenserve.protocol.tensors import input_layout, input_value
from tenserve.serving.calls import Answer
from tenserve.serving.request import Request
from tenserve.wire.arrays import narrowed
from tenserve.wire.binary import binary_view, read_binary, read_texts
from tenserve.wire.datatypes import TEXT, Array, DType, datatype_of
from tenserve.wire.documents import Reserve
from tenserve.wire.messages import RequestParameters, TensorParameters
from tenserve.wire.protobuf import join_field, message_class, split_field
from tenserve.wire.shapes import checked_shape

T = TypeVar("T")

_Request, _Response = message_class("ModelInferRequest"), message_class("ModelInferResponse")
# Below this size, protobuf copies the raw contents faster than Python finds them.
_COPIED_MESSAGE = 2**14
# Each field of typed contents, with the type of its items and the datatypes that it carries.
_CONTENTS = {
    datatype: (field, np.dtype(stored))
    for field, stored, datatypes in [
        ("bool_contents", "bool", "BOOL"),
        ("int_contents", "int32", "INT8 INT16 INT32"),
        ("int64_contents", "int64", "INT64"),
        ("uint_contents", "uint32", "UINT8 UINT16 UINT32"),
        ("uint64_contents", "uint64", "UINT64"),
        ("fp32_contents", "float32", "FP32"),
        ("fp64_contents", "float64", "FP64"),
        ("bytes_contents", "object", "BYTES"),
    ]
    for datatype in datatypes.split()
}


class InferMessage(NamedTuple):
    """A `ModelInferRequest` that has been parsed, but not yet read against its model."""

    fields: Any
    raw_contents: list[memoryview]
    parameters: dict[str, Any]
    size: int


def parse_request(rpc: Rpc, data: bytes) -> InferMessage:
    if len(data) <= _COPIED_MESSAGE:
        fields = rpc.parse(_Request, data)
        raw_contents = [memoryview(item) for item in fields.raw_input_contents]
    else:
        try:
            others, raw_contents = split_field(data, RAW_INPUT_CONTENTS)
        except DecodeError as error:
            raise malformed(error) from None
        fields = rpc.parse(_Request, others)
    return InferMessage(fields, raw_contents, parameter_values(fields.parameters), len(data))


def parameter_values(parameters: Any) -> dict[str, Any]:
    """A map of parameters as plain values. One that holds no value is left out."""
    return {key: value for key in parameters for _, value in parameters[key].ListFields()}


def decode_request(message: InferMessage, request: Request) -> DecodedRequest:
    fields, raw_contents, parameters, _ = message
    asked = _checked(parameters, RequestParameters, "the parameters") if parameters else None
    decoded = DecodedRequest({}, {}, apply_parameters(request, asked), fields.id)
    if raw_contents and len(raw_contents) != len(fields.inputs):
        raise InvalidRequest(
            f"raw_input_contents must have one entry for each of the {len(fields.inputs)} inputs, "
            f"but has {len(raw_contents)}"
        )
    for index, tensor in enumerate(fields.inputs):
        spec = decoded.next_input(request.model, name := tensor.name)
        _tensor_parameters(tensor)
        dtype, shape = input_layout(spec, tensor.datatype, checked_shape(name, tensor.shape))
        if not raw_contents:
            array = _read_contents(name, tensor.contents, dtype, shape, request.reserve)
        elif tensor.HasField("contents") and tensor.contents.ListFields():
            raise InvalidRequest(f"input {name!r} has both contents and raw_input_contents")
        else:
            array = read_binary(name, raw_contents[index], dtype, shape, request.reserve)
        decoded.inputs[name] = input_value(spec, array, request.reserve)
    for output in fields.outputs:
        decoded.outputs[output.name] = _tensor_parameters(output)
    return decoded


def encode_response(
    decoded: DecodedRequest, request: Request, answer: Answer, reports: dict[str, Any]
) -> bytes:
    model, raw_contents = request.model, []
    response = _Response(model_name=model.name, model_version=model.version, id=decoded.id)
    for name, array, _ in output_tensors(decoded, model, answer):
        response.outputs.add(name=name, datatype=datatype_of(array.dtype), shape=array.shape)
        raw_contents.append(binary_view(array))
    for key, text in report_parameters(reports).items():
        response.parameters[key].string_param = text
    data = join_field(response.SerializeToString(), RAW_OUTPUT_CONTENTS, raw_contents)
    # The arrays are about to go, but grpcio keeps a copy of the message until it is sent.
    request.caller.hold.count(len(data))
    return data


def _tensor_parameters(tensor: Any) -> TensorParameters:
    if not tensor.parameters:
        return tensor_parameters(None)
    what = f"the parameters of {tensor.name!r:.200}"
    return tensor_parameters(_checked(parameter_values(tensor.parameters), TensorParameters, what))


def _checked(value: object, kind: type[T], what: str) -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"{what} cannot be used: {error!s:.300}") from None


def _read_contents(
    name: str, contents: Any, dtype: DType, shape: tuple[int, ...], reserve: Reserve
) -> Array:
    datatype, count = datatype_of(dtype), math.prod(shape)
    if datatype not in _CONTENTS:
        raise InvalidRequest(f"input {name!r} is {datatype}, which needs raw_input_contents")
    field, stored = _CONTENTS[datatype]
    if len(items := getattr(contents, field)) != count:
        raise InvalidRequest(
            f"input {name!r} of {datatype} and shape {list(shape)} must have {count} elements "
            f"in {field}, but got {len(items)}"
        )
    if dtype == TEXT:
        return read_texts(name, items, reserve).reshape(shape)
    array = np.fromiter(items, stored, count).reshape(shape)
    return array if stored == dtype else narrowed(name, array, dtype)
