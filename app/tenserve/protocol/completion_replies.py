"""Generated text in the forms of OpenAI's chat and completions, and of Triton's generate."""

import secrets
import time
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, Literal, NotRequired, Protocol, TypedDict

from tenserve.protocol.completion_requests import ChatRequest, CompletionRequest, OpenAIRequest
from tenserve.serving.model import ServedModel
from tenserve.tasks.generation import Completion, Delta, TextGenerator
from tenserve_engine import Token

FinishReason = Literal["stop", "length"] | None

# JSON has no infinity, and this is what OpenAI gives a token that is all but impossible.
_MIN_LOGPROB = -9999.0


class PromptDetails(TypedDict):
    cached_tokens: int


class TokenUsage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails


class Logprob(TypedDict):
    token: str
    logprob: float
    bytes: list[int]


class ChosenLogprob(Logprob):
    top_logprobs: list[Logprob]


class ChatLogprobs(TypedDict):
    content: list[ChosenLogprob]


class ChatMessage(TypedDict, total=False):
    role: Literal["assistant"]
    content: str


class ChatChoice(TypedDict):
    """A whole answer has `message`, and a chunk of a stream has `delta`."""

    index: int
    message: NotRequired[ChatMessage]
    delta: NotRequired[ChatMessage]
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason


class TextLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class TextChoice(TypedDict):
    index: int
    text: str
    logprobs: TextLogprobs | None
    finish_reason: FinishReason


class Envelope(TypedDict):
    id: str
    object: str
    created: int
    model: str
    usage: NotRequired[TokenUsage]


class ChatCompletion(Envelope):
    choices: list[ChatChoice]


class TextCompletion(Envelope):
    choices: list[TextChoice]


class GenerateResponse(TypedDict):
    model_name: str
    model_version: str
    text_output: str
    id: NotRequired[str]


class Writer(Protocol):
    """Makes the documents of one reply."""

    def whole(self, answers: Sequence[Delta]) -> Any: ...

    def chunks(self, index: int, delta: Delta) -> list[Any]:
        """The events of a stream for what has been added to one answer."""

    def last_chunks(self) -> list[Any]: ...


class _OpenAIWriter:
    def __init__(
        self, asked: OpenAIRequest, task: TextGenerator, completions: Sequence[Completion]
    ) -> None:
        self._asked, self._task, self._completions = asked, task, completions
        is_chat = isinstance(asked, ChatRequest)
        chat_kind = "chat.completion.chunk" if asked.stream else "chat.completion"
        kind = chat_kind if is_chat else "text_completion"
        identity = f"{'chatcmpl' if is_chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._envelope = Envelope(
            id=identity, object=kind, created=int(time.time()), model=asked.model
        )

    def last_chunks(self) -> list[Any]:
        options = self._asked.stream_options
        usage = {**self._envelope, "choices": [], "usage": self._usage()}
        return [usage, "[DONE]"] if options and options.include_usage else ["[DONE]"]

    def _usage(self) -> TokenUsage:
        firsts = self._completions[:: self._asked.n or 1]
        prompt = sum(len(each.prompt.tokens) for each in firsts)
        generated = sum(each.token_count for each in self._completions)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": sum(each.reused for each in firsts)},
        }

    def _spell(self, token: int) -> str:
        return self._task.token_bytes(token).decode(errors="backslashreplace")


