"""Text generation: prompts and chats to token ids, and a decoder's tokens back to text."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, NamedTuple

from msgspec import Struct

from tenserve.errors import InvalidRequest, SetupError
from tenserve.tasks.architecture import Architecture
from tenserve.tasks.config import TaskConfig
from tenserve.tasks.detokenizer import Detokenizer, token_bytes
from tenserve.tasks.folder import Folder
from tenserve.tasks.tokenizer import load_tokenizer, special_tokens
from tenserve_engine import GenerateOptions, Generator, LoadError, Model, Token

# Room in the cache is reserved for the longest answer, so "no limit" would leave none for others.
_DEFAULT_MAX_TOKENS = 2048
_MAX_CHARACTERS_PER_TOKEN = 64


class _SamplingConfig(Struct, frozen=True):
    """`generation_config.json`, or the `search` of `genai_config.json`."""

    do_sample: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    repetition_penalty: float | None = None
    max_new_tokens: int | None = None


class _DecoderConfig(Struct, frozen=True):
    """Keys of `config.json`, `generation_config.json` or the `model` of `genai_config.json`."""

    eos_token_id: int | list[int] | None = None
    context_length: int | None = None

    @property
    def eos_tokens(self) -> list[int]:
        given = self.eos_token_id
        return [given] if isinstance(given, int) else given or []


class _GenaiConfig(Struct, frozen=True):
    model: _DecoderConfig = _DecoderConfig()
    search: _SamplingConfig = _SamplingConfig()


@dataclass(frozen=True, slots=True)
class Prompt:
    """What to generate from, and how."""

    tokens: list[int]
    options: GenerateOptions
    stops: Sequence[str] = ()
    is_continued: bool = True
    """Whether the answer goes on from the prompt's text, or is a message of its own."""


class Delta(NamedTuple):
    """What some new tokens add to an answer."""

    text: str
    tokens: list[Token]
    """The new tokens, without a stop token."""
    finish: Literal["stop", "length"] | None


@dataclass(slots=True)
class Completion:
    """One answer as it is being written."""

    prompt: Prompt
    detokenizer: Detokenizer
    token_count: int = 0
    finish: Literal["stop", "length"] | None = None
    reused: int = 0
    """How many of the prompt's tokens came from the cache."""
    echoed: list[Token] = field(default_factory=list)

    def extend(self, tokens: Sequence[Token], *, is_over: bool) -> Delta:
        text, kept = "", []
        for token in tokens:
            self.token_count += 1
            if token.finish != "stop":
                kept.append(token)
                text += self.detokenizer.add(token.id)
            self.finish = token.finish
            if self.detokenizer.stopped:
                break
        if self.finish or self.detokenizer.stopped or is_over:
            text += self.detokenizer.flush()
            self.finish = "stop" if self.detokenizer.stopped else self.finish or "length"
        return Delta(text, kept, self.finish)


