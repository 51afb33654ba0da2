"""OpenAI's embeddings, its list of models and its form of error."""

import base64
from collections.abc import Iterable
from typing import Annotated, Literal

import msgspec
import numpy as np
from msgspec import Meta, Struct

from tenserve.errors import AccessDenied, BadKey, InvalidRequest, NotFound, ServiceError
from tenserve.protocol.task_messages import (
    MAX_INPUTS,
    Positive,
    Truncate,
    Truncated,
    check_count,
    texts_or_token_ids,
    written,
)
from tenserve.wire.writing import write_json

_TokenIds = list[Annotated[int, Meta(ge=0)]]


class ErrorDetail(Struct):
    message: str
    type: str
    param: str | None
    code: str


class OpenAIError(Struct):
    error: ErrorDetail


class ModelCard(Struct):
    id: str
    created: int
    owned_by: str = "tenserve"
    object: Literal["model"] = "model"


class ModelList(Struct):
    data: list[ModelCard]
    object: Literal["list"] = "list"


class EmbeddingRequest(Struct):
    """Keys that are not listed here are ignored."""

    model: str
    input: Annotated[
        str | list[str | Annotated[int, Meta(ge=0)] | _TokenIds],
        Meta(description=f"A text or up to {MAX_INPUTS}, or the model's own token ids for them."),
    ]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[
        Positive | None, Meta(description="Keep this many numbers, and normalize them.")
    ] = None
    prompt_name: Annotated[
        str | None, Meta(description="Which of the model's prompts to put before each text.")
    ] = None
    truncate: Truncate = None

    def texts(self) -> list[str | list[int]]:
        texts = texts_or_token_ids("input", self.input)
        check_count("input", texts)
        return texts

    def encode_vector(self, vector: np.ndarray) -> bytes:
        if self.encoding_format == "base64":
            return b'"%b"' % base64.b64encode(vector.astype("<f4", copy=False).tobytes())
        return write_json(vector)


class Embedding(Struct):
    index: int
    embedding: Annotated[
        list[float] | str, Meta(description="Numbers, or little-endian float32 in base64.")
    ]
    object: Literal["embedding"] = "embedding"


class Usage(Struct):
    prompt_tokens: int
    total_tokens: int


class EmbeddingList(Struct):
    model: str
    data: list[Embedding]
    usage: Usage
    object: Literal["list"] = "list"
    truncated: Truncated = msgspec.UNSET


def embedding_list(
    model: str, vectors: Iterable[bytes], tokens: int, truncated: list[int]
) -> EmbeddingList:
    data = [Embedding(index, written(vector)) for index, vector in enumerate(vectors)]
    return EmbeddingList(model, data, Usage(tokens, tokens), truncated=truncated or msgspec.UNSET)


def error_body(error: ServiceError) -> OpenAIError:
    is_client_error = isinstance(error, InvalidRequest | NotFound | AccessDenied)
    code = "invalid_api_key" if isinstance(error, BadKey) else error.reason
    param = None
    if isinstance(error, NotFound):
        code, param = "model_not_found", "model"
    kind = "invalid_request_error" if is_client_error else "server_error"
    return OpenAIError(ErrorDetail(str(error), kind, param, code))
