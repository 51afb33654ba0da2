"""The requests that ask for text: OpenAI's chat and completions, and Triton's generate."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Raw, Struct, field

from tenserve.errors import InvalidRequest
from tenserve.protocol.task_messages import texts_or_token_ids
from tenserve.tasks.generation import Prompt, TextGenerator
from tenserve.wire.messages import RequestParameters

MAX_CHOICES = 128

_Count = Annotated[int, Meta(ge=0, le=2**31)]
_Choices = Annotated[int, Meta(ge=1, le=MAX_CHOICES)]
_Alternatives = Annotated[int, Meta(ge=0, le=20)]
_Stop = Annotated[str, Meta(max_length=256)]
_Unsupported = Annotated[
    Raw,
    Meta(
        description="Not supported: refused unless it is null, empty or off.",
        extra_json_schema={"x-unsupported": True},
    ),
]
_UNSET_VALUES = {
    *(b"", b"null", b"false", b"0", b"0.0", b"[]", b"{}", b'""', b'"none"'),
    *(b'{"type":"text"}', b'["text"]'),
}


def _is_set(value: Raw) -> bool:
    """Whether a field that is not supported asks for something. Clients send many as defaults."""
    return b"".join(bytes(value).split()) not in _UNSET_VALUES


class Sampling(Struct, kw_only=True):
    """What every form of request may say. What it leaves out comes from the model's folder."""

    max_tokens: _Count | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: Annotated[int, Meta(ge=-1, description="0 or -1 for all tokens.")] | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Annotated[dict[int, float], Meta(max_length=4096)] | None = None
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=16)] | None = None
    ignore_eos: Annotated[bool, Meta(description="Go on to max_tokens.")] | None = None

    min_p: _Unsupported = field(default_factory=Raw)
    use_beam_search: _Unsupported = field(default_factory=Raw)
    response_format: _Unsupported = field(default_factory=Raw)
    grammar: _Unsupported = field(default_factory=Raw)
    json_schema: _Unsupported = field(default_factory=Raw)
    structured_outputs: _Unsupported = field(default_factory=Raw)
    guided_json: _Unsupported = field(default_factory=Raw)
    guided_regex: _Unsupported = field(default_factory=Raw)
    guided_choice: _Unsupported = field(default_factory=Raw)
    guided_grammar: _Unsupported = field(default_factory=Raw)

    def __post_init__(self) -> None:
        for name, value in msgspec.structs.asdict(self).items():
            if isinstance(value, Raw) and _is_set(value):
                raise InvalidRequest(f"{name} is not supported; leave it out")

    def prompts(
        self,
        task: TextGenerator,
        inputs: Sequence[list[int]],
        choices: int = 1,
        *,
        is_continued: bool = True,
        **options: Any,
    ) -> list[Prompt]:
        """`choices` prompts for each input, each with its own seed.

        The other keywords are further `GenerateOptions`.
        """
        asked = {
            "max_tokens": self.max_tokens,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "top_k": self.top_k and max(self.top_k, 0),
            "presence_penalty": self.presence_penalty,
            "frequency_penalty": self.frequency_penalty,
            "repetition_penalty": self.repetition_penalty,
            "logit_bias": self.logit_bias,
        } | options
        stops = [*filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or ())]
        seeds = [None if self.seed is None else self.seed + choice for choice in range(choices)]
        return [
            task.prompt(
                tokens,
                asked | {"seed": seed},
                stops=stops,
                ignore_eos=bool(self.ignore_eos),
                is_continued=is_continued,
            )
            for tokens in inputs
            for seed in seeds
        ]


class StreamOptions(Struct):
    include_usage: bool | None = None


class OpenAIRequest(Sampling, kw_only=True):
    model: str
    n: _Choices | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    parameters: RequestParameters | None = None


