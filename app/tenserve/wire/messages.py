"""The bodies of requests and replies. Tensor data stays unparsed until its type is known."""

from typing import Annotated, Any, NotRequired, TypedDict

from msgspec import Meta, Raw, Struct, field

from tenserve.wire.shapes import SHAPE_SCHEMA

HEADER_LENGTH = "inference-header-content-length"

_Count = Annotated[int, Meta(ge=0)]


class RequestParameters(Struct, frozen=True):
    """Keys that are not listed here are ignored."""

    priority: Annotated[_Count, Meta(description="1 is the most urgent; 0 means 5.")] = 0
    timeout: Annotated[
        int, Meta(ge=0, le=2**63 - 1, description="Microseconds for the answer; 0 is no limit.")
    ] = 0
    binary_data_output: Annotated[bool, Meta(description="Binary outputs, on /infer.")] = False
    profile: Annotated[bool, Meta(description="Report the time of each node.")] = False
    trace_nan: Annotated[
        bool, Meta(description="Report the first node that gives NaN or infinity.")
    ] = False
    sequence_id: Annotated[
        int | str, Meta(description="The sequence that this is a step of; 0 or empty for none.")
    ] = 0
    sequence_start: bool = False
    sequence_end: bool = False


class TensorParameters(Struct, frozen=True):
    binary_data_size: Annotated[
        _Count | None, Meta(description="Its bytes in the binary part of the body.")
    ] = None
    binary_data: Annotated[bool | None, Meta(description="Send this output as binary.")] = None
    classification: Annotated[
        _Count, Meta(description="Answer with this many of the output's best classes.")
    ] = 0
    shared_memory_region: Annotated[str | None, Meta(description="Refused.")] = None


class Tensor(Struct):
    name: str
    shape: Annotated[Raw, Meta(extra_json_schema=SHAPE_SCHEMA)]
    datatype: str
    data: Annotated[Raw, Meta(description="The elements in row-major order, flat or nested.")] = (
        field(default_factory=Raw)
    )
    parameters: TensorParameters | None = None


class InferOutput(Struct):
    name: str
    parameters: TensorParameters | None = None


class InferRequest(Struct):
    inputs: list[Tensor]
    outputs: list[InferOutput] | None = None
    id: str | None = None
    parameters: RequestParameters | None = None


class OutputTensor(TypedDict):
    name: str
    datatype: str
    shape: tuple[int, ...]
    data: NotRequired[Any]
    parameters: NotRequired[dict[str, int]]


class InferResponse(TypedDict):
    model_name: str
    model_version: str
    outputs: list[OutputTensor]
    id: NotRequired[str]
    parameters: NotRequired[dict[str, str]]


class PredictRequest(Struct, forbid_unknown_fields=True):
    """It has either `inputs` or `instances`."""

    inputs: Annotated[
        dict[str, Raw] | None, Meta(description="Each input's value, as nested lists.")
    ] = None
    instances: Annotated[
        Raw, Meta(description="Records: a list of objects by column, or of rows as lists.")
    ] = field(default_factory=Raw)
    outputs: list[str] | None = None
    id: str | None = None
    parameters: RequestParameters | None = None

    def __post_init__(self) -> None:
        if (self.inputs is None) != bool(self.instances):
            raise ValueError("it must have either `inputs` or `instances`, and not both")


class PredictResponse(TypedDict):
    """`outputs` answers `inputs`, and `predictions` answers records."""

    outputs: NotRequired[dict[str, Any]]
    predictions: NotRequired[list[dict[str, Any]]]
    warning: NotRequired[str]
    profile: NotRequired[dict[str, Any]]
    first_nan: NotRequired[dict[str, Any] | None]
    id: NotRequired[str]


class IndexRequest(Struct):
    ready: Annotated[bool, Meta(description="List only the models that are ready.")] = False


class ControlRequest(Struct):
    parameters: Annotated[
        dict[str, str | int | float | bool | None] | None,
        Meta(description="`version` names the one version to act on."),
    ] = None


class Error(TypedDict):
    error: str
