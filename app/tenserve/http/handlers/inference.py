"""The two forms of an inference request: the protocol's `/infer`, and plain `/predict`."""

import math
from collections.abc import Callable
from itertools import chain
from typing import Any

import numpy as np

from tenserve.errors import InvalidRequest
from tenserve.http.exchange import Exchange, Reply
from tenserve.http.handlers.records import DecodedRecords, answer_records, is_csv, predict_csv
from tenserve.protocol.examples import example_inputs
from tenserve.protocol.inference import (
    QUICK_OUTPUT,
    DecodedRequest,
    Encode,
    answer_request,
    is_quick,
    output_tensors,
    report_parameters,
)
from tenserve.protocol.parameters import (
    PLAIN_TENSOR,
    apply_parameters,
    tensor_parameters,
)
from tenserve.protocol.tensors import input_layout, input_value
from tenserve.serving.calls import Answer
from tenserve.serving.model import ServedModel
from tenserve.serving.request import Request
from tenserve.serving.service import Service
from tenserve.wire.arrays import read_array
from tenserve.wire.binary import binary_view, read_binary
from tenserve.wire.datatypes import TEXT, Array, datatype_of
from tenserve.wire.documents import Reserve, read_json
from tenserve.wire.messages import (
    HEADER_LENGTH,
    InferRequest,
    InferResponse,
    OutputTensor,
    PredictRequest,
    PredictResponse,
    RequestParameters,
    Tensor,
)
from tenserve.wire.shapes import read_shape
from tenserve.wire.values import read_inputs
from tenserve.wire.writing import write_json
from tenserve_engine import ValueSpec

_MAX_EXAMPLE_BYTES = 2**14
# The most text that a byte of a tensor becomes: "-128," or "false,".
_TEXT_PER_BYTE = 6

_HEADER_LENGTH = HEADER_LENGTH.encode()
_OCTETS = (b"content-type", b"application/octet-stream")


Decode = Callable[[bytes, Exchange, Request, int], DecodedRequest | DecodedRecords]


async def infer(service: Service, exchange: Exchange) -> Reply:
    """Run a model, by the Open Inference Protocol.

    With binary tensors, `Inference-Header-Content-Length` gives the length of the JSON.
    """
    return await _answer(service, exchange, _decode_infer, _encode_infer)


async def predict(service: Service, exchange: Exchange) -> Reply:
    """Run a model on plain JSON: on tensors, or on records, which may also come as CSV."""
    if is_csv(exchange):
        return await predict_csv(service, exchange)
    return await _answer(service, exchange, _decode_predict, _encode_predict)


def predict_example(model: ServedModel) -> dict[str, Any] | None:
    inputs = example_inputs(model, {}, _MAX_EXAMPLE_BYTES)
    return {"inputs": inputs} if model.takes_only_tensors else None


def infer_example(model: ServedModel) -> dict[str, Any] | None:
    if not (example := predict_example(model)):
        return None
    tensors = [
        {"name": name, "datatype": datatype_of(x.dtype), "shape": x.shape, "data": x.ravel()}
        for name, x in example["inputs"].items()
    ]
    return {"inputs": tensors}


async def _answer(
    service: Service, exchange: Exchange, decode: Decode, encode: Encode[Reply]
) -> Reply:
    async with service.request(*exchange.model_address, exchange) as request:
        body = await exchange.read_body()
        quick = is_quick(request.model, len(body))
        depth = service.settings.max_json_depth
        if quick:
            decoded = decode(body, exchange, request, depth)
        else:
            decoded = await request.compute(decode, body, exchange, request, depth)
        del body
        if isinstance(decoded, DecodedRecords):
            return exchange.compressed(await answer_records(request, decoded))
        reply = await answer_request(request, decoded, encode, is_large=not quick)
        return exchange.compressed(reply)


def _decode_predict(
    body: bytes, _: Exchange, request: Request, max_depth: int
) -> DecodedRequest | DecodedRecords:
    message = read_json(body, PredictRequest, max_depth, request.reserve)
    parameters = apply_parameters(request, message.parameters)
    outputs = dict.fromkeys(message.outputs or (), PLAIN_TENSOR)
    if message.inputs is None:
        if parameters.profile or parameters.trace_nan:
            raise InvalidRequest("a profile or a NaN trace needs inputs, not instances")
        request.reserve(len(message.instances))
        steps = request.model.abilities.records.from_json(bytes(message.instances))
        return DecodedRecords(steps, list(outputs), message.id, len(body))
    inputs = read_inputs(request.model.settable_inputs, message.inputs, request.reserve)
    return DecodedRequest(inputs, outputs, parameters, message.id)