class ContentPart(Struct):
    type: str
    text: str | None = None

    def plain(self) -> str:
        if self.type != "text":
            raise InvalidRequest(f"content of type {self.type!r:.60} is not supported, only text")
        if self.text is None:
            raise InvalidRequest("a content part of type 'text' has no text")
        return self.text


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[ContentPart] | None = None
    tool_calls: _Unsupported = field(default_factory=Raw)

    def plain(self) -> dict[str, str]:
        if self.role in ("tool", "function") or _is_set(self.tool_calls):
            raise InvalidRequest("tools are not supported, and the messages hold a use of one")
        if self.content is None and self.role != "assistant":
            raise InvalidRequest(f"a message with the role {self.role!r} has no content")
        content = self.content or ""
        if isinstance(content, list):
            content = "\n".join(part.plain() for part in content)
        return {"role": "system" if self.role == "developer" else self.role, "content": content}


class ChatRequest(OpenAIRequest, kw_only=True):
    """Keys that are not listed here are ignored."""

    messages: Annotated[list[Message], Meta(min_length=1, max_length=4096)]
    max_completion_tokens: _Count | None = None
    logprobs: bool | None = None
    top_logprobs: _Alternatives | None = None
    chat_template_kwargs: dict[str, str | int | bool | None] | None = None

    tools: _Unsupported = field(default_factory=Raw)
    functions: _Unsupported = field(default_factory=Raw)
    modalities: _Unsupported = field(default_factory=Raw)
    audio: _Unsupported = field(default_factory=Raw)
    web_search_options: _Unsupported = field(default_factory=Raw)
    continue_final_message: _Unsupported = field(default_factory=Raw)

    def prompts_for(self, task: TextGenerator) -> list[Prompt]:
        messages = [message.plain() for message in self.messages]
        tokens = task.chat_tokens(messages, self.chat_template_kwargs or {})
        limit = (
            self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        )
        logprobs = self.top_logprobs or (0 if self.logprobs else None)
        return self.prompts(
            task, [tokens], self.n or 1, is_continued=False, max_tokens=limit, logprobs=logprobs
        )


class CompletionRequest(OpenAIRequest, kw_only=True):
    """Keys that are not listed here are ignored."""

    prompt: Annotated[
        str | list[str | _Count | list[_Count]],
        Meta(description="A text or several, or the model's own token ids for them."),
    ]
    echo: bool | None = None
    logprobs: _Alternatives | None = None
    best_of: _Choices | None = None
    suffix: _Unsupported = field(default_factory=Raw)

    def inputs(self) -> list[str | list[int]]:
        inputs = texts_or_token_ids("prompt", self.prompt)
        if not 0 < len(inputs) * (self.n or 1) <= MAX_CHOICES:
            raise InvalidRequest(f"the prompts, times n, must number from 1 to {MAX_CHOICES}")
        return inputs

    def prompts_for(self, task: TextGenerator) -> list[Prompt]:
        if self.best_of not in (None, self.n or 1):
            raise InvalidRequest("best_of is not supported; leave it out")
        inputs = [task.completion_tokens(x) if isinstance(x, str) else x for x in self.inputs()]
        scores_prompt = bool(self.echo) and self.logprobs is not None
        return self.prompts(task, inputs, self.n or 1, logprobs=self.logprobs, echo=scores_prompt)


class GenerateParameters(Sampling, kw_only=True):
    priority: _Count | None = None
    timeout: Annotated[int, Meta(ge=0, le=2**63 - 1, description="In microseconds.")] | None = None


class GenerateRequest(GenerateParameters, kw_only=True):
    """A parameter may stand beside `text_input`, or in `parameters`."""

    text_input: str
    id: str | None = None
    parameters: GenerateParameters | None = None

    def merged(self) -> GenerateParameters:
        if self.parameters is None:
            return self
        inner = msgspec.structs.asdict(self.parameters).items()
        return msgspec.structs.replace(self, **{name: x for name, x in inner if x is not None})
