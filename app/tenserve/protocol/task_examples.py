"""A request that works for each task, for the OpenAPI document and for `tenserve inspect`."""

from typing import Any

_TEXT = "Ada Lovelace loved her visit to Paris."
_GREY_PIXEL = (
    "data:image/png;base64,"
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNoAAAAggCBd81ytgAAAABJRU5ErkJggg=="
)


def example_request(task: str, model: str) -> tuple[str, dict[str, Any]]:
    """The path, where `M` stands for the model's, and the body."""
    if task == "embedding":
        return "/v1/embeddings", {"model": model, "input": _TEXT}
    if task == "rerank":
        documents = ["Bread needs yeast.", _TEXT]
        return "/v1/rerank", {"model": model, "query": "Where did Ada go?", "documents": documents}
    return "M/classify", {"inputs": [_GREY_PIXEL if task == "image-classification" else _TEXT]}


def generation_request(model: str, *, chat: bool) -> tuple[str, dict[str, Any]]:
    if chat:
        messages = [{"role": "user", "content": "Name three rivers."}]
        return "/v1/chat/completions", {"model": model, "messages": messages, "max_tokens": 32}
    return "/v1/completions", {"model": model, "prompt": "Once upon a time", "max_tokens": 32}
