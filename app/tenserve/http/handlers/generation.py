"""Generated text, whole or as server-sent events."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import aclosing
from typing import Any, TypeVar

from tenserve.errors import InvalidRequest, NotFound, ServiceError, as_service_error
from tenserve.http.exchange import Exchange, Reply
from tenserve.http.router import plain_error
from tenserve.protocol.completion_replies import ChatWriter, GenerateWriter, TextWriter, Writer
from tenserve.protocol.completion_requests import ChatRequest, CompletionRequest, GenerateRequest
from tenserve.protocol.openai import error_body
from tenserve.protocol.parameters import apply_parameters
from tenserve.protocol.task_examples import generation_request
from tenserve.serving import streams
from tenserve.serving.model import ServedModel
from tenserve.serving.request import Request
from tenserve.serving.service import Service
from tenserve.tasks.generation import Completion, Delta, Prompt, TextGenerator
from tenserve.wire.messages import RequestParameters
from tenserve.wire.writing import write_json

Asked = TypeVar("Asked", ChatRequest, CompletionRequest)

EVENTS = "text/event-stream"

_EVENT_HEADERS = (
    (b"content-type", f"{EVENTS}; charset=utf-8".encode()),
    (b"cache-control", b"no-cache"),
    # Or nginx would hold the events back.
    (b"x-accel-buffering", b"no"),
)
# What a token costs to hold and to write: by itself, and for each log probability that it has.
_TOKEN_BYTES, _LOGPROB_BYTES = 128, 512
_QUICK_TOKENS = 256


def generates(model: ServedModel) -> bool:
    return model.generations is not None


def chat_example(model: ServedModel) -> dict[str, Any] | None:
    return generation_request(model.name, chat=True)[1] if _task_of(model).has_chat else None


def completion_example(model: ServedModel) -> dict[str, Any]:
    return generation_request(model.name, chat=False)[1]


def generate_example(_: ServedModel) -> dict[str, Any]:
    return {"text_input": "Once upon a time", "parameters": {"max_tokens": 32}}


async def chat(service: Service, exchange: Exchange) -> Reply | None:
    """Answer a conversation, as OpenAI's API does."""
    return await _answer(service, exchange, await exchange.read_message(ChatRequest), ChatWriter)


async def complete(service: Service, exchange: Exchange) -> Reply | None:
    """Continue texts, as OpenAI's API does."""
    asked = await exchange.read_message(CompletionRequest)
    return await _answer(service, exchange, asked, TextWriter)


async def generate(service: Service, exchange: Exchange) -> Reply:
    """Continue a text, by Triton's generate extension."""
    async with service.request(*exchange.model_address, exchange) as request:
        return await _whole(request, *await _read_generate(request, exchange))


async def generate_stream(service: Service, exchange: Exchange) -> None:
    """Continue a text, and send each piece as an event."""
    async with service.request(*exchange.model_address, exchange) as request:
        await _stream(request, exchange, *await _read_generate(request, exchange), plain_error)


async def _answer(
    service: Service,
    exchange: Exchange,
    asked: Asked,
    writer_for: Callable[[Asked, TextGenerator, Sequence[Completion]], Writer],
) -> Reply | None:
    async with service.request(asked.model, None, exchange) as request:
        task = _task_of(request.model)
        apply_parameters(request, asked.parameters)
        completions = _begin(request, task, await request.compute(asked.prompts_for, task))
        writer = writer_for(asked, task, completions)
        if not asked.stream:
            return await _whole(request, completions, writer)
        await _stream(request, exchange, completions, writer, error_body)
    return None


async def _read_generate(request: Request, exchange: Exchange) -> tuple[list[Completion], Writer]:
    try:
        task = _task_of(request.model)
    except InvalidRequest as error:
        raise NotFound(f"the generate extension is not supported here: {error}") from None
    asked = await exchange.read_message(GenerateRequest)
    sampling = asked.merged()
    apply_parameters(request, RequestParameters(sampling.priority or 0, sampling.timeout or 0))
    tokens = await request.compute(task.completion_tokens, asked.text_input)
    completions = _begin(request, task, sampling.prompts(task, [tokens]))
    return completions, GenerateWriter(request.model, asked.id)


def _task_of(model: ServedModel) -> TextGenerator:
    return model.task_of(TextGenerator, "generate text")


def _begin(request: Request, task: TextGenerator, prompts: Sequence[Prompt]) -> list[Completion]:
    for prompt in prompts:
        each = _token_bytes(prompt) if prompt.options.echo else _TOKEN_BYTES
        request.reserve(min(len(prompt.tokens), task.generator.context) * each)
    return [task.completion(prompt) for prompt in prompts]


async def _whole(request: Request, completions: Sequence[Completion], writer: Writer) -> Reply:
    parts: list[list[Delta]] = [[] for _ in completions]
    async with aclosing(streams.generate(request, completions)) as deltas:
        async for index, delta in deltas:
            request.reserve(len(delta.tokens) * _token_bytes(completions[index].prompt))
            parts[index].append(delta)
    answers = [
        Delta("".join(d.text for d in each), [t for d in each for t in d.tokens], each[-1].finish)
        for each in parts
    ]
    quick = sum(each.token_count + len(each.echoed) for each in completions) <= _QUICK_TOKENS
    return Reply.json(await request.compute(writer.whole, answers, quick=quick), large=not quick)


async def _stream(
    request: Request,
    exchange: Exchange,
    completions: Sequence[Completion],
    writer: Writer,
    error_form: Callable[[ServiceError], Any],
) -> None:
    """Send events. The reply begins at the first token, so an earlier failure has a status."""
    failures: list[Exception] = []

    async def events(first: tuple[int, Delta]) -> AsyncIterator[bytes]:
        yield _events(
            await request.compute(writer.chunks, *first, quick=not completions[first[0]].echoed)
        )
        try:
            async for index, delta in deltas:
                if chunks := writer.chunks(index, delta):
                    yield _events(chunks)
        except Exception as error:
            failures.append(error)
            yield _events([error_form(as_service_error(error))])
        else:
            yield _events(writer.last_chunks())

    deltas: AsyncGenerator[tuple[int, Delta], None] = streams.generate(request, completions)
    async with aclosing(deltas):
        await exchange.reply(Reply(events(await anext(deltas)), _EVENT_HEADERS))
    if failures:
        raise failures.pop()


def _events(documents: Sequence[Any]) -> bytes:
    texts = (each.encode() if isinstance(each, str) else write_json(each) for each in documents)
    return b"".join(b"data: %b\n\n" % text for text in texts)


def _token_bytes(prompt: Prompt) -> int:
    logprobs = prompt.options.logprobs
    return _TOKEN_BYTES + (0 if logprobs is None else (logprobs + 1) * _LOGPROB_BYTES)
