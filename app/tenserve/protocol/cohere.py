"""The requests and replies of Cohere's rerank API, versions 1 and 2."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, UnsetType

from tenserve.errors import InvalidRequest, ServiceError
from tenserve.protocol.task_messages import MAX_INPUTS, Positive, Truncate, Truncated, check_count


class CohereError(Struct):
    message: str


class RerankRequest(Struct):
    """Keys that are not listed here are ignored."""

    query: str
    documents: Annotated[
        list[str | dict[str, Any]],
        Meta(description=f"Up to {MAX_INPUTS} texts, or objects with a `text`."),
    ]
    model: Annotated[
        str | None, Meta(description="It may be left out if the server has one reranker.")
    ] = None
    top_n: Positive | None = None
    return_documents: bool | None = None
    rank_fields: Annotated[
        list[str] | None, Meta(description="The keys of the objects to read, in place of `text`.")
    ] = None
    max_tokens_per_doc: Positive | None = None
    truncate: Truncate = None

    def texts(self) -> list[str]:
        check_count("documents", self.documents)
        return [self._text(index, document) for index, document in enumerate(self.documents)]

    def result(self, index: int, score: float) -> "RerankResult":
        if not self.return_documents:
            return RerankResult(index, score)
        given = self.documents[index]
        return RerankResult(index, score, {"text": given} if isinstance(given, str) else given)

    def _text(self, index: int, document: str | dict[str, Any]) -> str:
        if isinstance(document, str):
            return document
        fields = self.rank_fields or ["text"]
        for name in fields:
            if not isinstance(document.get(name), str):
                raise InvalidRequest(f"document {index} has no text under the key {name!r:.100}")
        if len(fields) == 1:
            return str(document[fields[0]])
        return "\n".join(f"{name}: {document[name]}" for name in fields)


class RerankResult(Struct):
    index: int
    relevance_score: Annotated[float, Meta(ge=0, le=1)]
    document: dict[str, Any] | UnsetType = msgspec.UNSET


class RerankUsage(Struct):
    total_tokens: int


class RerankResponse(Struct):
    id: str
    model: str
    results: Annotated[list[RerankResult], Meta(description="Best first.")]
    usage: RerankUsage
    truncated: Truncated = msgspec.UNSET


def error_body(error: ServiceError) -> CohereError:
    return CohereError(str(error))
