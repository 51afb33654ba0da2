"""The routes of tasks: OpenAI's embeddings, Cohere's rerank, and `classify`."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

from msgspec import UNSET

from tenserve.errors import InvalidRequest
from tenserve.http.exchange import Exchange, Reply
from tenserve.http.uploads import is_multipart, read_multipart
from tenserve.protocol import cohere, openai
from tenserve.protocol.parameters import apply_parameters
from tenserve.protocol.task_examples import example_request
from tenserve.protocol.task_messages import (
    ClassifyQuery,
    ClassifyRequest,
    ClassifyResponse,
    check_count,
    written,
)
from tenserve.serving.model import ServedModel
from tenserve.serving.request import Request
from tenserve.serving.service import Service
from tenserve.serving.windows import Results, check_steps, run_steps
from tenserve.tasks.classification import Reranker, TextClassifier, ranked
from tenserve.tasks.embedding import Embedder
from tenserve.tasks.entities import EntityTagger
from tenserve.tasks.images import ImageClassifier
from tenserve.tasks.steps import Step
from tenserve.wire.writing import write_json

T = TypeVar("T")
U = TypeVar("U")

# Up to these sizes, about a millisecond's work, texts are tokenized on the event loop.
_QUICK_CHARACTERS = 2048
_QUICK_TEXTS = 8
# Before it may come a byte-order mark, white space, and the zeros of UTF-16.
_JSON_START = re.compile(rb"[\xef\xbb\xbf\xfe\xff\0\s]*[{\[]")
_CLASSIFIERS = (TextClassifier, EntityTagger, ImageClassifier)


async def embeddings(service: Service, exchange: Exchange) -> Reply:
    """Embed texts, as OpenAI's API does."""
    asked = await exchange.read_message(openai.EmbeddingRequest)
    async with service.request(asked.model, None, exchange) as request:
        embedder = request.model.task_of(Embedder, "embed texts")
        texts = asked.texts()
        steps = partial(
            embedder.embed,
            texts,
            prompt_name=asked.prompt_name,
            dimensions=asked.dimensions,
            truncate=asked.truncate,
        )
        results = await _run_texts(request, texts, asked.truncate, steps, asked.encode_vector)
        document = openai.embedding_list(
            asked.model, results.answers, results.tokens, results.truncated
        )
        return exchange.compressed(Reply.json(document, large=len(texts) > _QUICK_TEXTS))


async def rerank(service: Service, exchange: Exchange) -> Reply:
    """Order documents by their relevance to a query, as Cohere's API does."""
    asked = await exchange.read_message(cohere.RerankRequest)
    name = asked.model or _only_reranker(service)
    async with service.request(name, None, exchange) as request:
        reranker = request.model.task_of(Reranker, "rerank")
        texts = asked.texts()
        steps = partial(
            reranker.score,
            asked.query,
            texts,
            max_tokens_per_doc=asked.max_tokens_per_doc,
            truncate=asked.truncate,
        )
        results = await _run_texts(request, [asked.query, *texts], asked.truncate, steps, float)
        document = cohere.RerankResponse(
            id=exchange.id.decode(),
            model=name,
            results=[asked.result(*best) for best in ranked(results.answers, asked.top_n)],
            usage=cohere.RerankUsage(results.tokens),
            truncated=results.truncated or UNSET,
        )
        return exchange.compressed(Reply.json(document, large=len(texts) > _QUICK_TEXTS))


async def classify(service: Service, exchange: Exchange) -> Reply:
    """Label texts, pairs of texts or images, or find the entities in texts.

    An image may also be the body itself, or a part of a multipart form.
    """
    async with service.request(*exchange.model_address, exchange) as request:
        task: Any = request.model.task_of(_CLASSIFIERS, "classify")
        top_k = exchange.query(ClassifyQuery).top_k if exchange.scope.get("query_string") else None
        if isinstance(task, ImageClassifier):
            results = await _classify_images(request, exchange, task, top_k)
        else:
            asked = await exchange.read_message(ClassifyRequest)
            apply_parameters(request, asked.parameters)
            items, truncate = asked.items(), asked.truncate
            steps = partial(task.classify, items, top_k=asked.top_k or top_k, truncate=truncate)
            texts = [text for item in items for text in ([item] if isinstance(item, str) else item)]
            results = await _run_texts(request, texts, truncate, steps, write_json)
        document = ClassifyResponse(list(map(written, results.answers)), results.truncated or UNSET)
        return exchange.compressed(Reply.json(document, large=len(results.answers) > _QUICK_TEXTS))


async def openai_models(service: Service, _: Exchange) -> openai.ModelList:
    """The models that are ready, as OpenAI's API lists them."""
    return openai.ModelList([_card(service, name) for name in service.catalog.names()])


async def openai_model(service: Service, exchange: Exchange) -> openai.ModelCard:
    """One model, as OpenAI's API describes it."""
    return _card(service, exchange.path_parameters["name"])


def has_task(model: ServedModel) -> bool:
    return model.abilities.task is not None


def embeds(model: ServedModel) -> bool:
    return isinstance(model.abilities.task, Embedder)


def reranks(model: ServedModel) -> bool:
    return isinstance(model.abilities.task, Reranker)


def classifies(model: ServedModel) -> bool:
    return isinstance(model.abilities.task, _CLASSIFIERS)


def example(model: ServedModel) -> dict[str, Any] | None:
    task = model.abilities.task
    return example_request(task.name, model.name)[1] if task else None


def classify_example(model: ServedModel) -> dict[str, Any] | None:
    """A reranker classifies too, but its own example is for another route."""
    return example_request(TextClassifier.name, model.name)[1] if reranks(model) else example(model)


def _card(service: Service, address: str) -> openai.ModelCard:
    name, _, entry = service.catalog.find(address)
    return openai.ModelCard(name, int(entry.model.loaded_at) if entry.model else 0)


def _only_reranker(service: Service) -> str:
    names = {model.name for model in filter(reranks, service.catalog.models())}
    if len(names) != 1:
        raise InvalidRequest(f"model must be given, since {len(names)} rerankers are served")
    return names.pop()


async def _run_texts(
    request: Request,
    texts: Sequence[str | list[int]],
    truncate: bool | None,
    steps: Callable[[], Iterator[Step[T]]],
    encode: Callable[[T], U],
) -> Results[U]:
    quick = len(texts) <= _QUICK_TEXTS and sum(map(len, texts)) <= _QUICK_CHARACTERS
    if not quick and not (request.model.config.truncate if truncate is None else truncate):
        await check_steps(request, steps())
    return await run_steps(request, steps(), encode, quick=quick)


async def _classify_images(
    request: Request, exchange: Exchange, task: ImageClassifier, top_k: int | None
) -> Results[bytes]:
    body = await exchange.read_body()
    if is_multipart(exchange):
        request.reserve(len(body))
        files, fields = await request.compute(read_multipart, exchange, body, ClassifyQuery)
        top_k = fields.top_k or top_k
    elif not _JSON_START.match(body):
        files = [body]
    else:
        asked = await exchange.parse_message(body, ClassifyRequest)
        apply_parameters(request, asked.parameters)
        request.reserve(len(body))
        files, top_k = await request.compute(asked.images), asked.top_k or top_k
    check_count("the request", files)
    if len(files) > 1:
        await request.compute(task.check, files)
    steps = task.classify(files, top_k=top_k, holding=request.holding)
    return await run_steps(request, steps, write_json)