class TextGenerator:
    """A decoder with its tokenizer, its chat template and its folder's defaults."""

    name: ClassVar[str] = "generation"
    generator: Generator

    def __init__(self, model: Model, folder: Folder, config: TaskConfig) -> None:
        from tenserve.tasks.chat_template import ChatTemplate

        self._model, self._tokenizer = model, load_tokenizer(folder)
        self._template = ChatTemplate.of(folder)
        self.has_chat = self._template is not None
        genai = folder.parse("genai_config.json", _GenaiConfig)
        has_own = folder.find("generation_config.json")
        self._sampling = (
            folder.parse("generation_config.json", _SamplingConfig) if has_own else genai.search
        )
        self._max_tokens = config.max_tokens or self._sampling.max_new_tokens or _DEFAULT_MAX_TOKENS
        positions = Architecture.of(folder).positions or genai.model.context_length
        self.context = config.max_length or positions

        files = ("generation_config.json", "config.json")
        configs = [genai.model, *(folder.parse(name, _DecoderConfig) for name in files)]
        named = self._tokenizer.token_to_id(special_tokens(folder).get("eos_token", ""))
        self._stop_tokens = {token for each in configs for token in each.eos_tokens}
        if named is not None:
            self._stop_tokens.add(named)

    def start(self, cache_bytes: int) -> None:
        """Compile the decoder and make its cache. Raises `SetupError` if it cannot generate."""
        try:
            self.generator = self._model.generator(
                context=self.context, cache_bytes=int(cache_bytes)
            )
        except (LoadError, ValueError) as error:
            raise SetupError(str(error)) from None
        self.context = self.generator.context

    def describe(self) -> dict[str, Any]:
        defaults = self._options({})
        return {
            "name": self.name,
            "max_length": self.context,
            "max_tokens": self._max_tokens,
            "chat": self.has_chat,
            "temperature": defaults.temperature,
        }

    def completion_tokens(self, text: str) -> list[int]:
        return self._encode(text, add_special_tokens=True)

    def chat_tokens(
        self, messages: Sequence[Mapping[str, str]], variables: Mapping[str, Any]
    ) -> list[int]:
        if self._template is None:
            raise InvalidRequest(
                "the model has no chat template; use /v1/completions, "
                "or put a chat_template.jinja beside it"
            )
        self._check_length(sum(len(message["content"]) for message in messages))
        return self._encode(self._template.render(messages, variables), add_special_tokens=False)

    def prompt(
        self,
        tokens: list[int],
        asked: Mapping[str, Any],
        *,
        stops: Sequence[str] = (),
        ignore_eos: bool = False,
        is_continued: bool = True,
    ) -> Prompt:
        """`asked` holds `GenerateOptions` by name, where None leaves one to the folder."""
        options = self._options({name: x for name, x in asked.items() if x is not None})
        if options.max_tokens is None and len(tokens) + self._max_tokens < self.generator.context:
            options = replace(options, max_tokens=self._max_tokens)
        stop_tokens = self._special_tokens_among(stops)
        if not ignore_eos:
            stop_tokens |= self._stop_tokens
        return Prompt(tokens, replace(options, stop_tokens=stop_tokens), stops, is_continued)

    def completion(self, prompt: Prompt) -> Completion:
        before = prompt.tokens if prompt.is_continued else ()
        return Completion(prompt, Detokenizer(self._tokenizer, prompt.stops, before))

    def generate(self, prompt: Prompt) -> Iterator[Delta]:
        """One answer, on the calling thread. Raises `EngineError` if the engine does."""
        completion = self.completion(prompt)
        generation = self.generator.add(prompt.tokens, prompt.options)
        assert generation, "nothing else holds the cache"
        try:
            while not completion.finish:
                tokens = list(self.generator.step([generation]).values())
                if tokens and isinstance(tokens[0], Exception):
                    raise tokens[0]
                new = [token for token in tokens if isinstance(token, Token)]
                yield completion.extend(new, is_over=generation.finished)
        finally:
            self.generator.drop(generation)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(tokens)))

    def token_bytes(self, token: int) -> bytes:
        return token_bytes(self._tokenizer, token)

    def _special_tokens_among(self, stops: Sequence[str]) -> set[int]:
        """Special tokens are left out of the text, where a stop string could never match them."""
        tokens = map(self._tokenizer.token_to_id, stops)
        return {token for token in tokens if token is not None and not self.decode([token])}

    def _options(self, asked: Mapping[str, Any]) -> GenerateOptions:
        """A folder that does not sample is greedy, unless the request shapes the sampling."""
        sampling = self._sampling
        defaults: dict[str, Any] = {"repetition_penalty": sampling.repetition_penalty or 1.0}
        if sampling.do_sample:
            defaults |= {"top_p": sampling.top_p or 1.0, "top_k": sampling.top_k or 0}
        if sampling.do_sample or asked.get("top_p", 1) < 1 or asked.get("top_k"):
            defaults["temperature"] = 1.0 if sampling.temperature is None else sampling.temperature
        return GenerateOptions(**defaults | dict(asked))

    def _encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        self._check_length(len(text))
        # Unlike `encode`, this lets other threads run.
        (encoding,) = self._tokenizer.encode_batch_fast(
            [text], add_special_tokens=add_special_tokens
        )
        return list(encoding.ids)

    def _check_length(self, characters: int) -> None:
        """Refuse what cannot fit, before the work of counting its tokens."""
        if characters > self.generator.context * _MAX_CHARACTERS_PER_TOKEN:
            raise InvalidRequest(
                f"the prompt has {characters} characters, but the context holds "
                f"{self.generator.context} tokens with the answer; shorten the prompt"
            )