class ChatWriter(_OpenAIWriter):
    def __init__(
        self, asked: ChatRequest, task: TextGenerator, completions: Sequence[Completion]
    ) -> None:
        super().__init__(asked, task, completions)
        self._has_logprobs = completions[0].prompt.options.logprobs is not None
        self._begun: set[int] = set()

    def whole(self, answers: Sequence[Delta]) -> ChatCompletion:
        choices: list[ChatChoice] = [
            {
                "index": index,
                "message": {"role": "assistant", "content": answer.text},
                "logprobs": self._logprobs(answer.tokens),
                "finish_reason": answer.finish,
            }
            for index, answer in enumerate(answers)
        ]
        return {**self._envelope, "choices": choices, "usage": self._usage()}

    def chunks(self, index: int, delta: Delta) -> list[ChatCompletion]:
        parts: list[tuple[ChatMessage, ChatLogprobs | None, FinishReason]] = []
        if index not in self._begun:
            self._begun.add(index)
            parts.append(({"role": "assistant", "content": ""}, None, None))
        if delta.text or (self._has_logprobs and delta.tokens):
            parts.append(({"content": delta.text}, self._logprobs(delta.tokens), None))
        if delta.finish:
            parts.append(({}, None, delta.finish))
        choices = (
            ChatChoice(index=index, delta=message, logprobs=logprobs, finish_reason=finish)
            for message, logprobs, finish in parts
        )
        return [{**self._envelope, "choices": [choice]} for choice in choices]

    def _logprobs(self, tokens: Sequence[Token]) -> ChatLogprobs | None:
        if not self._has_logprobs:
            return None
        content: list[ChosenLogprob] = [
            {
                **self._logprob(token.id, token.logprob or 0.0),
                "top_logprobs": [self._logprob(*other) for other in token.top],
            }
            for token in tokens
        ]
        return {"content": content}

    def _logprob(self, token: int, logprob: float) -> Logprob:
        data = list(self._task.token_bytes(token))
        return {"token": self._spell(token), "logprob": max(logprob, _MIN_LOGPROB), "bytes": data}


class TextWriter(_OpenAIWriter):
    def __init__(
        self, asked: CompletionRequest, task: TextGenerator, completions: Sequence[Completion]
    ) -> None:
        super().__init__(asked, task, completions)
        self._echoes, self._has_logprobs = bool(asked.echo), asked.logprobs is not None
        self._inputs = asked.inputs()
        self._offsets: dict[int, int] = {}
        """For each answer that has begun, where its next token starts, counted from the prompt."""

    def whole(self, answers: Sequence[Delta]) -> TextCompletion:
        choices = [self._choice(index, answer) for index, answer in enumerate(answers)]
        return {**self._envelope, "choices": choices, "usage": self._usage()}

    def chunks(self, index: int, delta: Delta) -> list[TextCompletion]:
        choice = self._choice(index, delta)
        has_content = choice["text"] or choice["finish_reason"] or choice["logprobs"]
        return [{**self._envelope, "choices": [choice]}] if has_content else []

    def _choice(self, index: int, delta: Delta) -> TextChoice:
        text, tokens = delta.text, delta.tokens
        if index not in self._offsets:
            completion = self._completions[index]
            given = self._inputs[index // (self._asked.n or 1)]
            prompt = given if isinstance(given, str) else self._task.decode(given)
            self._offsets[index] = 0 if self._echoes else len(prompt)
            if self._echoes:
                text = prompt + text
                tokens = [Token(completion.prompt.tokens[0]), *completion.echoed, *tokens]
        logprobs = self._logprobs(index, tokens) if self._has_logprobs else None
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": delta.finish}

    def _logprobs(self, index: int, tokens: Sequence[Token]) -> TextLogprobs:
        lengths = (_count_characters(self._task.token_bytes(token.id)) for token in tokens)
        *offsets, self._offsets[index] = accumulate(lengths, initial=self._offsets[index])
        return {
            "tokens": [self._spell(token.id) for token in tokens],
            "token_logprobs": [t.logprob and max(t.logprob, _MIN_LOGPROB) for t in tokens],
            "top_logprobs": [self._alternatives(token) for token in tokens],
            "text_offset": offsets,
        }

    def _alternatives(self, token: Token) -> dict[str, float] | None:
        if token.logprob is None:
            return None
        scored = (*token.top, (token.id, token.logprob))
        return {self._spell(other): max(logprob, _MIN_LOGPROB) for other, logprob in scored}


class GenerateWriter:
    def __init__(self, model: ServedModel, request_id: str | None) -> None:
        self._model, self._id = model, request_id

    def whole(self, answers: Sequence[Delta]) -> GenerateResponse:
        model = self._model
        response = GenerateResponse(
            model_name=model.name, model_version=model.version, text_output=answers[0].text
        )
        if self._id is not None:
            response["id"] = self._id
        return response

    def chunks(self, index: int, delta: Delta) -> list[GenerateResponse]:
        return [self.whole([delta])] if delta.text or delta.finish else []

    def last_chunks(self) -> list[Any]:
        return []


def _count_characters(utf8: bytes) -> int:
    """How many characters start in these bytes, which may hold only part of one."""
    return sum(byte & 0xC0 != 0x80 for byte in utf8)
