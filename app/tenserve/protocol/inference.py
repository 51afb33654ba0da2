"""An inference request between its decoding and its encoding, on any transport."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from msgspec import Struct

from tenserve.errors import InvalidRequest
from tenserve.protocol.parameters import PLAIN_TENSOR, reports_of
from tenserve.protocol.tensors import output_tensor
from tenserve.serving.calls import Answer, Call
from tenserve.serving.model import ServedModel
from tenserve.serving.request import Request
from tenserve.wire.datatypes import Array
from tenserve.wire.messages import RequestParameters, TensorParameters
from tenserve.wire.values import find_input
from tenserve.wire.writing import write_json
from tenserve_engine import ValueSpec

T = TypeVar("T")

# Up to these sizes, about a millisecond's work, codecs run on the event loop.
_QUICK_TENSORS_BODY = 2**17
_QUICK_OTHER_BODY = 2**11
QUICK_OUTPUT = 2**17


class DecodedRequest(Struct):
    """A request's arrays, and what it asks for."""

    inputs: dict[str, Any]
    outputs: dict[str, TensorParameters]
    """The outputs in the order to answer in; empty for all of the model's."""
    parameters: RequestParameters
    id: str | None = None

    def next_input(self, model: ServedModel, name: str) -> ValueSpec:
        """The model's input of this name, which the request must not have given yet."""
        if name in self.inputs:
            raise InvalidRequest(f"input {name!r} is given twice")
        return find_input(model.settable_inputs, name)


Encode = Callable[[DecodedRequest, Request, Answer, dict[str, Any]], T]
"""Makes the reply from the answer and the reports that were asked for."""


def is_quick(model: ServedModel, size: int) -> bool:
    """Whether a body of `size` bytes is decoded on the event loop."""
    return size <= (_QUICK_TENSORS_BODY if model.takes_only_tensors else _QUICK_OTHER_BODY)


async def answer_request(
    request: Request, decoded: DecodedRequest, encode: Encode[T], *, is_large: bool
) -> T:
    asked = decoded.parameters
    outputs = frozenset(decoded.outputs)
    call = Call(decoded.inputs, outputs, asked.profile, asked.trace_nan, is_large)
    answer = await request.infer(call)
    reports = reports_of(call, answer)
    if answer.size <= QUICK_OUTPUT:
        return encode(decoded, request, answer, reports)
    # While a slow reader takes the outputs, the inputs are gone.
    request.release(request.caller.hold.size - answer.size)
    return await request.compute(encode, decoded, request, answer, reports)


def output_tensors(
    decoded: DecodedRequest, model: ServedModel, answer: Answer
) -> Iterator[tuple[str, Array, TensorParameters]]:
    """Each output that is present, in order, with the parameters that the request gave it."""
    for name in decoded.outputs or answer.values:
        if (value := answer.values[name]) is not None:
            wanted = decoded.outputs.get(name, PLAIN_TENSOR)
            yield name, output_tensor(model, name, value, wanted.classification), wanted


def report_parameters(reports: dict[str, Any]) -> dict[str, str]:
    """Each report as JSON text, since a parameter is only a string, a number or a boolean."""
    return {key: write_json(report).decode() for key, report in reports.items()}
