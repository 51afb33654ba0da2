"""What a request's parameters ask of the service."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from tenserve.errors import InvalidRequest
from tenserve.serving.calls import Answer, Call, SequenceStep
from tenserve.serving.request import Request
from tenserve.wire.messages import RequestParameters, TensorParameters

NO_PARAMETERS = RequestParameters()
PLAIN_TENSOR = TensorParameters()

_MAX_SEQUENCE_ID_LENGTH = 256


def apply_parameters(request: Request, parameters: RequestParameters | None) -> RequestParameters:
    """Give a request its priority and its deadline. Do it first, so that decoding is timed."""
    if parameters is None:
        return NO_PARAMETERS
    if parameters.sequence_id:
        _check_sequence(request, parameters.sequence_id)
        request.sequence = SequenceStep(
            parameters.sequence_id, parameters.sequence_start, parameters.sequence_end
        )
    elif parameters.sequence_start or parameters.sequence_end:
        raise InvalidRequest("sequence_start and sequence_end need a sequence_id other than 0")
    if parameters.priority:
        request.priority = parameters.priority
    if parameters.timeout:
        request.set_timeout(parameters.timeout / 1e6)
    return parameters


def tensor_parameters(parameters: TensorParameters | None) -> TensorParameters:
    if parameters is None:
        return PLAIN_TENSOR
    if parameters.shared_memory_region is not None:
        raise InvalidRequest("the shared memory extensions are not supported; send the data itself")
    return parameters


def reports_of(call: Call, answer: Answer) -> dict[str, Any]:
    """The reports that a call asked for, in JSON's types."""
    reports: dict[str, Any] = {}
    if call.profile:
        nodes = [asdict(step) for step in answer.values.profile or ()]
        reports["profile"] = {"seconds": answer.seconds, "nodes": nodes}
    if call.trace_nan:
        reports["first_nan"] = answer.values.first_nan and asdict(answer.values.first_nan)
    return reports


def control_version(parameters: Mapping[str, Any]) -> str | None:
    """The one version that a load or an unload names, if any. A model sent along is refused."""
    for key in parameters:
        if key == "config" or key.startswith("file:"):
            raise InvalidRequest(
                f"the parameter {key!r:.80} is not supported; put the files in the repository"
            )
    version = parameters.get("version")
    return None if version in (None, "") else str(version)


def _check_sequence(request: Request, sequence_id: int | str) -> None:
    if request.model.sequences is None and not request.model.pipeline:
        raise InvalidRequest(
            f"model {request.model.name!r} has no state for the sequence extension; "
            "give it a [state] table in its TOML file, or send the state as an input"
        )
    if len(str(sequence_id)) > _MAX_SEQUENCE_ID_LENGTH:
        raise InvalidRequest(f"a sequence_id has at most {_MAX_SEQUENCE_ID_LENGTH} characters")