def _encode_predict(
    decoded: DecodedRequest, _: Request, answer: Answer, reports: dict[str, Any]
) -> Reply:
    values = answer.values
    outputs = {name: values[name] for name in decoded.outputs} if decoded.outputs else values
    document = PredictResponse(outputs=outputs)
    if "profile" in reports:
        document["profile"] = reports["profile"]
    if "first_nan" in reports:
        document["first_nan"] = reports["first_nan"]
    if decoded.id is not None:
        document["id"] = decoded.id
    return Reply.json(document, large=answer.size > QUICK_OUTPUT)


def _decode_infer(
    body: bytes, exchange: Exchange, request: Request, max_depth: int
) -> DecodedRequest:
    length = len(body)
    if (declared := exchange.headers.get(_HEADER_LENGTH)) is not None:
        if not (declared.isdigit() and len(declared) < 20 and int(declared) <= length):
            raise InvalidRequest(
                f"Inference-Header-Content-Length must be a number from 0 to {length}, "
                f"the body's size, but is {declared[:40].decode('latin-1')!r}"
            )
        if not (length := int(declared)):
            return _decode_raw(body, request.model)
    message = read_json(body[:length], InferRequest, max_depth, request.reserve)
    decoded = DecodedRequest({}, {}, apply_parameters(request, message.parameters), message.id)
    binary = memoryview(body)[length:]
    for tensor in message.inputs:
        spec = decoded.next_input(request.model, tensor.name)
        size = tensor_parameters(tensor.parameters).binary_data_size
        data = None if size is None else binary[:size]
        if data is not None and len(data) != size:
            raise InvalidRequest(
                f"input {tensor.name!r} has a binary_data_size of {size}, "
                f"but only {len(data)} bytes follow"
            )
        array = _read_tensor(spec, tensor, data, request.reserve)
        decoded.inputs[tensor.name] = input_value(spec, array, request.reserve)
        binary = binary[size:] if size else binary
    if binary:
        raise InvalidRequest(f"{len(binary)} bytes follow the last input")
    for output in message.outputs or ():
        decoded.outputs[output.name] = tensor_parameters(output.parameters)
    return decoded


def _encode_infer(
    decoded: DecodedRequest, request: Request, answer: Answer, reports: dict[str, Any]
) -> Reply:
    model, large = request.model, answer.size > QUICK_OUTPUT
    document = InferResponse(model_name=model.name, model_version=model.version, outputs=[])
    blobs, bytes_in_json = [], 0
    for name, array, wanted in output_tensors(decoded, model, answer):
        output = OutputTensor(name=name, datatype=datatype_of(array.dtype), shape=array.shape)
        binary = wanted.binary_data
        if decoded.parameters.binary_data_output if binary is None else binary:
            blobs.append(binary_view(array))
            output["parameters"] = {"binary_data_size": len(blobs[-1])}
        else:
            output["data"] = array.ravel()
            bytes_in_json += array.nbytes
        document["outputs"].append(output)
    if decoded.id is not None:
        document["id"] = decoded.id
    if reports:
        document["parameters"] = report_parameters(reports)
    if not blobs:
        return Reply.json(document, large=large)
    # The JSON's length goes before it, so here it cannot be written a slice at a time.
    request.reserve(_TEXT_PER_BYTE * bytes_in_json)
    text = write_json(document, large=large)
    headers = [_OCTETS, (_HEADER_LENGTH, b"%d" % len(text))]
    if not large:
        return Reply(b"".join([text, *blobs]), headers)
    length = len(text) + sum(map(len, blobs))
    return Reply(chain([text], blobs), [*headers, (b"content-length", b"%d" % length)])


def _read_tensor(
    spec: ValueSpec, tensor: Tensor, binary: memoryview | None, reserve: Reserve
) -> Array:
    name = spec.name
    dtype, shape = input_layout(spec, tensor.datatype, read_shape(name, tensor.shape))
    if (binary is None) != bool(tensor.data):
        raise InvalidRequest(f"input {name!r} must have either data or a binary_data_size")
    if binary is not None:
        return read_binary(name, binary, dtype, shape, reserve)
    array = read_array(name, memoryview(tensor.data), dtype, reserve)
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


def _regroups(one: tuple[int, ...], other: tuple[int, ...]) -> bool:
    """Whether one shape only joins axes of the other. If not, the data was likely transposed."""
    first, second = ({math.prod(s[:axis]) for axis in range(len(s) + 1)} for s in (one, other))
    return first <= second or second <= first


def _decode_raw(body: bytes, model: ServedModel) -> DecodedRequest:
    """The protocol's raw form: the body is the one input, and a batch is of one row."""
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
    return DecodedRequest({spec.name: array}, {}, RequestParameters(binary_data_output=True))
